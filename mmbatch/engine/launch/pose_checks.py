"""Checks that each keypoint source fits its KeypointConverter, the model's head and the metric."""

import logging
import os
from collections.abc import Iterable, Mapping, Sequence
from typing import Protocol, cast

import numpy as np
from mmengine.logging import print_log

from mmbatch.datasets.checks.annotations import keypoint_names_in_file
from mmbatch.datasets.checks.coco_file import check_coco_file
from mmbatch.datasets.checks.geometry import side_and_part
from mmbatch.datasets.wrappers import (
    concat_parts,
    data_info,
    iter_datasets,
    sampled_data_infos,
    wrapper_chain,
)
from mmbatch.errors import InputError
from mmbatch.evaluation.ground_truth import Converter
from mmbatch.hosts import has_class_name

_KNOWN_PACKAGES = ('mmpose.', 'mmdet.', 'mmbatch.')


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
    names = getattr(combined, 'metainfo', {}).get('keypoint_id2name', {})
    sources = [p for p in iter_datasets(dataset) if has_class_name(p, 'BaseCocoStyleDataset')]
    sources = [source for source in sources if len(source)]
    for source in sources:
        count = _count_keypoints(source, combined, names)
        # Other heads may learn another skeleton than the data's, and have no categories.
        if has_class_name(head, 'YOLOXPoseHead'):
            _check_categories(source, head.num_classes)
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


def _count_keypoints(source: _Source, combined: object, names: Mapping[int, str]) -> int | None:
    """Return how many keypoints the model gets. None if a user's transform may change that."""
    count = np.shape(data_info(source, 0).get('keypoints', [[]]))[1]
    outer = getattr(combined, 'pipeline', None) if concat_parts(combined) else None
    for transform in (*source.pipeline.transforms, *getattr(outer, 'transforms', ())):
        is_known = type(transform).__module__.startswith(_KNOWN_PACKAGES)
        if has_class_name(transform, 'KeypointConverter') and count:
            _check_mapping(source, count, converter := cast(Converter, transform), names)
            count = converter.num_keypoints
        elif not is_known or has_class_name(transform, 'SingleHandConverter'):
            return None
    return count or None


def _check_mapping(
    source: _Source, count: int, converter: Converter, names: Mapping[int, str]
) -> None:
    file_names = keypoint_names_in_file(source, count)
    for start, end in converter.mapping:
        if np.max(start) >= count or end >= converter.num_keypoints:
            raise InputError(
                f'The KeypointConverter of {source.ann_file} has the pair {(start, end)}, but the '
                f'file has {count} keypoints and the skeleton {converter.num_keypoints}. Each pair '
                "is (the file's keypoint, the skeleton's), counted from 0."
            )
        name = file_names[start] if file_names and isinstance(start, int) else None
        # Not an error: converted datasets often keep another dataset's names.
        if name and _are_mirrored(name, names.get(end, '')):
            print_log(
                f"The KeypointConverter of {source.ann_file} takes the file's {name!r} as the "
                f"skeleton's {names[end]!r}. Check its pair {(start, end)}.",
                'current',
                logging.WARNING,
            )


def _are_mirrored(name: str, other: str) -> bool:
    """Return whether the two names are the left and the right of one body part."""
    sides, body_parts = zip(side_and_part(name), side_and_part(other), strict=True)
    return set(sides) == {'left', 'right'} and body_parts[0] == body_parts[1]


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
