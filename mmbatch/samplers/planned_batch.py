"""What travels with a batch from the sampler to the workers."""

from typing import Any

import numpy as np

from mmbatch.context import Scale


class PlannedBatch(list[Any]):
    """One rank's batch: its indices or, once ``PlannedDataset`` has loaded them, its samples.

    Attributes:
        key: 64 random bits that depend on the seed, the epoch, the step and the rank.
        places: Each sample's place in the global batch, whatever the number of ranks.
        step_key: Like ``key``, but the same on all ranks. This and a place seed one sample.
    """

    __slots__ = ('epoch', 'key', 'places', 'scale', 'step_key')
    scale: Scale | None
    epoch: int
    key: int
    places: np.ndarray | range
    step_key: int

    def with_items(self, items: list[Any]) -> 'PlannedBatch':
        """Return a batch of the same step that holds ``items``."""
        batch = PlannedBatch(items)
        for name in self.__slots__:
            setattr(batch, name, getattr(self, name))
        return batch


class FirstIndex(int):
    """A batch's first index, which carries the whole batch through a plain ``DataLoader``."""

    batch: PlannedBatch
