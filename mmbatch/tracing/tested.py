"""Decides whether the code that an object would run is code that mmbatch was tested with.

Many users edit their clone of a host, or patch it at run time, so a class's name proves nothing.
``reachable_functions`` finds each function that a method can call, and the hash of each must be in
``tested_hashes``. The code of mmbatch, of the standard library and of ``_LIBRARIES`` is trusted.
"""

import sys
from collections.abc import Callable, Collection, Iterator
from contextlib import suppress
from functools import cache, partial, partialmethod
from operator import attrgetter, is_
from types import FunctionType, MethodType, ModuleType
from typing import Any

from mmbatch.hosts import find_host
from mmbatch.tracing.source_hash import function_hash, nested_code
from mmbatch.tracing.tested_hashes import TESTED_HASHES

_LIBRARIES = {'mmbatch', 'numpy', 'scipy', 'cv2', 'PIL', 'torch', 'torchvision', 'shapely'}
_LIBRARIES |= {'pycocotools', 'xtcocotools', *sys.stdlib_module_names}
#: The parts of MMEngine that never see a sample, and the module of compiled functions.
_TRUSTED_MODULES = ('mmengine.logging', 'mmengine.registry', 'mmengine.dist', 'cython')
#: Methods that Python calls by itself, and that could tell a proxy from its original.
_ATTRIBUTE_HOOKS = ('__getattr__', '__getattribute__', '__setattr__', '__init_subclass__')
#: Methods that Python calls by itself on an object that a function creates.
_IMPLICIT_METHODS = ('__init__', '__call__', '__getitem__', '__setitem__', '__len__')
#: Attributes that hold other transforms or datasets, which are checked separately.
_NESTED = {'transforms', 'pre_transform', 'resize', 'encoder', 'pipeline', 'dataset'}
#: For each checked class, module and function: how to read its contents, and what they were.
_watched: dict[int, tuple[Callable[[], Collection[object]], list[object]]] = {}
#: Other cached functions whose results depend on the hosts' code.
code_caches: list[Any] = []
_patch_count = 0


def why_untested(instance: object, *methods: str, skip: str = '') -> str | None:
    """Return why these methods of ``instance`` would run untested code, or None if they would not.

    Args:
        instance: An object, or a class.
        methods: The methods that would be called. All that they call is checked too.
        skip: Methods that are not checked, nor followed, with spaces between their names.
    """
    cls = instance if isinstance(instance, type) else type(instance)
    reason, names = _check_class(cls, methods, skip)
    if reason or cls is instance:
        return reason
    for name, value in getattr(instance, '__dict__', {}).items():
        if name in names and name not in _NESTED and callable(value):
            is_trusted = all(_is_trusted(_module_of(part)) for part in _callables(value))
            if not is_trusted or (
                name in dir(cls) and not _module_of(value).startswith('mmbatch.')
            ):
                return f'{cls.__name__}.{name} is set on the instance.'
    return None


def forget_if_patched() -> int:
    """Forget all results if any class, module or function has changed. Return how often one has."""
    global _patch_count
    for read, before in _watched.values():
        if len(now := read()) != len(before) or not all(map(is_, now, before)):
            _watched.clear()
            for cached in (reachable_functions, _check_class, *code_caches):
                cached.cache_clear()
            _patch_count += 1
            break
    return _patch_count


@cache
def reachable_functions(
    cls: type, methods: tuple[str, ...], skip: str = ''
) -> tuple[list[tuple[str, str | None]], set[str]]:
    """Return (name, hash) of each untrusted function that the methods reach, and the names used.

    The search goes by name: each name in a function's code is looked up in the function's globals,
    in the host's modules among those, and in every class that was met, with all its bases.
    """
    found: list[tuple[str, str | None]] = []
    classes, names, seen = [cls], {*methods, *_ATTRIBUTE_HOOKS}, set()

    def visit(label: str, value: object) -> None:
        parts = list(_callables(value))
        # A patch may hold no code of the user's, as in `Resize.transform = torch.nn.Identity()`.
        is_replaced = label in TESTED_HASHES and all(map(_is_library_code, parts))
        if is_replaced or isinstance(value, partialmethod):
            found.append((label, 'patched'))
        for part in parts:
            if (label, id(part)) in seen:
                continue
            seen.add((label, id(part)))
            module = _module_of(part)
            if isinstance(part, type):
                classes.extend([] if _is_trusted(module) or part in classes else [part])
            elif not _is_trusted(module):
                is_function = isinstance(part, FunctionType)
                found.append((label, function_hash(part) if is_function else None))
            is_followed = _is_host(module) or module.startswith('mmbatch')
            if is_followed and isinstance(part, FunctionType):
                _watch(part, partial(attrgetter('__code__', '__defaults__'), part))
                used = {name for code in nested_code(part.__code__) for name in code.co_names}
                # full_init runs before any sample, so it counts only on request.
                names.update(used - {*skip.split(), 'full_init'})
                if _is_host(module):
                    visit_globals(part.__globals__, used, set())

    def visit_globals(namespace: dict[str, Any], used: set[str], modules: set[object]) -> None:
        _watch(namespace, namespace.values)
        for name in sorted(used & namespace.keys()):
            value = namespace[name]
            if not isinstance(value, ModuleType):
                visit(f'{_module_of(value)}.{name}', value)
            elif value not in modules and (_is_host(value.__name__) or value.__name__ == 'cv2'):
                visit_globals(vars(value), used, modules | {value})

    counts = None
    while counts != (len(classes), len(names)):  # Repeat until a pass finds nothing new.
        counts = len(classes), len(names)
        for met in list(classes):
            wanted = {*names, *_IMPLICIT_METHODS}
            if met is cls:  # The object exists already, so its constructor counts only on request.
                wanted = names - {'__init__'} | {*methods}
            for base in met.__mro__[:-1]:
                _watch(base, vars(base).values)
                for name in wanted & vars(base).keys():
                    visit(f'{base.__module__}.{base.__name__}.{name}', vars(base)[name])
    return sorted(found, key=str), names


def _watch(owner: object, read: Callable[[], Collection[object]]) -> None:
    if id(owner) not in _watched:
        _watched[id(owner)] = read, list(read())


@cache
def _check_class(cls: type, methods: tuple[str, ...], skip: str) -> tuple[str | None, set[str]]:
    functions, names = reachable_functions(cls, methods, skip)
    for name, digest in functions:
        if name not in TESTED_HASHES:
            return f'{name} is not code that mmbatch was tested with.', names
        if digest is None:
            return f'{name} has no source, or its file changed after it was imported.', names
        if digest not in TESTED_HASHES[name].split():
            return f'{name} was edited or patched, or is from an untested release.', names
    return None, names


def _callables(value: Any, depth: int = 8) -> Iterator[Any]:
    """Yield the functions and classes that run when an attribute is used, through any wrappers."""
    inner: list[Any] = []
    if isinstance(value, FunctionType):
        yield value
        # A decorator keeps the function that it wraps in a cell. `__class__` is for `super()`.
        for name, cell in zip(value.__code__.co_freevars, value.__closure__ or (), strict=True):
            with suppress(ValueError):  # The cell is empty.
                inner += [] if name == '__class__' else [cell.cell_contents]
    elif isinstance(value, (staticmethod, classmethod, MethodType)):
        inner = [value.__func__]
    elif isinstance(value, property):
        inner = [value.fget, value.fset]
    elif isinstance(value, partial):
        inner = [value.func]
    elif type(value).__name__ == 'cache_randomness':  # mmcv's decorator is a class.
        inner = [value.func, type(value).__call__, type(value).__get__]
    elif callable(value) or hasattr(type(value), '__get__'):
        yield value
        inner = [] if isinstance(value, type) else [getattr(value, '__wrapped__', None)]
    for part in inner if depth else ():
        yield from _callables(part, depth - 1)


def _module_of(value: object) -> str:
    """Return where a callable's code is from. ``functools.wraps`` makes ``__module__`` lie."""
    if isinstance(value, FunctionType):
        return str(value.__globals__.get('__name__'))
    return str((value if isinstance(value, type) else type(value)).__module__)


def _is_library_code(value: object) -> bool:
    module = _module_of(value)
    return _is_trusted(module) and module.partition('.')[0] != 'mmbatch'


def _is_trusted(module: str) -> bool:
    if module.startswith('unittest.'):  # A mock runs the user's code.
        return False
    return module.partition('.')[0] in _LIBRARIES or module.lstrip('_').startswith(_TRUSTED_MODULES)


def _is_host(module: str) -> bool:
    return find_host(module) is not None and not _is_trusted(module)
