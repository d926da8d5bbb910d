"""Finds copies of images by their thumbnails, even if renamed, resized or encoded again."""

from collections.abc import Iterator, Sequence

import cv2
import numpy as np

_SIDE, SAMPLED_SIDE = 12, 72
#: The largest difference between copies, as a share of the image's contrast.
_MAX_DIFFERENCE = 0.13
#: In grey levels. Images with less contrast are blank, and would all match each other.
_MIN_CONTRAST = 2


def thumbnail(image: np.ndarray) -> np.ndarray:
    """Return 144 grey levels. Pixels are sampled, as averaging all takes as long as decoding."""
    sampled = cv2.resize(image, (SAMPLED_SIDE,) * 2, interpolation=cv2.INTER_LINEAR)
    gray = cv2.cvtColor(sampled, cv2.COLOR_BGR2GRAY)
    return cv2.resize(gray, (_SIDE, _SIDE), interpolation=cv2.INTER_AREA).ravel()


class ThumbnailIndex:
    """Nearest-neighbour search among the thumbnails of the original images."""

    def __init__(self, thumbnails: Sequence[np.ndarray]) -> None:
        self._originals = _centered(thumbnails)
        self._half_square_norms = np.square(self._originals).sum(1) / 2

    def find_copies(self, thumbnails: Sequence[np.ndarray]) -> Iterator[tuple[int, int]]:
        """Yield the index of each thumbnail that is a copy, with the index of its original."""
        if not thumbnails:
            return
        queries = _centered(thumbnails)
        similarity = queries @ self._originals.T
        similarity -= self._half_square_norms
        nearest = similarity.argmax(1)
        noise = np.sqrt(np.square(queries - self._originals[nearest]).mean(1))
        contrast = queries.std(1)
        is_copy = (noise <= _MAX_DIFFERENCE * contrast) & (contrast >= _MIN_CONTRAST)
        for index in np.flatnonzero(is_copy):
            yield int(index), int(nearest[index])


def _centered(thumbnails: Sequence[np.ndarray]) -> np.ndarray:
    return np.array(thumbnails, np.float32) - 128
