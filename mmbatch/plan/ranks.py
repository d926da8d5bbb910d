"""How the ranks split global batches.

A global batch lies sorted by source, and a sample's position in it is its place. Dealing the
places out like cards gives each rank its share of every source, rounded down or up. A rank's seat
in the deal is its lane.
"""

import numpy as np

from mmbatch.plan.hashing import extend_keys
from mmbatch.plan.permutation import shuffled_rows
from mmbatch.plan.ragged import runs, starts_of


def dealt_places(sizes: np.ndarray, lanes: np.ndarray, world_size: int) -> np.ndarray:
    """Every ``world_size``-th place, for steps at which the rank gets ``sizes`` samples."""
    return runs(lanes, sizes, world_size)


def stretch_places(
    counts: np.ndarray, lanes: np.ndarray, world_size: int
) -> tuple[np.ndarray, np.ndarray]:
    """As many of each source as a deal would give, but in one stretch.

    Consecutive draws keep their pattern: at full balance, a rank's batch is a round of the classes.

    Args:
        counts: (steps, sources), the global batches' quotas.

    Returns:
        The first place and the length of the rank's stretch in each cell, flattened.
    """
    edges = np.zeros((len(counts), counts.shape[1] + 1), np.int64)
    np.cumsum(counts, axis=1, out=edges[:, 1:])
    deals = edges // world_size
    rest, lanes = edges - deals * world_size, lanes[:, None]
    to_earlier_lanes = np.diff(deals * lanes + np.minimum(rest, lanes))
    return (edges[:, :-1] + to_earlier_lanes).ravel(), np.diff(deals + (rest > lanes)).ravel()


def batch_shuffle(sizes: np.ndarray, step_keys: np.ndarray, lanes: np.ndarray) -> np.ndarray:
    """An order of the rank's samples that shuffles each batch within itself."""
    keys, starts = extend_keys(step_keys, lanes), starts_of(sizes)[:, None]
    if sizes.min() == sizes.max():
        return (shuffled_rows(keys, int(sizes[0])) + starts).ravel()
    order = np.empty(sizes.sum(), np.int64)
    for size in np.unique(sizes).tolist():
        steps = sizes == size
        order[starts[steps] + np.arange(size)] = shuffled_rows(keys[steps], size) + starts[steps]
    return order
