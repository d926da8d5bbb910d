"""The transform that resizes a sample to its batch's planned scale."""

from collections.abc import Sequence
from typing import cast

import numpy as np
import torch
from PIL import Image

from mmbatch.context import Scale, take_planned_scale
from mmbatch.errors import (
    InputError,
    InputTypeError,
    check_choice,
    check_flag,
    check_int,
    check_number,
)
from mmbatch.hosts import FIELD_KINDS
from mmbatch.hosts.mmengine.structures import Results
from mmbatch.ops.lazy.geometry import Fitted
from mmbatch.ops.resizing.image import INTERPOLATIONS, Shape, fit_array, fit_tensor
from mmbatch.ops.resizing.targets import Stretch
from mmbatch.registry import TRANSFORMS
from mmbatch.storage.images import check_scale
from mmbatch.transforms import pose_resize as pose
from mmbatch.transforms.geometry import ImageTransform, move
from mmbatch.transforms.target_fields import resize_fields, resize_maps
from mmbatch.transforms.unknown_fields import refuse_unknown_geometry

AnyImage = np.ndarray | torch.Tensor | Image.Image


@TRANSFORMS.register_module()
class ResizeToPlan(ImageTransform):
    """Resizes once, straight to the scale that ``MultiScaleSampler`` planned for the batch.

    It takes a pipeline's dict, whose targets follow, or a lone PIL image, (H, W[, C]) array or
    (..., H, W) tensor, and returns the same kind.

    Args:
        keep_ratio: Fit the image inside the scale and pad the bottom and the right. Else stretch.
        pad_val: The padding: one number, or one for each channel.
        interpolation: ``'bilinear'`` or ``'bicubic'``.
        antialias: None means as the kind's own library does: off for arrays (MMCV), and on for
            PIL images and tensors (torchvision).
        seg_pad_val: The padding of segmentation maps where the sample has no ``ignore_index``.
        resize_targets: None means yes, except in an mmpose dataset with ``test_mode``.
        default_scale: One side or (width, height), for a loader that plans no scale.
    """

    def __init__(
        self,
        keep_ratio: bool = False,
        pad_val: float | Sequence[float] = 0,
        interpolation: str = 'bilinear',
        *,
        antialias: bool | None = None,
        seg_pad_val: int = 255,
        resize_targets: bool | None = None,
        default_scale: int | Sequence[int] | None = None,
    ) -> None:
        self.keep_ratio = check_flag('keep_ratio', keep_ratio)
        values = pad_val if isinstance(pad_val, (list, tuple)) else [pad_val]
        self.pad_val = tuple(check_number('pad_val', value, -np.inf) for value in values)
        self.interpolation = check_choice('interpolation', interpolation, INTERPOLATIONS)
        self.antialias = None if antialias is None else check_flag('antialias', antialias)
        self.seg_pad_val = check_int('seg_pad_val', seg_pad_val, -(2**31))
        self.resize_targets = (
            None if resize_targets is None else check_flag('resize_targets', resize_targets)
        )
        self.default_scale = (
            None if default_scale is None else check_scale('default_scale', default_scale)
        )

    def __call__(self, sample: Results | AnyImage) -> Results | AnyImage:
        planned = take_planned_scale(None if self.default_scale else 'ResizeToPlan')
        full = cast(Scale, planned or self.default_scale)[::-1]
        if isinstance(sample, dict):
            return self._resize_results(sample, full)
        return self._resize_image(sample, self._fit(_shape(sample), full), full)

    def _fit(self, old: Shape, full: Shape) -> Shape:
        """The (height, width) that an image of shape ``old`` fills within ``full``."""
        if not self.keep_ratio:
            return full
        factor = min(full[0] / old[0], full[1] / old[1])
        return max(1, round(old[0] * factor)), max(1, round(old[1] * factor))

    def _resize_results(self, results: Results, full: Shape) -> Results:
        old = _shape(self.image(results))
        filled = self._fit(old, full)
        stretch = Stretch(old, filled, full)
        resize_targets = self.resize_targets
        if pose.is_pose(results):
            pose.record_input(results, stretch, old, full)
            resize_targets = pose.is_training() if resize_targets is None else resize_targets
            pose.fit_pipeline(self, results, full, resize_targets)
        if resize_targets is not False:
            self._resize_targets(results, stretch, old)

        if isinstance(results['img'], np.ndarray):
            how = self.interpolation, bool(self.antialias), self.pad_val
            move(results, Fitted(self.layer(results), filled[::-1], full[::-1], *how))
        else:
            results.update(img=self._resize_image(results['img'], filled, full), img_shape=full)
        earlier = results.get('scale_factor', (1, 1))
        results['scale_factor'] = (earlier[0] * stretch.x, earlier[1] * stretch.y)
        results['valid_ratio'] = results.get('valid_ratio', 1.0) * filled[1] / full[1]
        results.update(scale=full[::-1], keep_ratio=self.keep_ratio, pad_shape=full)
        return results

    def _resize_targets(self, results: Results, stretch: Stretch, old: Shape) -> None:
        fill = results.get('ignore_index', self.seg_pad_val)
        listed = results['seg_fields'] - FIELD_KINDS.keys() if 'seg_fields' in results else ()
        refuse_unknown_geometry('ResizeToPlan', results, results.keys() - listed, old)
        resize_fields(results, results, stretch, fill)
        for name in listed:
            results[name] = resize_maps(name, results[name], stretch, False, fill)

    def _resize_image(self, image: AnyImage, filled: Shape, full: Shape) -> AnyImage:
        mode, pad_val = self.interpolation, self.pad_val
        if isinstance(image, np.ndarray):
            return fit_array(image, filled, full, mode, bool(self.antialias), pad_val)
        antialias = self.antialias is not False
        if isinstance(image, torch.Tensor):
            return fit_tensor(image, filled, full, mode, antialias, pad_val)
        if image.mode not in ('RGB', 'L'):
            raise InputError(
                f'ResizeToPlan takes PIL images of mode RGB or L, but got {image.mode}. Call '
                "image.convert('RGB') first."
            )
        return Image.fromarray(fit_array(np.array(image), filled, full, mode, antialias, pad_val))


def _shape(image: object) -> Shape:
    shape: Sequence[int] = ()
    if isinstance(image, Image.Image):
        shape = image.size[::-1]
    elif isinstance(image, torch.Tensor):
        shape = image.shape[-2:]
    elif isinstance(image, np.ndarray) and image.ndim <= 3:
        shape = image.shape[:2]
    if len(shape) != 2 or 0 in shape:
        raise InputTypeError(
            'ResizeToPlan takes a PIL image, an (H, W[, C]) array or a (..., H, W) tensor, not '
            f'empty, but got {type(image).__name__} {getattr(image, "shape", "")}.'
        )
    return shape[0], shape[1]
