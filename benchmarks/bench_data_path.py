"""From the workers to the model.

Preprocessing starts from uint8 images with 8 people each. Receiving is `next()` and dropping the
batch before, in a plain loop that pauses until its one worker is ahead.
"""

import copy
import itertools
import statistics
import time
from collections.abc import Iterator
from pathlib import Path

import torch
from mmengine.dataset import pseudo_collate
from torch.utils.data import DataLoader

from benchmarks.bench_resize import stock_resize
from benchmarks.harness import Case, Figure
from benchmarks.pose_samples import check_same_batch, pose_sample
from mmbatch import BatchSyncRandomResize, PoseDataPreprocessor, fast_collate

OPTIONS = dict(
    mean=[123.675, 116.28, 103.53],
    std=[58.395, 57.12, 57.375],
    bgr_to_rgb=True,
    pad_size_divisor=32,
)


def check_same_data(peer: dict, ours: dict) -> None:
    sides = [(torch.stack(list(data['inputs'])), data['data_samples']) for data in (peer, ours)]
    check_same_batch(*sides, value_range=4)


def preprocess_case(work, shapes, new=None, target=2, device='cpu') -> Case:
    from mmpose.models import PoseDataPreprocessor as Stock

    data = pseudo_collate([pose_sample(seed, shape) for seed, shape in enumerate(shapes)])
    stock, ours = Stock(**OPTIONS).to(device), PoseDataPreprocessor(**OPTIONS).to(device)
    if new:
        stock.batch_augments = torch.nn.ModuleList([stock_resize(*new)])
        ours.batch_augments = torch.nn.ModuleList([BatchSyncRandomResize(random_sizes=new[:1])])
    return Case(
        f'Preprocess {work}',
        'mmpose `PoseDataPreprocessor`' + (' with its resize' if new else ''),
        lambda batch: stock(batch, True),
        lambda batch: ours(batch, True),
        check_same_data,
        target,
        fresh=lambda: data | {'data_samples': copy.deepcopy(data['data_samples'])},
        repeats=3 if len(shapes) > 8 else 9,
        wait=torch.cuda.synchronize if device == 'cuda' else None,
    )


class Copies(torch.utils.data.Dataset):
    """A new copy each time, as sending a tensor moves it to shared memory for good."""

    def __init__(self, sample: dict) -> None:
        self.sample = sample

    def __getitem__(self, index: int) -> dict:
        return copy.deepcopy(self.sample)


class Loop:
    """``for batch in loader``, a turn at a time."""

    def __init__(self, collate, count: int, shape: tuple[int, int]) -> None:
        options = dict(sampler=itertools.repeat(0), num_workers=1, collate_fn=collate)
        self.batches = iter(DataLoader(Copies(pose_sample(0, shape)), count, **options))
        self.batch = next(self.batches)

    def turn(self, _=None) -> 'Loop':
        self.batch = next(self.batches)
        return self

    def pause(self) -> None:
        for image in self.batch['inputs']:
            image.numpy().max()
        while self.batches._data_queue.qsize() < 2:
            time.sleep(0.01)
        time.sleep(0.1)  # The queue counts a batch before its thread has sent it.

    def worker_ms(self) -> float:
        """The worker's CPU time for a turn."""
        threads = list(Path(f'/proc/{self.batches._workers[0].pid}/task').glob('*/schedstat'))
        spent = []
        for _ in range(10):
            self.turn().pause()
            spent.append(sum(int(path.read_text().split()[0]) for path in threads) / 1e6)
        return statistics.median(after - before for before, after in itertools.pairwise(spent))


def receive_cases(count: int, shape: tuple[int, int], target=2) -> Iterator[Case | Figure]:
    stock, ours = (Loop(collate, count, shape) for collate in (pseudo_collate, fast_collate))
    work = f'{count} pose samples of {shape[0]}×{shape[1]}'
    yield Case(
        f'Receive {work}',
        '`pseudo_collate`',
        stock.turn,
        ours.turn,
        lambda peer, mine: check_same_data(peer.batch, mine.batch),
        target,
        fresh=lambda: (stock.pause(), ours.pause()),
        threaded=False,
        repeats=11,
    )
    if target > 2:
        peer, mine = stock.worker_ms(), ours.worker_ms()
        work = f"The worker's CPU time to copy and send {work}"
        yield Figure(
            work, '`pseudo_collate`', f'{peer:.0f} ms', f'{mine:.0f} ms', 'no more', mine <= peer
        )


def cases() -> Iterator[Case | Figure]:
    yield from receive_cases(24, (512, 512), 8)
    yield from receive_cases(2, (800, 1333))
    yield from receive_cases(100, (256, 192))
    for size in (480, 800):
        yield preprocess_case(f'32×640×640 to {size}', [(640, 640)] * 32, (size, size), 6)
    odd = [(800, 1333), (1067, 800), (800, 1199), (333, 500)]
    yield preprocess_case('4 shapes up to 1067×1333, padded', odd)
    yield preprocess_case('320×256×192, not resized', [(256, 192)] * 320)
    if torch.cuda.is_available():
        yield preprocess_case('32×640×640 to 800, CUDA', [(640, 640)] * 32, (800, 800), 2, 'cuda')
