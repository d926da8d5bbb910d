"""Saves and restores the attributes that have changed since the run began.

The others are left to the config, and so is an attribute that now starts from another value.
"""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from functools import reduce
from typing import Any, TypedDict

from mmengine.hooks import CheckpointHook, Hook
from mmengine.runner import Runner

from mmbatch.engine.checkpoint.replay import hooks_to_replay
from mmbatch.engine.checkpoint.serialization import NotPlainError, digest, pack, stamp, unpack
from mmbatch.engine.checkpoint.settings import describe
from mmbatch.engine.checkpoint.stateful_objects import (
    attributes,
    keeps_own_state,
    never_exact,
    owners,
    remembered,
)

_OWN_STATE = 'state_dict()'


class Kept(TypedDict):
    """One owner's memory. ``given`` and ``started`` hold digests, as in ``_Start``."""

    kind: str
    values: dict[str, object]
    given: dict[str, str]
    started: dict[str, str]
    switched: list[str]


class Memories(TypedDict):
    """One rank's.

    Attributes:
        lost: The names of what has changed, but can't be stored.
        undone: Whether the model or the data is among them.
        setup: A digest of what decides when hooks switch.
    """

    kept: dict[str, Kept]
    lost: list[str]
    undone: bool
    setup: str
    stopped: bool


@dataclass
class _Start:
    """An owner's stamps before and after ``before_train``, and what an epoch's start changes."""

    kind: str
    given: dict[str, str]
    started: dict[str, str]
    switched: set[str] = field(default_factory=set)


class Memory:
    def __init__(self) -> None:
        self._starts: dict[str, _Start] = {}

    @contextmanager
    def starting(self, runner: Runner) -> Iterator[None]:
        """Wraps ``before_train``."""
        _stop_early_before_saving(runner)
        given = _look(runner)
        yield
        self._starts = _look(runner)
        for name in given.keys() & self._starts.keys():
            self._starts[name].given = given[name].given

    @contextmanager
    def switching(self, runner: Runner) -> Iterator[None]:
        """Wraps the hooks that begin an epoch. A resume makes their changes again."""
        if not (self._starts and hooks_to_replay(runner)):
            yield
            return
        before = _look(runner)
        yield
        after = _look(runner)
        for name in before.keys() - after.keys():
            self._starts.pop(name, None)
        for name, now in after.items():
            if name not in before or before[name].kind != now.kind:
                self._starts[name] = now
            elif name in self._starts:
                self._starts[name].switched.update(_differing(before[name].started, now.started))

    def collect(self, runner: Runner) -> Memories:
        found = owners(runner) if self._starts else {}
        kept, lost = (
            {},
            [f'{name}, which was removed' for name in self._starts if name not in found],
        )
        undone = bool(lost)
        for name, owner in found.items():
            start = self._starts.get(name)
            if start is None or start.kind != type(owner).__name__:
                lost.append(f'{name}, which became a {type(owner).__name__}')
                undone |= not isinstance(owner, Hook)
                continue
            values, failed, logs = _changes(owner, start)
            lost += [f'{_title(name, owner)}.{key}' for key in failed + logs]
            undone |= bool(failed) and not isinstance(owner, Hook)
            # Store all of an owner's changes or none: a cache's key is wrong without its value.
            if values and not failed:
                kept[name] = Kept(
                    kind=start.kind,
                    values=values,
                    given=_digests(start.given),
                    started={key: digest(start.started.get(key)) for key in values},
                    switched=sorted(start.switched),
                )
                if _runs_after_saving(runner, owner):
                    lost.append(f"{name}'s last call, as its priority is below CheckpointHook's")
        stopped = bool(runner.train_loop.stop_training)
        return Memories(kept=kept, lost=lost, undone=undone, setup=_setup(runner), stopped=stopped)

    def restore(self, runner: Runner, ranks: list[Memories] | None) -> None:
        """Call once past switches are in force. Names in the log what isn't restored."""
        found, lost = owners(runner), never_exact(runner)
        if ranks:
            own = ranks[runner.rank if len(ranks) == runner.world_size else 0]
            lost += [name for memories in ranks for name in memories['lost']]
            same_setup = ranks[0]['setup'] == _setup(runner)
            runner.train_loop.stop_training = ranks[0]['stopped'] and same_setup
            undone = any(memories['undone'] for memories in ranks)
            for name, kept in own['kept'].items():
                start = self._starts.get(name)
                if name in found and start and start.kind == kept['kind']:
                    left = _put_back(found[name], start, kept, same_setup, undone)
                    lost += [f'{_title(name, found[name])}.{key}' for key in left]
        else:
            lost += [
                f'whatever {_title(name, owner)} remembered, which this checkpoint lacks'
                for name, owner in found.items()
                if isinstance(owner, Hook) or remembered(owner)
            ]
        if lost:
            listed = ''.join(f'\n  {name}' for name in dict.fromkeys(lost))
            runner.logger.warning(f'The resume may not be exact. It does not restore:{listed}')


def _changes(owner: Any, start: _Start) -> tuple[dict[str, object], list[str], list[str]]:
    """The changed attributes: those packed, those that can't be, and the model's logs."""
    if keeps_own_state(owner):
        changed = {_OWN_STATE: owner.state_dict()}
    else:
        now, listed = attributes(owner), start.switched.union(remembered(owner))
        changed = {k: v for k, v in now.items() if k in listed or stamp(v) != start.started.get(k)}
    values, failed, logs = {}, [], []
    for key, value in changed.items():
        is_records = isinstance(value, list) and any(isinstance(item, dict) for item in value)
        if is_records and not isinstance(owner, Hook) and key not in start.switched:
            logs.append(key)  # It grows at each step, and would make each checkpoint larger.
            continue
        try:
            values[key] = pack(value)
        except NotPlainError:
            if key not in start.switched:
                failed.append(key)
    return values, failed, logs


def _put_back(owner: Any, start: _Start, kept: Kept, same_setup: bool, undone: bool) -> list[str]:
    """Returns the names of the attributes that it leaves at another value than the saved one."""
    present, left = attributes(owner), []
    new_options = _differing(kept['given'], _digests(start.given))
    for key, packed in kept['values'].items():
        is_option = new_options and kept['started'][key] != digest(start.started.get(key))
        # A hook's flag may say that a lost change is made. Left unset, the hook makes it again.
        is_spent_flag = undone and isinstance(owner, Hook) and isinstance(packed, bool)
        try:
            if key == _OWN_STATE:
                owner.load_state_dict(unpack(packed))
                for option in new_options & present.keys():
                    _assign(owner, option, present[option])
            elif key in remembered(owner):
                _assign(owner, key, unpack(packed))
            elif key in kept['switched'] and not same_setup:
                continue  # The switches have just been replayed under the new config.
            elif not (is_option or is_spent_flag):
                _assign(owner, key, unpack(packed, present.get(key)))
            elif stamp(unpack(packed)) != stamp(present.get(key)):
                left.append(key)
        except (NotPlainError, AttributeError):
            left.append(key)
    if same_setup:
        start.switched.update(kept['switched'])
    return left


def _assign(owner: object, dotted: str, value: object) -> None:
    *path, name = dotted.split('.')
    holder = reduce(getattr, path, owner)
    present = getattr(holder, name, None)
    # Another object may hold the same list or dict.
    if type(present) is type(value) and present is not value:
        if isinstance(present, list) and isinstance(value, list):
            present[:] = value
            return
        if isinstance(present, dict) and isinstance(value, dict):
            present.clear()
            present.update(value)
            return
    setattr(holder, name, value)


def _look(runner: Runner) -> dict[str, _Start]:
    starts = {}
    for name, owner in owners(runner).items():
        stamps = {key: stamp(value) for key, value in attributes(owner).items()}
        starts[name] = _Start(type(owner).__name__, stamps, stamps)
    return starts


def _digests(stamps: dict[str, str]) -> dict[str, str]:
    return {key: digest(value) for key, value in stamps.items()}


def _differing(one: dict[str, str], other: dict[str, str]) -> set[str]:
    return {key for key in {**one, **other} if one.get(key) != other.get(key)}


def _title(name: str, owner: object) -> str:
    return name if isinstance(owner, Hook) else f'{name} ({type(owner).__name__})'


def _setup(runner: Runner) -> str:
    hooks = [sorted(describe(hook).items()) for hook in runner.cfg.get('custom_hooks') or ()]
    return digest(repr((hooks, runner.max_epochs)))


def _runs_after_saving(runner: Runner, owner: object) -> bool:
    if not isinstance(owner, Hook):
        return False
    earlier = runner.hooks[: runner.hooks.index(owner)]
    return any(isinstance(hook, CheckpointHook) for hook in earlier)


def _stop_early_before_saving(runner: Runner) -> None:
    """``EarlyStoppingHook`` comes last, so a save after a validation would lack that result."""
    hooks = runner.hooks
    for hook in [hook for hook in hooks if remembered(hook) and _runs_after_saving(runner, hook)]:
        hooks.remove(hook)
        hooks.insert(next(i for i, h in enumerate(hooks) if isinstance(h, CheckpointHook)), hook)
