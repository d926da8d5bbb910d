"""The loader that every trainer uses."""

import inspect
import warnings
from collections.abc import Callable, Iterator, Mapping, Sized
from functools import cached_property
from typing import Any

from mmengine.dist import get_world_size
from torch.utils.data import DataLoader

from mmbatch.context import BatchInfo, Training
from mmbatch.errors import InputError, InputTypeError
from mmbatch.hosts.call_stack import callers
from mmbatch.hosts.lightning import FIT_LOOP_MODULES, take_withheld_state
from mmbatch.loading.damaged_files import DamagedFiles
from mmbatch.loading.fetched_dataset import FetchedDataset
from mmbatch.loading.fetching import Fetcher
from mmbatch.loading.fingerprint import dataset_fingerprint
from mmbatch.loading.planned_dataset import PlannedDataset
from mmbatch.loading.speed_settings import SpeedSettings
from mmbatch.plan.batches import PLAN_VERSION
from mmbatch.samplers.batch_plan import BatchPlan
from mmbatch.samplers.cursor import Pass, Position
from mmbatch.samplers.state import RANKS, Fingerprint, check_version, plan_changes, refuse_changes

_THE_PLANS = ('dataset', 'sampler', 'batch_sampler', 'batch_size', 'shuffle', 'drop_last')
_OPTIONS = [name for name in inspect.signature(DataLoader).parameters if name not in _THE_PLANS]
#: A stored position, as plain values.
State = dict[str, Any]


def options_of(loader: object) -> dict[str, Any]:
    """How a loader loads, whatever its batches are."""
    return {name: getattr(loader, name) for name in _OPTIONS}


class PlannedLoader:
    """Loads a sampler's batches for this rank, with each sample seeded and given its scale.

    It is no ``DataLoader``, so that no trainer shards it again. It takes that class's options,
    and those of ``SpeedSettings``.

    Args:
        dataset: A plain dataset.
        sampler: One of mmbatch's three, which may also be given as ``batch_sampler``.
        batch_size: For a sampler that has none.
        drop_last: It changes nothing, as every training batch is full.

    Attributes:
        reserved: Whether a loop calls ``take``, so that any other pass leaves the position alone.
            The loop then counts the damaged files too, over all ranks.
    """

    collate_fn: Callable[..., object]
    num_workers: int
    persistent_workers: bool
    prefetch_factor: int | None
    reserved = False

    def __init__(
        self,
        dataset: Sized,
        sampler: BatchPlan | None = None,
        *,
        batch_size: int | None = None,
        batch_sampler: BatchPlan | None = None,
        drop_last: bool = False,
        **options: Any,
    ) -> None:
        plan = batch_sampler if sampler is None else sampler
        if not isinstance(plan, BatchPlan) or None not in (sampler, batch_sampler):
            raise InputTypeError(
                "PlannedLoader takes one of mmbatch's samplers after the dataset, such as "
                f'mmbatch.MultiSourceSampler(dataset, 32), but got {plan!r:.80}.'
            )
        if options.pop('shuffle', None):
            raise InputError('The sampler shuffles. Remove shuffle=True from PlannedLoader.')
        if not options.get('in_order', True):
            raise InputError('in_order=False would train on the batches out of order. Remove it.')
        if isinstance(plan.dataset, Sized) and len(plan.dataset) != len(dataset):
            raise InputError(
                f"The sampler was built on {len(plan.dataset):,} samples, but the loader's dataset "
                f'has {len(dataset):,}. Give both the same dataset.'
            )
        if batch_size is not None:
            plan.take_batch_size(batch_size)
        self.sampler = plan
        self.batch_sampler: object = plan
        planned = dataset if isinstance(dataset, PlannedDataset) else PlannedDataset(dataset)
        self.dataset = FetchedDataset(planned, plan.is_training, SpeedSettings.taken_from(options))
        self.damaged = DamagedFiles()
        vars(self).update(options_of(DataLoader(self.dataset, **options)))
        # Hosts' hooks set this to None, as on a DataLoader, to restart persistent workers.
        self._iterator: Fetcher | None = None
        self._open: list[Pass] = []
        self._looked_at: Position | None = None
        self._unchecked: Mapping[str, Any] | None = None
        self._has_begun = False

    @property
    def batch_size(self) -> int:
        return self.sampler.batch_size

    def __len__(self) -> int:
        return self.sampler.steps

    def __iter__(self) -> Iterator[Any]:
        plan = self.sampler
        if self.reserved:
            batches = self._fetcher(shared=False).fetch(plan.on_rank(plan.rank), plan.epoch, 0)
        else:
            if (state := take_withheld_state(self, callers(*FIT_LOOP_MODULES))) is not None:
                epoch = plan.epoch  # Lightning has set it already, and that wins over the state's.
                self.load_state_dict(state)
                self.set_epoch(epoch)
            batches = self.take()
        for _, data in batches:
            yield data

    def take(self, endless: bool = False) -> Iterator[tuple[BatchInfo, Any]]:
        """A pass that moves the position, and tells batch augments each batch's step.

        Args:
            endless: Go on into the later epochs without a pause.
        """
        if self._unchecked is not None:
            refuse_changes(self.changes_since(self._unchecked), self._unchecked['epoch'])
            self._unchecked = None
        plan, cursor, before = self.sampler, self.sampler.cursor, Training.current
        plan.prepare_pass()
        self._warn_of_a_lost_seed()
        fetcher, own, batch_info = self._fetcher(shared=not self._open), cursor.begin(), None
        self._open.append(own)
        training = Training  # A pass may be closed at exit, when the module's names are gone.
        try:
            for batch_info, data in fetcher.fetch(plan, *own.start[:2], endless):
                if batch_info.damaged and not self.reserved:
                    self.damaged.add(batch_info.damaged, warnings.warn)
                    if self.damaged.are_too_many(self.dataset):
                        raise InputError(self.damaged.refusal())
                cursor.reach(own, batch_info.step.epoch, batch_info.step.step + 1)
                Training.current = batch_info
                yield batch_info, data
                batch_info.settle()
            own.finished = True
            if cursor.current is own:
                cursor.move(own.epoch + 1)
        finally:
            self._open = [other for other in self._open if other is not own]
            if training.current is batch_info:
                training.current = before if self._open else None
            if cursor.current is own and not own.finished:
                self._forget_if_a_look(own)

    def set_epoch(self, epoch: int) -> None:
        """Make the next pass ``epoch``. A position just loaded for that epoch is kept."""
        self.sampler.set_epoch(epoch)

    def seek(self, epoch: int, step: int) -> None:
        """Make the next pass begin at a step of ``epoch``. No earlier sample is loaded."""
        self.sampler.set_epoch(epoch)
        self.sampler.cursor.move(epoch, step)

    @property
    def position(self) -> tuple[int, int]:
        """The epoch, and how many of its batches the caller has taken."""
        return self.sampler.cursor.position()[:2]

    def state_dict(self) -> State:
        """The seeds, the position and the fingerprint. Any rank's serves all ranks."""
        epoch, step = self.position
        return {
            'version': PLAN_VERSION,
            'seeds': self.sampler.seeds,
            'epoch': epoch,
            'step': step,
            'world_size': self.sampler.world_size,
            'damaged': dict(self.damaged.files),
            'fingerprint': {**self._fingerprint, **self.sampler.fingerprint()},
        }

    def load_state_dict(self, state: Mapping[str, Any], strict: bool = True) -> None:
        """Take the stored seeds, and make the next pass go on from the stored position."""
        check_version(state)
        if 'world_size' not in state:
            raise InputError("This is a sampler's state. Give it to the sampler's load_state_dict.")
        if strict and state['world_size'] > 1 and get_world_size() == self.sampler.world_size == 1:
            self._unchecked = state  # The process group may be yet to come.
        elif strict:
            refuse_changes(self.changes_since(state), state['epoch'])
        self.sampler.set_seeds(state['seeds'])
        self.seek(state['epoch'], state['step'])
        self.damaged.restore(state.get('damaged', {}))

    def changes_since(self, state: Mapping[str, Any]) -> str:
        """How the plan differs from that of ``state``, a line each. Empty if it doesn't."""
        present = self.state_dict()['fingerprint']
        if state['step'] in (0, len(self)):
            # Between epochs, nothing has been split among the ranks yet.
            present[RANKS] = state['fingerprint'].get(RANKS)
        return plan_changes(state['fingerprint'], present)

    def stop_workers(self) -> None:
        """Left to the garbage collector, persistent workers take 5 s each to stop."""
        self._iterator = None

    @cached_property
    def _fingerprint(self) -> Fingerprint:
        return dataset_fingerprint(self.dataset)

    def _fetcher(self, shared: bool) -> Fetcher:
        if shared and self._iterator is not None:
            return self._iterator
        self.dataset.prepare(self.sampler, self.num_workers * (self.prefetch_factor or 0))
        persistent = shared and self.persistent_workers
        fetcher = Fetcher(self.dataset, **{**options_of(self), 'persistent_workers': persistent})
        if persistent:
            self._iterator = fetcher
        return fetcher

    def _warn_of_a_lost_seed(self) -> None:
        plan, is_first, self._has_begun = self.sampler, not self._has_begun, True
        is_late = is_first and plan.is_training and plan.epoch > 0
        if is_late and getattr(plan.picker, 'is_unseeded', False):
            warnings.warn(
                f'The loader begins at epoch {plan.epoch} with no seed and no state, so its order '
                "doesn't go on from an earlier run's. Lightning restores no state from an epoch's "
                'end. Give the sampler seed=, or call seed_everything before you build it.',
                stacklevel=2,
            )

    def _forget_if_a_look(self, dropped: Pass) -> None:
        """``next(iter(loader))``, often on one rank alone, must not cost the run its epoch."""
        cursor = self.sampler.cursor
        if self._open:
            cursor.current = self._open[-1]
        # Only once, or a loop that takes each batch so would get the same one for ever.
        elif dropped.handed_over <= dropped.start[1] + 1 and self._looked_at != dropped.start:
            cursor.next = self._looked_at = dropped.start
