"""The layers of a lazy image. A layer is one pending operation on the layers below it.

``layer.render(window)`` computes only the pixels inside that window, as (height, width, 3) uint8.
The array that it returns may be shared, so never write to it.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import NamedTuple, Protocol

import cv2
import numpy as np

from mmbatch.ops.buffer_pool import empty_array

Color = tuple[int, int, int]
UINT8 = np.dtype(np.uint8)
# A band of this many pixels stays in the CPU cache over several passes.
_BAND_PIXELS = 2**15
#: The largest hue gain for which OpenCV's hue (0 to 180) plus the gain fits in uint8.
MAX_HUE_GAIN = 255 - 180


class Window(NamedTuple):
    """A rectangle in whole pixels: x1, y1, x2, y2."""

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
        """Return the intersection of the two windows."""
        return Window(*map(max, self[:2], other[:2]), *map(min, self[2:], other[2:]))

    def of(self, pixels: np.ndarray) -> np.ndarray:
        """Return this window of an image, as a view."""
        return pixels[self.y1 : self.y2, self.x1 : self.x2]


class Layer(Protocol):
    @property
    def size(self) -> tuple[int, int]:
        """(width, height)"""

    def render(self, window: Window) -> np.ndarray: ...


def whole(layer: Layer) -> Window:
    return Window(0, 0, *layer.size)


def empty_pixels(size: tuple[int, int]) -> np.ndarray:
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
    """An image file that is decoded only if a part of it is rendered."""

    size: tuple[int, int]
    render: Callable[[Window], np.ndarray]


@dataclass
class Canvas:
    """A background colour with layers pasted on it, each as (layer, left, top).

    A crop is a canvas that is smaller than the one layer on it.
    """

    size: tuple[int, int]
    color: Color
    pasted: Sequence[tuple[Layer, int, int]] = ()

    def render(self, window: Window) -> np.ndarray:
        visible = []
        for layer, x, y in self.pasted:
            if not (part := whole(layer).moved(x, y).within(window)).is_empty:
                visible.append((layer, x, y, part))
        if visible and visible[-1][3] == window:
            layer, x, y, _ = visible[-1]
            return layer.render(window.moved(-x, -y))
        pixels = filled(window.size, self.color)
        for layer, x, y, part in visible:
            part.moved(-window.x1, -window.y1).of(pixels)[...] = layer.render(part.moved(-x, -y))
        return pixels


def filled(size: tuple[int, int], color: Color) -> np.ndarray:
    pixels = empty_pixels(size)
    if color[0] == color[1] == color[2]:
        pixels.fill(color[0])
    else:
        pixels[:1] = color
        pixels[1:] = pixels[0]
    return pixels


@dataclass
class Blended:
    """The mean of two layers of one size, rounded down."""

    first: Layer
    second: Layer

    @property
    def size(self) -> tuple[int, int]:
        return self.first.size

    def render(self, window: Window) -> np.ndarray:
        first, second = self.first.render(window), self.second.render(window)
        blend = empty_pixels(window.size)
        return cv2.addWeighted(first, 0.5, second, 0.5, -0.49, blend)


@dataclass
class Recolored:
    """Adds ``gains`` to the hue, saturation and value of a BGR layer. The hue wraps at 180."""

    layer: Layer
    gains: tuple[int, int, int]

    @property
    def size(self) -> tuple[int, int]:
        return self.layer.size

    def render(self, window: Window) -> np.ndarray:
        source, result = self.layer.render(window), empty_pixels(window.size)
        band = window.size[0], max(_BAND_PIXELS // window.size[0], 1)
        # OpenCV wraps a hue above 180 by itself. A hue that would go below 0 needs 180 added.
        hue_wrap = filled(band, (180, 0, 0)) if self.gains[0] < 0 else None
        up, down = (_gain_image(band, self.gains, sign) for sign in (1, -1))
        for top in range(0, len(result), band[1]):
            rows = result[top : top + band[1]]
            count = len(cv2.cvtColor(source[top : top + band[1]], cv2.COLOR_BGR2HSV, rows))
            if hue_wrap is not None and down is not None:
                below = cv2.compare(rows, down[:count], cv2.CMP_LT)
                cv2.add(rows, cv2.bitwise_and(below, hue_wrap[:count], below), rows)
            if up is not None:
                cv2.add(rows, up[:count], rows)
            if down is not None:
                cv2.subtract(rows, down[:count], rows)
            cv2.cvtColor(rows, cv2.COLOR_HSV2BGR, rows)
        return result


def _gain_image(size: tuple[int, int], gains: Sequence[int], sign: int) -> np.ndarray | None:
    """Return the gains of one sign as an image. OpenCV 5 adds it 5 times as fast as a scalar."""
    hue, saturation, value = (min(max(sign * gain, 0), 255) for gain in gains)
    return filled(size, (hue, saturation, value)) if hue or saturation or value else None
