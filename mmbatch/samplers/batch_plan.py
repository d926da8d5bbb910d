"""``BatchPlan``, the base class through which loaders, loops and reports read any sampler."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence, Sized
from dataclasses import dataclass
from typing import Any, TypeVar

import numpy as np
from torch.utils.data import Sampler

from mmbatch.context import Scale, call_stack_module, foreign_trainer_epoch
from mmbatch.errors import InputError
from mmbatch.plan.batches import PLAN_VERSION, Planner
from mmbatch.plan.blocks import Block, step_keys
from mmbatch.plan.hashing import extend_keys
from mmbatch.plan.progressive import Growth
from mmbatch.plan.scale_schedule import ScaleSchedule
from mmbatch.plan.schedule import Schedule
from mmbatch.plan.shares import Shares
from mmbatch.samplers.cursor import Cursor
from mmbatch.samplers.state import Fingerprint, check_version, plan_changes, refuse_changes

MAX_GLOBAL_BATCH = 2**24
T = TypeVar('T')


class PlannedBatch(list[Any]):
    """One rank's batch: its indices or, once ``PlannedDataset`` has loaded them, its samples.

    Attributes:
        key: 64 random bits that depend on the seed, the epoch, the step and the rank.
        places: Each sample's place in the global batch, whatever the number of ranks.
        step_key: Like ``key``, but the same on all ranks. This and a place seed one sample.
    """

    __slots__ = ('epoch', 'key', 'places', 'scale', 'step_key')
    scale: Scale | None
    epoch: int
    key: int
    places: np.ndarray | range
    step_key: int

    def with_items(self, items: list[Any]) -> 'PlannedBatch':
        """Return a batch of the same step that holds ``items``."""
        batch = PlannedBatch(items)
        for name in self.__slots__:
            setattr(batch, name, getattr(self, name))
        return batch


class FirstIndex(int):
    """A batch's first index, which carries the whole batch through a plain ``DataLoader``."""

    batch: PlannedBatch


@dataclass(frozen=True)
class StepTotals:
    """The totals of a number of steps, over all ranks.

    Attributes:
        steps: The number of steps at each of the plan's batch sizes.
        draws: The distinct draws from each source of the plan's shares, if it has any.
    """

    samples: int
    steps: np.ndarray
    draws: np.ndarray | None = None


class BatchPlan(Sampler[Any], ABC):
    """A sampler that can compute one rank's batches from any step on.

    Attributes:
        shares: The weights of the sources and classes. None if the order is another package's.
        scales: The planned scales, if any. Each has its entry in ``batch_sizes``.
        aspect_ratios: Each sample's width / height, if the plan groups by shape.
    """

    dataset: Sized | None
    cursor: Cursor
    shares: Shares | None = None
    scales: Sequence[Scale] = ()
    aspect_ratios: np.ndarray | None = None
    is_training = True
    #: Whether a batch sampler of another package reorders the samples, for example by shape.
    regroups = False
    _cached_planner: tuple[tuple[int, ...], Planner] | None = None
    _is_prefetched = False

    @property
    @abstractmethod
    def ranks(self) -> tuple[int, int]:
        """This rank and the number of ranks, as they are now."""

    @property
    @abstractmethod
    def steps(self) -> int:
        """The number of batches in an epoch."""

    @property
    @abstractmethod
    def batch_size(self) -> int:
        """One rank's batch size, at the first scale."""

    @property
    @abstractmethod
    def seeds(self) -> list[int]:
        """Every seed on which the batches depend. The last is that of the samples' order."""

    @abstractmethod
    def set_seeds(self, seeds: Sequence[int]) -> None: ...

    @abstractmethod
    def fingerprint(self) -> Fingerprint: ...

    @abstractmethod
    def on_rank(self, rank: int) -> 'BatchPlan':
        """Return a copy for ``rank``. Reading its batches doesn't affect this plan."""

    @property
    def rank(self) -> int:
        return self.ranks[0]

    @property
    def world_size(self) -> int:
        return self.ranks[1]

    @property
    def seed(self) -> int:
        return self.seeds[0]

    @seed.setter
    def seed(self, seed: int) -> None:
        self.set_seeds([seed])

    @property
    def epoch(self) -> int:
        return self.cursor.epoch

    @property
    def batch_sizes(self) -> list[int]:
        return [self.batch_size]

    @property
    def scale_schedule(self) -> ScaleSchedule:
        return ScaleSchedule(self.steps)

    @property
    def index_sampler(self) -> object:
        """The sampler that picks the samples."""
        return self

    @property
    def is_pure(self) -> bool:
        """Whether the order is sure to depend on nothing but the seed, the epoch and the rank."""
        return True

    @property
    def schedules(self) -> dict[str, Schedule[Any]]:
        """The values that change by epoch, keyed by the name of their option."""
        return {}

    @property
    def growth(self) -> Growth | None:
        """The stages of growing sizes, if the plan has any."""
        return None

    def offer_epochs(self, epochs: int) -> None:
        """Plan for a run of this many epochs, unless the user has given a number."""

    def take_batch_size(self, batch_size: int) -> None:
        """Take a loader's batch size, or check that it is the plan's."""
        if batch_size != self.batch_size:
            raise InputError(
                f"The loader's batch_size is {batch_size}, but {type(self).__name__} plans batches "
                f"of {self.batch_size}, which breaks its quotas. Remove the sampler's batch_size."
            )

    def set_epoch(self, epoch: int) -> None:
        """Make the next pass ``epoch``. A position just loaded for that epoch is kept."""
        self.cursor.set_epoch(epoch)

    def seek(self, epoch: int, step: int) -> None:
        """Make the next pass begin at ``step`` of ``epoch``."""
        self.cursor.move(epoch, step)

    def prepare_pass(self) -> None:
        """Called before a pass begins."""

    def state_dict(self) -> dict[str, Any]:
        """Return the position of the next item, as plain values. It is the same on all ranks."""
        epoch, step, offset = self.cursor.position()
        if self._is_prefetched and self.cursor.current and not self.cursor.current.finished:
            raise InputError(
                "A DataLoader's workers have fetched batches that the run has not trained on, "
                'which a resume would skip. Use mmbatch.PlannedLoader, and save its state_dict().'
            )
        position = {'epoch': epoch, 'step': step, 'offset': offset}
        return {
            'version': PLAN_VERSION,
            'seeds': self.seeds,
            **position,
            'fingerprint': self.fingerprint(),
        }

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        """Take the stored seed, and make the next pass go on from the stored position."""
        check_version(state)
        refuse_changes(plan_changes(state['fingerprint'], self.fingerprint()), state['epoch'])
        self.restore(state)

    def restore(self, state: Mapping[str, Any]) -> None:
        """Take the seeds and the position from a sampler's or a loader's state, unchecked."""
        saved, latest = (state['epoch'], state['step'], state.get('offset', 0)), None
        if 'latest_pass' in state:
            latest = state['latest_pass'][0], state['latest_pass'][1], 0
        # The state is from the end of an epoch, but a trainer that counts the epochs itself may
        # not have left that epoch yet. It then expects the next pass to be empty.
        elif saved[1:] == (0, 0) and foreign_trainer_epoch() == saved[0] - 1:
            saved = saved[0] - 1, self.steps, 0
        self.set_seeds(state['seeds'])
        self.seek(*saved[:2])
        self.cursor.restore(saved, latest)

    def batches(self, epoch: int, start: int = 0) -> Iterator[PlannedBatch]:
        """Yield this rank's batches from step ``start`` of ``epoch``. The position doesn't move."""
        for chunk in self._batch_chunks(epoch, start):
            yield from chunk

    def blocks(self, epoch: int, start: int = 0) -> Iterator[Block]:
        """Yield the same batches as ``batches``, as arrays that cover many steps."""
        return self._planner().blocks(epoch, start, self.rank)

    def shapes(self, block: Block) -> Sequence[Scale | None]:
        """Return the planned scale of each of the block's batches."""
        return [None] * len(block.sizes)

    def totals(self, epoch: int, steps: int) -> StepTotals:
        """Return the totals of ``steps`` steps from the start of ``epoch``, in constant time."""
        epochs, step = divmod(steps, self.steps)
        schedule, end = self.scale_schedule, (epoch + epochs, step)
        taken = schedule.before_step(*end) - schedule.before_step(epoch, 0)
        draws = None
        if self.shares is not None:
            draws = self._planner().drawn(*end) - self._planner().drawn(epoch, 0)
        return StepTotals(int(taken @ self.batch_sizes) * self.world_size, taken, draws)

    def mean_batch_size(self, epochs: int) -> float:
        """Return one rank's batch size, averaged over the steps of the first ``epochs``."""
        taken = self.scale_schedule.before_step(epochs, 0)
        return float(taken @ self.batch_sizes / taken.sum())

    def _planner(self) -> Planner:
        assert self.shares is not None
        seeds, sizes, world_size = self.seeds, self.batch_sizes, self.world_size
        key = (*seeds, *sizes, world_size)
        if self._cached_planner is None or self._cached_planner[0] != key:
            ratios = self.aspect_ratios
            self._cached_planner = (
                key,
                Planner(self.shares, seeds[-1], self.scale_schedule, sizes, world_size, ratios),
            )
        return self._cached_planner[1]

    def _iterate(self, chunks: Callable[[int, int], Iterable[list[T]]], size: int) -> Iterator[T]:
        """Return a pass for a loader that is not a ``PlannedLoader``."""

        def checked(epoch: int, start: int) -> Iterable[list[T]]:
            self._is_prefetched = call_stack_module().loader_prefetches()
            return chunks(epoch, start)

        self.prepare_pass()
        return self.cursor.iterate(checked, size)

    def _batch_chunks(self, epoch: int, start: int) -> Iterator[list[PlannedBatch]]:
        seed, rank = self.seed, self.rank
        for block in self.blocks(epoch, start):
            shared = step_keys(seed, epoch, block.first + np.arange(len(block.sizes)))
            rank_keys = extend_keys(shared, np.array([-2 - rank]))
            indices, chunk, begin = block.indices.tolist(), [], 0
            columns = np.cumsum(block.sizes).tolist(), shared.tolist(), rank_keys.tolist()
            for scale, end, step_key, key in zip(self.shapes(block), *columns, strict=True):
                batch = PlannedBatch(indices[begin:end])
                batch.scale, batch.epoch, batch.places = scale, epoch, block.places[begin:end]
                batch.step_key, batch.key, begin = step_key, key, end
                chunk.append(batch)
            yield chunk
