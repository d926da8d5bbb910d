"""Data preprocessors for pose and detection, which give the results of mmpose's and mmdet's."""

import copy
from collections import defaultdict
from collections.abc import Iterable, Sequence
from typing import Any

import torch
from mmengine.model import ImgDataPreprocessor
from mmengine.structures import BaseDataElement
from torch import Tensor

from mmbatch.errors import InputError, InputTypeError, check_flag, check_int, check_number
from mmbatch.hosts.mmengine.preprocessors import Augments, build_augments, stacker_of
from mmbatch.hosts.mmengine.structures import copy_element, data_names
from mmbatch.models.batch_resize import pop_first_resize
from mmbatch.ops import devices
from mmbatch.ops.no_compile import uncompiled
from mmbatch.ops.resizing.stack import Stacker
from mmbatch.ops.resizing.targets import pad_maps, pad_masks
from mmbatch.registry import MODELS


@MODELS.register_module()
class PoseDataPreprocessor(ImgDataPreprocessor):
    """A faster version of mmpose's data preprocessor, with the same options and results.

    It normalises and pads (C, H, W) images of any sizes, and stacks them into a float32 batch
    (B, C, H, W) on the device.

    Args:
        mean: The mean of each channel (one value or three), in the channel order that the model
            gets. None means no normalising. Default: ``None``.
        std: The standard deviation of each channel, in the same form. Default: ``None``.
        pad_size_divisor: The batch's height and width are padded to multiples of this.
            Default: ``1``.
        pad_value: The value of the padding, after normalising. Default: ``0``.
        bgr_to_rgb: Convert BGR images to RGB. Default: ``False``.
        rgb_to_bgr: Convert RGB images to BGR. Default: ``False``.
        non_blocking: Don't wait for the copies of images that the loader has pinned. Other copies
            to CUDA or an NPU never wait. Default: ``False``.
        batch_augments: Modules, or their configs, that are applied in training. If the first is
            mmbatch's ``BatchSyncRandomResize``, it runs in the same pass as the normalising.
            Default: ``None``.

    Example:
        >>> import torch
        >>> from mmbatch import PoseDataPreprocessor
        >>> preprocessor = PoseDataPreprocessor(mean=[128], std=[64], pad_size_divisor=32)
        >>> images = [torch.zeros(3, 40, 50), torch.zeros(3, 60, 20)]
        >>> preprocessor(dict(inputs=images))['inputs'].shape
        torch.Size([2, 3, 64, 64])
    """

    def __init__(
        self,
        mean: Sequence[float] | None = None,
        std: Sequence[float] | None = None,
        pad_size_divisor: int = 1,
        pad_value: float = 0,
        bgr_to_rgb: bool = False,
        rgb_to_bgr: bool = False,
        non_blocking: bool | None = False,
        batch_augments: Augments | None = None,
    ) -> None:
        _check_statistics(mean, std)
        if check_flag('bgr_to_rgb', bgr_to_rgb) & check_flag('rgb_to_bgr', rgb_to_bgr):
            raise InputError('Set only one of bgr_to_rgb and rgb_to_bgr. Each swaps the channels.')
        divisor = check_int('pad_size_divisor', pad_size_divisor)
        pad_value = check_number('pad_value', pad_value, -float('inf'))
        super().__init__(mean, std, divisor, pad_value, bgr_to_rgb, rgb_to_bgr, non_blocking)
        if not isinstance(batch_augments, (list, tuple, type(None))):
            raise InputTypeError(f'batch_augments must be a list, but got {batch_augments!r}.')
        self.batch_augments = None if batch_augments is None else build_augments(batch_augments)

    @uncompiled
    def forward(self, data: dict[str, Any], training: bool = False) -> dict[str, Any]:
        """Turn ``inputs``, (C, H, W) tensors of any sizes, into a (B, C, H, W) float32 batch."""
        stacker = stacker_of(self, self.pad_value)
        images = self._check_images(data['inputs'], stacker)
        divisor = self.pad_size_divisor
        shapes = [(h + -h % divisor, w + -w % divisor) for _, h, w in (i.shape for i in images)]
        padded = (max(shape[0] for shape in shapes), max(shape[1] for shape in shapes))
        samples = data.get('data_samples')
        if samples is not None:
            samples = move_samples(samples, self.device, stacker.non_blocking)
            for sample, pad_shape in zip(samples, shapes, strict=True):
                sample.set_field(padded, 'batch_input_shape', field_type='metainfo')
                sample.set_field(pad_shape, 'pad_shape', field_type='metainfo')
                self._prepare_targets(sample, training)

        augments = list(self.batch_augments or ()) if training else []
        shape, mode, samples = pop_first_resize(augments, padded, samples)
        stacked = isinstance(data['inputs'], Tensor)
        inputs = stacker(data['inputs'] if stacked else images, padded, shape, mode)
        for augment in augments:
            inputs, samples = augment(inputs, samples)
        return {'inputs': inputs, 'data_samples': samples}

    def _prepare_targets(self, sample: BaseDataElement, training: bool) -> None:
        """Adapt a sample to the padded batch. The sample is a copy, so it may be changed."""

    def _check_images(self, inputs: Iterable[Tensor], stacker: Stacker) -> list[Tensor]:
        images = list(inputs)
        layouts = {
            tuple(i.shape[:-2]) if isinstance(i, Tensor) else type(i).__name__ for i in images
        }
        if len(layouts) != 1 or not isinstance(images[0], Tensor) or images[0].dim() != 3:
            got = {tuple(i.shape) if isinstance(i, Tensor) else type(i).__name__ for i in images}
            raise InputTypeError(
                f'{type(self).__name__} takes (C, H, W) tensors with one number of channels, but '
                f'got {list(got)[:4]}. End the pipeline with PackPoseInputs or PackDetInputs.'
            )
        has_three_values = stacker.mean is not None and max(len(self.mean), len(self.std)) == 3
        if len(images[0]) != 3 and (stacker.flip_channels or has_three_values):
            raise InputError(
                f'The images have {len(images[0])} channel(s), but mean, std or the channel swap '
                'of the data preprocessor is for 3. Load the images in colour, or change those.'
            )
        return images


@MODELS.register_module()
class DetDataPreprocessor(PoseDataPreprocessor):
    """A faster version of mmdet's data preprocessor, with the same options and results.

    It normalises and pads (C, H, W) images of any sizes, and stacks them into a float32 batch
    (B, C, H, W) on the device. It can pad the masks to match.

    Args:
        mean: The mean of each channel (one value or three), in the channel order that the model
            gets. None means no normalising. Default: ``None``.
        std: The standard deviation of each channel, in the same form. Default: ``None``.
        pad_size_divisor: The batch's height and width are padded to multiples of this.
            Default: ``1``.
        pad_value: The value of the padding, after normalising. Default: ``0``.
        pad_mask: In training, pad the instance masks to the batch's shape. Default: ``False``.
        mask_pad_value: The value that pads the instance masks. Default: ``0``.
        pad_seg: In training, pad ``gt_sem_seg`` to the batch's shape. Default: ``False``.
        seg_pad_value: The value that pads ``gt_sem_seg``. Default: ``255``.
        bgr_to_rgb: Convert BGR images to RGB. Default: ``False``.
        rgb_to_bgr: Convert RGB images to BGR. Default: ``False``.
        boxtype2tensor: Replace mmdet's box objects by their tensors. Default: ``True``.
        non_blocking: Don't wait for the copies of images that the loader has pinned. Other copies
            to CUDA or an NPU never wait. Default: ``False``.
        batch_augments: Modules, or their configs, that are applied in training. If the first is
            mmbatch's ``BatchSyncRandomResize``, it runs in the same pass as the normalising.
            Default: ``None``.

    Example:
        >>> import torch
        >>> from mmbatch import DetDataPreprocessor
        >>> preprocessor = DetDataPreprocessor(mean=[128], std=[64], pad_size_divisor=32)
        >>> images = [torch.zeros(3, 40, 50), torch.zeros(3, 60, 20)]
        >>> preprocessor(dict(inputs=images))['inputs'].shape
        torch.Size([2, 3, 64, 64])
    """

    def __init__(
        self,
        mean: Sequence[float] | None = None,
        std: Sequence[float] | None = None,
        pad_size_divisor: int = 1,
        pad_value: float = 0,
        pad_mask: bool = False,
        mask_pad_value: int = 0,
        pad_seg: bool = False,
        seg_pad_value: int = 255,
        bgr_to_rgb: bool = False,
        rgb_to_bgr: bool = False,
        boxtype2tensor: bool = True,
        non_blocking: bool | None = False,
        batch_augments: Augments | None = None,
    ) -> None:
        pixels = (mean, std, pad_size_divisor, pad_value, bgr_to_rgb, rgb_to_bgr)
        super().__init__(*pixels, non_blocking, batch_augments)
        self.pad_mask = check_flag('pad_mask', pad_mask)
        self.mask_pad_value = check_int('mask_pad_value', mask_pad_value, 0, 255)
        self.pad_seg = check_flag('pad_seg', pad_seg)
        self.seg_pad_value = check_int('seg_pad_value', seg_pad_value, -(2**31))
        self.boxtype2tensor = check_flag('boxtype2tensor', boxtype2tensor)

    def _prepare_targets(self, sample: BaseDataElement, training: bool) -> None:
        for name in ('gt_instances', 'pred_instances', 'ignored_instances'):
            boxes = getattr(sample.get(name), 'bboxes', None)
            if self.boxtype2tensor and boxes is not None and hasattr(boxes, 'box_dim'):
                sample.get(name).set_field(boxes.tensor, 'bboxes')
        shape = sample.batch_input_shape
        if training and self.pad_mask and 'masks' in sample.get('gt_instances', ()):
            masks = pad_masks(sample.gt_instances.masks, shape, self.mask_pad_value)
            sample.gt_instances.set_field(masks, 'masks')
        if training and self.pad_seg and 'gt_sem_seg' in sample:
            classes = pad_maps(sample.gt_sem_seg.sem_seg, shape, self.seg_pad_value)
            sample.gt_sem_seg.set_field(classes, 'sem_seg')


def _check_statistics(mean: Sequence[float] | None, std: Sequence[float] | None) -> None:
    if mean is None and std is None:
        return
    for name, values in (('mean', mean), ('std', std)):
        if not isinstance(values, (list, tuple)) or len(values) not in (1, 3):
            raise InputError(
                f'mean and std must both be lists of 1 or 3 numbers, or both None, but {name} is '
                f'{values!r}.'
            )
        for value in values:
            check_number(f'A value of {name}', value, -float('inf'))
    if std and 0 in std:
        raise InputError(f'std must not hold 0, but is {std!r}. Use 1 to leave a channel unscaled.')


def move_samples(
    samples: Sequence[BaseDataElement], device: torch.device, non_blocking: bool
) -> list[BaseDataElement]:
    """Return copies of the samples on ``device``, with one transfer for each dtype.

    The result equals ``sample.to(device)``, except that the metainfo's values are not copied.
    """
    joined: dict[torch.dtype, list[tuple[dict[str, Tensor], str]]] = defaultdict(list)
    multilevel: list[Any] = []

    def move(element: Any) -> Any:
        owner = getattr(type(element).to, '__qualname__', '')
        if owner == 'BaseDataElement.to':
            moved: Any = copy_element(element)
            names = vars(moved).keys() & data_names(moved)
        elif owner == 'MultilevelPixelData.to':  # mmpose's heatmaps at several strides.
            multilevel.append(moved := copy_element(element))
            names = {f'_level_{level}' for level in range(element.nlevel or 0)}
        elif owner == 'BaseBoxes.to':  # mmdet's box objects.
            moved, names = copy.copy(element), {'tensor'}
        else:
            return element.to(device, non_blocking=non_blocking)
        fields = vars(moved)
        for name in names:
            value = fields[name]
            if type(value) is not Tensor or value.layout != torch.strided:
                if hasattr(type(value), 'to'):
                    fields[name] = move(value)
            elif value.device != device:
                if devices.fits_numpy(value):
                    joined[value.dtype].append((fields, name))
                else:
                    fields[name] = devices.move(value, device, non_blocking)
        return moved

    moved = [move(sample) for sample in samples]
    for slots in joined.values():
        parts = devices.move_joined([fields[name] for fields, name in slots], device)
        for (fields, name), part in zip(slots, parts, strict=True):
            fields[name] = part
    for maps in multilevel:  # It holds each tensor twice: in its level, and in a list.
        vars(maps).update({n: [level.get(n) for level in maps.levels()] for n in data_names(maps)})
    return moved
