"""Runs the common methods of mmdet's ``HorizontalBoxes`` in NumPy, at a tenth of torch's cost."""

from collections.abc import Callable, Sequence
from functools import cache, partial
from typing import Any

import numpy as np
import torch

from mmbatch.tracing.tested import why_untested

# The columns of a box that give x and y of each of its four corners.
_CORNERS = np.array([[0, 1], [2, 1], [0, 3], [2, 3]])


class NumpyBoxes:
    """Mixin that overrides methods of ``HorizontalBoxes``.

    Attributes:
        array: The boxes, as (N, 4) float32. The host's other methods see them as ``tensor``.
    """

    array: np.ndarray

    @property
    def tensor(self) -> torch.Tensor:
        return torch.from_numpy(self.array)

    @tensor.setter
    def tensor(self, boxes: torch.Tensor) -> None:
        self.array = boxes.numpy()

    @property
    def widths(self) -> torch.Tensor:
        return torch.from_numpy(self.array[:, 2] - self.array[:, 0])

    @property
    def heights(self) -> torch.Tensor:
        return torch.from_numpy(self.array[:, 3] - self.array[:, 1])

    def rescale_(self, scale_factor: Sequence[float]) -> None:
        self.array = self.array * _for_both_corners(scale_factor)

    def translate_(self, distances: Sequence[float]) -> None:
        self.array = self.array + _for_both_corners(distances)

    def clip_(self, img_shape: Sequence[int]) -> None:
        boxes = self.array
        np.minimum(np.maximum(boxes, 0, out=boxes), _for_both_corners(img_shape[1::-1]), out=boxes)

    def flip_(self, img_shape: Sequence[int], direction: str = 'horizontal') -> None:
        if direction != 'horizontal':
            return super().flip_(img_shape, direction)  # type: ignore[misc]
        self.array[:, ::2] = np.float32(img_shape[1]) - self.array[:, 2::-2]

    def project_(self, homography_matrix: np.ndarray) -> None:
        corners = np.ones((len(self), 4, 3), np.float32)
        corners[..., :2] = self.array[:, _CORNERS]
        # NumPy's product could round differently from the host's.
        matrix = torch.as_tensor(homography_matrix, dtype=torch.float32)
        moved = torch.matmul(matrix, torch.from_numpy(corners.transpose(0, 2, 1))).numpy()
        points = moved[:, :2] / moved[:, 2:]
        self.array = np.concatenate([points.min(2), points.max(2)], 1)

    def is_inside(self, img_shape: Sequence[int], **options: object) -> torch.Tensor:
        if options:
            return super().is_inside(img_shape, **options)  # type: ignore[misc]
        x1, y1, x2, y2 = self.array.T
        return torch.from_numpy((x1 < img_shape[1]) & (y1 < img_shape[0]) & (x2 > 0) & (y2 > 0))

    def clone(self) -> 'NumpyBoxes':
        return _from_array(type(self), self.array.copy())

    def cat(self, box_list: Sequence[Any], dim: int = 0) -> 'NumpyBoxes':
        arrays = [b.array if isinstance(b, NumpyBoxes) else b.tensor.numpy() for b in box_list]
        return _from_array(type(self), np.concatenate(arrays, dim))

    def __len__(self) -> int:
        return len(self.array)

    def __getitem__(self, index: object) -> 'NumpyBoxes':
        if isinstance(index, np.ndarray) and index.ndim == 1:
            return _from_array(type(self), self.array[index])
        return super().__getitem__(index)  # type: ignore[misc]


#: The host's methods that ``NumpyBoxes`` replaces or skips.
BOX_METHODS = (
    '__init__',
    'widths',
    'heights',
    *(name for name, value in vars(NumpyBoxes).items() if callable(value)),
)


def use_numpy_boxes(boxes: Any) -> None:
    """Add the mixin to the class of ``boxes``, if they are mmdet's tested ``HorizontalBoxes``."""
    is_usual = _is_horizontal(type(boxes)) and boxes.tensor.dtype == torch.float32
    if is_usual and boxes.tensor.ndim == 2 and not why_untested(boxes, *BOX_METHODS):
        boxes.array = vars(boxes).pop('tensor').numpy()
        boxes.__class__ = _with_mixin(boxes.__class__)


def restore_host_boxes(boxes: Any) -> object:
    """Remove the mixin from the class of ``boxes``, if it has it. Return ``boxes``."""
    if isinstance(boxes, NumpyBoxes):
        vars(boxes)['tensor'] = torch.from_numpy(vars(boxes).pop('array'))
        boxes.__class__ = type(boxes).__bases__[1]
    return boxes


def get_numpy_box_type(get_box_type: Callable[[Any], Any], box_type: object) -> tuple[str, object]:
    """Replace mmdet's ``get_box_type``, so that ``LoadAnnotations`` makes ``NumpyBoxes``."""
    name, cls = get_box_type(box_type)
    is_tested = _is_horizontal(cls) and not why_untested(cls, *BOX_METHODS)
    return name, partial(_create, cls) if is_tested else cls


def _create(host_class: type, boxes: Any, **options: object) -> object:
    if type(boxes) is list and options == {'dtype': torch.float32}:
        array = np.array(boxes or np.empty((0, 4)), np.float32)
        if array.shape[1:] == (4,):
            return _from_array(_with_mixin(host_class), array)
    return host_class(boxes, **options)


def _is_horizontal(cls: type) -> bool:
    return cls.__name__ == 'HorizontalBoxes' and cls.__module__.startswith('mmdet.')


@cache
def _with_mixin(cls: type) -> type:
    return type(cls)(cls.__name__, (NumpyBoxes, cls), {'__module__': __name__})  # type: ignore[misc]


def _from_array(cls: type, array: np.ndarray) -> NumpyBoxes:
    boxes: NumpyBoxes = object.__new__(cls)
    boxes.array = array
    return boxes


def _for_both_corners(pair: Sequence[float]) -> np.ndarray:
    return np.array([*pair, *pair], np.float32)
