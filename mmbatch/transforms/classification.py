"""The steps of a classification pipeline. Images are (height, width, 3) uint8 BGR, as in MMCV.

Random draws come from the ``random`` module, which ``PlannedDataset`` seeds for each sample.
"""

import math
import os
import random
from collections.abc import Sequence
from functools import partial

import cv2
import numpy as np
import torch
from mmengine.structures import BaseDataElement

from mmbatch.context import Scale, take_planned_scale
from mmbatch.errors import check_choice, check_int, check_number
from mmbatch.hosts import FIELD_KINDS
from mmbatch.hosts.mmengine.structures import Results
from mmbatch.ops.checks import check_span
from mmbatch.ops.lazy.geometry import Cropped, Mirrored, Trimmed
from mmbatch.ops.lazy.layers import Window
from mmbatch.ops.resizing.image import INTERPOLATIONS
from mmbatch.ops.resizing.targets import Stretch
from mmbatch.ops.tokens.label_maps import LabelMaps
from mmbatch.registry import TRANSFORMS
from mmbatch.storage.image_cache import cached_image
from mmbatch.storage.images import channels_first, check_scale, open_jpeg, read_image
from mmbatch.transforms.geometry import LABEL_MAP, MOVES, REDUCTION, ImageTransform, apply_move
from mmbatch.transforms.map_view import view_map
from mmbatch.transforms.target_resizer import TargetResizer, may_be_geometry

_ATTEMPTS, _TINY = 10, 1e-9
#: A resized image is at most this many times as long as its centre crop.
_REACH = 8
_META_KEYS = ('sample_idx', 'img_path', 'ori_shape', 'img_shape', 'valid_ratio')


@TRANSFORMS.register_module()
class LoadImage(ImageTransform):
    """Decodes ``img_path`` into ``img``, as ``mmbatch label`` does.

    Args:
        min_side: Decode a large JPEG at a fraction of its size that keeps this short side. Boxes
            follow. A sample with other targets in the file's pixels is decoded whole.
    """

    def __init__(self, min_side: int | None = None) -> None:
        self.min_side = None if min_side is None else check_int('min_side', min_side)

    def __call__(self, results: Results) -> Results:
        results['img'] = np.require(self.shared(results)['img'], requirements='W')
        return results

    def shared(self, results: Results) -> Results:
        """As a call, but the image may be the cache's own, which can't be written."""
        path = results['img_path']
        reduces = self.min_side and all(
            FIELD_KINDS.get(name, 'boxes') == 'boxes' and not may_be_geometry(name, value, ())
            for name, value in results.items()
            if value is not None
        )
        side = self.min_side if reduces else None
        results['img'] = img = cached_image(os.fspath(path), side, partial(read_image, path, side))
        results['img_shape'] = results['ori_shape'] = img.shape[:2]
        results[MOVES] = []
        if reduces and self.min_side and min(img.shape[:2]) >= self.min_side:
            results[REDUCTION] = factor = _reduction(path, img)
            if factor > 1:
                resizer = TargetResizer('LoadImage', Stretch((factor, factor), (1, 1)))
                resizer.resize_fields(results, results.keys() & FIELD_KINDS.keys())
        return results


def _reduction(path: str, img: np.ndarray) -> int:
    try:
        with open(path, 'rb') as file:
            return round(max(open_jpeg(file).size) / max(img.shape[:2]))
    except SyntaxError:  # Only a JPEG is reduced.
        return 1


class _Crop(ImageTransform):
    """Gives a part of the image at ``scale``, or at the planned scale if there is one."""

    def __init__(self, scale: int | Sequence[int], interpolation: str) -> None:
        self.scale = check_scale('scale', scale)
        self.interpolation = check_choice('interpolation', interpolation, INTERPOLATIONS)


@TRANSFORMS.register_module()
class RandomResizedCrop(_Crop):
    """The Inception crop (Szegedy et al. 2015).

    Args:
        scale: The output's side, or (width, height). A planned scale takes its place.
        crop_ratio_range: The part of the image's area to keep.
        aspect_ratio_range: The crop's w / h, as a multiple of the output's.
        interpolation: ``'bicubic'`` or ``'bilinear'``. Both are antialiased.
    """

    def __init__(
        self,
        scale: int | Sequence[int] = 224,
        crop_ratio_range: tuple[float, float] = (0.08, 1.0),
        aspect_ratio_range: tuple[float, float] = (3 / 4, 4 / 3),
        interpolation: str = 'bicubic',
    ) -> None:
        super().__init__(scale, interpolation)
        self.crop_ratio_range = check_span('crop_ratio_range', crop_ratio_range, _TINY, 1)
        self.aspect_ratio_range = check_span('aspect_ratio_range', aspect_ratio_range, _TINY, 1e9)

    def __call__(self, results: Results) -> Results:
        layer, scale = self.layer(results), take_planned_scale() or self.scale
        x, y, w, h = self.choose(*layer.size, scale[0] / scale[1])
        apply_move(results, Cropped(layer, Window(x, y, x + w, y + h), scale, self.interpolation))
        return results

    def choose(self, width: int, height: int, aspect: float) -> tuple[int, int, int, int]:
        """The box's left, top, width and height, for an output whose w / h is ``aspect``."""
        low, high = (aspect * ratio for ratio in self.aspect_ratio_range)
        for _ in range(_ATTEMPTS):
            w, h = _draw_sides(width * height, self.crop_ratio_range, (low, high))
            if 0 < w <= width and 0 < h <= height:
                return random.randint(0, width - w), random.randint(0, height - h), w, h
        nearest = min(max(width / height, low), high)
        w = max(1, round(min(width, height * nearest)))
        h = max(1, round(min(height, width / nearest)))
        return (width - w) // 2, (height - h) // 2, w, h


@TRANSFORMS.register_module()
class CenterCrop(_Crop):
    """The usual view for evaluation. It resizes and then cuts, and rounds as timm does.

    Args:
        scale: The output's side, or (width, height). A planned scale takes its place.
        crop_pct: The part of the short side to keep, as in timm.
        interpolation: ``'bicubic'`` or ``'bilinear'``. Both are antialiased.
    """

    def __init__(
        self,
        scale: int | Sequence[int] = 224,
        crop_pct: float = 0.875,
        interpolation: str = 'bicubic',
    ) -> None:
        super().__init__(scale, interpolation)
        self.crop_pct = check_number('crop_pct', crop_pct, 0.01, 1)

    def __call__(self, results: Results) -> Results:
        layer, scale = self.layer(results), take_planned_scale() or self.scale
        resized = _covering(layer.size, *(math.floor(side / self.crop_pct) for side in scale))
        # Of a very long image, only the middle is resized.
        (width, across), (height, down) = map(_within_reach, layer.size, resized, scale)
        part, size = _middle(layer.size, (width, height)), (across, down)
        apply_move(
            results, Trimmed(Cropped(layer, part, size, self.interpolation), _middle(size, scale))
        )
        return results


@TRANSFORMS.register_module()
class RandomFlip(ImageTransform):
    """Mirrors with probability ``prob``, in the ``direction`` 'horizontal' or 'vertical'."""

    def __init__(self, prob: float = 0.5, direction: str = 'horizontal') -> None:
        self.prob = check_number('prob', prob, 0, 1)
        self.direction = check_choice('direction', direction, ('horizontal', 'vertical'))

    def __call__(self, results: Results) -> Results:
        layer, is_across = self.layer(results), self.direction == 'horizontal'
        if random.random() < self.prob:
            apply_move(results, Mirrored(layer, is_across, not is_across))
        return results


@TRANSFORMS.register_module()
class RandomErasing(ImageTransform):
    """Paints noise over a rectangle (Zhong et al. 2020). Its tokens keep their labels.

    Args:
        prob: The share of images to paint on.
        area_range: The rectangle's part of the image's area.
    """

    def __init__(self, prob: float = 0.25, area_range: tuple[float, float] = (0.02, 1 / 3)) -> None:
        self.prob = check_number('prob', prob, 0, 1)
        self.area_range = check_span('area_range', area_range, _TINY, 1)

    def __call__(self, results: Results) -> Results:
        img = self.image(results)
        if random.random() >= self.prob:
            return results
        height, width = img.shape[:2]
        for _ in range(_ATTEMPTS):
            w, h = _draw_sides(width * height, self.area_range, (0.3, 1 / 0.3))
            if 0 < w < width and 0 < h < height:
                x, y = random.randint(0, width - w), random.randint(0, height - h)
                results['img'] = img = img.copy()
                part = img[y : y + h, x : x + w]
                uniform = np.frombuffer(random.randbytes(part.size), np.uint8).reshape(h, -1)
                part[...] = cv2.LUT(uniform, _NOISE_LEVELS).reshape(part.shape)
                break
        return results


# The quantiles of a normal distribution with the mean and spread of photographs' pixels.
_NOISE_LEVELS = (
    (114 + 57 * math.sqrt(2) * torch.linspace(-255 / 256, 255 / 256, 256, device='cpu').erfinv())
    .clamp(0, 255)
    .byte()
    .numpy()
)


@TRANSFORMS.register_module()
class PackClsInputs(ImageTransform):
    """Ends a pipeline with ``inputs``, uint8 (3, H, W), and a data sample.

    The sample holds ``gt_label`` and, after ``LoadLabelMap``, ``label_maps`` fitted to the image.
    Several views of an image give ``inputs`` of shape (views, 3, H, W).

    Args:
        meta_keys: What to keep as the sample's metainfo, where present.
    """

    def __init__(self, meta_keys: Sequence[str] = _META_KEYS) -> None:
        self.meta_keys = tuple(meta_keys)

    def __call__(self, results: Results) -> Results:
        img = self.image(results)
        sample = BaseDataElement()
        for key in (*self.meta_keys, 'num_classes'):
            if key in results:
                sample.set_field(results[key], key, field_type='metainfo')
        if 'gt_label' in results:
            sample.gt_label = int(results['gt_label'])
        if isinstance(img, list) or img.ndim == 4:
            inputs = torch.stack([channels_first(view) for view in img])
            return {'inputs': inputs, 'data_samples': sample}
        if LABEL_MAP in results:
            # Arrays, not tensors: each tensor would cross from the worker in its own shared memory.
            maps, box = view_map(results[LABEL_MAP], results.get(MOVES, ()), img.shape[:2])
            sample.label_maps = LabelMaps(maps[0], maps[1], box, sample.gt_label)
        return {'inputs': channels_first(img), 'data_samples': sample}


def _draw_sides(
    area: int, parts: tuple[float, float], aspects: tuple[float, float]
) -> tuple[int, int]:
    """A rectangle's (width, height), with a uniform part of ``area`` and a log-uniform w / h."""
    chosen = area * random.uniform(*parts)
    aspect = math.exp(random.uniform(math.log(aspects[0]), math.log(aspects[1])))
    return round(math.sqrt(chosen * aspect)), round(math.sqrt(chosen / aspect))


def _covering(size: Scale, width: int, height: int) -> Scale:
    """``size``, resized to just cover the other. torchvision rounds down, timm to the nearest."""
    if width == height:
        return size[0] * width // min(size), size[1] * height // min(size)
    ratio = min(size[0] / width, size[1] / height)
    return round(size[0] / ratio), round(size[1] / ratio)


def _within_reach(side: int, resized: int, kept: int) -> tuple[int, int]:
    """How many of a side's pixels are resized, and to how many."""
    if resized <= _REACH * kept:
        return side, resized
    part = max(1, side * _REACH * kept // resized)
    return part, min(round(part * resized / side), _REACH * kept)


def _middle(size: Scale, part: Scale) -> Window:
    x, y = round((size[0] - part[0]) / 2), round((size[1] - part[1]) / 2)
    return Window(x, y, x + part[0], y + part[1])
