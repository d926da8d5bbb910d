"""Turns a sample's image, masks and boxes into their forms in flight, and back."""

from typing import Any

import numpy as np

from mmbatch.ops.lazy.image import LazyImage
from mmbatch.ops.lazy.layers import Pixels
from mmbatch.tracing.boxes import NumpyBoxes, as_the_hosts, quicken
from mmbatch.tracing.masks import LazyBitmapMasks

Results = dict[str, Any]


def make_picture(results: Results) -> bool:
    """Whether the sample's image is a picture, now that it has been made one if it could be."""
    if LazyImage.fits(results.get('img')):
        # The step that gave this array may write to it again before it is rendered.
        results['img'] = LazyImage(Pixels(results['img'].copy()))
    if is_picture := type(results.get('img')) is LazyImage:
        make_stencils(results)
    for sample in (results, *results.get('mix_results', ())):
        if 'gt_masks' not in sample:  # Masks make boxes by their registered class.
            quicken(sample.get('gt_bboxes'))
    return is_picture


def make_stencils(results: Results) -> None:
    masks: Any = results.get('gt_masks')
    if type(masks).__name__ == 'BitmapMasks':
        results['gt_masks'] = LazyBitmapMasks.of(
            type(masks), masks.masks, masks.height, masks.width
        )


def with_pixels(results: Any) -> Any:
    """The sample as a host's step would have left it, with arrays of its own."""
    if isinstance(results, dict):
        for key, value in results.items():
            results[key] = list(map(with_pixels, value)) if key == 'mix_results' else as_real(value)
    return results


def as_real(value: object) -> object:
    if type(value) is LazyImage:
        return value.pixels()
    if type(value) is LazyBitmapMasks:
        return value.real()
    if type(value) is np.ndarray and not value.flags.writeable:
        return value.copy()
    return as_the_hosts(value) if isinstance(value, NumpyBoxes) else value
