"""Pools label maps over each crop and each of its tokens, and turns them into probabilities.

In this module, ``boxes`` is (B, 4) in cells and lies inside the map. It may be on the CPU or on the
maps' device. ``shares`` is (B, rows, columns, 1), the partner's share of each token, or None if
nothing is mixed. An *entry* is one (score, class id) pair in a cell that a token touches. Nothing
is read back from the device.
"""

import math
from collections.abc import Iterator

import torch
from torch import Tensor

from mmbatch.ops.buffer_pool import empty
from mmbatch.ops.devices import blocks, has_short_rows, move, softmax
from mmbatch.ops.roi.align import roi_align
from mmbatch.ops.roi.matrix import box_weights, pool
from mmbatch.ops.tokens.targets import blend, smooth

# Listing one entry takes about as long as pooling this many cells of a map of all classes.
_CELLS_PER_ENTRY = 5


def has_few_classes(shape: tuple[int, ...], grid: tuple[int, int], num_classes: int) -> bool:
    """Whether a map of all classes is small enough to be pooled faster than listed entries."""
    cells = num_classes * shape[2] * shape[3]
    return cells <= _CELLS_PER_ENTRY * _entry_count(shape, grid) * math.prod(grid)


def full_maps(scores: Tensor, classes: Tensor, num_classes: int) -> Tensor:
    """Expand listed scores to (B, C, H, W) maps of all classes."""
    maps = empty((len(scores), num_classes, *scores.shape[2:]), scores.dtype, scores.device)
    return maps.zero_().scatter_add_(1, classes, scores)


def crop_logits(scores: Tensor, classes: Tensor | None, boxes: Tensor, num_classes: int) -> Tensor:
    """Return the mean logits over each crop, as (B, C)."""
    if classes is None:
        return _pool_dense(scores, boxes, (1, 1)).flatten(1)
    down, across = _weights(boxes, scores, (1, 1))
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
    """Return the ``values``, ``classes`` and ``floor`` of ``TokenTargets``."""
    if classes is None:
        logits = _pool_dense(scores, boxes, grid).permute(0, 2, 3, 1)
        return _all_classes(logits, smoothing, shares), None, None
    if 3 * (entries := _entry_count(scores.shape, grid)) >= num_classes:
        # A token's entries and its partner's would take as much room as a row of all classes.
        logits = empty((len(scores), *grid, num_classes), scores.dtype, scores.device)
        for block, terms, ids in _entries(scores, classes, boxes, grid, num_classes):
            logits[block].view(-1, num_classes).zero_().scatter_add_(1, ids, terms)
        return _all_classes(logits, smoothing, shares), None, None
    # List, for each token, the classes of the cells that it touches, then its partner's.
    device, places = scores.device, None
    shape = (len(scores), *grid, entries if shares is None else 2 * entries)
    id_type = torch.int16 if scores.is_cpu and num_classes <= 2**15 else torch.int32
    values, ids = empty(shape, torch.float32, device), empty(shape, id_type, device)
    place_type = torch.uint8 if scores.is_cpu and entries <= 2**8 else torch.int32
    floor = scores.new_empty(len(scores), *grid, 1)
    # Few of a token's places are touched, so a block may hold many more than fit the cache.
    for block, terms, listed in _entries(scores, classes, boxes, grid, num_classes // 16):
        if places is None:
            places = empty((len(listed), num_classes), place_type, device)
        logits = _merge(terms, listed, places[: len(listed)])
        excess, least = _softmax(logits, num_classes, smoothing)
        values[block, :, :, :entries] = excess.view(-1, *grid, entries)
        ids[block, :, :, :entries] = listed.view(-1, *grid, entries)
        floor[block] = least.view(-1, *grid, 1)
    if shares is None:
        return values, ids, floor
    for block in blocks(len(values), 2 * values[0].numel(), device):
        opposite = slice(len(values) - block.stop, len(values) - block.start)
        ids[block, :, :, entries:] = ids[opposite, :, :, :entries].flip(0)
        partner_values = values[opposite, :, :, :entries].flip(0)
        torch.mul(partner_values, shares[block], out=values[block, :, :, entries:])
    values[..., :entries] *= 1 - shares
    return values, ids, blend(floor, shares)


def _weights(boxes: Tensor, maps: Tensor, grid: tuple[int, int]) -> tuple[Tensor, Tensor]:
    down, across = box_weights(boxes, maps.shape, grid, inside=True)
    return move(down, maps.device), move(across, maps.device)


def _pool_dense(maps: Tensor, boxes: Tensor, grid: tuple[int, int]) -> Tensor:
    if maps.is_cpu:
        # With one box to a map, two matrix products are far quicker than the CPU kernels.
        return pool(maps, *_weights(boxes, maps, grid))
    image_ids = torch.arange(len(maps), dtype=boxes.dtype, device=boxes.device)
    return roi_align(maps.float(), torch.cat([image_ids[:, None], boxes], 1), grid, aligned=True)


def _all_classes(logits: Tensor, smoothing: float, shares: Tensor | None) -> Tensor:
    if logits.requires_grad or not logits.is_cpu or has_short_rows(logits):
        values = smooth(softmax(logits), smoothing)
        return values if shares is None else blend(values, shares)
    # Each block of samples is done along with its partners, in place and in the cache.
    count, least = len(logits), logits.new_tensor(smoothing / logits.shape[3])
    for block in blocks((count + 1) // 2, logits[0].numel(), logits.device):
        opposite = slice(count - block.stop, count - block.start)
        first, second = softmax(logits[block]), softmax(logits[opposite])
        if shares is not None:
            for_first, for_second = second.flip(0), first.flip(0)
            first.lerp_(for_first, shares[block])
            second.lerp_(for_second, shares[opposite])
        torch.add(least, first, alpha=1 - smoothing, out=logits[block])
        torch.add(least, second, alpha=1 - smoothing, out=logits[opposite])
    return logits


def _entry_count(shape: tuple[int, ...], grid: tuple[int, int]) -> int:
    """Return the largest number of entries of (B, k, H, W) maps that one token can touch."""
    return shape[1] * _reach(shape[2], grid[0]) * _reach(shape[3], grid[1])


def _reach(size: int, bins: int) -> int:
    """Return the most cells that one of ``bins`` tokens can touch on a side of ``size`` cells."""
    width = size / bins
    return min(size, math.ceil(width - width / math.ceil(width)) + 2)


def _touched(weights: Tensor) -> tuple[Tensor, Tensor]:
    """Return the cells that each token touches and their weights, both (B, bins, reach)."""
    _, bins, size = weights.shape
    reach = _reach(size, bins)
    # CUDA has no deterministic running sum of floats.
    first = ((weights != 0).cumsum(2) == 0).sum(2, keepdim=True).clamp(max=size - reach)
    cells = first + torch.arange(reach, device=weights.device)
    return cells, weights.gather(2, cells)


def _entries(
    scores: Tensor, classes: Tensor, boxes: Tensor, grid: tuple[int, int], cost: int
) -> Iterator[tuple[slice, Tensor, Tensor]]:
    """Yield blocks of samples, with the weighted scores and the ids that each token touches.

    Both are (tokens in the block, E). ``cost`` is how many values the caller handles for a token.
    """
    count, depth, height, width = scores.shape
    (rows, down), (columns, across) = map(_touched, _weights(boxes, scores, grid))
    entries = _entry_count(scores.shape, grid)
    rows = (rows + torch.arange(count, device=rows.device)[:, None, None] * height) * width
    scores, classes = (
        part.movedim(1, 3).contiguous().view(-1, depth) for part in (scores, classes)
    )
    # An entry is a score, a 64-bit id and a result, or four values.
    for block in blocks(count, math.prod(grid) * max(4 * entries, cost), scores.device):
        cells = (rows[block, :, None, :, None] + columns[block, None, :, None, :]).flatten()
        weights = down[block, :, None, :, None] * across[block, None, :, None, :]
        terms = scores.index_select(0, cells).mul_(weights.view(-1, 1))
        yield block, terms.view(-1, entries), classes.index_select(0, cells).view(-1, entries)


def _merge(terms: Tensor, ids: Tensor, places: Tensor) -> Tensor:
    """Sum each row's terms of one class into one of their entries, and leave 0 in the others.

    Whichever entry writes its place last gets the sum. ``places`` (rows, C) is only read where it
    has just been written, so it is never cleared and the cost doesn't grow with C.
    """
    order = torch.arange(ids.shape[1], dtype=places.dtype, device=ids.device).expand_as(ids)
    winners = places.scatter_(1, ids, order).gather(1, ids)
    return torch.zeros_like(terms).scatter_add_(1, winners.long(), terms)


def _softmax(logits: Tensor, num_classes: int, smoothing: float) -> tuple[Tensor, Tensor]:
    """Compute a softmax over ``logits``, padded with zeros to C classes.

    Returns:
        Each entry's probability above the floor, and the floor: the probability of a zero logit.
    """
    top = logits.amax(1, keepdim=True).clamp(min=0)
    powers, zero = (logits - top).exp_(), (-top).exp()
    total = powers.sum(1, keepdim=True) + (num_classes - logits.shape[1]) * zero
    scale = (1 - smoothing) / total
    return (powers - zero) * scale, zero * scale + smoothing / num_classes
