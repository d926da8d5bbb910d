"""Resuming

The time from `runner.train()` to the end of the first resumed step, by iteration, with 1.28M
four-number samples in batches of 32 and a one-layer model. Each checkpoint is step 10's with its
position moved on. MMEngine's time at step 1,000,000 is scaled up from 20,000 batches. The toy's
step has batches of 8, as in the pose demo. The 64 ranks are threads that share a store, and each
has 578 buffers.
"""

import io
import logging
import os
import pickle
import statistics
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import redirect_stdout
from pathlib import Path

import torch
from mmengine.hooks import Hook
from mmengine.model import BaseModel
from mmengine.registry import HOOKS
from mmengine.runner import Runner
from torch.distributed import HashStore

from benchmarks.harness import Figure
from mmbatch import compat
from mmbatch.demo import stick_figures
from mmbatch.distributed import Ranks
from mmbatch.engine.checkpoint.rank_state import pack_state
from mmbatch.engine.launcher import load_config, train

SIZE, PEER_LIMIT = 1_280_000, 20_000


class Rows(torch.utils.data.Dataset):
    metainfo = {}
    row = torch.ones(4)

    def __len__(self):
        return SIZE

    def __getitem__(self, index):
        return {'inputs': self.row}


class Layer(BaseModel):
    def __init__(self):
        super().__init__()
        self.layer = torch.nn.Linear(4, 1)

    def forward(self, inputs, mode):
        return {'loss': self.layer(torch.stack(inputs)).square().mean()}


@HOOKS.register_module()
class Stamps(Hook):
    def __init__(self):
        self.times = []

    def after_train_iter(self, runner, *args, **kwargs):
        self.times.append(time.process_time())

    def step_ms(self):
        return (
            statistics.median(b - a for a, b in zip(self.times, self.times[1:], strict=False))
            * 1000
        )


def toy_run(folder, prefix, steps, batch_size=32, checkpoint=None, save=False):
    """Returns the seconds to the last step's end, and the ms of a step."""
    stamps = Stamps()
    saving = dict(type='CheckpointHook', by_epoch=False) if save else None
    runner = Runner(
        Layer(),
        folder,
        dict(dataset=Rows(), batch_size=batch_size, sampler=dict(type='InfiniteSampler')),
        train_cfg=dict(type=f'{prefix}IterBasedTrainLoop', max_iters=steps),
        optim_wrapper=dict(optimizer=dict(type='SGD', lr=0.01)),
        default_hooks=dict(checkpoint=saving, logger=None),
        custom_hooks=[stamps],
        load_from=checkpoint,
        resume=checkpoint is not None,
        randomness=dict(seed=0),
    )
    start = time.process_time()
    runner.train()
    # A resume gives the hook back the saved run's times, before its own.
    return stamps.times[-1] - start, stamps.step_ms() if len(stamps.times) > 1 else None


def first_resumed_step(folder, prefix, step):
    saved, moved = torch.load(Path(folder, 'iter_10.pth')), str(Path(folder, 'moved.pth'))
    saved['meta']['iter'] = step
    saved['mmbatch']['epoch'], saved['mmbatch']['step'] = divmod(step, SIZE // 32)
    torch.save(saved, moved)
    repeats = 3 if prefix or step < 1000 else 1
    return statistics.median(
        toy_run(folder, prefix, step + 1, 32, moved)[0] for _ in range(repeats)
    )


def demo_step_ms(folder):
    before = os.getcwd()
    os.chdir(folder)
    try:
        stick_figures.draw_sets(Path('data/stick-figures'))
        options = {'train_cfg.max_epochs': 1, 'train_dataloader.sampler.epoch_size': 8 * 40}
        options |= {'val_cfg': None, 'val_dataloader': None, 'val_evaluator': None}
        options |= {'param_scheduler': None, 'custom_hooks': [dict(type='Stamps')]}
        runner = train(load_config('mmbatch::demo/yoloxpose_stick_figures.py', options))
    finally:
        os.chdir(before)
    return next(hook for hook in runner.hooks if isinstance(hook, Stamps)).step_ms()


def rank_0_save_seconds(folder, size=64):
    state = pack_state({f'buffer/0/{number}': torch.rand(256) for number in range(578)})
    sent, store = pickle.dumps(state), HashStore()  # Each real rank packs in its own process.

    def save(rank):
        started = time.thread_time()
        if received := Ranks(store, rank, size, False).exchange(sent, size, 1):
            torch.save([pickle.loads(one) for one in received], Path(folder, 'ranks.pth'))
        return time.thread_time() - started

    with ThreadPoolExecutor(size) as threads:
        return next(threads.map(save, range(size)))


def cases():
    with redirect_stdout(io.StringIO()):
        return list(figures())


def figures():
    compat.apply()
    logging.disable(logging.WARNING)
    peer_name = "MMEngine's loop"
    with tempfile.TemporaryDirectory() as folder:
        toy_run(folder, 'mmbatch.', 10, save=True)
        for step in (10, 10_000, 1_000_000):
            ours = first_resumed_step(folder, 'mmbatch.', step)
            peer = first_resumed_step(folder, '', min(step, PEER_LIMIT)) * max(step / PEER_LIMIT, 1)
            about = 'about ' * (step > PEER_LIMIT)
            times = f'{about}{peer * 1000:,.0f} ms', f'{ours * 1000:,.0f} ms'
            yield Figure(f'The first step after resuming at step {step:,}', peer_name, *times)
        runs = [
            [toy_run(folder, prefix, 1000, 8)[1] for prefix in ('', 'mmbatch.')] for _ in range(3)
        ]
        peer, ours = map(statistics.median, zip(*runs, strict=True))
        yield Figure('A step of the toy', peer_name, f'{peer:.2f} ms', f'{ours:.2f} ms')
        demo = demo_step_ms(folder)
        cost = (ours - peer) / demo
        work = f"The difference, as a part of the demo's step of {demo:.0f} ms"
        yield Figure(work, '', '', f'{cost:.1%}', 'under 2%', cost < 0.02)
        seconds = rank_0_save_seconds(folder)
        work = "Rank 0's CPU time to receive and write the buffers of 64 ranks"
        yield Figure(work, '', '', f'{seconds:.2f} s', 'under 1 s', seconds < 1)
