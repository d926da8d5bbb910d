"""Masks that are moved by their rows and columns alone, and drawn only where they are set."""

from dataclasses import dataclass, replace
from functools import lru_cache

import cv2
import numpy as np


@dataclass(frozen=True)
class LazyMask:
    """One mask.

    Attributes:
        patch: (h, w) uint8, the smallest part of the original that holds all that is set.
        rows: For each row of the mask, its row in ``patch``. Outside that, the mask is 0.
        columns: The same for columns.
    """

    patch: np.ndarray
    rows: np.ndarray
    columns: np.ndarray
    dtype = np.dtype(np.uint8)

    @classmethod
    def of(cls, mask: np.ndarray) -> 'LazyMask':
        if mask.flags.f_contiguous:  # As COCO's tools decode them.
            y, x, height, width = cv2.boundingRect(mask.T)
        else:
            x, y, width, height = cv2.boundingRect(mask)
        patch = np.array(mask[y : y + height, x : x + width], order='C')
        return cls(patch, np.arange(mask.shape[0]) - y, np.arange(mask.shape[1]) - x)

    @classmethod
    def of_runs(cls, runs: np.ndarray, height: int, width: int) -> 'LazyMask':
        """``runs`` are the lengths of 0s and 1s in turn, down the columns. Some must be 1s."""
        skipped, runs = int(runs[0]) // height, runs.copy()
        runs[[0, -1] if len(runs) % 2 else 0] %= height
        columns = np.repeat(np.arange(len(runs)).astype(np.uint8) & 1, runs).reshape(-1, height)
        part = cls.of(columns.T)
        return replace(part, columns=np.arange(width) + part.columns[0] - skipped)

    @property
    def shape(self) -> tuple[int, int]:
        return len(self.rows), len(self.columns)

    def moved(self, rows: np.ndarray, columns: np.ndarray) -> 'LazyMask':
        """The mask whose rows and columns are these of this one's. -1 is an empty one."""
        taken = np.append(self.rows, -1)[rows], np.append(self.columns, -1)[columns]
        return replace(self, rows=taken[0], columns=taken[1])

    def __array__(self, dtype: type | None = None, copy: bool | None = None) -> np.ndarray:
        self.draw(blank := np.zeros(self.shape, dtype or self.dtype))
        return blank

    def draw(self, blank: np.ndarray) -> None:
        rows, columns = (
            np.flatnonzero((places >= 0) & (places < side))
            for places, side in zip((self.rows, self.columns), self.patch.shape, strict=True)
        )
        if len(rows) and len(columns):  # Each is one run, as every move keeps the order.
            part = self.patch.take(self.columns[columns], 1).take(self.rows[rows], 0)
            blank[rows[0] : rows[-1] + 1, columns[0] : columns[-1] + 1] = part


@lru_cache(64)
def nearest(old: int, new: int) -> np.ndarray:
    """Where ``cv2.INTER_NEAREST`` takes each of ``new`` places from."""
    places = np.arange(old, dtype=np.int32)[None]
    return cv2.resize(places, (new, 1), interpolation=cv2.INTER_NEAREST)[0]


def shifted(old: int, new: int, by: int = 0) -> np.ndarray:
    """Each of ``new`` places, once ``old`` are cut or padded to as many and moved ``by``."""
    places = np.arange(new) - by
    return np.where((places >= 0) & (places < min(old, new)), places, -1)
