"""Resizes one target whose key is listed in ``FIELD_KINDS``. The target is never written to."""

import copy
from typing import Any, Protocol, cast

import numpy as np
from torch import Tensor

from mmbatch.errors import InputError, InputTypeError
from mmbatch.hosts import FIELD_KINDS
from mmbatch.ops.checks import describe
from mmbatch.ops.resizing.batches import is_tv_tensor
from mmbatch.ops.resizing.targets import Array, Polygons, Stretch, pad_maps


class Masks(Protocol):
    """The attributes that mmdet's ``BitmapMasks`` and ``PolygonMasks`` share."""

    masks: Polygons
    height: int
    width: int


Maps = Array | Masks | list['Maps']
#: The kinds in ``FIELD_KINDS`` that ``resize_field`` takes.
RESIZED_KINDS = {'boxes', 'points', 'areas', 'polygons', 'masks', 'classes', 'heatmaps'}


def resize_field(name: str, target: Any, stretch: Stretch, seg_pad_value: int) -> Any:
    """Resize the target that is stored under ``name``, as its kind in ``FIELD_KINDS`` requires."""
    kind = FIELD_KINDS[name]
    if kind == 'boxes':
        return _resize_boxes(name, target, stretch)
    if kind == 'points':
        if (columns := np.shape(target)[-1]) > 4:
            raise InputError(
                f'{name!r} has rows of {columns} numbers, but a resize takes one point in each '
                'row. Reshape it to (..., 2), or to (..., 3) with the visibility.'
            )
        return stretch.points(target)
    if kind == 'areas':
        return stretch.areas(target)
    if kind == 'polygons':
        return stretch.polygons(target)
    if isinstance(target, (Tensor, np.ndarray)):
        if name == 'mask' and target.ndim < 2:  # It selects tokens or samples, and not pixels.
            return target
        _check_map_shape(name, target, stretch.old)
    fill = seg_pad_value if kind == 'classes' else 0
    return resize_maps(name, target, stretch, kind == 'heatmaps', fill)


def _check_map_shape(name: str, maps: Array, image_shape: tuple[int, int]) -> None:
    """Raise if the last two axes of ``maps`` are probably not a height and a width."""
    if maps.shape[-2:] == image_shape:
        return
    # The hosts' keys may hold maps at a stride. A plain 'mask' of another size may be a text's.
    if name == 'mask' or (maps.ndim > 2 and maps.shape[-3:-1] == image_shape):
        raise InputError(
            f'A resize takes {name!r} as (..., H, W) for an image of {image_shape}, but got '
            f"{describe(maps)}. Move any channels to the front. If it doesn't cover the image, "
            f"store it under the key 'raw_{name}'."
        )


def _check_columns(name: str, boxes: Array, stretch: Stretch) -> None:
    """Raise if the extra columns belong to a rotated box or a quadrilateral, and not to a score."""
    if (columns := np.shape(boxes)[-1]) <= 4:
        return
    if columns != 8:
        # If both axes scale alike, (cx, cy, w, h, angle) scales as (x1, y1, x2, y2, score) does.
        if stretch.x == stretch.y or getattr(boxes, 'is_meta', False):
            return
        rows = boxes if isinstance(boxes, Tensor) else np.asarray(boxes)
        if not (rows[..., :2] > rows[..., 2:4]).any():
            return
    raise InputError(
        f'{name!r} has {columns} columns that are not x1, y1, x2, y2 and a score or label. Give '
        "rotated boxes as box objects, such as mmrotate's, and corners as (N, 4, 2)."
    )


def _resize_boxes(name: str, boxes: Any, stretch: Stretch) -> Any:
    if not hasattr(boxes, 'box_dim'):
        _check_columns(name, boxes, stretch)
        return stretch.boxes(boxes)
    if boxes.box_dim == 4:
        scaled = copy.copy(boxes)
        scaled.tensor = stretch.boxes(boxes.tensor)
    else:
        scaled = copy.deepcopy(boxes)
        scaled.rescale_((stretch.x, stretch.y))
    return scaled


def resize_maps(name: str, maps: Maps, stretch: Stretch, blend: bool, fill: int = 0) -> Maps:
    """Resize and pad (..., H, W) maps, mmdet's masks, or a list of these. Each keeps its stride.

    Floats are interpolated if ``blend`` is set. Otherwise each pixel takes the nearest value.
    """
    if isinstance(maps, (Tensor, np.ndarray)) and maps.ndim > 1:
        resized = (
            stretch.heatmaps(maps)
            if blend and not is_tv_tensor(maps, 'Mask')
            else stretch.masks(maps)
        )
        return pad_maps(resized, stretch.padded(maps.shape[-2:]), fill)
    if isinstance(maps, (list, tuple)):
        return [resize_maps(name, level, stretch, blend, fill) for level in maps]
    if isinstance(maps, (Tensor, np.ndarray)) or not hasattr(maps, 'masks'):
        raise InputTypeError(
            f"A resize takes '{name}' as a (..., H, W) array or tensor, or as mmdet's masks, but "
            f'got {describe(maps)}. Convert it with numpy.array first.'
        )
    masks, data = copy.copy(maps), maps.masks
    masks.height, masks.width = stretch.shape(shape := (maps.height, maps.width))
    masks.masks = stretch.masks(data) if isinstance(data, np.ndarray) else stretch.polygons(data)
    return pad_masks(masks, stretch.padded(shape), fill)


def pad_masks(masks: Array | Masks, shape: tuple[int, int], fill: int) -> Array | Masks:
    """Pad an array of masks or mmdet's masks at the bottom and the right, to at least ``shape``."""
    if isinstance(masks, (Tensor, np.ndarray)):
        return pad_maps(masks, shape, fill)
    padded = copy.copy(masks)
    padded.height, padded.width = max(masks.height, shape[0]), max(masks.width, shape[1])
    if isinstance(masks.masks, np.ndarray):
        padded.masks = pad_maps(masks.masks, shape, fill)
    return padded


def keep_square(old: Maps, resized: Maps) -> Maps:
    """Pad a resized ``heatmap_mask`` to a square, if it was square before the resize.

    The heads of YOLOX-Pose and RTMO divide both x and y by the mask's width when they sample it.
    """
    if not isinstance(old, (Tensor, np.ndarray)) or old.shape[-2] != old.shape[-1]:
        return resized
    side = max((mask := cast(Array, resized)).shape[-2:])
    return pad_maps(mask, (side, side))
