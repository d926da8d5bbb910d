"""RoIAlign as one small matrix for each axis. It runs on any device, and never synchronises."""

import math
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.autograd.function import once_differentiable

from mmbatch.ops.buffer_pool import empty
from mmbatch.ops.devices import blocks
from mmbatch.ops.no_compile import uncompiled

# Adaptive samples are over half a cell apart, and only those within one cell of it affect a cell.
# At most four are that near. Two more cover the rounding at either end.
_NEAR_SAMPLES = 6
# Up to this many, visiting all of a bin's samples is quicker than finding the near ones.
_ALL_SAMPLES = 32


def axis_weights(
    start: Tensor,
    end: Tensor,
    size: int,
    bins: int,
    sampling_ratio: int = 0,
    aligned: bool = True,
    inside: bool = False,
) -> Tensor:
    """Return the weight of each cell in each bin of R boxes along one axis: (R, bins, size).

    Args:
        start, end: (R,), in cells.
        inside: Promises that no box leaves the map, which limits the number of samples.
    """
    count_to = partial(torch.arange, dtype=start.dtype, device=start.device)
    offset = 0.5 if aligned else 0
    start = start[:, None, None] - offset
    length = end[:, None, None] - offset - start
    length = length if aligned else length.clip(1)
    # Devices divide by a number through its reciprocal, which can tip the ceiling below.
    width = length / torch.full_like(length, bins)
    count = torch.full_like(width, sampling_ratio) if sampling_ratio > 0 else torch.ceil(width)
    divisor = count.clip(1)
    origin = start + count_to(bins)[:, None] * width
    cells = count_to(size)

    samples = sampling_ratio if sampling_ratio > 0 else math.ceil(size / bins)
    first: Tensor | int = 0
    if sampling_ratio <= 0 and not (inside and samples <= _ALL_SAMPLES):
        samples = _NEAR_SAMPLES
        nearest = torch.floor((cells - 1 - origin) / (width / divisor).clip(0.5) - 0.5)
        first = torch.minimum(nearest.clip(0), divisor - 1)
    index = first + count_to(samples)[:, None, None, None]
    place = origin + (index + 0.5) * width / divisor
    counted = index < count
    if not inside:
        counted = counted & (place >= -1) & (place <= size)
    # A sample that doesn't count is put out of every cell's reach.
    place = torch.where(counted, place.clip(0, size - 1), -1)
    return (1 - abs(place - cells)).clip(0).sum(0) / divisor


def box_weights(
    boxes: Tensor, shape: tuple[int, ...], grid: tuple[int, int], **options: Any
) -> tuple[Tensor, Tensor]:
    """Return ``axis_weights`` for y and x, for (R, 4) boxes on maps of shape (..., H, W)."""
    x1, y1, x2, y2 = boxes.unbind(1)
    down = axis_weights(y1, y2, shape[-2], grid[0], **options)
    return down, axis_weights(x1, x2, shape[-1], grid[1], **options)


def pool(maps: Tensor, down: Tensor, across: Tensor, image_ids: Tensor | None = None) -> Tensor:
    """Pool (B, C, H, W) maps to (R, C, rows, columns), which has the channels last in memory.

    ``image_ids`` (R,) gives the image of each box. If it is None, there is one box for each image.
    """
    return _Pool.apply(maps, down, across, image_ids).permute(0, 3, 1, 2)


class _Pool(torch.autograd.Function):
    """Pools in blocks and saves no maps, so that memory doesn't grow as boxes times maps."""

    @staticmethod
    def forward(
        ctx: Any, maps: Tensor, down: Tensor, across: Tensor, image_ids: Tensor | None
    ) -> Tensor:
        ctx.save_for_backward(down, across, image_ids)
        ctx.shape = maps.shape
        shape = (len(down), down.shape[1], across.shape[1], maps.shape[1])
        result = empty(shape, down.dtype, maps.device)
        for block in blocks(len(down), math.prod(maps.shape[1:]), maps.device):
            part = maps[block] if image_ids is None else maps.index_select(0, image_ids[block])
            _apply(down[block], across[block], part.to(down.dtype), result[block])
        return result

    @staticmethod
    @uncompiled
    @once_differentiable
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, None, None, None]:
        down, across, image_ids = ctx.saved_tensors
        count, channels, height, width = ctx.shape
        gradient = gradient.permute(0, 3, 1, 2)
        result = gradient.new_zeros(count, height, width, channels)
        for block in blocks(len(down), channels * height * width, gradient.device):
            part = gradient.new_empty(block.stop - block.start, height, width, channels)
            _apply(down[block].mT, across[block].mT, gradient[block], part)
            if image_ids is None:
                result[block] = part
            else:
                result.index_add_(0, image_ids[block], part)
        return result.permute(0, 3, 1, 2), None, None, None


def _apply(down: Tensor, across: Tensor, maps: Tensor, out: Tensor) -> None:
    """Multiply (R, C, H, W) maps into (R, rows, columns, C). ``out=`` keeps autocast away."""
    count, channels, height, width = maps.shape
    lines = maps.new_empty(count, across.shape[1], channels * height)
    torch.bmm(across, maps.reshape(count, -1, width).mT, out=lines)
    torch.bmm(down, lines.view(count, -1, height).mT, out=out.view(count, down.shape[1], -1))
