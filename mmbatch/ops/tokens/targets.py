"""Compact token-label targets (Jiang et al. 2021): their mixing, and their loss."""

import math
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch.autograd.function import once_differentiable

from mmbatch.ops.buffer_pool import empty
from mmbatch.ops.devices import blocks, move, softmax
from mmbatch.ops.no_compile import uncompiled


class TokenTargets(NamedTuple):
    """The soft targets of a batch for token labeling, in a compact form.

    Token labeling is from "All Tokens Matter" (Jiang et al. 2021). ``TokenLabelMixup`` makes these
    targets for B samples and C classes, and ``TokenLabelCrossEntropy`` takes them. Each token lists
    only E classes. Its probability of a class is its ``floor`` plus all of the ``values`` that it
    lists for that class. ``dense()`` gives the full (B, C, 2 + N) tensor for N tokens.

    Args:
        labels: (B, C), the probabilities from the true label.
        crops: (B, C), the teacher's probabilities for the whole input.
        values: (B, rows, columns, E), or None on a grid of one token. Default: ``None``.
        classes: The class ids of ``values``, in the same shape. None means that ``values`` has the
            probabilities of all C classes. Default: ``None``.
        floor: (B, rows, columns, 1), or None if ``classes`` is None. Default: ``None``.

    Example:
        >>> import torch
        >>> import mmbatch
        >>> labels = torch.tensor([[0.0, 1, 0, 0]])
        >>> values, floor = torch.full((1, 1, 2, 1), 0.5), torch.full((1, 1, 2, 1), 0.125)
        >>> classes = torch.tensor([1, 3]).view(1, 1, 2, 1)
        >>> targets = mmbatch.TokenTargets(labels, labels, values, classes, floor)
        >>> targets.grid
        (1, 2)
        >>> targets.dense()[0, :, -1].tolist()  # The last token.
        [0.125, 0.125, 0.125, 0.625]
    """

    labels: Tensor
    crops: Tensor
    values: Tensor | None = None
    classes: Tensor | None = None
    floor: Tensor | None = None

    @classmethod
    def from_dense(cls, dense: Tensor) -> 'TokenTargets':
        """View (B, C, 2 + N) targets as one row of N tokens."""
        tokens = dense[:, None, :, 2:].mT if dense.shape[2] > 2 else None
        return cls(dense[:, :, 0], dense[:, :, 1], tokens)

    @property
    def grid(self) -> tuple[int, int]:
        """The tokens' (rows, columns)."""
        return (1, 1) if self.values is None else (self.values.shape[1], self.values.shape[2])

    def to(self, device: torch.device | str) -> 'TokenTargets':
        return self._map(lambda part: move(part, torch.device(device)))

    def head(self, count: int) -> 'TokenTargets':
        """Return a copy of the targets of the first ``count`` samples."""
        return self._map(lambda part: part[:count].clone())

    def dense(self) -> Tensor:
        """Return (B, C, 2 + N) targets: the label, the crop, then the tokens row by row.

        The class axis is last in memory.
        """
        whole = torch.stack([self.labels, self.crops], 1)
        if self.values is None:
            return whole.mT
        count, _, num_classes = whole.shape
        values = self.values.flatten(1, 2)
        result = empty((count, 2 + values.shape[1], num_classes), whole.dtype, whole.device)
        result[:, :2] = whole
        if self.classes is None or self.floor is None:
            result[:, 2:] = values
            return result.mT
        classes, floor = self.classes.flatten(1, 2), self.floor.flatten(1, 2)
        for block in blocks(count, result[0].numel(), result.device):
            tokens = result[block, 2:]
            tokens.copy_(floor[block]).scatter_add_(2, classes[block].long(), values[block])
        return result.mT

    def _map(self, change: Callable[[Tensor], Tensor]) -> 'TokenTargets':
        tokens = (None if part is None else change(part) for part in self[2:])
        return TokenTargets(change(self.labels), change(self.crops), *tokens)


def blend(values: Tensor, share: Tensor | float) -> Tensor:
    """Mix ``share`` of each sample's partner into it. Sample i's partner is sample B − 1 − i."""
    return values.lerp(values.flip(0), share)


def label_targets(labels: Tensor, shares: np.ndarray, num_classes: int, smoothing: float) -> Tensor:
    """Return smoothed and mixed one-hot rows, (B, C), from int64 ids and partners' shares."""
    result = empty((len(shares), num_classes), torch.float32, labels.device)
    least, moved = smoothing / num_classes, shares * (1 - smoothing)
    if labels.is_cpu:  # At these sizes, NumPy's calls are much cheaper than torch's.
        rows, ids, values = np.arange(len(shares)), labels.numpy(), result.numpy()
        values.fill(least)
        values[rows, ids] = (least + 1 - smoothing) - moved
        values[rows, ids[::-1]] += moved
        return result
    weights = move(torch.from_numpy(np.stack([1 - smoothing - moved, moved], 1)), labels.device)
    return result.fill_(least).scatter_add_(1, torch.stack([labels, labels.flip(0)], 1), weights)


def smooth(probabilities: Tensor, smoothing: float) -> Tensor:
    """Spread ``smoothing`` of the probability over the last axis."""
    return (probabilities * (1 - smoothing)).add_(smoothing / probabilities.shape[-1])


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
