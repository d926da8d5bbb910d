"""Replaces a run's stock parts with mmbatch's, without changing the run's config.

The Runner is built from the user's config and saves that config, so a checkpoint loads where
mmbatch is not installed. The swaps are made afterwards:

- The model's data preprocessor and batch resize are already built, and are replaced in the model.
- The train loop and its loader are built later, from the Runner's private copies of their configs.
  Only those copies are changed.

``mmbatch.engine.loops.loader`` swaps the parts of a loader that a hook builds during the run, and
``mmbatch.tracing`` swaps the pipeline's transforms.
"""

from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple

from mmengine.config import Config
from mmengine.registry import DATA_SAMPLERS, LOOPS, Registry
from mmengine.runner import EpochBasedTrainLoop, IterBasedTrainLoop, Runner
from torch import nn

import mmbatch
from mmbatch.engine.launch.config import nested_dicts, type_name
from mmbatch.engine.loops.loader import can_group_instead
from mmbatch.engine.loops.train import PlannedLoop
from mmbatch.errors import InputError, check_flag
from mmbatch.hosts import find_host
from mmbatch.hosts.mmengine.preprocessors import host_resize_options
from mmbatch.hosts.mmengine.runner import unbuilt_train_configs, unwrapped_model
from mmbatch.tracing.tested import forget_if_patched, why_untested

#: The methods whose code must be on the tested list for a module to be swapped.
MODULE_METHODS = ('__call__', 'forward')
_PREPROCESSOR = 'model.data_preprocessor'
_TITLE = 'mmbatch replaces these parts (with --no-swap, only the loop and the batch sampler):'


class Swap(NamedTuple):
    """One row of the log's table: a key of the config, its stock part, and what became of that."""

    key: str
    stock: str
    outcome: str


def swap_parts(runner: Runner, trains: bool = True) -> None:
    """Swap the parts of a newly built Runner, and log a table of the swaps.

    With ``train_cfg.swap=False``, only the loop and the batch sampler are swapped.
    """
    forget_if_patched()
    loop, loader = unbuilt_train_configs(runner) if trains else ({}, {})
    swaps = [*_swap_loop(loop), *_swap_batch_sampler(loader)]
    if _is_enabled(runner.cfg):
        swaps += _swap_collate(loader)
    swaps += swap_modules(unwrapped_model(runner), runner.cfg)
    if swaps:
        rows = [f'  {key:<42} {stock} {outcome}' for key, stock, outcome in swaps]
        runner.logger.info('\n'.join([_TITLE, *rows]))


def swap_modules(model: nn.Module, cfg: Config) -> list[Swap]:
    """Swap the data preprocessor and the batch resize of a model that was built from ``cfg``."""
    config = cfg.model.get('data_preprocessor') if isinstance(cfg.get('model'), dict) else None
    preprocessor = getattr(model, 'data_preprocessor', None)
    if not (_is_enabled(cfg) and isinstance(config, dict) and isinstance(preprocessor, nn.Module)):
        return []
    forget_if_patched()
    swaps, augments = [], getattr(preprocessor, 'batch_augments', None)
    if isinstance(augments, nn.ModuleList):
        swaps = [
            _swap_resize(augments, i) for i, one in enumerate(augments) if _is_replaceable(one)
        ]
    if _is_replaceable(preprocessor) and _packs_single_images(cfg, preprocessor):
        swaps.append(_swap_preprocessor(preprocessor, config))
    return swaps


def _is_enabled(cfg: Config) -> bool:
    loop = cfg.get('train_cfg')
    return bool(loop) and check_flag('train_cfg.swap', loop.get('swap', True))


def _swap_loop(loop: dict[str, Any]) -> Iterator[Swap]:
    if 'type' in loop:
        cls = _class_of(loop, LOOPS)
    elif 'by_epoch' in loop:
        cls = EpochBasedTrainLoop if loop['by_epoch'] else IterBasedTrainLoop
    else:  # MMEngine can test with such a config, though it can't train.
        return
    if cls in (EpochBasedTrainLoop, IterBasedTrainLoop):
        loop['type'] = f'mmbatch.{cls.__name__}'
        yield Swap('train_cfg', cls.__name__, f'-> {loop["type"]}')
    elif not (isinstance(cls, type) and issubclass(cls, PlannedLoop)):
        loop.pop('swap', None)  # Only mmbatch's loops take this option.
        return
    loop.pop('by_epoch', None)  # Many base configs set it, and MMEngine refuses it beside a type.


def _swap_batch_sampler(loader: dict[str, Any]) -> Iterator[Swap]:
    """Let mmbatch's sampler group by aspect ratio, as a host's grouping would break its quotas."""
    if not (stock := _class_of(loader.get('batch_sampler'), DATA_SAMPLERS)):
        return
    ours = _class_of(loader.get('sampler'), DATA_SAMPLERS)
    if can_group_instead(ours, stock):
        loader['batch_sampler'] = None
        groups = loader['sampler'].setdefault('group_by_aspect', True)
        outcome = f'-> mmbatch.{ours.__name__}(group_by_aspect={groups})'
        yield Swap('train_dataloader.batch_sampler', stock.__name__, outcome)


def _swap_collate(loader: dict[str, Any]) -> Iterator[Swap]:
    stock = {'type': 'pseudo_collate'}
    if loader.get('num_workers') and loader.get('collate_fn', stock) == stock:
        loader['collate_fn'] = {'type': 'mmbatch.fast_collate'}
        yield Swap('train_dataloader.collate_fn', 'pseudo_collate', '-> mmbatch.fast_collate')


def _swap_resize(augments: nn.ModuleList, index: int) -> Swap:
    stock, key = augments[index], f'{_PREPROCESSOR}.batch_augments.{index}'
    name = type(stock).__name__
    try:
        _refuse_edited(stock)
        if stock._forward_hooks or stock._forward_pre_hooks:
            raise InputError('It has forward hooks.')
        augments[index] = getattr(mmbatch, name)(**host_resize_options(stock))
    except InputError as reason:
        return Swap(key, name, f'is left alone: {reason}')
    return Swap(key, name, f'-> mmbatch.{name}')


def _swap_preprocessor(stock: nn.Module, config: Mapping[str, object]) -> Swap:
    """Change the module's class in place. mmbatch's class has the same attributes as the host's.

    The module keeps its device, its hooks and any setting that the model's constructor changed.
    """
    name = type(stock).__name__
    options = {k: v for k, v in config.items() if k not in ('type', '_scope_', 'batch_augments')}
    try:
        _refuse_edited(stock)
        # mmbatch's class raises here if it doesn't support these options.
        stock.__class__ = type(getattr(mmbatch, name)(**options))
    except (InputError, TypeError) as reason:
        return Swap(_PREPROCESSOR, name, f'is left alone: {reason}')
    return Swap(_PREPROCESSOR, name, f'-> mmbatch.{name}')


def _is_replaceable(module: nn.Module) -> bool:
    """Return whether a host's table lists this exact class. A subclass is not listed."""
    host = find_host(type(module).__module__)
    is_listed = host is not None and type(module).__name__ in host.replaceable_modules.split()
    # Before mmpose 1.2, PoseDataPreprocessor has no forward of its own, and gives other results.
    return is_listed and 'forward' in vars(type(module))


def _refuse_edited(module: nn.Module) -> None:
    """Raise if the module's code was edited or patched, as a swap would lose the change."""
    if reason := why_untested(module, *MODULE_METHODS):
        raise InputError(reason)


def _packs_single_images(cfg: Config, preprocessor: nn.Module) -> bool:
    """Return whether each sample is one image, and not video frames, scales or only keypoints."""
    host = find_host(type(preprocessor).__module__)
    loaders = [cfg.get(f'{split}_dataloader') for split in ('train', 'val', 'test')]
    nodes = [node for _, node in nested_dicts(loaders, '')]
    names = {type_name(node['type']) for node in nodes if 'type' in node}
    if host is None or any(node.get('aug_scales') for node in nodes):
        return False
    packers = {name for name in names if 'Pack' in name}
    loads_images = not names.isdisjoint({'LoadImage', 'LoadImageFromFile'})
    return (
        loads_images
        and packers == set(host.trace_modes.get('packing', '').split())
        and not any('Video' in name for name in names)
    )


def _class_of(config: object, registry: Registry) -> Any:
    """Return the class that ``registry`` would build from ``config``, or None if there is none."""
    if not isinstance(config, dict):
        return None
    if not isinstance(name := config.get('type'), str):
        return name
    with registry.switch_scope_and_registry(config.get('_scope_')) as scoped:
        return scoped.get(name)
