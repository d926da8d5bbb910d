"""Cuts a run into stages, and lists a stage's samples without loading any.

A stage is a range of epochs in which the loader and every schedule stay the same.
"""

from collections.abc import Iterator, Sized
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

import numpy as np
from mmengine.runner import EpochBasedTrainLoop

from mmbatch.datasets.pipelines import pipeline_transforms
from mmbatch.errors import InputError
from mmbatch.models.batch_resize import BatchSyncRandomResize
from mmbatch.plan.schedule import Schedule
from mmbatch.report.dry_run import DryRun
from mmbatch.samplers.batch_plan import BatchPlan, StepTotals

#: The hooks are called for each epoch, so the time grows with their number.
MAX_EPOCHS = 50_000


@dataclass(frozen=True)
class Stage:
    """A part of a run. It starts with an epoch, and only the last may end inside one.

    Attributes:
        epoch: Its first epoch, counted from 0.
        first: The number of steps before it.
        length: The number of steps in one of its epochs.
        causes: The hooks and the schedules that changed something at its start.
        resizer: The module that draws the batches' heights, if the plan has no scales.
    """

    epoch: int
    first: int
    steps: int
    length: int
    causes: tuple[str, ...]
    plan: BatchPlan
    dataset: Sized

    transforms: list[Any]
    resizer: BatchSyncRandomResize | None

    @cached_property
    def totals(self) -> StepTotals:
        return self.plan.totals(self.epoch, self.steps)

    @property
    def last_epoch(self) -> int:
        return self.epoch + (self.steps - 1) // self.length

    @property
    def schedules(self) -> dict[str, Schedule[Any]]:
        """The schedules that apply, by the name of the option that set each."""
        return self.plan.schedules | ({'progressive': self.resizer.in_use} if self.resizer else {})


def find_stages(run: DryRun) -> list[Stage]:
    if isinstance(run.loop, EpochBasedTrainLoop) and run.loop.max_epochs > MAX_EPOCHS:
        raise InputError(
            f'inspect follows up to {MAX_EPOCHS:,} epochs, but the config has '
            f'{run.loop.max_epochs:,}. Add --cfg-options train_cfg.max_epochs=1000'
        )
    stages: list[Stage] = []
    for span in run.spans():
        plan, dataset = run.loop.dataloader.sampler, run.loop.dataloader.dataset
        if stages and not span.switches and stages[-1].length == plan.steps:
            stages[-1] = replace(stages[-1], steps=stages[-1].steps + span.steps)
            continue
        modules = [] if plan.scales else list(run.model.modules())
        resizers = (one for one in modules[::-1] if isinstance(one, BatchSyncRandomResize))
        resizer = next((one for one in resizers if one.heights), None)
        where = span.epoch, span.first, span.steps, plan.steps, span.switches
        stages.append(Stage(*where, plan, dataset, pipeline_transforms(dataset), resizer))
    return [part for stage in stages for part in _cut_at_schedules(stage)]


def _cut_at_schedules(stage: Stage) -> list[Stage]:
    causes = {stage.epoch: list(stage.causes)}
    for name, schedule in stage.schedules.items():
        for epoch in schedule.epochs[1:]:
            if stage.epoch <= epoch <= stage.last_epoch:
                causes.setdefault(epoch, []).append(name)
    epochs = sorted(causes)
    edges = [(epoch - stage.epoch) * stage.length for epoch in epochs] + [stage.steps]
    return [
        replace(stage, epoch=e, first=stage.first + lo, steps=hi - lo, causes=tuple(causes[e]))
        for e, lo, hi in zip(epochs, edges, edges[1:], strict=False)
    ]


@dataclass(frozen=True)
class StageSamples:
    """Samples of a stage: their indices and, if the plan has scales, their (width, height)."""

    indices: np.ndarray
    shapes: np.ndarray


def collection_cost(stage: Stage) -> float:
    """Estimate the work of ``collect_samples`` on all ranks, in units of one planned sample."""
    plan, epochs = stage.plan, stage.last_epoch - stage.epoch + 1
    size, ranks = len(stage.dataset), plan.world_size
    if plan.shares is None:
        return epochs * (size * (1000 if plan.regroups else 20) + ranks * (size + 10_000))
    batch = max(plan.batch_sizes) * (1 if plan.aspect_ratios is None else 3 * ranks)
    calls = epochs * 10_000 * (1 + len(plan.shares.classes))
    return ranks * (stage.steps * (batch + len(plan.shares.layout.sizes)) + calls) + size


def collect_samples(stage: Stage, steps: int, all_ranks: bool = False) -> StageSamples:
    """Return the samples of the first ``steps`` steps of the stage, on rank 0 or on all ranks."""
    parts: list[tuple[np.ndarray, np.ndarray]] = []
    for epoch, before in enumerate(range(0, steps, stage.length), stage.epoch):
        for rank in range(stage.plan.world_size if all_ranks else 1):
            parts += _iter_epoch(stage.plan.on_rank(rank), epoch, min(steps - before, stage.length))
    return StageSamples(*map(np.concatenate, zip(*parts, strict=True)))


def _iter_epoch(plan: BatchPlan, epoch: int, steps: int) -> Iterator[tuple[np.ndarray, np.ndarray]]:
    for block in plan.blocks(epoch):
        sizes, shapes = block.sizes[: steps - block.first], np.zeros((0, 2), np.int64)
        if plan.scales:
            shapes = np.repeat(np.array(plan.shapes(block))[: len(sizes)], sizes, axis=0)
        yield block.indices[: sizes.sum()], shapes
        if block.first + len(block.sizes) >= steps:
            return
