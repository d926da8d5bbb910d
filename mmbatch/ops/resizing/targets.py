"""What a resize does to boxes, points, masks and maps. Nothing given is written to."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from mmbatch.ops.buffer_pool import empty_array
from mmbatch.ops.devices import at_least_float32
from mmbatch.ops.resizing.batches import Array, fill_margins, resize_images, resize_nearest

Polygons = Array | Sequence['Polygons']


class Stretch:
    """The change from one (height, width) to another, which may then be padded to ``full``."""

    def __init__(self, old: Sequence[int], new: Sequence[int], full: Sequence[int] = ()) -> None:
        self.y, self.x = new[0] / old[0], new[1] / old[1]
        self._padded = (full[0] / old[0], full[1] / old[1]) if full else (self.y, self.x)
        self._factors: dict[tuple[object, ...], Array] = {}

    def shape(self, shape: Sequence[int]) -> tuple[int, int]:
        """The new (height, width) of anything that starts at the image's top left corner."""
        return _times(shape, self.y, self.x)

    def padded(self, shape: Sequence[int]) -> tuple[int, int]:
        """As ``shape``, with padding that ends where the image's does, whatever the stride."""
        return _times(shape, *self._padded)

    def homography(self, earlier: np.ndarray | None) -> np.ndarray:
        """The 3×3 matrix of this change, after ``earlier`` if that is given."""
        matrix = np.array([self.x, 0, 0, 0, self.y, 0, 0, 0, 1.0]).reshape(3, 3)
        return matrix if earlier is None else (matrix @ earlier).astype(_floats(earlier).dtype)

    def boxes(self, boxes: Array) -> Array:
        """Scale (..., 4 or more) as x1, y1, x2, y2."""
        return self._scale_columns(boxes, 4)

    def points(self, points: Array) -> Array:
        """Scale (..., 2 or more) as x, y."""
        return self._scale_columns(points, 2)

    def polygons(self, polygons: Polygons) -> Polygons:
        """Scale a flat x, y, x, y, ..., or lists of them at any depth."""
        if isinstance(polygons, (list, tuple)) and not (polygons and np.isscalar(polygons[0])):
            return [self.polygons(polygon) for polygon in polygons]
        flat = _floats(polygons)
        return self._scale_columns(flat, flat.shape[-1])

    def areas(self, areas: Array) -> Array:
        """Scale areas in pixels."""
        return _floats(areas) * (self.x * self.y)

    def masks(self, masks: Array) -> Array:
        """Resize (..., H, W) without blending values."""
        return resize_nearest(masks, self.shape(masks.shape[-2:]))

    def field(self, field: Array) -> Array:
        """Resize (..., H, W), keeping its stride: floats smoothly, and other dtypes as masks."""
        if not is_float(field):
            return self.masks(field)
        if isinstance(field, np.ndarray):
            return np.asarray(self.field(torch.from_numpy(field.copy())))
        shape = self.shape(field.shape[-2:])
        planes = field.reshape(1, field.shape[:-2].numel(), *field.shape[-2:])
        return resize_images(planes, shape).reshape(*field.shape[:-2], *shape)

    def _scale_columns(self, given: Array, columns: int) -> Array:
        values = _floats(given)
        width = values.shape[-1]
        is_tensor = isinstance(values, Tensor)
        key = (width, columns, is_tensor and values.device, values.dtype)
        factors: Any = self._factors.get(key)
        if factors is None:
            # Filled where it is used: a copy from the host would wait for the device.
            factors = at_least_float32(values.new_ones(width)) if is_tensor else np.ones(width)
            factors[0:columns:2] *= self.x
            factors[1:columns:2] *= self.y
            self._factors[key] = factors
        scaled = values * factors
        return scaled.to(values.dtype) if is_tensor else scaled.astype(values.dtype)


def is_float(array: Array) -> bool:
    return array.is_floating_point() if isinstance(array, Tensor) else array.dtype.kind == 'f'


def _times(shape: Sequence[int], y: float, x: float) -> tuple[int, int]:
    return max(1, round(shape[0] * y)), max(1, round(shape[1] * x))


def _floats(values: Polygons) -> Any:
    if isinstance(values, Tensor):
        return values if values.is_floating_point() else values.float()
    array = np.asarray(values)
    return array if array.dtype.kind == 'f' else array.astype(np.float32)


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
