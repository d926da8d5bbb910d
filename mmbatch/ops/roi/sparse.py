"""RoIAlign on the CPU, as a sparse matrix from the maps' cells to the boxes' bins.

The kernels of torchvision and mmcv pool one channel at a time. This one pools all channels at once.
"""

import math
from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor
from torch.autograd.function import once_differentiable

from mmbatch.ops.buffer_pool import CPU, empty
from mmbatch.ops.devices import blocks
from mmbatch.ops.no_compile import uncompiled

# Costs, in the time that torchvision takes for one sample of one channel.
_SAMPLE_COST, _BIN_COST, _MAP_VALUE_COST, _BOX_SIZE_COST = 12, 1.5, 0.7, 65_000
# The gain is this many times larger with a backward pass.
_WITH_GRADIENT = 3


class RoIOptions(NamedTuple):
    """RoIAlign's settings. ``samples`` is 0 for adaptive sampling."""

    grid: tuple[int, int]
    scale: float
    samples: int
    aligned: bool


def is_worthwhile(maps: Tensor, rois: Tensor, opts: RoIOptions) -> bool:
    """Estimate whether this back end is faster than torchvision's, despite its setup.

    The setup lists the samples and moves the maps' channels last.
    """
    spared_channels = maps.shape[1] - _SAMPLE_COST
    saving = math.prod(opts.grid) * spared_channels * (_WITH_GRADIENT if maps.requires_grad else 1)
    counts = _bins(rois, opts)[2]
    sizes = 1 if opts.samples else min(len(rois), counts.max() ** 2)
    samples = counts[:, 0] @ counts[:, 1] + len(rois) * _BIN_COST
    return bool(samples * saving > maps.numel() * _MAP_VALUE_COST + (sizes + 1) * _BOX_SIZE_COST)


class SparsePool(torch.autograd.Function):
    """Pools (B, C, H, W) maps over (R, 5) rois. It works in blocks, and saves only the rois."""

    @staticmethod
    def forward(ctx: Any, maps: Tensor, rois: Tensor, opts: RoIOptions) -> Tensor:
        ctx.save_for_backward(rois)
        ctx.shape, ctx.opts = maps.shape, opts
        channels, table = maps.shape[1], maps.detach().permute(0, 2, 3, 1)
        if not table.is_contiguous():
            table = empty(table.shape, maps.dtype).copy_(table)
        table = table.view(-1, channels)
        result = empty((len(rois), channels, *opts.grid), maps.dtype)
        for boxes, cells, weights in _matrices(maps.shape, rois, opts):
            bins = F.embedding_bag(cells, table, mode='sum', per_sample_weights=weights)
            result.numpy()[boxes] = bins.view(-1, *opts.grid, channels).permute(0, 3, 1, 2).numpy()
        return result

    @staticmethod
    @uncompiled
    @once_differentiable
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, None, None]:
        count, channels, height, width = ctx.shape
        table = empty((count * height * width, channels), gradient.dtype).zero_()
        for boxes, cells, weights in _matrices(ctx.shape, ctx.saved_tensors[0], ctx.opts):
            bins = gradient.index_select(0, torch.from_numpy(boxes)).permute(0, 2, 3, 1)
            places = torch.stack([cells, torch.arange(len(cells))[:, None].expand_as(cells)])
            matrix = torch.sparse_coo_tensor(
                places.flatten(1),
                weights.flatten(),
                (len(table), len(cells)),
                check_invariants=False,
            )
            table.addmm_(matrix, bins.contiguous().view(-1, channels))
        return table.view(count, height, width, channels).permute(0, 3, 1, 2), None, None


def _bins(rois: Tensor, opts: RoIOptions) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Return each box's corner, bin size and samples per bin. Each is (R, 2), as y, x."""
    corners = rois.numpy()[:, :0:-1] * opts.scale - (0.5 if opts.aligned else 0)
    start, length = corners[:, 2:], corners[:, :2] - corners[:, 2:]
    sides = (length if opts.aligned else np.maximum(length, 1)) / np.array(opts.grid, length.dtype)
    return start, sides, np.full_like(sides, opts.samples) if opts.samples else np.ceil(sides)


def _matrices(
    shape: torch.Size, rois: Tensor, opts: RoIOptions
) -> Iterator[tuple[np.ndarray, Tensor, Tensor]]:
    """Yield boxes that have the same numbers of samples, with the cells and weights of each bin."""
    _, channels, height, width = shape
    start, sides, counts = _bins(rois, opts)
    image_ids = rois.numpy()[:, 0, None, None].astype(np.int64)
    order = np.lexsort(counts.T)
    for group in np.split(order, np.flatnonzero(np.diff(counts[order], axis=0).any(1)) + 1):
        tall, wide = map(int, counts[group[0]])
        rows, down = _samples(start[group, 0], sides[group, 0], opts.grid[0], tall, height)
        columns, across = _samples(start[group, 1], sides[group, 1], opts.grid[1], wide, width)
        rows = (rows + image_ids[group] * height) * width
        entries = rows.shape[2] * columns.shape[2]
        for block in blocks(len(group), math.prod(opts.grid) * max(channels, entries), CPU):
            cells = _outer(np.add, rows[block], columns[block])
            yield group[block], cells, _outer(np.multiply, down[block], across[block])


def _samples(
    start: np.ndarray, side: np.ndarray, bins: int, count: int, size: int
) -> tuple[np.ndarray, np.ndarray]:
    """Return the two cells around each sample on one axis, and their weights.

    Both are (R, bins, 2 · count).
    """
    start, side, taken = start[:, None, None], side[:, None, None], max(count, 1)
    origin = start + np.arange(bins, dtype=side.dtype)[:, None] * side
    place = origin + (np.arange(taken, dtype=side.dtype) + 0.5) * side / taken
    weight = ((place >= -1) & (place <= size) & (count > 0)).astype(side.dtype) / taken
    fraction, low = np.modf(place.clip(0, size - 1))
    cells = np.concatenate([low, np.minimum(low + 1, size - 1)], 2).astype(np.int64)
    return cells, np.concatenate([weight * (1 - fraction), weight * fraction], 2)


def _outer(join: np.ufunc, down: np.ndarray, across: np.ndarray) -> Tensor:
    """Join (R, rows, m) and (R, columns, n) into (R · rows · columns, m · n)."""
    # Spread out first, as NumPy is slow when the last axis is short.
    down, across = down.repeat(across.shape[2], 2), np.tile(across, down.shape[2])
    return torch.from_numpy(join(down[:, :, None], across[:, None]).reshape(-1, down.shape[2]))
