"""What a host's code finds in place of OpenCV, NumPy and ``deepcopy`` when it runs on pictures."""

import copy
from collections.abc import Callable, Sequence
from functools import cache
from types import ModuleType, SimpleNamespace
from typing import Any

import cv2
import numpy as np

from mmbatch.ops.lazy.geometry import Resized, Warped, recentred
from mmbatch.ops.lazy.image import LazyImage, as_colour, rendered
from mmbatch.ops.lazy.layers import Canvas, Colour


class Rendering:
    """A module whose functions get pixels in place of pictures, but for those in ``own``."""

    def __init__(self, module: ModuleType, own: Callable[[object], object]) -> None:
        self._module, self._own = module, own

    def __getattr__(self, name: str) -> object:
        real = getattr(self._module, name)
        found = self._own(real)
        if found is real and callable(real) and not isinstance(real, type):
            found = _on_pixels(real)
        setattr(self, name, found)
        return found


def _on_pixels(function: Callable[..., object]) -> Callable[..., object]:
    return lambda *args, **kwargs: function(*rendered(args), **rendered(kwargs))


def _is_plain(image: object) -> bool:
    return isinstance(image, LazyImage) and image.weight == 1


def _resize(src: Any, dsize: Any, dst: Any = None, **options: Any) -> object:
    if not (
        _is_plain(src)
        and dsize
        and min(dsize) > 0
        and dst is None
        and options.keys() <= {'interpolation'}
    ):
        return cv2.resize(rendered(src), dsize, dst, **options)
    size = int(dsize[0]), int(dsize[1])
    if size == src.layer.size:
        return src.copy()
    return LazyImage(Resized(src.layer, size, options.get('interpolation', cv2.INTER_LINEAR)))


def _warping(real: Callable[..., object]) -> Callable[..., object]:
    def warp(src: Any, matrix: np.ndarray, dsize: Sequence[int], **options: Any) -> object:
        colour = _scalar(options.get('borderValue', 0))
        is_usual = (
            options.keys() <= {'flags', 'borderValue'}
            and options.get('flags', 1) == cv2.INTER_LINEAR
        )
        (a, b, c), (d, e, f), *last = matrix.tolist()
        if not (
            _is_plain(src)
            and colour
            and is_usual
            and last in ([], [[0, 0, 1]])
            and 1e-12 < abs(a * e - b * d) < 1e12
        ):
            return real(rendered(src), matrix, dsize, **options)
        affine = recentred(np.array([[a, b, c], [d, e, f], [0, 0, 1]], float), 0.5)
        return LazyImage(Warped(src.layer, (int(dsize[0]), int(dsize[1])), affine, colour))

    return warp


def _add_border(
    src: Any, top: int, bottom: int, left: int, right: int, kind: int, value: Any = 0
) -> object:
    colour = _scalar(value)
    if not (
        _is_plain(src)
        and colour
        and kind == cv2.BORDER_CONSTANT
        and min(top, bottom, left, right) >= 0
    ):
        return cv2.copyMakeBorder(rendered(src), top, bottom, left, right, kind, value=value)
    width, height = src.layer.size
    size = int(width + left + right), int(height + top + bottom)
    return LazyImage(Canvas(size, colour, [(src.layer, int(left), int(top))]))


def _scalar(value: Any) -> Colour | None:
    """A colour as OpenCV reads it. Its versions differ on what one number means."""
    return as_colour(value if np.ndim(value) else np.multiply(value, _one_number()))


@cache
def _one_number() -> np.ndarray:
    return cv2.copyMakeBorder(
        np.zeros((1, 1, 3), np.uint8), 1, 0, 0, 0, cv2.BORDER_CONSTANT, value=1
    )[0, 0]


def _full(shape: Any, fill_value: Any, dtype: Any = None, **options: Any) -> object:
    is_image = isinstance(shape, tuple) and shape[2:] == (3,) and min(shape) > 0 and not options
    if is_image and dtype in (None, np.uint8) and (colour := as_colour(fill_value)):
        return LazyImage(Canvas((int(shape[1]), int(shape[0])), colour))
    return np.full(shape, fill_value, dtype, **options)


def _ones(shape: Any, dtype: Any = None, **options: Any) -> object:
    return _full(shape, 1.0, dtype, **options)


def quick_copy(value: Any, depth: int = 2) -> Any:
    """Copies what a step may change in place: a sample's dict, and what lies directly in it."""
    kind = type(value)
    if kind in _SHARED or not depth:
        return value
    if kind is dict:
        # The partners of a mixing step are samples too.
        return {k: quick_copy(v, 3 if k == 'mix_results' else depth - 1) for k, v in value.items()}
    if kind is list:
        return [quick_copy(item, depth - 1) for item in value] if depth > 2 else list(value)
    if kind in (np.ndarray, LazyImage):
        return value.copy()
    if hasattr(kind, 'box_dim'):
        return value.clone()
    # Masks are replaced by each step, and never changed.
    return value if hasattr(kind, 'rescale') else copy.deepcopy(value)


def _truncated_normal(low: float, high: float, size: Sequence[int] = ()) -> np.ndarray:
    """The draws of SciPy's ``truncnorm.rvs``, which is slow to check its arguments."""
    from scipy.special import ndtr, ndtri

    return ndtri(ndtr(low) + np.random.uniform(size=size) * (ndtr(high) - ndtr(low)))


_SHARED = {str, int, float, bool, tuple, type(None)}
TRUNCATED_NORMAL = SimpleNamespace(rvs=_truncated_normal)
NUMPY = ModuleType('numpy')
vars(NUMPY).update(vars(np), full=_full, ones=_ones)
#: By the ``id`` of what they take the place of.
FUNCTIONS: dict[int, object] = {
    id(cv2.resize): _resize,
    id(cv2.warpAffine): _warping(cv2.warpAffine),
    id(cv2.warpPerspective): _warping(cv2.warpPerspective),
    id(cv2.copyMakeBorder): _add_border,
    id(copy.deepcopy): quick_copy,
    id(copy): SimpleNamespace(copy=copy.copy, deepcopy=quick_copy),
    id(np): NUMPY,
}
