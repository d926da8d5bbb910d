"""Takes the place of mmdet's ``BitmapMasks`` while a sample is in flight."""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from mmbatch.ops.lazy.mask import LazyMask, nearest, shifted


class LazyBitmapMasks:
    """Notes the moves that keep rows and columns apart. All else is asked of the real masks.

    Args:
        kind: mmdet's class.
    """

    def __init__(self, kind: type, stencils: Sequence[LazyMask], height: int, width: int) -> None:
        self.kind, self.stencils, self.height, self.width = kind, stencils, int(height), int(width)

    @classmethod
    def of(cls, kind: type, masks: Sequence[Any], height: int, width: int) -> object:
        """As ``kind(masks, height, width)``. Some of the masks may be stencils already."""
        if all(mask.dtype == np.uint8 and mask.shape == (height, width) for mask in masks):
            stencils = [mask if type(mask) is LazyMask else LazyMask.of(mask) for mask in masks]
            return cls(kind, stencils, height, width)
        return kind([np.asarray(mask) for mask in masks], height, width)

    def real(self) -> Any:
        masks = self.kind([], self.height, self.width)  # Given masks, it would copy them.
        masks.masks = np.zeros((len(self), self.height, self.width), np.uint8)
        for stencil, blank in zip(self.stencils, masks.masks, strict=True):
            stencil.draw(blank)
        return masks

    def __len__(self) -> int:
        return len(self.stencils)

    def __getitem__(self, index: Any) -> 'LazyBitmapMasks':
        chosen = [self.stencils[place] for place in np.ravel(np.arange(len(self))[index])]
        return LazyBitmapMasks(self.kind, chosen, self.height, self.width)

    def __getattr__(self, name: str) -> object:
        if name.startswith('__') or name == 'stencils':
            raise AttributeError(name)
        return getattr(self.real(), name)

    def cat(self, parts: Sequence[Any]) -> object:
        shapes = {(part.height, part.width) for part in parts}
        if len(shapes) == 1 and all(isinstance(part, LazyBitmapMasks) for part in parts):
            return LazyBitmapMasks(
                self.kind, [s for part in parts for s in part.stencils], *shapes.pop()
            )
        real = [part.real() if isinstance(part, LazyBitmapMasks) else part for part in parts]
        return real[0].cat(real)

    def resize(self, out_shape: tuple[int, int], interpolation: str = 'nearest') -> object:
        if interpolation != 'nearest':
            return self.real().resize(out_shape, interpolation)
        return self._moved(nearest, out_shape)

    def rescale(self, scale: object, interpolation: str = 'nearest') -> object:
        empty = self.kind([], self.height, self.width).rescale(scale)
        return self.resize((empty.height, empty.width), interpolation)

    def pad(self, out_shape: tuple[int, int], pad_val: int = 0) -> object:
        if pad_val or out_shape[0] < self.height or out_shape[1] < self.width:
            return self.real().pad(out_shape, pad_val)
        return self._moved(shifted, out_shape)

    def flip(self, flip_direction: str = 'horizontal') -> 'LazyBitmapMasks':
        rows = np.arange(self.height)[:: 1 if flip_direction == 'horizontal' else -1]
        return self._taken(
            rows, np.arange(self.width)[:: 1 if flip_direction == 'vertical' else -1]
        )

    def crop(self, bbox: np.ndarray) -> object:
        x1, y1, x2, y2 = np.clip(bbox, 0, (self.width, self.height) * 2)
        if x2 <= x1 or y2 <= y1:
            return self.real().crop(bbox)
        return self._taken(np.arange(y1, y2), np.arange(x1, x2))

    def translate(
        self,
        out_shape: tuple[int, int],
        offset: float,
        direction: str = 'horizontal',
        **options: object,
    ) -> object:
        if options or offset != int(offset):
            return self.real().translate(out_shape, offset, direction, **options)
        down, across = (0, int(offset)) if direction == 'horizontal' else (int(offset), 0)
        rows = shifted(self.height, out_shape[0], down)
        return self._taken(rows, shifted(self.width, out_shape[1], across))

    def _moved(
        self, places: Callable[[int, int], np.ndarray], shape: tuple[int, int]
    ) -> 'LazyBitmapMasks':
        return self._taken(places(self.height, shape[0]), places(self.width, shape[1]))

    def _taken(self, rows: np.ndarray, columns: np.ndarray) -> 'LazyBitmapMasks':
        moved = [stencil.moved(rows, columns) for stencil in self.stencils]
        return LazyBitmapMasks(self.kind, moved, len(rows), len(columns))


def decoded(decode: Callable[[Any], np.ndarray], rle: Any) -> LazyMask | np.ndarray:
    """As COCO's ``decode``, which fills the whole mask a byte at a time."""
    if isinstance(rle, dict) and isinstance(rle['counts'], bytes) and rle['counts']:
        runs, (height, width) = _runs(rle['counts']), rle['size']
        if runs.min() >= 0 and runs[1::2].any() and runs.sum() == height * width:
            return LazyMask.of_runs(runs, height, width)
    return decode(rle)


def _runs(text: bytes) -> np.ndarray:
    """Each is a signed number in digits of 5 bits, whose sixth bit says that more follow."""
    codes = np.frombuffer(text, np.uint8).astype(np.int64) - 48
    is_last = codes < 32
    starts = np.flatnonzero(np.append(True, is_last[:-1]))
    places = np.arange(len(codes)) - np.repeat(starts, np.diff(starts, append=len(codes)))
    digits = (codes & 31) - 32 * (is_last & (codes >= 16))
    runs = np.add.reduceat(digits << 5 * places, starts)
    # From the fourth on, it is the difference from the last run of the same kind.
    runs[1::2], runs[2::2] = runs[1::2].cumsum(), runs[2::2].cumsum()
    return runs
