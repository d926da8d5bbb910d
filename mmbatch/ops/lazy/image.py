"""An image that takes an array's place in code that crops, pastes, mirrors and blends it."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from numbers import Real
from typing import Any

import cv2
import numpy as np

from mmbatch.ops.lazy.geometry import Mirrored, Resized
from mmbatch.ops.lazy.layers import (
    UINT8,
    Blended,
    Canvas,
    Colour,
    Deferred,
    Layer,
    Pixels,
    Window,
    whole,
)

_ALL = slice(None)


class LazyImage:
    """Notes what is done to it as layers. Whatever it can't note is done to its pixels."""

    ndim, dtype = 3, UINT8

    def __init__(self, layer: Layer, weight: float = 1.0) -> None:
        self.layer, self.weight = layer, weight

    @staticmethod
    def fits(image: object) -> bool:
        if not isinstance(image, np.ndarray):
            return False
        return image.dtype == UINT8 and image.shape[2:] == (3,) and image.size > 0

    @property
    def shape(self) -> tuple[int, int, int]:
        width, height = self.layer.size
        return height, width, 3

    def view(self) -> np.ndarray:
        """The pixels, which others may share."""
        pixels = self.layer.render(whole(self.layer))
        self.layer = Pixels(pixels)
        return pixels if self.weight == 1 else pixels * self.weight

    def settle(self) -> None:
        """Render it to be kept, unless it is only a file. A crop lets go of its whole image."""
        if not isinstance(self.layer, (Deferred, Pixels)):
            pixels = self.layer.render(whole(self.layer))
            is_part = getattr(pixels.base, 'nbytes', 0) > 2 * pixels.nbytes
            self.layer = Pixels(pixels.copy() if is_part else pixels)

    def pixels(self) -> np.ndarray:
        """A dense array of the caller's own."""
        return np.array(self.view(), order='C')

    def copy(self) -> 'LazyImage':
        return LazyImage(self.layer, self.weight)

    def astype(self, dtype: type) -> 'LazyImage | np.ndarray':
        """Floats serve only to blend, which is done in bytes."""
        is_kept = self.weight == 1 and (dtype == UINT8 or np.issubdtype(dtype, np.floating))
        return self.copy() if is_kept else self.view().astype(dtype)

    def mirrored(self, across: bool, down: bool) -> 'LazyImage':
        layer = self.layer
        if not (across or down):
            return self.copy()
        if (
            isinstance(layer, Resized)
            and layer.interpolation == cv2.INTER_LINEAR
            and layer.size > layer.layer.size
        ):  # Fewer pixels
            return LazyImage(replace(layer, layer=Mirrored(layer.layer, across, down)), self.weight)
        return LazyImage(Mirrored(layer, across, down), self.weight)

    def __getitem__(self, key: Any) -> 'LazyImage | np.ndarray':
        if (cut := self._cut(key)) is None:
            return self.pixels()[key]
        window, *mirror = cut
        layer = self.layer
        if window != whole(layer):
            layer = Canvas(window.size, (0, 0, 0), [(layer, -window.x1, -window.y1)])
        return LazyImage(layer, self.weight).mirrored(*mirror)

    def __setitem__(self, key: Any, value: object) -> None:
        given = LazyImage(Pixels(np.array(value))) if LazyImage.fits(value) else value
        window, *mirror = self._cut(key) or (None,)
        if (
            isinstance(given, LazyImage)
            and window
            and window.size == given.layer.size
            and given.weight == self.weight == 1
            and not any(mirror)
        ):
            own = self.layer
            under = own if isinstance(own, Canvas) else Canvas(own.size, (0, 0, 0), [(own, 0, 0)])
            self.layer = Canvas(own.size, under.colour, [*under.pasted, (given.layer, *window[:2])])
            return
        pixels = self.pixels()
        pixels[key] = rendered(value)
        self.layer, self.weight = Pixels(pixels.astype(UINT8, copy=False)), 1

    def __mul__(self, factor: object) -> 'LazyImage | np.ndarray':
        own = self.layer
        if isinstance(own, Canvas) and not own.pasted and self.weight == 1:
            product = as_colour(np.multiply(own.colour, factor))  # type: ignore[call-overload]
            if product is not None:
                return LazyImage(Canvas(own.size, product))
        if isinstance(factor, Real):
            return LazyImage(own, self.weight * float(factor))
        return self.view() * rendered(factor)

    __rmul__ = __mul__

    def __add__(self, other: object) -> 'LazyImage | np.ndarray':
        if (
            isinstance(other, LazyImage)
            and other.shape == self.shape
            and self.weight + other.weight == 1
        ):
            return LazyImage(Blended(self.layer, self.weight, other.layer, other.weight))
        return self.view() + rendered(other)

    def __array__(self, dtype: type | None = None, copy: bool | None = None) -> np.ndarray:
        return np.asarray(self.pixels(), dtype)

    def __array_function__(
        self,
        function: Callable[..., object],
        _: object,
        args: Sequence[Any],
        kwargs: Mapping[str, Any],
    ) -> object:
        if function is np.flip and len(args) == 1 and kwargs.get('axis') in (0, 1, (0, 1)):
            return self.mirrored(kwargs['axis'] != 0, kwargs['axis'] != 1)
        return function(*rendered(args), **rendered(kwargs))

    def __getattr__(self, name: str) -> object:
        if name.startswith('__') or name == 'layer':
            raise AttributeError(name)
        return getattr(self.pixels(), name)

    def _cut(self, key: Any) -> tuple[Window, bool, bool] | None:
        """The window that ``key`` cuts out, and whether it mirrors that across and down."""
        parts = [
            _ALL if part is ... else part for part in (key if isinstance(key, tuple) else [key])
        ]
        if len(parts) not in (2, 3) or not all(isinstance(part, slice) for part in parts):
            return None
        if parts[2:] not in ([], [_ALL]) or (isinstance(key, tuple) and ... in key[:2]):
            return None
        rows, columns = (
            range(side)[part] for side, part in zip(self.shape[:2], parts, strict=False)
        )
        if not (rows and columns and abs(rows.step) == abs(columns.step) == 1):
            return None
        (x1, x2), (y1, y2) = (sorted((span[0], span[-1])) for span in (columns, rows))
        return Window(x1, y1, x2 + 1, y2 + 1), columns.step < 0, rows.step < 0


def as_colour(value: object) -> Colour | None:
    """One whole number from 0 to 255, or three, as a colour."""
    values = np.ravel(value).tolist()  # type: ignore[call-overload]
    if len(values) not in (1, 3) or not all(
        0 <= each <= 255 and each == int(each) for each in values
    ):
        return None
    blue, green, red = map(int, values * (3 // len(values)))
    return blue, green, red


def rendered(value: Any) -> Any:
    """``value`` with arrays in place of its pictures."""
    if isinstance(value, LazyImage):
        return value.pixels()
    if type(value) in (list, tuple):
        return type(value)(map(rendered, value))
    return {key: rendered(item) for key, item in value.items()} if type(value) is dict else value
