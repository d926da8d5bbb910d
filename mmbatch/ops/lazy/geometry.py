"""The layers that move another's pixels.

Coordinates are continuous (x, y): an image of width w spans 0 to w, so a resize is a pure scaling
and a mirror is x -> w - x. OpenCV's differ by half a pixel.
"""

import math
from dataclasses import dataclass
from typing import Protocol

import cv2
import numpy as np

from mmbatch.ops.lazy.layers import Colour, Layer, Window, filled, new_pixels, whole
from mmbatch.ops.resizing.image import Padding, fit_array, resize_image

# A part of a resized image lies within 1/32 of a pixel of its true place.
_SUBPIXELS = 32


class Moving(Layer, Protocol):
    """A layer that says where it puts the pixels of the one below it."""

    @property
    def layer(self) -> Layer: ...

    @property
    def matrix(self) -> np.ndarray:
        """3×3, from ``layer`` to this one."""


def recentred(matrix: np.ndarray, by: float) -> np.ndarray:
    """An affine matrix for coordinates that are all greater ``by`` so much."""
    result = matrix.copy()
    result[:2, 2] += (1 - result[:2, 0] - result[:2, 1]) * by
    return result


@dataclass
class Cropped:
    """``part`` of a layer, resized with antialiasing as Pillow does."""

    layer: Layer
    part: Window
    size: tuple[int, int]
    interpolation: str

    @property
    def matrix(self) -> np.ndarray:
        (left, top, *_), (width, height) = self.part, self.part.size
        x, y = self.size[0] / width, self.size[1] / height
        return np.array([[x, 0, -left * x], [0, y, -top * y], [0, 0, 1]])

    def render(self, window: Window) -> np.ndarray:
        pixels = self.layer.render(self.part)
        resized = window.of(resize_image(np.atleast_3d(pixels), self.size, self.interpolation))
        return resized if pixels.ndim == 3 else resized[..., 0]


@dataclass
class Trimmed:
    """``part`` of a resized layer, as one move from the layer below that."""

    resized: Cropped
    part: Window

    @property
    def layer(self) -> Layer:
        return self.resized.layer

    @property
    def size(self) -> tuple[int, int]:
        return self.part.size

    @property
    def matrix(self) -> np.ndarray:
        matrix = self.resized.matrix
        matrix[0, 2] -= self.part.x1
        matrix[1, 2] -= self.part.y1
        return matrix

    def render(self, window: Window) -> np.ndarray:
        return np.ascontiguousarray(self.resized.render(window.moved(*self.part[:2])))


@dataclass
class Fitted:
    """A layer of any channels and type, resized to ``inner`` and padded at the bottom and right."""

    layer: Layer
    inner: tuple[int, int]
    size: tuple[int, int]
    interpolation: str
    antialias: bool
    padding: Padding

    @property
    def matrix(self) -> np.ndarray:
        return np.diag([*np.divide(self.inner, self.layer.size), 1])

    def render(self, window: Window) -> np.ndarray:
        pixels, shapes = self.layer.render(whole(self.layer)), (self.inner[::-1], self.size[::-1])
        return window.of(
            fit_array(pixels, *shapes, self.interpolation, self.antialias, self.padding)
        )


@dataclass
class Mirrored:
    layer: Layer
    across: bool
    down: bool

    @property
    def size(self) -> tuple[int, int]:
        return self.layer.size

    @property
    def matrix(self) -> np.ndarray:
        (width, height), across, down = self.size, self.across, self.down
        rows = [1 - 2 * across, 0, width * across], [0, 1 - 2 * down, height * down]
        return np.array([*rows, [0, 0, 1]], np.float64)

    def render(self, window: Window) -> np.ndarray:
        (x1, y1, x2, y2), (width, height) = window, self.size
        if self.across:
            x1, x2 = width - x2, width - x1
        if self.down:
            y1, y2 = height - y2, height - y1
        code = -1 if self.across and self.down else int(self.across)
        return cv2.flip(self.layer.render(Window(x1, y1, x2, y2)), code, new_pixels(window.size))


@dataclass
class Resized:
    """As ``cv2.resize`` with one of its interpolations."""

    layer: Layer
    size: tuple[int, int]
    interpolation: int

    def render(self, window: Window) -> np.ndarray:
        (old_width, old_height), (width, height) = self.layer.size, self.size
        x, y = width / old_width, height / old_height
        x1, x2 = _needed(window.x1, window.x2, old_width, width)
        y1, y2 = _needed(window.y1, window.y2, old_height, height)
        source, size = Window(x1, y1, x2, y2), (round((x2 - x1) * x), round((y2 - y1) * y))
        # OpenCV would only copy a part whose size doesn't change.
        if self.interpolation != cv2.INTER_LINEAR or size == source.size:
            source, size = whole(self.layer), self.size
        pixels = self.layer.render(source)
        resized = cv2.resize(pixels, None, new_pixels(size), x, y, self.interpolation)
        return window.moved(-round(source.x1 * x), -round(source.y1 * y)).of(resized)


def _needed(start: int, end: int, old: int, new: int) -> tuple[int, int]:
    """The span of ``old`` pixels that gives this span of ``new`` ones.

    A resize can't shift by a part of a pixel, so the span begins where the edges of an old and a
    new pixel meet. A warp could, but takes three times as long before OpenCV 5.
    """
    first, slack = max(int((start + 0.5) * old / new - 0.5), 0), min(old, new) / _SUBPIXELS
    while slack < first * new % old < old - slack:
        first -= 1
    return first, min(end * old // new + 2, old)


@dataclass
class Warped:
    """As a bilinear ``cv2.warpAffine``.

    Attributes:
        matrix: 3×3, from ``layer`` to this one.
        colour: What lies outside the layer.
    """

    layer: Layer
    size: tuple[int, int]
    matrix: np.ndarray
    colour: Colour

    def render(self, window: Window) -> np.ndarray:
        layer, matrix = self.layer, self.matrix
        while isinstance(layer, Mirrored):
            matrix = matrix @ layer.matrix
            layer = layer.layer
        matrix = recentred(matrix, -0.5)
        source = _bounds(cv2.invertAffineTransform(matrix[:2]), window).within(whole(layer))
        reached = _bounds(matrix, Window(-1, -1, *whole(layer).moved(1, 1)[2:])).within(window)
        if reached == window and not source.is_empty:
            pixels = new_pixels(window.size)
        else:
            pixels = filled(window.size, self.colour)
        if not (source.is_empty or reached.is_empty):
            shifted = matrix[:2].copy()
            shifted[:, 2] += matrix[:2, :2] @ source[:2] - reached[:2]
            cv2.warpAffine(
                layer.render(source),
                shifted,
                reached.size,
                reached.moved(-window.x1, -window.y1).of(pixels),
                cv2.INTER_LINEAR,
                cv2.BORDER_CONSTANT,
                self.colour,
            )
        return pixels


def _bounds(matrix: np.ndarray, window: Window) -> Window:
    """The window that holds where ``window`` goes, with the neighbours that blending needs."""
    (a, b, c), (d, e, f) = matrix[:2].tolist()
    corners = [(x, y) for x in window[::2] for y in window[1::2]]
    xs, ys = [a * x + b * y + c for x, y in corners], [d * x + e * y + f for x, y in corners]
    return Window(
        math.floor(min(xs)) - 1, math.floor(min(ys)) - 1, int(max(xs)) + 3, int(max(ys)) + 3
    )
