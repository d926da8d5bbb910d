"""Saves and restores the attributes of hooks, modules and transforms that change during a run.

An attribute that has not changed comes from the config. So does one for which the config now
gives another starting value. Changes are detected by comparing stamps (``serialization.stamp``).
"""

import logging
import sys
from collections import Counter
from collections.abc import Iterator, Sized
from contextlib import contextmanager
from dataclasses import dataclass, field
from functools import reduce
from typing import Any, TypedDict

from mmengine.hooks import CheckpointHook, Hook
from mmengine.logging import MessageHub
from mmengine.optim import BaseOptimWrapper
from mmengine.runner import EpochBasedTrainLoop, Runner
from mmengine.visualization import Visualizer
from torch import Tensor, nn
from torch.utils.data import DistributedSampler

from mmbatch.datasets.pipelines import has_results_cache, pipeline_transforms, with_nested
from mmbatch.engine.checkpoint.replay import allows_replay, hooks_to_replay
from mmbatch.engine.checkpoint.serialization import (
    GENERATORS,
    NotPlainError,
    digest,
    pack,
    stamp,
    unpack,
)
from mmbatch.engine.checkpoint.settings import changed_names, flatten_settings
from mmbatch.hosts import HOSTS, find_host
from mmbatch.hosts.mmengine.runner import unwrapped_model
from mmbatch.hosts.private_names import require_private_names

#: The name under which the result of a hook's own ``state_dict`` is stored.
_STATE_DICT = 'state_dict()'
#: An attribute of these types refers to another part of the run, and is not the object's state.
_SHARED_TYPES = (Runner, Hook, MessageHub, logging.Logger, Visualizer, BaseOptimWrapper, nn.Module)
#: The attributes that every module has, and those that a host's modules set anew at each step.
_NOT_MODULE_STATE = {*vars(nn.Module()), '_is_init', '_params_init_info'}
_NOT_MODULE_STATE |= {name for host in HOSTS for name in host.temporary_attributes.split()}
_LIBRARIES = frozenset([*sys.stdlib_module_names, 'torch', 'numpy', 'mmengine']) - {'__main__'}


class SavedObject(TypedDict):
    """One object's entry in a checkpoint.

    Attributes:
        kind: The name of its class.
        values: Its changed attributes, packed.
        given: A digest of each attribute before ``before_train``, as the config set it.
        started: A digest of each changed attribute after ``before_train``.
        switched: The attributes that hooks changed at the start of an epoch.
    """

    kind: str
    values: dict[str, object]
    given: dict[str, str]
    started: dict[str, str]
    switched: list[str]


class SavedPipeline(TypedDict, total=False):
    """The part of ``SavedAttributes`` that older checkpoints lack.

    Attributes:
        transforms: The class of each transform, in the order of the names ``pipeline.N``.
        has_workers: Whether the transforms ran in worker processes.
    """

    transforms: list[str]
    has_workers: bool


class SavedAttributes(SavedPipeline):
    """One rank's entry in a checkpoint's ``memory``.

    Attributes:
        kept: The objects that have changed, by name.
        lost: Descriptions of the changes that can't be stored.
        undone: Whether a resume loses a change to the model or the data.
        setup: A digest of the settings that decide at which epochs hooks act.
        stopped: The loop's ``stop_training``.
    """

    kept: dict[str, SavedObject]
    lost: list[str]
    undone: bool
    setup: str
    stopped: bool


@dataclass
class _Baseline:
    """An object as the run began with it. The fields are as in ``SavedObject``, but hold stamps."""

    class_name: str
    given: dict[str, str]
    started: dict[str, str]
    switched: set[str] = field(default_factory=set)


class AttributeTracker:
    """Records the attributes when training begins, so that a save can find what has changed."""

    def __init__(self, runner: Runner) -> None:
        self._runner = runner
        self._baselines: dict[str, _Baseline] = {}
        self._in_workers: dict[str, _Baseline] = {}

    @contextmanager
    def watch_train_start(self) -> Iterator[None]:
        """Wrap the call of ``before_train``, and record the attributes before and after it."""
        _move_early_stopping_before_saving(self._runner)
        before = self._snapshot()
        yield
        self._baselines = self._snapshot()
        for name in before.keys() & self._baselines.keys():
            self._baselines[name].given = before[name].given

    @contextmanager
    def watch_epoch_start(self) -> Iterator[None]:
        """Wrap calls of ``before_train_epoch``, and record the changes, which a resume replays."""
        is_replayed = bool(self._baselines and hooks_to_replay(self._runner))
        before = self._snapshot() if is_replayed else {}
        yield
        self._record_workers_copy()
        after = self._snapshot() if is_replayed else {}
        for name in before.keys() - after.keys():
            self._baselines.pop(name, None)
        for name, now in after.items():
            if name not in before or before[name].class_name != now.class_name:
                self._baselines[name] = now
            elif name in self._baselines:
                changed = changed_names(before[name].started, now.started)
                self._baselines[name].switched.update(changed)

    def collect(self) -> SavedAttributes:
        """Return this rank's changed attributes."""
        runner, kept = self._runner, {}
        objects = find_stateful_objects(runner) if self._baselines else {}
        lost = [f'{name}, which was removed' for name in self._baselines if name not in objects]
        undone = bool(lost)
        for name, obj in objects.items():
            baseline = self._baselines.get(name)
            if baseline is None or baseline.class_name != type(obj).__name__:
                lost.append(f'{name}, which became a {type(obj).__name__}')
                undone |= not isinstance(obj, Hook)
                continue
            values, failed, logs = _pack_changes(obj, baseline)
            lost += [f'{_display_name(name, obj)}.{key}' for key in failed + logs]
            undone |= bool(failed) and not isinstance(obj, Hook)
            # Store all of an object's changes or none: a cache's key is wrong without its value.
            if values and not failed:
                kept[name] = SavedObject(
                    kind=baseline.class_name,
                    values=values,
                    given=_digests(baseline.given),
                    started={key: digest(baseline.started.get(key)) for key in values},
                    switched=sorted(baseline.switched),
                )
                if _runs_after_saving(runner, obj):
                    lost.append(f"{name}'s last call, as its priority is below CheckpointHook's")
        setup, stopped = _setup_digest(runner), bool(runner.train_loop.stop_training)
        return SavedAttributes(
            kept=kept,
            lost=lost + self._unseen_by_workers(),
            undone=undone,
            setup=setup,
            stopped=stopped,
            transforms=[type(one).__name__ for one in _transforms(runner).values()],
            has_workers=runner.train_dataloader.num_workers > 0,
        )

    def restore(self, ranks: list[SavedAttributes] | None) -> None:
        """Restore this rank's attributes, and log what can't be restored.

        Call it after the hooks have been replayed.

        Args:
            ranks: Each rank's result of ``collect``. None if the checkpoint has no such entry.
        """
        runner = self._runner
        objects, lost = find_stateful_objects(runner), unrestorable_parts(runner)
        if ranks:
            local = ranks[runner.rank if len(ranks) == runner.world_size else 0]
            lost += [name for rank in ranks for name in rank['lost']]
            same_setup = ranks[0]['setup'] == _setup_digest(runner)
            runner.train_loop.stop_training = ranks[0]['stopped'] and same_setup
            undone = any(rank['undone'] for rank in ranks)
            moved = _present_names(local.get('transforms', []), _transforms(runner))
            has_workers = runner.train_dataloader.num_workers > 0
            for saved_name, saved in local['kept'].items():
                name = moved.get(saved_name, saved_name)
                baseline = self._baselines.get(name)
                if not (name in objects and baseline and baseline.class_name == saved['kind']):
                    keys = ', '.join(saved['values'])
                    lost.append(
                        f'{keys} of {saved_name} ({saved["kind"]}), which has moved or gone'
                    )
                    continue
                skipped = _restore_object(objects[name], baseline, saved, same_setup, undone)
                shown = _display_name(name, objects[name])
                lost += [f'{shown}.{key}' for key in skipped]
                if saved_name in moved and local['has_workers'] != has_workers:
                    lost.append(f'when changes to {shown} apply, which depends on having workers')
            self._record_workers_copy()
        else:
            lost += [
                f'whatever {_display_name(name, obj)} remembered, which this checkpoint lacks'
                for name, obj in objects.items()
                if isinstance(obj, Hook) or declared_state(obj)
            ]
        if lost:
            listed = ''.join(f'\n  {name}' for name in dict.fromkeys(lost))
            runner.logger.warning(f'The resume may not be exact. It does not restore:{listed}')

    def _snapshot(self) -> dict[str, _Baseline]:
        return _baselines_of(find_stateful_objects(self._runner))

    def _record_workers_copy(self) -> None:
        """Record the transforms if workers are about to start, as those get a copy of them."""
        loader = self._runner.train_dataloader
        if self._baselines and loader.num_workers and not loader.has_persistent_workers:
            self._in_workers = _baselines_of(_transforms(self._runner))

    def _unseen_by_workers(self) -> list[str]:
        """Describe the changes that the running workers lack, and a resume's workers will have."""
        loop, loader = self._runner.train_loop, self._runner.train_dataloader
        is_between_epochs = isinstance(loop, EpochBasedTrainLoop) and (
            loader.position[1] in (0, len(loader))
        )
        if not self._in_workers or (is_between_epochs and not loader.has_persistent_workers):
            return []
        return [
            f'the earlier value of {name} ({now.class_name}).{key}, which the workers still used'
            for name, now in _baselines_of(_transforms(self._runner)).items()
            if (copied := self._in_workers.get(name)) and copied.class_name == now.class_name
            for key in changed_names(copied.started, now.started)
        ]


def _baselines_of(objects: dict[str, object]) -> dict[str, _Baseline]:
    baselines = {}
    for name, obj in objects.items():
        stamps = {key: stamp(value) for key, value in state_attributes(obj).items()}
        baselines[name] = _Baseline(type(obj).__name__, stamps, stamps)
    return baselines


def _present_names(saved_classes: list[str], present: dict[str, object]) -> dict[str, str]:
    """Return each saved transform's name in the present pipeline, or '' if that is unclear.

    Transforms of one class are matched in their order, unless their number has changed.
    """
    names: dict[str, str] = {}
    for class_name in set(saved_classes):
        old = [f'pipeline.{at}' for at, saved in enumerate(saved_classes) if saved == class_name]
        new = [name for name, one in present.items() if type(one).__name__ == class_name]
        names |= dict(zip(old, new if len(new) == len(old) else [''] * len(old), strict=True))
    return names


def _pack_changes(obj: Any, baseline: _Baseline) -> tuple[dict[str, object], list[str], list[str]]:
    """Return the packed changes, the names that can't be packed, and the names of skipped logs."""
    if has_state_dict(obj):
        changed = {_STATE_DICT: obj.state_dict()}
    else:
        now, always = state_attributes(obj), baseline.switched.union(declared_state(obj))
        changed = {
            k: v for k, v in now.items() if k in always or stamp(v) != baseline.started.get(k)
        }
    values, failed, logs = {}, [], []
    for key, value in changed.items():
        is_records = isinstance(value, list) and any(isinstance(item, dict) for item in value)
        if is_records and not isinstance(obj, Hook) and key not in baseline.switched:
            logs.append(key)  # A log grows at each step, and would make each checkpoint larger.
            continue
        try:
            values[key] = pack(value)
        except NotPlainError:
            if key not in baseline.switched:
                failed.append(key)
    return values, failed, logs


def _restore_object(
    obj: Any, baseline: _Baseline, saved: SavedObject, same_setup: bool, undone: bool
) -> list[str]:
    """Restore an object's attributes. Return the names of those left at a different value."""
    present, skipped = state_attributes(obj), []
    new_options = changed_names(saved['given'], _digests(baseline.given))
    for key, packed in saved['values'].items():
        is_option = new_options and saved['started'][key] != digest(baseline.started.get(key))
        # A hook's flag may record that it has made a change that the checkpoint lost. If the flag
        # is not restored, the hook makes that change again.
        is_done_flag = undone and isinstance(obj, Hook) and isinstance(packed, bool)
        try:
            if key == _STATE_DICT:
                obj.load_state_dict(unpack(packed))
                for option in present.keys() & new_options:
                    _assign(obj, option, present[option])
            elif key in declared_state(obj):
                _assign(obj, key, unpack(packed))
            elif key in saved['switched'] and not same_setup:
                continue  # The hooks have just been replayed under the new config.
            elif not (is_option or is_done_flag):
                _assign(obj, key, unpack(packed, present.get(key)))
            elif stamp(unpack(packed)) != stamp(present.get(key)):
                skipped.append(key)
        except (NotPlainError, AttributeError):
            skipped.append(key)
    if same_setup:
        baseline.switched.update(saved['switched'])
    return skipped


def _assign(obj: object, dotted_name: str, value: object) -> None:
    *path, name = dotted_name.split('.')
    parent = reduce(getattr, path, obj)
    present = getattr(parent, name, None)
    # Update a list or dict in place, as another object may refer to it too.
    if type(present) is type(value) and present is not value:
        if isinstance(present, list) and isinstance(value, list):
            present[:] = value
            return
        if isinstance(present, dict) and isinstance(value, dict):
            present.clear()
            present.update(value)
            return
    setattr(parent, name, value)


def _digests(stamps: dict[str, str]) -> dict[str, str]:
    return {key: digest(value) for key, value in stamps.items()}


def _display_name(name: str, obj: object) -> str:
    return name if isinstance(obj, Hook) else f'{name} ({type(obj).__name__})'


def _setup_digest(runner: Runner) -> str:
    configs = runner.cfg.get('custom_hooks') or ()
    hooks = [sorted(flatten_settings(config).items()) for config in configs]
    return digest(repr((hooks, runner.max_epochs)))


def _runs_after_saving(runner: Runner, obj: object) -> bool:
    if not isinstance(obj, Hook):
        return False
    earlier = runner.hooks[: runner.hooks.index(obj)]
    return any(isinstance(hook, CheckpointHook) for hook in earlier)


def _move_early_stopping_before_saving(runner: Runner) -> None:
    """Move hooks with declared state before the first ``CheckpointHook``.

    ``EarlyStoppingHook`` has the lowest priority, so a checkpoint that is saved after a validation
    would lack what the hook learns from that validation.
    """
    hooks = runner.hooks
    for hook in [h for h in hooks if declared_state(h) and _runs_after_saving(runner, h)]:
        hooks.remove(hook)
        hooks.insert(next(i for i, h in enumerate(hooks) if isinstance(h, CheckpointHook)), hook)


class _NestedObject:
    """Placeholder for a nested object, such as a meter, whose attributes are listed separately."""


def find_stateful_objects(runner: Runner) -> dict[str, object]:
    """Return the objects to track, by names that are the same in a resumed run."""
    found: dict[str, object] = {}
    seen: Counter[str] = Counter()
    for hook in filter(_is_tracked, runner.hooks):
        # A best score means nothing for another metric.
        name, monitor = type(hook).__name__, getattr(hook, 'monitor', None)
        name += f' of {monitor}' if isinstance(monitor, str) else ''
        seen[name] += 1
        found[name if seen[name] == 1 else f'{name} {seen[name]}'] = hook
    model = unwrapped_model(runner)
    found |= dict(model.named_modules(prefix='model')) | dict(model.named_parameters('model'))
    return found | _transforms(runner)


def _transforms(runner: Runner) -> dict[str, object]:
    transforms = with_nested(pipeline_transforms(runner.train_dataloader.dataset))
    return {f'pipeline.{number}': transform for number, transform in enumerate(transforms)}


def state_attributes(obj: object) -> dict[str, object]:
    """Return the attributes that may hold state. Those of a nested object have dotted names."""
    if isinstance(obj, nn.Parameter):
        return {'requires_grad': obj.requires_grad}
    if isinstance(obj, Hook) and _is_from_host(obj):
        return {name: getattr(obj, name, None) for name in declared_state(obj)}
    if has_results_cache(obj):
        return {}
    found = dict(getattr(obj, '__dict__', {}))
    if isinstance(obj, nn.Module):
        unsaved = {name: getattr(obj, name) for name in obj._non_persistent_buffers_set}
        found = {name: found[name] for name in found.keys() - _NOT_MODULE_STATE} | unsaved
    if _package(obj) == 'mmbatch':  # Our private attributes are only caches.
        return {name: value for name, value in _flatten(found, 0).items() if name[0] != '_'}
    return _flatten(found, 2 if isinstance(obj, (Hook, nn.Module)) else 0)


def declared_state(obj: object) -> list[str]:
    """Return the attributes that the host's table lists as this object's state, not options."""
    require_private_names('resuming host modules', obj)
    hosts = ((find_host(base.__module__), base.__name__) for base in type(obj).__mro__)
    return [
        name
        for host, class_name in hosts
        if host
        for name in host.stateful_attributes.get(class_name, '').split()
    ]


def has_state_dict(obj: object) -> bool:
    is_hook = isinstance(obj, Hook)
    return is_hook and hasattr(obj, 'state_dict') and hasattr(obj, 'load_state_dict')


def unrestorable_parts(runner: Runner) -> list[str]:
    """Describe the parts of this run whose state no checkpoint holds."""
    loader, found = runner.train_dataloader, []
    sampler = loader.sampler.index_sampler
    is_known = _is_from_host(sampler) and _package(sampler) != 'torch'
    if not is_known and type(sampler) is not DistributedSampler:
        found.append(f'{type(sampler).__name__}, unless its seed and set_epoch decide its order')
    in_model = set(runner.model.modules())
    for hook in filter(_is_tracked, runner.hooks):
        saves = type(hook).before_save_checkpoint is not Hook.before_save_checkpoint
        if not (saves or has_state_dict(hook)):
            found += [
                f'{type(hook).__name__}.{name}, if it changes'
                for name, value in vars(hook).items()
                if isinstance(value, nn.Module) and value not in in_model
            ]
    return found


def _is_tracked(hook: Hook) -> bool:
    if isinstance(hook, CheckpointHook) or not allows_replay(hook):
        return False
    return not _is_from_host(hook) or bool(declared_state(hook))


def _is_from_host(obj: object) -> bool:
    """Return whether its class comes from a package in ``HOSTS``, and not from the user."""
    return find_host(type(obj).__module__) is not None


def _package(obj: object) -> str:
    return str(type(obj).__module__).partition('.')[0]


def _flatten(found: dict[str, object], depth: int) -> dict[str, object]:
    flat: dict[str, object] = {}
    for name, value in found.items():
        is_activation = isinstance(value, Tensor) and value.grad_fn is not None
        if is_activation or isinstance(value, _SHARED_TYPES):
            continue
        is_object = hasattr(value, '__dict__') and not isinstance(value, (Sized, type, *GENERATORS))
        if depth and is_object and _package(value) not in _LIBRARIES:
            inner = _flatten(vars(value), depth - 1)
            if _package(value) == 'mmbatch':
                inner = {key: item for key, item in inner.items() if key[0] != '_'}
            flat |= {name: _NestedObject} | {f'{name}.{key}': item for key, item in inner.items()}
        else:
            flat[name] = value
    return flat
