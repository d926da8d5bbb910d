"""``LazyImage``, which takes the place of a NumPy image in code that crops, pastes and blends."""

from collections.abc import Callable, Iterator, Mapping
from dataclasses import replace
from functools import lru_cache
from typing import Any, TypeGuard

import cv2
import numpy as np
from numpy.lib.mixins import NDArrayOperatorsMixin

from mmbatch.ops.lazy.geometry import Mirrored, Resized
from mmbatch.ops.lazy.layers import (
    UINT8,
    Blended,
    Canvas,
    Color,
    Deferred,
    Layer,
    Pixels,
    Sliced,
    Window,
    whole,
)

_ALL, _REVERSED = slice(None), slice(None, None, -1)
_FLIP_KEYS = {0: (_REVERSED, _ALL), 1: (_ALL, _REVERSED), (0, 1): (_REVERSED, _REVERSED)}


class LazyImage(NDArrayOperatorsMixin):
    """A (height, width, 3) image that behaves as a NumPy array, but computes its pixels late.

    Crops, flips, pastes, casts and the blend ``0.5 * a + 0.5 * b`` only add a layer. Any other
    operation turns the image into a real array for good, and runs on that. As in NumPy, a slice is
    a view: a write to it changes the image, and the other way round. OpenCV, Pillow and torch
    accept only real arrays, so give them ``np.asarray(image)``.

    Args:
        layer: The pending operations. A layer renders uint8 pixels.
        dtype: The type of the array that the image stands for.
    """

    ndim = 3
    #: The real array, once an operation has needed it.
    _array: np.ndarray | None = None
    #: For a view, the image that was sliced and the index.
    _view_of: tuple['LazyImage', Any] | None = None
    _has_views = False
    #: If not empty, the image is half the sum of these one or two layers, and is of floats.
    _halved: tuple[Layer, ...] = ()

    def __init__(self, layer: Layer, dtype: np.dtype = UINT8) -> None:
        width, height = layer.size
        self._layer, self.shape, self.dtype = layer, (height, width, 3), dtype

    @staticmethod
    def accepts(image: object) -> TypeGuard[np.ndarray]:
        """Return whether ``image`` is a real array that a layer can hold."""
        if not isinstance(image, np.ndarray):
            return False
        return image.dtype == UINT8 and image.shape[2:] == (3,) and image.size > 0

    @property
    def is_pending(self) -> bool:
        """Whether the image's values are those of its layer, so that more layers can be added."""
        if self._view_of is None:  # The usual case, which is asked about many times for a sample.
            return self._array is None and not self._halved
        return not self._is_real()

    @property
    def layer(self) -> Layer:
        return self._layer if self.is_pending else Pixels(self.to_array())

    def render(self) -> np.ndarray:
        """Return the pixels, and stay lazy. They may be shared, so don't write to them."""
        if self._is_real():
            return self.to_array()
        if self._halved:
            halves = [0.5 * half.render(whole(half)).astype(self.dtype) for half in self._halved]
            return sum(halves[1:], halves[0])
        pixels = self._layer.render(whole(self._layer))
        self._layer = Pixels(pixels)
        return pixels.astype(self.dtype, copy=False)

    def pixels(self) -> np.ndarray:
        """Return a contiguous copy of the pixels."""
        return np.array(self.render(), order='C')

    def to_array(self) -> np.ndarray:
        """Return the real array behind this image. A write to it changes the image."""
        if self._array is None:
            base, key = self._view_of or (None, None)
            self._array = self.pixels() if base is None else base.to_array()[key]
        return self._array

    def flattened(self) -> 'LazyImage':
        """Return a copy that is cheap to keep and to reuse: its layers are rendered into one.

        A file that has not been decoded stays so. A crop no longer holds its whole image.
        """
        if isinstance(self.layer, (Deferred, Pixels)):
            return LazyImage(self.layer)
        pixels = self.render()
        is_part = getattr(pixels.base, 'nbytes', 0) > 2 * pixels.nbytes
        return LazyImage(Pixels(pixels.copy() if is_part else pixels))

    def copy(self, order: Any = 'C') -> 'LazyImage | np.ndarray':
        if order == 'C' and self.is_pending:
            return LazyImage(self._layer, self.dtype)
        return self.render().copy(order)

    def astype(self, dtype: Any, *args: Any, **kwargs: Any) -> 'LazyImage | np.ndarray':
        dtype = np.dtype(dtype)
        if args or kwargs or self._is_real():
            return self.to_array().astype(dtype, *args, **kwargs)
        if len(self._halved) == 2 and dtype == UINT8:
            return LazyImage(Blended(*self._halved))
        if not self._halved and (dtype == UINT8 or dtype.kind == 'f'):
            return LazyImage(self._layer, dtype)
        return self.render().astype(dtype)

    def __getitem__(self, key: Any) -> Any:
        if not (self.is_pending and (parsed := self._parse_slices(key))):
            return self.to_array()[key]
        window, horizontal, vertical = parsed
        layer = self._layer
        if window.size != layer.size:
            layer = Sliced(layer, window)
        return self._view(_mirror(layer, horizontal, vertical), key)

    def __setitem__(self, key: Any, value: object) -> None:
        given = LazyImage(Pixels(np.array(value))) if LazyImage.accepts(value) else value
        window, *mirror = self._parse_slices(key) or (None,)
        if (
            isinstance(given, LazyImage)
            and given.is_pending
            and self.is_pending
            and not (self._has_views or self._view_of or any(mirror))
            and window
            and window.size == given.layer.size
        ):
            below = self._layer
            if not isinstance(below, Canvas):
                below = Canvas(below.size, (0, 0, 0), [(below, 0, 0)])
            pasted = [*below.pasted, (given.layer, window.x1, window.y1)]
            self._layer = Canvas(below.size, below.color, pasted)
        else:
            self.to_array()[rendered(key)] = rendered(value)

    def __mul__(self, factor: Any) -> Any:
        layer = self._layer
        if self.is_pending and type(factor) is float and factor == 0.5:
            return _half_sum((layer,), self.dtype if self.dtype.kind == 'f' else np.dtype(float))
        is_blank = self.is_pending and isinstance(layer, Canvas) and not layer.pasted
        if is_blank and type(factor) in (int, float, tuple, list):
            product = np.array([[layer.color]], self.dtype) * factor  # type: ignore[attr-defined]
            if product.shape == (1, 1, 3) and (color := as_color(product)):
                return LazyImage(Canvas(layer.size, color), product.dtype)
        return super().__mul__(factor)

    __rmul__ = __mul__

    def __add__(self, other: Any) -> Any:
        are_halves = isinstance(other, LazyImage) and len(self._halved) == len(other._halved) == 1
        if are_halves and other.shape == self.shape and not (self._is_real() or other._is_real()):
            dtype = np.promote_types(self.dtype, other.dtype)
            return _half_sum(self._halved + other._halved, dtype)
        return super().__add__(other)

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> np.ndarray:
        return np.array(self.render(), dtype) if copy else np.asarray(self.to_array(), dtype)

    def __array_ufunc__(self, ufunc: np.ufunc, method: str, *args: Any, **kwargs: Any) -> Any:
        return call_on_arrays(LazyImage.to_array, getattr(ufunc, method), *args, **kwargs)

    def __array_function__(
        self, function: Callable[..., object], _: object, args: Any, kwargs: Mapping[str, Any]
    ) -> object:
        axis = kwargs.get('axis')
        if function is np.flip and axis in (0, 1, (0, 1)) and self.is_pending:
            return self._view(_mirror(self._layer, axis != 0, axis != 1), _FLIP_KEYS[axis])
        # NumPy may write to the arguments or return views of them, so copies would not do.
        return call_on_arrays(LazyImage.to_array, function, *args, **kwargs)

    def __len__(self) -> int:
        return self.shape[0]

    def __iter__(self) -> Iterator[np.ndarray]:
        return iter(self.to_array())

    def __contains__(self, value: object) -> bool:
        return value in self.render()

    def __bool__(self) -> bool:
        return bool(self.render())

    def __reduce__(self) -> tuple[Any, ...]:
        """Make ``pickle``, ``copy.copy`` and ``copy.deepcopy`` give a real array."""
        return np.array, (self.render(),)

    def __getattr__(self, name: str) -> Any:
        if name.startswith('_'):
            raise AttributeError(name)
        return getattr(self.to_array(), name)

    def _is_real(self) -> bool:
        return self._array is not None or bool(self._view_of and self._view_of[0]._is_real())

    def _view(self, layer: Layer, key: Any) -> 'LazyImage':
        view = LazyImage(layer, self.dtype)
        view._view_of, self._has_views = (self, key), True
        return view

    def _parse_slices(self, key: Any) -> tuple[Window, bool, bool] | None:
        """Return the window that ``key`` selects, and whether it reverses the x and the y axis.

        The result is None unless ``key`` is a crop or a flip of all three channels.
        """
        if type(key) is not tuple or len(key) not in (2, 3):
            return None
        has_all_channels = len(key) == 2 or key[2] is ... or (type(key[2]), key[2]) == (slice, _ALL)
        if not (has_all_channels and type(key[0]) is type(key[1]) is slice):
            return None
        rows, columns = range(self.shape[0])[key[0]], range(self.shape[1])[key[1]]
        if not (rows and columns and abs(rows.step) == abs(columns.step) == 1):
            return None
        x, y = min(columns[0], columns[-1]), min(rows[0], rows[-1])
        return Window(x, y, x + len(columns), y + len(rows)), columns.step < 0, rows.step < 0


def _half_sum(layers: tuple[Layer, ...], dtype: np.dtype) -> LazyImage:
    image = LazyImage(layers[0], dtype)
    image._halved = layers
    return image


def _mirror(layer: Any, horizontal: bool, vertical: bool) -> Layer:
    if not (horizontal or vertical):
        return layer
    is_linear = isinstance(layer, Resized) and layer.interpolation == cv2.INTER_LINEAR
    if is_linear and layer.size > layer.layer.size:
        # There are fewer pixels to mirror before an enlargement.
        return replace(layer, layer=Mirrored(layer.layer, horizontal, vertical))
    return Mirrored(layer, horizontal, vertical)


def call_on_arrays(convert: Any, function: Any, /, *args: Any, **kwargs: Any) -> object:
    """Call ``function`` with ``convert(image)`` in place of each lazy image in its arguments."""
    return function(*rendered(args, convert), **rendered(kwargs, convert))


def as_color(value: Any) -> Color | None:
    """Return one or three whole numbers from 0 to 255 as a colour, and None for anything else."""
    values = np.asarray(value).ravel()
    return _color_of(*values.tolist()) if len(values) in (1, 3) else None


@lru_cache(64)
def _color_of(*values: Any) -> Color | None:
    if not all(0 <= v <= 255 and v == int(v) for v in values):
        return None
    blue, green, red = map(int, values * (3 // len(values)))
    return blue, green, red


def rendered(value: Any, convert: Callable[[LazyImage], np.ndarray] = LazyImage.pixels) -> Any:
    """Return ``value`` with an array for each lazy image, also inside lists, tuples and dicts."""
    if isinstance(value, LazyImage):
        return convert(value)
    if type(value) in (list, tuple):
        return type(value)(rendered(item, convert) for item in value)
    if type(value) is dict:
        return {key: rendered(item, convert) for key, item in value.items()}
    return value
