"""Writes label maps of format 1, the published maps' layout, which mmbatch only reads."""

import math

import torch


def top5_maps(logits):
    """Each cell's top 5 of (B, C, H, W) logits, as (B, 2, 5, H, W): scores, then class ids."""
    scores, classes = logits.float().topk(5, dim=1)
    # An absent class counts as 0, so 0 has to stand for the typical one that was left out.
    rest = logits.float().scatter(1, classes, -torch.inf).logsumexp(1, keepdim=True)
    return torch.stack([scores - rest + math.log(logits.shape[1] - 5), classes.float()], 1).half()


def write_map(path, label_map):
    path.parent.mkdir(parents=True, exist_ok=True)
    with path.open('wb') as file:
        torch.save(label_map.clone(memory_format=torch.contiguous_format), file)
