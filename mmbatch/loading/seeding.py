"""Seeds the random generators from which transforms and models draw."""

import random
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager, suppress
from functools import partial
from typing import Any

import numpy as np
import torch
from mmengine.device import get_device

from mmbatch.datasets.pipelines import pipeline_transforms
from mmbatch.datasets.wrappers import find_layout, sources_of, wrapper_chain
from mmbatch.errors import InputError
from mmbatch.loading.generators import GLOBAL_GENERATORS, find_generators
from mmbatch.plan.hashing import make_key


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
def preserve_rng_state(generators: Iterable[Any] = GLOBAL_GENERATORS) -> Iterator[None]:
    """Restore the state of the given generators, or of the global ones, when the block ends."""
    restorers = list(map(_state_restorer, generators))
    try:
        yield
    finally:
        for restore in restorers:
            restore()


@contextmanager
def seeded(generators: list[Any], key: int) -> Iterator[None]:
    """Seed the generators for this block only, as the training loop may share one of them."""
    with preserve_rng_state(generators):
        for number, generator in enumerate(generators):
            _seed_generator(generator, make_key(key, 'generator', number))
        yield


class SampleSeeder:
    """Seeds the global generators, and every generator that a dataset or its transforms hold.

    Each worker has a copy of such a generator. Unseeded, all workers would draw the same values,
    and would draw them again in every epoch.

    Attributes:
        epoch: The epoch for which the dataset was searched.
    """

    def __init__(self, dataset: object, epoch: int) -> None:
        self.epoch = epoch
        # The hosts' wrappers keep an Albumentations pipeline in ``aug``.
        wrapped = [getattr(transform, 'aug', None) for transform in pipeline_transforms(dataset)]
        self._host_pipelines = [aug for aug in wrapped if hasattr(aug, 'set_random_state')]
        self._sources, self._layout = [dataset], None
        # Under torch's and MMEngine's wrappers, a sample can use only its own source's generators.
        packages = {type(layer).__module__.partition('.')[0] for layer in wrapper_chain(dataset)}
        if packages <= {'torch', 'mmengine'} and len(sources := sources_of(dataset)) > 1:
            with suppress(InputError):
                self._sources, self._layout = sources, find_layout(dataset)
        self._held = [find_generators(source, self._host_pipelines) for source in self._sources]

    def load(self, load_sample: Callable[[], object], index: int, key: int) -> object:
        """Seed the generators from ``key``, and call ``load_sample``."""
        seed_cpu_generators(key)
        for pipeline in self._host_pipelines:
            _seed_albumentations(pipeline, random.getrandbits(64), random.getrandbits(64))
        if not any(self._held):
            return load_sample()
        held = self._held[self._layout.source_of(np.array([index]))[0] if self._layout else 0]
        with seeded(held, key):
            return load_sample()


def _seed_albumentations(pipeline: Any, numpy_key: int, python_key: int) -> None:
    # Its set_random_seed would give each of its transforms the same stream.
    pipeline.set_random_state(np.random.default_rng(numpy_key), random.Random(python_key))


def _seed_generator(generator: Any, key: int) -> None:
    if isinstance(generator, np.random.Generator):
        generator.bit_generator.state = type(generator.bit_generator)(key).state
    elif isinstance(generator, np.random.RandomState):
        try:
            generator.seed(key >> 32)
        except TypeError:  # Only its default bit generator can be seeded in place.
            name = generator.get_state(legacy=False)['bit_generator']
            generator.set_state(getattr(np.random, name)(key).state)
    elif isinstance(generator, torch.Generator):
        generator.manual_seed(key)
    elif isinstance(generator, random.Random):
        generator.seed(key)
    else:
        _seed_albumentations(generator, key, make_key(key, 'python'))


def _state_restorer(generator: Any) -> Callable[[], object]:
    if isinstance(generator, np.random.Generator):
        return partial(setattr, generator.bit_generator, 'state', generator.bit_generator.state)
    if isinstance(generator, np.random.RandomState):
        return partial(generator.set_state, generator.get_state(legacy=False))
    if isinstance(generator, torch.Generator):
        return partial(generator.set_state, generator.get_state())
    if isinstance(generator, random.Random):
        return partial(generator.setstate, generator.getstate())
    return partial(generator.set_random_state, generator.random_generator, generator.py_random)
