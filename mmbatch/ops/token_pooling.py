"""Pools label maps over each crop and each of its tokens, into probabilities.

Boxes here are (B, 4) in cells, inside the map. ``shares`` is (B, rows, columns, 1), the partner's
share of each token, or None if nothing is mixed. Nothing is read back from the device.
"""

import math

import torch
from torch import Tensor

from mmbatch.ops.devices import blocks, empty
from mmbatch.ops.roi import roi_align
from mmbatch.ops.roi_matrix import box_weights, pool
from mmbatch.ops.token_targets import blend, smooth


def crop_logits(scores: Tensor, classes: Tensor | None, boxes: Tensor, num_classes: int) -> Tensor:
    """The mean logits over each crop, (B, C)."""
    if classes is None:
        return _pool_dense(scores, boxes, (1, 1)).flatten(1)
    down, across = box_weights(boxes, scores.shape, (1, 1), inside=True)
    weighted = scores * (down.mT * across)[:, None]
    logits = scores.new_zeros(len(scores), num_classes)
    return logits.scatter_add_(1, classes.flatten(1), weighted.flatten(1))


def token_probabilities(
    scores: Tensor,
    classes: Tensor | None,
    boxes: Tensor,
    grid: tuple[int, int],
    num_classes: int,
    smoothing: float,
    shares: Tensor | None,
) -> tuple[Tensor, Tensor | None, Tensor | None]:
    """The ``values``, ``classes`` and ``floor`` of ``TokenTargets``."""
    count, depth, height, width = scores.shape
    reach = (_reach(height, grid[0]), _reach(width, grid[1]))
    if classes is not None and 2 * depth * math.prod(reach) < num_classes:
        return _listed(scores, classes, boxes, grid, reach, num_classes, smoothing, shares)
    if classes is not None:
        # With so few classes, a list for each token would be longer than all of them.
        maps = scores.new_zeros(count, num_classes, height, width)
        scores = maps.scatter_add_(1, classes, scores)
    logits = _pool_dense(scores, boxes, grid).permute(0, 2, 3, 1)
    return _all_classes(logits, smoothing, shares), None, None


def _pool_dense(maps: Tensor, boxes: Tensor, grid: tuple[int, int]) -> Tensor:
    if maps.is_cpu:
        # With one box to a map, two matrix products are far quicker than the CPU kernels.
        return pool(maps, *box_weights(boxes, maps.shape, grid, inside=True))
    owners = torch.arange(len(maps), dtype=boxes.dtype, device=maps.device)
    return roi_align(maps.float(), torch.cat([owners[:, None], boxes], 1), grid, aligned=True)


def _all_classes(logits: Tensor, smoothing: float, shares: Tensor | None) -> Tensor:
    if logits.requires_grad or not logits.is_cpu:
        values = smooth(logits.softmax(3), smoothing)
        return values if shares is None else blend(values, shares)
    # Each block of samples is done along with its partners, in place and in the cache.
    count = len(logits)
    for block in blocks((count + 1) // 2, logits[0].numel(), logits.device):
        opposite = slice(count - block.stop, count - block.start)
        first, second = (smooth(logits[part].softmax(3), smoothing) for part in (block, opposite))
        for part, own, other in ((block, first, second), (opposite, second, first)):
            logits[part] = own if shares is None else own.lerp(other.flip(0), shares[part])
    return logits


def _reach(size: int, bins: int) -> int:
    """The most cells that one of ``bins`` tokens can touch along a side of ``size`` cells."""
    width = size / bins
    return min(size, math.ceil(width - width / math.ceil(width)) + 2)


def _touched(weights: Tensor, reach: int) -> tuple[Tensor, Tensor]:
    """The cells that each token touches and their weights, both (B, bins, reach)."""
    first = (weights.cumsum(2) == 0).sum(2, keepdim=True).clamp(max=weights.shape[2] - reach)
    cells = first + torch.arange(reach, device=weights.device)
    return cells, weights.gather(2, cells)


def _listed(
    scores: Tensor,
    classes: Tensor,
    boxes: Tensor,
    grid: tuple[int, int],
    reach: tuple[int, int],
    num_classes: int,
    smoothing: float,
    shares: Tensor | None,
) -> tuple[Tensor, Tensor, Tensor]:
    """List, for each token, the classes of the cells that it touches, then its partner's."""
    count, depth, _, width = scores.shape
    device, entries = scores.device, depth * math.prod(reach)
    down, across = box_weights(boxes, scores.shape, grid, inside=True)
    (rows, down), (columns, across) = _touched(down, reach[0]), _touched(across, reach[1])
    shape = (count, *grid, entries if shares is None else 2 * entries)
    values, ids = empty(shape, torch.float32, device), empty(shape, torch.int32, device)
    floor = scores.new_empty(count, *grid, 1)
    scores, classes = (part.flatten(2)[:, None] for part in (scores, classes))
    tokens, places = math.prod(grid), None
    # Only a few of a row's places are touched, so a block may hold many more than fit the cache.
    for block in blocks(count, tokens * max(entries, num_classes // 16), device):
        cells = rows[block, :, None, :, None] * width + columns[block, None, :, None, :]
        weights = down[block, :, None, :, None] * across[block, None, :, None, :]
        index = cells.view(len(cells), tokens, 1, -1).expand(-1, -1, depth, -1)
        listed = classes[block].expand(-1, tokens, -1, -1).gather(3, index).view(-1, entries)
        terms = scores[block].expand(-1, tokens, -1, -1).gather(3, index)
        terms = terms * weights.view(len(cells), tokens, 1, -1)
        if places is None:
            places = empty((len(listed), num_classes), torch.int32, device)
        logits = _merge(terms.view(-1, entries), listed, places[: len(listed)])
        excess, least = _softmax(logits, num_classes, smoothing)
        values[block, :, :, :entries] = excess.view(-1, *grid, entries)
        ids[block, :, :, :entries] = listed.view(-1, *grid, entries)
        floor[block] = least.view(-1, *grid, 1)
    if shares is None:
        return values, ids, floor
    values[..., entries:] = values[..., :entries].flip(0).mul_(shares)
    values[..., :entries] *= 1 - shares
    ids[..., entries:] = ids[..., :entries].flip(0)
    return values, ids, blend(floor, shares)


def _merge(terms: Tensor, ids: Tensor, places: Tensor) -> Tensor:
    """Sum each row's terms of one class into one of their entries, and leave 0 in the others.

    Whichever entry writes its place last gets the sum. ``places`` (rows, C) is only read where it
    has just been written, so it is never cleared and the cost doesn't grow with C.
    """
    order = torch.arange(ids.shape[1], dtype=places.dtype, device=ids.device).expand_as(ids)
    owners = places.scatter_(1, ids, order).gather(1, ids)
    return torch.zeros_like(terms).scatter_add_(1, owners.long(), terms)


def _softmax(logits: Tensor, num_classes: int, smoothing: float) -> tuple[Tensor, Tensor]:
    """A softmax over ``logits`` and enough zeros to make C: its excess over a zero's, and that."""
    top = logits.amax(1, keepdim=True).clamp(min=0)
    powers, zero = (logits - top).exp_(), (-top).exp()
    total = powers.sum(1, keepdim=True) + (num_classes - logits.shape[1]) * zero
    scale = (1 - smoothing) / total
    return (powers - zero) * scale, zero * scale + smoothing / num_classes
