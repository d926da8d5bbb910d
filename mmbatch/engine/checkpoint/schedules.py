"""Applies or refuses the optimiser's and schedulers' settings that differ from a checkpoint's.

MMEngine loads the saved ones over the config's.
"""

from collections.abc import Iterable, Mapping
from typing import Any, TypedDict

from mmengine.runner import Runner

from mmbatch.engine.checkpoint.optimizers import optim_wrappers
from mmbatch.engine.checkpoint.rank_state import weigh_gradients
from mmbatch.engine.checkpoint.reading import read_config_values
from mmbatch.engine.checkpoint.rescheduling import Group, Schedule
from mmbatch.engine.checkpoint.settings import Settings, changed, describe, lines, schedulers_of
from mmbatch.errors import InputError
from mmbatch.hosts.mmengine.runner import backward_passes

_RATE = 'the rate after auto_scale_lr'
#: The switches of an optimiser that leave the layout of its state alone.
_FREE_SWITCHES = ('nesterov', 'foreach', 'maximize')


class Stored(TypedDict):
    """By the optimiser's name, which is empty if there is only one."""

    optim_wrapper: Settings
    param_scheduler: dict[str, list[Settings]]
    backward_passes: dict[str, int]


class Schedules:
    """Made while the Runner still holds the configs of its optimiser and schedulers."""

    def __init__(self, runner: Runner) -> None:
        self._settings = _describe_optimiser(runner.optim_wrapper, runner.auto_scale_lr)
        self._configs = runner.param_schedulers
        self._each: dict[str, Schedule] = {}
        self._passes: dict[str, int] = {}
        self._weight = 1.0

    def note_start(self, runner: Runner) -> None:
        """Call when the optimiser and the schedulers are built, and nothing is loaded yet."""
        self._each = {
            name: Schedule(runner, name, wrapper, schedulers_of(self._configs, name))
            for name, wrapper in optim_wrappers(runner).items()
        }
        if self._each and self._settings.get('auto_scale_lr.enable'):
            self._settings[_RATE] = float(_base(next(iter(self._each.values())).built[0], 'lr'))

    def state_dict(self, runner: Runner) -> Stored:
        return {
            'optim_wrapper': self._settings,
            'param_scheduler': {name: each.settings for name, each in self._each.items()},
            'backward_passes': {n: backward_passes(w) for n, w in optim_wrappers(runner).items()},
        }

    def prepare(self, runner: Runner, checkpoint: dict[str, Any], stored: Stored | None) -> None:
        """Refuse what can't change, and leave in ``checkpoint`` only the state that still holds."""
        if not self._each or not (meta := checkpoint.get('meta', {})).get('iter'):
            return
        stored = stored or self._from_config(runner, meta.get('cfg', ''))
        before, now = stored['optim_wrapper'], self._settings
        names = changed(before, now)
        self._passes = stored['backward_passes']
        self._weight = _pending_weight(before, now, meta['iter'])
        if 'optimizer' not in checkpoint:
            runner.logger.warning(
                "The checkpoint holds no optimiser's state, so the resume is not exact."
            )
        states = {}
        for name, each in self._each.items():
            saved = checkpoint.get('optimizer')
            if saved is not None:
                saved = saved.get(name, {}) if name else saved
                _refuse_other_state(each, saved.get('param_groups', []), before, now)
                each.rebase(_changed_options(each, saved['param_groups'], names))
                if any('loss_scale' in setting for setting in names):
                    saved.pop('loss_scaler', None)
            old = schedulers_of(checkpoint.get('param_schedulers') if saved else None, name)
            states[name] = each.match(runner, stored['param_scheduler'].get(name), old, meta)
        checkpoint['param_schedulers'] = states.get('', states)
        if told := [name for name in names if name != _RATE or name in before]:
            runner.logger.info(f'These settings apply from here on:{lines(before, now, told)}')

    def restore_accumulation(self, runner: Runner) -> None:
        """Call once the accumulated gradients are back."""
        for name, wrapper in optim_wrappers(runner).items():
            # MMEngine restores the count of a single optimiser only.
            if name and name in self._passes:
                wrapper.initialize_count_status(runner.model, self._passes[name], -1)
            if self._weight != 1:
                weigh_gradients(wrapper, self._weight)

    def follow(self, runner: Runner, progress: int | None = None) -> None:
        """Bring each schedule to the config and the run's length, if it isn't there.

        Args:
            progress: In a run by epochs, the steps so far if all epochs had been like this one.
        """
        for each in self._each.values():
            each.follow(runner, progress)

    def spend(self, runner: Runner, iteration: int) -> None:
        """With growing sizes, bring each schedule to the compute of ``iteration`` steps."""
        for each in self._each.values():
            each.spend(runner, iteration)

    def _from_config(self, runner: Runner, text: str) -> Stored:
        config = read_config_values(text)
        if 'optim_wrapper' not in config:
            runner.logger.warning(
                "The checkpoint doesn't tell its optimiser's settings, so its saved values stay."
            )
            return {**self.state_dict(runner), 'backward_passes': {}}
        schedulers = config.get('param_scheduler')
        return {
            'optim_wrapper': _describe_optimiser(
                config['optim_wrapper'], config.get('auto_scale_lr')
            ),
            'param_scheduler': {
                name: [describe(one) for one in schedulers_of(schedulers, name)]
                for name in self._each
            },
            'backward_passes': {},
        }


def _describe_optimiser(wrapper: object, scaling: object) -> Settings:
    return describe(wrapper, 'optim_wrapper') | describe(scaling, 'auto_scale_lr')


def _base(group: Group, option: str) -> Any:
    return group.get(f'initial_{option}', group.get(option))


def _changed_options(each: Schedule, saved: list[Group], names: Iterable[str]) -> set[str]:
    """The options that a changed setting moves. Others may differ because a hook moved them."""
    options = set()
    for name in names:
        options.add(name.rpartition('.')[2])
        if 'paramwise_cfg' in name or 'constructor' in name or 'auto_scale_lr' in name:
            options |= {'lr', 'weight_decay'}
    return {
        option
        for option in options
        for old, new in zip(saved, each.built, strict=False)
        if _base(old, option) != _base(new, option)
    }


def _refuse_other_state(
    each: Schedule, saved: list[Group], before: Settings, now: Settings
) -> None:
    """Refuse the changes under which the saved moments are missing or mean something else."""
    names, optimizer = changed(before, now), each.wrapper.optimizer
    sizes = [[len(group['params']) for group in found] for found in (saved, optimizer.param_groups)]
    refused = []
    for name in names:
        owner, _, option = name.rpartition('.')
        if not owner.endswith('.optimizer'):
            continue
        if option in ('type', 'optimizer_type'):
            refused.append(name)
        elif saved and option not in _FREE_SWITCHES:
            old, new = _base(saved[0], option), _base(each.built[0], option)
            is_switch = isinstance(old, (bool, str)) or isinstance(new, (bool, str))
            # Of torch's optimisers, only SGD makes a missing momentum buffer.
            needs_buffer = option == 'momentum' and not old and type(optimizer).__name__ != 'SGD'
            if (is_switch or needs_buffer) and (old or None) != (new or None):
                refused.append(name)
    if sizes[0] != sizes[1]:
        refused += [name for name in names if 'paramwise_cfg' in name or 'constructor' in name]
    if refused or sizes[0] != sizes[1]:
        told = lines(before, now, refused) or '\n  the parameters, or their groups'
        raise InputError(
            f"The optimiser's saved state doesn't fit these changes:{told}\nUndo them or, to "
            'start a new run from these weights, set load_from and leave out --resume.'
        )


def _pending_weight(before: Mapping[str, Any], now: Mapping[str, Any], iteration: int) -> float:
    """The factor that fits a half-accumulated gradient to the new ``accumulative_counts``."""
    scaling = [
        (
            'Amp' in settings.get('optim_wrapper.type', ''),
            {name: value for name, value in settings.items() if 'loss_scale' in name},
        )
        for settings in (before, now)
    ]
    if scaling[0] != scaling[1]:
        return 0.0  # It holds the old loss scale.
    old, new = (each.get('optim_wrapper.accumulative_counts', 1) for each in (before, now))
    return (iteration % new / new) / (iteration % old / old) if iteration % old else 1.0
