"""A lazy instance mask. Resizes, crops, flips and pads change two index arrays, not pixels."""

from dataclasses import dataclass, replace
from functools import lru_cache

import cv2
import numpy as np


@dataclass(frozen=True)
class LazyMask:
    """One binary mask, stored as a patch and a look-up table for each axis.

    Attributes:
        patch: (h, w) uint8, the smallest part of the original mask with all its nonzero pixels.
        rows: For each row of the mask, its row in ``patch``. A row outside ``patch`` is all 0.
        columns: The same for columns.
    """

    patch: np.ndarray
    rows: np.ndarray
    columns: np.ndarray
    dtype = np.dtype(np.uint8)

    @classmethod
    def from_array(cls, mask: np.ndarray) -> 'LazyMask':
        if mask.flags.f_contiguous:  # pycocotools decodes masks in Fortran order.
            y, x, height, width = cv2.boundingRect(mask.T)
        else:
            x, y, width, height = cv2.boundingRect(mask)
        patch = np.array(mask[y : y + height, x : x + width], order='C')
        return cls(patch, np.arange(mask.shape[0]) - y, np.arange(mask.shape[1]) - x)

    @classmethod
    def from_runs(cls, runs: np.ndarray, height: int, width: int) -> 'LazyMask':
        """Decode alternating run lengths of 0s and 1s, column by column. It needs some 1s."""
        skipped, runs = int(runs[0]) // height, runs.copy()
        runs[[0, -1] if len(runs) % 2 else 0] %= height
        columns = np.repeat(np.arange(len(runs)).astype(np.uint8) & 1, runs).reshape(-1, height)
        part = cls.from_array(columns.T)
        return replace(part, columns=np.arange(width) + part.columns[0] - skipped)

    @property
    def shape(self) -> tuple[int, int]:
        return len(self.rows), len(self.columns)

    def take(self, rows: np.ndarray, columns: np.ndarray) -> 'LazyMask':
        """Return a mask made of the given rows and columns. The index -1 gives an empty one."""
        taken = np.append(self.rows, -1)[rows], np.append(self.columns, -1)[columns]
        return replace(self, rows=taken[0], columns=taken[1])

    def __array__(self, dtype: type | None = None, copy: bool | None = None) -> np.ndarray:
        self.draw(blank := np.zeros(self.shape, dtype or self.dtype))
        return blank

    def draw(self, blank: np.ndarray) -> None:
        rows, columns = (
            np.flatnonzero((indices >= 0) & (indices < side))
            for indices, side in zip((self.rows, self.columns), self.patch.shape, strict=True)
        )
        if len(rows) and len(columns):  # Both are contiguous, as no operation shuffles them.
            part = self.patch.take(self.columns[columns], 1).take(self.rows[rows], 0)
            blank[rows[0] : rows[-1] + 1, columns[0] : columns[-1] + 1] = part


@lru_cache(64)
def nearest_indices(old: int, new: int) -> np.ndarray:
    """Return the input index of each output pixel, for a resize with ``cv2.INTER_NEAREST``."""
    indices = np.arange(old, dtype=np.int32)[None]
    return cv2.resize(indices, (new, 1), interpolation=cv2.INTER_NEAREST)[0]


def shifted_indices(old: int, new: int, offset: int = 0) -> np.ndarray:
    """Return each output pixel's input index, or -1, after a crop or pad and then a shift."""
    indices = np.arange(new) - offset
    return np.where((indices >= 0) & (indices < min(old, new)), indices, -1)
