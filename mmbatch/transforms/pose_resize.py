"""What mmpose's bottom-up pipelines need from a resize to a planned scale."""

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
    """Whether the sample comes from an mmpose dataset or has been through mmpose's transforms."""
    return 'flip_indices' in results or 'input_size' in results


def is_training() -> bool:
    """Whether targets are to follow the image. mmpose's metrics want them in the original's."""
    context = current_sample.get()
    if context is None:
        raise InputError(
            "Outside mmbatch's loops, ResizeToPlan cannot tell whether a pose sample is for "
            'training. Give it resize_targets=True to train, or False to evaluate.'
        )
    return not any(getattr(layer, 'test_mode', False) for layer in wrapper_chain(context.dataset))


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


def check_pipeline(step: object, results: Results, full: tuple[int, int], training: bool) -> None:
    """Serve the steps around ``step``, and refuse those that would misplace targets."""
    if fixed := _FIXED_TARGETS & results.keys():
        raise InputError(
            f'ResizeToPlan cannot rescale {min(fixed)}, which was made for one input size. '
            'Top-down models, and codecs with a fixed input_size, need a fixed scale.'
        )
    context = current_sample.get()
    steps = _steps_after(step, context.dataset) if context else None
    # mmpose's RandomFlip misreads input_size as (h, w), and is right without it. Only predictions
    # need that key, so training drops it before a flip, or before unknown steps that may hold one.
    is_oblong = full[0] != full[1]
    unseen = steps is None and (context is None or context.dataset is not None)
    flips = is_oblong and any(has_class_name(later, 'RandomFlip') for later in steps or ())
    if training and (flips or (unseen and is_oblong)):
        del results['input_size']
    for later in steps or ():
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


def _steps_after(step: object, dataset: object) -> list[object] | None:
    """The transforms that run after ``step``, or None if it is in no pipeline of ``dataset``."""
    outer: list[object] = []
    for layer in wrapper_chain(dataset):
        steps = list(_unwrapped(getattr(layer, 'pipeline', [])))
        if step in steps:
            return steps[steps.index(step) + 1 :] + outer
        outer = steps + outer
    for part in concat_parts(layer):
        if (inner := _steps_after(step, part)) is not None:
            return inner + outer
    return None


def _unwrapped(step: object) -> Iterator[object]:
    """A step or a list of steps, with all the steps inside them, in order."""
    if isinstance(step, list):
        for inner in step:
            yield from _unwrapped(inner)
        return
    yield step
    held = getattr(step, '__dict__', {})
    for name in ('transforms', 'transform', 'step'):
        if name in held:
            yield from _unwrapped(held[name])
