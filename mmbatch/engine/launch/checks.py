"""Finds a config's mistakes before anything is built."""

import os
from collections.abc import Iterator, Mapping
from importlib import import_module
from pathlib import Path

from mmengine.config import Config
from mmengine.config.utils import MODULE2PACKAGE

from mmbatch.engine.launch.config import require_package
from mmbatch.engine.launch.errors import broken_import
from mmbatch.engine.launch.nodes import nested_dicts
from mmbatch.errors import InputError

#: The parts of a config that name the data which a training run reads.
TRAINING_DATA = ('train_dataloader', 'val_dataloader', 'val_evaluator')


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
