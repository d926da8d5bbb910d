"""What travels with a batch from the sampler to the workers."""

from typing import Any

import numpy as np

from mmbatch.context import Scale


class PlannedBatch(list[Any]):
    """One rank's batch: its indices or, once ``PlannedDataset`` has loaded them, its samples.

    Attributes:
        key: 64 random bits that depend on the seed, the epoch, the step and the rank.
        places: Each sample's place in the global batch, which no number of ranks changes.
        step_key: As ``key``, but the same on all ranks. With a place, it seeds a sample.
    """

    __slots__ = ('epoch', 'key', 'places', 'scale', 'step_key')
    scale: Scale | None
    epoch: int
    key: int
    places: np.ndarray | range
    step_key: int


class FirstIndex(int):
    """A batch's first index, which takes the batch through a plain loader's ``sampler=``."""

    batch: PlannedBatch
