"""The layers that crop, resize, mirror or warp the layer below them.

Coordinates are continuous (x, y): an image of width w spans 0 to w, so a resize is a pure scaling
and a mirror is x -> w - x. OpenCV's coordinates are half a pixel smaller.
"""

import math
from dataclasses import dataclass
from typing import Protocol

import cv2
import numpy as np

from mmbatch.ops.lazy.layers import Color, Layer, Window, empty_pixels, filled, whole
from mmbatch.ops.resizing.image import Padding, fit_array, resize_image

# A part of a resized image lies within 1/32 of a pixel of its true place.
_SUBPIXELS = 32


class Moving(Layer, Protocol):
    """A layer with a matrix that tells where the pixels of the layer below it go."""

    @property
    def layer(self) -> Layer: ...

    @property
    def matrix(self) -> np.ndarray:
        """The 3×3 matrix from the coordinates of ``layer`` to those of this layer."""


def shift_origin(matrix: np.ndarray, offset: float) -> np.ndarray:
    """Return the same affine map for coordinates that are all larger by ``offset``."""
    result = matrix.copy()
    result[:2, 2] += (1 - result[:2, 0] - result[:2, 1]) * offset
    return result


@dataclass
class Cropped:
    """The window ``part`` of a layer, resized with antialiasing as Pillow does."""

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
    """The window ``part`` of a resized layer. ``matrix`` covers both the resize and the crop."""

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
        fitted = fit_array(pixels, *shapes, self.interpolation, self.antialias, self.padding)
        return window.of(fitted)


@dataclass
class Mirrored:
    layer: Layer
    horizontal: bool
    vertical: bool

    @property
    def size(self) -> tuple[int, int]:
        return self.layer.size

    @property
    def matrix(self) -> np.ndarray:
        (width, height), horizontal, vertical = self.size, self.horizontal, self.vertical
        rows = [1 - 2 * horizontal, 0, width * horizontal], [0, 1 - 2 * vertical, height * vertical]
        return np.array([*rows, [0, 0, 1]], np.float64)

    def render(self, window: Window) -> np.ndarray:
        (x1, y1, x2, y2), (width, height) = window, self.size
        if self.horizontal:
            x1, x2 = width - x2, width - x1
        if self.vertical:
            y1, y2 = height - y2, height - y1
        code = -1 if self.horizontal and self.vertical else int(self.horizontal)
        return cv2.flip(self.layer.render(Window(x1, y1, x2, y2)), code, empty_pixels(window.size))


@dataclass
class Resized:
    """A pending ``cv2.resize``. ``interpolation`` is one of OpenCV's flags."""

    layer: Layer
    size: tuple[int, int]
    interpolation: int

    def render(self, window: Window) -> np.ndarray:
        (old_width, old_height), (width, height) = self.layer.size, self.size
        x, y = width / old_width, height / old_height
        x1, x2 = _source_span(window.x1, window.x2, old_width, width)
        y1, y2 = _source_span(window.y1, window.y2, old_height, height)
        source, size = Window(x1, y1, x2, y2), (round((x2 - x1) * x), round((y2 - y1) * y))
        # OpenCV would only copy a part whose size doesn't change.
        if self.interpolation != cv2.INTER_LINEAR or size == source.size:
            source, size = whole(self.layer), self.size
        pixels = self.layer.render(source)
        resized = cv2.resize(pixels, None, empty_pixels(size), x, y, self.interpolation)
        return window.moved(-round(source.x1 * x), -round(source.y1 * y)).of(resized)


def _source_span(start: int, end: int, old: int, new: int) -> tuple[int, int]:
    """Return the input span for the output span ``start:end`` of a resize from ``old`` to ``new``.

    ``cv2.resize`` can't shift by a fraction of a pixel, so the span begins where the edges of an
    input pixel and an output pixel meet. A warp can, but is three times slower before OpenCV 5.
    """
    first, slack = max(int((start + 0.5) * old / new - 0.5), 0), min(old, new) / _SUBPIXELS
    while slack < first * new % old < old - slack:
        first -= 1
    return first, min(end * old // new + 2, old)


@dataclass
class Warped:
    """A pending bilinear ``cv2.warpAffine``.

    Attributes:
        matrix: The 3×3 matrix from the coordinates of ``layer`` to those of this layer.
        color: The colour of the area outside ``layer``.
    """

    layer: Layer
    size: tuple[int, int]
    matrix: np.ndarray
    color: Color

    def render(self, window: Window) -> np.ndarray:
        layer, matrix = self.layer, self.matrix
        while isinstance(layer, Mirrored):
            matrix = matrix @ layer.matrix
            layer = layer.layer
        matrix = shift_origin(matrix, -0.5)
        source = _bounds(cv2.invertAffineTransform(matrix[:2]), window).within(whole(layer))
        covered = _bounds(matrix, Window(-1, -1, *whole(layer).moved(1, 1)[2:])).within(window)
        if covered == window and not source.is_empty:
            pixels = empty_pixels(window.size)
        else:
            pixels = filled(window.size, self.color)
        if not (source.is_empty or covered.is_empty):
            shifted = matrix[:2].copy()
            shifted[:, 2] += matrix[:2, :2] @ source[:2] - covered[:2]
            below, target = layer.render(source), covered.moved(-window.x1, -window.y1).of(pixels)
            # OpenCV's defaults are bilinear interpolation and a constant border.
            cv2.warpAffine(below, shifted, covered.size, target, borderValue=self.color)
        return pixels


def _bounds(matrix: np.ndarray, window: Window) -> Window:
    """Return the bounding box of the warped ``window``, with a margin for interpolation."""
    (a, b, c), (d, e, f) = matrix[:2].tolist()
    corners = [(x, y) for x in window[::2] for y in window[1::2]]
    xs, ys = [a * x + b * y + c for x, y in corners], [d * x + e * y + f for x, y in corners]
    left, top = math.floor(min(xs)), math.floor(min(ys))
    return Window(left - 1, top - 1, int(max(xs)) + 3, int(max(ys)) + 3)
