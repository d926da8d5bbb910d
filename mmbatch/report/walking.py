"""Walks a plan's batches on every rank, without loading a sample."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import numpy as np

from mmbatch.report.stages import Stage
from mmbatch.samplers.batch_plan import BatchPlan


@dataclass(frozen=True)
class Walk:
    """Some of a stage's samples. Each has an index and, if planned, a (w, h)."""

    indices: np.ndarray
    shapes: np.ndarray


def walking_cost(stage: Stage) -> float:
    """The work of walking the stage on all ranks, in units of one planned sample."""
    plan, epochs = stage.plan, stage.last_epoch - stage.epoch + 1
    size, ranks = len(stage.dataset), plan.world_size
    if plan.shares is None:
        return epochs * (size * (1000 if plan.regroups else 20) + ranks * (size + 10_000))
    batch = max(plan.batch_sizes) * (1 if plan.aspect_ratios is None else 3 * ranks)
    calls = epochs * 10_000 * (1 + len(plan.shares.classes))
    return ranks * (stage.steps * (batch + len(plan.shares.layout.sizes)) + calls) + size


def walk(stage: Stage, steps: int, ranks: Sequence[int]) -> Walk:
    """The first ``steps`` steps of the stage."""
    parts = [
        part
        for epoch, before in enumerate(range(0, steps, stage.length), stage.epoch)
        for rank in ranks
        for part in _epoch(stage.plan.on_rank(rank), epoch, min(steps - before, stage.length))
    ]
    return Walk(*map(np.concatenate, zip(*parts, strict=True)))


def _epoch(plan: BatchPlan, epoch: int, steps: int) -> Iterator[tuple[np.ndarray, np.ndarray]]:
    for block in plan.blocks(epoch):
        sizes, shapes = block.sizes[: steps - block.first], np.zeros((0, 2), np.int64)
        if plan.scales:
            shapes = np.repeat(np.array(plan.shapes(block))[: len(sizes)], sizes, axis=0)
        yield block.indices[: sizes.sum()], shapes
        if block.first + len(block.sizes) >= steps:
            return
