"""From the workers to the model.

Preprocessing starts from uint8 images and pose samples of 8 people. Receiving is the wall time of
`next()` on a loader whose one worker has the batch ready.
"""

import copy
import itertools
import time
from collections.abc import Iterator

import torch
from mmengine.dataset import pseudo_collate
from torch.utils.data import DataLoader

from benchmarks.bench_resize import stock_resize
from benchmarks.harness import Case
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


def receive_case(count: int, shape: tuple[int, int], target=2) -> Case:
    dataset = Copies(pose_sample(0, shape))
    options = dict(sampler=itertools.repeat(0), num_workers=1, prefetch_factor=1)
    stock, ours = (
        iter(DataLoader(dataset, count, collate_fn=collate, **options))
        for collate in (pseudo_collate, fast_collate)
    )

    def both_ready() -> None:
        while stock._data_queue.empty() or ours._data_queue.empty():
            time.sleep(0.005)

    return Case(
        f'Receive {count} pose samples of {shape[0]}×{shape[1]}',
        '`pseudo_collate`',
        lambda _: next(stock),
        lambda _: next(ours),
        check_same_data,
        target,
        fresh=both_ready,
        threaded=False,
        repeats=7,
    )


def cases() -> Iterator[Case]:
    yield receive_case(32, (640, 640), 8)
    yield receive_case(2, (32, 32))
    yield receive_case(7, (333, 1001))
    yield receive_case(100, (256, 192))
    for size in (480, 800):
        yield preprocess_case(f'32×640×640 to {size}', [(640, 640)] * 32, (size, size), 6)
    yield preprocess_case('2×96×96 to 128', [(96, 96)] * 2, (128, 128))
    odd = [(800, 1333), (1067, 800), (800, 1199), (333, 500)]
    yield preprocess_case('4 shapes up to 1067×1333, padded', odd)
    yield preprocess_case('320×256×192, not resized', [(256, 192)] * 320)
    if torch.cuda.is_available():
        yield preprocess_case('32×640×640 to 800, CUDA', [(640, 640)] * 32, (800, 800), 2, 'cuda')
