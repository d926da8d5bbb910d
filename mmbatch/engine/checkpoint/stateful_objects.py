"""Finds the hooks, modules and transforms that may keep state outside any ``state_dict``."""

import logging
import sys
from collections import Counter
from collections.abc import Sized

from mmengine.hooks import CheckpointHook, Hook
from mmengine.logging import MessageHub
from mmengine.optim import BaseOptimWrapper
from mmengine.runner import Runner
from mmengine.visualization import Visualizer
from torch import Tensor, nn
from torch.utils.data import DistributedSampler

from mmbatch.datasets.pipelines import has_results_cache, pipeline_transforms, with_nested
from mmbatch.engine.checkpoint.replay import allows_replay
from mmbatch.engine.checkpoint.serialization import GENERATORS
from mmbatch.hosts import HOSTS, find_host
from mmbatch.hosts.mmengine.runner import unwrapped_model
from mmbatch.hosts.private_names import require_private_names

#: An attribute of these types refers to another part of the run, and is not the object's state.
_SHARED_TYPES = (Runner, Hook, MessageHub, logging.Logger, Visualizer, BaseOptimWrapper, nn.Module)
#: The attributes that every module has, and those that a host's modules set anew at each step.
_NOT_MODULE_STATE = {*vars(nn.Module()), '_is_init', '_params_init_info'}
_NOT_MODULE_STATE |= {name for host in HOSTS for name in host.temporary_attributes.split()}
_LIBRARIES = frozenset([*sys.stdlib_module_names, 'torch', 'numpy', 'mmengine']) - {'__main__'}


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
    transforms = with_nested(pipeline_transforms(runner.train_dataloader.dataset))
    return found | {f'pipeline.{number}': transform for number, transform in enumerate(transforms)}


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
