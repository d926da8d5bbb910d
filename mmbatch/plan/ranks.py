"""Splits each global batch among the ranks.

A global batch is sorted by source, and a sample's position in it is called its *place*. If the
ranks take the places in turn, each rank gets its share of every source, rounded down or up. A
rank's position in that rotation is called its *lane*.
"""

import numpy as np

from mmbatch.plan.hashing import extend_keys
from mmbatch.plan.permutation import shuffled_rows
from mmbatch.plan.ragged import runs, starts_of


def interleaved_places(sizes: np.ndarray, lanes: np.ndarray, world_size: int) -> np.ndarray:
    """Return every ``world_size``-th place, for steps at which the rank gets ``sizes`` samples."""
    return runs(lanes, sizes, world_size)


def contiguous_places(
    counts: np.ndarray, lanes: np.ndarray, world_size: int
) -> tuple[np.ndarray, np.ndarray]:
    """Give the rank as many places of each source as interleaving would, but consecutive ones.

    This keeps the pattern of consecutive draws. For example, at full balance a rank's batch visits
    the classes in turn.

    Args:
        counts: (steps, sources), the quotas of the global batches.

    Returns:
        The rank's first place and its number of places in each cell, flattened.
    """
    edges = np.zeros((len(counts), counts.shape[1] + 1), np.int64)
    np.cumsum(counts, axis=1, out=edges[:, 1:])
    cycles = edges // world_size
    rest, lanes = edges - cycles * world_size, lanes[:, None]
    to_earlier_lanes = np.diff(cycles * lanes + np.minimum(rest, lanes))
    return (edges[:, :-1] + to_earlier_lanes).ravel(), np.diff(cycles + (rest > lanes)).ravel()


def batch_shuffle(sizes: np.ndarray, step_keys: np.ndarray, lanes: np.ndarray) -> np.ndarray:
    """Return an order of the rank's samples that shuffles each batch within itself."""
    keys, starts = extend_keys(step_keys, lanes), starts_of(sizes)[:, None]
    if sizes.min() == sizes.max():
        return (shuffled_rows(keys, int(sizes[0])) + starts).ravel()
    order = np.empty(sizes.sum(), np.int64)
    for size in np.unique(sizes).tolist():
        steps = sizes == size
        order[starts[steps] + np.arange(size)] = shuffled_rows(keys[steps], size) + starts[steps]
    return order
