"""Stand-ins for what an inspection does without: the model and the other ranks."""

from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from importlib import import_module
from typing import Any
from unittest.mock import MagicMock, patch

from mmengine.registry import MODELS
from torch import nn


class NoModel:
    """Has the model's own data preprocessor, and lets a hook read or set anything else."""

    def __init__(self, config: Mapping[str, Any]) -> None:
        self.data_preprocessor: nn.Module = MODELS.build(_preprocessor_config(config))

    def modules(self) -> Iterator[nn.Module]:
        return self.data_preprocessor.modules()

    def __getattr__(self, name: str) -> Any:
        if name == 'module' or name.startswith('__'):
            raise AttributeError(name)
        return vars(self).setdefault(name, MagicMock())


def _preprocessor_config(model: Mapping[str, Any]) -> dict[str, Any]:
    """With the defaults that the model's constructor would fill in."""
    config = dict(model.get('data_preprocessor') or {})
    kind = model.get('type')
    with MODELS.switch_scope_and_registry(model.get('_scope_')) as registry:
        kind = registry.get(kind) if isinstance(kind, str) else kind
    bases = {f'{c.__module__.partition(".")[0]}.{c.__name__}' for c in getattr(kind, '__mro__', ())}
    if 'mmbatch.TokenLabelClassifier' in bases:
        config.setdefault('type', 'mmbatch.ClsDataPreprocessor')
        if config['type'] == 'mmbatch.ClsDataPreprocessor':
            config = {**_timm_statistics(model.get('backbone')), **config}
    elif 'mmpretrain.BaseClassifier' in bases:
        config.setdefault('type', 'mmpretrain.ClsDataPreprocessor')
        config.setdefault('batch_augments', model.get('train_cfg'))
    if '_scope_' in model:
        config.setdefault('_scope_', model['_scope_'])
    return {'type': 'BaseDataPreprocessor', **config}


def _timm_statistics(backbone: Any) -> dict[str, Any]:
    if not isinstance(backbone, str):
        return {}
    from timm.models import get_pretrained_cfg

    known = get_pretrained_cfg(backbone)
    return {k: [255 * value for value in getattr(known, k)] for k in ('mean', 'std') if known}


@contextmanager
def pretended_ranks(world_size: int, rank: int) -> Iterator[MagicMock]:
    """Make MMEngine report a process group, in which every collective call does nothing."""
    group = MagicMock()
    group.get_world_size.return_value, group.get_rank.return_value = world_size, rank
    with (
        patch.object(import_module('mmengine.dist.utils'), 'torch_dist', group),
        patch.object(import_module('mmengine.dist.dist'), 'get_world_size', return_value=1),
    ):
        yield group
