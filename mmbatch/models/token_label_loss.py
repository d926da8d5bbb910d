"""The loss of token labeling (Jiang et al. 2021)."""

import math
from collections.abc import Sequence
from typing import Any

from torch import Tensor, nn

from mmbatch.errors import InputError, check_flag, check_number
from mmbatch.ops.checks import describe
from mmbatch.ops.devices import at_least_float32, move
from mmbatch.ops.no_compile import uncompiled
from mmbatch.ops.tokens.targets import (
    TokenTargets,
    blend,
    correct_by_label,
    cross_entropy,
    token_cross_entropy,
)
from mmbatch.registry import MODELS

Outputs = Tensor | Sequence[Any]


@MODELS.register_module()
class TokenLabelCrossEntropy(nn.Module):
    """The loss of token labeling (Jiang et al. 2021), which is a scalar.

    It adds the soft cross-entropy of the class logits (B, C) and the mean soft cross-entropy of the
    token logits (B, N, C).

    Args:
        dense_weight: The weight of the tokens' loss. Default: ``1.0``.
        cls_weight: The weight of the class loss. Default: ``1.0``.
        ground_truth: Blend the true label into the teacher's target for the class logits.
            Default: ``False``.

    Example:
        >>> import torch
        >>> from mmbatch import TokenLabelCrossEntropy
        >>> class_logits, token_logits = torch.zeros(2, 4), torch.zeros(2, 9, 4)
        >>> soft_labels = torch.eye(4)[:2]
        >>> TokenLabelCrossEntropy()((class_logits, token_logits), soft_labels)
        tensor(2.7726)
    """

    def __init__(
        self, dense_weight: float = 1.0, cls_weight: float = 1.0, ground_truth: bool = False
    ) -> None:
        super().__init__()
        self.dense_weight = check_number('dense_weight', dense_weight)
        self.cls_weight = check_number('cls_weight', cls_weight)
        self.ground_truth = check_flag('ground_truth', ground_truth)
        if not self.dense_weight and not self.cls_weight:
            raise InputError('dense_weight and cls_weight are both 0, so nothing would be trained.')

    def forward(self, outputs: Outputs, targets: Tensor | TokenTargets) -> Tensor:
        """Return the loss. It is float32 if the logits are in half precision.

        Args:
            outputs: The class logits (B, C), or a tuple that starts with them. The tuple's second
                item is the token logits (B, N, C) in row-major order, or None. Its optional third
                item is MixToken's box x1, y1, x2, y2, in tokens.
            targets: The targets that ``TokenLabelMixup`` returns.
        """
        first, *others = self.parts(outputs, targets).values()
        return sum(others, first)

    @uncompiled
    def parts(self, outputs: Outputs, targets: Tensor | TokenTargets) -> dict[str, Tensor]:
        """Return the weighted ``loss_cls`` and, if there are token logits, ``loss_token``."""
        logits, tokens, box = _read_outputs(outputs)
        targets = _read_targets(targets, logits, tokens)
        crops = targets.crops
        if self.ground_truth:
            crops = correct_by_label(crops, targets.labels)
        mixed = crops if box is None else blend(crops, _box_share(box, tokens))
        losses = {'loss_cls': self.cls_weight * cross_entropy(logits, mixed)}
        if tokens is not None:
            losses['loss_token'] = self.dense_weight * token_cross_entropy(tokens, targets, crops)
        return losses


def _read_outputs(outputs: Outputs) -> tuple[Tensor, Tensor | None, Any]:
    items: list[Any] = list(outputs) if isinstance(outputs, (tuple, list)) else [outputs]
    logits, tokens, box = (items + [None] * 3)[:3]
    valid = len(items) <= 3 and isinstance(logits, Tensor) and logits.ndim == 2 and logits.numel()
    if valid and tokens is not None:
        valid = isinstance(tokens, Tensor) and tokens.ndim == 3 and tokens.numel()
        valid = valid and tokens.shape[::2] == logits.shape
    if not valid:
        raise InputError(
            'The loss takes (class logits (B, C), token logits (B, N, C)) and an optional MixToken '
            f'box, but got ({", ".join(map(describe, items))}).'
        )
    return logits, tokens, box


def _read_targets(
    targets: Tensor | TokenTargets, logits: Tensor, tokens: Tensor | None
) -> TokenTargets:
    given = targets.crops if isinstance(targets, TokenTargets) else targets
    if (
        not isinstance(given, Tensor)
        or given.shape[:2] != logits.shape
        or given.ndim > 3
        or given.shape[2:] in ((0,), (1,))
    ):
        raise InputError(
            f'Logits of {tuple(logits.shape)} need targets of that shape, with 2 + N columns or '
            f'none, but got {describe(given)}. Pass labels and label maps through '
            "TokenLabelMixup first, with the model's num_classes."
        )
    if isinstance(targets, Tensor):
        dense = move(at_least_float32(targets), logits.device)
        targets = TokenTargets(dense, dense) if dense.ndim == 2 else TokenTargets.from_dense(dense)
    else:
        targets = targets.to(logits.device)
    count = math.prod(targets.grid)
    if tokens is not None and targets.values is not None and tokens.shape[1] != count:
        raise InputError(
            f'The model gave {tokens.shape[1]} tokens, but the targets have {count}. Set '
            "label_size to the model's token grid, or patch_size if the image size changes."
        )
    return targets


def _box_share(box: Tensor | Sequence[int], tokens: Tensor | None) -> Tensor | float:
    if tokens is None or not hasattr(box, '__len__') or len(box) != 4:
        raise InputError(f'A MixToken box needs token logits and x1, y1, x2, y2, but got {box!r}.')
    x1, y1, x2, y2 = box
    share = (x2 - x1) * (y2 - y1) / tokens.shape[1]
    if isinstance(share, Tensor) and not share.is_cpu:
        return share.float()
    if x2 < x1 or y2 < y1 or share > 1:
        raise InputError(
            f'A MixToken box is x1, y1, x2, y2 in tokens, but {box!r} is not within '
            f'{tokens.shape[1]} tokens.'
        )
    return float(share)
