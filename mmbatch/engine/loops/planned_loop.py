"""What the two train loops share: the loader, the position in the plan, seeds and resuming."""

import signal
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch
from mmengine.device import get_device
from mmengine.runner import BaseLoop, Runner

from mmbatch import compat
from mmbatch.context import PLAN_EPOCH, runner_seed
from mmbatch.engine.loops.feed import Feed
from mmbatch.engine.loops.loader import plan_evaluation, plan_training
from mmbatch.engine.loops.model_parts import resizing_modules
from mmbatch.engine.loops.plan_log import PlanLogHook
from mmbatch.engine.resume.preemption import Preemption, protect_workers
from mmbatch.engine.resume.rank_state import restore_rank_state
from mmbatch.engine.resume.run_state import RunStateHook
from mmbatch.engine.resume.saving import safe_saves, save_now
from mmbatch.errors import InputError, check_choice
from mmbatch.loading.seeding import seed_host
from mmbatch.plan.hashing import make_key
from mmbatch.samplers.multi_scale import MultiScaleSampler
from mmbatch.samplers.planned_batch import PlannedBatch


def check_runner(runner: Any) -> None:
    if not isinstance(runner, Runner):
        raise InputError(
            f"mmbatch's loops need MMEngine's Runner, but this is a {type(runner).__name__}. Set "
            "train_cfg.type to MMEngine's own loop."
        )


class PlannedLoop(BaseLoop):
    """Goes before one of MMEngine's train loops among a class's bases.

    Attributes:
        position: The plan's epoch, and the batches of it that the loop has taken.
        batch: The indices and scale of the batch in training.
        validated: Whether any validation that is due at this position has begun.
    """

    _epoch: int
    _iter: int
    _max_iters: int
    _loader: Any = None
    batch: PlannedBatch

    def __init__(self, runner: Any, *args: Any, on_plan_change: str, **kwargs: Any) -> None:
        check_runner(runner)
        self.on_plan_change = check_choice(
            'on_plan_change', on_plan_change, ('error', 'next_epoch')
        )
        self.position = (0, 0)
        self.validated = True
        self._device = get_device()
        self._preemption = Preemption()
        super().__init__(runner, *args, **kwargs)
        self._state = RunStateHook(self)
        runner.register_hook(self._state)
        runner.register_hook(PlanLogHook(self))
        if isinstance(plan := self.feed.plan, MultiScaleSampler):
            # auto_scale_lr reads the batch size here, and nothing else does once the loop is built.
            epochs = -(-self.max_iters // plan.steps)
            given = runner._train_dataloader
            given = given if isinstance(given, dict) else {}
            runner._train_dataloader = {**given, 'batch_size': plan.mean_batch_size(epochs or 1)}

    @property
    def dataloader(self) -> Any:
        """The loader. One that a hook assigns is checked too, and keeps the seed."""
        return self._loader

    @dataloader.setter
    def dataloader(self, loader: Any) -> None:
        loader = self._planned(loader, self.runner)
        protect_workers(loader)
        if self._loader is not None:
            loader.batch_sampler.plan.set_seeds(self.feed.plan.seeds)
            loader.batch_sampler.epoch = self.feed.epoch
        self._loader = loader

    @property
    def feed(self) -> Feed:
        return self._loader.batch_sampler

    @staticmethod
    def _planned(loader: Any, runner: Any) -> Any:
        return plan_training(loader, runner_seed(runner), bool(resizing_modules(runner.model)))

    @contextmanager
    def _running(self) -> Iterator[dict[str, Any] | None]:
        """Wraps a run, and gives the state of the checkpoint that it resumes."""
        runner = self.runner
        compat.reduce_unused_parameters(runner.model)
        plan_evaluation(runner.val_loop)
        protect_workers(getattr(runner.val_loop, 'dataloader', None))
        if (state := self._state.take_loaded()) is not None:
            self.feed.plan.set_seeds(state['seeds'])
            self.position, self.validated = (state['epoch'], state['step']), state['validated']
        with self._preemption.listening(), safe_saves(runner, self._state.gathering):
            try:
                runner.call_hook('before_train')
                yield state
                runner.call_hook('after_train')
            finally:
                # Left to the garbage collector, persistent workers take 5 s each to stop.
                self._loader._iterator = None

    def _restore_ranks(self, state: dict[str, Any] | None) -> None:
        if state is not None:
            restore_rank_state(self.runner, state.pop('ranks'))

    def _batches(self, endless: bool) -> Iterator[tuple[int, Any]]:
        """The steps and the data from ``position`` on."""
        sent = self.feed.request(*self.position, endless)
        for data_batch in self._loader:
            step, self.batch = sent.popleft()
            self.position = (self.batch.epoch, step + 1)
            yield step, data_batch

    def begin_epoch(self) -> None:
        self._seed('epoch', self._epoch)
        self.runner.call_hook('before_train_epoch')

    def enter_step(self) -> None:
        """Announce the epoch of ``batch``, and seed the generators for this iteration."""
        self.feed.epoch = self.batch.epoch
        # Not through update_info, which would list the key in checkpoints.
        self.runner.message_hub.runtime_info[PLAN_EPOCH] = self.batch.epoch
        self._seed('step', self._iter)

    def _train_step(self, *arguments: Any) -> None:
        self.validated = False
        self._preemption.begin_step()
        self.enter_step()
        self.run_iter(*arguments)
        if self._preemption.must_stop():
            path = save_now(self.runner, self._state.gathering)
            self.runner.logger.warning(f'Stopped by SIGTERM. Saved {path}; go on with --resume.')
            raise SystemExit(128 + signal.SIGTERM)

    def _validate_if_due(self, done: int, last: int) -> None:
        """Also repeats a validation that a resumed run missed, as hooks change state around it."""
        self._decide_current_val_interval()
        due = done >= self.val_begin and (done % self.val_interval == 0 or done == last)
        if due and not self.validated and self.runner.val_loop is not None:
            self.validated = True
            self._seed('validation', done)
            self.runner.val_loop.run()

    def _seed(self, purpose: str, number: int) -> None:
        # The Runner's seed differs by rank only under diff_rank_seed, and so does this one.
        key = make_key(self.runner.seed, 'loop', purpose, number)
        seed_host(key)
        if self._device != 'cpu':
            getattr(torch, self._device).manual_seed(key >> 1)
