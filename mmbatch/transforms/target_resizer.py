"""Finds the geometry among a sample's targets and resizes it, for both of mmbatch's resizes.

A value is recognised by its type (torchvision's ``tv_tensors``) or by its key (``FIELD_KINDS``).
Any other value that may be geometry raises an error, so that no target keeps the old size.
"""

import copy
import operator
import re
from collections import UserDict
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import is_dataclass
from enum import Enum
from functools import lru_cache
from itertools import chain, repeat
from pathlib import PurePath
from types import SimpleNamespace
from typing import Any

import numpy as np
from mmengine.structures import BaseDataElement
from PIL import Image
from torch import Tensor

from mmbatch.errors import InputError
from mmbatch.hosts import FIELD_KINDS
from mmbatch.hosts.mmengine.structures import Results
from mmbatch.ops.checks import describe
from mmbatch.ops.resizing.image import Array, Shape, is_tv_tensor
from mmbatch.ops.resizing.targets import (
    Stretch,
    is_float,
    keep_square,
    resize_maps,
    resize_tv_tensor,
)
from mmbatch.ops.tokens.label_maps import LabelMaps
from mmbatch.transforms.geometry import MOVES

_GEOMETRY_KEY = re.compile(
    r'(box|boxes|points|kpts|landmarks|joints|centers|centres|centroids|corners|coords|polygons|'
    r'contours|rois|masks?)(_ignore|_?[23]d|_xyxy|_xywh)?$'
)
_NON_GEOMETRY_KEY = re.compile(
    r'^(img|label_map)$|^num_|(^|_)(attention|attn|text|tokens?)_masks?$|'
    r'(^|_)(label|score|weight|visible|id|flag|logit|feat|feature|embedding|mat|matrix|shape)s?$'
)
_MAX_SOFT_LABEL = 1.01  # Mixing in half precision can round a little above 1.
_MAX_COORDINATES = 399  # COCO-WholeBody's 133 keypoints, each with x, y and a visibility.
_ARRAYS = (Tensor, np.ndarray)
_PLAIN_TYPES = {bool, int, float, str, type(None)}
_SCALARS = (*_PLAIN_TYPES, np.generic, bytes, PurePath, Enum)
#: The kinds in ``FIELD_KINDS`` that ``_resize_field`` takes.
_RESIZED_KINDS = {'boxes', 'points', 'areas', 'polygons', 'masks', 'classes', 'heatmaps'}


class TargetResizer:
    """Resizes targets that may be nested in dicts, lists and tuples. It never writes to a target.

    Args:
        caller: The name of the resize, for error messages.
        stretch: The change of the image's size.
        seg_pad_value: The value that pads segmentation maps.
        check_only: Raise the same errors, but return the targets unchanged.
    """

    def __init__(
        self, caller: str, stretch: Stretch, seg_pad_value: int = 0, check_only: bool = False
    ) -> None:
        self.caller, self.stretch = caller, stretch
        self.seg_pad_value, self.check_only = seg_pad_value, check_only

    def resize_fields(self, fields: Results, keys: Iterable[str]) -> None:
        """Replace the targets under ``keys`` in a pipeline's dict or in a data sample's fields.

        These also hold the hosts' own bookkeeping. So a value with an unknown key is refused only
        if it looks like geometry, and annotations that a later transform loads are skipped.
        """
        for key in keys:
            value, kind = fields[key], FIELD_KINDS.get(key)
            if kind in _RESIZED_KINDS:
                resize = self.resize_value if isinstance(value, _ARRAYS) else self.resize
                fields[key] = resize(value, key)
                if key == 'heatmap_mask' and 'heatmaps' not in fields:
                    fields[key] = keep_square(value, fields[key])
            elif isinstance(value, (list, tuple)):
                if kind or key == MOVES or not value:
                    continue
                if _is_container(value):
                    fields[key] = self.resize(value, key)
                elif _key_is_geometry(key):
                    raise _unknown_target(self.caller, value, key)
            elif type(value) in _PLAIN_TYPES:
                continue
            elif is_tv_tensor(value) or (not kind and isinstance(value, Mapping)):
                fields[key] = self.resize(value, key)
            elif may_be_geometry(key, value, self.stretch.old):
                raise _unknown_target(self.caller, value, key)

    def resize(self, target: Any, key: object = None) -> Any:
        """Return the resized ``target``. ``key`` is the key that it is stored under, if any."""
        if _is_kept(key):
            return target
        if not _is_container(target):
            return self.resize_value(target, key)
        # The field names of a named tuple serve as keys. The items of a list share the list's key.
        keys, values = getattr(target, '_fields', repeat(key)), target
        if isinstance(target, Mapping):
            keys, values = target.keys(), target.values()
        resized = list(map(self.resize, values, keys))
        if all(map(operator.is_, resized, values)):
            return target
        if not isinstance(target, Mapping):
            return getattr(target, '_make', type(target))(resized)
        copied = copy.copy(target) if isinstance(target, (dict, UserDict)) else {}
        copied.update(zip(keys, resized, strict=True))
        return copied

    def resize_value(self, value: Any, key: object) -> Any:
        """Resize a value that is not a container."""
        stretch, kind = self.stretch, FIELD_KINDS.get(str(key))
        if is_tv_tensor(value):
            stretch, fill = self.stretch_of(value), self.seg_pad_value if kind == 'classes' else 0
            return value if self.check_only else resize_tv_tensor(value, stretch, fill)
        if value is None or isinstance(value, str):
            return value
        if kind in _RESIZED_KINDS and (kind == 'areas' or not isinstance(value, _SCALARS)):
            if self.check_only:
                return value
            return _resize_field(str(key), value, stretch, self.seg_pad_value)
        if key is None and isinstance(value, _ARRAYS) and value.shape[-2:] == stretch.old:
            return value if self.check_only else resize_maps('mask', value, stretch, False)
        if not self._is_unaffected(value, key, kind):
            raise _unknown_target(self.caller, value, key)
        return value

    def stretch_of(self, value: object) -> Stretch:
        """Return the resize to apply to one of the ``tv_tensors``."""
        return self.stretch

    def _is_unaffected(self, value: Any, key: object, kind: str | None) -> bool:
        """Return whether a value that is not known geometry is still right after the resize."""
        if isinstance(value, LabelMaps):  # They cover the whole image, so padding would shift them.
            return not self.stretch.pads
        if isinstance(value, _SCALARS) or (isinstance(value, (list, tuple)) and not value):
            return kind not in _RESIZED_KINDS
        if kind or isinstance(value, Image.Image):
            return False
        if key is not None:
            if may_be_geometry(key, value, self.stretch.old):
                return False
            return (
                _key_is_geometry(key) is False
                or getattr(value, 'ndim', 0) < 2
                or (value.ndim == 2 and not may_be_coordinates(value))
            )
        if isinstance(value, (list, tuple)) and all(isinstance(item, _SCALARS) for item in value):
            value = np.asarray(value)
        return isinstance(value, _ARRAYS) and value.ndim < 2 and not may_be_coordinates(value)


def _unknown_target(caller: str, value: object, key: object) -> InputError:
    """Return the error for a value that may be geometry, but whose layout is unknown."""
    subject = f'the target ({describe(value)})' if key is None else repr(key)
    return InputError(
        f"{caller} can't tell whether {subject} is in the image's pixel coordinates, or how to "
        "resize it. If it is, wrap it in one of torchvision's tv_tensors, or store it as an array "
        'under the key bboxes, points, polygons, masks or heatmaps, in a dict or in data samples. '
        f"To keep it unchanged, as for a regression target, use the key 'raw_{key or 'target'}'."
    )


def may_be_coordinates(rows: Array) -> bool:
    """Return whether a vector (C,) or a batch of them (B, C) may hold pixel coordinates.

    A row of coordinates is a box with its score, or points of two or three numbers each. Soft
    labels have the same shape, but never exceed 1. Whole numbers count as class ids, unless a batch
    has two or four columns.
    """
    if not rows.ndim or 0 in rows.shape or (columns := rows.shape[-1]) > _MAX_COORDINATES:
        return False
    if not (columns == 5 or columns % 2 == 0 or (columns % 3 == 0 and columns > 3)):
        return False
    if not is_float(rows) and (rows.ndim < 2 or columns not in (2, 4)):
        return False
    if isinstance(rows, np.ndarray):
        return rows.dtype.kind in 'iuf' and bool(rows.max() > _MAX_SOFT_LABEL)
    # Reading a value waits for the device, so do that only for rows as short as a box.
    is_readable = rows.is_cpu or (columns <= 8 and not rows.is_meta)
    return is_readable and bool(rows.max() > _MAX_SOFT_LABEL)


def may_be_geometry(key: object, value: Any, shape: Shape | tuple[()]) -> bool:
    """Return whether ``value`` may be geometry that is not resized by its key.

    The signs are its key, its class, rows of 2 or 4 floats, or a value for each pixel of an image
    of ``shape``.
    """
    if _is_kept(key):
        return False
    if is_tv_tensor(value):
        return True
    if key in FIELD_KINDS:
        return FIELD_KINDS[str(key)] == 'unread' and getattr(value, 'ndim', 0) > 1
    if isinstance(value, Mapping):
        return any(k in FIELD_KINDS or may_be_geometry(k, v, shape) for k, v in value.items())
    if (by_key := _key_is_geometry(key)) is False:
        # Segmentation datasets often call their masks labels.
        return (
            key in ('label', 'labels')
            and isinstance(value, _ARRAYS)
            and value.ndim > 1
            and value.shape[-2:] == shape
        )
    if isinstance(value, _ARRAYS):
        if value.ndim < 2:
            return bool(by_key and value.ndim and 'mask' not in str(key))
        covers_image = shape in (value.shape[:2], value.shape[-2:])
        return by_key or covers_image or (is_float(value) and value.shape[-1] in (2, 4))
    if isinstance(value, (list, tuple)):
        items = value if _is_container(value) else ()
        return bool(by_key and value) or any(may_be_geometry(key, item, shape) for item in items)
    if isinstance(value, Image.Image):
        return value.size[::-1] == shape
    if isinstance(value, (BaseDataElement, SimpleNamespace)) or is_dataclass(value):
        fields = getattr(value, '__dict__', {}).items()
        return may_be_geometry(key, {k: v for k, v in fields if isinstance(v, _ARRAYS)}, shape)
    return hasattr(value, 'box_dim') or hasattr(value, 'to_ndarray')


@lru_cache(maxsize=1024)
def _is_kept(key: object) -> bool:
    """Return whether the key asks that its value is never resized, whatever it holds."""
    return str(key).startswith(('raw_', 'ori_'))


@lru_cache(maxsize=1024)
def _key_is_geometry(key: object) -> bool | None:
    """Return whether the key names geometry, or None if it gives no hint."""
    if _is_kept(key) or _NON_GEOMETRY_KEY.search(str(key)):
        return False
    return True if _GEOMETRY_KEY.search(str(key)) else None


def _is_container(value: object) -> bool:
    """Return whether ``value`` holds separate targets. Nested lists of numbers are one target."""
    if isinstance(value, (list, tuple)):
        return not isinstance(value, LabelMaps) and not _holds_only_scalars(value)
    return isinstance(value, Mapping)


def _holds_only_scalars(items: Sequence[Any]) -> bool:
    types = set(map(type, items))
    if types <= _PLAIN_TYPES:
        return True
    if types <= {list, tuple}:
        return _holds_only_scalars(list(chain.from_iterable(items)))
    return all(issubclass(cls, _SCALARS) for cls in types)


def _resize_field(name: str, target: Any, stretch: Stretch, seg_pad_value: int) -> Any:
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
