"""MMEngine's two train loops on a ``PlannedLoader``, with exact resume.

``checkpoint/save_and_restore.py`` says how a checkpoint is saved and restored.
"""

from abc import abstractmethod
from collections.abc import Iterator
from contextlib import closing, nullcontext
from dataclasses import replace
from itertools import chain
from typing import Any, Literal, NoReturn

from mmengine import runner as stock
from mmengine.runner import BaseLoop, Runner
from torch import nn
from torch.utils.data import DataLoader

from mmbatch.context import BatchInfo, use_runner
from mmbatch.datasets.unlabelled import maskable_classes
from mmbatch.distributed import all_gather_object, barrier
from mmbatch.engine.checkpoint.attributes import AttributeTracker
from mmbatch.engine.checkpoint.divergence import LossCheckHook
from mmbatch.engine.checkpoint.hook import save_now, use_safe_checkpoint_hooks
from mmbatch.engine.checkpoint.replay import hooks_to_replay
from mmbatch.engine.checkpoint.rescheduling import use_compute_clock
from mmbatch.engine.checkpoint.schedules import Schedules
from mmbatch.engine.loops.loader import can_be_planned, plan_evaluation, plan_training
from mmbatch.engine.loops.plan_log import PlanLogHook
from mmbatch.engine.loops.preemption import EXIT_STATUS, BatchAbandoned, Preemption
from mmbatch.errors import InputError, check_choice
from mmbatch.hosts.mmengine.preprocessors import build_listed_augments
from mmbatch.hosts.mmengine.runner import (
    run_seed,
    seeds_differ_by_rank,
    set_nominal_batch_size,
    unwrapped_model,
)
from mmbatch.hosts.torch import reduce_unused_parameters
from mmbatch.loading.loader import PlannedLoader
from mmbatch.loading.seeding import seed_process
from mmbatch.loading.speed_settings import SpeedSettings
from mmbatch.models.class_masking import ClassMasking
from mmbatch.models.label_smoothing import prevent_double_smoothing
from mmbatch.models.padding import fit_preprocessor
from mmbatch.plan.hashing import make_key
from mmbatch.registry import LOOPS

Loader = DataLoader | PlannedLoader
Batch = tuple[BatchInfo, Any]
#: The arguments that MMEngine's own loops do not take.
_ADDED_ARGUMENTS = ('on_plan_change', 'swap', 'image_cache_gb', 'recent_partners')


class PlannedLoop(BaseLoop):
    """Mixin that adds planned batches and exact resume to an MMEngine train loop.

    Args:
        runner: The Runner.
        *args: The arguments of MMEngine's loop that follow ``dataloader``.
        on_plan_change: See ``EpochBasedTrainLoop``.
        speed: The settings for the train loader, and for any loader that a hook assigns.

    Attributes:
        batch_info: Describes the batch that is being trained on.
        has_begun: Whether the hooks' ``before_train`` has been called.
        validated: Whether the validation that is due at this position, if any, has begun.
        attributes: Tracks the attributes of hooks, modules and transforms for checkpoints.
        schedules: Keeps the schedulers in line with the config and the run's length.
    """

    _epoch: int
    _iter: int
    _max_iters: int
    _first_iter = 0
    _loader: PlannedLoader
    _built_loader: Loader
    _masking: ClassMasking | None = None
    batch_info: BatchInfo

    def __new__(cls, runner: Runner, dataloader: Any, *args: Any, **kwargs: Any) -> Any:
        """Build the loader. Return MMEngine's own loop if the loader can't be planned."""
        if not isinstance(runner, Runner):
            raise InputError(
                f"mmbatch's loops need MMEngine's Runner, but this is a {type(runner).__name__}. "
                "Set train_cfg.type to MMEngine's own loop."
            )
        if isinstance(dataloader, dict):
            with use_runner(runner, dataloader):
                dataloader = runner.build_dataloader(
                    dataloader, runner.seed, seeds_differ_by_rank(runner)
                )
        if can_be_planned(dataloader):
            loop = super().__new__(cls)
            loop._built_loader = dataloader
            return loop
        base = next(base for base in cls.__mro__ if base.__module__.startswith('mmengine.'))
        runner.logger.warning(
            f"The train loader doesn't batch a dataset's indices, so MMEngine's own "
            f'{base.__name__} trains on it. A resume is not exact.'
        )
        kwargs = {name: value for name, value in kwargs.items() if name not in _ADDED_ARGUMENTS}
        return base(runner, dataloader, *args, **kwargs)

    def __init__(
        self, runner: Runner, *args: object, on_plan_change: str, speed: SpeedSettings
    ) -> None:
        choices = ('error', 'next_epoch')
        self.on_plan_change = check_choice('on_plan_change', on_plan_change, choices)
        self.attributes, self.schedules = AttributeTracker(runner), Schedules(runner)
        self.has_begun, self.validated = False, True
        self._speed, self._preemption, self._epochs_begun = speed, Preemption(), 0
        super().__init__(runner, self.__dict__.pop('_built_loader'), *args)
        runner.register_hook(PlanLogHook())
        runner.register_hook(LossCheckHook())
        use_safe_checkpoint_hooks(runner).loop = self
        self._plan_epochs = self.max_iters // (len(self._loader) or 1) or 1
        if (plan := self._loader.sampler).scales:
            plan.offer_epochs(self._plan_epochs)
            if plan.growth:
                use_compute_clock(runner)
            epochs = -(-self.max_iters // plan.steps)
            set_nominal_batch_size(runner, plan.mean_batch_size(epochs or 1))

    @property
    def dataloader(self) -> PlannedLoader:
        """The train loader. One that a hook assigns takes over the seeds and the position."""
        return self._loader

    @dataloader.setter
    def dataloader(self, loader: Loader) -> None:
        planned = plan_training(loader, run_seed(self.runner), self._speed)
        if hasattr(self, '_loader'):
            planned.sampler.offer_epochs(self._plan_epochs)
            planned.sampler.set_seeds(self._loader.sampler.seeds)
            planned.seek(*self._loader.position)
            planned.damaged = self._loader.damaged
            planned.take_over_cache(self._loader)
        build_listed_augments(self.runner.model)
        fit_preprocessor(self.runner.model, planned.sampler.scales)
        prevent_double_smoothing(self.runner.model, planned.collate_fn)
        is_real = isinstance(self.runner.model, nn.Module)  # `inspect` has a mock.
        if self._masking is None and is_real and maskable_classes(planned.dataset) is not None:
            self._masking = ClassMasking(unwrapped_model(self.runner))
            self.runner.logger.info("A class that a source doesn't label gets no loss there.")
        self._loader = planned

    def run(self) -> nn.Module:
        """Train from the start or from the loaded checkpoint, and return the model."""
        runner = self.runner
        reduce_unused_parameters(runner.model)
        checkpoints = use_safe_checkpoint_hooks(runner)
        plan_evaluation(runner.val_loop)
        # Fingerprint the data now. That takes seconds, which a save after SIGTERM may not have.
        self._loader.state_dict()
        self.has_begun, self._first_iter = False, self._iter
        with use_runner(runner), self._preemption.listening(), checkpoints.manager.running(runner):
            try:
                if not self._iter:  # On a resume, HookReplay calls begin_training.
                    self.begin_training()
                checkpoints.restore(self)
                self._train()
                barrier()  # Rank 0 must stay until all ranks have read the last vote.
                if self._loader.damaged.files:
                    runner.logger.warning(self._loader.damaged.listed())
                runner.call_hook('after_train')
            finally:
                self._loader.stop_workers()
                if self._masking:
                    self._masking.remove_hooks()
        return runner.model

    def begin_training(self) -> None:
        """Call the hooks' ``before_train``, unless that has been done."""
        if not self.has_begun:
            self.has_begun = True
            with self.attributes.watch_train_start():
                self.runner.call_hook('before_train')

    def begin_epoch(self) -> None:
        """Call the hooks' ``before_train_epoch``, unless that has been done for this epoch."""
        if self._epochs_begun <= self._epoch:
            position = self._loader.position
            self._enter_epoch()
            with self.attributes.watch_epoch_start():
                self.runner.call_hook('before_train_epoch')
            self._loader.seek(*position)  # A hook has set the sampler's epoch to the Runner's.

    def is_before_first_step_of_epoch(self) -> bool:
        """Return whether the hooks have begun an epoch of which no step has been taken."""
        position = self._loader.sampler.cursor.saved_position()
        return self._epochs_begun > self._epoch and position == (self._epoch, 0, 0)

    def enter_step(self, batch_info: BatchInfo) -> None:
        """Give the batch the Runner's iteration number, and seed the generators for this step."""
        batch_info.step = replace(
            batch_info.step, seed=run_seed(self.runner), iteration=self._iter, rank=self.runner.rank
        )
        self.batch_info = batch_info
        self._seed('step', self._iter)

    def seek(self, epoch: int, step: int, iteration: int) -> None:
        """Move to a step of the plan's ``epoch`` without training, and replay the epoch hooks."""
        self._iter = iteration
        self._replay_epoch_hooks(epoch, step)
        self._loader.seek(epoch, step)

    def validate_if_due(self) -> None:
        done, total = self._progress()
        self._decide_current_val_interval()
        is_due = done >= self.val_begin and (done % self.val_interval == 0 or done == total)
        if is_due and not self.validated and self.runner.val_loop is not None:
            self.validated = True
            self._seed('validation', done)
            self.runner.val_loop.run()

    @abstractmethod
    def update_schedules(self) -> None:
        """Fit the schedulers to the config and to the run's present length."""

    @abstractmethod
    def _train(self) -> None:
        """Take all remaining steps."""

    @abstractmethod
    def _progress(self) -> tuple[int, int]:
        """Return the epochs or iterations that are done, and their total."""

    @abstractmethod
    def _replay_epoch_hooks(self, epoch: int, step: int) -> None:
        """Make the calls of ``before_train_epoch`` that come before this position."""

    def _enter_epoch(self) -> None:
        self._epochs_begun = self._epoch + 1
        self.runner.message_hub.update_info('epoch', self._epoch)
        self._seed('epoch', self._epoch)

    def _next_batch(self, batches: Iterator[Batch]) -> Batch | None:
        """Return the next batch, or None at the end. If any rank can't load it, save and stop."""
        epoch, step, _ = self._loader.sampler.cursor.position()
        batch = failure = None
        self._preemption.begin_loading()
        try:
            batch = next(batches, None)
        except (Exception, BatchAbandoned) as error:
            failure = error
        damaged = batch[0].damaged if batch else ()
        has_new_damage = any(path not in self._loader.damaged.files for path in damaged)
        if self._preemption.begin_step(has_new_damage, failure is not None, batch is not None):
            self._loader.seek(epoch, step)  # The ranks that got their batch have moved on.
            self._save_and_raise(failure)
        return batch

    def _save_and_raise(self, failure: BaseException | None) -> NoReturn:
        """End the run on all ranks. ``failure`` is this rank's error, if it has one."""
        last_line = str(failure).strip().rpartition('\n')[2]  # A worker's error is a traceback.
        own = failure and (isinstance(failure, BatchAbandoned), last_line or repr(failure))
        rank, (is_abandoned, reason) = next(
            (rank, one) for rank, one in enumerate(all_gather_object(own)) if one
        )
        message = f"Rank {rank} can't load its batch: {reason}"
        if is_abandoned:
            message = f'Stopped by SIGTERM, while rank {rank} was waiting for its batch.'
        self.runner.logger.warning(message)
        if self._iter > self._first_iter:
            self.runner.logger.warning(f'Saved {save_now(self.runner)}; go on with --resume.')
        raise failure or (SystemExit(EXIT_STATUS) if is_abandoned else InputError(message))

    def _train_step(self, batch_info: BatchInfo, *arguments: object) -> None:
        self.validated = False
        self.enter_step(batch_info)
        with self._masking.step() if self._masking else nullcontext():
            self.run_iter(*arguments)
        batch_info.check_resized()
        has_new_damage, must_stop = self._preemption.end_step()
        if has_new_damage:
            self._count_damaged_files(batch_info)
        if must_stop:
            path = save_now(self.runner)
            self.runner.logger.warning(f'Stopped by SIGTERM. Saved {path}; go on with --resume.')
            raise SystemExit(EXIT_STATUS)

    def _count_damaged_files(self, batch_info: BatchInfo) -> None:
        """Share the damaged files among all ranks. Past the limit, save and stop."""
        damaged = self._loader.damaged
        # After a resume, a machine with its own copy of the data may know of fewer than another.
        known = all_gather_object([*damaged.files, *batch_info.damaged])
        damaged.add(chain(*known), self.runner.logger.warning)
        if damaged.are_too_many(self._loader.dataset):
            path = save_now(self.runner)
            raise InputError(f'{damaged.refusal()} Saved {path}; go on with --resume.')

    def _seed(self, purpose: str, number: int) -> None:
        # The Runner's seed differs by rank only under diff_rank_seed, and so does this one.
        seed_process(make_key(self.runner.seed, 'loop', purpose, number))


@LOOPS.register_module()
class EpochBasedTrainLoop(PlannedLoop, stock.EpochBasedTrainLoop):
    """MMEngine's epoch-based train loop, with planned batches and exact resume.

    Unlike MMEngine's loop, it seeds every sample and step, resumes in the middle of an epoch,
    saves a checkpoint on SIGTERM or when a batch can't be loaded, and stops if the loss is not
    finite. ``mmbatch train`` uses it in place of MMEngine's. Under another script, name it in
    ``train_cfg``.

    Args:
        runner: The Runner, which passes itself.
        dataloader: The train loader or its config, which the Runner passes. It becomes a
            ``PlannedLoader``. If it doesn't batch a dataset's indices, as with an
            ``IterableDataset``, you get MMEngine's loop and a warning.
        max_epochs: The number of epochs to train.
        val_begin: The first epoch after which to validate. Default: ``1``.
        val_interval: The number of epochs between validations. Default: ``1``.
        dynamic_intervals: Pairs of an epoch and the ``val_interval`` that applies from that epoch
            on. Default: ``None``.
        on_plan_change: What a resume does if the dataset, the source ratio, the scales or the
            global batch size has changed. ``'error'`` stops and lists the changes.
            ``'next_epoch'`` trains the rest of this epoch, and all later ones, under the new
            plan. Default: ``'error'``.
        swap: Run the hosts' transforms on lazy images, which is faster. Default: ``True``.
        image_cache_gb: The memory, in GB, that this rank gives to the cache of decoded images. A
            machine's ranks pool it in one cache. With None they take up to half of the free memory
            together, and 0 turns the cache off. Default: ``None``.
        recent_partners: Take the extra images of Mosaic and MixUp from this rank's last few
            steps, which the cache still holds. Default: ``False``.

    Example:
        >>> import torch
        >>> from mmengine.model import BaseModel
        >>> from mmengine.runner import Runner
        >>> import mmbatch
        >>> class Model(BaseModel):
        ...     def __init__(self):
        ...         super().__init__()
        ...         self.layer = torch.nn.Linear(1, 1)
        ...     def forward(self, inputs, mode):
        ...         return {'loss': self.layer(torch.stack(inputs)).square().mean()}
        >>> samples = [{'inputs': torch.ones(1)}] * 8
        >>> runner = Runner(
        ...     Model(),
        ...     'work',
        ...     dict(dataset=samples, batch_size=4, sampler=dict(type='DefaultSampler')),
        ...     train_cfg=dict(type=mmbatch.EpochBasedTrainLoop, max_epochs=3),
        ...     optim_wrapper=dict(optimizer=dict(type='SGD', lr=0.1)),
        ...     log_level='ERROR',
        ... )
        >>> model = runner.train()
        >>> runner.epoch, runner.iter
        (3, 6)
    """

    def __init__(
        self,
        runner: Runner,
        dataloader: Loader | dict[str, Any],
        max_epochs: int,
        val_begin: int = 1,
        val_interval: int = 1,
        dynamic_intervals: list[tuple[int, int]] | None = None,
        *,
        on_plan_change: Literal['error', 'next_epoch'] = 'error',
        swap: bool = True,
        image_cache_gb: float | None = None,
        recent_partners: bool = False,
    ) -> None:
        args = max_epochs, val_begin, val_interval, dynamic_intervals
        speed = SpeedSettings(swap, image_cache_gb, recent_partners)
        super().__init__(runner, *args, on_plan_change=on_plan_change, speed=speed)

    def _train(self) -> None:
        while self._epoch < self._max_epochs and not self.stop_training:
            self.run_epoch()
            self.validate_if_due()

    def run_epoch(self) -> None:
        """Train for one epoch, or for the rest of the epoch that was resumed."""
        if self._epochs_begun <= self._epoch:
            self._loader.seek(self._epoch, 0)
        self.begin_epoch()
        self.update_schedules()
        self.runner.model.train()
        with closing(self._loader.take()) as batches:  # type: ignore[type-var]
            while batch := self._next_batch(batches):
                batch_info, data_batch = batch
                self._train_step(batch_info, batch_info.step.step, data_batch)
        self._seed('epoch end', self._epoch)
        self.runner.call_hook('after_train_epoch')
        self._epoch += 1

    def update_schedules(self) -> None:
        """Keep ``max_iters`` and the schedulers right when the length of an epoch changes."""
        steps, step = len(self._loader), self._loader.position[1]
        left = max((self._max_epochs - self._epoch) * steps - step, 0)
        if self._iter + left != self._max_iters:
            self._max_iters = self._iter + left
            runner = self.runner
            runner.message_hub.update_info('max_iters', self._max_iters)
            runner.optim_wrapper.initialize_count_status(runner.model, self._iter, self._max_iters)
        self.schedules.update(self._epoch * steps + step)

    def _progress(self) -> tuple[int, int]:
        return self._epoch, self._max_epochs

    def _replay_epoch_hooks(self, epoch: int, step: int) -> None:
        hooks = hooks_to_replay(self.runner)
        for past in range(self._epochs_begun, epoch if hooks else 0):
            self._epoch = past
            self._enter_epoch()
            for hook in hooks:
                hook.before_train_epoch(self.runner)
        self._epoch = epoch
        if step:
            self.begin_epoch()


@LOOPS.register_module()
class IterBasedTrainLoop(PlannedLoop, stock.IterBasedTrainLoop):
    """MMEngine's iteration-based train loop, with planned batches and exact resume.

    It adds the same features as ``EpochBasedTrainLoop``. A resume jumps straight to its step,
    where MMEngine's loop loads every earlier batch. The plan's epochs follow each other without
    a pause, and the sampler's schedules, such as a changing source ratio, count those epochs.

    Args:
        runner: The Runner, which passes itself.
        dataloader: The train loader or its config, which the Runner passes. It becomes a
            ``PlannedLoader``. If it doesn't batch a dataset's indices, as with an
            ``IterableDataset``, you get MMEngine's loop and a warning.
        max_iters: The number of steps to train.
        val_begin: The first step after which to validate. Default: ``1``.
        val_interval: The number of steps between validations. Default: ``1000``.
        dynamic_intervals: Pairs of a step and the ``val_interval`` that applies from that step
            on. Default: ``None``.
        on_plan_change: What a resume does if the dataset, the source ratio, the scales or the
            global batch size has changed. ``'error'`` stops and lists the changes.
            ``'next_epoch'`` continues from the new plan's next epoch. Default: ``'error'``.
        swap: Run the hosts' transforms on lazy images, which is faster. Default: ``True``.
        image_cache_gb: The memory, in GB, that this rank gives to the cache of decoded images. A
            machine's ranks pool it in one cache. With None they take up to half of the free memory
            together, and 0 turns the cache off. Default: ``None``.
        recent_partners: Take the extra images of Mosaic and MixUp from this rank's last few
            steps, which the cache still holds. Default: ``False``.

    Example:
        >>> import torch
        >>> from mmengine.model import BaseModel
        >>> from mmengine.runner import Runner
        >>> import mmbatch
        >>> class Model(BaseModel):
        ...     def __init__(self):
        ...         super().__init__()
        ...         self.layer = torch.nn.Linear(1, 1)
        ...     def forward(self, inputs, mode):
        ...         return {'loss': self.layer(torch.stack(inputs)).square().mean()}
        >>> samples = [{'inputs': torch.ones(1)}] * 8
        >>> runner = Runner(
        ...     Model(),
        ...     'work',
        ...     dict(dataset=samples, batch_size=4, sampler=dict(type='InfiniteSampler')),
        ...     train_cfg=dict(type=mmbatch.IterBasedTrainLoop, max_iters=5),
        ...     optim_wrapper=dict(optimizer=dict(type='SGD', lr=0.1)),
        ...     log_level='ERROR',
        ... )
        >>> model = runner.train()
        >>> runner.iter, runner.train_dataloader.position  # The plan's epoch and step.
        (5, (2, 1))
    """

    def __init__(
        self,
        runner: Runner,
        dataloader: Loader | dict[str, Any],
        max_iters: int,
        val_begin: int = 1,
        val_interval: int = 1000,
        dynamic_intervals: list[tuple[int, int]] | None = None,
        *,
        on_plan_change: Literal['error', 'next_epoch'] = 'error',
        swap: bool = True,
        image_cache_gb: float | None = None,
        recent_partners: bool = False,
    ) -> None:
        args = max_iters, val_begin, val_interval, dynamic_intervals
        speed = SpeedSettings(swap, image_cache_gb, recent_partners)
        super().__init__(runner, *args, on_plan_change=on_plan_change, speed=speed)

    def _train(self) -> None:
        self.begin_epoch()
        self._run_steps()
        self.runner.call_hook('after_train_epoch')

    def _run_steps(self) -> None:
        """Take the steps. The pass over the loader, and its workers, end when this returns."""
        loader = None
        while self._iter < self._max_iters and not self.stop_training:
            if loader is not self._loader:  # A hook may replace the loader at any step.
                loader, batches = self._loader, self._loader.take(endless=True)
            self.runner.model.train()
            batch = self._next_batch(batches)
            assert batch is not None
            self._train_step(*batch)
            del batch  # Validation may need its memory.
            self.validate_if_due()

    def update_schedules(self) -> None:
        self.schedules.update()

    def _progress(self) -> tuple[int, int]:
        return self._iter, self._max_iters

    def _replay_epoch_hooks(self, epoch: int, step: int) -> None:
        self.begin_epoch()  # To the hooks, the whole run is one epoch.
