"""Walks a plan's batches on every rank, without loading a sample."""

import copy
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import islice
from typing import Any

import numpy as np
from mmengine.dataset import DefaultSampler
from torch.utils.data import BatchSampler

from mmbatch.engine.loops.feed import ForeignBatches
from mmbatch.engine.loops.loader import index_sampler
from mmbatch.report.stages import Stage
from mmbatch.samplers.indices import IndexSampler


@dataclass(frozen=True)
class Walk:
    """Some of a stage's samples. Each has an index and, if planned, a scale and a (w, h)."""

    indices: np.ndarray
    scales: np.ndarray
    shapes: np.ndarray


def inner_sampler(plan: Any) -> Any:
    return getattr(plan, 'sampler', plan)


def is_known(plan: Any) -> bool:
    """Whether the order is sure to depend on nothing but the seed, the epoch and the rank."""
    sampler = inner_sampler(plan)
    return isinstance(sampler, IndexSampler) or type(sampler) is DefaultSampler


def on_rank(plan: Any, rank: int) -> Any:
    """The plan as ``rank`` has it. Building a sampler again would read all labels again."""
    if not is_known(plan):
        return plan
    if isinstance(plan, ForeignBatches):
        # mmdet's batch samplers keep half-filled batches from a pass that was left early.
        kept = [getattr(plan.sampler, name, None) for name in ('dataset', 'shares')]
        plan = copy.deepcopy(plan, {id(part): part for part in kept})
    plan.rank = inner_sampler(plan).rank = rank
    return plan


def walking_cost(stage: Stage) -> float:
    """The work of walking the stage on all ranks, in units of one planned sample."""
    plan, epochs = stage.plan, stage.last_epoch - stage.epoch + 1
    size, ranks = len(stage.dataset), plan.world_size
    if sampler := index_sampler(plan):
        sources = len(sampler.shares.layout.sizes)
        batch = max(getattr(plan, 'batch_sizes', [sampler.batch_size]))
        batch *= 1 if getattr(plan, 'aspect_ratios', None) is None else 3 * ranks
        calls = epochs * 10_000 * (1 + len(sampler.shares.classes))
        return ranks * (stage.steps * (batch + sources) + calls) + size
    reads_samples = (
        isinstance(plan, ForeignBatches) and type(plan.batch_sampler) is not BatchSampler
    )
    return epochs * (size * (1000 if reads_samples else 20) + ranks * (size + 10_000))


def walk(stage: Stage, steps: int, ranks: Sequence[int]) -> Walk:
    """The first ``steps`` steps of the stage."""
    parts = [
        part
        for epoch, before in enumerate(range(0, steps, stage.length), stage.epoch)
        for rank in ranks
        for part in _epoch(on_rank(stage.plan, rank), epoch, min(steps - before, stage.length))
    ]
    return Walk(*map(np.concatenate, zip(*parts, strict=True)))


def _epoch(plan: Any, epoch: int, steps: int) -> Iterator[tuple[np.ndarray, ...]]:
    unscaled = np.zeros(0, np.int64), np.zeros((0, 2), np.int64)
    if isinstance(plan, ForeignBatches):
        indices = [index for batch in islice(plan.batches(epoch), steps) for index in batch]
        yield np.array(indices, np.int64), *unscaled
        return
    for block in plan.blocks(epoch):
        sizes = block.sizes[: steps - block.first]
        if isinstance(plan, IndexSampler):
            yield block.indices[: sizes.sum()], *unscaled
        else:
            by_step = block.scales, np.array(plan.shapes(block))
            by_sample = (np.repeat(values[: len(sizes)], sizes, axis=0) for values in by_step)
            yield block.indices[: sizes.sum()], *by_sample
        if block.first + len(block.sizes) >= steps:
            return
