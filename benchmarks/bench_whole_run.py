"""Whole runs.

YOLOX-Pose-s, narrowed to an eighth, trains on COCO images in batches of 8, with one worker. The
second run has mmbatch's sampler, loop, `collate_fn`, preprocessor and resize. Time outside the
model is the median step's, less both passes and the update.

The long run trains a one-layer model at three scales with two workers. Their heaps settle within
5,000 steps, so later growth would be a leak. Each figure is the lowest of 1,000 steps.
"""

import contextlib
import logging
import multiprocessing
import os
import resource
import statistics
import tempfile
import time
import warnings
from collections.abc import Iterator
from pathlib import Path

import numpy as np
import torch
from mmengine import Config
from mmengine.hooks import Hook
from mmengine.model import BaseModel
from mmengine.runner import Runner
from mmengine.structures import BaseDataElement, InstanceData

from benchmarks.harness import DATA, Figure
from mmbatch import ResizeToPlan, compat
from mmbatch.engine import launcher

STOCK = 'mmpose::body_2d_keypoint/yoloxpose/coco/yoloxpose_s_8xb32-300e_coco-640.py'
STEPS, WARM_UP = 12, 3
QUIET = dict(logger=None, checkpoint=None)


class StepTimes(Hook):
    """Each step's wall time, from the end of the last one, and the part of it in the model."""

    priority = 'LOWEST'

    def before_train(self, runner) -> None:
        self.whole, self.inside, self.last = [], [0.0], time.perf_counter()
        runner.model.forward = self.timed(runner.model.forward)
        runner.optim_wrapper.update_params = self.timed(runner.optim_wrapper.update_params)

    def timed(self, function):
        def call(*args, **kwargs):
            start = time.perf_counter()
            result = function(*args, **kwargs)
            if torch.cuda.is_available():
                torch.cuda.synchronize()
            self.inside[-1] += time.perf_counter() - start
            return result

        return call

    def after_train_iter(self, *args, **kwargs) -> None:
        now = time.perf_counter()
        self.whole.append(now - self.last)
        self.inside.append(0.0)
        self.last = now


def pose_config(folder: str, ours: bool) -> Config:
    import mmpose

    cfg = launcher.load_config(STOCK)
    metainfo = Path(mmpose.__file__).parent / '.mim/configs/_base_/datasets/coco.py'
    cfg.merge_from_dict(
        {
            'model.backbone.widen_factor': 0.125,
            'model.backbone.init_cfg': None,
            'model.neck.in_channels': [32, 64, 128],
            'model.neck.out_channels': 32,
            'model.head.head_module_cfg.widen_factor': 0.125,
            'model.head.loss_oks.metainfo': str(metainfo),
            'model.data_preprocessor.batch_augments.0.random_size_range': (480, 480),
        }
    )
    loader = cfg.train_dataloader
    loader.dataset.update(
        data_root=str(DATA / 'coco-pose-mini'),
        ann_file='annotations/person_keypoints_train2017.json',
        data_prefix=dict(img='train2017/'),
    )
    loader.update(batch_size=8, num_workers=1, pin_memory=torch.cuda.is_available())
    loader.dataset = dict(type='RepeatDataset', dataset=loader.dataset, times=10)
    cfg.train_cfg = dict(type='IterBasedTrainLoop', max_iters=STEPS)
    cfg.update(val_cfg=None, val_dataloader=None, val_evaluator=None, param_scheduler=None)
    cfg.update(work_dir=folder, log_level='ERROR', randomness=dict(seed=0), custom_hooks=[])
    cfg.default_hooks.update(QUIET)
    cfg.visualizer = None
    if ours:
        cfg.train_cfg.type = 'mmbatch.IterBasedTrainLoop'
        loader.sampler = dict(type='mmbatch.MultiSourceSampler', batch_size=8)
        loader.collate_fn = dict(type='mmbatch.fast_collate')
        cfg.model.data_preprocessor.type = 'mmbatch.PoseDataPreprocessor'
        cfg.model.data_preprocessor.batch_augments[0].type = 'mmbatch.BatchSyncRandomResize'
    return cfg


def run(cfg: Config, hook: Hook) -> None:
    with open(os.devnull, 'w') as nowhere, contextlib.redirect_stdout(nowhere):
        runner = Runner.from_cfg(cfg)
        runner.register_hook(hook)
        runner.train()
    stop_workers()


def stop_workers() -> None:
    """A finished run leaves its persistent workers behind, and they would slow the next."""
    for worker in multiprocessing.active_children():
        worker.terminate()
        worker.join()


def time_pose_run(ours: bool) -> tuple[float, float]:
    """The median step's seconds: outside the model, and in all."""
    times = StepTimes()
    with tempfile.TemporaryDirectory() as folder:
        run(pose_config(folder, ours), times)
    steps = list(zip(times.whole, times.inside, strict=False))[WARM_UP:]
    return statistics.median(w - i for w, i in steps), statistics.median(w for w, _ in steps)


def side_by_side() -> Iterator[Figure]:
    (stock_outside, stock_step), (outside, step) = time_pose_run(False), time_pose_run(True)
    peer = "mmpose's config"
    yield Figure(
        'Time outside the model, a step',
        peer,
        f'{stock_outside * 1000:.0f} ms',
        f'{outside * 1000:.0f} ms',
        'a third or less',
        outside <= stock_outside / 3,
    )
    yield Figure('Whole steps a second', peer, f'{1 / stock_step:.2f}', f'{1 / step:.2f}')


class Boxes(torch.utils.data.Dataset):
    def __len__(self) -> int:
        return 1000

    def __getitem__(self, index: int) -> dict:
        sample = dict(img=np.zeros((60, 80, 3), np.uint8), bboxes=torch.rand(index % 5, 4))
        sample = ResizeToPlan(keep_ratio=True)(sample)
        return dict(
            inputs=torch.from_numpy(sample['img']).permute(2, 0, 1),
            data_samples=BaseDataElement(gt_instances=InstanceData(bboxes=sample['bboxes'])),
        )


class OneLayer(BaseModel):
    def __init__(self) -> None:
        super().__init__(dict(type='mmbatch.PoseDataPreprocessor'))
        self.layer = torch.nn.Linear(3, 1)

    def forward(self, inputs, data_samples, mode):
        return dict(loss=self.layer(inputs[:, :, 0, 0]).square().mean())


class Usage(Hook):
    """The lowest use in each thousand steps. Batches under way come and go; a leak raises it."""

    def __init__(self) -> None:
        self.readings = []

    def after_train_iter(self, runner, *args, **kwargs) -> None:
        if runner.iter % 50 == 49:
            ids = [os.getpid(), *(worker.pid for worker in multiprocessing.active_children())]
            self.readings.append(np.sum([usage(Path('/proc', str(i))) for i in ids], 0))

    def floors(self) -> np.ndarray:
        return np.reshape(self.readings, (10, -1, 3)).min(1)


def usage(process: Path) -> tuple[float, float, int]:
    """Private MB, shared MB and open files."""
    status = dict(line.split(':', 1) for line in (process / 'status').read_text().splitlines())
    private, shared = (int(status[name].split()[0]) / 1024 for name in ('RssAnon', 'RssShmem'))
    return private, shared, len(os.listdir(process / 'fd'))


def long_run() -> Iterator[Figure]:
    limits = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (256, limits[1]))
    hook = Usage()
    with tempfile.TemporaryDirectory() as folder:
        loader = dict(
            batch_size=2,
            num_workers=2,
            persistent_workers=True,
            dataset=Boxes(),
            sampler=dict(type='mmbatch.MultiSourceSampler', batch_size=2),
            batch_sampler=dict(type='mmbatch.MultiScaleSampler', scales=[80, 96, 112]),
            collate_fn=dict(type='mmbatch.fast_collate'),
        )
        runner = Runner(
            OneLayer(),
            folder,
            train_dataloader=loader,
            train_cfg=dict(type='mmbatch.EpochBasedTrainLoop', max_epochs=20),
            optim_wrapper=dict(optimizer=dict(type='SGD', lr=0.1)),
            default_hooks=QUIET,
            custom_hooks=[hook],
            log_level='ERROR',
        )
        runner.train()
    stop_workers()
    resource.setrlimit(resource.RLIMIT_NOFILE, limits)
    first, last = hook.floors()[[4, 9]]
    rows = [('Private memory, MB', 2), ('Shared memory, MB', 0.5), ('Open files', 4)]
    for (name, noise), before, after in zip(rows, first, last, strict=True):
        yield Figure(
            f'{name}, step 10,000',
            'Step 5,000',
            f'{before:,.1f}',
            f'{after:,.1f}',
            f'at most {noise} more',
            after <= before + noise,
        )


def cases() -> Iterator[Figure]:
    compat.apply()
    logging.disable(logging.WARNING)
    warnings.simplefilter('ignore')
    # First, as a leak could hide in the heap that the large model leaves behind.
    if Path('/proc/self/status').exists():
        yield from long_run()
    if DATA is not None:
        yield from side_by_side()
