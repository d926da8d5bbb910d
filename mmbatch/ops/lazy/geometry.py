"""The layers that crop, resize, mirror or warp the layer below them.

Coordinates are continuous (x, y): an image of width w spans 0 to w, so a resize is a pure scaling
and a mirror is x -> w - x. OpenCV's coordinates are half a pixel smaller.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Protocol

import cv2
import numpy as np

from mmbatch.ops.lazy.layers import (
    Color,
    Content,
    Layer,
    Window,
    content_of,
    content_window,
    empty_pixels,
    fill,
    fill_around,
    whole,
)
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
    """Return the same affine map, as 3×3, for coordinates that are all larger by ``offset``."""
    (a, b, c), (d, e, f) = matrix[:2].tolist()
    c, f = c + (1 - a - b) * offset, f + (1 - d - e) * offset
    return np.array([[a, b, c], [d, e, f], [0, 0, 1]], np.float64)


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

    @property
    def content(self) -> Content | None:
        below = content_of(self.layer)
        return below and Content(self._mirrored(below.window), below.padding)

    def render(self, window: Window) -> np.ndarray:
        code = -1 if self.horizontal and self.vertical else int(self.horizontal)
        return cv2.flip(self.layer.render(self._mirrored(window)), code, empty_pixels(window.size))

    def _mirrored(self, window: Window) -> Window:
        (x1, y1, x2, y2), (width, height) = window, self.size
        if self.horizontal:
            x1, x2 = width - x2, width - x1
        if self.vertical:
            y1, y2 = height - y2, height - y1
        return Window(x1, y1, x2, y2)


@dataclass
class Resized:
    """A pending ``cv2.resize``. ``interpolation`` is one of OpenCV's flags."""

    layer: Layer
    size: tuple[int, int]
    interpolation: int

    @property
    def content(self) -> Content | None:
        if self.interpolation != cv2.INTER_LINEAR or not (below := content_of(self.layer)):
            return None
        (old_width, old_height), (width, height) = self.layer.size, self.size
        scaling = (width / old_width, 0, 0), (0, height / old_height, 0)
        return Content(_bounds(scaling, below.window.grown(1)).within(whole(self)), below.padding)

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

    def __post_init__(self) -> None:
        layer, matrix = self.layer, self.matrix
        while isinstance(layer, Mirrored):  # The warp mirrors at no cost.
            matrix = matrix @ layer.matrix
            layer = layer.layer
        self._source, self._opencv_matrix = layer, shift_origin(matrix, -0.5)[:2]
        visible = content_window(layer, self.color).grown(1)
        covered = _bounds(self._opencv_matrix.tolist(), visible)
        self.content = Content(covered.within(whole(self)), self.color)

    def render(self, window: Window) -> np.ndarray:
        self.draw(window, pixels := empty_pixels(window.size))
        return pixels

    def draw(self, window: Window, out: np.ndarray) -> None:
        layer, matrix = self._source, self._opencv_matrix
        source = _bounds(cv2.invertAffineTransform(matrix).tolist(), window).within(whole(layer))
        covered = _bounds(matrix.tolist(), whole(layer).grown(1)).within(window)
        if source.is_empty or covered.is_empty:
            fill(out, self.color)
            return
        fill_around(out, window, [covered], self.color)
        shifted = matrix.copy()
        shifted[:, 2] += matrix[:, :2] @ source[:2] - covered[:2]
        # OpenCV's defaults are bilinear interpolation and a constant border.
        target = covered.of(out, window)
        cv2.warpAffine(layer.render(source), shifted, covered.size, target, borderValue=self.color)


def _bounds(matrix: Sequence[Sequence[float]], window: Window) -> Window:
    """Return the bounding box of the warped ``window``, with a margin for interpolation."""
    ((a, b, c), (d, e, f)), (x1, y1, x2, y2) = matrix, window
    xs = a * x1 + b * y1, a * x2 + b * y1, a * x1 + b * y2, a * x2 + b * y2
    ys = d * x1 + e * y1, d * x2 + e * y1, d * x1 + e * y2, d * x2 + e * y2
    left, top = math.floor(min(xs) + c), math.floor(min(ys) + f)
    return Window(left - 1, top - 1, int(max(xs) + c) + 3, int(max(ys) + f) + 3)
