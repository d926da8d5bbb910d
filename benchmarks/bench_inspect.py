"""Inspecting a plan

From the command line to the saved figure, without importing torch, for 600 epochs of 10M stand-in
samples.
"""

import io
import tempfile
import time
from contextlib import redirect_stderr, redirect_stdout
from functools import cache
from pathlib import Path

import numpy as np
from mmengine.config import Config
from mmengine.registry import DATASETS
from torch.utils.data import ConcatDataset, Dataset

from benchmarks.harness import Figure
from mmbatch.cli.main import main

SAMPLES, SECONDS = 10_000_000, 5


@cache
def long_tail(size, classes):
    return (classes ** np.random.default_rng(0).random(size)).astype(np.int64)


class Part(Dataset):
    def __init__(self, labels):
        self.targets = labels

    def __len__(self):
        return len(self.targets)


@DATASETS.register_module()
class StandIn(ConcatDataset):
    """Sources whose sizes fall off as 1 / n."""

    def __init__(self, size, sources, classes):
        edges = np.cumsum(1 / np.arange(1, sources + 1))
        cuts = (edges[:-1] / edges[-1] * size).astype(int)
        super().__init__(map(Part, np.split(long_tail(size, classes), cuts)))


def answer(work, sampler, sources=1, classes=2, world_size=8, **loader):
    long_tail(SAMPLES, classes)
    dataset = dict(type='StandIn', size=SAMPLES, sources=sources, classes=classes)
    resize = dict(type='mmbatch.BatchSyncRandomResize', random_size_range=(480, 800), interval=1)
    config = dict(
        model=dict(
            data_preprocessor=dict(type='mmbatch.DetDataPreprocessor', batch_augments=[resize])
        ),
        train_dataloader=dict(batch_size=32, dataset=dataset, sampler=sampler, **loader),
        train_cfg=dict(by_epoch=True, max_epochs=600),
    )
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder, 'config.py')
        Config({**config, 'work_dir': folder}, format_python_code=False).dump(path)
        start = time.perf_counter()
        with redirect_stdout(io.StringIO()), redirect_stderr(io.StringIO()) as errors:
            status = main(['inspect', str(path), '--world-size', str(world_size)])
        seconds = time.perf_counter() - start
    if status:
        raise RuntimeError(errors.getvalue())
    return Figure(work, '', '', f'{seconds:.1f} s', f'{SECONDS} s', seconds <= SECONDS)


def cases():
    mixed = dict(type='mmbatch.MultiSourceSampler', batch_size=32, temperature=2)
    balanced = dict(
        type='mmbatch.DistributedBalancedSampler', balance={'0': 0, '400': 0.5, '500': 1}
    )
    ramp = {str(epoch): 1 + epoch / 100 for epoch in range(0, 600, 6)}
    scales = dict(type='mmbatch.MultiScaleSampler', scales=[128, 160, 192, 224, 256], fix_bs=False)
    yield answer('3 sources, 8 ranks', mixed, sources=3)
    yield answer('21,843 classes, a schedule of balance', balanced, classes=21_843)
    yield answer(
        '50 sources, 100 temperatures, 5 scales, 1,024 ranks',
        {**mixed, 'temperature': ramp},
        sources=50,
        world_size=1024,
        batch_sampler=scales,
    )
    yield answer(
        '21,843 classes balanced in each of 50 sources',
        {**mixed, 'balance': 0.5},
        sources=50,
        classes=21_843,
    )
    slow_ramp = {**balanced, 'balance': {str(epoch): epoch / 600 for epoch in range(0, 600, 6)}}
    yield answer('21,843 classes over 3 sources, 100 values of balance', slow_ramp, 3, 21_843)
