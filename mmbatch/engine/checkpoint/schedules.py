"""Applies or refuses the optimiser's and schedulers' settings that differ from a checkpoint's.

Left alone, MMEngine would overwrite the config's settings with the saved ones, and say nothing.
"""

from collections.abc import Iterable, Mapping
from typing import Any, TypedDict

from mmengine.optim import OptimWrapper
from mmengine.runner import Runner

from mmbatch.engine.checkpoint.optimizers import optim_wrappers
from mmbatch.engine.checkpoint.reading import read_config_values
from mmbatch.engine.checkpoint.rescheduling import Group, OptimizerSchedule
from mmbatch.engine.checkpoint.settings import (
    Settings,
    changed_names,
    flatten_settings,
    format_changes,
    schedulers_of,
)
from mmbatch.errors import InputError
from mmbatch.hosts.mmengine.runner import backward_passes

#: The name under which checkpoints store the scaled learning rate.
_SCALED_LR = 'the rate after auto_scale_lr'
#: The flags of an optimiser that don't change the layout of its state.
_STATELESS_FLAGS = ('nesterov', 'foreach', 'maximize')


class SavedSettings(TypedDict):
    """A checkpoint's ``settings``.

    The last two entries are dicts by the optimiser's name. A single optimiser has the name ''.
    """

    optim_wrapper: Settings
    param_scheduler: dict[str, list[Settings]]
    backward_passes: dict[str, int]


class Schedules:
    """The settings of all of a run's optimisers and schedulers.

    Create it before the Runner builds them, while it still holds their configs.
    """

    def __init__(self, runner: Runner) -> None:
        self._runner = runner
        self._settings = _optimizer_settings(runner.optim_wrapper, runner.auto_scale_lr)
        self._configs = runner.param_schedulers
        self._schedules: dict[str, OptimizerSchedule] = {}
        self._saved_passes: dict[str, int] = {}
        self._gradient_factor = 1.0

    def record_built(self) -> None:
        """Record the optimisers and schedulers as built, before a checkpoint is loaded."""
        runner = self._runner
        self._schedules = {
            name: OptimizerSchedule(runner, name, wrapper, schedulers_of(self._configs, name))
            for name, wrapper in optim_wrappers(runner).items()
        }
        if self._schedules and self._settings.get('auto_scale_lr.enable'):
            first_group = next(iter(self._schedules.values())).built[0]
            self._settings[_SCALED_LR] = float(_initial_value(first_group, 'lr'))

    def settings(self) -> SavedSettings:
        """Return the settings to store in a checkpoint."""
        wrappers = optim_wrappers(self._runner)
        return {
            'optim_wrapper': self._settings,
            'param_scheduler': {name: one.settings for name, one in self._schedules.items()},
            'backward_passes': {n: backward_passes(w) for n, w in wrappers.items()},
        }

    def fit_checkpoint(self, checkpoint: dict[str, Any], stored: SavedSettings | None) -> None:
        """Remove from ``checkpoint`` the state that doesn't fit the config, or refuse the config.

        Args:
            stored: The checkpoint's settings. If None, they are read from its config's text.
        """
        logger = self._runner.logger
        if not self._schedules or not (meta := checkpoint.get('meta', {})).get('iter'):
            return
        stored = stored or self._from_config(meta.get('cfg', ''))
        before, now = stored['optim_wrapper'], self._settings
        names = changed_names(before, now)
        self._saved_passes = stored['backward_passes']
        self._gradient_factor = _pending_gradient_factor(before, now, meta['iter'])
        if 'optimizer' not in checkpoint:
            logger.warning("The checkpoint holds no optimiser's state, so the resume is not exact.")
        states = {}
        for name, schedule in self._schedules.items():
            saved = checkpoint.get('optimizer')
            if saved is not None:
                saved = saved.get(name, {}) if name else saved
                _check_state_fits(schedule, saved.get('param_groups', []), before, now)
                schedule.mark_changed(_changed_options(schedule, saved['param_groups'], names))
                if any('loss_scale' in setting for setting in names):
                    saved.pop('loss_scaler', None)
            old = schedulers_of(checkpoint.get('param_schedulers') if saved else None, name)
            states[name] = schedule.match_states(stored['param_scheduler'].get(name), old, meta)
        checkpoint['param_schedulers'] = states.get('', states)
        if listed := [name for name in names if name != _SCALED_LR or name in before]:
            logger.info(f'These settings apply from here on:{format_changes(before, now, listed)}')

    def restore_accumulation(self) -> None:
        """Restore the counts of backward passes, and rescale the gradients that were restored."""
        for name, wrapper in optim_wrappers(self._runner).items():
            # MMEngine restores the count of a single optimiser only.
            if name and name in self._saved_passes:
                wrapper.initialize_count_status(self._runner.model, self._saved_passes[name], -1)
            if self._gradient_factor != 1:
                _scale_gradients(wrapper, self._gradient_factor)

    def update(self, progress: int | None = None) -> None:
        """Recompute each schedule that no longer fits the config or the run's length.

        Args:
            progress: In an epoch-based run, the number of steps so far if every epoch had had the
                length of the present one.
        """
        for schedule in self._schedules.values():
            schedule.update(progress)

    def advance_by_compute(self, iteration: int) -> None:
        """With growing sizes, step the schedulers to the compute spent in ``iteration`` steps."""
        for schedule in self._schedules.values():
            schedule.advance_by_compute(iteration)

    def _from_config(self, text: str) -> SavedSettings:
        config = read_config_values(text)
        if 'optim_wrapper' not in config:
            self._runner.logger.warning(
                "The checkpoint doesn't record its optimiser's settings, so the run keeps the "
                "saved values and ignores the config's."
            )
            return {**self.settings(), 'backward_passes': {}}
        schedulers, scaling = config.get('param_scheduler'), config.get('auto_scale_lr')
        return {
            'optim_wrapper': _optimizer_settings(config['optim_wrapper'], scaling),
            'param_scheduler': {
                name: [flatten_settings(one) for one in schedulers_of(schedulers, name)]
                for name in self._schedules
            },
            'backward_passes': {},
        }


def _optimizer_settings(wrapper: object, scaling: object) -> Settings:
    return flatten_settings(wrapper, 'optim_wrapper') | flatten_settings(scaling, 'auto_scale_lr')


def _initial_value(group: Group, option: str) -> Any:
    return group.get(f'initial_{option}', group.get(option))


def _changed_options(
    schedule: OptimizerSchedule, saved: list[Group], names: Iterable[str]
) -> set[str]:
    """Return the options that a changed setting affects, and not those that a hook changed."""
    options = set()
    for name in names:
        options.add(name.rpartition('.')[2])
        if 'paramwise_cfg' in name or 'constructor' in name or 'auto_scale_lr' in name:
            options |= {'lr', 'weight_decay'}
    return {
        option
        for option in options
        for old, new in zip(saved, schedule.built, strict=False)
        if _initial_value(old, option) != _initial_value(new, option)
    }


def _check_state_fits(
    schedule: OptimizerSchedule, saved: list[Group], before: Settings, now: Settings
) -> None:
    """Refuse the changes under which the saved moments are missing or mean something else."""
    names, optimizer = changed_names(before, now), schedule.wrapper.optimizer
    sizes = [[len(group['params']) for group in found] for found in (saved, optimizer.param_groups)]
    refused = []
    for name in names:
        owner, _, option = name.rpartition('.')
        if not owner.endswith('.optimizer'):
            continue
        if option in ('type', 'optimizer_type'):
            refused.append(name)
        elif saved and option not in _STATELESS_FLAGS:
            old, new = _initial_value(saved[0], option), _initial_value(schedule.built[0], option)
            is_flag = isinstance(old, (bool, str)) or isinstance(new, (bool, str))
            # Of torch's optimisers, only SGD makes a missing momentum buffer.
            needs_buffer = option == 'momentum' and not old and type(optimizer).__name__ != 'SGD'
            if (is_flag or needs_buffer) and (old or None) != (new or None):
                refused.append(name)
    if sizes[0] != sizes[1]:
        refused += [name for name in names if 'paramwise_cfg' in name or 'constructor' in name]
    if refused or sizes[0] != sizes[1]:
        listed = format_changes(before, now, refused) or '\n  the parameters, or their groups'
        raise InputError(
            f"The optimiser's saved state doesn't fit these changes:{listed}\nUndo them or, to "
            'start a new run from these weights, set load_from and leave out --resume.'
        )


def _scale_gradients(wrapper: OptimWrapper, factor: float) -> None:
    for group in wrapper.optimizer.param_groups:
        for parameter in group['params']:
            if parameter.grad is not None:
                parameter.grad = parameter.grad * factor if factor else None


def _pending_gradient_factor(
    before: Mapping[str, Any], now: Mapping[str, Any], iteration: int
) -> float:
    """Return the factor that fits a half-accumulated gradient to new ``accumulative_counts``."""
    if _loss_scaling(before) != _loss_scaling(now):
        return 0.0  # The gradient was multiplied by the old loss scale, so drop it.
    old, new = (side.get('optim_wrapper.accumulative_counts', 1) for side in (before, now))
    return (iteration % new / new) / (iteration % old / old) if iteration % old else 1.0


def _loss_scaling(settings: Mapping[str, Any]) -> tuple[bool, Settings]:
    """Return whether the run uses mixed precision, and the settings of its loss scale."""
    is_amp = 'Amp' in settings.get('optim_wrapper.type', '')
    return is_amp, {name: value for name, value in settings.items() if 'loss_scale' in name}
