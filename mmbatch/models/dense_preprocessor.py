"""Data preprocessors for pose and detection, with the results of mmpose's and mmdet's."""

from collections.abc import Iterable, Sequence
from typing import Any

from mmengine.model import ImgDataPreprocessor
from mmengine.structures import BaseDataElement
from torch import Tensor

from mmbatch.errors import InputError, InputTypeError, check_flag, check_int, check_number
from mmbatch.hosts.mmengine.preprocessors import Augments, build_augments, stacker_of
from mmbatch.models.batch_resize import take_first_resize
from mmbatch.models.move_samples import move_samples
from mmbatch.ops.eager import uncompiled
from mmbatch.ops.resizing.stack import Stacker
from mmbatch.ops.resizing.targets import pad_maps
from mmbatch.registry import MODELS
from mmbatch.transforms.target_fields import pad_masks


@MODELS.register_module()
class PoseDataPreprocessor(ImgDataPreprocessor):
    """Stacks, normalises and pads a batch, and resizes it in the same pass.

    Args:
        mean, std: One value or three, in the channel order that the model gets, or None.
        pad_size_divisor: The batch's height and width are padded to multiples of this.
        pad_value: The padding's value after normalising.
        bgr_to_rgb, rgb_to_bgr: Either reverses the channels.
        non_blocking: Whether copies to the device return at once.
        batch_augments: Modules or their configs, applied in training. If the first is mmbatch's
            ``BatchSyncRandomResize``, it shares the pass.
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
        images = self._images(data['inputs'], stacker)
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
        shape, mode, samples = take_first_resize(augments, padded, samples)
        stacked = isinstance(data['inputs'], Tensor)
        inputs = stacker(data['inputs'] if stacked else images, padded, shape, mode)
        for augment in augments:
            inputs, samples = augment(inputs, samples)
        return {'inputs': inputs, 'data_samples': samples}

    def _prepare_targets(self, sample: BaseDataElement, training: bool) -> None:
        """Adapt this call's own copy of a sample to the padded batch."""

    def _images(self, inputs: Iterable[Tensor], stacker: Stacker) -> list[Tensor]:
        images = list(inputs)
        kinds = {tuple(i.shape[:-2]) if isinstance(i, Tensor) else type(i).__name__ for i in images}
        if len(kinds) != 1 or not isinstance(images[0], Tensor) or images[0].dim() != 3:
            got = {tuple(i.shape) if isinstance(i, Tensor) else type(i).__name__ for i in images}
            raise InputTypeError(
                f'{type(self).__name__} takes (C, H, W) tensors with one number of channels, but '
                f'got {list(got)[:4]}. End the pipeline with PackPoseInputs or PackDetInputs.'
            )
        has_three_values = stacker.mean is not None and max(len(self.mean), len(self.std)) == 3
        if len(images[0]) != 3 and (stacker.swap or has_three_values):
            raise InputError(
                f'The images have {len(images[0])} channel(s), but mean, std or the channel swap '
                'of the data preprocessor is for 3. Load the images in colour, or change those.'
            )
        return images


@MODELS.register_module()
class DetDataPreprocessor(PoseDataPreprocessor):
    """As ``PoseDataPreprocessor``, with mmdet's further options.

    Args:
        pad_mask, mask_pad_value: In training, pad instance masks to the batch's shape.
        pad_seg, seg_pad_value: In training, pad ``gt_sem_seg`` to the batch's shape.
        boxtype2tensor: Replace box objects by their tensors.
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
