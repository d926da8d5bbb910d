"""Resizing batches.

Each side resizes a batch of float images and the boxes, keypoints and areas of 8 people an image.
The images are contiguous, as a data preprocessor stacks them, unless the row says otherwise.
"""

import copy
from collections.abc import Iterator

import torch
from mmengine import MessageHub

from benchmarks.harness import Case
from benchmarks.pose_samples import check_same_batch, pose_sample
from mmbatch import BatchSyncRandomResize


def stock_resize(height: int, width: int) -> torch.nn.Module:
    """mmpose's class, held at one size."""
    from mmpose.models.data_preprocessors import BatchSyncRandomResize as Stock

    MessageHub.get_current_instance().update_info('iter', 0)
    stock = Stock((height, height), interval=10**9)
    stock._input_size = (height, width)
    return stock


def resize_case(count, shape, new, target=2, note='', convert=lambda images: images) -> Case:
    images = convert(torch.rand(count, 3, *shape).mul_(255))
    sample = pose_sample(0, shape)['data_samples'].to(images.device)
    sample.set_metainfo(dict(pad_shape=shape))
    stock, ours = stock_resize(*new), BatchSyncRandomResize(random_sizes=[new[0]], seed=0)
    return Case(
        f'{count}×3×{shape[0]}×{shape[1]} to {new[0]}×{new[1]}{note}',
        'mmpose `BatchSyncRandomResize`',
        lambda samples: stock(images, samples),
        lambda samples: ours(images, samples),
        check_same_batch,
        target,
        fresh=lambda: [copy.deepcopy(sample) for _ in range(count)],
        repeats=3 if images.numel() > 10**7 else 9,
        wait=torch.cuda.synchronize if images.is_cuda else None,
    )


def channels_last(images: torch.Tensor) -> torch.Tensor:
    return images.contiguous(memory_format=torch.channels_last)


def cases() -> Iterator[Case]:
    yield resize_case(32, (640, 640), (480, 480), 6)
    yield resize_case(32, (640, 640), (800, 800), 6)
    yield resize_case(2, (96, 96), (128, 128))
    yield resize_case(7, (333, 1001), (224, 672))
    yield resize_case(320, (224, 224), (160, 160))
    yield resize_case(8, (640, 640), (800, 800), note=', channels last', convert=channels_last)
    yield resize_case(8, (640, 640), (800, 800), note=', bfloat16', convert=torch.Tensor.bfloat16)
    if torch.cuda.is_available():
        for size in (480, 800):
            yield resize_case(32, (640, 640), (size, size), 2, ', CUDA', torch.Tensor.cuda)
