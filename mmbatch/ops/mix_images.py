"""Applies a draw to images, in place."""

import math
from collections.abc import Sequence

import cv2
import torch
from torch import Tensor

from mmbatch.ops.devices import at_least_float32, blocks, move
from mmbatch.ops.mix_draw import UNMIXED, Blend


def mix_halves(front: Tensor, back: Tensor, blends: Sequence[Blend]) -> None:
    """Mix a batch's first n images with its last n, both (n, C, H, W), and leave out the middle.

    Partners are mixed together, while both are in the cache, so the batch is never copied.
    """
    pairs, count = len(back), len(blends)
    for block in blocks(pairs, math.prod(back.shape[1:]), back.device):
        first = front[block]
        second = back[pairs - block.stop : pairs - block.start]
        first_blends = blends[block]
        second_blends = blends[count - block.stop : count - block.start]
        for_second = _offer(first, second_blends, keep=True)
        _take(first, _offer(second, first_blends, keep=False), first_blends)
        _take(second, for_second, second_blends)


def partner_shares(
    blends: Sequence[Blend], shape: tuple[int, int], grid: tuple[int, int], device: torch.device
) -> Tensor:
    """The partner's share of each cell, (B, rows, columns), of a grid laid over the images."""
    height, width = shape
    rows = [(*patch, 1) if patch else (0, 0, width, height, share) for share, patch in blends]
    x1, y1, x2, y2, share = move(torch.tensor(rows, dtype=torch.float32), device).T[:, :, None]

    def cover(start: Tensor, end: Tensor, size: int, cells: int) -> Tensor:
        # In units of 1 / cells of a pixel, all edges are whole numbers.
        edges = torch.arange(cells, dtype=torch.float32, device=device) * size
        inside = (end * cells - edges).clamp(0, size) - (start * cells - edges).clamp(0, size)
        return inside / size

    across = cover(x1, x2, width, grid[1]) * share
    return cover(y1, y2, height, grid[0])[:, :, None] * across[:, None]


def _common(blends: Sequence[Blend]) -> Blend | None:
    return blends[0] if blends.count(blends[0]) == len(blends) else None


def _region(images: Tensor, blend: Blend | None) -> Tensor:
    if blend is None or blend.patch is None:
        return images
    x1, y1, x2, y2 = blend.patch
    return images[..., y1:y2, x1:x2]


def _offer(images: Tensor, blends: Sequence[Blend], keep: bool) -> Tensor | None:
    """The pixels that partners need, in their order. With ``keep``, they outlast a write."""
    blend = _common(blends)
    if blend == UNMIXED:
        return None
    region = _region(images, blend)
    if len(blends) > 1:
        return region.flip(0)
    return region.clone() if keep else region


def _take(images: Tensor, offered: Tensor | None, blends: Sequence[Blend]) -> None:
    if offered is None:
        return
    blend = _common(blends)
    if blend is not None and blend.patch is not None:
        _region(images, blend).copy_(offered)
    elif blend is not None:
        _lerp(images, offered, blend.share)
    elif images.is_cpu and images.dtype == torch.uint8:
        for index in range(len(blends)):
            _take_one(images, offered, blends, index)
    else:
        shape = (images.shape[2], images.shape[3])
        grid = shape if any(blend.patch for blend in blends) else (1, 1)
        _lerp(images, offered, partner_shares(blends, shape, grid, images.device)[:, None])


def _take_one(images: Tensor, offered: Tensor, blends: Sequence[Blend], index: int) -> None:
    _take(images[index], _region(offered[index], blends[index]), [blends[index]])


def _lerp(images: Tensor, partners: Tensor, share: float | Tensor) -> None:
    if images.is_cpu and images.dtype == torch.uint8 and _flat(images) and _flat(partners):
        own, other, weight = images.view(-1).numpy(), partners.view(-1).numpy(), float(share)
        cv2.addWeighted(own[None], 1 - weight, other[None], weight, 0, dst=own[None])
        return
    wide = at_least_float32(images)
    wide.lerp_(partners.to(wide.dtype), share.to(wide.dtype) if torch.is_tensor(share) else share)
    if wide is not images:
        images.copy_(wide if images.is_floating_point() else wide.round_())


def _flat(images: Tensor) -> bool:
    return images.is_contiguous() and images.numel() > 4  # OpenCV reads up to 4 as one pixel.
