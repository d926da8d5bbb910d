"""Changes a config as the hosts' own ``tools/train.py`` and ``tools/test.py`` do.

What differs between the hosts is in the ``scripts`` of their tables.
"""

import re
from pkgutil import resolve_name
from typing import Any

from mmengine.config import Config

from mmbatch.engine.launch.config import option_keys
from mmbatch.errors import InputError, check_int, check_number
from mmbatch.hosts import find_host
from mmbatch.hosts.host import Scripts

_VISUALIZATION = 'default_hooks.visualization'
_LOADERS = ('train_dataloader', 'val_dataloader', 'test_dataloader')


def scripts_of(cfg: Config) -> Scripts:
    host = find_host(cfg.get('default_scope'))
    return host.scripts if host else Scripts()


def loaders_of(cfg: Config) -> list[dict[str, Any]]:
    return [loader for key in _LOADERS if (loader := cfg.get(key))]


def apply_script_defaults(cfg: Config) -> None:
    """Fill in the defaults on which a host's configs rely, because its scripts set them."""
    scripts = scripts_of(cfg)
    if scripts.setup:
        resolve_name(scripts.setup)()
    if scripts.preprocessor_key in cfg and isinstance(cfg.get('model'), dict):
        cfg.model.setdefault('data_preprocessor', cfg[scripts.preprocessor_key])
    for loader in loaders_of(cfg):
        for name, value in scripts.loader_defaults.items():
            loader.setdefault(name, value)
        # torch refuses persistent workers with num_workers=0, which is common in --cfg-options.
        if loader.get('persistent_workers') and not loader.get('num_workers'):
            loader['persistent_workers'] = False
        # The host's collate function may not suit a pipeline with mmbatch's transforms, whose
        # samples can differ in shape.
        dataset = re.sub(r'mmbatch\.(named_source|Sources)', '', str(loader.get('dataset')))
        if scripts.collate_fn and 'mmbatch.' not in dataset:
            loader.setdefault('collate_fn', {'type': scripts.collate_fn})


def draw_predictions(
    cfg: Config,
    show: bool,
    show_dir: str | None,
    interval: int | None,
    wait_time: float | None,
    badcase: bool = False,
) -> None:
    """Turn on the host's hooks that draw predictions. The arguments are the command's options."""
    scripts = scripts_of(cfg)
    values: dict[str, object] = {}
    interval = scripts.interval if interval is None else check_int('--interval', interval, 1)
    wait_time = scripts.wait_time if wait_time is None else wait_time
    timing: dict[str, object] = {'interval': interval} if interval else {}
    timing |= {'wait_time': check_number('--wait-time', wait_time, 0)} if show else {}
    if show_dir is not None or (show and not badcase):
        _require_hook(cfg, 'visualization', '--show' if show_dir is None else '--show-dir')
        options = {scripts.draw_switch: True, 'show': show and not badcase, **timing}
        values |= {f'{_VISUALIZATION}.{name}': value for name, value in options.items()}
        if show_dir is not None:
            values[scripts.show_dir_key] = show_dir
    if badcase:
        hook = _require_hook(cfg, 'badcase', '--badcase')
        options = {scripts.draw_switch: True, 'show': show, **timing}
        if not hook.get('metric'):
            is_loss = hook.get('metric_type', 'loss') == 'loss'
            options['metric'] = cfg.model.head.loss if is_loss else cfg.test_evaluator
        values |= {f'default_hooks.badcase.{name}': value for name, value in options.items()}
    given = option_keys(cfg)
    cfg.merge_from_dict({key: value for key, value in values.items() if key not in given})


def _require_hook(cfg: Config, name: str, option: str) -> dict[str, Any]:
    if not scripts_of(cfg).draw_switch:
        raise InputError(
            f'{option} needs a config of mmdet, mmpose, mmpretrain or mmseg, but its default_scope '
            f"is {cfg.get('default_scope')!r}. Leave it out, and turn on the config's own hook."
        )
    if not (hook := (cfg.get('default_hooks') or {}).get(name)):
        raise InputError(f'{option} needs the hook default_hooks.{name}, which the config lacks.')
    return hook
