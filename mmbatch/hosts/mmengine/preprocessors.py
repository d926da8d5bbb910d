"""What MMEngine's and the hosts' data preprocessors keep private, or name differently."""

from collections.abc import Mapping, Sequence

from mmengine.model import BaseDataPreprocessor
from mmengine.registry import MODELS
from torch import Tensor, nn

from mmbatch.hosts import has_class_name
from mmbatch.ops.resizing.stack import Stacker

Augments = Sequence[nn.Module | Mapping[str, object]]


def build_augments(given: Augments) -> nn.ModuleList:
    return nn.ModuleList(MODELS.build(dict(a)) if isinstance(a, Mapping) else a for a in given)


class _InTurn(nn.ModuleList):
    def forward(self, inputs: Tensor, samples: object) -> tuple[Tensor, object]:
        for augment in self:
            inputs, samples = augment(inputs, samples)
        return inputs, samples


def build_listed_augments(model: nn.Module) -> None:
    """mmseg's preprocessor keeps its ``batch_augments`` as configs, and then calls their list."""
    for part in list(model.modules()):
        given = vars(part).get('batch_augments')
        if has_class_name(part, 'SegDataPreProcessor') and isinstance(given, (list, tuple)):
            part.batch_augments = _InTurn(build_augments(given)).train(part.training)


def swaps_channels(preprocessor: object) -> bool:
    """Whether it reverses the order of the channels."""
    names = ('to_rgb', 'channel_conversion', '_channel_conversion')
    return any(getattr(preprocessor, name, False) for name in names)


def stacker_of(preprocessor: BaseDataPreprocessor, pad_value: float = 0) -> Stacker:
    """What stacks, moves and normalises images by its settings."""
    mean, std = getattr(preprocessor, 'mean', None), getattr(preprocessor, 'std', None)
    swap, non_blocking = swaps_channels(preprocessor), bool(preprocessor._non_blocking)
    return Stacker(preprocessor.device, mean, std, pad_value, swap, non_blocking)
