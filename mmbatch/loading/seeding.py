"""Seeds the random generators from which transforms and models draw."""

import random
import sys
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager, suppress
from functools import partial
from types import BuiltinMethodType, CellType, FunctionType, MethodType, ModuleType, SimpleNamespace
from typing import Any

import numpy as np
import torch
from mmengine.device import get_device

from mmbatch.datasets.pipelines import pipeline_transforms
from mmbatch.datasets.wrappers import iter_datasets
from mmbatch.hosts import find_host
from mmbatch.plan.hashing import make_key

_GENERATOR_TYPES = (random.Random, np.random.RandomState, np.random.Generator, torch.Generator)
_GLOBAL_GENERATORS = (
    random.seed.__self__,  # type: ignore[attr-defined]
    np.random.random.__self__,  # type: ignore[attr-defined]
    torch.default_generator,
)
#: A longer list or dict holds data, and is searched only if its first item is a generator.
_MAX_SEARCHED_ITEMS = 256
_MAX_DEPTH = 16
#: The standard library's objects are not searched. One of its generators names temporary files.
_STANDARD_LIBRARY = sys.stdlib_module_names - {'__main__'}


def seed_cpu_generators(key: int) -> None:
    """Seed the global generators of Python, NumPy and torch's CPU from a 64-bit key."""
    random.seed(key)
    # NumPy and torch would make the same stream from the same 32 bits.
    np.random.seed(key >> 32)
    torch.default_generator.manual_seed(key & 0xFFFFFFFF)


def seed_process(key: int) -> None:
    """Seed the global generators of the CPU and of the training device."""
    seed_cpu_generators(key)
    if (device := get_device()) != 'cpu':
        getattr(torch, device).manual_seed(key >> 1)


@contextmanager
def preserve_rng_state(generators: Iterable[Any] = _GLOBAL_GENERATORS) -> Iterator[None]:
    """Restore the state of the given generators, or of the global ones, when the block ends."""
    restorers = list(map(_state_restorer, generators))
    try:
        yield
    finally:
        for restore in restorers:
            restore()


class SampleSeeder:
    """Seeds the global generators, and every generator that a dataset or its transforms hold.

    Each worker has a copy of such a generator. Unseeded, all workers would draw the same values,
    and would draw them again in every epoch.

    Attributes:
        epoch: The epoch for which the dataset was searched.
        generators: The dataset's generators, apart from those in a host's Albumentations wrapper.
    """

    def __init__(self, dataset: object, epoch: int) -> None:
        self.epoch = epoch
        # The hosts' wrappers keep an Albumentations pipeline in ``aug``.
        wrapped = [getattr(transform, 'aug', None) for transform in pipeline_transforms(dataset)]
        self._pipelines: list[Any] = [aug for aug in wrapped if hasattr(aug, 'set_random_state')]
        seen = set(map(id, (*self._pipelines, *_GLOBAL_GENERATORS)))
        self.generators = [
            found for inner in iter_datasets(dataset) for found in _find_generators(inner, seen)
        ]

    def seed(self, key: int) -> None:
        seed_cpu_generators(key)
        for pipeline in self._pipelines:
            # Its set_random_seed would give each of its transforms the same stream.
            keys = random.getrandbits(64), random.getrandbits(64)
            pipeline.set_random_state(np.random.default_rng(keys[0]), random.Random(keys[1]))
        for number, generator in enumerate(self.generators):
            _seed_generator(generator, make_key(key, 'generator', number))


def _find_generators(value: object, seen: set[int], depth: int = 0) -> Iterator[object]:
    """Yield the generators that ``value`` holds, in an order that is the same in every process."""
    if id(value) in seen or depth > _MAX_DEPTH:
        return
    seen.add(id(value))
    if issubclass(type(value), _GENERATOR_TYPES):
        is_on_device = isinstance(value, torch.Generator) and value.device.type != 'cpu'
        if not (is_on_device or isinstance(value, random.SystemRandom)):
            yield value
        return
    for member in _members(value):
        yield from _find_generators(member, seen, depth + 1)


def _members(value: Any) -> Iterable[object]:
    """Return the objects that ``value`` refers to."""
    cls = type(value)
    if issubclass(cls, (dict, list, tuple)):
        items = value.values() if issubclass(cls, dict) else value
        is_data = len(items) > _MAX_SEARCHED_ITEMS
        return () if is_data and type(next(iter(items))) not in _GENERATOR_TYPES else items
    if cls is partial:
        return value.func, *value.args, *value.keywords.values()
    if cls is FunctionType:
        # A script often builds a transform at its top level, and uses it in ``__getitem__``.
        used = [value.__globals__.get(name) for name in value.__code__.co_names]
        cells = [cell.cell_contents for cell in value.__closure__ or () if _is_filled(cell)]
        return *cells, *(one for one in used if not isinstance(one, FunctionType))
    if cls in (MethodType, BuiltinMethodType, type(np.random.random)):
        return getattr(value, '__self__', None), getattr(value, '__func__', None)
    if issubclass(cls, (type, ModuleType)) or (_is_standard(cls) and cls is not SimpleNamespace):
        return ()
    bases = [base for base in cls.__mro__ if not (_is_standard(base) or find_host(base.__module__))]
    of_class = [member for base in bases for member in vars(base).values()]
    return *getattr(value, '__dict__', {}).values(), *of_class


def _is_filled(cell: CellType) -> bool:
    with suppress(ValueError):
        return cell.cell_contents is not None
    return False


def _is_standard(cls: type) -> bool:
    return str(cls.__module__).partition('.')[0] in _STANDARD_LIBRARY


def _seed_generator(generator: Any, key: int) -> None:
    if isinstance(generator, np.random.Generator):
        generator.bit_generator.state = type(generator.bit_generator)(key).state
    elif isinstance(generator, torch.Generator):
        generator.manual_seed(key)
    else:
        generator.seed(key >> 32)


def _state_restorer(generator: Any) -> Callable[[], object]:
    if isinstance(generator, np.random.Generator):
        return partial(setattr, generator.bit_generator, 'state', generator.bit_generator.state)
    if isinstance(generator, random.Random):
        return partial(generator.setstate, generator.getstate())
    return partial(generator.set_state, generator.get_state())
