"""A twin of a host's object: it has the same attributes and runs the same code, but on pictures.

So the draws, their order and all that happens to the annotations are the host's own, whatever its
options. The object itself, its class and its module are never changed.
"""

import inspect
from collections.abc import Callable, Mapping
from functools import cache, partial
from operator import itemgetter
from types import CellType, CodeType, FunctionType, ModuleType, SimpleNamespace
from typing import Any, TypeVar

from mmbatch.tracing.lazy_ops import FUNCTIONS, TRUNCATED_NORMAL, Rendering
from mmbatch.tracing.masks import LazyBitmapMasks, decoded

T = TypeVar('T')
_PIXEL_MODULES = ('cv2', 'mmcv', 'PIL.Image')
_TRACED_MODULE = 'mmcv.image.geometric'


def make_proxy(original: T, methods: Mapping[str, object]) -> T:
    """An object that shares its attributes with ``original``, and has other ``methods``."""
    kind = type(original)
    # Whatever the original has opened stays open when the twin goes.
    own = {**methods, '__module__': kind.__module__, '__del__': lambda self: None}
    own['__reduce_ex__'] = lambda self, _: (itemgetter(0), ([original],))  # A sample may hold it.
    twin: T = object.__new__(type(kind)(kind.__name__, (kind,), own))  # type: ignore[misc]
    twin.__dict__ = vars(original)
    return twin


def seen_as(name: str, change: Callable[[Any], object]) -> property:
    """A twin's view of one of the shared attributes."""
    return property(
        lambda self: change(vars(self).get(name)),
        lambda self, value: vars(self).__setitem__(name, value),
    )


def traced_methods(kind: type, *names: str) -> dict[str, object]:
    """The class's methods, or the named ones, as they run on pictures."""
    methods: dict[str, object] = {}
    for name in names or [name for name in dir(kind) if not name.startswith('__')]:
        method = inspect.getattr_static(kind, name)
        if isinstance(method, staticmethod):
            methods[name] = staticmethod(traced(method.__func__))
        elif isinstance(method, FunctionType):
            methods[name] = traced(method)
    return methods


@cache
def traced(function: FunctionType) -> FunctionType:
    """The same code, which finds stand-ins under its global names."""
    names = dict(function.__globals__)
    names |= {name: stand_in(names[name]) for name in _names_in(function.__code__) if name in names}
    cells = tuple(map(_traced_cell, function.__closure__ or ()))
    clone = FunctionType(function.__code__, names, function.__name__, function.__defaults__, cells)
    clone.__kwdefaults__ = function.__kwdefaults__
    return clone


def _names_in(code: CodeType) -> set[str]:
    inner = (_names_in(part) for part in code.co_consts if isinstance(part, CodeType))
    return set(code.co_names).union(*inner)


def _traced_cell(cell: CellType) -> CellType:
    """A decorator holds the function that it wraps in a cell."""
    held = cell.cell_contents
    return CellType(traced(held)) if isinstance(held, FunctionType) else cell


def stand_in(value: Any) -> Any:
    if id(value) in FUNCTIONS:
        return FUNCTIONS[id(value)]
    if isinstance(value, ModuleType) and value.__name__ == 'pycocotools.mask':
        return SimpleNamespace(**vars(value) | {'decode': partial(decoded, value.decode)})
    if isinstance(value, ModuleType):
        return Rendering(value, stand_in) if value.__name__ in _PIXEL_MODULES else value
    if isinstance(value, FunctionType) and value.__module__ == _TRACED_MODULE:
        return traced(value)
    if isinstance(value, partial):
        return partial(stand_in(value.func), *value.args, **value.keywords)
    if isinstance(value, type) and value.__name__ == 'BitmapMasks':
        return partial(LazyBitmapMasks.of, value)
    return TRUNCATED_NORMAL if type(value).__name__ == 'truncnorm_gen' else value
