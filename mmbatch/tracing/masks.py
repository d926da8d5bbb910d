"""A lazy version of mmdet's ``BitmapMasks``, and a faster decoder of COCO's masks."""

import sys
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import cv2
import numpy as np

from mmbatch.ops.lazy.mask import LazyMask, nearest_indices, shifted_indices
from mmbatch.tracing.tested import why_untested


@dataclass(eq=False, repr=False)
class LazyBitmapMasks:
    """Records resizes, crops, flips, pads and shifts. Any other method runs on the real masks.

    Attributes:
        host_class: mmdet's ``BitmapMasks``.
    """

    host_class: type
    lazy_masks: Sequence[LazyMask]
    height: int
    width: int

    @classmethod
    def create(cls, host_class: type, masks: Sequence[Any], height: int, width: int) -> object:
        """Replace the call ``host_class(masks, height, width)``. Some masks may be lazy already."""
        fits = all(mask.dtype == np.uint8 and mask.shape == (height, width) for mask in masks)
        if fits and not why_untested(host_class, *MASK_METHODS):
            lazy = [m if type(m) is LazyMask else LazyMask.from_array(m) for m in masks]
            return cls(host_class, lazy, int(height), int(width))
        return host_class([np.asarray(mask) for mask in masks], height, width)

    def real(self) -> Any:
        """Return the host's masks. They are drawn in place, as its constructor would copy them."""
        masks = self.host_class([], self.height, self.width)
        masks.masks = np.zeros((len(self), self.height, self.width), np.uint8)
        for mask, blank in zip(self.lazy_masks, masks.masks, strict=True):
            mask.draw(blank)
        return masks

    def __len__(self) -> int:
        return len(self.lazy_masks)

    def __getitem__(self, index: Any) -> 'LazyBitmapMasks':
        chosen = [self.lazy_masks[i] for i in np.ravel(np.arange(len(self))[index])]
        return LazyBitmapMasks(self.host_class, chosen, self.height, self.width)

    def __getattr__(self, name: str) -> object:
        if name.startswith('__') or name == 'lazy_masks':
            raise AttributeError(name)
        return getattr(self.real(), name)

    def cat(self, parts: Sequence[Any]) -> object:
        shapes = {(part.height, part.width) for part in parts}
        if len(shapes) == 1 and all(isinstance(part, LazyBitmapMasks) for part in parts):
            joined = [mask for part in parts for mask in part.lazy_masks]
            return LazyBitmapMasks(self.host_class, joined, *shapes.pop())
        real = [part.real() if isinstance(part, LazyBitmapMasks) else part for part in parts]
        return real[0].cat(real)

    def resize(self, out_shape: tuple[int, int], interpolation: str = 'nearest') -> object:
        mmcv = sys.modules['mmcv.image.geometric']  # The hashes don't cover its constants.
        method = mmcv.imread_backend, mmcv.cv2_interp_codes.get(interpolation)
        if method != ('cv2', cv2.INTER_NEAREST):
            return self.real().resize(out_shape, interpolation)
        rows = nearest_indices(self.height, out_shape[0])
        return self._take(rows, nearest_indices(self.width, out_shape[1]))

    def rescale(self, scale: object, interpolation: str = 'nearest') -> object:
        empty = self.host_class([], self.height, self.width).rescale(scale)
        return self.resize((empty.height, empty.width), interpolation)

    def pad(self, out_shape: tuple[int, int], pad_val: int = 0) -> object:
        if pad_val or out_shape[0] < self.height or out_shape[1] < self.width:
            return self.real().pad(out_shape, pad_val)
        return self.translate(out_shape, 0)

    def flip(self, flip_direction: str = 'horizontal') -> 'LazyBitmapMasks':
        rows = np.arange(self.height)[:: 1 if flip_direction == 'horizontal' else -1]
        return self._take(rows, np.arange(self.width)[:: 1 if flip_direction == 'vertical' else -1])

    def crop(self, bbox: np.ndarray) -> object:
        x1, y1, x2, y2 = np.clip(bbox, 0, (self.width, self.height) * 2)
        if x2 <= x1 or y2 <= y1:
            return self.real().crop(bbox)
        return self._take(np.arange(y1, y2), np.arange(x1, x2))

    def translate(
        self, out_shape: tuple[int, int], offset: Any, direction: str = 'horizontal', **options: Any
    ) -> object:
        # The onedl fork adds the direction 'both', with the offset (dx, dy).
        dx, dy = {'horizontal': (offset, 0), 'vertical': (0, offset)}.get(direction, offset)
        if options or dx != int(dx) or dy != int(dy):
            return self.real().translate(out_shape, offset, direction, **options)
        rows = shifted_indices(self.height, out_shape[0], int(dy))
        return self._take(rows, shifted_indices(self.width, out_shape[1], int(dx)))

    def _take(self, rows: np.ndarray, columns: np.ndarray) -> 'LazyBitmapMasks':
        moved = [mask.take(rows, columns) for mask in self.lazy_masks]
        return LazyBitmapMasks(self.host_class, moved, len(rows), len(columns))


#: The host's methods that ``LazyBitmapMasks`` replaces.
MASK_METHODS = tuple(name for name, value in vars(LazyBitmapMasks).items() if callable(value))


def decode_rle(decode: Callable[[Any], np.ndarray], rle: Any) -> LazyMask | np.ndarray:
    """Replace pycocotools' ``decode``, which fills the whole mask one byte at a time."""
    if isinstance(rle, dict) and isinstance(rle['counts'], bytes) and rle['counts']:
        runs, (height, width) = _parse_runs(rle['counts']), rle['size']
        if runs.min() >= 0 and runs[1::2].any() and runs.sum() == height * width:
            return LazyMask.from_runs(runs, height, width)
    return decode(rle)


def _parse_runs(text: bytes) -> np.ndarray:
    """Parse run lengths: signed numbers in 5-bit digits, whose sixth bit means that more follow."""
    codes = np.frombuffer(text, np.uint8).astype(np.int64) - 48
    is_last = codes < 32
    starts = np.flatnonzero(np.append(True, is_last[:-1]))
    places = np.arange(len(codes)) - np.repeat(starts, np.diff(starts, append=len(codes)))
    digits = (codes & 31) - 32 * (is_last & (codes >= 16))
    runs = np.add.reduceat(digits << 5 * places, starts)
    # From the fourth on, a number is the difference from the previous run of the same value.
    runs[1::2], runs[2::2] = runs[1::2].cumsum(), runs[2::2].cumsum()
    return runs
