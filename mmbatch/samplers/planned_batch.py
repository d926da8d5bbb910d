"""What travels with a batch from the sampler, through the workers, to the pipeline."""

from contextvars import ContextVar
from dataclasses import dataclass
from typing import Any

import numpy as np

from mmbatch.errors import InputError


class PlannedBatch(list[Any]):
    """One rank's batch: its indices or, once ``PlannedDataset`` has loaded them, its samples.

    Attributes:
        scale: The planned (width, height), or None.
        epoch: The plan's epoch.
        key: 64 random bits that depend on the seed, the epoch, the step and the rank.
        places: Each sample's place in the global batch, which no number of ranks changes.
        step_key: As ``key``, but the same on all ranks. With a place, it seeds a sample.
    """

    __slots__ = ('epoch', 'key', 'places', 'scale', 'step_key')
    scale: tuple[int, int] | None
    epoch: int
    key: int
    places: np.ndarray | range
    step_key: int


@dataclass
class SampleContext:
    """The sample that ``PlannedDataset`` is loading."""

    scale: tuple[int, int] | None
    epoch: int = 0
    index: int = 0
    dataset: Any = None
    scale_taken: bool = False


current_sample: ContextVar[SampleContext | None] = ContextVar('current_sample', default=None)


def take_planned_scale(required_by: str | None = None) -> tuple[int, int] | None:
    """The planned (width, height) of the sample being loaded. The caller must resize to it.

    Without a planned scale the result is None, or an error if ``required_by`` names the caller.
    """
    sample = current_sample.get()
    if sample is not None and sample.scale is not None:
        sample.scale_taken = True
        return sample.scale
    if required_by is not None:
        raise InputError(
            f'{required_by} found no planned scale. Give the loader '
            "batch_sampler=dict(type='mmbatch.MultiScaleSampler', scales=...). Outside mmbatch's "
            'launcher and loops, also wrap the dataset in mmbatch.PlannedDataset.'
        )
    return None
