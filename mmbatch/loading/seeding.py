"""Seeds the global generators, from which transforms and models draw."""

import random
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from typing import Any

import numpy as np
import torch


def seed_host(key: int) -> None:
    """Seed Python's, NumPy's and torch's CPU generator from 64 bits."""
    random.seed(key)
    # NumPy and torch would make the same stream from the same 32 bits.
    np.random.seed(key >> 32)
    torch.default_generator.manual_seed(key & 0xFFFFFFFF)


def own_generators(steps: Iterable[Any]) -> list[Any]:
    """The Albumentations pipelines among hosts' transforms. Recent ones keep generators."""
    return [step.aug for step in steps if hasattr(getattr(step, 'aug', None), 'set_random_state')]


def seed_sample(key: int, pipelines: Iterable[Any]) -> None:
    """As ``seed_host``, and for ``own_generators`` too."""
    seed_host(key)
    for pipeline in pipelines:
        # Its set_random_seed would give each of its transforms the same stream.
        keys = random.getrandbits(64), random.getrandbits(64)
        pipeline.set_random_state(np.random.default_rng(keys[0]), random.Random(keys[1]))


@contextmanager
def host_state_kept() -> Iterator[None]:
    """Put those three generators back as they were."""
    states = random.getstate(), np.random.get_state(), torch.get_rng_state()
    try:
        yield
    finally:
        random.setstate(states[0])
        np.random.set_state(states[1])
        torch.set_rng_state(states[2])
