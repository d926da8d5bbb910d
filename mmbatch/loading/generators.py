"""Finds the random generators that a dataset or its transforms hold."""

import random
import sys
from collections import deque
from collections.abc import Iterable, Iterator
from contextlib import suppress
from functools import partial
from types import (
    BuiltinMethodType,
    FunctionType,
    MemberDescriptorType,
    MethodType,
    ModuleType,
    SimpleNamespace,
)
from typing import Any

import numpy as np
import torch

from mmbatch.hosts import find_host
from mmbatch.tracing.source_hash import nested_code

GLOBAL_GENERATORS = (
    random.seed.__self__,  # type: ignore[attr-defined]
    np.random.random.__self__,  # type: ignore[attr-defined]
    torch.default_generator,
)
#: A longer list or dict holds data, and is not searched.
_MAX_ITEMS = 256
_MAX_OBJECTS = 100_000
_CODE_TYPES = (FunctionType, ModuleType, type)


def find_generators(dataset: object, ignored: Iterable[object] = ()) -> list[Any]:
    """Return the generators and Albumentations pipelines that ``dataset`` can reach.

    The search follows attributes, containers, and the names that the user's own functions use. It
    runs no code of the user's, and its order is the same in every process.
    """
    seen = set(map(id, (dataset, *GLOBAL_GENERATORS, *ignored)))
    found, queue = [], deque([dataset])
    while queue and len(seen) < _MAX_OBJECTS:
        value = queue.popleft()
        if _is_generator(value):
            found.append(value)
            continue
        for member in _members(value):
            if id(member) not in seen:
                seen.add(id(member))
                queue.append(member)
    return found


def _is_generator(value: Any) -> bool:
    cls = type(value)
    if issubclass(cls, torch.Generator):
        return value.device.type == 'cpu'
    if issubclass(cls, (random.Random, np.random.RandomState, np.random.Generator)):
        return cls is not random.SystemRandom
    return str(cls.__module__).startswith('albumentations.') and hasattr(cls, 'set_random_state')


def _members(value: Any) -> Iterator[object]:
    """Yield the objects that ``value`` refers to."""
    cls = type(value)
    for container in (dict, list, tuple):
        # A subclass may override any method, so those of the base are called.
        if issubclass(cls, container) and container.__len__(value) <= _MAX_ITEMS:
            yield from dict.values(value) if container is dict else container.__iter__(value)
    if cls is FunctionType:
        yield from _function_members(value)
    elif cls is partial:
        yield from (value.func, *value.args, *value.keywords.values())
    elif cls in (MethodType, BuiltinMethodType, type(np.random.random), staticmethod, classmethod):
        yield from (getattr(value, name, None) for name in ('__self__', '__func__'))
    elif cls is property:
        yield value.fget
    elif issubclass(cls, ModuleType):
        if _is_users(value.__name__):  # A module of settings. Its code is not followed.
            yield from (one for one in vars(value).values() if type(one) not in _CODE_TYPES)
    elif issubclass(cls, type):
        bases = (base for base in value.__mro__ if not _is_standard(base.__module__))
        for base in bases:
            yield from (member for name, member in vars(base).items() if name != '__init__')
    elif cls is SimpleNamespace or not _is_standard(cls.__module__):
        # The standard library's objects are left out. One of its generators names temporary files.
        with suppress(AttributeError):
            yield from dict.values(object.__getattribute__(value, '__dict__'))
        for slot in _slots(cls):
            with suppress(AttributeError):
                yield slot.__get__(value)
        yield cls


def _function_members(function: FunctionType) -> Iterator[object]:
    for cell in function.__closure__ or ():
        with suppress(ValueError):  # The cell is empty.
            yield cell.cell_contents
    yield from (*(function.__defaults__ or ()), *(function.__kwdefaults__ or {}).values())
    # A script often builds a transform at its top level, and uses it in ``__getitem__``.
    if _is_users(str(function.__globals__.get('__name__'))):
        for code in nested_code(function.__code__):
            for used in map(function.__globals__.get, code.co_names):
                is_module = type(used) is ModuleType and _is_users(used.__name__)
                yield from map(vars(used).get, code.co_names) if is_module else [used]


def _slots(cls: type) -> list[MemberDescriptorType]:
    members = (vars(base).values() for base in cls.__mro__ if '__slots__' in vars(base))
    return [member for some in members for member in some if type(member) is MemberDescriptorType]


def _is_standard(module: object) -> bool:
    return str(module).partition('.')[0] in sys.stdlib_module_names


def _is_users(module: str) -> bool:
    """Return whether a module is the user's own, and not a host or an installed package."""
    file = getattr(sys.modules.get(module), '__file__', None) or ''
    is_installed = 'site-packages' in file or 'dist-packages' in file
    return not (is_installed or _is_standard(module) or find_host(module))
