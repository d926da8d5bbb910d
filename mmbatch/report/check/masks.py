"""Reads a segmenter's files of class ids as mmseg does."""

import os

import numpy as np
from PIL import Image

from mmbatch.datasets.checks.labels import Finding
from mmbatch.datasets.mask_classes import IGNORED, bytes_in, class_table
from mmbatch.datasets.wrappers import metainfo_of


class MaskClasses:
    def __init__(self, dataset: object) -> None:
        self._table = class_table(dataset)
        names = metainfo_of(dataset).get('classes')
        self._count = len(names) if isinstance(names, (list, tuple)) else 0
        self._ignored = getattr(dataset, 'ignore_index', IGNORED)

    def read(self, path: str) -> np.ndarray | None:
        """(H, W) class ids, with -1 where the loss ignores a pixel. None if it holds none."""
        try:
            values = _decoded(path)
        except Exception:  # Damaged bytes fail in many ways.
            return None
        if self._table is None or values.ndim != 2:
            return None
        classes = self._table[values.astype(np.uint8)]
        return np.where(classes == self._ignored, -1, classes)

    def check(self, path: str, shape: tuple[int, int], image: int) -> Finding | None:
        try:
            values = _decoded(path)
        except Exception:
            if not os.path.exists(path):
                return Finding('missing_file', 'fault', f'has no mask at {path}', image)
            return Finding('damaged_file', 'fault', f'has a damaged mask at {path}', image)
        if values.shape[:2] != shape:
            told = f'is {shape[1]}×{shape[0]}, but its mask is {values.shape[1]}×{values.shape[0]}'
            return Finding('wrong_size', 'fault', f'{told}: {path}', image)
        if self._table is None:
            return None
        if values.ndim != 2:
            told = f'has a mask of colours, where class ids are needed: {path}'
            return Finding('unknown_class', 'fault', told, image)
        found = np.flatnonzero(bytes_in(values))
        found = found[self._table[found] != self._ignored]
        if self._count and len(odd := found[self._table[found] >= self._count]):
            told = (
                f'has the value {odd[0]} in its mask, but there are {self._count} classes: {path}'
            )
            return Finding('unknown_class', 'fault', told, image)
        if not len(found):
            told = f'has a mask in which every pixel is ignored: {path}'
            return Finding('empty_mask', 'doubt', told, image)
        return None


def _decoded(path: str) -> np.ndarray:
    with Image.open(path) as opened:
        return np.asarray(opened)
