"""Computes the global batch for any (seed, epoch, step), and each rank's slice of it."""

from collections.abc import Iterator, Sequence
from functools import partial

import numpy as np

from mmbatch.plan.balance import BalancedSource
from mmbatch.plan.blocks import Block, spans, step_keys
from mmbatch.plan.grouping import group_by_aspect
from mmbatch.plan.hashing import extend_keys, make_key, uniform_ints
from mmbatch.plan.permutation import Permutations
from mmbatch.plan.quotas import Quotas
from mmbatch.plan.ragged import runs, starts_of
from mmbatch.plan.ranks import batch_shuffle, contiguous_places, interleaved_places
from mmbatch.plan.scale_schedule import ScaleSchedule
from mmbatch.plan.shares import Shares

#: Stored in checkpoints. Increase it if the same arguments would give other batches.
PLAN_VERSION = 1


class Planner:
    """Plans the batches of a training run.

    Each source is an endless sequence of draws, and each step takes the next few draws of every
    source. Every rank computes the same plan, so no communication is needed.

    Args:
        schedule: The number of steps in an epoch, and the scale of each step.
        batch_sizes: One rank's batch size at each scale.
        ratios: Width / height for every index. If given, batches are grouped by aspect ratio.
    """

    def __init__(
        self,
        shares: Shares,
        seed: int,
        schedule: ScaleSchedule,
        batch_sizes: Sequence[int],
        world_size: int,
        ratios: np.ndarray | None = None,
    ) -> None:
        self._shares = shares
        self._seed = seed
        self._schedule = schedule
        self._batch_sizes = np.array(batch_sizes)
        self._world_size = world_size
        self._ratios = ratios
        # An unshuffled order is the same under every seed.
        order_seed = seed if shares.shuffle else 0
        draws = [-(-size * world_size // shares.num_repeats) for size in batch_sizes]
        self._quotas = Quotas(shares.weights, draws, shares.single_source, schedule, order_seed)
        self._pools = Permutations(shares.layout.sizes)
        self._pool_key = make_key(seed, 'pools') if shares.shuffle else None
        self._balanced = {
            source: BalancedSource(shares, source, order_seed, partial(self._drawn_before, source))
            for source in shares.classes
        }

    def blocks(self, epoch: int, start: int, rank: int) -> Iterator[Block]:
        """Yield the rank's batches from step ``start`` to the end of the epoch."""
        grouped = self._ratios is not None
        cost = int(self._batch_sizes.mean()) * (self._world_size if grouped else 1)
        cost = max(cost, len(self._shares.layout.sizes))
        scale_counts = drawn = None
        for first, stop in spans(start, self._schedule.steps, cost, grouped):
            if scale_counts is None or drawn is None:
                scale_counts = self._schedule.before_step(epoch, first)
                drawn = self._quotas.drawn(epoch, scale_counts)
            scales = self._schedule.scales(epoch, first, stop)
            counts = self._quotas.counts(epoch, scales, scale_counts)
            numbers = drawn + np.cumsum(counts, axis=0)
            yield self._block(epoch, first, scales, counts, numbers - counts, rank).since(start)
            scale_counts = scale_counts + np.bincount(scales, minlength=len(scale_counts))
            drawn = numbers[-1]

    def drawn(self, epoch: int, step: int) -> np.ndarray:
        """Return each source's number of distinct draws before a step, over all ranks."""
        return self._quotas.drawn(epoch, self._schedule.before_step(epoch, step))

    def _block(
        self,
        epoch: int,
        first: int,
        scales: np.ndarray,
        counts: np.ndarray,
        numbers: np.ndarray,
        rank: int,
    ) -> Block:
        """Build the rank's batches for the steps from ``first`` on.

        ``counts`` and ``numbers`` are (steps, sources). They give the number of draws in each cell,
        and the number of its first draw.
        """
        sizes = self._batch_sizes[scales]
        keys = step_keys(self._seed, epoch, np.arange(first, first + len(scales)))
        lanes = np.full(len(scales), rank)
        if self._shares.shuffle:
            # With fixed lanes, a rare source would always land on the same rank.
            lanes = (lanes + uniform_ints(keys, self._world_size)) % self._world_size
        places, cells, offsets = self._slice(counts, sizes, lanes, keys)
        widest = None
        if self._ratios is None:
            indices = self._indices(epoch, numbers, cells, offsets)
        else:
            lengths = counts.ravel()
            every_cell = np.repeat(np.arange(counts.size), lengths)
            drawn = self._indices(epoch, numbers, every_cell, runs(np.zeros_like(lengths), lengths))
            key = make_key(self._schedule.seed, epoch)
            drawn, widest = group_by_aspect(drawn, counts, self._ratios, first, key)
            indices = drawn.take(starts_of(lengths).take(cells) + offsets)
        if self._shares.shuffle:
            order = batch_shuffle(sizes, keys, lanes)
            indices, places = indices.take(order), places.take(order)
        return Block(first, sizes, scales, indices, places, widest)

    def _slice(
        self, counts: np.ndarray, sizes: np.ndarray, lanes: np.ndarray, keys: np.ndarray
    ) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """Return the rank's places in the global batches, with each one's cell and offset in it."""
        repeats = self._shares.num_repeats
        if self._shares.shuffle and repeats == 1:
            firsts, lengths = contiguous_places(counts, lanes, self._world_size)
            cells = np.repeat(np.arange(counts.size), lengths)
            places = runs(firsts, lengths)
            return places, cells, places - (np.cumsum(counts, axis=1) - counts).take(cells)
        # Interleaving sends a sample's copies to different ranks, and keeps an unshuffled order.
        places = interleaved_places(sizes, lanes, self._world_size)
        draws, totals = places // repeats, counts.sum(axis=1)
        if self._shares.shuffle:
            # Surplus copies are cut from the end, which must not always be the last source.
            rotation = (extend_keys(make_key('cut'), keys) >> np.uint64(1)).view(np.int64) % totals
            draws = (draws + np.repeat(rotation, sizes)) % np.repeat(totals, sizes)
        draws += np.repeat(starts_of(totals), sizes)
        starts = starts_of(counts.ravel())
        cells = np.searchsorted(starts, draws, side='right') - 1
        return places, cells, draws - starts.take(cells)

    def _indices(
        self, epoch: int, numbers: np.ndarray, cells: np.ndarray, offsets: np.ndarray
    ) -> np.ndarray:
        num_steps, num_sources = numbers.shape
        sources = np.tile(np.arange(num_sources), num_steps).take(cells)
        numbers = numbers.take(cells) + offsets
        if not self._balanced:
            items = self._pools.draw(sources, numbers, self._pool_key)
        else:
            items = np.empty_like(numbers)
            for source, balanced in self._balanced.items():
                if len(in_source := np.flatnonzero(sources == source)):
                    items[in_source] = balanced.items(epoch, numbers[in_source])
        return self._shares.layout.index(sources, items)

    def _drawn_before(self, source: int, epochs: np.ndarray) -> np.ndarray:
        return self._quotas.drawn_before_epochs(epochs)[:, source]
