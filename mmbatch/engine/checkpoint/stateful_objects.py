"""Finds what may count or remember outside the checkpoint: hooks, the model's parts and steps."""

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

#: Parts of the run that an attribute only points to.
_AMBIENT = (Runner, Hook, MessageHub, logging.Logger, Visualizer, BaseOptimWrapper, nn.Module)
_OF_ANY_MODULE = frozenset([*vars(nn.Module()), '_is_init', '_params_init_info'])
_SCRATCH = frozenset(name for host in HOSTS for name in host.temporary_attributes.split())
_LIBRARIES = frozenset([*sys.stdlib_module_names, 'torch', 'numpy', 'mmengine']) - {'__main__'}


class Helper:
    """Stands for an object, such as a meter, whose own attributes are listed after it."""


def owners(runner: Runner) -> dict[str, object]:
    """By names that are the same in a resumed run."""
    found: dict[str, object] = {}
    seen: Counter[str] = Counter()
    for hook in filter(_is_followed, runner.hooks):
        # A best score means nothing for another metric.
        name, monitor = type(hook).__name__, getattr(hook, 'monitor', None)
        name += f' of {monitor}' if isinstance(monitor, str) else ''
        seen[name] += 1
        found[name if seen[name] == 1 else f'{name} {seen[name]}'] = hook
    model = unwrapped_model(runner)
    found |= dict(model.named_modules(prefix='model')) | dict(model.named_parameters('model'))
    steps = with_nested(pipeline_transforms(runner.train_dataloader.dataset))
    return found | {f'pipeline.{number}': step for number, step in enumerate(steps)}


def attributes(owner: object) -> dict[str, object]:
    """Those that may hold its memory. A helper's have dotted names."""
    if isinstance(owner, nn.Parameter):
        return {'requires_grad': owner.requires_grad}
    if isinstance(owner, Hook) and _is_shipped(owner):
        return {name: getattr(owner, name, None) for name in remembered(owner)}
    if has_results_cache(owner):
        return {}
    found = dict(getattr(owner, '__dict__', {}))
    if isinstance(owner, nn.Module):
        unsaved = {name: getattr(owner, name) for name in owner._non_persistent_buffers_set}
        found = {name: found[name] for name in found.keys() - _OF_ANY_MODULE - _SCRATCH} | unsaved
    if _package(owner) == 'mmbatch':  # Ours follow from the step, and keep only caches.
        return {name: value for name, value in _flat(found, 0).items() if name[0] != '_'}
    return _flat(found, 2 if isinstance(owner, (Hook, nn.Module)) else 0)


def remembered(owner: object) -> list[str]:
    """The attributes that a host's record lists for it. None of them is an option."""
    hosts = ((find_host(base.__module__), base.__name__) for base in type(owner).__mro__)
    return [
        name
        for host, kind in hosts
        if host
        for name in host.stateful_attributes.get(kind, '').split()
    ]


def keeps_own_state(owner: object) -> bool:
    is_hook = isinstance(owner, Hook)
    return is_hook and hasattr(owner, 'state_dict') and hasattr(owner, 'load_state_dict')


def never_exact(runner: Runner) -> list[str]:
    """The parts of this run whose state no checkpoint holds."""
    loader, found = runner.train_dataloader, []
    sampler = loader.sampler.picker
    is_known = _is_shipped(sampler) and _package(sampler) != 'torch'
    if not is_known and type(sampler) is not DistributedSampler:
        found.append(f'{type(sampler).__name__}, unless its seed and set_epoch decide its order')
    for step in with_nested(pipeline_transforms(loader.dataset)) if loader.num_workers else ():
        if any(isinstance(value, GENERATORS) for value in attributes(step).values()):
            found.append(f"{type(step).__name__}'s own generator, which each worker copies")
    in_model = set(runner.model.modules())
    for hook in filter(_is_followed, runner.hooks):
        saves = type(hook).before_save_checkpoint is not Hook.before_save_checkpoint
        if not (saves or keeps_own_state(hook)):
            found += [
                f'{type(hook).__name__}.{name}, if it changes'
                for name, value in vars(hook).items()
                if isinstance(value, nn.Module) and value not in in_model
            ]
    return found


def _is_followed(hook: Hook) -> bool:
    if isinstance(hook, CheckpointHook) or not allows_replay(hook):
        return False
    return not _is_shipped(hook) or bool(remembered(hook))


def _is_shipped(thing: object) -> bool:
    return find_host(type(thing).__module__) is not None


def _package(thing: object) -> str:
    return str(type(thing).__module__).partition('.')[0]


def _flat(found: dict[str, object], depth: int) -> dict[str, object]:
    flat: dict[str, object] = {}
    for name, value in found.items():
        # A tensor in the graph is the last step's activation.
        if isinstance(value, _AMBIENT) or (isinstance(value, Tensor) and value.grad_fn is not None):
            continue
        is_object = hasattr(value, '__dict__') and not isinstance(value, (Sized, type, *GENERATORS))
        if depth and is_object and _package(value) not in _LIBRARIES:
            inner = _flat(vars(value), depth - 1)
            if _package(value) == 'mmbatch':
                inner = {key: item for key, item in inner.items() if key[0] != '_'}
            flat |= {name: Helper} | {f'{name}.{key}': item for key, item in inner.items()}
        else:
            flat[name] = value
    return flat
