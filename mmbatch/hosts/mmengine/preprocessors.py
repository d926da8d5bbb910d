"""Reads the private settings of MMEngine's and the hosts' data preprocessors and batch augments."""

from collections.abc import Mapping, Sequence

from mmengine.model import BaseDataPreprocessor
from mmengine.registry import MODELS
from torch import Tensor, nn

from mmbatch.hosts import has_class_name
from mmbatch.hosts.private_names import require_private_names
from mmbatch.ops.resizing.stack import Stacker

Augments = Sequence[nn.Module | Mapping[str, object]]


def build_augments(augments: Augments) -> nn.ModuleList:
    return nn.ModuleList(MODELS.build(dict(a)) if isinstance(a, Mapping) else a for a in augments)


class _SequentialAugments(nn.ModuleList):
    def forward(self, inputs: Tensor, samples: object) -> tuple[Tensor, object]:
        for augment in self:
            inputs, samples = augment(inputs, samples)
        return inputs, samples


def build_listed_augments(model: nn.Module) -> None:
    """Build the ``batch_augments`` of mmseg's preprocessor, which leaves them as configs."""
    for module in list(model.modules()):
        augments = vars(module).get('batch_augments')
        if has_class_name(module, 'SegDataPreProcessor') and isinstance(augments, (list, tuple)):
            module.batch_augments = _SequentialAugments(build_augments(augments))
            module.batch_augments.train(module.training)


def host_resize_options(resize: nn.Module) -> dict[str, object]:
    """Return the options that give mmbatch's ``BatchSyncRandomResize`` the sizes of a host's.

    mmdet and mmpose round each end of the range to the nearest multiple of the divisor, and store
    it in units of the divisor. mmbatch's class would only use the multiples inside the range.
    """
    (low, high), divisor = vars(resize)['_random_size_range'], vars(resize)['_size_divisor']
    return {
        'random_size_range': (low * divisor, high * divisor),
        'interval': vars(resize)['_interval'],
        'size_divisor': divisor,
    }


def swaps_channels(preprocessor: object) -> bool:
    """Return whether the preprocessor reverses the order of the channels."""
    require_private_names('data preprocessors')
    names = ('to_rgb', 'channel_conversion', '_channel_conversion')
    return any(getattr(preprocessor, name, False) for name in names)


def stacker_of(preprocessor: BaseDataPreprocessor, pad_value: float = 0) -> Stacker:
    """Return a ``Stacker`` that stacks, moves and normalises images as the preprocessor would."""
    mean, std = getattr(preprocessor, 'mean', None), getattr(preprocessor, 'std', None)
    swap, non_blocking = swaps_channels(preprocessor), bool(preprocessor._non_blocking)
    return Stacker(preprocessor.device, mean, std, pad_value, swap, non_blocking)
