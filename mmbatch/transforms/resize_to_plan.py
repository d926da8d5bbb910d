"""The transform that resizes a sample to its batch's planned scale."""

from collections.abc import Iterator, Mapping, Sequence
from typing import Any, TypeVar, cast, overload

import numpy as np
import torch
from PIL import Image

from mmbatch.context import Scale, claim_planned_scale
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
from mmbatch.ops.resizing.image import INTERPOLATIONS, Shape, fit_array, fit_tensor, is_tv_tensor
from mmbatch.ops.resizing.targets import Stretch, resize_maps
from mmbatch.registry import TRANSFORMS
from mmbatch.storage.images import check_scale
from mmbatch.transforms import pose_resize as pose
from mmbatch.transforms.geometry import ImageTransform, apply_move
from mmbatch.transforms.target_resizer import TargetResizer

AnyImage = np.ndarray | torch.Tensor | Image.Image
Sample = TypeVar('Sample', bound=AnyImage | Mapping[str, Any] | Sequence[Any])


@TRANSFORMS.register_module()
class ResizeToPlan(ImageTransform):
    """Resizes a sample to the scale that ``MultiScaleSampler`` planned for its batch.

    The result has the same form as the input, which may be:

    - an OpenMMLab pipeline's dict with ``'img'``. Its boxes, keypoints and masks are resized too.
    - a PIL image, an (H, W[, C]) array or a (..., H, W) tensor.
    - one of torchvision's forms: ``(image, target)``, ``tv_tensors``, or dicts and lists of them.

    A target that may be geometry, but is not recognised, raises an error.

    Args:
        keep_ratio: Fit the image inside the scale and pad the bottom and the right, instead of
            stretching it. Default: ``False``.
        pad_val: The value of the padding: one number, or one for each channel. Default: ``0``.
        interpolation: ``'bilinear'`` or ``'bicubic'``. Default: ``'bilinear'``.
        antialias: None means off for arrays, as in MMCV, and on for PIL images and tensors, as in
            torchvision. Default: ``None``.
        seg_pad_val: The value that pads segmentation maps, unless the sample has an
            ``ignore_index``. Default: ``255``.
        resize_targets: Whether to resize the targets. None means yes, except in an mmpose dataset
            with ``test_mode``. Default: ``None``.
        default_scale: One side or (width, height), used if the loader plans no scale.
            Default: ``None``.

    Example:
        >>> import torch
        >>> from mmbatch import ResizeToPlan
        >>> resize = ResizeToPlan(default_scale=(64, 32))
        >>> target = dict(boxes=torch.tensor([[2.0, 2, 8, 8]]))
        >>> image, target = resize(torch.zeros(3, 16, 16), target)
        >>> image.shape, target['boxes']
        (torch.Size([3, 32, 64]), tensor([[ 8.,  4., 32., 16.]]))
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

    @overload
    def __call__(self, sample: Sample) -> Sample: ...

    @overload
    def __call__(self, sample: AnyImage, target: Any, /, *more: Any) -> tuple[Any, ...]: ...

    def __call__(self, sample: Any, *targets: Any) -> Any:
        planned = claim_planned_scale(None if self.default_scale else 'ResizeToPlan')
        full = cast(Scale, planned or self.default_scale)[::-1]
        if targets:  # torchvision's Compose passes (image, target) as two arguments.
            sample = (sample, *targets)
        if type(sample) in (list, tuple) and sample and all(isinstance(s, dict) for s in sample):
            return type(sample)(map(self, sample))
        if isinstance(sample, dict) and 'img' in sample:
            return self._resize_results(sample, full)
        return _SampleResizer(self, _find_image(sample), full).resize(sample)

    def _resize_results(self, results: Results, full: Shape) -> Results:
        image = self.image(results)
        resizer = _SampleResizer(self, image, full, results.get('ignore_index'))
        stretch = resizer.stretch
        filled = stretch.shape(stretch.old)
        resize_targets = self.resize_targets
        if pose.is_pose(results):
            pose.set_input_window(results, stretch, full)
            resize_targets = pose.is_training() if resize_targets is None else resize_targets
            pose.check_pipeline(self, results, full, resize_targets)
        if resize_targets is not False:
            seg_fields = set(results.get('seg_fields', ())) - FIELD_KINDS.keys()
            resizer.resize_fields(results, results.keys() - seg_fields - {'img'})
            for key in seg_fields:
                results[key] = resize_maps(key, results[key], stretch, False, resizer.seg_pad_value)

        if isinstance(results['img'], np.ndarray):
            options = self.interpolation, bool(self.antialias), self.pad_val
            apply_move(results, Fitted(self.layer(results), filled[::-1], full[::-1], *options))
        else:
            results.update(img=resizer.resize(image), img_shape=full)
        previous = results.get('scale_factor', (1, 1))
        results['scale_factor'] = (previous[0] * stretch.x, previous[1] * stretch.y)
        results['valid_ratio'] = results.get('valid_ratio', 1.0) * filled[1] / full[1]
        results.update(scale=full[::-1], keep_ratio=self.keep_ratio, pad_shape=full)
        return results


class _SampleResizer(TargetResizer):
    """Resizes one sample: its images with the transform's options, and its targets to match."""

    def __init__(
        self, transform: ResizeToPlan, image: object, full: Shape, ignore_index: int | None = None
    ) -> None:
        self.transform, self.image, self.full = transform, image, full
        seg_pad_value = transform.seg_pad_val if ignore_index is None else ignore_index
        super().__init__('ResizeToPlan', self.stretch_of(image), seg_pad_value)

    def resize_value(self, value: Any, key: object) -> Any:
        if is_tv_tensor(value, 'Image', 'Video'):
            return self._resize_image(value.as_subclass(torch.Tensor)).as_subclass(type(value))
        if value is self.image and not is_tv_tensor(value):
            return self._resize_image(value)
        if self.transform.resize_targets is False and value is not self.image:
            return value
        return super().resize_value(value, key)

    def stretch_of(self, value: object) -> Stretch:
        """Return the resize of ``value`` from its own size, which is torchvision's rule."""
        old, filled = _shape(value), self.full
        if self.transform.keep_ratio:
            factor = min(filled[0] / old[0], filled[1] / old[1])
            filled = max(1, round(old[0] * factor)), max(1, round(old[1] * factor))
        return Stretch(old, filled, self.full)

    def _resize_image(self, image: Any) -> Any:
        stretch, options = self.stretch_of(image), self.transform
        antialias = options.antialias
        if antialias is None:
            antialias = not isinstance(image, np.ndarray)
        filled = stretch.shape(stretch.old)
        arguments = filled, self.full, options.interpolation, antialias, options.pad_val
        if isinstance(image, np.ndarray):
            return fit_array(image, *arguments)
        if isinstance(image, torch.Tensor):
            return fit_tensor(image, *arguments)
        if image.mode not in ('RGB', 'L'):
            raise InputError(
                f'ResizeToPlan takes PIL images of mode RGB or L, but got {image.mode}. Call '
                "image.convert('RGB') first, or wrap a mask in tv_tensors.Mask."
            )
        return Image.fromarray(fit_array(np.array(image), *arguments))


def _find_image(sample: Any) -> object:
    """Return the image of a sample in one of torchvision's forms.

    That is the first item of a tuple or the ``'image'`` of a dict, or else the first PIL image or
    ``tv_tensors.Image``. In a sample that has no image, a mask or a box object gives the size.
    """
    if isinstance(sample, Mapping):
        first = sample.get('image')
    else:
        first = sample[0] if isinstance(sample, (list, tuple)) and sample else sample
    if getattr(first, 'ndim', 0) > 1 and not is_tv_tensor(first):
        return first
    values = list(_flatten(sample))
    images = [v for v in values if isinstance(v, Image.Image) or is_tv_tensor(v, 'Image', 'Video')]
    found = images or list(filter(is_tv_tensor, values))
    if not found and isinstance(sample, Mapping):
        raise InputError(
            f"ResizeToPlan found no 'img' or 'image' among {sorted(map(str, sample))}. Put it "
            'after a transform that loads the image, such as mmbatch.LoadImage, and before packing.'
        )
    return found[0] if found else first


def _flatten(value: object) -> Iterator[object]:
    if isinstance(value, (Mapping, list, tuple)):
        for item in value.values() if isinstance(value, Mapping) else value:
            yield from _flatten(item)
    else:
        yield value


def _shape(image: object) -> Shape:
    shape: Sequence[int] = ()
    if isinstance(image, Image.Image):
        shape = image.size[::-1]
    elif isinstance(image, torch.Tensor):
        shape = getattr(image, 'canvas_size', image.shape[-2:])
    elif isinstance(image, np.ndarray) and image.ndim <= 3:
        shape = image.shape[:2]
    if len(shape) != 2 or 0 in shape:
        raise InputTypeError(
            'ResizeToPlan takes a PIL image, an (H, W[, C]) array or a (..., H, W) tensor, not '
            f'empty, but got {type(image).__name__} {getattr(image, "shape", "")}.'
        )
    return shape[0], shape[1]
