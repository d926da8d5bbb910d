"""The plan's state in a checkpoint: writing it, and going on from it."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from mmengine.hooks import Hook
from mmengine.runner import Runner

from mmbatch.engine.resume.rank_state import RankState, gather_rank_states, restore_rank_state
from mmbatch.errors import InputError
from mmbatch.loading.loader import State
from mmbatch.samplers.state import check_version

#: The checkpoint's key.
KEY = 'mmbatch'


class RunStateHook(Hook):
    """Adds the loader's state to each checkpoint, and keeps that of a checkpoint that is loaded.

    Attributes:
        validated: Whether any validation that is due at this position has begun.
        position: That of the checkpoint that the run resumes, if it has one.
    """

    priority = 'LOWEST'

    def __init__(self, allow_changes: bool) -> None:
        self.allow_changes = allow_changes
        self.validated = True
        self.position: tuple[int, int] | None = None
        self._loaded: State | None = None
        self._ranks: list[RankState] = []

    @contextmanager
    def gathering(self, runner: Runner) -> Iterator[None]:
        """Wraps a save that all ranks take part in. Hooks see a save on rank 0 alone."""
        self._ranks = gather_rank_states(runner)
        try:
            yield
        finally:
            self._ranks = []

    def before_save_checkpoint(self, runner: Runner, checkpoint: dict[str, Any]) -> None:
        state = runner.train_dataloader.state_dict()
        checkpoint[KEY] = {**state, 'validated': self.validated, 'ranks': self._ranks}

    def after_load_checkpoint(self, runner: Runner, checkpoint: dict[str, Any]) -> None:
        self._loaded = checkpoint.get(KEY)

    def take_up(self, runner: Runner) -> None:
        """Read the loaded state. A checkpoint that only gave its weights starts a new plan."""
        if not runner.iter:
            self._loaded = None
        if (state := self._loaded) is not None:
            check_version(state)
            runner.train_dataloader.sampler.set_seeds(state['seeds'])
            runner.train_dataloader.damaged.restore(state.get('damaged', {}))
            self.position, self.validated = (state['epoch'], state['step']), state['validated']

    def restore(self, runner: Runner) -> bool:
        """Call once past switches are in force. Returns whether the plan has changed, if it may."""
        state, self._loaded = self._loaded, None
        if state is None:
            return False
        restore_rank_state(runner, state['ranks'])
        if not (changes := runner.train_dataloader.changes_since(state)):
            return False
        message = f'The plan has changed since the checkpoint was saved:\n{changes}\n'
        if not self.allow_changes:
            raise InputError(
                f'{message}Undo the change to go on exactly. To start the new plan from the next '
                'epoch, add --cfg-options train_cfg.on_plan_change=next_epoch'
            )
        runner.logger.warning(f'{message}The new plan starts from the next epoch.')
        return True
