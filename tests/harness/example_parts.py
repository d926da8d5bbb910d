"""Builds one ``dict(type='mmbatch.Name')`` of the manual, on stand-ins for the user's run."""

from collections.abc import Mapping

import numpy as np
import torch
from mmengine import DefaultScope
from mmengine.model import BaseModel
from mmengine.runner import Runner
from torch.utils.data import ConcatDataset, DataLoader, Dataset

import mmbatch
from mmbatch import registry
from tests.harness import ROOT

REGISTRIES = [each for each in vars(registry).values() if getattr(each, 'scope', '') == 'mmbatch']


class Source(Dataset):
    targets = (0, 1, 2, 2)

    def __init__(self, name=None):
        self.source_name = name

    def __len__(self):
        return len(self.targets)


class Model(BaseModel):
    def forward(self, *arguments):
        raise NotImplementedError


class BareRunner(Runner):
    def _log_env(self, env_cfg):
        """Describing the machine takes seconds."""

    def dump_config(self):
        """So does formatting the config."""


def sources_for(ratio):
    if isinstance(ratio, Mapping) and (first := ratio.get(0, ratio.get('0'))):  # A schedule.
        ratio = first
    names = ratio if isinstance(ratio, Mapping) else [None] * len(ratio or [1])
    return ConcatDataset([Source(name) for name in names])


def given_by_the_run(name, options):
    """The arguments that MMEngine, or a base config, would add."""
    if name in ('MultiSourceSampler', 'DistributedBalancedSampler'):
        return dict(dataset=sources_for(options.get('source_ratio')), batch_size=8)
    if name == 'MultiScaleSampler':
        sampler = mmbatch.MultiSourceSampler(Source(), 8)
        return dict(sampler=sampler, aspect_ratios=[1.0] * 4)
    if name.endswith('TrainLoop'):
        loader = DataLoader(Source(), 2, sampler=mmbatch.MultiSourceSampler(Source(), 2))
        length = 'max_epochs' if name.startswith('Epoch') else 'max_iters'
        return {'runner': BareRunner(Model(), 'run'), 'dataloader': loader, length: 1}
    samples = [(np.zeros((3, 32, 32), np.uint8), 0)] * 2
    return {
        'fast_collate': dict(data_batch=samples),
        'token_label_collate': dict(samples=samples),
        'ImageFolder': dict(lazy_init=True),
        'Sources': dict(lazy_init=True),
        'named_source': dict(lazy_init=True),
        'AverageViews': dict(module=Model()),
        'RoIAlign': dict(aligned=True),
    }.get(name, {})


#: For the values that name the user's own code or files, or a download.
STAND_INS = {
    'ImageFolder': dict(pipeline=[]),  # Its steps are built one by one.
    'LoadLabelMap': dict(root=ROOT / 'tests/label_maps/label_maps_v2/maps'),
    'PlannedPartners': dict(transform=torch.nn.Identity()),
    'TokenLabelClassifier': dict(
        backbone=dict(type='mmbatch.SmallCNN'), pretrained=False, timm_args=None
    ),
    'Sources': dict(data=dict(sources=dict(shop='shop')), pipeline=[]),
    'named_source': dict(metainfo=None),
}


def build(config, scope):
    """Returns the part. A host's names inside it are those of ``scope``."""
    options = {key: value for key, value in config.items() if key not in ('_delete_', '_scope_')}
    name = options['type'].removeprefix('mmbatch.')
    options |= {key: value for key, value in STAND_INS.get(name, {}).items() if key in options}
    homes = [home for home in REGISTRIES if home.get(name) and name in home.module_dict]
    assert homes, f'No registry has mmbatch.{name}.'
    given = given_by_the_run(name, options)
    with DefaultScope.overwrite_default_scope(scope):
        return homes[0].build({**given, **options})
