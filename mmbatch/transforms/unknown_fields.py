"""Finds the fields that may lie in the image's frame, but that no host's record lists."""

import re
from collections.abc import Iterable, Sequence
from functools import lru_cache

import numpy as np
from PIL import Image
from torch import Tensor

from mmbatch.errors import InputError
from mmbatch.hosts import FIELD_KINDS
from mmbatch.hosts.mmengine.structures import Results
from mmbatch.ops.resizing.targets import is_float

_GEOMETRY = re.compile(
    r'(box|boxes|points|kpts|landmarks|joints|centers|centres|centroids|corners|coords|polygons|'
    r'contours|rois|masks?)(_ignore|_?[23]d|_xyxy|_xywh)?$'
)
_STILL = re.compile(
    r'^(img|label_map)$|^(ori|raw|num)_|'
    r'(^|_)(label|score|weight|visible|id|flag|logit|feat|feature|embedding|mat|matrix|shape)s?$'
)


def refuse_unknown_geometry(
    by: str, fields: Results, names: Iterable[str], shape: Sequence[int]
) -> None:
    """Raise for a field that a resize of an image of ``shape`` might leave behind."""
    for name in names:
        if _judge_name(name) is not False and may_be_geometry(name, fields[name], shape):
            raise InputError(
                f"{by} can't tell whether {name!r} lies in the image's pixels, or how to resize "
                'it. If it does, name it bboxes, points, polygons, masks or heatmaps. If it must '
                f"stay as it is, name it 'raw_{name}'."
            )


def may_be_geometry(name: str, value: object, shape: Sequence[int]) -> bool:
    """By its name, by its class, or by holding x, y pairs, boxes or a value for each pixel."""
    if (by_name := _judge_name(name)) is False:
        return False
    if isinstance(value, (Tensor, np.ndarray)):
        if value.ndim < 2:
            return bool(by_name and value.ndim and 'mask' not in name)
        covers_image = tuple(shape) in (value.shape[:2], value.shape[-2:])
        return bool(by_name or covers_image or (is_float(value) and value.shape[-1] in (2, 4)))
    if isinstance(value, (list, tuple)):
        return bool(by_name and value)
    if isinstance(value, Image.Image):
        return value.size[::-1] == tuple(shape)
    return hasattr(value, 'box_dim') or hasattr(value, 'to_ndarray')


@lru_cache(maxsize=1024)
def _judge_name(name: object) -> bool | None:
    """None if the name doesn't tell."""
    if name in FIELD_KINDS or _STILL.search(str(name)):
        return False
    return True if _GEOMETRY.search(str(name)) else None
