"""Plans are computed in blocks. A block is one rank's batches for several consecutive steps."""

from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np

from mmbatch.plan.grouping import window_span
from mmbatch.plan.hashing import extend_keys, make_key

# Large enough to hide the cost of NumPy's calls, small enough to stay in the cache.
_BLOCK_SAMPLES = 2**15


@dataclass(frozen=True)
class Block:
    """One rank's batches at consecutive steps.

    Attributes:
        first: The first step's number in its epoch.
        sizes: (steps,), each batch's size.
        scales: (steps,), each batch's position in the list of scales.
        indices: The batches' dataset indices, concatenated.
        places: For each of ``indices``, its place in the global batch.
        widest: (steps,), each global batch's largest aspect ratio, if grouped.
    """

    first: int
    sizes: np.ndarray
    scales: np.ndarray
    indices: np.ndarray
    places: np.ndarray
    widest: np.ndarray | None = None

    def since(self, step: int) -> 'Block':
        """Return the block without the steps before ``step``."""
        if (skip := step - self.first) <= 0:
            return self
        cut = self.sizes[:skip].sum()
        widest = None if self.widest is None else self.widest[skip:]
        return Block(
            step,
            self.sizes[skip:],
            self.scales[skip:],
            self.indices[cut:],
            self.places[cut:],
            widest,
        )


def step_keys(seed: int, epoch: int, steps: np.ndarray) -> np.ndarray:
    return extend_keys(make_key(seed, 'step', epoch), steps)


def spans(start: int, steps: int, step_cost: int, grouped: bool) -> Iterator[tuple[int, int]]:
    """Split the steps from ``start`` on into blocks, and yield each block's (first, stop).

    With aspect grouping, blocks consist of whole windows, so the first may begin before ``start``.
    """
    while start < steps:
        stop = min(start + max(_BLOCK_SAMPLES // step_cost, 1), steps)
        if grouped:
            start, stop = window_span(start, stop, steps)
        yield start, stop
        start = stop
