"""MMEngine's two train loops on a ``PlannedLoader``, with exact resume."""

import signal
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from typing import Any

from mmengine import runner as stock
from mmengine.runner import BaseLoop, Runner
from torch import nn
from torch.utils.data import DataLoader

from mmbatch import compat
from mmbatch.context import BatchInfo
from mmbatch.engine.checkpoint.compute_clock import use_compute_clock
from mmbatch.engine.checkpoint.hook import save_now, use_safe_checkpoint_hooks
from mmbatch.engine.checkpoint.replay import hooks_to_replay, training_state_kept
from mmbatch.engine.checkpoint.run_state import RunStateHook
from mmbatch.engine.loops.damaged_files import count_damaged_files, list_damaged_files
from mmbatch.engine.loops.loader import can_be_planned, plan_evaluation, plan_training
from mmbatch.engine.loops.loss_check import LossCheckHook
from mmbatch.engine.loops.plan_log import PlanLogHook
from mmbatch.engine.loops.preemption import Preemption
from mmbatch.errors import InputError, check_choice
from mmbatch.hosts.mmengine.preprocessors import build_listed_augments
from mmbatch.hosts.mmengine.runner import run_seed, seeds_differ_by_rank, set_nominal_batch_size
from mmbatch.loading.loader import PlannedLoader
from mmbatch.loading.seeding import seed_process
from mmbatch.loading.speed_settings import SpeedSettings
from mmbatch.models.label_smoothing import smooth_once
from mmbatch.models.padding import fit_preprocessor
from mmbatch.plan.hashing import make_key
from mmbatch.registry import LOOPS

Loader = DataLoader | PlannedLoader


class PlannedLoop(BaseLoop):
    """Goes before one of MMEngine's train loops among a class's bases.

    It takes the options of ``SpeedSettings`` too.

    Args:
        on_plan_change: What a resume does if the dataset, the ratio or the global batch size has
            changed: ``'error'``, or ``'next_epoch'`` to start the new plan from there.

    Attributes:
        batch_info: The batch in training.
    """

    _epoch: int
    _iter: int
    _max_iters: int
    _loader: PlannedLoader
    _built: Loader
    batch_info: BatchInfo

    def __new__(cls, runner: Runner, dataloader: Any, *args: Any, **kwargs: Any) -> Any:
        """Gives MMEngine's own loop if the loader, once built, can't be planned."""
        if not isinstance(runner, Runner):
            raise InputError(
                f"mmbatch's loops need MMEngine's Runner, but this is a {type(runner).__name__}. "
                "Set train_cfg.type to MMEngine's own loop."
            )
        if isinstance(dataloader, dict):
            dataloader = runner.build_dataloader(
                dataloader, runner.seed, seeds_differ_by_rank(runner)
            )
        if can_be_planned(dataloader):
            loop = super().__new__(cls)
            loop._built = dataloader
            return loop
        own = next(base for base in cls.__mro__ if base.__module__.startswith('mmengine.'))
        runner.logger.warning(
            f"The train loader doesn't batch a dataset's indices, so MMEngine's own {own.__name__} "
            'trains on it. A resume is not exact.'
        )
        kwargs.pop('on_plan_change', None)
        SpeedSettings.taken_from(kwargs)
        return own(runner, dataloader, *args, **kwargs)

    def __init__(
        self,
        runner: Runner,
        dataloader: object,
        *args: Any,
        on_plan_change: str = 'error',
        **kwargs: Any,
    ) -> None:
        choice = check_choice('on_plan_change', on_plan_change, ('error', 'next_epoch'))
        self._state = RunStateHook(runner, allow_changes=choice != 'error')
        self._preemption = Preemption()
        self._epochs_begun = 0
        self._speedups = SpeedSettings.taken_from(kwargs)
        super().__init__(runner, self.__dict__.pop('_built'), *args, **kwargs)
        runner.register_hook(self._state)
        runner.register_hook(PlanLogHook())
        runner.register_hook(LossCheckHook())
        use_safe_checkpoint_hooks(runner)
        self._plan_epochs = self.max_iters // (len(self._loader) or 1) or 1
        if (plan := self._loader.sampler).scales:
            plan.offer_epochs(self._plan_epochs)
            if plan.growth:
                use_compute_clock(runner, self._state.schedules.spend)
            epochs = -(-self.max_iters // plan.steps)
            set_nominal_batch_size(runner, plan.mean_batch_size(epochs or 1))

    @property
    def dataloader(self) -> PlannedLoader:
        """A loader that a hook assigns is planned too, and takes over the seeds and position."""
        return self._loader

    @dataloader.setter
    def dataloader(self, loader: Loader) -> None:
        planned = plan_training(loader, run_seed(self.runner), self._speedups)
        if hasattr(self, '_loader'):
            planned.sampler.offer_epochs(self._plan_epochs)
            planned.sampler.set_seeds(self._loader.sampler.seeds)
            planned.seek(*self._loader.position)
            planned.damaged = self._loader.damaged
        build_listed_augments(self.runner.model)
        fit_preprocessor(self.runner.model, planned.sampler.scales)
        smooth_once(self.runner.model, planned.collate_fn)
        self._loader = planned

    def seek(self, epoch: int, step: int, iteration: int) -> None:
        """Go on to a step of the plan's ``epoch`` without training, with all switches in force."""
        self._iter = iteration
        self._catch_up(epoch, step)
        self._loader.seek(epoch, step)

    def begin_epoch(self) -> None:
        """Call the hooks that begin this loop's epoch, unless they have been."""
        if self._epochs_begun <= self._epoch:
            position = self._loader.position
            self._enter_epoch()
            with self._state.memory.switching(self.runner):
                self.runner.call_hook('before_train_epoch')
            self._loader.seek(*position)  # One of them sets the sampler's epoch to the Runner's.

    def enter_step(self, batch_info: BatchInfo) -> None:
        """Number the step as the Runner does, and seed the generators for it."""
        run = {'seed': run_seed(self.runner), 'iteration': self._iter, 'rank': self.runner.rank}
        batch_info.step = replace(batch_info.step, **run)  # type: ignore[arg-type]
        self.batch_info = batch_info
        self._seed('step', self._iter)

    def _catch_up(self, epoch: int, step: int) -> None:
        self.begin_epoch()

    def _enter_epoch(self) -> None:
        self._epochs_begun = self._epoch + 1
        self.runner.message_hub.update_info('epoch', self._epoch)
        self._seed('epoch', self._epoch)

    @contextmanager
    def _running(self) -> Iterator[None]:
        runner = self.runner
        compat.reduce_unused_parameters(runner.model)
        use_safe_checkpoint_hooks(runner)
        plan_evaluation(runner.val_loop)
        self._state.take_up(runner)
        # Fingerprinting the data takes seconds, and a save after a SIGTERM may not have them.
        self._loader.state_dict()
        with self._preemption.listening():
            try:
                with self._state.memory.starting(runner):
                    runner.call_hook('before_train')
                yield
                list_damaged_files(runner)
                runner.call_hook('after_train')
            finally:
                self._loader.stop_workers()

    def _go_on_from(self, epoch: int, step: int) -> bool:
        """Returns whether the plan has changed."""
        with training_state_kept(self.runner), self._state.memory.switching(self.runner):
            self.seek(epoch, step, self._iter)
        return self._state.restore(self.runner)

    def _train_step(self, batch_info: BatchInfo, *arguments: object) -> None:
        self._state.validated = False
        self._preemption.begin_step(
            not self._loader.damaged.files.keys() >= set(batch_info.damaged)
        )
        self.enter_step(batch_info)
        self.run_iter(*arguments)
        batch_info.settle()
        has_news, must_stop = self._preemption.end_step()
        if has_news:
            count_damaged_files(self.runner, batch_info.damaged)
        if must_stop:
            path = save_now(self.runner)
            self.runner.logger.warning(f'Stopped by SIGTERM. Saved {path}; go on with --resume.')
            raise SystemExit(128 + signal.SIGTERM)

    def _validate_if_due(self, done: int, last: int) -> None:
        """Also repeats a validation that a resumed run missed, as hooks change state around it."""
        self._decide_current_val_interval()
        due = done >= self.val_begin and (done % self.val_interval == 0 or done == last)
        if due and not self._state.validated and self.runner.val_loop is not None:
            self._state.validated = True
            self._seed('validation', done)
            self.runner.val_loop.run()

    def _seed(self, purpose: str, number: int) -> None:
        # The Runner's seed differs by rank only under diff_rank_seed, and so does this one.
        seed_process(make_key(self.runner.seed, 'loop', purpose, number))


@LOOPS.register_module()
class EpochBasedTrainLoop(PlannedLoop, stock.EpochBasedTrainLoop):
    """Takes the arguments of MMEngine's loop, and ``on_plan_change``."""

    def run(self) -> nn.Module:
        with self._running():
            if self._iter:
                stored_epoch, step = self._state.position or (self._epoch, 0)
                step *= stored_epoch == self._epoch
                if self._go_on_from(self._epoch, step) and step:
                    # The new plan gives the part of this epoch that the old one had left.
                    steps = len(self._loader)
                    part = step * steps // (self._state.epoch_length or steps)
                    self._loader.seek(self._epoch, min(part, steps))
                self._recount_iters()
                if not step:
                    self._validate_if_due(self._epoch, self._max_epochs)
            while self._epoch < self._max_epochs and not self.stop_training:
                self.run_epoch()
                self._validate_if_due(self._epoch, self._max_epochs)
        return self.runner.model

    def run_epoch(self) -> None:
        if self._epochs_begun <= self._epoch:
            self._loader.seek(self._epoch, 0)
        self.begin_epoch()
        self._recount_iters()
        self.runner.model.train()
        for batch_info, data_batch in self._loader.take():
            self._train_step(batch_info, batch_info.step.step, data_batch)
        self._seed('epoch end', self._epoch)
        self.runner.call_hook('after_train_epoch')
        self._epoch += 1

    def _catch_up(self, epoch: int, step: int) -> None:
        hooks = hooks_to_replay(self.runner)
        for past in range(self._epochs_begun, epoch if hooks else 0):
            self._epoch = past
            self._enter_epoch()
            for hook in hooks:
                hook.before_train_epoch(self.runner)
        self._epoch = epoch
        if step:
            self.begin_epoch()

    def _recount_iters(self) -> None:
        """Keep the total and the schedules true when the length of an epoch changes."""
        steps, step = len(self._loader), self._loader.position[1]
        left = max((self._max_epochs - self._epoch) * steps - step, 0)
        if self._iter + left != self._max_iters:
            self._max_iters = self._iter + left
            runner = self.runner
            runner.message_hub.update_info('max_iters', self._max_iters)
            runner.optim_wrapper.initialize_count_status(runner.model, self._iter, self._max_iters)
        self._state.schedules.follow(self.runner, self._epoch * steps + step)


@LOOPS.register_module()
class IterBasedTrainLoop(PlannedLoop, stock.IterBasedTrainLoop):
    """Takes the arguments of MMEngine's loop, and ``on_plan_change``.

    The plan's epochs follow each other without a pause, and schedules count in them.
    """

    def run(self) -> nn.Module:
        with self._running():
            if self._iter:
                epoch, step = self._state.position or divmod(self._iter, len(self._loader) or 1)
                if self._go_on_from(epoch, step):
                    self._loader.seek(epoch + 1, 0)
                self._state.schedules.follow(self.runner)
                self._validate_if_due(self._iter, self._max_iters)
            self.begin_epoch()
            self._run_steps()
            self.runner.call_hook('after_train_epoch')
        return self.runner.model

    def _run_steps(self) -> None:
        loader = None
        while self._iter < self._max_iters and not self.stop_training:
            if loader is not self._loader:
                loader, batches = self._loader, self._loader.take(endless=True)
            self.runner.model.train()
            self._train_step(*next(batches))
            self._validate_if_due(self._iter, self._max_iters)
