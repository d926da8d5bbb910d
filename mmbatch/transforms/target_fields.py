"""Makes the fields that the hosts' records list follow a resize. No target is written to."""

import copy
from collections.abc import Iterable
from typing import Protocol, cast

import numpy as np
from torch import Tensor

from mmbatch.errors import InputError, InputTypeError
from mmbatch.hosts import FIELD_KINDS
from mmbatch.hosts.mmengine.structures import Results
from mmbatch.ops.checks import describe
from mmbatch.ops.resizing.targets import Array, Polygons, Stretch, pad_maps


class Boxes(Protocol):
    """mmdet's box objects."""

    box_dim: int
    tensor: Array

    def rescale_(self, scale_factor: tuple[float, float]) -> None: ...


class Masks(Protocol):
    """mmdet's bitmap and polygon masks."""

    masks: Polygons
    height: int
    width: int


Maps = Array | Masks | list['Maps']
_SCALED = {'points': Stretch.points, 'areas': Stretch.areas, 'polygons': Stretch.polygons}


def resize_fields(fields: Results, names: Iterable[str], stretch: Stretch, fill: int = 0) -> None:
    """Replace the targets among ``names``. Maps of classes are padded with ``fill``."""
    for name in FIELD_KINDS.keys() & names:
        if (target := fields[name]) is None:
            continue
        if (kind := FIELD_KINDS[name]) == 'boxes':
            if not (is_object := hasattr(target, 'box_dim')):
                _check_columns(name, target, stretch)
            fields[name] = _resize_boxes(target, stretch) if is_object else stretch.boxes(target)
        elif kind in _SCALED:
            fields[name] = _SCALED[kind](stretch, target)
        elif kind in ('masks', 'classes', 'heatmaps'):
            value = fill if kind == 'classes' else 0
            fields[name] = resize_maps(name, target, stretch, kind == 'heatmaps', value)
            if name == 'heatmap_mask' and 'heatmaps' not in fields:
                fields[name] = keep_square(target, fields[name])


def _check_columns(name: str, boxes: Array, stretch: Stretch) -> None:
    """Refuse further columns that show a rotated box or a quadrilateral, and not a score."""
    if (columns := np.shape(boxes)[-1]) <= 4:
        return
    if columns != 8:
        # Under an even stretch, a centre, sides and an angle scale as corners and a score do.
        if stretch.x == stretch.y or getattr(boxes, 'is_meta', False):
            return
        rows = boxes if isinstance(boxes, Tensor) else np.asarray(boxes)
        if not (rows[..., :2] > rows[..., 2:4]).any():
            return
    raise InputError(
        f'{name!r} has {columns} columns that are not x1, y1, x2, y2 and a score or label. Give '
        "rotated boxes as box objects, such as mmrotate's, and corners as (N, 4, 2)."
    )


def _resize_boxes(boxes: Boxes, stretch: Stretch) -> Boxes:
    scaled = (copy.copy if boxes.box_dim == 4 else copy.deepcopy)(boxes)
    if boxes.box_dim == 4:
        scaled.tensor = stretch.boxes(boxes.tensor)
    else:
        scaled.rescale_((stretch.x, stretch.y))
    return scaled


def resize_maps(name: str, maps: Maps, stretch: Stretch, smooth: bool, fill: int = 0) -> Maps:
    """Resize and pad (..., H, W), mask objects or a list of levels, each keeping its stride."""
    if isinstance(maps, (Tensor, np.ndarray)) and maps.ndim > 1:
        resized = stretch.field(maps) if smooth else stretch.masks(maps)
        return pad_maps(resized, stretch.padded(maps.shape[-2:]), fill)
    if isinstance(maps, (list, tuple)):
        return [resize_maps(name, level, stretch, smooth, fill) for level in maps]
    if isinstance(maps, (Tensor, np.ndarray)) or not hasattr(maps, 'masks'):
        raise InputTypeError(
            f"A resize takes '{name}' as a (..., H, W) array or tensor, or as mmdet's masks, but "
            f'got {describe(maps)}. Convert it with numpy.array first.'
        )
    masks, given = copy.copy(maps), maps.masks
    masks.height, masks.width = stretch.shape(shape := (maps.height, maps.width))
    masks.masks = stretch.masks(given) if isinstance(given, np.ndarray) else stretch.polygons(given)
    return pad_masks(masks, stretch.padded(shape), fill)


def pad_masks(masks: Array | Masks, shape: tuple[int, int], fill: int) -> Array | Masks:
    """``pad_maps``, also for mask objects."""
    if isinstance(masks, (Tensor, np.ndarray)):
        return pad_maps(masks, shape, fill)
    padded = copy.copy(masks)
    padded.height, padded.width = max(masks.height, shape[0]), max(masks.width, shape[1])
    if isinstance(masks.masks, np.ndarray):
        padded.masks = pad_maps(masks.masks, shape, fill)
    return padded


def keep_square(old: Maps, resized: Maps) -> Maps:
    """Pad a lone ``heatmap_mask`` that was square to a square again.

    The heads of YOLOX-Pose and RTMO divide both x and y by its width to look into it.
    """
    if not isinstance(old, (Tensor, np.ndarray)) or old.shape[-2] != old.shape[-1]:
        return resized
    side = max((mask := cast(Array, resized)).shape[-2:])
    return pad_maps(mask, (side, side))
