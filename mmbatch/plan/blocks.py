"""Plans are computed in blocks. A block is one rank's batches for several consecutive steps.

This module also cuts a given order into blocks: another package's sampler's, or an evaluation's.
"""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import numpy as np

from mmbatch.plan.grouping import group_by_aspect, window_span
from mmbatch.plan.hashing import extend_keys, make_key
from mmbatch.plan.ragged import starts_of
from mmbatch.plan.ranks import interleaved_places
from mmbatch.plan.scale_schedule import ScaleSchedule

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


def blocks_from_order(
    order: np.ndarray,
    schedule: ScaleSchedule,
    batch_sizes: Sequence[int],
    ratios: np.ndarray | None,
    epoch: int,
    start: int,
    rank: int,
    world_size: int,
) -> Iterator[Block]:
    """Yield batches that follow one rank's ``order``, which is repeated if it is too short.

    Aspect grouping sees only this rank's samples.
    """
    all_sizes = np.array(batch_sizes)
    earlier = schedule.before_step(epoch, 0)
    for first, stop in spans(start, schedule.steps, int(all_sizes.mean()), ratios is not None):
        scales = schedule.scales(epoch, first, stop)
        sizes = all_sizes[scales]
        used = (schedule.before_step(epoch, first) - earlier) @ all_sizes
        indices, widest = order.take(np.arange(used, used + sizes.sum()) % len(order)), None
        if ratios is not None:
            key = make_key(schedule.seed, epoch)
            indices, widest = group_by_aspect(indices, sizes[:, None], ratios, first, key)
        places = interleaved_places(sizes, np.full_like(sizes, rank), world_size)
        yield Block(first, sizes, scales, indices, places, widest).since(start)


def evaluation_blocks(
    size: int, batch_size: int, ratios: np.ndarray | None, start: int, rank: int, world_size: int
) -> Iterator[Block]:
    """Yield batches that have every sample once, in order of index or of aspect ratio.

    MMEngine interleaves the ranks' results and cuts them to the dataset's length. A rank that is
    one sample short repeats the last sample, and that cut removes the repeat.
    """
    per_rank = -(-size // world_size)
    order = None if ratios is None else np.argsort(ratios, kind='stable')
    for first, stop in spans(start, -(-per_rank // batch_size), batch_size, grouped=False):
        steps = np.arange(first, stop)
        sizes = np.minimum(per_rank - steps * batch_size, batch_size)
        places = interleaved_places(sizes, np.full_like(sizes, rank), world_size)
        indices = np.minimum(places + np.repeat(steps * batch_size * world_size, sizes), size - 1)
        widest = None
        if order is not None and ratios is not None:
            indices = order[indices]
            widest = np.maximum.reduceat(ratios[indices], starts_of(sizes))
        yield Block(first, sizes, np.zeros_like(steps), indices, places, widest)
