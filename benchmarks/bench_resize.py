"""Resizing.

A batch is float images with the boxes, keypoints and areas of 8 people each. torch resizes about
six times as fast on two threads as on one, so there a small batch can be slower than the peer.
Handing it to torch would make the pixels depend on the number of threads. For one sample,
`ResizeToPlan` makes the same OpenCV call as MMCV.
"""

import copy
from collections.abc import Iterator

import numpy as np
import torch
from mmengine import MessageHub
from PIL import Image

from benchmarks.harness import Case
from benchmarks.pose_samples import check_same_batch, pose_sample
from mmbatch import BatchSyncRandomResize, ResizeToPlan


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


def sample_case(shape, scale, objects) -> Case:
    from mmdet.datasets.transforms import Pad, Resize
    from mmdet.structures.bbox import HorizontalBoxes
    from mmdet.structures.mask import BitmapMasks

    sample = dict(img=noise(shape), img_shape=shape)
    sample['gt_bboxes'] = HorizontalBoxes(torch.rand(objects, 4))
    sample['gt_masks'] = BitmapMasks(np.ones((objects, *shape), np.uint8), *shape)
    resize, pad = Resize(scale, keep_ratio=True), Pad(scale, pad_val=dict(img=(114, 114, 114)))
    return Case(
        f'One {shape[0]}×{shape[1]} sample to {scale[1]}×{scale[0]}, padded, {objects} masks',
        'mmdet `Resize` and `Pad`',
        lambda results: pad(resize(results)),
        ResizeToPlan(True, 114, default_scale=scale),
        lambda peer, ours: np.testing.assert_array_equal(peer['img'], ours['img']),
        fresh=lambda: copy.deepcopy(sample),
        threaded=False,
        repeats=51,
    )


def pillow_case(shape, scale) -> Case:
    from torchvision.transforms import Resize

    image, resize, ours = (
        Image.fromarray(noise(shape)),
        Resize(scale[::-1]),
        ResizeToPlan(default_scale=scale),
    )
    return Case(
        f'One {shape[0]}×{shape[1]} PIL image to {scale[1]}×{scale[0]}',
        'torchvision `Resize`',
        lambda: resize(image),
        lambda: ours(image),
        lambda peer, ours: np.testing.assert_allclose(ours, np.array(peer, float), atol=1),
        threaded=False,
        repeats=51,
    )


def noise(shape: tuple[int, int]) -> np.ndarray:
    return np.random.default_rng(0).integers(256, size=(*shape, 3), dtype=np.uint8)


def channels_last(images: torch.Tensor) -> torch.Tensor:
    return images.contiguous(memory_format=torch.channels_last)


def cases() -> Iterator[Case]:
    yield resize_case(32, (640, 640), (480, 480), 6)
    yield resize_case(32, (640, 640), (800, 800), 6)
    yield resize_case(7, (333, 1001), (224, 672))
    yield resize_case(320, (224, 224), (160, 160))
    yield resize_case(8, (640, 640), (800, 800), note=', channels last', convert=channels_last)
    yield resize_case(8, (640, 640), (800, 800), note=', bfloat16', convert=torch.Tensor.bfloat16)
    yield sample_case((480, 640), (800, 800), 8)
    yield pillow_case((375, 500), (224, 224))
    if torch.cuda.is_available():
        for size in (480, 800):
            yield resize_case(32, (640, 640), (size, size), 6, ', CUDA', torch.Tensor.cuda)
