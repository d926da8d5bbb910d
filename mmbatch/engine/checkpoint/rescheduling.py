"""Steps one optimiser's schedulers after a change of the settings or of the run's length.

With growing sizes, it also makes them count the pixels that were trained on, and not the steps.

An "option" here is a value of a parameter group, such as ``lr`` or ``momentum``. MMEngine's
schedulers compute each value from the previous one, so they are rebuilt and stepped through all
past steps. This is done only for the options whose schedule has changed.
"""

import copy
import warnings
from collections.abc import Iterable, Mapping
from typing import Any

from mmengine.hooks import ParamSchedulerHook
from mmengine.optim import OptimWrapper, _ParamScheduler
from mmengine.optim.scheduler.param_scheduler import INF
from mmengine.registry import PARAM_SCHEDULERS
from mmengine.runner import EpochBasedTrainLoop, Runner

from mmbatch.engine.checkpoint.settings import (
    Settings,
    changed_names,
    flatten_settings,
    format_changes,
    schedulers_of,
)
from mmbatch.errors import InputError

#: An optimiser's parameter group, or a scheduler's state.
Group = dict[str, Any]
#: The attribute in which a scheduler counts its steps.
_STEP_COUNTER = '_global_step'
_PLATEAU_COUNTS = ('best', 'num_bad_epochs', 'cooldown_counter', 'last_step', _STEP_COUNTER)


class ComputeClockHook(ParamSchedulerHook):
    """Steps the schedulers by the compute spent, for runs whose image size grows.

    Early steps on small images cost less, so they use up less of the schedule.
    """

    def after_train_iter(self, runner: Runner, *_: object, **__: object) -> None:
        runner.train_loop.schedules.advance_by_compute(runner.iter + 1)

    def after_train_epoch(self, runner: Runner) -> None:
        pass


def use_compute_clock(runner: Runner) -> None:
    """Replace MMEngine's ``ParamSchedulerHook`` with ``ComputeClockHook``."""
    for hook in runner.hooks:
        if type(hook) is ParamSchedulerHook:
            hook.__class__ = ComputeClockHook
        elif isinstance(hook, ParamSchedulerHook):
            runner.logger.warning(
                f'{type(hook).__name__} steps the schedulers in its own way, so they do not follow '
                'the compute of the growing sizes.'
            )


class OptimizerSchedule:
    """One optimiser's options and their schedulers. Create it before a checkpoint is loaded.

    Attributes:
        settings: The settings of each scheduler.
        built: The options of the parameter groups, as the config and the schedulers set them.
    """

    def __init__(
        self, runner: Runner, name: str, wrapper: OptimWrapper, configs: list[Any]
    ) -> None:
        self.wrapper, self._runner, self._name, self._configs = wrapper, runner, name, configs
        self._schedulers = self._current_schedulers()
        self.settings = [flatten_settings(config) for config in configs]
        self.built = [{**group, 'params': None} for group in wrapper.param_groups]
        self._unscheduled = _before_schedulers(self.built, self._schedulers)
        #: The options to recompute, each with the lines that list its changed settings.
        self._stale: dict[str, str] = {}
        #: The options that ReduceOnPlateau may have cut before the checkpoint was saved.
        self._cut_options: set[str] = set()

    def mark_changed(self, options: Iterable[str]) -> None:
        """Note that the config gives these options new values."""
        for option in options:
            self._stale['momentum' if option == 'betas' else option] = f'\n  {option}'

    def match_states(
        self, before: list[Settings] | None, states: list[Any], meta: Group
    ) -> list[Group]:
        """Return the part of each scheduler's saved state that fits its present settings.

        Args:
            before: The settings of the saved schedulers, if they are known.
            states: The saved schedulers' states.
            meta: The checkpoint's ``meta``.
        """
        if before is None or len(before) != len(states):
            before = self.settings if len(states) == len(self.settings) else [{}] * len(states)
        unmatched, matched = list(zip(before, states, strict=True)), []
        for number, scheduler in enumerate(self._schedulers):
            option = scheduler.param_name
            options = [state.get('param_name', option) for _, state in unmatched]
            old, state = unmatched.pop(options.index(option)) if option in options else ({}, {})
            changes = _differences(old, self.settings[number], number)
            if _is_plateau(scheduler) and _is_plateau(state):
                self._cut_options.add(option)
                same = all(state[key] == getattr(scheduler, key) for key in ('monitor', 'rule'))
                kept = _PLATEAU_COUNTS if same else (_STEP_COUNTER,)
                state = {key: state[key] for key in kept} if changes else state
            elif changes:
                self._stale[option] = self._stale.get(option, '') + changes
                done = meta['epoch' if scheduler.by_epoch else 'iter']
                state = {_STEP_COUNTER: done} if _is_plateau(scheduler) else {}
            if changes and old:
                self._runner.logger.info(f'These settings apply from here on:{changes}')
            matched.append(state)
        for old, state in unmatched:
            option = state.get('param_name', 'lr')
            self._stale[option] = f'\n  param_scheduler: {old.get("type")} is gone'
        return matched

    def update(self, progress: int | None) -> None:
        """Recompute each option whose settings or end have changed. See ``Schedules.update``."""
        runner, stale, self._stale = self._runner, self._stale, {}
        cut_options, self._cut_options = self._cut_options, set()
        if self._current_schedulers() != self._schedulers:
            if stale:
                raise InputError(
                    f"A hook has replaced the schedulers, so these changes can't be applied:"
                    f'{"".join(stale.values())}\nUndo them.'
                )
            return
        is_stepped = any(isinstance(hook, ParamSchedulerHook) for hook in runner.hooks)
        is_stepped &= not _counts_compute(runner)
        for config, scheduler in zip(self._configs, self._schedulers, strict=True):
            if not isinstance(config, Mapping) or (progress is None and _is_converted(config)):
                continue  # An iteration-based run's length doesn't depend on the epoch's.
            end, option = _end(runner, config), scheduler.param_name
            is_out_of_step = _is_converted(config) and getattr(scheduler, _STEP_COUNTER) != progress
            if _is_plateau(scheduler):
                scheduler.end = end
            elif int(scheduler.end) != end and not _is_converted(config) and option in cut_options:
                stale.setdefault(option, '\n  max_epochs or max_iters')
            elif int(scheduler.end) != end or (is_stepped and is_out_of_step):
                stale.setdefault(option, '')
        for option, changes in stale.items():
            self._recompute(option, changes, option in cut_options, progress, is_stepped)
            value = self.wrapper.param_groups[0].get(option, 'set')
            runner.logger.info(f'By the new schedule, {option} is {value} at step {runner.iter}.')

    def advance_by_compute(self, iteration: int) -> None:
        """Step each scheduler to the share of the run's pixels that ``iteration`` steps used."""
        runner, live = self._runner, self._current_schedulers()
        loader = runner.train_dataloader
        (epoch, step), steps, growth = loader.position, len(loader), loader.sampler.growth
        spent = epoch * steps + step
        total = spent + max(runner.max_iters - iteration, 0)
        if growth is not None:  # A hook may have swapped in a loader of one size.
            spent, total = growth.pixels(spent, steps), growth.pixels(total, steps)
        # For each scheduler, the number of its steps in the whole run.
        lengths = {one: runner.max_epochs if one.by_epoch else runner.max_iters for one in live}
        if isinstance(runner.train_loop, EpochBasedTrainLoop):  # An epoch's length may change.
            for config, one in zip(self._configs, self._schedulers, strict=True):
                if one in live and isinstance(config, Mapping) and _is_converted(config):
                    lengths[one] = runner.max_epochs * steps

        def next_tick(scheduler: _ParamScheduler) -> tuple[float, bool]:
            return (getattr(scheduler, _STEP_COUNTER) + 1) / lengths[scheduler], scheduler.by_epoch

        # A scheduler starts from the value that the previous one set, so keep a plain run's order.
        while lengths and next_tick(first := min(lengths, key=next_tick))[0] <= spent / total:
            first.step()

    def _current_schedulers(self) -> list[Any]:
        return schedulers_of(self._runner.param_schedulers, self._name)

    def _recompute(
        self, option: str, changes: str, is_cut: bool, progress: int | None, is_stepped: bool
    ) -> None:
        """Rebuild an option's schedulers, and step them to the present.

        Args:
            changes: The lines that list its changed settings. Empty if only a length changed.
            is_cut: Whether ReduceOnPlateau may have cut the option before the checkpoint.
            is_stepped: Whether a hook steps the schedulers by iteration and epoch, not by compute.
        """
        runner = self._runner
        indices = [i for i, one in enumerate(self._schedulers) if one.param_name == option]
        timed = [i for i in indices if not _is_plateau(self._schedulers[i])]
        groups = self.wrapper.param_groups
        if is_cut and changes and timed:
            raise InputError(
                f'ReduceOnPlateau and another scheduler have both changed {option}. Their effects '
                f"can't be separated, so these changes can't be applied:{changes}\nUndo them, or "
                'remove ReduceOnPlateau.'
            )
        if not all(isinstance(self._configs[i], Mapping) for i in timed):
            raise InputError(
                "A scheduler was given as an object, so it can't be rebuilt for these changes:"
                f'{changes}\nUndo them, or give its config.'
            )
        saved = [dict(group) for group in groups]
        for group, values in zip(groups, self._unscheduled, strict=False):
            _reset(group, values, option, is_scheduled=bool(indices))
        for i in timed:
            self._schedulers[i] = _build(runner, self.wrapper, self._configs[i])
        if indices:
            live = runner.param_schedulers
            (live[self._name] if self._name else live)[:] = self._schedulers
        if is_stepped:
            pairs = [(self._schedulers[i], _is_converted(self._configs[i])) for i in timed]
            _replay(runner, pairs, progress)
        elif _counts_compute(runner):
            self.advance_by_compute(runner.iter)
        if len(timed) < len(indices) and (is_cut or not changes):
            for group, old in zip(groups, saved, strict=True):
                if timed:  # Only an epoch's length has changed: go on from the present value.
                    _set(group, option, old[option])
                elif base := old.get(f'initial_{option}'):
                    _set(group, option, group[option] * (old[option] / base))


def _build(runner: Runner, wrapper: OptimWrapper, config: Group) -> _ParamScheduler:
    config = copy.deepcopy(config)
    config.setdefault('end', _default_end(runner, config))
    defaults = {'optimizer': wrapper, 'epoch_length': len(runner.train_dataloader)}
    return PARAM_SCHEDULERS.build(config, default_args=defaults)


def _replay(
    runner: Runner, schedulers: list[tuple[_ParamScheduler, bool]], progress: int | None
) -> None:
    """Step the schedulers from the start to the present, in the order of MMEngine's hook.

    Args:
        schedulers: Each with whether ``convert_to_iter_based`` converted it. A converted one takes
            ``progress`` steps.
    """
    if not schedulers:
        return
    length, epochs = len(runner.train_dataloader), 0 if progress is None else runner.epoch
    progress = runner.iter if progress is None else progress
    by_step = [(s, progress if c else runner.iter) for s, c in schedulers if not s.by_epoch]
    by_epoch = [scheduler for scheduler, _ in schedulers if scheduler.by_epoch]
    ticks, ended = max(progress, runner.iter), 0
    with warnings.catch_warnings():
        warnings.simplefilter('ignore')  # They warn of a step before the optimiser's.
        for tick in range(1, ticks + 1):
            for scheduler, total in by_step:
                if tick * total // ticks > (tick - 1) * total // ticks:
                    scheduler.step()
            if ended < epochs and tick * progress // ticks == (ended + 1) * length:
                ended += 1
                for scheduler in by_epoch:
                    scheduler.step()


def _before_schedulers(built: list[Group], schedulers: list[Any]) -> list[Group]:
    """Return the parameter groups with the values that they had before any scheduler was built."""
    groups = [dict(group) for group in built]
    for option in {scheduler.param_name for scheduler in schedulers}:
        first = next(scheduler for scheduler in schedulers if scheduler.param_name == option)
        # OneCycle's base values are its own, and it writes them over the initial ones.
        if not hasattr(first, 'eta_max'):
            bases = getattr(first, 'base_values', [group[f'initial_{option}'] for group in built])
            for group, base in zip(groups, bases, strict=False):
                _set(group, option, base)
    return groups


def _reset(group: Group, values: Group, option: str, is_scheduled: bool) -> None:
    for key in (option, 'betas') if option == 'momentum' else (option,):
        if key in values:
            group[key] = values[key]
        else:
            group.pop(key, None)
    group.pop(f'initial_{option}', None)
    if is_scheduled:
        group[f'initial_{option}'] = group[option]


def _set(group: Group, option: str, value: float) -> None:
    group[option] = value
    if option == 'momentum' and 'betas' in group:
        group['betas'] = (value, *group['betas'][1:])


def _differences(old: Settings, new: Settings, number: int) -> str:
    old, new = ({f'param_scheduler.{number}.{k}': v for k, v in s.items()} for s in (old, new))
    return format_changes(old, new, changed_names(old, new))


def _counts_compute(runner: Runner) -> bool:
    return any(isinstance(hook, ComputeClockHook) for hook in runner.hooks)


def _is_plateau(scheduler: object) -> bool:
    """Return whether a scheduler, or a scheduler's state, is that of ``ReduceOnPlateau``."""
    return 'num_bad_epochs' in (scheduler if isinstance(scheduler, Mapping) else vars(scheduler))


def _is_converted(config: Mapping[str, object]) -> bool:
    """Return whether the config's epochs are converted to steps by the loader's length."""
    return bool(config.get('convert_to_iter_based')) and 'epoch_length' not in config


def _default_end(runner: Runner, config: Mapping[str, object]) -> int:
    return runner.max_epochs if config.get('by_epoch', True) else runner.max_iters


def _end(runner: Runner, config: Mapping[str, Any]) -> int:
    end = config.get('end', _default_end(runner, config))
    if config.get('convert_to_iter_based') and end != INF:
        end *= config.get('epoch_length', len(runner.train_dataloader))
    return int(end)
