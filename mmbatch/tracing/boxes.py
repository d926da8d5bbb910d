"""mmdet's ``HorizontalBoxes`` with their moves in NumPy, whose calls cost a tenth of torch's."""

from collections.abc import Sequence
from functools import cache
from typing import Any

import numpy as np
import torch


class NumpyBoxes:
    """Goes before the host's class among the bases. Its ``tensor`` is (N, 4) float32."""

    tensor: torch.Tensor

    def rescale_(self, scale_factor: Sequence[float]) -> None:
        self.tensor = torch.from_numpy(self.tensor.numpy() * _twice(scale_factor))

    def translate_(self, distances: Sequence[float]) -> None:
        self.tensor = torch.from_numpy(self.tensor.numpy() + _twice(distances))

    def clip_(self, img_shape: Sequence[int]) -> None:
        boxes = self.tensor.numpy()
        np.minimum(np.maximum(boxes, 0, out=boxes), _twice(img_shape[1::-1]), out=boxes)

    def is_inside(self, img_shape: Sequence[int], **options: object) -> torch.Tensor:
        if options:
            return super().is_inside(img_shape, **options)  # type: ignore[misc]
        x1, y1, x2, y2 = self.tensor.numpy().T
        return torch.from_numpy((x1 < img_shape[1]) & (y1 < img_shape[0]) & (x2 > 0) & (y2 > 0))

    def clone(self) -> 'NumpyBoxes':
        return self._holding(self.tensor.numpy().copy())

    def cat(self, box_list: Sequence['NumpyBoxes'], dim: int = 0) -> 'NumpyBoxes':
        return self._holding(np.concatenate([boxes.tensor.numpy() for boxes in box_list], dim))

    def __getitem__(self, index: object) -> 'NumpyBoxes':
        if isinstance(index, np.ndarray) and index.ndim == 1:
            return self._holding(self.tensor.numpy()[index])
        return super().__getitem__(index)  # type: ignore[misc]

    def _holding(self, boxes: np.ndarray) -> 'NumpyBoxes':
        other = object.__new__(type(self))
        other.tensor = torch.from_numpy(boxes)
        return other


def quicken(boxes: Any) -> None:
    is_usual = type(boxes).__name__ == 'HorizontalBoxes' and type(boxes).__module__.startswith(
        'mmdet.'
    )
    if is_usual and boxes.tensor.dtype == torch.float32 and boxes.tensor.ndim == 2:
        boxes.__class__ = _quick_kind(boxes.__class__)


def as_the_hosts(boxes: NumpyBoxes) -> object:
    boxes.__class__ = type(boxes).__bases__[1]
    return boxes


@cache
def _quick_kind(kind: type) -> type:
    return type(kind)(kind.__name__, (NumpyBoxes, kind), {'__module__': __name__})  # type: ignore[misc]


def _twice(pair: Sequence[float]) -> np.ndarray:
    return np.array([*pair, *pair], np.float32)
