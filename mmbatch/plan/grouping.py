"""Groups batches by aspect ratio, by reordering each source's draws within a window of steps."""

import numpy as np

from mmbatch.plan.hashing import extend_keys, make_key
from mmbatch.plan.ragged import runs, starts_of

#: The number of steps in a window. An epoch's last window also takes the steps that are left over.
WINDOW = 64
# Ratios this close count as alike, so that a sample's neighbours change from epoch to epoch.
_TOLERANCE = 0.05
# The bands' lower edges, √2 apart so that 4:3 and 3:2 differ. As in mmdet, a square counts as wide.
_BANDS = np.array([0.25, 0.354, 0.5, 0.707, 1, 1.414, 2, 2.828, 4])


def quantize_ratios(ratios: np.ndarray) -> np.ndarray:
    """Replace each aspect ratio by one value for its band, so that a band is batched at random.

    Sorting by exact ratios would fill a batch with the copies of an image that is drawn often.
    """
    return np.append(_BANDS[0] / 2, _BANDS)[np.searchsorted(_BANDS, ratios, side='right')]


def window_span(first: int, stop: int, steps: int) -> tuple[int, int]:
    """Widen the range of steps from ``first`` up to ``stop`` to whole windows."""
    last = max(steps // WINDOW - 1, 0) * WINDOW
    stop = -(-stop // WINDOW) * WINDOW
    return min(first // WINDOW * WINDOW, last), steps if stop > last else stop


def group_by_aspect(
    indices: np.ndarray, counts: np.ndarray, ratios: np.ndarray, first: int, key: int
) -> tuple[np.ndarray, np.ndarray]:
    """Regroup the draws of whole windows.

    In a window, every source's draws are sorted by ratio and given to the steps in one shuffled
    order. A step therefore gets the same quantile of every source, and keeps its quotas.

    Args:
        indices: The draws, by step and then by source.
        counts: (steps, sources), the number of draws in each cell.
        ratios: Width / height for every index of the dataset.
        first: The first step's number in its epoch.
        key: The epoch's key.

    Returns:
        The indices in their new places, and the largest ratio of each step.
    """
    num_steps, num_sources = counts.shape
    steps = np.arange(num_steps)
    windows = np.minimum(steps // WINDOW, max(num_steps // WINDOW - 1, 0))
    groups = (windows[:, None] * num_sources + np.arange(num_sources)).ravel()
    lengths, sizes = counts.ravel(), counts.sum(axis=1)
    step_keys = extend_keys(make_key(key, 'grouping'), steps + first)

    noise = extend_keys(np.repeat(step_keys, sizes), runs(np.zeros_like(sizes), sizes))
    stretch = 1 + (noise >> np.uint64(40)).astype(np.float64) * (_TOLERANCE / 2**24)
    # Positive floats sort as their bits do.
    blurred = (ratios.take(indices) * stretch).astype(np.float32).view(np.uint32)
    by_ratio = np.argsort(np.repeat(groups << 32, lengths) | blurred, kind='stable')

    cells = np.lexsort((np.repeat(step_keys, num_sources), groups))
    grouped = np.empty_like(indices)
    grouped[runs(starts_of(lengths)[cells], lengths[cells])] = indices[by_ratio]
    return grouped, np.maximum.reduceat(ratios.take(grouped), starts_of(sizes))
