"""Traces a host's function: runs its own code, but with lazy versions of the image operations.

The traced function is a copy that finds replacements under its global names, such as ``cv2``,
``np`` and ``deepcopy``. So its random draws, their order and all that it does to the annotations
are the host's own, whatever the options. The host's function and module are never changed.
"""

import copy
import inspect
from collections.abc import Mapping, Sequence
from functools import cache, partial
from types import CellType, FunctionType, ModuleType, SimpleNamespace
from typing import Any

import cv2
import numpy as np
from mmengine.structures import InstanceData

from mmbatch.ops.lazy.geometry import Resized, Warped, shift_origin
from mmbatch.ops.lazy.image import LazyImage, as_color, call_on_arrays, rendered
from mmbatch.ops.lazy.layers import Canvas, Color
from mmbatch.tracing.boxes import get_numpy_box_type
from mmbatch.tracing.masks import LazyBitmapMasks, decode_rle
from mmbatch.tracing.packing import QuickInstanceData
from mmbatch.tracing.sample import quick_copy
from mmbatch.tracing.source_hash import nested_code
from mmbatch.tracing.tested import code_caches

#: The modules whose functions need real arrays, except those that have a replacement.
_IMAGE_MODULES = ('cv2', 'mmcv', 'PIL.Image')
#: The module of ``imresize``, ``imflip`` and ``impad``, whose functions are traced too.
_TRACED_MODULE = 'mmcv.image.geometric'


@cache
def traced_methods(cls: type, *names: str) -> Mapping[str, object]:
    """Return traced copies of the named methods, or of all methods except the special ones."""
    methods: dict[str, object] = {}
    for name in names or [name for name in dir(cls) if not name.startswith('__')]:
        method = inspect.getattr_static(cls, name)
        if isinstance(method, staticmethod):
            methods[name] = staticmethod(traced(method.__func__))
        elif isinstance(method, FunctionType):
            methods[name] = traced(method)
        elif type(method).__name__ == 'cache_randomness':
            # mmcv's decorator copies itself at each call. To share draws, mmcv sets the method on
            # the instance, so this one then doesn't run.
            methods[name] = method.func
    return methods


@cache
def traced(function: FunctionType) -> FunctionType:
    """Return a copy of ``function`` that finds replacements under its global names."""
    names = dict(function.__globals__)
    used = {name for code in nested_code(function.__code__) for name in code.co_names}
    names |= {name: replacement_for(names[name]) for name in used & names.keys()}
    cells = tuple(map(_traced_cell, function.__closure__ or ()))
    clone = FunctionType(function.__code__, names, function.__name__, function.__defaults__, cells)
    clone.__kwdefaults__ = function.__kwdefaults__
    return clone


def replacement_for(value: Any) -> Any:
    """Return what traced code gets in place of a module, function or class."""
    if id(value) in _REPLACEMENTS:
        return _REPLACEMENTS[id(value)]
    if isinstance(value, ModuleType) and value.__name__ == 'pycocotools.mask':
        return SimpleNamespace(**vars(value) | {'decode': partial(decode_rle, value.decode)})
    if isinstance(value, ModuleType):
        return _ImageModule(value) if value.__name__ in _IMAGE_MODULES else value
    if isinstance(value, FunctionType) and value.__module__ == _TRACED_MODULE:
        return traced(value)
    if isinstance(value, FunctionType) and value.__name__ == 'get_box_type':
        return partial(get_numpy_box_type, value)
    if isinstance(value, partial):
        return partial(replacement_for(value.func), *value.args, **value.keywords)
    if isinstance(value, type) and value.__name__ == 'BitmapMasks':
        return partial(LazyBitmapMasks.create, value)
    is_truncnorm = type(value).__name__ == 'truncnorm_gen'
    return SimpleNamespace(rvs=_truncated_normal) if is_truncnorm else value


def _traced_cell(cell: CellType) -> CellType:
    """Trace the function that a decorator wraps, which it keeps in a cell."""
    contents = cell.cell_contents
    return CellType(traced(contents)) if isinstance(contents, FunctionType) else cell


class _ImageModule:
    """Replaces a module. A function with no lazy version is called with real arrays."""

    def __init__(self, module: ModuleType) -> None:
        self._module = module

    def __getattr__(self, name: str) -> object:
        real = getattr(self._module, name)
        found = replacement_for(real)
        if found is real and callable(real) and not isinstance(real, type):
            found = partial(call_on_arrays, LazyImage.pixels, real)
        setattr(self, name, found)
        return found


def _is_pending(image: object) -> bool:
    return isinstance(image, LazyImage) and image.is_pending


def _resize(src: Any, dsize: Any, dst: Any = None, **options: Any) -> object:
    interpolation = options.get('interpolation', cv2.INTER_LINEAR)
    # Layers are uint8, but a cubic resize of floats gives values outside 0 to 255.
    is_in_range = interpolation == cv2.INTER_LINEAR or src.dtype == np.uint8
    is_usual = is_in_range and dst is None and options.keys() <= {'interpolation'}
    if not (_is_pending(src) and is_usual and dsize and min(dsize) > 0):
        return cv2.resize(rendered(src), dsize, dst, **options)
    size = int(dsize[0]), int(dsize[1])
    if size == src.shape[1::-1]:
        return src.copy()
    return LazyImage(Resized(src.layer, size, interpolation), src.dtype)


def _warp(real: Any, src: Any, matrix: np.ndarray, dsize: Sequence[int], **options: Any) -> object:
    """Replace ``real``, which is ``cv2.warpAffine`` or ``cv2.warpPerspective``."""
    color = _border_color(options.get('borderValue', 0))
    is_linear = options.get('flags', cv2.INTER_LINEAR) == cv2.INTER_LINEAR
    is_usual = is_linear and options.keys() <= {'flags', 'borderValue'}
    (a, b, _), (d, e, _), *last = matrix.tolist()
    is_invertible_affine = last in ([], [[0, 0, 1]]) and 1e-12 < abs(a * e - b * d) < 1e12
    if not (_is_pending(src) and color and is_usual and is_invertible_affine):
        return real(rendered(src), matrix, dsize, **options)
    affine = shift_origin(matrix, 0.5)
    return LazyImage(Warped(src.layer, (int(dsize[0]), int(dsize[1])), affine, color), src.dtype)


def _copy_make_border(
    src: Any, top: int, bottom: int, left: int, right: int, border_type: int, value: Any = 0
) -> object:
    color = _border_color(value)
    is_usual = border_type == cv2.BORDER_CONSTANT and min(top, bottom, left, right) >= 0
    if not (_is_pending(src) and color and is_usual):
        return cv2.copyMakeBorder(rendered(src), top, bottom, left, right, border_type, value=value)
    width, height = src.layer.size
    size = int(width + left + right), int(height + top + bottom)
    return LazyImage(Canvas(size, color, [(src.layer, int(left), int(top))]), src.dtype)


def _border_color(value: Any) -> Color | None:
    """Return a border's value as OpenCV reads it. Its versions differ on what one number means."""
    value = np.asarray(value)
    return as_color(value if value.ndim else value * _channels_of_scalar())


@cache
def _channels_of_scalar() -> np.ndarray:
    """Return 1 for each channel that OpenCV fills if a border's value is one number."""
    pixel = np.zeros((1, 1, 3), np.uint8)
    return cv2.copyMakeBorder(pixel, 1, 0, 0, 0, cv2.BORDER_CONSTANT, value=1)[0, 0]


def _full(shape: Any, fill_value: Any, dtype: Any = None, **options: Any) -> object:
    is_image = isinstance(shape, tuple) and shape[2:] == (3,) and min(shape) > 0 and not options
    if is_image and dtype in (None, np.uint8) and (color := as_color(fill_value)):
        size = int(shape[1]), int(shape[0])
        return LazyImage(Canvas(size, color), np.asarray(fill_value, dtype).dtype)
    return np.full(shape, fill_value, dtype, **options)


def _ones(shape: Any, dtype: Any = None, **options: Any) -> object:
    return _full(shape, 1.0, dtype, **options)


def _truncated_normal(low: float, high: float, size: Sequence[int] = ()) -> np.ndarray:
    """Return the same draws as SciPy's ``truncnorm.rvs``, which is slow to check its arguments."""
    from scipy.special import ndtr, ndtri

    return ndtri(ndtr(low) + np.random.uniform(size=size) * (ndtr(high) - ndtr(low)))


_LAZY_NUMPY = ModuleType('numpy')
vars(_LAZY_NUMPY).update(vars(np), full=_full, ones=_ones)
#: The keys are the ``id`` of the originals.
_REPLACEMENTS: dict[int, object] = {
    id(cv2.resize): _resize,
    id(cv2.warpAffine): partial(_warp, cv2.warpAffine),
    id(cv2.warpPerspective): partial(_warp, cv2.warpPerspective),
    id(cv2.copyMakeBorder): _copy_make_border,
    id(copy.deepcopy): quick_copy,
    id(copy): SimpleNamespace(copy=copy.copy, deepcopy=quick_copy),
    id(InstanceData): QuickInstanceData,
    id(np): _LAZY_NUMPY,
}
code_caches.extend([traced, traced_methods])
