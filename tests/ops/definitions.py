"""The slow, obvious definitions of token targets, mixing and the loss, and inputs for them."""

import importlib.util
import os
from pathlib import Path

import pytest
import torch
from torchvision.ops import roi_align

from mmbatch.ops.tokens.label_maps import LabelMaps


def random_maps(seed, count, num_classes, shape=(6, 9), depth=5, spread=4.0):
    """Maps whose neighbouring cells share classes, with off-centre and tiny crops."""
    generator = torch.Generator().manual_seed(seed)
    depth = min(depth, num_classes)
    present = torch.randperm(num_classes, generator=generator)[: 4 * depth]
    order = torch.rand(count, len(present), *shape, generator=generator).argsort(1)
    scores = torch.randn(count, depth, *shape, generator=generator) * spread + 2
    sides = torch.rand(count, 2, generator=generator) ** 2 * 0.99 + 0.01
    corners = torch.rand(count, 2, generator=generator) * (1 - sides)
    boxes = torch.cat([corners, corners + sides], 1).clamp(max=1)
    boxes[seed % count] = torch.tensor([0.0, 0, 1, 1])
    labels = torch.randint(num_classes, (count,), generator=generator)
    return LabelMaps(scores, present[order[:, :depth]], boxes, labels)


def full_map(maps, num_classes):
    count, _, height, width = maps.scores.shape
    zeros = torch.zeros(count, num_classes, height, width)
    return zeros.scatter_(1, maps.classes.long(), maps.scores.float())


def pack(maps):
    """LV-ViT's tensor."""
    extra = torch.zeros_like(maps.scores)
    x1, y1, x2, y2 = maps.boxes.T
    extra[:, 0, 0, :4] = torch.stack([y1, x1, y2 - y1, x2 - x1], 1)
    extra[:, 0, 0, 5] = maps.labels
    return torch.stack([maps.scores, maps.classes.float(), extra], 1)


def targets(maps, num_classes, grid, smoothing=0.1):
    """(B, C, 2 + N)."""
    full = maps.scores if maps.classes is None else full_map(maps, num_classes)
    height, width = full.shape[2:]
    boxes = list((maps.boxes * torch.tensor([width, height] * 2))[:, None])
    columns = [torch.nn.functional.one_hot(maps.labels, num_classes)[:, :, None].float()]
    for size in [(1, 1)] if grid == (1, 1) else [(1, 1), grid]:
        logits = roi_align(full, boxes, size, aligned=True).flatten(2)
        columns.append(logits.double().softmax(1).float())
    return torch.cat(columns, 2) * (1 - smoothing) + smoothing / num_classes


def pixel_shares(blend, shape):
    if blend.patch is None:
        return torch.full(shape, blend.share)
    x1, y1, x2, y2 = blend.patch
    shares = torch.zeros(shape)
    shares[y1:y2, x1:x2] = 1
    return shares


def mixed_images(images, blends):
    shares = torch.stack([pixel_shares(blend, images.shape[2:]) for blend in blends])[:, None]
    return images.float() * (1 - shares) + images.flip(0).float() * shares


def mixed_targets(dense, mix, grid):
    rows = []
    for sample, other, blend in zip(dense, dense.flip(0), mix.blends, strict=True):
        fine = pixel_shares(blend, mix.shape).repeat_interleave(grid[0], 0)
        fine = fine.repeat_interleave(grid[1], 1)
        cover = torch.nn.functional.avg_pool2d(fine[None].double(), mix.shape).flatten()
        shares = torch.cat([torch.full((2,), blend.share), cover.float()])[: dense.shape[2]]
        rows.append(sample * (1 - shares) + other * shares)
    return torch.stack(rows)


def loss(logits, tokens, dense, box=None, dense_weight=1, cls_weight=1, ground_truth=False):
    whole = dense if dense.ndim == 2 else dense[:, :, 1]
    if ground_truth and dense.ndim == 3:
        ratio = torch.where(whole.argmax(1) == dense[:, :, 0].argmax(1), 0.5, 0.9)[:, None]
        whole = ratio * whole + (1 - ratio) * dense[:, :, 0]
    each = dense[:, :, 2:].mT if dense.ndim == 3 and dense.shape[2] > 2 else whole[:, None]
    if box is not None:
        area = (box[2] - box[0]) * (box[3] - box[1]) / tokens.shape[1]
        whole = (1 - area) * whole + area * whole.flip(0)
    class_loss = -(whole * logits.log_softmax(1)).sum(1).mean()
    return cls_weight * class_loss - dense_weight * (each * tokens.log_softmax(2)).sum(2).mean()


def assert_close(actual, expected, tolerance=1e-5):
    torch.testing.assert_close(actual, expected, atol=tolerance, rtol=tolerance)


def tlt_module(path):
    """One file of LV-ViT's package, which no longer imports as a whole."""
    file = Path(os.environ.get('MMBATCH_PEERS', '.peers'), 'tlt', path)
    if not file.exists():
        pytest.skip('set MMBATCH_PEERS to a folder with tlt installed in it')
    spec = importlib.util.spec_from_file_location(f'tlt_{file.stem}', file)
    module = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(module)
    return module
