"""A dataset, a model and a config small enough to train hundreds of times."""

import copy
import random
from functools import partial

import numpy as np
import torch
from mmengine import Config
from mmengine.dataset import BaseDataset
from mmengine.evaluator import BaseMetric
from mmengine.hooks import Hook
from mmengine.model import BaseModel
from mmengine.registry import DATA_SAMPLERS, DATASETS, HOOKS, METRICS, MODELS, TRANSFORMS
from mmengine.runner import Runner
from torch.utils.data import BatchSampler

from mmbatch import compat
from mmbatch.step import take_planned_scale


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
    """Augments from all three global generators, and can list what it reads in a file."""

    def __init__(self, shift=0, reads=None):
        self.shift, self.reads = shift, reads

    def __call__(self, results):
        if self.reads:
            with open(self.reads, 'a') as file:
                print(results['id'], file=file)
        values = [random.random(), np.random.rand(), torch.rand(()).item(), results['id'] / 50]
        scale = take_planned_scale() or (0, 0)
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

    def __init__(self):
        super().__init__()
        nn = torch.nn
        self.net = nn.Sequential(nn.Linear(4, 8), nn.BatchNorm1d(8), nn.Dropout(), nn.Linear(8, 1))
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


@HOOKS.register_module()
class Calls(Hook):
    """Lists the hook calls, with the iteration and learning rate at each."""

    replay_on_resume = False

    def __init__(self):
        self.calls = []
        for stage in (
            'before_train_epoch',
            'after_train_iter',
            'after_train_epoch',
            'after_val_epoch',
        ):
            setattr(self, stage, partial(self._note, stage))

    def _note(self, stage, runner, batch_idx=None, **_):
        rate = runner.optim_wrapper.get_lr()['lr'][0]
        self.calls.append((stage, runner.epoch, runner.iter, batch_idx, rate))

    def count(self, stage):
        return sum(call[0] == stage for call in self.calls)


@HOOKS.register_module()
class Swap(Hook):
    """A mode switch on an exact epoch. It also changes weights, which must happen only once."""

    def __init__(self, epoch, dataset):
        self.epoch, self.dataset = epoch, dataset

    def before_train_epoch(self, runner):
        if runner.epoch == self.epoch:
            loader = copy.deepcopy(runner.cfg.train_dataloader)
            loader['dataset'] = self.dataset
            runner.train_loop.dataloader = Runner.build_dataloader(loader)
            model = getattr(runner.model, 'module', runner.model)
            model.gain = 2.0
            model.net[0].weight.data *= 0.5


def items(size, first=0, fields=None, **noise):
    return dict(
        type='Items', size=size, first=first, fields=fields, pipeline=[dict(type='Noise', **noise)]
    )


def sources(*sizes, **noise):
    """Source k's ids count from 1000 k."""
    parts = [items(size, 1000 * k, **noise) for k, size in enumerate(sizes)]
    return dict(type='ConcatDataset', datasets=parts)


def toy_config(work_dir, by_epoch=True, **options):
    """Sources of 14 and 6 at 3:1: 5 steps an epoch, 15 in all. ``options`` have dotted keys."""
    loop = dict(type='mmbatch.EpochBasedTrainLoop', max_epochs=3, val_interval=1)
    if not by_epoch:
        loop = dict(type='mmbatch.IterBasedTrainLoop', max_iters=15, val_interval=5)
    sampler = dict(type='mmbatch.MultiSourceSampler', batch_size=4, source_ratio=[3, 1])
    config = Config(
        dict(
            work_dir=str(work_dir),
            model=dict(type='TinyNet'),
            train_dataloader=dict(
                batch_size=4, num_workers=0, dataset=sources(14, 6), sampler=sampler
            ),
            val_dataloader=dict(
                batch_size=4, dataset=items(5), sampler=dict(type='DefaultSampler', shuffle=False)
            ),
            train_cfg=loop,
            val_cfg={},
            val_evaluator=dict(type='Count'),
            optim_wrapper=dict(type='OptimWrapper', optimizer=dict(type='Adam', lr=0.1)),
            param_scheduler=[dict(type='CosineAnnealingLR', by_epoch=False)],
            default_hooks=dict(checkpoint=dict(type='CheckpointHook', by_epoch=False, interval=1)),
            custom_hooks=[dict(type='EMAHook', update_buffers=True), dict(type='Calls')],
            log_processor=dict(by_epoch=by_epoch),
            randomness=dict(seed=7),
            custom_imports=dict(imports=['tests.toys']),
        )
    )
    config.merge_from_dict(options)
    return config


class QuickRunner(Runner):
    """Skips the report of the environment, which takes longer than a toy's training."""

    def _log_env(self, env_cfg):
        pass


class _QuickConfig(Config):
    @property
    def pretty_text(self):
        return ''


def train(config, resume=None):
    """Train in this process, from the checkpoint ``resume`` if given. Returns the Runner."""
    compat.apply()
    config = _QuickConfig(config.to_dict())
    config.experiment_name = f'toy{random.SystemRandom().getrandbits(40)}'
    if resume is not None:
        config.resume, config.load_from = True, str(resume)
    runner = QuickRunner.from_cfg(config)
    runner.train()
    return runner


def calls_of(runner):
    return next(hook for hook in runner.hooks if isinstance(hook, Calls))


def log_of(runner):
    with open(runner.logger.log_file, encoding='utf-8') as file:
        return file.read()
