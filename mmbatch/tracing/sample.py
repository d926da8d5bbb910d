"""Converts a sample's image, masks and boxes to their fast forms, and back to the host's.

The fast forms are ``LazyImage``, ``LazyBitmapMasks`` and ``NumpyBoxes``. Only tested code gets
to see them.
"""

import copy
import sys
from typing import Any

import numpy as np

from mmbatch.ops.lazy.image import LazyImage
from mmbatch.ops.lazy.layers import UINT8, Pixels
from mmbatch.tracing.boxes import restore_host_boxes, use_numpy_boxes
from mmbatch.tracing.masks import MASK_METHODS, LazyBitmapMasks
from mmbatch.tracing.proxy import unproxied
from mmbatch.tracing.tested import why_untested

Results = dict[str, Any]
#: The keys of a sample whose values may be in a fast form.
FAST_KEYS = ('img', 'gt_bboxes', 'gt_masks')
_IMMUTABLE = {str, int, float, bool, tuple, type(None)}


def is_lazy(image: object) -> bool:
    """Return whether ``image`` is a lazy uint8 image, to which more layers can be added."""
    return type(image) is LazyImage and image.is_pending and image.dtype == UINT8


def make_lazy(results: Results, force: bool = False) -> bool:
    """Convert a sample to its fast forms, and return whether its image is now lazy.

    Args:
        force: Convert it even if it ``has_aliases``, and the masks even if the image stays real.
    """
    has_lazy_image = is_lazy(results.get('img'))
    if not has_lazy_image:
        if not force and has_aliases(results):
            return False
        if has_lazy_image := LazyImage.accepts(results.get('img')):
            results['img'] = LazyImage(Pixels(results['img'].copy()))
    masks: Any = results.get('gt_masks')
    is_bitmap = (has_lazy_image or force) and type(masks).__name__ == 'BitmapMasks'
    if is_bitmap and not why_untested(masks, *MASK_METHODS):
        size = masks.height, masks.width
        results['gt_masks'] = LazyBitmapMasks.create(type(masks), masks.masks, *size)
    for sample in (results, *results.get('mix_results', ())):
        if 'gt_masks' in sample:  # Masks look up the class of the boxes in a registry.
            restore_host_boxes(sample.get('gt_bboxes'))
        elif 'gt_bboxes' in sample:
            use_numpy_boxes(sample['gt_bboxes'])
    return has_lazy_image


def make_real(results: Any) -> Any:
    """Convert a sample back to the host's forms, with arrays that nothing else uses."""
    if isinstance(results, dict):
        for key, value in results.items():
            results[key] = list(map(make_real, value)) if key == 'mix_results' else as_real(value)
        if 'dataset' in results:
            results['dataset'] = unproxied(results['dataset'])
    return results


def as_real(value: object) -> object:
    """Convert one value of a sample back to the host's form."""
    if type(value) is LazyImage:
        return value.pixels()
    if type(value) is LazyBitmapMasks:
        return value.real()
    if type(value) is np.ndarray and not value.flags.writeable:
        return value.copy()
    return restore_host_boxes(value)


def has_aliases(results: Results) -> bool:
    """Return whether other code holds the sample's real image, boxes or masks.

    After ``results['ori_img'] = results['img']``, a host's transform that writes in place changes
    both, and a fast form would change only one. The second reference can be anywhere, for example
    in an attribute of a user's transform, so this reads Python's reference counts.
    """
    if type(results.get('img')) is np.ndarray:
        if not results['img'].flags.writeable:  # It is the image cache's.
            return False
        arrays = [id(value) for value in results.values() if type(value) is np.ndarray]
        if len(set(arrays)) < len(arrays) or _is_view_of_shared_array(results['img']):
            return True
    keys = [key for key in FAST_KEYS if results.get(key) is not None]
    return any(_reference_count(results, key) > _ONE_REFERENCE for key in keys)


def quick_copy(value: Any, depth: int = 2) -> Any:
    """Replace ``copy.deepcopy`` in tested code. Copy only what that code may change in place.

    That is a sample's dict, and the arrays, lists and boxes directly in it.
    """
    cls = type(value)
    if cls in _IMMUTABLE or not depth:
        return value
    if cls is np.ndarray or cls is LazyImage:
        return value.copy()
    if cls is list:
        if depth == 1 or _IMMUTABLE.issuperset(map(type, value)):
            return value.copy()
        return [quick_copy(item, depth - 1) for item in value]
    if cls is dict:
        if type(value.get('img')) is np.ndarray and has_aliases(value):
            return copy.deepcopy(value)  # The copy must have the same aliases.
        copied = value.copy()
        for key, item in value.items():
            if key == 'mix_results':  # The partners of a mixing transform are samples too.
                copied[key] = quick_copy(item, 3)
            elif depth > 1 and type(item) not in _IMMUTABLE:
                copied[key] = quick_copy(item, depth - 1)
        return copied
    if hasattr(cls, 'box_dim'):
        return value.clone()
    # A transform replaces the masks by new ones, and never changes them.
    return value if hasattr(cls, 'rescale') else copy.deepcopy(value)


def _reference_count(holder: dict[str, Any], key: str) -> int:
    return sys.getrefcount(holder[key])


def _is_view_of_shared_array(array: np.ndarray) -> bool:
    is_view = isinstance(array.base, np.ndarray) and array.base.flags.owndata
    return is_view and sys.getrefcount(array.base) > _ONE_REFERENCE


_ONE_REFERENCE = _reference_count({'img': np.empty(0)}, 'img')
