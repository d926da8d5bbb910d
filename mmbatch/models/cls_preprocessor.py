"""The data preprocessor for classification."""

from collections.abc import Mapping, Sequence
from functools import partial
from typing import Any

import torch
from mmengine.model import BaseDataPreprocessor
from mmengine.utils import apply_to
from torch import Tensor

from mmbatch.errors import InputError, InputTypeError, check_flag, check_number
from mmbatch.hosts.mmengine.preprocessors import Augments, build_augments, stacker_of
from mmbatch.models.batch_resize import pop_first_resize
from mmbatch.models.token_label_mixup import TokenLabelMixup
from mmbatch.ops.devices import move
from mmbatch.ops.no_compile import uncompiled
from mmbatch.ops.resizing.stack import Images
from mmbatch.registry import MODELS

IMAGENET_MEAN = (123.675, 116.28, 103.53)
IMAGENET_STD = (58.395, 57.12, 57.375)


@MODELS.register_module()
class ClsDataPreprocessor(BaseDataPreprocessor):
    """Stacks images, moves them to the device and normalises them, for a classifier.

    It takes uint8 images (3, H, W) of one shape, and returns a float32 batch (B, 3, H, W). In
    training it then applies ``batch_augments`` in order. The data samples stay on the CPU, so that
    their class ids can be checked without waiting for the device.

    Args:
        mean: The mean of each channel, from 0 to 255, in the channel order that the model gets.
            Default: ``(123.675, 116.28, 103.53)``.
        std: The standard deviation of each channel, in the same range and order.
            Default: ``(58.395, 57.12, 57.375)``.
        to_rgb: Convert the pipeline's BGR to RGB. Default: ``True``.
        batch_augments: Modules, or their configs, that take and return ``(inputs, data_samples)``.
            At most one may be a ``TokenLabelMixup``. A ``BatchSyncRandomResize`` is fastest in the
            first place, where it runs in the same pass as the normalising. Default: ``None``.
        non_blocking: Copy to the device asynchronously. Default: ``True``.

    Example:
        >>> import torch
        >>> from mmbatch import ClsDataPreprocessor
        >>> images = [torch.zeros(3, 32, 32, dtype=torch.uint8)] * 2
        >>> inputs = ClsDataPreprocessor()(dict(inputs=images))['inputs']
        >>> inputs.shape, inputs.dtype
        (torch.Size([2, 3, 32, 32]), torch.float32)
    """

    mean: Tensor
    std: Tensor

    def __init__(
        self,
        mean: Sequence[float] = IMAGENET_MEAN,
        std: Sequence[float] = IMAGENET_STD,
        to_rgb: bool = True,
        batch_augments: Augments | None = None,
        non_blocking: bool = True,
    ) -> None:
        super().__init__(non_blocking)
        self.to_rgb = check_flag('to_rgb', to_rgb)
        means, stds = _channels('mean', mean, 0), _channels('std', std, 1e-3)
        if means.max() < 1 and stds.max() < 1:
            raise InputError(
                f'mean={mean} and std={std} are for pixels from 0 to 1, but these run to 255. '
                'Multiply both by 255.'
            )
        self.register_buffer('mean', means.view(-1, 1, 1), persistent=False)
        self.register_buffer('std', stds.view(-1, 1, 1), persistent=False)
        given = [batch_augments] if isinstance(batch_augments, Mapping) else batch_augments or ()
        self.batch_augments = build_augments(given)
        if len(self.mixups) > 1:
            raise InputError(
                'batch_augments holds more than one TokenLabelMixup. Give one both mixup_alpha and '
                'cutmix_alpha, and it switches between them.'
            )

    @property
    def mixups(self) -> list[TokenLabelMixup]:
        return [part for part in self.batch_augments if isinstance(part, TokenLabelMixup)]

    @uncompiled
    def forward(self, data: Mapping[str, Any], training: bool = False) -> dict[str, Any]:
        """Return the model's arguments: ``inputs``, ``data_samples`` and up to two others.

        ``targets`` is present if the batch is mixed. If the collate function mixed it, these are
        the built targets. After a ``TokenLabelMixup`` here, it is a function that builds them,
        because only the model knows the token grid. ``views`` is present if the images have several
        views, and gives their number for each image.
        """
        images, samples = data['inputs'], data.get('data_samples')
        stacker = stacker_of(self)
        extras: dict[str, object] = {}
        if images[0].ndim == 4:
            extras['views'] = [len(views) for views in images]
            stacked = isinstance(images, Tensor)
            images = images.flatten(0, 1) if stacked else [v for views in images for v in views]
        image_shape = _common_shape(images)
        if 'targets' in data:
            if self.mixups:
                raise InputError(
                    'The batch was mixed by its collate_fn, and batch_augments would mix it again. '
                    'Keep one of the two.'
                )
            extras['targets'] = apply_to(
                data['targets'],
                torch.is_tensor,
                lambda part: move(part, self.device, stacker.non_blocking),
            )
        augments = list(self.batch_augments) if training else []
        shape, mode, samples = pop_first_resize(augments, image_shape, samples)
        inputs = stacker(images, image_shape, shape, mode)
        for augment in augments:
            if isinstance(augment, TokenLabelMixup):
                mix = augment.mix_images(inputs)
                extras['targets'] = partial(augment.build_targets, samples, mix)
            else:
                inputs, samples = augment(inputs, samples)
        return {'inputs': inputs, 'data_samples': samples, **extras}


def _common_shape(images: Images) -> tuple[int, int]:
    shapes = sorted({tuple(image.shape) for image in images})
    if len(shapes) > 1 or shapes[0][:-2] != (3,):
        raise InputError(
            f"A batch's images must all have one shape (3, H, W), but have {shapes[:3]}. Put "
            'mmbatch.RandomResizedCrop, CenterCrop or ResizeToPlan before PackClsInputs.'
        )
    return shapes[0][1], shapes[0][2]


def _channels(name: str, values: object, low: float) -> Tensor:
    if not isinstance(values, (list, tuple)) or len(values) != 3:
        raise InputTypeError(f'{name} must be a number for each of 3 channels, but got {values!r}.')
    return torch.tensor([check_number(name, value, low) for value in values], device='cpu')
