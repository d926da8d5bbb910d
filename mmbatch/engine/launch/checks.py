"""Finds a config's mistakes before anything is built: in its host, its paths and its numbers."""

import math
import os
from collections.abc import Iterator, Mapping
from importlib import import_module
from numbers import Real
from pathlib import Path

from mmengine.config import Config
from mmengine.config.utils import MODULE2PACKAGE

from mmbatch.engine.launch.config import nested_dicts, require_package, type_name
from mmbatch.engine.launch.errors import broken_import
from mmbatch.errors import InputError, check_int, check_number

#: The parts of a config that name the data which a training run reads.
TRAINING_DATA = ('train_dataloader', 'val_dataloader', 'val_evaluator')
_LOADER = {'batch_size': (1, 2**24), 'num_workers': (0, 1024), 'prefetch_factor': (1, 2**16)}
#: The range of each whole number, by the part of the config that holds it.
_COUNTS: dict[str, Mapping[str, tuple[int, float]]] = {
    'train_dataloader': _LOADER,
    'val_dataloader': _LOADER,
    'test_dataloader': _LOADER,
    'randomness': {'seed': (0, 2**32 - 1)},
    'auto_scale_lr': {'base_batch_size': (1, math.inf)},
    'log_processor': {'window_size': (1, math.inf)},
}
#: The upper limits of a run's length. MMEngine's loops also accept a whole float, such as 9e4.
_LENGTHS = {'max_epochs': 10**6, 'max_iters': 10**10}
_NOT_NEGATIVE = (
    'lr', 'momentum', 'weight_decay', 'lr_mult', 'decay_mult',
    'begin', 'T_max', 'gamma', 'eta_min', 'eta_max', 'start_factor', 'end_factor',
)  # fmt: skip


def check_host(cfg: Config) -> None:
    """Check that the OpenMMLab package that ``default_scope`` names can be imported."""
    scope = cfg.get('default_scope')
    if scope == 'mmbatch':
        raise InputError(
            "default_scope='mmbatch' would hide the host's names. Set it to the host, such as "
            "'mmpose', or to 'mmengine', and write mmbatch's names as type='mmbatch.Name'."
        )
    if scope in MODULE2PACKAGE:
        require_package(scope, f'A config with default_scope={scope!r}')
        try:
            import_module(scope)
        except Exception as error:
            raise broken_import(scope, error) from error


def check_data(cfg: Config, *keys: str) -> None:
    """Check that the annotation files and image folders under ``keys`` exist.

    Otherwise a missing folder of validation images would show only after hours of training.
    Datasets with no annotation file may download themselves, so they are not checked.
    """
    missing = []
    for key in keys:
        nodes = list(nested_dicts(cfg.get(key), key))
        if any(node.get('backend', 'local') not in ('local', 'disk') for _, node in nodes):
            continue
        reads_images = any('LoadImage' in str(node.get('type')) for _, node in nodes)
        for where, node in nodes:
            missing += [
                f'  {path.absolute()}  ({where}.{field})'
                for field, path in _local_paths(node, reads_images)
                if not path.exists()
            ]
    if missing:
        shown = missing[:6] + [f'  and {len(missing) - 6} more'] * (len(missing) > 6)
        raise InputError(
            '\n'.join(['The config names data that does not exist:', *shown])
            + '\nPut or link the data there, or correct the paths in the config.'
        )


def _local_paths(node: Mapping[str, object], reads_images: bool) -> Iterator[tuple[str, Path]]:
    if not node.get('ann_file'):
        return
    fields = {'ann_file': node['ann_file']}
    if reads_images:
        prefix = node.get('data_prefix')
        if isinstance(prefix, Mapping):
            prefix = prefix.get('img', prefix.get('img_path'))
        fields['data_prefix'] = prefix
    root = str(node.get('data_root') or '')
    for field, path in fields.items():
        if isinstance(path, str) and '://' not in root + path:
            yield field, Path(os.path.expanduser(root), os.path.expanduser(path))


def check_numbers(cfg: Config) -> None:
    """Check the numbers in a config. With a bad one, MMEngine fails late or not at all."""
    for part, ranges in _COUNTS.items():
        for key, value in _settings(cfg.get(part)).items():
            if key in ranges:
                check_int(f'{part}.{key}', value, *ranges[key])
    _check_loop(_settings(cfg.get('train_cfg')))
    for part in ('optim_wrapper', 'param_scheduler'):
        for where, node in nested_dicts(cfg.get(part), part):
            _check_optimization(where, _settings(node))
    for part in ('default_hooks', 'custom_hooks'):
        for where, node in nested_dicts(cfg.get(part), part):
            _check_hook(where, _settings(node))


def _check_loop(loop: Mapping[str, object]) -> None:
    for key, limit in _LENGTHS.items():
        if key in loop:
            name = f'train_cfg.{key}, which sets the number of steps,'
            check_int(name, _int_if_whole(loop[key]), 1, limit)
    if 'val_begin' in loop:
        _check_interval('train_cfg.val_begin', loop['val_begin'], -math.inf)
    _check_interval('train_cfg.val_interval', loop.get('val_interval', 1))
    pairs = loop.get('dynamic_intervals', [])
    for pair in pairs if isinstance(pairs, (list, tuple)) else [pairs]:
        if not isinstance(pair, (list, tuple)) or len(pair) != 2:
            raise InputError(
                f'train_cfg.dynamic_intervals must list (start, interval) pairs, but got {pairs!r}.'
            )
        _check_interval('An interval in train_cfg.dynamic_intervals', pair[1])


def _check_optimization(where: str, node: Mapping[str, object]) -> None:
    for key, value in node.items():
        for item in value if isinstance(value, (list, tuple)) else [value]:
            if key in _NOT_NEGATIVE and isinstance(item, (Real, str)):
                check_number(f'{where}.{key}', item)
            elif isinstance(item, float) and math.isnan(item):
                raise InputError(f'{where}.{key} must be a number, but got {value!r}.')
    if 'accumulative_counts' in node:
        check_int(f'{where}.accumulative_counts', _int_if_whole(node['accumulative_counts']))
    if node.get('step_size') == 0:
        raise InputError(f'{where}.step_size must be above 0, but got 0.')
    begin, end = node.get('begin', 0), node.get('end')
    if isinstance(begin, (int, float)) and isinstance(end, (int, float)) and end <= begin:
        raise InputError(f'{where}.end must be past its begin, {begin}, but got {end}.')


def _check_hook(where: str, hook: Mapping[str, object]) -> None:
    name = type_name(hook.get('type'))
    if name == 'CheckpointHook' or where == 'default_hooks.checkpoint':
        # An interval below 1 means never, and a max_keep_ckpts below 1 means no limit.
        _check_interval(f'{where}.interval', hook.get('interval', -1), -math.inf)
        check_int(f'{where}.max_keep_ckpts', hook.get('max_keep_ckpts', -1), -(2**63), 2**31)
        _check_interval(f'{where}.save_begin', hook.get('save_begin', 0), 0)
    elif name in ('LoggerHook', 'EMAHook') or where == 'default_hooks.logger':
        check_int(f'{where}.interval', hook.get('interval', 1))


def _check_interval(name: str, value: object, low: float = 1) -> None:
    if value != math.inf:
        check_int(name, _int_if_whole(value), low)  # type: ignore[arg-type]


def _int_if_whole(value: object) -> object:
    return int(value) if isinstance(value, float) and value.is_integer() else value


def _settings(node: object) -> Mapping[str, object]:
    return {k: v for k, v in node.items() if v is not None} if isinstance(node, Mapping) else {}
