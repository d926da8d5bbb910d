"""Finds copies of images, even if they were renamed, resized or encoded again.

Tiny thumbnails find the candidates quickly. All photos from a fixed camera have the same thumbnail,
so the files of a candidate pair are then compared closely.
"""

from collections.abc import Iterator
from contextlib import suppress
from functools import lru_cache

import cv2
import numpy as np

from mmbatch.errors import InputError
from mmbatch.storage.images import read_bgr

SAMPLED_SIDE = 72
_TINY_SIDE, _SMALL_SIDE, _CLOSE_SIDE = 12, 48, 192
#: The largest mean difference between the thumbnails of copies, as a share of their contrast.
_MAX_NOISE = 0.13
#: In grey levels. Images with less contrast are blank, and would all match each other.
_MIN_CONTRAST = 2
#: In grey levels, the most that JPEG's compression changes any spot of a blurred image.
_MAX_CHANGE = 12
_MAX_CANDIDATES = 64
_INTERPOLATIONS = cv2.INTER_AREA, cv2.INTER_LINEAR, cv2.INTER_CUBIC, cv2.INTER_NEAREST

#: Thumbnails by the path of their image.
Thumbnails = dict[str, np.ndarray]


def thumbnail(image: np.ndarray) -> np.ndarray:
    """Return 144 grey levels. Pixels are sampled, as averaging all takes as long as decoding."""
    sampled = cv2.resize(image, (SAMPLED_SIDE,) * 2, interpolation=cv2.INTER_LINEAR)
    return _shrunk(cv2.cvtColor(sampled, cv2.COLOR_BGR2GRAY), _TINY_SIDE).ravel()


class Originals:
    """The images whose copies are looked for."""

    def __init__(self, thumbnails: Thumbnails) -> None:
        self._paths, self._thumbnails = list(thumbnails), _centered(thumbnails)
        self._half_square_norms = np.square(self._thumbnails).sum(1) / 2
        self._small = lru_cache(maxsize=None)(lambda path: _shrunk(_read_gray(path), _SMALL_SIDE))

    def find_copies(self, thumbnails: Thumbnails) -> Iterator[tuple[str, str]]:
        """Yield the path of each image that is a copy, with the path of its original."""
        if not self._paths:
            return
        paths, queries = list(thumbnails), _centered(thumbnails)
        similarity = queries @ self._thumbnails.T
        similarity -= self._half_square_norms
        contrast = queries.std(1)
        # The square of a distance is the query's square norm, less twice the similarity.
        least = (np.square(queries).sum(1) - np.square(_MAX_NOISE * contrast * _TINY_SIDE)) / 2
        for row in np.flatnonzero((similarity.max(1) >= least) & (contrast >= _MIN_CONTRAST)):
            near = np.flatnonzero(similarity[row] >= least[row])
            near = near[np.argsort(-similarity[row, near], kind='stable')[:_MAX_CANDIDATES]]
            with suppress(InputError):  # The file has changed since it was first read.
                if original := self._original_of(paths[row], [self._paths[i] for i in near]):
                    yield paths[row], original

    def _original_of(self, path: str, candidates: list[str]) -> str | None:
        image, best = _read_gray(path), candidates[0]
        if len(candidates) > 1:
            small = _shrunk(image, _SMALL_SIDE)
            best = min(candidates, key=lambda other: cv2.norm(small, self._small(other)))
        return best if _is_a_copy(image, _read_gray(best)) else None


def _is_a_copy(image: np.ndarray, other: np.ndarray) -> bool:
    """Return whether some usual way of resizing turns one image into the other."""
    if image.shape == other.shape:
        return _look_alike(image, other)
    return any(
        _look_alike(cv2.resize(source, target.shape[::-1], interpolation=method), target)
        for method in _INTERPOLATIONS
        for source, target in ((image, other), (other, image))
    )


def _look_alike(image: np.ndarray, other: np.ndarray) -> bool:
    difference = cv2.subtract(image, other, dtype=cv2.CV_32F)
    side = min(_CLOSE_SIDE, max(min(image.shape) // 2, 1))
    return bool(np.abs(cv2.GaussianBlur(_shrunk(difference, side), (3, 3), 0)).max() <= _MAX_CHANGE)


def _read_gray(path: str) -> np.ndarray:
    return cv2.cvtColor(read_bgr(path), cv2.COLOR_BGR2GRAY)


def _shrunk(gray: np.ndarray, side: int) -> np.ndarray:
    return cv2.resize(gray, (side, side), interpolation=cv2.INTER_AREA)


def _centered(thumbnails: Thumbnails) -> np.ndarray:
    return np.array(list(thumbnails.values()), np.float32).reshape(-1, _TINY_SIDE**2) - 128
