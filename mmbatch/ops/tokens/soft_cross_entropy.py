"""Computes the token-label loss directly from compact targets."""

import math
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor
from torch.autograd.function import once_differentiable

from mmbatch.ops.buffer_pool import empty
from mmbatch.ops.devices import blocks, softmax
from mmbatch.ops.eager import uncompiled
from mmbatch.ops.tokens.targets import TokenTargets


def cross_entropy(logits: Tensor, targets: Tensor) -> Tensor:
    """Return the mean soft cross-entropy over the last axis, in float32 or float64."""
    return -(targets * softmax(logits, log=True)).sum(-1).mean()


def token_cross_entropy(logits: Tensor, targets: TokenTargets, fallback: Tensor) -> Tensor:
    """Return the mean loss of (B, N, C) logits.

    If ``targets`` has no token targets, every token is trained on ``fallback``, which is (B, C).
    """
    values = fallback[:, None] if targets.values is None else targets.values.flatten(1, 2)
    if values.requires_grad:  # A teacher that is being trained as well.
        return cross_entropy(logits, values)
    if targets.classes is None or targets.floor is None:
        return _TokenLoss.apply(logits, values, None, None)
    classes, floor = targets.classes.flatten(1, 2), targets.floor.flatten(1, 2)
    return _TokenLoss.apply(logits, values, classes, floor)


def correct_by_label(crops: Tensor, labels: Tensor) -> Tensor:
    """Mix the true labels into the teacher's targets, as LV-ViT's ``ground_truth`` does.

    The label's share is 0.5 if the two have the same top class, and 0.1 otherwise.
    """
    agree = crops.argmax(1, keepdim=True) == labels.argmax(1, keepdim=True)
    return crops.lerp(labels, agree.to(crops.dtype) * 0.4 + 0.1)


class _TokenLoss(torch.autograd.Function):
    """Computes the loss in blocks, so that the gradient is the only large tensor it makes."""

    @staticmethod
    def forward(
        ctx: Any, logits: Tensor, values: Tensor, classes: Tensor | None, floor: Tensor | None
    ) -> Tensor:
        ctx.save_for_backward(logits, values, classes, floor)
        sums = []
        for block, logs in _softmax_blocks(logits, log=True):
            if classes is None or floor is None:
                sums.append(logs.mul_(values[block]).sum())
            else:
                listed = logs.gather(2, classes[block].long()).mul_(values[block]).sum()
                sums.append(listed + logs.sum(2, keepdim=True).mul_(floor[block]).sum())
        return torch.stack(sums).sum() / -math.prod(logits.shape[:2])

    @staticmethod
    @uncompiled
    @once_differentiable
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, None, None, None]:
        logits, values, classes, floor = ctx.saved_tensors
        scale = gradient / math.prod(logits.shape[:2])
        result = empty(logits.shape, logits.dtype, logits.device)
        for block, part in _softmax_blocks(logits, log=False):
            block_values = values[block].to(part.dtype)
            if classes is None:
                part.mul_(block_values.sum(2, keepdim=True)).sub_(block_values)
            else:  # Compact targets always sum to 1.
                part.sub_(floor[block]).scatter_add_(2, classes[block].long(), -block_values)
            # Scaled before the cast, so that float16 keeps small gradients.
            torch.mul(part, scale, out=result[block])
        return result, None, None, None


def _softmax_blocks(logits: Tensor, log: bool) -> Iterator[tuple[slice, Tensor]]:
    """Yield the softmax of each block. All use the same memory, which avoids page faults."""
    result = None
    for block in blocks(len(logits), logits[0].numel(), logits.device):
        part = logits[block]
        result = softmax(part, log, None if result is None else result[: len(part)])
        yield block, result
