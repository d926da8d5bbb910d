"""Adapts ``ResizeToPlan`` to mmpose's bottom-up pipelines."""

from collections.abc import Iterator

import numpy as np

from mmbatch.context import current_sample
from mmbatch.datasets.wrappers import concat_parts, wrapper_chain
from mmbatch.errors import InputError
from mmbatch.hosts import FIELD_KINDS, has_class_name
from mmbatch.hosts.mmengine.structures import Results
from mmbatch.ops.resizing.targets import Stretch

_FIXED_TARGETS = {name for name, kind in FIELD_KINDS.items() if kind in ('encoded', 'cropped')}


def is_pose(results: Results) -> bool:
    """Return whether the sample comes from an mmpose dataset or has passed mmpose's transforms."""
    return 'flip_indices' in results or 'input_size' in results


def is_training() -> bool:
    """Return whether the sample is for training. mmpose's metrics need unresized targets."""
    context = current_sample.get()
    if context is None:
        raise InputError(
            "Outside mmbatch's loops, ResizeToPlan cannot tell whether a pose sample is for "
            'training. Give it resize_targets=True to train, or False to evaluate.'
        )
    return not any(
        getattr(dataset, 'test_mode', False) for dataset in wrapper_chain(context.dataset)
    )


def set_input_window(results: Results, stretch: Stretch, full: tuple[int, int]) -> None:
    """Record which window of the original image the input shows.

    mmpose uses this window to map predictions back to the original image.
    """
    size = np.array(stretch.old[::-1], np.float64)
    window = np.asarray(results.get('input_scale', size))
    corner = results.get('input_center', size / 2) - window / 2
    window = window * full[::-1] / (size * (stretch.x, stretch.y))
    results['input_size'] = full[::-1]
    results['input_scale'] = window.astype(np.float32)
    results['input_center'] = (corner + window / 2).astype(np.float32)


def check_pipeline(
    transform: object, results: Results, full: tuple[int, int], training: bool
) -> None:
    """Raise if a target or a later transform needs a fixed input size, and prepare for a flip."""
    if fixed := _FIXED_TARGETS & results.keys():
        raise InputError(
            f'ResizeToPlan cannot rescale {min(fixed)}, which was made for one input size. '
            'Top-down models, and codecs with a fixed input_size, need a fixed scale.'
        )
    context = current_sample.get()
    following = _transforms_after(transform, context.dataset) if context else None
    # mmpose's RandomFlip misreads input_size as (h, w), but works without that key. Only prediction
    # needs the key, so training drops it if a flip follows, or if the pipeline is unknown.
    is_oblong = full[0] != full[1]
    is_unknown = following is None and (context is None or context.dataset is not None)
    flips = is_oblong and any(has_class_name(later, 'RandomFlip') for later in following or ())
    if training and (flips or (is_unknown and is_oblong)):
        del results['input_size']
    for later in following or ():
        if has_class_name(later, 'BottomupGetHeatmapMask') or (
            flips and not training and has_class_name(later, 'RandomFlip')
        ):
            raise InputError(
                f"mmpose's {type(later).__name__} would misplace the targets of an image resized "
                f'to {full[::-1]}. Move ResizeToPlan after it.'
            )
        size = getattr(codec := getattr(later, 'encoder', None), 'input_size', None)
        if size is not None and tuple(size) != full[::-1]:
            raise InputError(
                f'The codec {type(codec).__name__} encodes targets for input_size={size}, '
                f'but the planned scale is {full[::-1]}. Train it at one scale or, if it makes '
                'only heatmaps, move ResizeToPlan after GenerateTarget.'
            )


def _transforms_after(transform: object, dataset: object) -> list[object] | None:
    """Return the transforms that run after ``transform``, or None if ``dataset`` doesn't run it."""
    outer: list[object] = []
    for wrapper in wrapper_chain(dataset):
        transforms = list(_flatten(getattr(wrapper, 'pipeline', [])))
        if transform in transforms:
            return transforms[transforms.index(transform) + 1 :] + outer
        outer = transforms + outer
    for source in concat_parts(wrapper):
        if (inner := _transforms_after(transform, source)) is not None:
            return inner + outer
    return None


def _flatten(transform: object) -> Iterator[object]:
    """Yield a transform, or each one of a list, followed by the transforms that it wraps."""
    if isinstance(transform, list):
        for inner in transform:
            yield from _flatten(inner)
        return
    yield transform
    attributes = getattr(transform, '__dict__', {})
    for name in ('transforms', 'transform'):
        if name in attributes:
            yield from _flatten(attributes[name])
