"""Seeds the global generators, from which transforms and models draw."""

import random
from collections.abc import Iterator
from contextlib import contextmanager

import numpy as np
import torch


def seed_host(key: int) -> None:
    """Seed Python's, NumPy's and torch's CPU generator from 64 bits."""
    random.seed(key)
    # NumPy and torch would make the same stream from the same 32 bits.
    np.random.seed(key >> 32)
    torch.default_generator.manual_seed(key & 0xFFFFFFFF)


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
