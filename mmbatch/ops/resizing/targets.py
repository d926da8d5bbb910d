"""What a resize does to boxes, points, masks and maps. Nothing given is written to."""

import copy
from typing import Any

import numpy as np
import torch
from torch import Tensor

from mmbatch.ops.memory import empty_array
from mmbatch.ops.resizing.batches import fill_margins, resize_images, resize_nearest

#: mmpose's targets that are encoded for one input size, as array positions or offsets on a grid.
ENCODED_TARGETS = frozenset(
    (
        'displacements',
        'instance_coords',
        'keypoint_indices',
        'keypoint_x_labels',
        'keypoint_y_labels',
    )
)


class Stretch:
    """The change from one (height, width) to another. It takes tensors and arrays alike."""

    def __init__(self, old: tuple[int, int], new: tuple[int, int]) -> None:
        self.x = new[1] / old[1]
        self.y = new[0] / old[0]
        self._factors: dict[tuple[Any, ...], Any] = {}

    def shape(self, shape: Any) -> tuple[int, int]:
        """The new (height, width) of anything that starts at the image's top left corner."""
        return max(1, round(shape[0] * self.y)), max(1, round(shape[1] * self.x))

    def homography(self, earlier: Any = None) -> np.ndarray:
        """The 3×3 matrix of this change, after ``earlier`` if that is given."""
        matrix = np.array([self.x, 0, 0, 0, self.y, 0, 0, 0, 1.0]).reshape(3, 3)
        return matrix if earlier is None else (matrix @ earlier).astype(_floats(earlier).dtype)

    def boxes(self, boxes: Any) -> Any:
        """Scale (..., 4 or more) as x1, y1, x2, y2, or one of mmdet's box objects."""
        if not hasattr(boxes, 'box_dim'):
            return self._scale_columns(boxes, 4)
        scaled = copy.copy(boxes)
        if boxes.box_dim == 4:
            scaled.tensor = self._scale_columns(boxes.tensor, 4)
        else:
            scaled.tensor = boxes.tensor.clone()
            scaled.rescale_((self.x, self.y))
        return scaled

    def points(self, points: Any) -> Any:
        """Scale (..., 2 or more) as x, y."""
        return self._scale_columns(points, 2)

    def polygons(self, polygons: Any) -> Any:
        """Scale a flat x, y, x, y, ..., or lists of them at any depth."""
        if isinstance(polygons, (list, tuple)) and not (polygons and np.isscalar(polygons[0])):
            return [self.polygons(polygon) for polygon in polygons]
        flat = _floats(polygons)
        return self._scale_columns(flat, flat.shape[-1])

    def areas(self, areas: Any) -> Any:
        """Scale areas in pixels."""
        return _floats(areas) * (self.x * self.y)

    def masks(self, masks: Any) -> Any:
        """Resize (..., H, W) without blending values, or mmdet's bitmap or polygon masks."""
        if isinstance(masks, (Tensor, np.ndarray)):
            return resize_nearest(masks, self.shape(masks.shape[-2:]))
        if isinstance(masks, (list, tuple)):
            return [self.masks(mask) for mask in masks]
        resized = copy.copy(masks)
        resized.height, resized.width = self.shape((masks.height, masks.width))
        is_bitmap = isinstance(masks.masks, np.ndarray)
        resized.masks = self.masks(masks.masks) if is_bitmap else self.polygons(masks.masks)
        return resized

    def field(self, field: Any) -> Any:
        """Resize (..., H, W), keeping its stride: floats smoothly, and other dtypes as masks."""
        if isinstance(field, (list, tuple)):
            return [self.field(level) for level in field]
        is_array = isinstance(field, np.ndarray)
        if not (field.dtype.kind == 'f' if is_array else field.is_floating_point()):
            return self.masks(field)
        tensor = torch.from_numpy(field.copy()) if is_array else field
        shape = self.shape(field.shape[-2:])
        planes = tensor.reshape(1, tensor.shape[:-2].numel(), *tensor.shape[-2:])
        resized = resize_images(planes, shape).reshape(*field.shape[:-2], *shape)
        return resized.numpy() if is_array else resized

    def _scale_columns(self, values: Any, columns: int) -> Any:
        values = _floats(values)
        width = values.shape[-1]
        if self.x == self.y and width == columns:
            return values * self.x
        device = values.device if isinstance(values, Tensor) else None
        key = (width, columns, device, values.dtype)
        if key not in self._factors:
            # Filled where it is used: a copy from the host would wait for the device.
            factors: Any = np.ones(width) if device is None else _ones(width, values)
            factors[0:columns:2] *= self.x
            factors[1:columns:2] *= self.y
            self._factors[key] = factors
        scaled = values * self._factors[key]
        return scaled.astype(values.dtype) if device is None else scaled.to(values.dtype)


def _ones(width: int, like: Tensor) -> Tensor:
    return like.new_ones(width, dtype=torch.promote_types(like.dtype, torch.float32))


def _floats(values: Any) -> Any:
    if isinstance(values, Tensor):
        return values if values.is_floating_point() else values.float()
    values = np.asarray(values)
    return values if values.dtype.kind == 'f' else values.astype(np.float32)


def pad_maps(maps: Any, shape: tuple[int, int], value: float = 0) -> Any:
    """Pad (..., H, W), or mmdet's masks, at the bottom and the right to at least ``shape``."""
    if isinstance(maps, (Tensor, np.ndarray)):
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
    padded = copy.copy(maps)
    padded.height, padded.width = max(maps.height, shape[0]), max(maps.width, shape[1])
    if isinstance(maps.masks, np.ndarray):
        padded.masks = pad_maps(maps.masks, shape, value)
    return padded


def keep_square(old: Any, resized: Any) -> Any:
    """Pad a lone ``heatmap_mask`` that was square to a square again.

    The heads of YOLOX-Pose and RTMO divide both x and y by its width to look into it.
    """
    if isinstance(old, list) or old.shape[-2] != old.shape[-1]:
        return resized
    side = max(resized.shape[-2:])
    return pad_maps(resized, (side, side))
