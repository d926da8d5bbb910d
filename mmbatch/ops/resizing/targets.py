"""Resizes boxes, points, masks and heatmaps. The arguments are never written to."""

import copy
from collections.abc import Sequence
from typing import Any, Protocol, cast

import numpy as np
import torch
from torch import Tensor

from mmbatch.errors import InputError, InputTypeError
from mmbatch.ops.buffer_pool import empty_array
from mmbatch.ops.checks import describe
from mmbatch.ops.devices import at_least_float32
from mmbatch.ops.resizing.image import (
    Array,
    fill_margins,
    fit_tensor,
    is_tv_tensor,
    resize_images,
    resize_nearest,
)

Polygons = Array | Sequence['Polygons']


class Masks(Protocol):
    """The attributes that mmdet's ``BitmapMasks`` and ``PolygonMasks`` share."""

    masks: Polygons
    height: int
    width: int


Maps = Array | Masks | list['Maps']


class Stretch:
    """A resize from the (height, width) ``old`` to ``new``, optionally padded to ``full``.

    Attributes:
        x, y: The scale factors.
        pads: Whether any padding is added. It is at the bottom and the right.
    """

    def __init__(self, old: Sequence[int], new: Sequence[int], full: Sequence[int] = ()) -> None:
        self.old = (old[0], old[1])
        self.y, self.x = new[0] / old[0], new[1] / old[1]
        self._padded = (full[0] / old[0], full[1] / old[1]) if full else (self.y, self.x)
        self.pads = self._padded != (self.y, self.x)
        self._factors: dict[tuple[object, ...], Array] = {}

    def shape(self, shape: Sequence[int]) -> tuple[int, int]:
        """Return the new (height, width) of a region that starts at the image's top left corner."""
        return _scale_shape(shape, self.y, self.x)

    def padded(self, shape: Sequence[int]) -> tuple[int, int]:
        """Return the (height, width) of a map of ``shape`` after resizing and padding."""
        return _scale_shape(shape, *self._padded)

    def homography(self, previous: np.ndarray | None) -> np.ndarray:
        """Return the 3×3 matrix of this resize, applied after ``previous`` if that is given."""
        matrix = np.array([self.x, 0, 0, 0, self.y, 0, 0, 0, 1.0]).reshape(3, 3)
        return (
            matrix if previous is None else (matrix @ previous).astype(_as_floats(previous).dtype)
        )

    def boxes(self, boxes: Array) -> Array:
        """Scale boxes (..., 4 or more) whose first columns are x1, y1, x2, y2."""
        return self._scale_columns(boxes, 4)

    def points(self, points: Array) -> Array:
        """Scale points (..., 2 or more) whose first columns are x, y."""
        return self._scale_columns(points, 2)

    def polygons(self, polygons: Polygons) -> Polygons:
        """Scale a flat polygon x, y, x, y, ..., or nested lists of such polygons."""
        if isinstance(polygons, (list, tuple)) and not (polygons and np.isscalar(polygons[0])):
            return [self.polygons(polygon) for polygon in polygons]
        flat = _as_floats(polygons)
        return self._scale_columns(flat, flat.shape[-1])

    def areas(self, areas: Array) -> Array:
        """Scale areas in pixels."""
        return _as_floats(areas) * (self.x * self.y)

    def masks(self, masks: Array) -> Array:
        """Resize (..., H, W) without blending values."""
        return resize_nearest(masks, self.shape(masks.shape[-2:]))

    def heatmaps(self, heatmaps: Array) -> Array:
        """Resize (..., H, W) maps of floats by interpolation. They keep their stride."""
        if isinstance(heatmaps, np.ndarray):
            return np.asarray(self.heatmaps(torch.from_numpy(heatmaps.copy())))
        shape = self.shape(heatmaps.shape[-2:])
        planes = heatmaps.reshape(1, heatmaps.shape[:-2].numel(), *heatmaps.shape[-2:])
        return resize_images(planes, shape).reshape(*heatmaps.shape[:-2], *shape)

    def _scale_columns(self, coordinates: Array, columns: int) -> Array:
        values = _as_floats(coordinates)
        width = values.shape[-1]
        is_tensor = isinstance(values, Tensor)
        key = (width, columns, is_tensor and values.device, values.dtype)
        factors: Any = self._factors.get(key)
        if factors is None:
            # Create the factors on the device, because a copy from the CPU would wait for it.
            factors = at_least_float32(values.new_ones(width)) if is_tensor else np.ones(width)
            factors[0:columns:2] *= self.x
            factors[1:columns:2] *= self.y
            self._factors[key] = factors
        scaled = values * factors
        return scaled.to(values.dtype) if is_tensor else scaled.astype(values.dtype)


def resize_tv_tensor(value: Any, stretch: Stretch, fill: int = 0) -> Tensor:
    """Resize and pad one of torchvision's ``tv_tensors``. ``fill`` pads a mask."""
    from torchvision import tv_tensors
    from torchvision.transforms.v2.functional import resize

    if is_tv_tensor(value, 'BoundingBoxes', 'KeyPoints'):
        resized = resize(value, list(stretch.shape(value.canvas_size)))
        return tv_tensors.wrap(resized, like=value, canvas_size=stretch.padded(value.canvas_size))
    if not isinstance(value, (tv_tensors.Mask, tv_tensors.Image, tv_tensors.Video)):
        raise InputError(
            f"A resize doesn't know the layout of a {type(value).__name__}. Convert it to one of "
            "torchvision's own tv_tensors, or store it under a key that begins with 'raw_'."
        )
    plain, full = value.as_subclass(Tensor), stretch.padded(value.shape[-2:])
    if isinstance(value, tv_tensors.Mask):
        return tv_tensors.wrap(pad_maps(stretch.masks(plain), full, fill), like=value)
    resized = fit_tensor(plain, stretch.shape(plain.shape[-2:]), full, 'bilinear', False, (0,))
    return tv_tensors.wrap(resized, like=value)


def resize_maps(name: str, maps: Maps, stretch: Stretch, blend: bool, fill: int = 0) -> Maps:
    """Resize and pad (..., H, W) maps, mmdet's masks, or a list of these. Each keeps its stride.

    Floats are interpolated if ``blend`` is set. Otherwise each pixel takes the nearest value.
    """
    if isinstance(maps, (Tensor, np.ndarray)) and maps.ndim > 1:
        blend = blend and is_float(maps) and not is_tv_tensor(maps, 'Mask')
        resized = stretch.heatmaps(maps) if blend else stretch.masks(maps)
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


def pad_maps(maps: Array, shape: tuple[int, int], value: float = 0) -> Array:
    """Pad (..., H, W) at the bottom and the right to at least ``shape``."""
    height, width = maps.shape[-2:]
    full = (*maps.shape[:-2], max(height, shape[0]), max(width, shape[1]))
    if full == maps.shape:
        return maps
    padded: Any = (
        maps.new_empty(full) if isinstance(maps, Tensor) else empty_array(full, maps.dtype)
    )
    padded[..., :height, :width] = maps
    fill_margins(padded, height, width, value)
    return padded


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


def is_float(array: Array) -> bool:
    return array.is_floating_point() if isinstance(array, Tensor) else array.dtype.kind == 'f'


def _scale_shape(shape: Sequence[int], y: float, x: float) -> tuple[int, int]:
    return max(1, round(shape[0] * y)), max(1, round(shape[1] * x))


def _as_floats(values: Polygons) -> Any:
    if isinstance(values, Tensor):
        return values if values.is_floating_point() else values.float()
    array = np.asarray(values)
    return array if array.dtype.kind == 'f' else array.astype(np.float32)
