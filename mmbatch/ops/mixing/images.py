"""Applies drawn Mixup and CutMix blends to images."""

from collections.abc import Sequence

import cv2
import numpy as np
import torch
from torch import Tensor

from mmbatch.ops.devices import at_least_float32, blocks, move
from mmbatch.ops.mixing.draw import UNMIXED, Blend, common_blend

# Up to this share, recovering an image from its blend loses about one digit of float32.
_RECOVERABLE_SHARE = 0.9


def mix_batch(images: Tensor, blends: Sequence[Blend]) -> None:
    """Mix image i of (B, C, H, W) with image B − 1 − i, in place.

    Partners are mixed together, while both are in the cache, so a large batch is never copied.
    """
    count = len(blends)
    for part in blocks(count // 2, images.numel() // count, images.device):
        opposite = slice(count - part.stop, count - part.start)
        _mix_partners(images[part], images[opposite], blends[part], blends[opposite])


def mix_into(result: np.ndarray, images: Sequence[np.ndarray], blends: Sequence[Blend]) -> None:
    """Mix uint8 (C, H, W) images into ``result`` in one pass, until ``result`` is full."""
    for out, img, other, (share, patch) in zip(result, images, images[::-1], blends, strict=False):
        if share and patch is None:
            row = (1, -1)  # OpenCV would read the last of three axes as channels.
            img, other = img.reshape(row), other.reshape(row)
            cv2.addWeighted(img, 1 - share, other, share, 0, dst=out.reshape(row))
            continue
        out[...] = img
        if patch is not None:
            x1, y1, x2, y2 = patch
            out[:, y1:y2, x1:x2] = other[:, y1:y2, x1:x2]


def partner_shares(
    blends: Sequence[Blend], shape: tuple[int, int], grid: tuple[int, int], device: torch.device
) -> Tensor:
    """Lay a grid over the images, and return the partner's share of each cell: (B, *grid)."""
    height, width = shape
    rows = [(*patch, 1) if patch else (0, 0, width, height, share) for share, patch in blends]
    x1, y1, x2, y2, share = np.array(rows, np.float32).T[:, :, None]

    def cover(start: np.ndarray, end: np.ndarray, size: int, cells: int) -> np.ndarray:
        # In units of 1 / cells of a pixel, all edges are whole numbers.
        edges = np.arange(cells, dtype=np.float32) * size
        return ((end * cells - edges).clip(0, size) - (start * cells - edges).clip(0, size)) / size

    down = torch.from_numpy(cover(y1, y2, height, grid[0])[:, :, None])
    across = torch.from_numpy((cover(x1, x2, width, grid[1]) * share)[:, None])
    return move(down, device) * move(across, device)


def _mix_partners(
    first: Tensor, second: Tensor, first_blends: Sequence[Blend], second_blends: Sequence[Blend]
) -> None:
    (share, patch), (second_share, second_patch) = first_blends[0], second_blends[0]
    plain = len(first_blends) == 1 and patch is second_patch is None
    if plain and first.dtype == torch.float32 and 0 < share <= _RECOVERABLE_SHARE:
        # The second image takes its share from the first one's blend, so nothing is copied.
        second.lerp_(first.lerp_(second, share), second_share / (1 - share))
        return
    for_second = _copy_for_partners(first, second_blends)
    _blend_in(first, _copy_for_partners(second, first_blends), first_blends)
    _blend_in(second, for_second, second_blends)


def _region(images: Tensor, blend: Blend | None) -> Tensor:
    if blend is None or blend.patch is None:
        return images
    x1, y1, x2, y2 = blend.patch
    return images[..., y1:y2, x1:x2]


def _copy_for_partners(images: Tensor, blends: Sequence[Blend]) -> Tensor | None:
    """Copy the pixels that the partners need from ``images``, in the partners' order."""
    blend = common_blend(blends)
    return None if blend == UNMIXED else _region(images, blend).flip(0)


def _blend_in(images: Tensor, partner_pixels: Tensor | None, blends: Sequence[Blend]) -> None:
    if partner_pixels is None:
        return
    blend = common_blend(blends)
    if blend is not None and blend.patch is not None:
        _region(images, blend).copy_(partner_pixels)
        return
    wide = at_least_float32(images)
    if blend is not None:
        wide.lerp_(partner_pixels.to(wide.dtype), blend.share)
    else:
        shape = (images.shape[2], images.shape[3])
        grid = shape if any(blend.patch for blend in blends) else (1, 1)
        shares = partner_shares(blends, shape, grid, images.device)[:, None]
        wide.lerp_(partner_pixels.to(wide.dtype), shares.to(wide.dtype))
    if wide is not images:
        images.copy_(wide if images.is_floating_point() else wide.round_())
