"""Mocks for the parts of a run that ``inspect`` doesn't have: the model and the other ranks."""

from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from importlib import import_module
from typing import Any

from mmengine.registry import MODELS
from torch import nn

from mmbatch.hosts import find_host
from mmbatch.patching import replaced


class NullObject:
    """Mock on which a hook may read, set or call anything, with no effect."""

    def __getattr__(self, name: str) -> 'NullObject':
        if name == 'module' or name.startswith('__'):
            raise AttributeError(name)
        return vars(self).setdefault(name, NullObject())

    def __call__(self, *args: object, **kwargs: object) -> 'NullObject':
        return NullObject()

    __getitem__ = __call__

    def __setitem__(self, key: object, value: object) -> None:
        pass

    def __iter__(self) -> Iterator[object]:
        return iter(())


class MockModel(NullObject):
    """Mock of a model. Only its data preprocessor is real."""

    def __init__(self, config: Mapping[str, Any]) -> None:
        self.data_preprocessor: nn.Module = MODELS.build(_preprocessor_config(config))
        self._container = nn.ModuleDict({'data_preprocessor': self.data_preprocessor})

    def modules(self) -> Iterator[nn.Module]:
        return self._container.modules()


def _preprocessor_config(model: Mapping[str, Any]) -> dict[str, object]:
    """Return the data preprocessor's config, with the defaults that the model would fill in."""
    config = dict(model.get('data_preprocessor') or {})
    cls = model.get('type')
    with MODELS.switch_scope_and_registry(model.get('_scope_')) as registry:
        cls = registry.get(cls) if isinstance(cls, str) else cls
    for base in getattr(cls, '__mro__', ()):
        if (host := find_host(base.__module__)) and base.__name__ == host.classifier:
            default_type = f'{host.package}.{host.preprocessor}'
            config.setdefault('type', default_type)
            if host.package != 'mmbatch':
                config.setdefault('batch_augments', model.get('train_cfg'))
            elif config['type'] == default_type:
                config = {**_timm_statistics(model.get('backbone')), **config}
    if '_scope_' in model:
        config.setdefault('_scope_', model['_scope_'])
    return {'type': 'BaseDataPreprocessor', **config}


def _timm_statistics(backbone: object) -> dict[str, list[float]]:
    if not isinstance(backbone, str):
        return {}
    from timm.models import get_pretrained_cfg

    known = get_pretrained_cfg(backbone)
    return {k: [255 * value for value in getattr(known, k)] for k in ('mean', 'std') if known}


class MockProcessGroup(NullObject):
    """Mock of ``torch.distributed`` for MMEngine, with a chosen rank and world size."""

    def __init__(self, world_size: int, rank: int) -> None:
        self.world_size, self.rank = world_size, rank

    def get_world_size(self, group: object = None) -> int:
        return self.world_size

    def get_rank(self, group: object = None) -> int:
        return self.rank


@contextmanager
def mock_ranks(world_size: int, rank: int) -> Iterator[MockProcessGroup]:
    """Make MMEngine report a process group, in which every collective call does nothing."""
    group = MockProcessGroup(world_size, rank)
    with (
        replaced(import_module('mmengine.dist.utils'), 'torch_dist', group),
        replaced(import_module('mmengine.dist.dist'), 'get_world_size', lambda group=None: 1),
    ):
        yield group
