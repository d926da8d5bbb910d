"""The protocol by which loaders, loops and reports read any plan."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence, Sized
from dataclasses import dataclass
from typing import Any, TypeVar

import numpy as np
from torch.utils.data import Sampler

from mmbatch.context import Scale
from mmbatch.errors import InputError
from mmbatch.hosts.call_stack import loader_reads_ahead
from mmbatch.plan.batches import PLAN_VERSION, Planner
from mmbatch.plan.blocks import Block, step_keys
from mmbatch.plan.hashing import extend_keys
from mmbatch.plan.progressive import Growth
from mmbatch.plan.scale_schedule import ScaleSchedule
from mmbatch.plan.schedule import Schedule
from mmbatch.plan.shares import Shares
from mmbatch.samplers.cursor import Cursor
from mmbatch.samplers.planned_batch import PlannedBatch
from mmbatch.samplers.state import Fingerprint, check_version, plan_changes, refuse_changes

MAX_GLOBAL_BATCH = 2**24
T = TypeVar('T')


@dataclass(frozen=True)
class StepTotals:
    """What some steps hold, over all ranks.

    Attributes:
        steps: Those at each of the plan's batch sizes.
        draws: The distinct draws from each source of the plan's shares, if it has any.
    """

    samples: int
    steps: np.ndarray
    draws: np.ndarray | None = None


class BatchPlan(Sampler[Any], ABC):
    """Gives one rank's batches from any step on.

    Attributes:
        shares: What it draws by. None if it follows another package's order.
        scales: Those that it plans, if it does, each with one of ``batch_sizes``.
        aspect_ratios: Each sample's width / height, if it groups by them.
    """

    dataset: Sized | None
    cursor: Cursor
    shares: Shares | None = None
    scales: Sequence[Scale] = ()
    aspect_ratios: np.ndarray | None = None
    is_training = True
    #: Whether it reads the samples' annotations to put them into batches.
    regroups = False
    _planned: tuple[tuple[int, ...], Planner] | None = None
    _is_read_ahead = False

    @property
    @abstractmethod
    def ranks(self) -> tuple[int, int]:
        """This rank and the number of ranks, as they are now."""

    @property
    @abstractmethod
    def steps(self) -> int:
        """The batches in an epoch."""

    @property
    @abstractmethod
    def batch_size(self) -> int:
        """One rank's, at the first scale."""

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
        """A copy as ``rank`` has it, whose passes leave this one's alone."""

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
    def picker(self) -> object:
        """The sampler that picks the samples."""
        return self

    @property
    def is_pure(self) -> bool:
        """Whether the order is sure to depend on nothing but the seed, the epoch and the rank."""
        return True

    @property
    def schedules(self) -> dict[str, Schedule[Any]]:
        """By the name of the option that gave each."""
        return {}

    @property
    def growth(self) -> Growth | None:
        """Its stages, if its sizes grow."""
        return None

    def offer_epochs(self, epochs: int) -> None:
        """Plan for a run of this length, unless another has been given."""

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

    def prepare_pass(self) -> None:
        """Called before a pass begins."""

    def state_dict(self) -> dict[str, Any]:
        """The position of the next item, as plain values. It is the same on all ranks."""
        epoch, step, offset = self.cursor.position()
        if self._is_read_ahead and self.cursor.current and not self.cursor.current.finished:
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
        self.set_seeds(state['seeds'])
        self.cursor.move(state['epoch'], state['step'], state['offset'])

    def batches(self, epoch: int, start: int = 0) -> Iterator[PlannedBatch]:
        """This rank's batches from step ``start`` of ``epoch``. The position doesn't move."""
        for chunk in self._batch_chunks(epoch, start):
            yield from chunk

    def blocks(self, epoch: int, start: int = 0) -> Iterator[Block]:
        """As ``batches``, in arrays of many steps."""
        return self._planner().blocks(epoch, start, self.rank)

    def shapes(self, block: Block) -> Sequence[Scale | None]:
        """The planned scale of each of the block's batches."""
        return [None] * len(block.sizes)

    def totals(self, epoch: int, steps: int) -> StepTotals:
        """Of ``steps`` steps from the start of ``epoch`` on, however many they are."""
        epochs, step = divmod(steps, self.steps)
        turns, end = self.scale_schedule, (epoch + epochs, step)
        taken = turns.before_step(*end) - turns.before_step(epoch, 0)
        draws = None
        if self.shares is not None:
            draws = self._planner().drawn(*end) - self._planner().drawn(epoch, 0)
        return StepTotals(int(taken @ self.batch_sizes) * self.world_size, taken, draws)

    def mean_batch_size(self, epochs: int) -> float:
        """One rank's batch size, averaged over the steps of the first ``epochs``."""
        taken = self.scale_schedule.before_step(epochs, 0)
        return float(taken @ self.batch_sizes / taken.sum())

    def _planner(self) -> Planner:
        assert self.shares is not None
        seeds, sizes, world_size = self.seeds, self.batch_sizes, self.world_size
        key = (*seeds, *sizes, world_size)
        if self._planned is None or self._planned[0] != key:
            ratios = self.aspect_ratios
            self._planned = (
                key,
                Planner(self.shares, seeds[-1], self.scale_schedule, sizes, world_size, ratios),
            )
        return self._planned[1]

    def _walk(self, chunks: Callable[[int, int], Iterable[list[T]]], size: int) -> Iterator[T]:
        """A pass for a loader that is not ours."""

        def checked(epoch: int, start: int) -> Iterable[list[T]]:
            self._is_read_ahead = loader_reads_ahead()
            return chunks(epoch, start)

        self.prepare_pass()
        return self.cursor.walk(checked, size)

    def _batch_chunks(self, epoch: int, start: int) -> Iterator[list[PlannedBatch]]:
        seed, rank = self.seed, self.rank
        for block in self.blocks(epoch, start):
            shared = step_keys(seed, epoch, block.first + np.arange(len(block.sizes)))
            own = extend_keys(shared, np.array([-2 - rank]))
            indices, chunk, begin = block.indices.tolist(), [], 0
            columns = np.cumsum(block.sizes).tolist(), shared.tolist(), own.tolist()
            for scale, end, step_key, key in zip(self.shapes(block), *columns, strict=True):
                batch = PlannedBatch(indices[begin:end])
                batch.scale, batch.epoch, batch.places = scale, epoch, block.places[begin:end]
                batch.step_key, batch.key, begin = step_key, key, end
                chunk.append(batch)
            yield chunk
