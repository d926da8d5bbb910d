"""Takes one optimiser's schedulers to the present step under new settings or a new length.

MMEngine's schedulers work each value out from the one before, so all past steps are gone through.
That is done only for an option, such as ``lr``, whose schedule has changed.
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

from mmbatch.engine.checkpoint.compute_clock import CLOCK, ComputeClockHook, advance
from mmbatch.engine.checkpoint.settings import Settings, changed, describe, lines, schedulers_of
from mmbatch.errors import InputError

#: An optimiser's parameter group, or a scheduler's state.
Group = dict[str, Any]
_PLATEAU_COUNTS = ('best', 'num_bad_epochs', 'cooldown_counter', 'last_step', CLOCK)


class Schedule:
    """One optimiser's options and their schedulers. Made before a checkpoint is loaded.

    Attributes:
        settings: Each scheduler's.
        built: The options of the parameter groups, as the config and the schedulers set them.
    """

    def __init__(
        self, runner: Runner, name: str, wrapper: OptimWrapper, configs: list[Any]
    ) -> None:
        self.wrapper, self._name, self._configs = wrapper, name, configs
        self._schedulers = self._live(runner)
        self.settings = [describe(config) for config in configs]
        self.built = [{**group, 'params': None} for group in wrapper.param_groups]
        self._unscheduled = _before_schedulers(self.built, self._schedulers)
        #: The options to work out again, each with the settings that ask for it.
        self._stale: dict[str, str] = {}
        self._may_hold_cuts: set[str] = set()

    def rebase(self, options: Iterable[str]) -> None:
        """Note that the config gives these options new values."""
        for option in options:
            self._stale['momentum' if option == 'betas' else option] = f'\n  {option}'

    def match(
        self, runner: Runner, before: list[Settings] | None, states: list[Any], meta: Group
    ) -> list[Group]:
        """For each scheduler, the part of its saved state that fits its present settings."""
        if before is None or len(before) != len(states):
            before = self.settings if len(states) == len(self.settings) else [{}] * len(states)
        left, matched = list(zip(before, states, strict=True)), []
        for number, (settings, scheduler) in enumerate(
            zip(self.settings, self._schedulers, strict=True)
        ):
            option = scheduler.param_name
            places = (i for i, old in enumerate(left) if old[1].get('param_name', option) == option)
            place = next(places, None)
            old, state = ({}, {}) if place is None else left.pop(place)
            told = _differences(old, settings, number)
            if _is_plateau(scheduler) and _is_plateau(state):
                self._may_hold_cuts.add(option)
                same = all(state[key] == getattr(scheduler, key) for key in ('monitor', 'rule'))
                kept = _PLATEAU_COUNTS if same else (CLOCK,)
                state = {key: state[key] for key in kept} if told else state
            elif told:
                self._stale[option] = self._stale.get(option, '') + told
                done = meta['epoch' if scheduler.by_epoch else 'iter']
                state = {CLOCK: done} if _is_plateau(scheduler) else {}
            if told and old:
                runner.logger.info(f'These settings apply from here on:{told}')
            matched.append(state)
        for old, state in left:
            self._stale[state.get('param_name', 'lr')] = (
                f'\n  param_scheduler: {old.get("type")} is gone'
            )
        return matched

    def follow(self, runner: Runner, progress: int | None) -> None:
        """Work out again each option whose settings or end have changed."""
        stale, self._stale = self._stale, {}
        resumed_cuts, self._may_hold_cuts = self._may_hold_cuts, set()
        if self._live(runner) != self._schedulers:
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
                continue  # By iteration, the run's length doesn't follow the epoch's.
            end, option = _end(runner, config), scheduler.param_name
            if _is_plateau(scheduler):
                scheduler.end = end
            elif int(scheduler.end) != end and not _is_converted(config) and option in resumed_cuts:
                stale.setdefault(option, '\n  max_epochs or max_iters')
            elif int(scheduler.end) != end or (
                is_stepped and _is_converted(config) and getattr(scheduler, CLOCK) != progress
            ):
                stale.setdefault(option, '')
        for option, told in stale.items():
            self._redo(runner, option, told, option in resumed_cuts, progress, is_stepped)
            value = self.wrapper.param_groups[0].get(option, 'set')
            runner.logger.info(f'By the new schedule, {option} is {value} at step {runner.iter}.')

    def spend(self, runner: Runner, iteration: int) -> None:
        """Bring the schedulers to the compute of ``iteration`` steps."""
        live = self._live(runner)
        lengths = {one: runner.max_epochs if one.by_epoch else runner.max_iters for one in live}
        if isinstance(runner.train_loop, EpochBasedTrainLoop):  # An epoch's length may change.
            for config, one in zip(self._configs, self._schedulers, strict=True):
                if one in live and isinstance(config, Mapping) and _is_converted(config):
                    lengths[one] = runner.max_epochs * len(runner.train_dataloader)
        advance(runner, iteration, lengths)

    def _live(self, runner: Runner) -> list[Any]:
        return schedulers_of(runner.param_schedulers, self._name)

    def _redo(
        self,
        runner: Runner,
        option: str,
        told: str,
        is_cut: bool,
        progress: int | None,
        is_stepped: bool,
    ) -> None:
        own = [i for i, one in enumerate(self._schedulers) if one.param_name == option]
        timed = [i for i in own if not _is_plateau(self._schedulers[i])]
        groups = self.wrapper.param_groups
        if is_cut and told and timed:
            raise InputError(
                f"The cuts that ReduceOnPlateau has made to {option} can't be told from the other "
                f"schedulers' work, so these changes can't be applied:{told}\nUndo them, or remove "
                'ReduceOnPlateau.'
            )
        if not all(isinstance(self._configs[i], Mapping) for i in timed):
            raise InputError(
                f"A scheduler that was given ready built can't follow these changes:{told}\nUndo "
                'them, or give its config.'
            )
        saved = [dict(group) for group in groups]
        for group, values in zip(groups, self._unscheduled, strict=False):
            _reset(group, values, option, is_scheduled=bool(own))
        for i in timed:
            self._schedulers[i] = self._build(runner, self._configs[i])
        if own:
            live = runner.param_schedulers
            (live[self._name] if self._name else live)[:] = self._schedulers
        if is_stepped:
            pairs = [(self._schedulers[i], _is_converted(self._configs[i])) for i in timed]
            _replay(runner, pairs, progress)
        elif _counts_compute(runner):
            self.spend(runner, runner.iter)
        if len(timed) < len(own) and (is_cut or not told):
            for group, old in zip(groups, saved, strict=True):
                if timed:  # Only an epoch's length has changed: go on from the present value.
                    _set(group, option, old[option])
                elif base := old.get(f'initial_{option}'):
                    _set(group, option, group[option] * (old[option] / base))

    def _build(self, runner: Runner, config: Group) -> _ParamScheduler:
        config = copy.deepcopy(config)
        config.setdefault('end', _default_end(runner, config))
        given = {'optimizer': self.wrapper, 'epoch_length': len(runner.train_dataloader)}
        return PARAM_SCHEDULERS.build(config, default_args=given)


def _replay(
    runner: Runner, schedulers: list[tuple[_ParamScheduler, bool]], progress: int | None
) -> None:
    """Step as MMEngine's hook has. A scheduler that was converted counts ``progress``."""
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
    return lines(old, new, changed(old, new))


def _counts_compute(runner: Runner) -> bool:
    return any(isinstance(hook, ComputeClockHook) for hook in runner.hooks)


def _is_plateau(scheduler: object) -> bool:
    """Whether it, or the scheduler whose state it is, follows a metric."""
    return 'num_bad_epochs' in (scheduler if isinstance(scheduler, Mapping) else vars(scheduler))


def _is_converted(config: Mapping[str, object]) -> bool:
    """Whether it counts steps by the loader's length."""
    return bool(config.get('convert_to_iter_based')) and 'epoch_length' not in config


def _default_end(runner: Runner, config: Mapping[str, object]) -> int:
    return runner.max_epochs if config.get('by_epoch', True) else runner.max_iters


def _end(runner: Runner, config: Mapping[str, Any]) -> int:
    end = config.get('end', _default_end(runner, config))
    if config.get('convert_to_iter_based') and end != INF:
        end *= config.get('epoch_length', len(runner.train_dataloader))
    return int(end)
