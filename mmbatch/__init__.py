"""mmbatch decides what goes into a training batch.

Public names are imported on first use, so ``import mmbatch`` loads neither torch nor a host.
"""

from importlib import import_module
from typing import Any

__version__ = '0.1.0'

_HOMES = {
    'MultiSourceSampler': 'datasets.multi_source_sampler',
    'DistributedBalancedSampler': 'datasets.balanced_sampler',
    'MultiScaleSampler': 'datasets.multi_scale_sampler',
    'PlannedDataset': 'datasets.planned_dataset',
    'PlannedPartners': 'datasets.planned_partners',
    'ResizeToPlan': 'datasets.resize_to_plan',
    'BatchSyncRandomResize': 'models.batch_resize',
    'EpochBasedTrainLoop': 'engine.loops',
    'IterBasedTrainLoop': 'engine.loops',
}

__all__ = list(_HOMES)


def __getattr__(name: str) -> Any:
    if name == 'ops':
        return import_module('.ops', __name__)
    if name not in _HOMES:
        raise AttributeError(f'module {__name__!r} has no attribute {name!r}')
    return getattr(import_module(f'.{_HOMES[name]}', __name__), name)


def __dir__() -> list[str]:
    return sorted([*globals(), *__all__])
