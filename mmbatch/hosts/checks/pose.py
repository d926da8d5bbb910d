"""Checks on COCO-format keypoint data, whose mistakes mmpose meets late, obscurely or never."""

import logging
import os
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Protocol, cast

import numpy as np
from mmengine.logging import print_log

from mmbatch.errors import InputError
from mmbatch.hosts.checks.coco_file import check_coco_file
from mmbatch.hosts.checks.sides import side_and_part
from mmbatch.hosts.records import is_a
from mmbatch.hosts.wrappers import data_info, every_dataset, layers, parts, spread_infos

_KNOWN = ('mmpose.', 'mmdet.', 'mmbatch.')


class _Pipeline(Protocol):
    transforms: Sequence[object]


class _Source(Protocol):
    """mmpose's ``BaseCocoStyleDataset``."""

    ann_file: str
    data_mode: str
    pipeline: _Pipeline
    metainfo: Mapping[str, Sequence[Mapping[str, Sequence[str]]]]

    def __len__(self) -> int: ...


class _Converter(Protocol):
    num_keypoints: int
    mapping: Sequence[tuple[int | Sequence[int], int]]


class _Head(Protocol):
    num_classes: int
    num_keypoints: int


class _Coco(Protocol):
    anno_file: Sequence[str]
    imgs: Mapping[object, Mapping[str, str]]
    anns: Mapping[object, Mapping[str, int]]


class _Metric(Protocol):
    coco: _Coco
    format_only: bool
    use_area: bool


def check_pose_training(dataset: object, model: object, hooks: Iterable[object] = ()) -> None:
    """Check each source's keypoints and categories against the model's head."""
    head = cast(_Head, getattr(model, 'head', None))
    whole = layers(dataset)[-1]
    names = getattr(whole, 'metainfo', {}).get('keypoint_id2name', {})
    sources = list(_sources(dataset))
    for source in sources:
        count = _keypoints_given(source, whole, names)
        # Other heads may learn another skeleton than the data's, and have no categories.
        if is_a(head, 'YOLOXPoseHead'):
            _check_categories(source, head.num_classes)
            if count not in (None, head.num_keypoints):
                raise InputError(
                    f'{source.ann_file} gives the model {count} keypoints, but its head has '
                    f'{head.num_keypoints}. Set model.head.num_keypoints, or give the source a '
                    f'KeypointConverter with num_keypoints={head.num_keypoints}.'
                )
    if parts(whole):
        _check_converters(
            sources, whole.pipeline.transforms if is_a(whole, 'CombinedDataset') else (), hooks
        )


def check_pose_evaluation(whole: object, metrics: Iterable[object]) -> None:
    """Check that ``CocoMetric`` can score its images."""
    dataset: _Source = layers(whole)[-1]
    if not is_a(dataset, 'BaseCocoStyleDataset'):
        return
    for metric in cast(Iterable[_Metric], metrics):
        # mmdet's metric of that name has no such attribute.
        if not is_a(metric, 'CocoMetric') or not getattr(metric, 'coco', 0) or metric.format_only:
            continue
        (file,), labels = metric.coco.anno_file, metric.coco.anns.values()
        if not os.path.exists(file):  # A copy with converted keypoints, which has been read.
            file = dataset.ann_file
        if file != dataset.ann_file:
            check_coco_file(file, scored=True)
        for info in spread_infos(dataset):
            listed = metric.coco.imgs.get(info['img_id'], {}).get('file_name')
            if listed is None or not str(np.ravel(info['img_path'])[0]).endswith(listed):
                raise InputError(
                    f"The evaluator reads {file}, which doesn't have {info['img_path']} of "
                    f'{dataset.ann_file} as image {info["img_id"]}. Give both the same ann_file.'
                )
        if metric.use_area and (bare := [label for label in labels if 'area' not in label]):
            raise InputError(
                f'Annotation {bare[0]["id"]} of {file} has no "area". Add it, or set '
                'use_area=False in the evaluator.'
            )
        found = {label['category_id'] for label in labels}
        if dataset.data_mode == 'bottomup' and found and 1 not in found:
            raise InputError(
                f'{file} has the category_id {min(found)}, but mmpose scores its predictions as '
                'category 1, so the AP would be 0. Change the id to 1 in the file.'
            )


def _check_converters(
    sources: Sequence[_Source], outer: Sequence[object], hooks: Iterable[object]
) -> None:
    """Check where the sources of a ``CombinedDataset``, whose steps are ``outer``, convert."""
    if any(is_a(step, 'KeypointConverter') for step in outer):
        for hook in hooks:
            later = getattr(hook, 'new_train_pipeline', None)
            if (
                later
                and 'KeypointConverter' not in str(later)
                and not getattr(hook, 'new_train_dataset', None)
            ):
                raise InputError(
                    f"{type(hook).__name__} replaces CombinedDataset's pipeline, and so drops its "
                    "KeypointConverter. Move that step to each source's own pipeline."
                )
    bare = [source for source in sources if not source.pipeline.transforms]
    steps = (step for source in sources for step in source.pipeline.transforms)
    wrapped = (getattr(step, 'transform', None) for step in outer)
    mixes = any(is_a(step, 'MixImageTransform') for step in (*outer, *wrapped))
    if bare and mixes and any(is_a(step, 'KeypointConverter') for step in steps):
        raise InputError(
            f"{bare[0].ann_file} has no KeypointConverter, so Mosaic can't join its keypoints with "
            'those of the sources that have one. Give it one that maps each keypoint to itself.'
        )


def _sources(dataset: object) -> Iterator[_Source]:
    return (p for p in every_dataset(dataset) if is_a(p, 'BaseCocoStyleDataset') and len(p))


def _keypoints_given(source: _Source, whole: object, names: Mapping[int, str]) -> int | None:
    """How many keypoints leave the pipelines. None if a step of the user's may change that."""
    count = np.shape(data_info(source, 0).get('keypoints', [[]]))[1]
    outer = getattr(whole, 'pipeline', None) if parts(whole) else None
    for step in (*source.pipeline.transforms, *getattr(outer, 'transforms', ())):
        if is_a(step, 'KeypointConverter') and count:
            _check_mapping(source, count, converter := cast(_Converter, step), names)
            count = converter.num_keypoints
        elif not type(step).__module__.startswith(_KNOWN) or is_a(step, 'SingleHandConverter'):
            return None
    return count or None


def _check_mapping(
    source: _Source, count: int, converter: _Converter, names: Mapping[int, str]
) -> None:
    categories = source.metainfo.get('CLASSES') or ()
    own = next((c['keypoints'] for c in categories if len(c.get('keypoints', ())) == count), None)
    for start, end in converter.mapping:
        if np.max(start) >= count or end >= converter.num_keypoints:
            raise InputError(
                f'The KeypointConverter of {source.ann_file} has the pair {(start, end)}, but the '
                f'file has {count} keypoints and the skeleton {converter.num_keypoints}. Each pair '
                "is (the file's keypoint, the skeleton's), counted from 0."
            )
        # Not an error: converted datasets often keep another dataset's names.
        if own and isinstance(start, int) and _other_side(own[start], names.get(end, '')):
            print_log(
                f"The KeypointConverter of {source.ann_file} takes the file's {own[start]!r} as "
                f"the skeleton's {names[end]!r}. Check its pair {(start, end)}.",
                'current',
                logging.WARNING,
            )


def _other_side(name: object, other: str) -> bool:
    """Whether the two name one body part, on the left and on the right."""
    sides, body_parts = zip(side_and_part(str(name)), side_and_part(other), strict=True)
    return set(sides) == {'left', 'right'} and body_parts[0] == body_parts[1]


def _check_categories(source: _Source, num_classes: int) -> None:
    allowed = range(1, num_classes + 1)
    # Tools declare categories that no annotation has. Only then are all samples read.
    declared = [category['id'] for category in source.metainfo.get('CLASSES') or ()]
    every = (data_info(source, index) for index in range(len(source)))
    for info in spread_infos(source) if set(declared) <= set(allowed) else every:
        if odd := [id_ for id_ in np.ravel(info.get('category_id', ())) if id_ not in allowed]:
            raise InputError(
                f'{source.ann_file} has the category_id {odd[0]}, but mmpose numbers categories '
                f"from 1, and the model's head has {num_classes}. Change the id in the file, or "
                'remove those annotations.'
            )
