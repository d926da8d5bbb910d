"""Checks that mmpose's ``CocoMetric`` can score a dataset, before the first validation."""

import os
from collections.abc import Iterable, Mapping, Sequence
from typing import Protocol, cast

import numpy as np

from mmbatch.datasets.checks.coco_file import check_coco_file
from mmbatch.datasets.wrappers import sampled_data_infos, wrapper_chain
from mmbatch.errors import InputError
from mmbatch.hosts import has_class_name


class _Coco(Protocol):
    anno_file: Sequence[str]
    imgs: Mapping[object, Mapping[str, str]]
    anns: Mapping[object, Mapping[str, int]]


class _Metric(Protocol):
    coco: _Coco
    format_only: bool
    use_area: bool


def check_pose_evaluation(wrapped: object, metrics: Iterable[object]) -> None:
    dataset = wrapper_chain(wrapped)[-1]
    if not has_class_name(dataset, 'BaseCocoStyleDataset'):
        return
    for metric in cast(Iterable[_Metric], metrics):
        # mmdet's CocoMetric has no attribute `coco`.
        is_mmposes = has_class_name(metric, 'CocoMetric') and getattr(metric, 'coco', None)
        if not is_mmposes or metric.format_only:
            continue
        (file,), labels = metric.coco.anno_file, metric.coco.anns.values()
        if not os.path.exists(file):  # A copy with converted keypoints, which has been read.
            file = dataset.ann_file
        if file != dataset.ann_file:
            check_coco_file(file, scored=True)
        for info in sampled_data_infos(dataset):
            listed = metric.coco.imgs.get(info['img_id'], {}).get('file_name')
            if listed is None or not str(np.ravel(info['img_path'])[0]).endswith(listed):
                raise InputError(
                    f"The evaluator reads {file}, which doesn't have {info['img_path']} of "
                    f'{dataset.ann_file} as image {info["img_id"]}. Give both the same ann_file.'
                )
        if metric.use_area and (without_area := [label for label in labels if 'area' not in label]):
            raise InputError(
                f'Annotation {without_area[0]["id"]} of {file} has no "area". Add it, or set '
                'use_area=False in the evaluator.'
            )
        found = {label['category_id'] for label in labels}
        if dataset.data_mode == 'bottomup' and found and 1 not in found:
            raise InputError(
                f'{file} has the category_id {min(found)}, but mmpose scores its predictions as '
                'category 1, so the AP would be 0. Change the id to 1 in the file.'
            )
