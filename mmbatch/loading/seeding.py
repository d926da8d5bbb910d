"""Seeds the global generators, from which transforms and models draw."""

import random
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from typing import Protocol

import numpy as np
import torch
from mmengine.device import get_device


class OwnGenerators(Protocol):
    def set_random_state(self, numpy: np.random.Generator, python: random.Random, /) -> None: ...


def seed_cpu_generators(key: int) -> None:
    """Seed Python's, NumPy's and torch's CPU generator from 64 bits."""
    random.seed(key)
    # NumPy and torch would make the same stream from the same 32 bits.
    np.random.seed(key >> 32)
    torch.default_generator.manual_seed(key & 0xFFFFFFFF)


def seed_process(key: int) -> None:
    """As ``seed_cpu_generators``, and for the training device too."""
    seed_cpu_generators(key)
    if (device := get_device()) != 'cpu':
        getattr(torch, device).manual_seed(key >> 1)


def own_generators(steps: Iterable[object]) -> list[OwnGenerators]:
    """The Albumentations pipelines among hosts' transforms. Recent ones keep generators."""
    found = (getattr(step, 'aug', None) for step in steps)
    return [aug for aug in found if aug is not None and hasattr(aug, 'set_random_state')]


def seed_sample(key: int, pipelines: Iterable[OwnGenerators]) -> None:
    """As ``seed_cpu_generators``, and for ``own_generators`` too."""
    seed_cpu_generators(key)
    for pipeline in pipelines:
        # Its set_random_seed would give each of its transforms the same stream.
        keys = random.getrandbits(64), random.getrandbits(64)
        pipeline.set_random_state(np.random.default_rng(keys[0]), random.Random(keys[1]))


@contextmanager
def preserve_rng_state() -> Iterator[None]:
    """Put the generators of ``seed_cpu_generators`` back as they were."""
    states = random.getstate(), np.random.get_state(), torch.get_rng_state()
    try:
        yield
    finally:
        random.setstate(states[0])
        np.random.set_state(states[1])
        torch.set_rng_state(states[2])
