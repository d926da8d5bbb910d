"""Checks that each keypoint source fits the model's head, and that its converter fits it."""

import logging
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Protocol, cast

import numpy as np
from mmengine.logging import print_log

from mmbatch.datasets.checks.reading import names_in_file
from mmbatch.datasets.checks.sides import side_and_part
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

_KNOWN = ('mmpose.', 'mmdet.', 'mmbatch.')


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
    whole = wrapper_chain(dataset)[-1]
    names = getattr(whole, 'metainfo', {}).get('keypoint_id2name', {})
    sources = list(_sources(dataset))
    for source in sources:
        count = _keypoints_given(source, whole, names)
        # Other heads may learn another skeleton than the data's, and have no categories.
        if has_class_name(head, 'YOLOXPoseHead'):
            _check_categories(source, head.num_classes)
            if count not in (None, head.num_keypoints):
                raise InputError(
                    f'{source.ann_file} gives the model {count} keypoints, but its head has '
                    f'{head.num_keypoints}. Set model.head.num_keypoints, or give the source a '
                    f'KeypointConverter with num_keypoints={head.num_keypoints}.'
                )
    if concat_parts(whole):
        _check_converters(
            sources,
            whole.pipeline.transforms if has_class_name(whole, 'CombinedDataset') else (),
            hooks,
        )


def _check_converters(
    sources: Sequence[_Source], outer: Sequence[object], hooks: Iterable[object]
) -> None:
    """Check where the sources of a ``CombinedDataset``, whose steps are ``outer``, convert."""
    if any(has_class_name(step, 'KeypointConverter') for step in outer):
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
    mixes = any(has_class_name(step, 'MixImageTransform') for step in (*outer, *wrapped))
    if bare and mixes and any(has_class_name(step, 'KeypointConverter') for step in steps):
        raise InputError(
            f"{bare[0].ann_file} has no KeypointConverter, so Mosaic can't join its keypoints with "
            'those of the sources that have one. Give it one that maps each keypoint to itself.'
        )


def _sources(dataset: object) -> Iterator[_Source]:
    return (
        p for p in iter_datasets(dataset) if has_class_name(p, 'BaseCocoStyleDataset') and len(p)
    )


def _keypoints_given(source: _Source, whole: object, names: Mapping[int, str]) -> int | None:
    """How many keypoints leave the pipelines. None if a step of the user's may change that."""
    count = np.shape(data_info(source, 0).get('keypoints', [[]]))[1]
    outer = getattr(whole, 'pipeline', None) if concat_parts(whole) else None
    for step in (*source.pipeline.transforms, *getattr(outer, 'transforms', ())):
        if has_class_name(step, 'KeypointConverter') and count:
            _check_mapping(source, count, converter := cast(Converter, step), names)
            count = converter.num_keypoints
        elif not type(step).__module__.startswith(_KNOWN) or has_class_name(
            step, 'SingleHandConverter'
        ):
            return None
    return count or None


def _check_mapping(
    source: _Source, count: int, converter: Converter, names: Mapping[int, str]
) -> None:
    own = names_in_file(source, count)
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


def _other_side(name: str, other: str) -> bool:
    """Whether the two name one body part, on the left and on the right."""
    sides, body_parts = zip(side_and_part(name), side_and_part(other), strict=True)
    return set(sides) == {'left', 'right'} and body_parts[0] == body_parts[1]


def _check_categories(source: _Source, num_classes: int) -> None:
    allowed = range(1, num_classes + 1)
    # Tools declare categories that no annotation has. Only then are all samples read.
    declared = [category['id'] for category in source.metainfo.get('CLASSES') or ()]
    every = (data_info(source, index) for index in range(len(source)))
    for info in sampled_data_infos(source) if set(declared) <= set(allowed) else every:
        if odd := [id_ for id_ in np.ravel(info.get('category_id', ())) if id_ not in allowed]:
            raise InputError(
                f'{source.ann_file} has the category_id {odd[0]}, but mmpose numbers categories '
                f"from 1, and the model's head has {num_classes}. Change the id in the file, or "
                'remove those annotations.'
            )
