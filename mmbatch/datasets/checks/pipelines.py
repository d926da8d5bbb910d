"""Finds the labels of a host's dataset that don't fit its pipeline, or the model's skeleton."""

from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import numpy as np

from mmbatch.datasets.checks.geometry import side_and_part
from mmbatch.datasets.checks.labels import TRAINING, DatasetCheck, Finding, skeleton_names
from mmbatch.datasets.pipelines import own_transforms, with_nested
from mmbatch.datasets.wrappers import concat_parts, wrapper_chain
from mmbatch.hosts import has_class_name

#: The configs of a run's hooks.
Hooks = Sequence[Mapping[str, Any]]

_KNOWN_PACKAGES = ('mmpose.', 'mmdet.', 'mmcv.', 'mmbatch.')
_MAX_LISTED = 100


def transforms_of(leaf: object, whole: object) -> list[Any]:
    """Return the transforms that a leaf's samples go through inside ``whole``, in their order."""
    return list(with_nested([t for layer in _layers(leaf, whole) for t in own_transforms(layer)]))


def _layers(leaf: object, whole: object) -> list[object]:
    chain = wrapper_chain(whole)
    inner = next(filter(None, (_layers(leaf, part) for part in concat_parts(chain[-1]))), [])
    return [*inner, *reversed(chain)] if inner or chain[-1] is leaf else []


def pipeline_findings(check: DatasetCheck, whole: object, hooks: Hooks) -> Iterator[Finding]:
    transforms = transforms_of(check.dataset, whole)
    if has_class_name(check.dataset, 'BaseCocoStyleDataset'):
        yield from _skeleton_findings(check, whole, transforms)
        return
    found, rows = check.labels.annotations, check.labels.without_mask.tolist()
    if any(_is_mmdets(each, 'LoadAnnotations') and each.with_mask for each in transforms):
        text = (
            'has no valid "segmentation", but the pipeline loads masks. Give it one, or remove it. '
            f'The file has {len(rows):,} such annotations.'
        )
        for row in rows[:_MAX_LISTED]:
            yield Finding.about(found, row, 'no_mask', 'fault', text, stops=True)
    is_background = check.labels.used.any() and not (check.labels.classes >= 0).any()
    if is_background and check.split == TRAINING and (where := _rejecting_crop(transforms, hooks)):
        text = (
            "no image has an object of the dataset's classes, so RandomCrop would reject every "
            f'sample of the source {check.source}. Set allow_negative_crop=True in {where}, or '
            'give the source with --data and `background: true`.'
        )
        yield Finding('rejected_source', 'fault', text, stops=True)


def _rejecting_crop(transforms: Sequence[Any], hooks: Hooks) -> str | None:
    """Return which ``RandomCrop`` rejects a sample that has no object, if one does."""
    for transform in transforms:
        if _is_mmdets(transform, 'RandomCrop') and not transform.allow_negative_crop:
            return "its pipeline's RandomCrop"
        # A transform that mixes in other sources' images brings their objects. A cached one takes
        # its images from its own dataset.
        if hasattr(transform, 'get_indexes') and not hasattr(transform, 'results_cache'):
            break
    for config in (config for hook in hooks for config in hook.get('switch_pipeline') or ()):
        is_a_crop = config.get('type') in ('RandomCrop', 'mmdet.RandomCrop')
        if is_a_crop and not config.get('allow_negative_crop'):
            return "the RandomCrop of PipelineSwitchHook's switch_pipeline"
    return None


def _is_mmdets(transform: object, name: str) -> bool:
    return type(transform).__name__ == name and type(transform).__module__.startswith('mmdet.')


def converted_count(count: int, transforms: Sequence[Any]) -> int | None:
    """Return how many keypoints the model gets. None if a user's transform may change that."""
    for transform in transforms:
        is_known = type(transform).__module__.startswith(_KNOWN_PACKAGES)
        if has_class_name(transform, 'KeypointConverter'):
            count = transform.num_keypoints
        elif not is_known or has_class_name(transform, 'SingleHandConverter'):
            return None
    return count


def _skeleton_findings(
    check: DatasetCheck, whole: object, transforms: list[Any]
) -> Iterator[Finding]:
    outer = wrapper_chain(whole)[-1]
    is_combined = has_class_name(outer, 'CombinedDataset')
    skeleton = skeleton_names(outer if is_combined else check.dataset)
    count = first_count = check.labels.annotations.keypoints.shape[1]
    if not count or not skeleton:
        return
    at = [i for i, each in enumerate(transforms) if has_class_name(each, 'KeypointConverter')]
    if converted_count(count, transforms[: at[-1]] if at else transforms) is None:
        return
    for converter in (transforms[index] for index in at):
        for start, end in converter.mapping:
            if np.max(start) >= count or end >= converter.num_keypoints:
                text = (
                    f'there are {count} keypoints, and its KeypointConverter makes '
                    f'{converter.num_keypoints}, but that has the pair {(start, end)}. Each pair '
                    "is (the file's keypoint, the skeleton's), counted from 0."
                )
                yield Finding('keypoint_mapping', 'fault', text, stops=True)
                return
        count = converter.num_keypoints
    if count == len(skeleton) and len(at) < 2:
        pairs = transforms[at[0]].mapping if at else [(i, i) for i in range(first_count)]
        yield from _mirrored_pairs(check, pairs, skeleton, is_sure=bool(at) or is_combined)
    # A lone dataset may keep its own skeleton, while a converter makes the model's.
    flips = not at and any(has_class_name(each, 'RandomFlip') for each in transforms)
    if count != len(skeleton) and check.split == TRAINING and (is_combined or flips):
        text = (
            f'the annotations give {count} keypoints, but the skeleton in the metainfo has '
            f'{len(skeleton)}. Correct the metainfo, or give the source a KeypointConverter with '
            f'num_keypoints={len(skeleton)}.'
        )
        yield Finding('keypoint_mapping', 'fault', text, stops=True)


def _mirrored_pairs(
    check: DatasetCheck, pairs: Sequence[tuple[Any, int]], skeleton: list[str], is_sure: bool
) -> Iterator[Finding]:
    """Report a pair that takes a left keypoint for a right one, or the other way round."""
    found = check.labels.annotations
    own = skeleton_names(check.dataset)
    own = own if own != skeleton and len(own) == found.keypoints.shape[1] else []
    names = found.keypoint_names or own
    for start, end in pairs if names else ():
        if isinstance(start, int) and _are_mirrored(names[start], skeleton[end]):
            # A converted file may keep another dataset's names, so the metainfo counts too.
            stops = is_sure and not (
                own and side_and_part(own[start]) == side_and_part(skeleton[end])
            )
            text = (
                f"the keypoint {names[start]!r} would be trained as the skeleton's "
                f"{skeleton[end]!r}. Correct the pair {(start, end)} in the source's "
                "KeypointConverter or, if the file's names are wrong, correct those."
            )
            yield Finding('keypoint_mapping', 'fault' if stops else 'doubt', text, stops=stops)
            return


def _are_mirrored(name: str, other: str) -> bool:
    """Return whether the two names are the left and the right of one body part."""
    sides, body_parts = zip(side_and_part(name), side_and_part(other), strict=True)
    return set(sides) == {'left', 'right'} and body_parts[0] == body_parts[1]
