"""What an image is made of. Each layer renders any window of itself, and no pixel outside it.

Pixels are (height, width, 3) uint8. What ``render`` returns may be shared: never write to it.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import NamedTuple, Protocol

import cv2
import numpy as np

from mmbatch.ops.buffer_pool import empty_array

Colour = tuple[int, int, int]
UINT8 = np.dtype(np.uint8)
# Several passes over this many pixels stay in the cache.
_BAND_PIXELS = 2**15
#: The greatest gain for which a hue stays in a byte.
MOST_HUE_GAIN = 255 - 180


class Window(NamedTuple):
    """x1, y1, x2, y2, in whole pixels."""

    x1: int
    y1: int
    x2: int
    y2: int

    @property
    def size(self) -> tuple[int, int]:
        """(width, height)"""
        return self.x2 - self.x1, self.y2 - self.y1

    @property
    def is_empty(self) -> bool:
        return self.x2 <= self.x1 or self.y2 <= self.y1

    def moved(self, x: int, y: int) -> 'Window':
        return Window(self.x1 + x, self.y1 + y, self.x2 + x, self.y2 + y)

    def within(self, other: 'Window') -> 'Window':
        return Window(*map(max, self[:2], other[:2]), *map(min, self[2:], other[2:]))

    def of(self, pixels: np.ndarray) -> np.ndarray:
        return pixels[self.y1 : self.y2, self.x1 : self.x2]


class Layer(Protocol):
    @property
    def size(self) -> tuple[int, int]:
        """(width, height)"""

    def render(self, window: Window) -> np.ndarray: ...


def whole(layer: Layer) -> Window:
    return Window(0, 0, *layer.size)


def new_pixels(size: tuple[int, int]) -> np.ndarray:
    return empty_array((size[1], size[0], 3), UINT8)


@dataclass
class Pixels:
    array: np.ndarray

    @property
    def size(self) -> tuple[int, int]:
        return self.array.shape[1], self.array.shape[0]

    def render(self, window: Window) -> np.ndarray:
        return window.of(self.array)


@dataclass
class Deferred:
    """An image that is decoded only if it comes into sight."""

    size: tuple[int, int]
    read: Callable[[Window], np.ndarray]

    def render(self, window: Window) -> np.ndarray:
        return self.read(window)


@dataclass
class Canvas:
    """Layers at their top left corners, over a colour. A crop is a canvas that is too small."""

    size: tuple[int, int]
    colour: Colour
    pasted: Sequence[tuple[Layer, int, int]] = ()

    def render(self, window: Window) -> np.ndarray:
        shown = [
            (layer, x, y, whole(layer).moved(x, y).within(window)) for layer, x, y in self.pasted
        ]
        shown = [entry for entry in shown if not entry[3].is_empty]
        if shown and shown[-1][3] == window:
            layer, x, y, _ = shown[-1]
            return layer.render(window.moved(-x, -y))
        pixels = filled(window.size, self.colour)
        for layer, x, y, part in shown:
            part.moved(-window.x1, -window.y1).of(pixels)[...] = layer.render(part.moved(-x, -y))
        return pixels


def filled(size: tuple[int, int], colour: Colour) -> np.ndarray:
    pixels = new_pixels(size)
    if colour[0] == colour[1] == colour[2]:
        pixels.fill(colour[0])
    else:
        pixels[:1] = colour
        pixels[1:] = pixels[0]
    return pixels


@dataclass
class Blended:
    """A weighted sum of two layers of one size, rounded down."""

    first: Layer
    first_weight: float
    second: Layer
    second_weight: float

    @property
    def size(self) -> tuple[int, int]:
        return self.first.size

    def render(self, window: Window) -> np.ndarray:
        first, second = self.first.render(window), self.second.render(window)
        blend = new_pixels(window.size)
        return cv2.addWeighted(first, self.first_weight, second, self.second_weight, -0.49, blend)


@dataclass
class Recoloured:
    """Adds ``gains`` to the hue, which wraps round at 180, the saturation and the value of BGR."""

    layer: Layer
    gains: tuple[int, int, int]

    @property
    def size(self) -> tuple[int, int]:
        return self.layer.size

    def render(self, window: Window) -> np.ndarray:
        source, result = self.layer.render(window), new_pixels(window.size)
        band = window.size[0], max(_BAND_PIXELS // window.size[0], 1)
        # OpenCV wraps a hue past 180 by itself, so only one below 0 needs a turn added.
        turn = filled(band, (180, 0, 0)) if self.gains[0] < 0 else None
        up, down = (_amounts(band, self.gains, sign) for sign in (1, -1))
        for top in range(0, len(result), band[1]):
            rows = result[top : top + band[1]]
            count = len(cv2.cvtColor(source[top : top + band[1]], cv2.COLOR_BGR2HSV, rows))
            if turn is not None and down is not None:
                below = cv2.compare(rows, down[:count], cv2.CMP_LT)
                cv2.add(rows, cv2.bitwise_and(below, turn[:count], below), rows)
            if up is not None:
                cv2.add(rows, up[:count], rows)
            if down is not None:
                cv2.subtract(rows, down[:count], rows)
            cv2.cvtColor(rows, cv2.COLOR_HSV2BGR, rows)
        return result


def _amounts(size: tuple[int, int], gains: Sequence[int], sign: int) -> np.ndarray | None:
    """The gains of one sign as an image, which OpenCV 5 adds five times as fast as a scalar."""
    hue, saturation, value = (min(max(sign * gain, 0), 255) for gain in gains)
    return filled(size, (hue, saturation, value)) if hue or saturation or value else None
