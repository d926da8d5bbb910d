"""Saves a run into a checkpoint, and restores it from one.

MMEngine stores the weights, the optimiser and the schedulers. The rest of an exact resume is the
work of the list ``COMPONENTS``, whose state is stored under the checkpoint's key ``mmbatch``.

A resume has four stages. ``Runner.train`` fixes their order, so no hook priority changes it:

1. ``SaveAndRestoreHook.before_run`` chooses the file.
2. ``SaveAndRestoreHook.after_load_checkpoint`` keeps the ``mmbatch`` state for stage 4. It also
   refuses weights that don't fit the model, and removes the scheduler state that no longer fits
   the config, before MMEngine can load them.
3. MMEngine's ``Runner.resume`` loads the weights, the epoch and iteration numbers, the optimiser
   and the schedulers.
4. The train loop calls ``SaveAndRestoreHook.restore``, which loads each component in turn.

``SaveAndRestoreHook.save`` writes a checkpoint. ``hook.py``, which replaces MMEngine's
``CheckpointHook``, decides when to call it and removes old files.
"""

from __future__ import annotations

from contextlib import nullcontext
from pathlib import Path
from typing import TYPE_CHECKING, Any

from mmengine.hooks import Hook
from mmengine.runner import EpochBasedTrainLoop, Runner

from mmbatch.distributed import gather_object, on_rank_0
from mmbatch.engine.checkpoint.divergence import DivergenceCheck
from mmbatch.engine.checkpoint.manager import BEST, CheckpointManager, absolute
from mmbatch.engine.checkpoint.optimizers import consolidated_optimizers, optim_wrappers, zero_shard
from mmbatch.engine.checkpoint.rank_state import gather_rank_states, restore_rank_state
from mmbatch.engine.checkpoint.replay import preserve_training_state
from mmbatch.engine.checkpoint.weights import check_resumed_weights
from mmbatch.errors import InputError
from mmbatch.hosts.mmengine.checkpoints import move_step_counts_to_cpu
from mmbatch.hosts.mmengine.runner import is_resuming, unwrapped_model
from mmbatch.loading.loader import State

if TYPE_CHECKING:
    from mmbatch.engine.loops.train import PlannedLoop

#: The checkpoint's key for the state of all components.
KEY = 'mmbatch'


class Component:
    """A part of a run that MMEngine's own resume does not restore."""

    def __init__(self, loop: PlannedLoop) -> None:
        self.loop, self.runner = loop, loop.runner

    def state_dict(self, gather: bool) -> State:
        """Return the entries that this component adds to ``checkpoint[KEY]``.

        Args:
            gather: Whether all ranks make this call, so that rank 0 can collect their state.
        """
        return {}

    def load_state_dict(self, state: State) -> None:
        """Restore from the whole of ``checkpoint[KEY]``, which is empty if the key is missing."""


class LoaderState(Component):
    """The sampler's seeds and the list of damaged files."""

    def state_dict(self, gather: bool) -> State:
        return self.loop.dataloader.state_dict()

    def load_state_dict(self, state: State) -> None:
        # The loader stays at the start, where the hooks first saw it. HookReplay moves it on.
        if state:
            self.loop.dataloader.load_state_dict({**state, 'epoch': 0, 'step': 0}, strict=False)


class HookReplay(Component):
    """The loader's position, and what hooks did on the way there, such as a mode switch.

    It calls ``before_train``, and then ``before_train_epoch`` for each past epoch.
    """

    def state_dict(self, gather: bool) -> State:
        # A run whose first batch of an epoch fails is saved after that epoch's hooks.
        return {'epoch_begun': True} if self.loop.is_before_first_step_of_epoch() else {}

    def load_state_dict(self, state: State) -> None:
        loop = self.loop
        loop.begin_training()
        with preserve_training_state(self.runner), loop.attributes.watch_epoch_start():
            loop.seek(*_saved_position(loop, state), loop.iter)
            if state.get('epoch_begun'):
                loop.begin_epoch()


class ChangedAttributes(Component):
    """The attributes of hooks, modules and transforms that have changed during the run."""

    def state_dict(self, gather: bool) -> State:
        local = self.loop.attributes.collect()
        # Stored checkpoints have this key.
        return {'memory': gather_object(local) if gather else [local]}

    def load_state_dict(self, state: State) -> None:
        self.loop.attributes.restore(state.get('memory'))


class RankStates(Component):
    """Each rank's buffers, and its gradients that are accumulated but not yet applied."""

    def state_dict(self, gather: bool) -> State:
        return {'ranks': gather_rank_states(self.runner) if gather else []}

    def load_state_dict(self, state: State) -> None:
        restore_rank_state(self.runner, state.get('ranks', []))


class PlanChanges(Component):
    """Refuses a plan that differs from the saved one, or moves to a position in the new plan."""

    def state_dict(self, gather: bool) -> State:
        return {'epoch_length': len(self.loop.dataloader)}

    def load_state_dict(self, state: State) -> None:
        loader = self.loop.dataloader
        if not (state and (changes := loader.changes_since(state))):
            return
        message = f'The plan has changed since the checkpoint was saved:\n{changes}\n'
        if self.loop.on_plan_change == 'error':
            raise InputError(
                f'{message}Undo the change to go on exactly. To go on under the new plan, '
                'add --cfg-options train_cfg.on_plan_change=next_epoch'
            )
        self.runner.logger.warning(
            f'{message}The run takes its remaining steps under the new plan.'
        )
        (epoch, step), steps = _saved_position(self.loop, state), len(loader)
        if not isinstance(self.loop, EpochBasedTrainLoop):
            loader.seek(epoch + 1, 0)
        elif step:
            # Train on the same fraction of this epoch that was left under the old plan.
            loader.seek(epoch, min(step * steps // (state['epoch_length'] or steps), steps))


class OptimizerSettings(Component):
    """Applies the optimiser's and schedulers' settings that differ from the checkpoint's."""

    def state_dict(self, gather: bool) -> State:
        return {'settings': self.loop.schedules.settings()}

    def load_state_dict(self, state: State) -> None:
        if state:
            self.loop.schedules.restore_accumulation()
        self.loop.update_schedules()


class DueValidation(Component):
    """Runs a validation that was still due at the save, as hooks change their state around it."""

    def state_dict(self, gather: bool) -> State:
        return {'validated': self.loop.validated}

    def load_state_dict(self, state: State) -> None:
        loop = self.loop
        loop.validated = state.get('validated', True)
        # In the middle of an epoch, the epoch-based loop has no validation due.
        if not (isinstance(loop, EpochBasedTrainLoop) and _saved_position(loop, state)[1]):
            loop.validate_if_due()


#: The order of a restore. Each component relies on the ones above it.
COMPONENTS = (
    LoaderState,  # Hooks may read the loader, so its seeds come first.
    HookReplay,  # Hooks may replace the loader or a module, so the rest loads into the new ones.
    ChangedAttributes,
    RankStates,
    PlanChanges,  # The loader is now the one that was saved, so the plans can be compared.
    OptimizerSettings,  # It needs the gradients and the final position.
    DueValidation,  # It needs everything.
)


class SaveAndRestoreHook(Hook):
    """Saves and restores a run. A Runner has one.

    Attributes:
        manager: Knows which checkpoint files belong to the run.
        loop: mmbatch's train loop, which sets this attribute. Under another loop it is None, and
            checkpoints get no ``mmbatch`` state.
    """

    priority = 'LOWEST'  # It sees the optimiser and the checkpoint as other hooks have left them.
    replay_on_resume = False  # This hook is not replayed, and its attributes are not saved.

    def __init__(self, work_dir: str) -> None:
        self.manager = CheckpointManager(work_dir)
        self.loop: PlannedLoop | None = None
        self._divergence = DivergenceCheck()
        self._is_first_run, self._has_begun = True, False
        self._loaded: State = {}
        self._gathered: State = {}

    def before_run(self, runner: Runner) -> None:
        """Stage 1: choose the file, and record the run as the config built it."""
        if self._is_first_run:  # Runner.val and Runner.test call this too.
            self._is_first_run = False
            self._divergence.record_built(unwrapped_model(runner))
            self.manager.choose_checkpoint(runner)
        if self.loop and not self.loop.has_begun:
            self.loop.schedules.record_built()

    def after_load_checkpoint(self, runner: Runner, checkpoint: dict[str, Any]) -> None:
        """Stage 2: MMEngine has read the file, but has not yet loaded anything from it."""
        self.manager.record_loaded(checkpoint)
        self._loaded = _state_of(checkpoint)
        if is_resuming(runner) and not (self.loop.has_begun if self.loop else self._has_begun):
            check_resumed_weights(unwrapped_model(runner), checkpoint)
            if self.loop:
                self.loop.schedules.fit_checkpoint(checkpoint, self._loaded.get('settings'))

    def restore(self, loop: PlannedLoop) -> None:
        """Stage 4: load each component. A run at iteration 0, as after ``load_from``, is new."""
        state, self._loaded = self._loaded, {}
        if not loop.iter:
            return
        for wrapper in optim_wrappers(loop.runner).values():
            move_step_counts_to_cpu(zero_shard(wrapper) or wrapper.optimizer)
        for component in COMPONENTS:
            component(loop).load_state_dict(state)

    def before_train(self, runner: Runner) -> None:
        self._has_begun = True
        self._divergence.record_started(unwrapped_model(runner))

    def save(self, runner: Runner, path: str, series: str, options: dict[str, object]) -> None:
        """Write one checkpoint. All ranks must call this.

        Args:
            series: The ``filename_tmpl`` of the hook that may remove the file, ``BEST``, or empty.
            options: Arguments for ``Runner.save_checkpoint``.
        """
        path = absolute(path)
        self._divergence.check(runner, Path(path).name)
        # A best checkpoint is for evaluation, so it needs nothing from the other ranks.
        self._gathered = self._state_dict(gather=series != BEST)
        saves_optimizer = options.get('save_optimizer', True)
        try:
            with consolidated_optimizers(runner) if saves_optimizer else nullcontext():
                on_rank_0(
                    lambda: self.manager.write(runner, path, series, options),
                    f"Can't save {path}: {{}}. The earlier checkpoints are kept. Once there is "
                    'room and the folder can be written, go on with --resume.',
                )
        finally:
            self._gathered = {}

    def before_save_checkpoint(self, runner: Runner, checkpoint: dict[str, Any]) -> None:
        """Add the components' state. MMEngine calls this on rank 0 alone."""
        # Nothing is gathered if a script has called Runner.save_checkpoint itself.
        if state := self._gathered or self._state_dict(gather=False):
            checkpoint[KEY] = state

    def _state_dict(self, gather: bool) -> State:
        state: State = {}
        if self.loop:
            for component in COMPONENTS:
                state |= component(self.loop).state_dict(gather)
        return state


def _saved_position(loop: PlannedLoop, state: State) -> tuple[int, int]:
    """Return the plan's epoch and step at which the run continues."""
    if isinstance(loop, EpochBasedTrainLoop):
        return loop.epoch, state['step'] if state.get('epoch') == loop.epoch else 0
    if state:
        return state['epoch'], state['step']
    return divmod(loop.iter, len(loop.dataloader) or 1)


def _state_of(checkpoint: dict[str, Any]) -> State:
    """Return ``checkpoint[KEY]``, with the entries that the first release did not store."""
    if not (state := checkpoint.get(KEY)):
        return {}
    try:
        totals, meta = checkpoint['message_hub']['runtime_info'], checkpoint['meta']
        steps_left = totals['max_iters'] - meta['iter'] + state['step']
        epoch_length = steps_left // (totals['max_epochs'] - meta['epoch'])
    except (KeyError, ZeroDivisionError):
        epoch_length = None
    return {'epoch_length': epoch_length, 'world_size': len(state.get('ranks', ())) or 1, **state}
