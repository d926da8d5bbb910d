"""The transforms of a classification pipeline. Images are (H, W, 3) uint8 BGR, as in MMCV.

Random numbers come from the ``random`` module, which the planned loader seeds for each sample.
"""

import io
import math
import os
import random
from collections.abc import Sequence
from functools import partial

import cv2
import numpy as np
import torch
from mmengine.structures import BaseDataElement

from mmbatch.context import Scale, claim_planned_scale
from mmbatch.errors import check_choice, check_int, check_number
from mmbatch.hosts import FIELD_KINDS
from mmbatch.hosts.mmengine.structures import Results
from mmbatch.ops.checks import check_range
from mmbatch.ops.lazy.geometry import Cropped, Mirrored, Trimmed
from mmbatch.ops.lazy.layers import Window
from mmbatch.ops.resizing.image import INTERPOLATIONS
from mmbatch.ops.resizing.targets import Stretch
from mmbatch.ops.tokens.label_maps import LabelMaps
from mmbatch.registry import TRANSFORMS
from mmbatch.storage.cached_images import ImageFile, ImageLoader, open_image
from mmbatch.storage.images import channels_first, check_scale, decode_bgr, open_jpeg
from mmbatch.transforms.geometry import LABEL_MAP, MOVES, REDUCTION, ImageTransform, apply_move
from mmbatch.transforms.map_view import view_map
from mmbatch.transforms.target_resizer import TargetResizer, may_be_geometry

_ATTEMPTS, _TINY = 10, 1e-9
#: ``CenterCrop`` resizes a region that is at most this many times as long as the crop.
_MAX_ELONGATION = 8
_META_KEYS = ('sample_idx', 'img_path', 'ori_shape', 'img_shape', 'valid_ratio')


@TRANSFORMS.register_module()
class LoadImage(ImageTransform):
    """Decodes the file at ``img_path`` into ``img``, an upright (H, W, 3) uint8 BGR array.

    It also sets ``img_shape`` and ``ori_shape``. ``mmbatch label`` decodes images in the same way.

    Args:
        min_side: If set, a large JPEG is decoded at 1/2, 1/4 or 1/8 of its size, as long as its
            short side keeps this many pixels. Boxes are scaled to match. A sample with any other
            geometry, such as masks, is decoded at its full size. Default: ``None``.

    Example:
        >>> from PIL import Image
        >>> from mmbatch import LoadImage
        >>> Image.new('RGB', (80, 60)).save('photo.png')
        >>> LoadImage()(dict(img_path='photo.png'))['img'].shape
        (60, 80, 3)
    """

    def __init__(self, min_side: int | None = None) -> None:
        self.min_side = None if min_side is None else check_int('min_side', min_side)

    def __call__(self, results: Results) -> Results:
        results['img'] = np.require(self.shared(results)['img'], requirements='W')
        return results

    def shared(self, results: Results) -> Results:
        """Load the image without copying it. The array may be the cache's read-only one."""
        path = results['img_path']
        may_reduce = self.min_side and all(
            FIELD_KINDS.get(name, 'boxes') == 'boxes' and not may_be_geometry(name, value, ())
            for name, value in results.items()
            if value is not None
        )
        side = self.min_side if may_reduce else None
        file = open_image(os.fspath(path), self.image_loader(side))
        results['img'] = img = file.pixels()
        results['img_shape'] = results['ori_shape'] = img.shape[:2]
        results[MOVES] = []
        if may_reduce and self.min_side and min(img.shape[:2]) >= self.min_side:
            results[REDUCTION] = factor = _reduction(file, img)
            if factor > 1:
                resizer = TargetResizer('LoadImage', Stretch((factor, factor), (1, 1)))
                resizer.resize_fields(results, results.keys() & FIELD_KINDS.keys())
        return results

    @staticmethod
    def image_loader(min_side: int | None) -> ImageLoader:
        """Return how the files are decoded, for the cache and for reading ahead."""
        if min_side is None:
            return ImageLoader()
        return ImageLoader(partial(decode_bgr, min_side=min_side), str(min_side), reads_header=True)


def _reduction(file: ImageFile, img: np.ndarray) -> int:
    """Return the factor by which each side of ``img`` is smaller than in its file."""
    try:
        with open(file.path, 'rb') if file.data is None else io.BytesIO(file.data) as stream:
            return round(max(open_jpeg(stream).size) / max(img.shape[:2]))
    except SyntaxError:  # Only a JPEG is reduced.
        return 1


class _Crop(ImageTransform):
    """Base class of the crops, whose output has the planned scale or else ``scale``."""

    def __init__(self, scale: int | Sequence[int], interpolation: str) -> None:
        self.scale = check_scale('scale', scale)
        self.interpolation = check_choice('interpolation', interpolation, INTERPOLATIONS)


@TRANSFORMS.register_module()
class RandomResizedCrop(_Crop):
    """Crops a random region of ``img`` and resizes it, as in Inception (Szegedy et al. 2015).

    Args:
        scale: The output's side, or its (width, height). If the loader plans a scale, that is used
            instead. Default: ``224``.
        crop_ratio_range: The range of the fraction of the image's area to keep.
            Default: ``(0.08, 1.0)``.
        aspect_ratio_range: The range of the crop's width / height, as a multiple of the output's.
            Default: ``(0.75, 1.3333333333333333)``.
        interpolation: ``'bicubic'`` or ``'bilinear'``, both antialiased. Default: ``'bicubic'``.

    Example:
        >>> import numpy as np
        >>> from mmbatch import RandomResizedCrop
        >>> results = dict(img=np.zeros((60, 80, 3), np.uint8))
        >>> RandomResizedCrop(scale=(48, 32))(results)['img'].shape
        (32, 48, 3)
    """

    def __init__(
        self,
        scale: int | Sequence[int] = 224,
        crop_ratio_range: tuple[float, float] = (0.08, 1.0),
        aspect_ratio_range: tuple[float, float] = (3 / 4, 4 / 3),
        interpolation: str = 'bicubic',
    ) -> None:
        super().__init__(scale, interpolation)
        self.crop_ratio_range = check_range('crop_ratio_range', crop_ratio_range, _TINY, 1)
        self.aspect_ratio_range = check_range('aspect_ratio_range', aspect_ratio_range, _TINY, 1e9)

    def __call__(self, results: Results) -> Results:
        layer, scale = self.layer(results), claim_planned_scale() or self.scale
        x, y, w, h = self.draw_box(*layer.size, scale[0] / scale[1])
        apply_move(results, Cropped(layer, Window(x, y, x + w, y + h), scale, self.interpolation))
        return results

    def draw_box(self, width: int, height: int, aspect: float) -> tuple[int, int, int, int]:
        """Draw a crop's left, top, width and height. ``aspect`` is the output's width / height."""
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
    """Resizes ``img`` and then crops its centre, with timm's rounding. It is for evaluation.

    Args:
        scale: The output's side, or its (width, height). If the loader plans a scale, that is used
            instead. Default: ``224``.
        crop_pct: The fraction of the short side to keep, as in timm. Default: ``0.875``.
        interpolation: ``'bicubic'`` or ``'bilinear'``, both antialiased. Default: ``'bicubic'``.

    Example:
        >>> import numpy as np
        >>> from mmbatch import CenterCrop
        >>> results = dict(img=np.zeros((60, 80, 3), np.uint8))
        >>> CenterCrop(scale=32)(results)['img'].shape
        (32, 32, 3)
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
        layer, scale = self.layer(results), claim_planned_scale() or self.scale
        resized = _size_to_cover(layer.size, *(math.floor(side / self.crop_pct) for side in scale))
        # Resize only the middle of a very long image.
        (width, across), (height, down) = map(_limit_length, layer.size, resized, scale)
        part, size = _center_window(layer.size, (width, height)), (across, down)
        apply_move(
            results,
            Trimmed(Cropped(layer, part, size, self.interpolation), _center_window(size, scale)),
        )
        return results


@TRANSFORMS.register_module()
class RandomFlip(ImageTransform):
    """Mirrors ``img`` at random. Label maps follow it, but boxes and masks don't.

    Args:
        prob: The probability of a flip. Default: ``0.5``.
        direction: ``'horizontal'`` or ``'vertical'``. Default: ``'horizontal'``.

    Example:
        >>> import numpy as np
        >>> from mmbatch import RandomFlip
        >>> RandomFlip(prob=1)(dict(img=np.array([[1, 2, 3]], np.uint8)))['img'].tolist()
        [[3, 2, 1]]
    """

    def __init__(self, prob: float = 0.5, direction: str = 'horizontal') -> None:
        self.prob = check_number('prob', prob, 0, 1)
        self.direction = check_choice('direction', direction, ('horizontal', 'vertical'))

    def __call__(self, results: Results) -> Results:
        layer, is_horizontal = self.layer(results), self.direction == 'horizontal'
        if random.random() < self.prob:
            apply_move(results, Mirrored(layer, is_horizontal, not is_horizontal))
        return results


@TRANSFORMS.register_module()
class RandomErasing(ImageTransform):
    """Fills a random rectangle of the uint8 ``img`` with noise (Zhong et al. 2020).

    The tokens inside the rectangle keep their labels.

    Args:
        prob: The probability that an image is changed. Default: ``0.25``.
        area_range: The range of the fraction of the image's area that the rectangle covers.
            Default: ``(0.02, 0.3333333333333333)``.

    Example:
        >>> import numpy as np
        >>> from mmbatch import RandomErasing
        >>> results = dict(img=np.zeros((60, 80, 3), np.uint8))
        >>> RandomErasing(prob=1)(results)['img'].shape
        (60, 80, 3)
    """

    def __init__(self, prob: float = 0.25, area_range: tuple[float, float] = (0.02, 1 / 3)) -> None:
        self.prob = check_number('prob', prob, 0, 1)
        self.area_range = check_range('area_range', area_range, _TINY, 1)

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


# The quantiles of a normal distribution with the mean and standard deviation of photos' pixels.
_NOISE_LEVELS = (
    (114 + 57 * math.sqrt(2) * torch.linspace(-255 / 256, 255 / 256, 256, device='cpu').erfinv())
    .clamp(0, 255)
    .byte()
    .numpy()
)


@TRANSFORMS.register_module()
class PackClsInputs(ImageTransform):
    """Ends a classification pipeline: returns a dict of ``inputs`` and ``data_samples``.

    ``inputs`` is a uint8 tensor (3, H, W), or (views, 3, H, W) after ``MultiCropViews``. The data
    sample holds ``gt_label``. After ``LoadLabelMap`` it also holds ``label_maps``, fitted to the
    augmented image.

    Args:
        meta_keys: The keys to keep as the sample's metainfo, if they are present.
            Default: ``('sample_idx', 'img_path', 'ori_shape', 'img_shape', 'valid_ratio')``.

    Example:
        >>> import numpy as np
        >>> from mmbatch import PackClsInputs
        >>> packed = PackClsInputs()(dict(img=np.zeros((60, 80, 3), np.uint8), gt_label=2))
        >>> packed['inputs'].shape, packed['data_samples'].gt_label
        (torch.Size([3, 60, 80]), 2)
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
            # Keep arrays, because a worker would send each tensor in its own shared memory.
            maps, box = view_map(results[LABEL_MAP], results.get(MOVES, ()), img.shape[:2])
            sample.label_maps = LabelMaps(maps[0], maps[1], box, sample.gt_label)
        return {'inputs': channels_first(img), 'data_samples': sample}


def _draw_sides(
    area: int, area_range: tuple[float, float], aspect_range: tuple[float, float]
) -> tuple[int, int]:
    """Draw a (width, height) with a uniform fraction of ``area`` and a log-uniform aspect ratio."""
    area_drawn = area * random.uniform(*area_range)
    aspect = math.exp(random.uniform(math.log(aspect_range[0]), math.log(aspect_range[1])))
    return round(math.sqrt(area_drawn * aspect)), round(math.sqrt(area_drawn / aspect))


def _size_to_cover(size: Scale, width: int, height: int) -> Scale:
    """Scale ``size`` so that it just covers ``width`` × ``height``.

    For a square it rounds down, as torchvision does. Otherwise it rounds to nearest, as timm does.
    """
    if width == height:
        return size[0] * width // min(size), size[1] * height // min(size)
    ratio = min(size[0] / width, size[1] / height)
    return round(size[0] / ratio), round(size[1] / ratio)


def _limit_length(side: int, resized: int, kept: int) -> tuple[int, int]:
    """Return how many pixels of a side to resize, and their number after the resize."""
    if resized <= _MAX_ELONGATION * kept:
        return side, resized
    part = max(1, side * _MAX_ELONGATION * kept // resized)
    return part, min(round(part * resized / side), _MAX_ELONGATION * kept)


def _center_window(size: Scale, part: Scale) -> Window:
    x, y = round((size[0] - part[0]) / 2), round((size[1] - part[1]) / 2)
    return Window(x, y, x + part[0], y + part[1])
