"""The layers of a lazy image. A layer is one pending operation on the layers below it.

``layer.render(window)`` computes only the pixels inside that window, as (height, width, 3) uint8.
The array that it returns may be shared, so never write to it.

A mosaic that was shrunk or shifted is often a third padding. So a layer may have a ``content``,
which says where its padding is, and only the pixels inside it are recoloured.

The rounding of a resize or a warp depends on the window. If you change which windows are asked for,
earlier checkpoints resume with slightly different pixels.
"""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from functools import reduce
from typing import Any, NamedTuple, Protocol

import cv2
import numpy as np

from mmbatch.ops.buffer_pool import empty_array

Color = tuple[int, int, int]
UINT8 = np.dtype(np.uint8)
# A band of this many pixels stays in the CPU cache over several passes.
_BAND_PIXELS = 2**15
# OpenCV converts colours in runs of up to this many pixels, and rounds the rest of a row otherwise.
_RUN_PIXELS = 64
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
        x1, y1, x2, y2 = self
        return Window(x1 + x, y1 + y, x2 + x, y2 + y)

    def grown(self, margin: int) -> 'Window':
        x1, y1, x2, y2 = self
        return Window(x1 - margin, y1 - margin, x2 + margin, y2 + margin)

    def within(self, other: 'Window') -> 'Window':
        """Return the intersection of the two windows."""
        (x1, y1, x2, y2), (left, top, right, bottom) = self, other
        return Window(max(x1, left), max(y1, top), min(x2, right), min(y2, bottom))

    def joined(self, other: 'Window') -> 'Window':
        """Return the smallest window that holds both."""
        if self.is_empty or other.is_empty:
            return other if self.is_empty else self
        (x1, y1, x2, y2), (left, top, right, bottom) = self, other
        return Window(min(x1, left), min(y1, top), max(x2, right), max(y2, bottom))

    def without(self, other: 'Window') -> list['Window']:
        """Return up to four windows that together are the part of this one outside ``other``."""
        (x1, y1, x2, y2), (left, top, right, bottom) = self, self.within(other)
        if right <= left or bottom <= top:
            return [self]
        above, below = (x1, y1, x2, top), (x1, bottom, x2, y2)
        sides = above, below, (x1, top, left, bottom), (right, top, x2, bottom)
        return [Window(*side) for side in sides if side[0] < side[2] and side[1] < side[3]]

    def of(self, pixels: np.ndarray, origin: Sequence[int] = (0, 0)) -> np.ndarray:
        """Return this window of an image whose top left pixel lies at ``origin``, as a view."""
        (x1, y1, x2, y2), x, y = self, origin[0], origin[1]
        return pixels[y1 - y : y2 - y, x1 - x : x2 - x]


_NOWHERE = Window(0, 0, 0, 0)


class Content(NamedTuple):
    """Says that all of a layer's pixels outside ``window`` have the colour ``padding``."""

    window: Window
    padding: Color


class Layer(Protocol):
    @property
    def size(self) -> tuple[int, int]:
        """(width, height)"""

    def render(self, window: Window) -> np.ndarray: ...


def whole(layer: Layer) -> Window:
    return Window(0, 0, *layer.size)


def draw(layer: Any, window: Window, out: np.ndarray) -> None:
    """Render a window of a layer into ``out``. A layer with a method for that saves a copy."""
    if hasattr(layer, 'draw'):
        layer.draw(window, out)
    else:
        out[...] = layer.render(window)


def content_of(layer: Layer) -> Content | None:
    """Return where the layer's padding is, or None if it is not known to have any."""
    return getattr(layer, 'content', None)


def content_window(layer: Layer, padding: Color) -> Window:
    """Return a window outside which all of the layer's pixels have the colour ``padding``."""
    content = content_of(layer)
    return content.window if content and content.padding == padding else whole(layer)


def empty_pixels(size: tuple[int, int]) -> np.ndarray:
    return empty_array((size[1], size[0], 3), UINT8)


def fill(pixels: np.ndarray, color: Color) -> np.ndarray:
    if color[0] == color[1] == color[2]:
        pixels.fill(color[0])
    else:
        pixels[:1] = color
        pixels[1:] = pixels[0]
    return pixels


def fill_around(pixels: np.ndarray, window: Window, parts: Iterable[Window], color: Color) -> None:
    """Fill ``pixels``, which show ``window``, except where ``parts`` will be drawn."""
    gaps = [window]
    for part in parts:
        gaps = [rest for gap in gaps for rest in gap.without(part)]
    for gap in gaps:
        fill(gap.of(pixels, window), color)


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
    """An image file that is decoded, or read from the cache, only if a part of it is rendered.

    Attributes:
        read: Takes a function, and returns its result for the whole image. That result is copied
            if the image may be overwritten afterwards.
    """

    size: tuple[int, int]
    read: Callable[[Callable[[np.ndarray], np.ndarray]], np.ndarray]

    def render(self, window: Window) -> np.ndarray:
        return self.read(window.of)

    def draw(self, window: Window, out: np.ndarray) -> None:
        def paste(image: np.ndarray) -> np.ndarray:
            out[...] = window.of(image)
            return out[:0]  # There is nothing left to copy.

        self.read(paste)


@dataclass
class Sliced:
    """The window ``part`` of a layer."""

    layer: Layer
    part: Window

    @property
    def size(self) -> tuple[int, int]:
        return self.part.size

    @property
    def content(self) -> Content | None:
        below, (x, y, _, _) = content_of(self.layer), self.part
        return below and Content(below.window.within(self.part).moved(-x, -y), below.padding)

    def render(self, window: Window) -> np.ndarray:
        return self.layer.render(window.moved(self.part.x1, self.part.y1))

    def draw(self, window: Window, out: np.ndarray) -> None:
        draw(self.layer, window.moved(self.part.x1, self.part.y1), out)


@dataclass
class Canvas:
    """A background colour with layers pasted on it, each as (layer, left, top)."""

    size: tuple[int, int]
    color: Color
    pasted: Sequence[tuple[Layer, int, int]] = ()

    @property
    def content(self) -> Content | None:
        if top := self._covering(whole(self)):
            return content_of(top)
        parts = [content_window(layer, self.color).moved(x, y) for layer, x, y in self.pasted]
        return Content(reduce(Window.joined, parts, _NOWHERE).within(whole(self)), self.color)

    def render(self, window: Window) -> np.ndarray:
        if top := self._covering(window):
            return top.render(whole(top))
        self.draw(window, pixels := empty_pixels(window.size))
        return pixels

    def draw(self, window: Window, out: np.ndarray) -> None:
        parts = [_placed(*entry).within(window) for entry in self.pasted]
        if window not in parts:
            fill_around(out, window, parts, self.color)
        for (layer, x, y), part in zip(self.pasted, parts, strict=True):
            if not part.is_empty:
                draw(layer, part.moved(-x, -y), part.of(out, window))

    def _covering(self, window: Window) -> Layer | None:
        """Return ``window`` as a slice of the topmost layer there, if that layer fills it."""
        for layer, x, y in reversed(self.pasted):
            if not (part := _placed(layer, x, y).within(window)).is_empty:
                return Sliced(layer, window.moved(-x, -y)) if part == window else None
        return None


def _placed(layer: Layer, x: int, y: int) -> Window:
    width, height = layer.size
    return Window(x, y, x + width, y + height)


@dataclass
class Blended:
    """The mean of two layers of one size, rounded down."""

    first: Layer
    second: Layer

    @property
    def size(self) -> tuple[int, int]:
        return self.first.size

    @property
    def content(self) -> Content | None:
        if not ((first := content_of(self.first)) and (second := content_of(self.second))):
            return None
        blue, green, red = ((first.padding[i] + second.padding[i]) // 2 for i in range(3))
        return Content(first.window.joined(second.window), (blue, green, red))

    def render(self, window: Window) -> np.ndarray:
        first, second = self.first.render(window), self.second.render(window)
        return cv2.addWeighted(first, 0.5, second, 0.5, -0.49, empty_pixels(window.size))


@dataclass
class Recolored:
    """Adds ``gains`` to the hue, saturation and value of a BGR layer. The hue wraps at 180."""

    layer: Layer
    gains: tuple[int, int, int]

    @property
    def size(self) -> tuple[int, int]:
        return self.layer.size

    def render(self, window: Window) -> np.ndarray:
        source, out = self.layer.render(window), empty_pixels(window.size)
        part = everything = Window(0, 0, *window.size)
        if below := content_of(self.layer):
            x1, y1, x2, y2 = below.window.moved(-window.x1, -window.y1)
            part = Window(x1 - x1 % _RUN_PIXELS, y1, x2 + -x2 % _RUN_PIXELS, y2).within(everything)
            if gaps := everything.without(part):
                row = fill(empty_pixels((everything.x2, 1)), below.padding)
                _add_to_hsv(row, self.gains, row)
                for gap in gaps:
                    gap.of(out)[...] = row[:, gap.x1 : gap.x2]
        if not part.is_empty:
            _add_to_hsv(part.of(source), self.gains, part.of(out))
        return out


def _add_to_hsv(source: np.ndarray, gains: Sequence[int], out: np.ndarray) -> None:
    height, width = source.shape[:2]
    band = width, min(max(_BAND_PIXELS // width, 1), height)
    # OpenCV wraps a hue above 180 by itself. A hue that would go below 0 needs 180 added.
    hue_wrap = fill(empty_pixels(band), (180, 0, 0)) if gains[0] < 0 else None
    up, down = _gain_image(band, gains, 1), _gain_image(band, gains, -1)
    for top in range(0, height, band[1]):
        hsv = cv2.cvtColor(source[top : top + band[1]], cv2.COLOR_BGR2HSV)
        rows = len(hsv)
        if hue_wrap is not None and down is not None:
            below = cv2.compare(hsv, down[:rows], cv2.CMP_LT)
            cv2.add(hsv, cv2.bitwise_and(below, hue_wrap[:rows], below), hsv)
        if up is not None:
            cv2.add(hsv, up[:rows], hsv)
        if down is not None:
            cv2.subtract(hsv, down[:rows], hsv)
        cv2.cvtColor(hsv, cv2.COLOR_HSV2BGR, out[top : top + rows])


def _gain_image(size: tuple[int, int], gains: Sequence[int], sign: int) -> np.ndarray | None:
    """Return the gains of one sign as an image. OpenCV 5 adds it 5 times as fast as a scalar."""
    hue, saturation, value = (min(max(sign * gain, 0), 255) for gain in gains)
    has_gain = hue or saturation or value
    return fill(empty_pixels(size), (hue, saturation, value)) if has_gain else None
