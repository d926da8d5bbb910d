"""Lets mmbatch's loader and loops use another package's sampler as a plan."""

import copy
from collections.abc import Iterator, Sequence
from itertools import chain, islice
from typing import Any

import numpy as np
from mmengine.dataset import DefaultSampler
from mmengine.dist import get_dist_info
from torch.utils.data import BatchSampler, DistributedSampler

from mmbatch.errors import InputError
from mmbatch.plan.blocks import Block
from mmbatch.plan.hashing import make_key
from mmbatch.samplers.batch_plan import BatchPlan, PlannedBatch, StepTotals
from mmbatch.samplers.cursor import Cursor
from mmbatch.samplers.host_samplers import SamplerRewinder
from mmbatch.samplers.seed import Seed
from mmbatch.samplers.state import RANKS, Fingerprint

_BLOCK_STEPS = 100


def keeps_order(batch_sampler: object) -> bool:
    """Return whether a batch sampler is torch's or torchdata's, which never reorder indices."""
    cls = type(batch_sampler)
    return issubclass(cls, BatchSampler) and cls.__module__.startswith('torch')


class ForeignPlan(BatchPlan):
    """Numbers and seeds a batch sampler's batches. Unknown attributes are read from its sampler.

    Args:
        seed: The seed to use if the sampler has none.
    """

    def __init__(self, batch_sampler: Any, seed: int | None = None) -> None:
        self.batch_sampler = batch_sampler
        self.sampler = sampler = getattr(batch_sampler, 'sampler', batch_sampler)
        self.dataset = getattr(sampler, 'dataset', getattr(sampler, 'data_source', None))
        self.regroups = not keeps_order(batch_sampler)
        self.cursor = Cursor()
        sampler_seed = getattr(sampler, 'seed', None)
        self._seed = Seed(seed if sampler_seed is None else sampler_seed)
        self._sampler_epoch = 0
        self._rewinder = SamplerRewinder()

    def __getattr__(self, name: str) -> object:
        if name.startswith('_'):
            raise AttributeError(name)
        return getattr(self.sampler, name)

    @property
    def ranks(self) -> tuple[int, int]:
        """The sampler's rank and number of ranks if it has them, or else the process group's."""
        sampler, (rank, size) = self.sampler, get_dist_info()
        size = getattr(sampler, 'world_size', getattr(sampler, 'num_replicas', size))
        return getattr(sampler, 'rank', rank), size

    @property
    def steps(self) -> int:
        return len(self.batch_sampler)

    @property
    def batch_size(self) -> int:
        return getattr(self.batch_sampler, 'batch_size', None) or len(next(self.batches(0)))

    @property
    def seeds(self) -> list[int]:
        return [int(self._seed)]

    def set_seeds(self, seeds: Sequence[int]) -> None:
        self._seed = Seed(seeds[-1])
        if hasattr(self.sampler, 'seed'):
            self.sampler.seed = seeds[-1]

    @property
    def index_sampler(self) -> object:
        return self.sampler

    @property
    def is_pure(self) -> bool:
        return type(self.sampler) is DefaultSampler

    @property
    def is_strided(self) -> bool:
        """Whether rank r gets every W-th index of one order, from r on."""
        is_known = type(self.sampler) in (DefaultSampler, DistributedSampler)
        return is_known and not self.regroups

    @property
    def total_size(self) -> int:
        """The samples in an epoch, over all ranks. Some ranks may get one fewer than others."""
        total = len(self.sampler) * self.world_size
        reported = getattr(self.sampler, 'total_size', total)
        return reported if abs(reported - total) < self.world_size else total

    def fingerprint(self) -> Fingerprint:
        batch_size = getattr(self.batch_sampler, 'batch_size', None)
        return {
            RANKS: None if self.is_strided else self.world_size,
            'sampler': type(self.sampler).__name__,
            'batch sampler': type(self.batch_sampler).__name__,
            'shuffle': getattr(self.sampler, 'shuffle', None),
            'global batch size': batch_size and batch_size * self.world_size,
            'steps in an epoch': self.steps,
        }

    def on_rank(self, rank: int) -> 'ForeignPlan':
        # mmdet's batch samplers keep half-filled batches. Some samplers can't be copied at all.
        kept = self.dataset if self.is_pure else self.sampler
        copied = copy.copy(self)
        copied.batch_sampler, copied.sampler = copy.deepcopy(
            (self.batch_sampler, self.sampler), {id(kept): kept}
        )
        if self.is_pure:
            copied.sampler.rank = rank
        return copied

    def set_epoch(self, epoch: int) -> None:
        super().set_epoch(epoch)
        self._set_sampler_epoch(epoch)

    def seek(self, epoch: int, step: int) -> None:
        super().seek(epoch, step)
        self._set_sampler_epoch(epoch)

    def prepare_pass(self) -> None:
        # MMEngine's hook and many scripts call set_epoch on the sampler itself.
        if (epoch := getattr(self.sampler, 'epoch', self._sampler_epoch)) != self._sampler_epoch:
            self.seek(epoch, self.cursor.next[1] if epoch == self.cursor.next[0] else 0)

    def order(self, epoch: int, count: int) -> np.ndarray:
        """Return up to ``count`` of the sampler's indices for ``epoch``."""
        self._set_sampler_epoch(epoch)
        sampler = self._rewinder.at_epoch(self.sampler, epoch)
        order = np.fromiter(islice(sampler, count), np.int64)
        # So prepare_pass notices if the user calls the sampler's set_epoch for this epoch again.
        self._set_sampler_epoch(epoch + 1)
        if not len(order):
            raise InputError(
                f'{type(self.sampler).__name__} gives rank {self.rank} no samples. Let it round up.'
            )
        return order

    def batches(self, epoch: int, start: int = 0) -> Iterator[PlannedBatch]:
        self._set_sampler_epoch(epoch)
        seed, (rank, world_size) = self.seed, self.ranks
        batch_sampler = self.batch_sampler
        if (sampler := self._rewinder.at_epoch(self.sampler, epoch)) is not self.sampler:
            batch_sampler = copy.copy(batch_sampler)
            batch_sampler.sampler = sampler
        for step, indices in islice(enumerate(batch_sampler), start, None):
            batch = PlannedBatch(indices)
            batch.scale, batch.epoch = None, epoch
            batch.step_key = make_key(seed, 'step', epoch, step)
            batch.key = make_key(batch.step_key, rank)
            batch.places = range(rank, len(batch) * world_size, world_size)
            yield batch

    def blocks(self, epoch: int, start: int = 0) -> Iterator[Block]:
        batches = self.batches(epoch, start)
        while chunk := list(islice(batches, _BLOCK_STEPS)):
            sizes = np.array([len(batch) for batch in chunk])
            indices = np.fromiter(chain(*chunk), np.int64)
            places = np.fromiter(chain(*(batch.places for batch in chunk)), np.int64)
            yield Block(start, sizes, np.zeros_like(sizes), indices, places)
            start += len(chunk)

    def totals(self, epoch: int, steps: int) -> StepTotals:
        (epochs, rest), size = divmod(steps, self.steps), self.batch_size
        in_epoch = self.steps * size
        if self.sampler is not self.batch_sampler:
            in_epoch = min(in_epoch, len(self.sampler))
        return StepTotals((epochs * in_epoch + rest * size) * self.world_size, np.array([steps]))

    def _set_sampler_epoch(self, epoch: int) -> None:
        for owner in (self.sampler, self.batch_sampler):
            if hasattr(owner, 'set_epoch'):
                owner.set_epoch(epoch)
        self._sampler_epoch = getattr(self.sampler, 'epoch', epoch)
