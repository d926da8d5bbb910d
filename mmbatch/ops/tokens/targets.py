"""Compact token-label targets (Jiang et al. 2021), and their mixing."""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from mmbatch.ops.buffer_pool import empty
from mmbatch.ops.devices import blocks, move


class TokenTargets(NamedTuple):
    """The targets of B samples over C classes, without a number for each token and class.

    A token's probability of a class is its ``floor`` plus the ``values`` listed for that class.

    Attributes:
        labels: (B, C), the true label.
        crops: (B, C), the teacher's opinion of the whole input.
        values: (B, rows, columns, E), or None on a grid of one token.
        classes: The ids of ``values``, or None if these are the probabilities of all C classes.
        floor: (B, rows, columns, 1), or None along with ``classes``.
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
        """The targets of the first ``count`` samples."""
        return self._map(lambda part: part[:count].clone())

    def dense(self) -> Tensor:
        """(B, C, 2 + N): the label, the crop, then tokens by rows. Classes are last in memory."""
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


def blend(own: Tensor, share: Tensor | float) -> Tensor:
    """Give each sample ``share`` of its partner's values."""
    return own.lerp(own.flip(0), share)


def label_targets(labels: Tensor, shares: np.ndarray, num_classes: int, smoothing: float) -> Tensor:
    """Smoothed and mixed one-hot rows, (B, C), from (B,) int64 ids and (B,) partners' shares."""
    result = empty((len(shares), num_classes), torch.float32, labels.device)
    least, moved = smoothing / num_classes, shares * (1 - smoothing)
    if labels.is_cpu:  # At these sizes a call to NumPy takes a fraction of one to torch.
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
