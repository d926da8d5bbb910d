"""Batches cut from a given order: that of another package's sampler, or of an evaluation."""

from collections.abc import Iterator, Sequence

import numpy as np

from mmbatch.plan.blocks import Block, spans
from mmbatch.plan.grouping import group_by_aspect
from mmbatch.plan.hashing import make_key
from mmbatch.plan.ragged import starts_of
from mmbatch.plan.ranks import dealt_places
from mmbatch.plan.scale_schedule import ScaleSchedule


def following_blocks(
    order: np.ndarray,
    turns: ScaleSchedule,
    batch_sizes: Sequence[int],
    ratios: np.ndarray | None,
    epoch: int,
    start: int,
    rank: int,
    world_size: int,
) -> Iterator[Block]:
    """Follow one rank's ``order``, wrapping round if it is short. Grouping sees this rank only."""
    all_sizes = np.array(batch_sizes)
    earlier = turns.before_step(epoch, 0)
    for first, stop in spans(start, turns.steps, int(all_sizes.mean()), ratios is not None):
        scales = turns.scales(epoch, first, stop)
        sizes = all_sizes[scales]
        used = (turns.before_step(epoch, first) - earlier) @ all_sizes
        indices, widest = order.take(np.arange(used, used + sizes.sum()) % len(order)), None
        if ratios is not None:
            key = make_key(turns.seed, epoch)
            indices, widest = group_by_aspect(indices, sizes[:, None], ratios, first, key)
        places = dealt_places(sizes, np.full_like(sizes, rank), world_size)
        yield Block(first, sizes, scales, indices, places, widest).since(start)


def evaluation_blocks(
    size: int, batch_size: int, ratios: np.ndarray | None, start: int, rank: int, world_size: int
) -> Iterator[Block]:
    """Every sample once, in order of index or of aspect ratio.

    MMEngine interleaves the ranks' results and cuts them to the dataset's length. Ranks that come
    up one short repeat the last sample, which that cut removes.
    """
    per_rank = -(-size // world_size)
    order = None if ratios is None else np.argsort(ratios, kind='stable')
    for first, stop in spans(start, -(-per_rank // batch_size), batch_size, grouped=False):
        steps = np.arange(first, stop)
        sizes = np.minimum(per_rank - steps * batch_size, batch_size)
        places = dealt_places(sizes, np.full_like(sizes, rank), world_size)
        indices = np.minimum(places + np.repeat(steps * batch_size * world_size, sizes), size - 1)
        widest = None
        if order is not None and ratios is not None:
            indices = order[indices]
            widest = np.maximum.reduceat(ratios[indices], starts_of(sizes))
        yield Block(first, sizes, np.zeros_like(steps), indices, places, widest)
