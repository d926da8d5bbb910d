"""Checks that each keypoint source fits the model's head and the metric."""

import os
from collections.abc import Iterable, Mapping, Sequence
from typing import Protocol, cast

import numpy as np

from mmbatch.datasets.checks.coco_entries import check_coco_file
from mmbatch.datasets.checks.pipelines import converted_count, transforms_of
from mmbatch.datasets.wrappers import (
    concat_parts,
    data_info,
    iter_datasets,
    sampled_data_infos,
    wrapper_chain,
)
from mmbatch.errors import InputError
from mmbatch.hosts import has_class_name


class _Pipeline(Protocol):
    transforms: Sequence[object]


class _Source(Protocol):
    """mmpose's ``BaseCocoStyleDataset``."""

    ann_file: str
    pipeline: _Pipeline
    metainfo: Mapping[str, Sequence[Mapping[str, Sequence[str]]]]

    def __len__(self) -> int: ...


class _Head(Protocol):
    num_classes: int
    num_keypoints: int


def check_pose_training(dataset: object, model: object, hooks: Iterable[object] = ()) -> None:
    """Check each source's keypoints and categories against the model's head."""
    head = cast(_Head, getattr(model, 'head', None))
    combined = wrapper_chain(dataset)[-1]
    sources = [p for p in iter_datasets(dataset) if has_class_name(p, 'BaseCocoStyleDataset')]
    sources = [source for source in sources if len(source)]
    for source in sources:
        # Other heads may learn another skeleton than the data's, and have no categories.
        if has_class_name(head, 'YOLOXPoseHead'):
            _check_categories(source, head.num_classes)
            count = np.shape(data_info(source, 0).get('keypoints', [[]]))[1]
            count = converted_count(count, transforms_of(source, dataset)) if count else None
            if count not in (None, head.num_keypoints):
                raise InputError(
                    f'{source.ann_file} gives the model {count} keypoints, but its head has '
                    f'{head.num_keypoints}. Set model.head.num_keypoints, or give the source a '
                    f'KeypointConverter with num_keypoints={head.num_keypoints}.'
                )
    if has_class_name(combined, 'CombinedDataset') and concat_parts(combined):
        _check_shared_converter(combined.pipeline.transforms, hooks)
        _check_mixed_sources(combined.pipeline.transforms, sources)


def _check_shared_converter(shared: Sequence[object], hooks: Iterable[object]) -> None:
    """Refuse a converter in a ``CombinedDataset``'s shared pipeline, if a hook will drop it."""
    if not _includes(shared, 'KeypointConverter'):
        return
    for hook in hooks:
        later = getattr(hook, 'new_train_pipeline', None)
        keeps_dataset = not getattr(hook, 'new_train_dataset', None)
        if later and keeps_dataset and 'KeypointConverter' not in str(later):
            raise InputError(
                f"{type(hook).__name__} replaces CombinedDataset's pipeline, and so drops its "
                "KeypointConverter. Move that transform to each source's own pipeline."
            )


def _check_mixed_sources(shared: Sequence[object], sources: Sequence[_Source]) -> None:
    """Refuse to mix the samples of sources that have a converter with those that have none."""
    wrapped = [getattr(transform, 'transform', None) for transform in shared]
    unconverted = [source for source in sources if not source.pipeline.transforms]
    converts = any(_includes(source.pipeline.transforms, 'KeypointConverter') for source in sources)
    if unconverted and converts and _includes([*shared, *wrapped], 'MixImageTransform'):
        raise InputError(
            f"{unconverted[0].ann_file} has no KeypointConverter, so Mosaic can't join its "
            'keypoints with those of the sources that have one. Give it one that maps each '
            'keypoint to itself.'
        )


def _includes(transforms: Iterable[object], class_name: str) -> bool:
    return any(has_class_name(transform, class_name) for transform in transforms)


def _check_categories(source: _Source, num_classes: int) -> None:
    allowed = range(1, num_classes + 1)
    # Labelling tools may declare categories that no annotation uses. So if a declared category is
    # out of range, all samples are read. Otherwise a few are enough.
    declared = [category['id'] for category in source.metainfo.get('CLASSES') or ()]
    every = (data_info(source, index) for index in range(len(source)))
    for info in sampled_data_infos(source) if set(declared) <= set(allowed) else every:
        if odd := [id_ for id_ in np.ravel(info.get('category_id', ())) if id_ not in allowed]:
            raise InputError(
                f'{source.ann_file} has the category_id {odd[0]}, but mmpose numbers categories '
                f"from 1, and the model's head has {num_classes}. Change the id in the file, or "
                'remove those annotations.'
            )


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
