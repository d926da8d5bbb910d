"""The plan's state in a checkpoint: writing it, and going on from it."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from mmengine import dist
from mmengine.hooks import Hook
from mmengine.runner import Runner

from mmbatch import compat
from mmbatch.engine.checkpoint.attributes import Memories, Memory
from mmbatch.engine.checkpoint.optimizers import optim_wrappers, own_share
from mmbatch.engine.checkpoint.rank_state import RankState, gather_rank_states, restore_rank_state
from mmbatch.engine.checkpoint.schedules import Schedules
from mmbatch.errors import InputError
from mmbatch.hosts.mmengine.runner import is_resuming
from mmbatch.loading.loader import State
from mmbatch.samplers.state import check_version

#: The checkpoint's key.
KEY = 'mmbatch'


class RunStateHook(Hook):
    """Adds the loader's state to each checkpoint, and keeps that of a checkpoint that is loaded.

    Attributes:
        validated: Whether any validation that is due at this position has begun.
        position: That of the checkpoint that the run resumes, if it has one.
        epoch_length: The steps in that checkpoint's epoch, if it tells.
    """

    priority = 'LOWEST'

    def __init__(self, runner: Runner, allow_changes: bool) -> None:
        self.schedules, self.memory = Schedules(runner), Memory()
        self.epoch_length: int | None = None
        self.allow_changes = allow_changes
        self.validated = True
        self.position: tuple[int, int] | None = None
        self._loaded: State | None = None
        self._ranks: list[RankState] = []
        self._memories: list[Memories] = []
        self._has_begun = False

    @contextmanager
    def gathering(self, runner: Runner) -> Iterator[None]:
        """Wraps a save that all ranks take part in. Hooks see a save on rank 0 alone."""
        self._ranks = gather_rank_states(runner)
        self._memories = dist.gather_object(self.memory.collect(runner)) or []
        try:
            yield
        finally:
            self._ranks, self._memories = [], []

    def before_run(self, runner: Runner) -> None:
        if not self._has_begun:
            self.schedules.note_start(runner)

    def before_save_checkpoint(self, runner: Runner, checkpoint: dict[str, Any]) -> None:
        state = runner.train_dataloader.state_dict()
        checkpoint[KEY] = {
            **state,
            'validated': self.validated,
            'ranks': self._ranks,
            'epoch_length': len(runner.train_dataloader),
            'settings': self.schedules.state_dict(runner),
            'memory': self._memories or [self.memory.collect(runner)],
        }

    def after_load_checkpoint(self, runner: Runner, checkpoint: dict[str, Any]) -> None:
        self._loaded = checkpoint.get(KEY)
        if is_resuming(runner) and not self._has_begun:
            state = self._loaded or {}
            self.schedules.prepare(runner, checkpoint, state.get('settings'))
            self.epoch_length = state.get('epoch_length') or _epoch_length(checkpoint)

    def take_up(self, runner: Runner) -> None:
        """Read the loaded state. A checkpoint that only gave its weights starts a new plan."""
        self._has_begun = True
        if not runner.iter:
            self._loaded = None
        for wrapper in optim_wrappers(runner).values():
            compat.return_step_counts(own_share(wrapper) or wrapper.optimizer)
        if (state := self._loaded) is not None:
            check_version(state)
            runner.train_dataloader.sampler.set_seeds(state['seeds'])
            runner.train_dataloader.damaged.restore(state.get('damaged', {}))
            self.position, self.validated = (state['epoch'], state['step']), state['validated']

    def restore(self, runner: Runner) -> bool:
        """Call once past switches are in force. Returns whether the plan has changed, if it may."""
        state, self._loaded = self._loaded, None
        self.memory.restore(runner, (state or {}).get('memory'))
        if state is None:
            return False
        restore_rank_state(runner, state['ranks'])
        self.schedules.restore_accumulation(runner)
        if not (changes := runner.train_dataloader.changes_since(state)):
            return False
        message = f'The plan has changed since the checkpoint was saved:\n{changes}\n'
        if not self.allow_changes:
            raise InputError(
                f'{message}Undo the change to go on exactly. To go on under the new plan, '
                'add --cfg-options train_cfg.on_plan_change=next_epoch'
            )
        runner.logger.warning(f'{message}The run takes its remaining steps under the new plan.')
        return True


def _epoch_length(checkpoint: dict[str, Any]) -> int | None:
    """For a checkpoint that lacks it: the steps that were left, over the epochs left."""
    try:
        totals, meta = checkpoint['message_hub']['runtime_info'], checkpoint['meta']
        left = totals['max_iters'] - meta['iter'] + checkpoint[KEY]['step']
        return left // (totals['max_epochs'] - meta['epoch'])
    except (KeyError, ZeroDivisionError):
        return None
