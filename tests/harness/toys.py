"""A dataset, a model and a metric small enough to train hundreds of times.

The checkpoint in ``tests/engine/stored`` holds TinyNet's weights, and its run read these draws.
"""

import random

import numpy as np
import torch
from mmengine.dataset import BaseDataset
from mmengine.evaluator import BaseMetric
from mmengine.model import BaseModel
from mmengine.registry import DATA_SAMPLERS, DATASETS, METRICS, MODELS, TRANSFORMS
from mmengine.utils.dl_utils.parrots_wrapper import SyncBatchNorm
from torch import nn
from torch.utils.data import BatchSampler

from mmbatch.context import claim_planned_scale
from mmbatch.errors import InputError


@DATASETS.register_module()
class Items(BaseDataset):
    """Items numbered from ``first``. ``fields`` maps a name to each item's value."""

    def __init__(self, size, first=0, fields=None, **kwargs):
        self.size, self.first, self.fields = size, first, fields or {}
        super().__init__(serialize_data=False, **kwargs)

    def load_data_list(self):
        return [
            {'id': self.first + i, 'img_path': f'{self.first + i}.jpg'}
            | {name: values[i] for name, values in self.fields.items()}
            for i in range(self.size)
        ]


@TRANSFORMS.register_module()
class Noise:
    """Augments from all three global generators. It can list its reads in a file, or refuse one."""

    def __init__(self, shift=0, reads=None, refuse=None):
        self.shift, self.reads, self.refuse = shift, reads, refuse

    def __call__(self, results):
        if results['id'] == self.refuse:
            raise InputError(f'Item {self.refuse} is refused.')
        if self.reads:
            with open(self.reads, 'a') as file:
                print(results['id'], file=file)
        values = [random.random(), np.random.rand(), torch.rand(()).item(), results['id'] / 50]
        scale = claim_planned_scale() or (0, 0)
        return {
            'inputs': torch.tensor(values) + self.shift,
            'id': results['id'],
            'scale': list(scale),
        }


@DATA_SAMPLERS.register_module()
class Regrouping(BatchSampler):
    def __init__(self, sampler, batch_size):
        super().__init__(sampler, batch_size, drop_last=False)

    def __iter__(self):
        # As mmdet's AspectRatioBatchSampler, it reads the sampler's dataset.
        read = self.sampler.dataset.get_data_info
        return iter(sorted(super().__iter__(), key=lambda batch: read(batch[0])['id']))


@MODELS.register_module()
class TinyNet(BaseModel):
    """Has dropout and batch statistics, and keeps what it is given in ``seen``."""

    def __init__(self, dropout=0.5, sync_norm=False):
        super().__init__()
        norm = SyncBatchNorm if sync_norm else nn.BatchNorm1d
        self.net = nn.Sequential(nn.Linear(4, 8), norm(8), nn.Dropout(dropout), nn.Linear(8, 1))
        self.gain = 1.0
        self.seen = []

    def forward(self, inputs, id, scale, mode):
        inputs = torch.stack(inputs)
        if mode != 'loss':
            return [{'value': value} for value in self.net(inputs).ravel().tolist()]
        loss = (self.net(inputs.repeat(2, 1)) - 1).square().mean() * self.gain
        scale = scale[0][0], scale[1][0]
        self.seen.append(
            {'ids': list(id), 'pixels': inputs.tolist(), 'scale': scale, 'loss': loss.item()}
        )
        return {'loss': loss}


@METRICS.register_module()
class Count(BaseMetric):
    default_prefix = 'toy'

    def process(self, data_batch, data_samples):
        self.results += data_samples

    def compute_metrics(self, results):
        return {'count': len(results)}


def items(size, first=0, fields=None, **noise):
    return dict(
        type='Items', size=size, first=first, fields=fields, pipeline=[dict(type='Noise', **noise)]
    )


def sources(*sizes, **noise):
    """Source k's ids count from 1000 k."""
    parts = [items(size, 1000 * k, **noise) for k, size in enumerate(sizes)]
    return dict(type='ConcatDataset', datasets=parts)
