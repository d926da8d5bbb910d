"""Runs the common methods of mmdet's ``HorizontalBoxes`` in NumPy, at a tenth of torch's cost."""

from collections.abc import Sequence
from functools import cache
from typing import Any

import numpy as np
import torch

from mmbatch.tracing.tested import why_untested


class NumpyBoxes:
    """Mixin that overrides methods of ``HorizontalBoxes``. ``tensor`` is (N, 4) float32."""

    tensor: torch.Tensor

    def rescale_(self, scale_factor: Sequence[float]) -> None:
        self.tensor = torch.from_numpy(self.tensor.numpy() * _for_both_corners(scale_factor))

    def translate_(self, distances: Sequence[float]) -> None:
        self.tensor = torch.from_numpy(self.tensor.numpy() + _for_both_corners(distances))

    def clip_(self, img_shape: Sequence[int]) -> None:
        boxes = self.tensor.numpy()
        np.minimum(np.maximum(boxes, 0, out=boxes), _for_both_corners(img_shape[1::-1]), out=boxes)

    def is_inside(self, img_shape: Sequence[int], **options: object) -> torch.Tensor:
        if options:
            return super().is_inside(img_shape, **options)  # type: ignore[misc]
        x1, y1, x2, y2 = self.tensor.numpy().T
        return torch.from_numpy((x1 < img_shape[1]) & (y1 < img_shape[0]) & (x2 > 0) & (y2 > 0))

    def clone(self) -> 'NumpyBoxes':
        return self._from_array(self.tensor.numpy().copy())

    def cat(self, box_list: Sequence['NumpyBoxes'], dim: int = 0) -> 'NumpyBoxes':
        return self._from_array(np.concatenate([boxes.tensor.numpy() for boxes in box_list], dim))

    def __getitem__(self, index: object) -> 'NumpyBoxes':
        if isinstance(index, np.ndarray) and index.ndim == 1:
            return self._from_array(self.tensor.numpy()[index])
        return super().__getitem__(index)  # type: ignore[misc]

    def _from_array(self, boxes: np.ndarray) -> 'NumpyBoxes':
        other = object.__new__(type(self))
        other.tensor = torch.from_numpy(boxes)
        return other


#: The host's methods that ``NumpyBoxes`` replaces or skips.
BOX_METHODS = ('__init__', *(name for name, value in vars(NumpyBoxes).items() if callable(value)))


def use_numpy_boxes(boxes: Any) -> None:
    """Add the mixin to the class of ``boxes``, if they are mmdet's tested ``HorizontalBoxes``."""
    cls = type(boxes)
    is_mmdet = cls.__name__ == 'HorizontalBoxes' and cls.__module__.startswith('mmdet.')
    is_usual = is_mmdet and (boxes.tensor.dtype, boxes.tensor.ndim) == (torch.float32, 2)
    if is_usual and not why_untested(boxes, *BOX_METHODS):
        boxes.__class__ = _with_mixin(boxes.__class__)


def restore_host_boxes(boxes: NumpyBoxes) -> object:
    boxes.__class__ = type(boxes).__bases__[1]
    return boxes


@cache
def _with_mixin(cls: type) -> type:
    return type(cls)(cls.__name__, (NumpyBoxes, cls), {'__module__': __name__})  # type: ignore[misc]


def _for_both_corners(pair: Sequence[float]) -> np.ndarray:
    return np.array([*pair, *pair], np.float32)
