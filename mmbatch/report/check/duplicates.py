"""Knows an image again by a thumbnail, though it has been renamed, resized or encoded anew."""

from collections.abc import Iterator, Sequence

import cv2
import numpy as np

_SIDE, SAMPLED_SIDE = 12, 72
#: The most by which copies differ, as a share of the image's own contrast.
_NOISE = 0.13
#: Grey levels. Blank images are all alike.
_LEAST_CONTRAST = 2


def thumbnail(image: np.ndarray) -> np.ndarray:
    """144 grey levels. Averaging all pixels would take as long as decoding them."""
    sampled = cv2.resize(image, (SAMPLED_SIDE,) * 2, interpolation=cv2.INTER_LINEAR)
    grey = cv2.cvtColor(sampled, cv2.COLOR_BGR2GRAY)
    return cv2.resize(grey, (_SIDE, _SIDE), interpolation=cv2.INTER_AREA).ravel()


class Likenesses:
    def __init__(self, thumbnails: Sequence[np.ndarray]) -> None:
        self._known = _centred(thumbnails)
        self._halves = np.square(self._known).sum(1) / 2

    def twins(self, thumbnails: Sequence[np.ndarray]) -> Iterator[tuple[int, int]]:
        """The place of each that is a copy, with the place of its original."""
        if not thumbnails:
            return
        given = _centred(thumbnails)
        closeness = given @ self._known.T
        closeness -= self._halves
        nearest = closeness.argmax(1)
        noise, contrast = np.sqrt(np.square(given - self._known[nearest]).mean(1)), given.std(1)
        for place in np.flatnonzero((noise <= _NOISE * contrast) & (contrast >= _LEAST_CONTRAST)):
            yield int(place), int(nearest[place])


def _centred(thumbnails: Sequence[np.ndarray]) -> np.ndarray:
    return np.array(thumbnails, np.float32) - 128
