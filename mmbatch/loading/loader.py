"""``PlannedLoader``, which loads a sampler's batches for any trainer."""

import inspect
import warnings
from collections.abc import Callable, Iterator, Mapping, Sized
from functools import cached_property, partial
from typing import Any

import torch
from mmengine.dist import get_world_size
from torch.utils.data import DataLoader, Dataset

from mmbatch.context import BatchInfo
from mmbatch.datasets.class_ids import check_class_names
from mmbatch.datasets.pipelines import pipeline_owners
from mmbatch.datasets.sources.dataset import check_sampler
from mmbatch.errors import InputError, InputTypeError
from mmbatch.hosts.lightning import take_undelivered_state
from mmbatch.hosts.private_names import require_private_names
from mmbatch.loading.damaged_files import DamagedFiles
from mmbatch.loading.fetching import Fetcher
from mmbatch.loading.fingerprint import dataset_fingerprint
from mmbatch.loading.loader_cache import LoaderCache
from mmbatch.loading.planned_dataset import PlannedDataset
from mmbatch.loading.speed_settings import SpeedSettings
from mmbatch.plan.batches import PLAN_VERSION
from mmbatch.samplers.batch_plan import BatchPlan
from mmbatch.samplers.cursor import Pass
from mmbatch.samplers.state import RANKS, Fingerprint, check_version, plan_changes, refuse_changes

_SET_BY_THE_PLAN = ('dataset', 'sampler', 'batch_sampler', 'batch_size', 'shuffle', 'drop_last')
_OPTIONS = [key for key in inspect.signature(DataLoader).parameters if key not in _SET_BY_THE_PLAN]
#: The loaders that are in a pass, each with the batch that it returned last. The latest is last.
_ACTIVE: dict['PlannedLoader', BatchInfo] = {}
#: A loader's stored state, as plain values.
State = dict[str, Any]


def options_of(loader: object) -> dict[str, Any]:
    """Return the ``DataLoader`` options of a loader that don't decide what is in its batches."""
    return {name: getattr(loader, name) for name in _OPTIONS}


def active_loader() -> 'PlannedLoader | None':
    """Return the loader that a batch augment belongs to if the user has not named one."""
    loaders = list(_ACTIVE)
    if of_train_loop := [loader for loader in loaders if loader.in_train_loop]:
        return of_train_loop[-1]
    loaders = [loader for loader in loaders if loader._may_be_training] or loaders[-1:]
    if len(loaders) > 1 or (loaders and _ACTIVE[loaders[0]].is_ambiguous):
        raise InputError(
            'Several PlannedLoaders are being iterated, so a batch augment cannot tell '
            'whose batch it gets. Give BatchSyncRandomResize and TokenLabelMixup loader=, and use '
            'one for each loader.'
        )
    return loaders[0] if loaders else None


class PlannedLoader:
    """Loads this rank's batches in the order that one of mmbatch's samplers plans.

    Use it in place of ``DataLoader``. It seeds the random generators for each sample, gives
    each batch its planned scale, and can resume at any step. It is not a subclass of
    ``DataLoader``, so no trainer splits its batches among the ranks a second time.

    Args:
        dataset: Any dataset that has a length and can be indexed.
        sampler: A ``MultiSourceSampler``, ``DistributedBalancedSampler`` or ``MultiScaleSampler``
            that was built on ``dataset``. Default: ``None``.
        batch_size: One rank's batch size, if the sampler has none. Default: ``None``.
        batch_sampler: Another name for ``sampler``. Give one of the two. Default: ``None``.
        drop_last: Has no effect, because every training batch is full. Default: ``False``.
        num_workers: The number of worker processes. Default: ``0``.
        collate_fn: Turns a list of samples into a batch. None is torch's ``default_collate``.
            Default: ``None``.
        swap: Whether to run the hosts' pipeline transforms on lazy images, which is faster.
            Default: ``True``.
        image_cache_gb: The memory, in GB, that this rank gives to the cache of decoded images. A
            machine's ranks pool it in one cache. With None they take up to half of the free memory
            together, and 0 turns the cache off. Default: ``None``.
        recent_partners: Whether Mosaic and MixUp take their extra samples from this rank's last
            few steps, whose images are still in the cache. Default: ``False``.
        **options: The other arguments of ``DataLoader``, such as ``pin_memory``.

    Attributes:
        planned_dataset: The wrapper around ``dataset`` that the workers read.
        image_cache: Holds the cache of decoded images, from the first pass on.
        in_train_loop: Whether the loader belongs to one of mmbatch's train loops. The loop iterates
            with ``take`` and counts the damaged files. Other passes leave the position alone.

    Example:
        >>> import mmbatch
        >>> dataset = list(range(8))
        >>> loader = mmbatch.PlannedLoader(dataset, mmbatch.MultiSourceSampler(dataset, 4, seed=0))
        >>> for epoch in range(loader.position[0], 2):
        ...     loader.set_epoch(epoch)
        ...     for batch in loader:
        ...         state = loader.state_dict()  # Save this with the model.
        >>> batch.shape, state['epoch'], state['step']
        (torch.Size([4]), 1, 2)
    """

    collate_fn: Callable[..., Any]
    num_workers: int
    persistent_workers: bool
    prefetch_factor: int | None
    in_train_loop = False

    def __init__(
        self,
        dataset: Dataset[Any] | Sized,
        sampler: BatchPlan | None = None,
        *,
        batch_size: int | None = None,
        batch_sampler: BatchPlan | None = None,
        drop_last: bool = False,
        num_workers: int = 0,
        collate_fn: Callable[[list[Any]], Any] | None = None,
        swap: bool = True,
        image_cache_gb: float | None = None,
        recent_partners: bool = False,
        **options: Any,
    ) -> None:
        require_private_names('PlannedLoader')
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
        settings = SpeedSettings(swap, image_cache_gb, recent_partners)
        planned = PlannedDataset.for_loader(dataset, plan.is_training, settings)
        if isinstance(plan.dataset, Sized) and len(plan.dataset) != len(planned):
            raise InputError(
                f"The sampler was built on {len(plan.dataset):,} samples, but the loader's dataset "
                f'has {len(planned):,}. Give both the same dataset.'
            )
        check_class_names(dataset)
        if plan.is_training:
            check_sampler(dataset, plan.index_sampler)
        if batch_size is not None:
            plan.take_batch_size(batch_size)
        self.sampler, self.planned_dataset, self._dataset = plan, planned, dataset
        self.speed_settings, self.image_cache = settings, LoaderCache(image_cache_gb)
        self._had_pipeline = hasattr(dataset, 'pipeline')
        self.batch_sampler: object = plan
        self.damaged = DamagedFiles()
        checked = DataLoader(planned, num_workers=num_workers, collate_fn=collate_fn, **options)
        vars(self).update(options_of(checked))
        # Hosts' hooks set this to None, as on a DataLoader, to restart persistent workers.
        self._iterator: Fetcher | None = None
        self._open_passes: dict[Pass, BatchInfo | None] = {}
        self._unchecked_state: Mapping[str, Any] | None = None
        self._has_begun = False
        # Whether the last batch may be in training: it is not for evaluation, and no pass over
        # another loader has been started since.
        self._may_be_training = False

    @property
    def dataset(self) -> Any:
        """The dataset that the loader was given."""
        self._pass_on_pipeline()
        return self._dataset

    @property
    def batch_size(self) -> int:
        """One rank's batch size, at the first scale."""
        return self.sampler.batch_size

    @property
    def position(self) -> tuple[int, int]:
        """The epoch, and the number of its batches that have been trained on."""
        return self.sampler.cursor.position_for_user()[:2]

    @property
    def batch_info(self) -> BatchInfo | None:
        """The batch that the loader returned last, or None between passes."""
        return _ACTIVE.get(self)

    @batch_info.setter
    def batch_info(self, info: BatchInfo | None) -> None:
        _ACTIVE.pop(self, None)
        if info is not None:
            _ACTIVE[self] = info

    def __len__(self) -> int:
        return self.sampler.steps

    def __iter__(self) -> Iterator[Any]:
        for loader in list(_ACTIVE):
            loader._may_be_training = False
        return self._batches()

    def _batches(self) -> Iterator[Any]:
        plan = self.sampler
        if self.in_train_loop:
            batches = self._fetcher(shared=False).fetch(plan.on_rank(plan.rank), plan.epoch, 0)
        else:
            state, is_due = take_undelivered_state(self)
            if state is not None and is_due:
                epoch = plan.epoch  # Lightning has called set_epoch already.
                self.load_state_dict(state)
                self.set_epoch(epoch)
            elif state and 'seeds' in state and getattr(plan.index_sampler, 'is_unseeded', False):
                plan.set_seeds(state['seeds'])
            batches = self.take()
        for _, data in batches:
            yield data

    def take(self, endless: bool = False) -> Iterator[tuple[BatchInfo, Any]]:
        """Yield each batch with its ``BatchInfo``, and move the position.

        Args:
            endless: Whether to go on into the later epochs without a pause.
        """
        if (state := self._unchecked_state) is not None:
            refuse_changes(self.changes_since(state), state['epoch'])
            self._unchecked_state = None
        plan, cursor, passes = self.sampler, self.sampler.cursor, self._open_passes
        plan.prepare_pass()
        self._warn_if_seed_is_lost()
        fetcher, active = self._fetcher(shared=not passes), cursor.begin()
        passes[active] = None
        try:
            for info, data in fetcher.fetch(plan, *active.start[:2], endless):
                if info.damaged and not self.in_train_loop:
                    self.damaged.add(info.damaged, warnings.warn)
                    if self.damaged.are_too_many(self.dataset):
                        raise InputError(self.damaged.refusal())
                cursor.advance(active, info.step.epoch, info.step.step + 1)
                self.batch_info = passes[active] = info
                self._may_be_training = plan.is_training and torch.is_grad_enabled()
                if self._may_be_training and info.needs_resize:
                    for other in _ACTIVE.keys() - {self}:
                        _ACTIVE[other].is_ambiguous = True
                yield info, data
                info.check_resized()
            active.finished = True
        finally:
            if _ACTIVE is not None:  # At exit, Python may have cleared this module already.
                self._close(active)

    def set_epoch(self, epoch: int) -> None:
        """Make the next pass ``epoch``. A position that was just loaded for that epoch is kept."""
        self.sampler.set_epoch(epoch)

    def seek(self, epoch: int, step: int) -> None:
        """Make the next pass begin at ``step`` of ``epoch``. No earlier sample is loaded."""
        self.sampler.seek(epoch, step)

    def state_dict(self) -> State:
        """Return the seeds, the position and the fingerprint. Any rank's state serves all ranks."""
        cursor = self.sampler.cursor
        saved, latest = cursor.saved_position(), cursor.position()
        return {
            'version': PLAN_VERSION,
            'seeds': self.sampler.seeds,
            'epoch': saved[0],
            'step': saved[1],
            **({} if latest == saved else {'latest_pass': list(latest[:2])}),
            'world_size': self.sampler.world_size,
            'damaged': dict(self.damaged.files),
            'fingerprint': {**self._fingerprint, **self.sampler.fingerprint()},
        }

    def load_state_dict(self, state: Mapping[str, Any], strict: bool = True) -> None:
        """Take the stored seeds, and make the next pass go on from the stored position.

        Args:
            state: What ``state_dict`` returned.
            strict: Whether to refuse the state of another plan, such as one with other data.
        """
        check_version(state)
        if 'world_size' not in state:
            raise InputError("This is a sampler's state. Give it to the sampler's load_state_dict.")
        if strict and state['world_size'] > 1 and get_world_size() == self.sampler.world_size == 1:
            self._unchecked_state = state  # The process group may not exist yet.
        elif strict:
            refuse_changes(self.changes_since(state), state['epoch'])
        self.sampler.restore(state)
        self.damaged.restore(state.get('damaged', {}))

    def changes_since(self, state: Mapping[str, Any]) -> str:
        """Return one line for each difference between this plan and the plan of ``state``."""
        present = self.state_dict()['fingerprint']
        if state['step'] in (0, len(self)):
            # Between epochs, nothing has been split among the ranks yet.
            present[RANKS] = state['fingerprint'].get(RANKS)
        return plan_changes(state['fingerprint'], present)

    @property
    def has_persistent_workers(self) -> bool:
        """Whether persistent workers are running, which keep their own copy of the dataset."""
        return self._iterator is not None

    def stop_workers(self) -> None:
        """Stop persistent workers now. The garbage collector would take 5 s for each."""
        self._iterator = None

    def take_over_cache(self, old: 'PlannedLoader') -> None:
        """Keep the cache of the loader that this one replaces, or free it if the data differs."""
        if old is not self:
            old.stop_workers()
            self.image_cache.take_over(old.image_cache, lambda: self._data_id() == old._data_id())

    def __getstate__(self) -> dict[str, object]:
        return {**vars(self), '_iterator': None, '_open_passes': {}}

    @cached_property
    def _fingerprint(self) -> Fingerprint:
        return dataset_fingerprint(self.planned_dataset)

    def _data_id(self) -> Fingerprint:
        """Return the fingerprint without storing it, so that no state depends on the cache."""
        return vars(self).get('_fingerprint') or dataset_fingerprint(self.planned_dataset)

    def _fetcher(self, shared: bool) -> Fetcher:
        """Return the workers for a pass. Only one pass at a time can share the persistent ones."""
        if self.image_cache.is_outdated:
            self.stop_workers()  # They started before the process group, with a cache of their own.
        if shared and self._iterator is not None:
            return self._iterator
        self._pass_on_pipeline()
        in_flight = self.num_workers * (self.prefetch_factor or 0)
        open_cache = partial(self.image_cache.open, self._data_id)
        self.planned_dataset.prepare(self.sampler, in_flight, open_cache)
        persistent = shared and self.persistent_workers
        options = {**options_of(self), 'persistent_workers': persistent}
        fetcher = Fetcher(self.planned_dataset, **options)
        if persistent:
            self._iterator = fetcher
        return fetcher

    def _pass_on_pipeline(self) -> None:
        """Give a pipeline that a hook has assigned to a wrapper to the datasets inside it.

        mmdet's ``PipelineSwitchHook`` assigns to the outermost dataset, even if that is a
        ``ConcatDataset``, which never runs a pipeline.
        """
        attributes = getattr(self._dataset, '__dict__', {})
        if self.in_train_loop and not self._had_pipeline and 'pipeline' in attributes:
            pipeline = attributes.pop('pipeline')
            for owner in pipeline_owners(self._dataset):
                owner.pipeline = pipeline

    def _warn_if_seed_is_lost(self) -> None:
        plan, is_first, self._has_begun = self.sampler, not self._has_begun, True
        is_resumed = is_first and plan.is_training and plan.epoch > 0
        if is_resumed and getattr(plan.index_sampler, 'is_unseeded', False):
            warnings.warn(
                f'The loader begins at epoch {plan.epoch} with no seed and no state, so its order '
                "doesn't go on from an earlier run's. Give the sampler seed=, or load the state.",
                stacklevel=2,
            )

    def _close(self, closed: Pass) -> None:
        """End a pass, whether it reached the end of its epoch or was dropped."""
        passes = self._open_passes
        last_batch = passes.pop(closed)
        outer = next(reversed(passes), None)
        if self.batch_info is last_batch:
            self.batch_info = passes[outer] if outer else None
        self.sampler.cursor.end(closed, outer, len(self))
        if not (closed.finished or self.sampler.is_training):
            self.sampler.cursor.next = closed.start  # An evaluation always begins at its start.
