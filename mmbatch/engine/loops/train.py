"""MMEngine's two train loops, with planned batches and exact resume."""

from contextlib import nullcontext
from typing import Any

from mmengine import runner as stock
from torch import nn

from mmbatch.engine.loops.loader import changed_loader
from mmbatch.engine.loops.planned_loop import PlannedLoop, check_runner
from mmbatch.engine.resume.replay import hooks_to_replay, training_state_kept
from mmbatch.engine.resume.run_state import plan_has_changed
from mmbatch.registry import LOOPS


@LOOPS.register_module()
class EpochBasedTrainLoop(PlannedLoop, stock.EpochBasedTrainLoop):
    """Takes the arguments of MMEngine's loop, and one more.

    Args:
        on_plan_change: What a resume does if the dataset, the ratio or the global batch size has
            changed: ``'error'``, or ``'next_epoch'`` to start the new plan from there.
    """

    def __init__(
        self, runner: Any, dataloader: Any, *args: Any, on_plan_change: str = 'error', **kwargs: Any
    ) -> None:
        super().__init__(runner, dataloader, *args, on_plan_change=on_plan_change, **kwargs)

    def run(self) -> nn.Module:
        with self._running() as state:
            if self._iter:
                self._resume(state)
            while self._epoch < self._max_epochs and not self.stop_training:
                self.run_epoch()
                self._validate_if_due(self._epoch, self._max_epochs)
        return self.runner.model

    def run_epoch(self) -> None:
        if not self.position[1]:
            self.position = (self._epoch, 0)
            self.begin_epoch()
        self._recount_iters()
        self.runner.model.train()
        for step, data_batch in self._batches(endless=False):
            self._train_step(step, data_batch)
        self._seed('epoch end', self._epoch)
        self.runner.call_hook('after_train_epoch')
        self._epoch += 1
        self.position = (self._epoch, 0)

    def _resume(self, state: dict[str, Any] | None) -> None:
        epoch = self._epoch
        step = self.position[1] if state and state['epoch'] == epoch else 0
        with training_state_kept(self.runner):
            hooks = hooks_to_replay(self.runner)
            for self._epoch in range(epoch if hooks else 0):
                self.runner.message_hub.update_info('epoch', self._epoch)
                self._seed('epoch', self._epoch)
                for hook in hooks:
                    hook.before_train_epoch(self.runner)
            self._epoch = epoch
            if step:
                self.begin_epoch()
        self._restore_ranks(state)
        if state and plan_has_changed(self, state) and step:
            # An epoch with no steps left still ends as usual, for schedulers and validation.
            step = len(self.feed)
        self.position = (epoch, step)
        if not step:
            self._validate_if_due(epoch, self._max_epochs)

    def _recount_iters(self) -> None:
        """Keep the total true when a switch or a new plan changes the length of an epoch."""
        left = (self._max_epochs - self._epoch) * len(self.feed) - self.position[1]
        if self._iter + left != self._max_iters:
            self._max_iters = self._iter + left
            runner = self.runner
            runner.message_hub.update_info('max_iters', self._max_iters)
            runner.optim_wrapper.initialize_count_status(runner.model, self._iter, self._max_iters)


@LOOPS.register_module()
class IterBasedTrainLoop(PlannedLoop, stock.IterBasedTrainLoop):
    """Takes the arguments of MMEngine's loop, and ``on_plan_change`` as ``EpochBasedTrainLoop``.

    The plan's epochs follow each other without a pause, and schedules count in them.
    """

    def __init__(
        self, runner: Any, dataloader: Any, *args: Any, on_plan_change: str = 'error', **kwargs: Any
    ) -> None:
        check_runner(runner)
        if isinstance(dataloader, dict):
            diff_rank_seed = runner._randomness_cfg.get('diff_rank_seed', False)
            dataloader = runner.build_dataloader(dataloader, runner.seed, diff_rank_seed)
        # MMEngine's loop starts its loader at once. Workers would load batches that a resume skips.
        loader = self._planned(dataloader, runner)
        idle = changed_loader(loader, num_workers=0, persistent_workers=False, timeout=0)
        super().__init__(runner, idle, *args, on_plan_change=on_plan_change, **kwargs)
        del self.dataloader_iterator
        self.dataloader = loader

    def run(self) -> nn.Module:
        with self._running() as state:
            if state is None:
                self.position = divmod(self._iter, max(len(self.feed), 1))
            with training_state_kept(self.runner) if self._iter else nullcontext():
                self.begin_epoch()
            self._restore_ranks(state)
            if state and plan_has_changed(self, state):
                self.position = (state['epoch'] + 1, 0)
            self._validate_if_due(self._iter, self._max_iters)
            self._run_steps()
            self.runner.call_hook('after_train_epoch')
        return self.runner.model

    def _run_steps(self) -> None:
        loader = None
        while self._iter < self._max_iters and not self.stop_training:
            if loader is not self.dataloader:
                loader, batches = self.dataloader, self._batches(endless=True)
            self.runner.model.train()
            self._train_step(next(batches)[1])
            self._validate_if_due(self._iter, self._max_iters)
