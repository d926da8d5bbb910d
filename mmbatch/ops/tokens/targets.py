"""Compact token-label targets (Jiang et al. 2021), and their mixing."""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from mmbatch.ops.buffer_pool import empty
from mmbatch.ops.devices import blocks, move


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
