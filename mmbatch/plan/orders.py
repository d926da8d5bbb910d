"""Cuts a given order into batches: the order of another package's sampler, or of an evaluation."""

from collections.abc import Iterator, Sequence

import numpy as np

from mmbatch.plan.blocks import Block, spans
from mmbatch.plan.grouping import group_by_aspect
from mmbatch.plan.hashing import make_key
from mmbatch.plan.ragged import starts_of
from mmbatch.plan.ranks import interleaved_places
from mmbatch.plan.scale_schedule import ScaleSchedule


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
