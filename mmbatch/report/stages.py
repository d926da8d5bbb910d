"""Cuts a run into stages, in each of which the loader and every schedule stay the same."""

from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

from mmbatch.datasets.pipelines import pipeline_transforms
from mmbatch.loading.planned_dataset import PlannedDataset
from mmbatch.models.batch_resize import BatchSyncRandomResize
from mmbatch.plan.schedule import Schedule
from mmbatch.report.dry_run import DryRun
from mmbatch.samplers.batch_plan import BatchPlan, StepTotals


@dataclass(frozen=True)
class Stage:
    """It begins with an epoch. Only the last of a run by iteration may end inside one.

    Attributes:
        first: The number of steps before it.
        length: The steps in one of its epochs.
        causes: The hooks and the schedules that changed something at its start.
        resizer: The module that draws the batches' heights, if the plan has no scales.
    """

    epoch: int
    first: int
    steps: int
    length: int
    causes: tuple[str, ...]
    plan: BatchPlan
    dataset: PlannedDataset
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
        """By the name of the option that gave each."""
        return self.plan.schedules | ({'progressive': self.resizer.in_use} if self.resizer else {})


def find_stages(run: DryRun) -> list[Stage]:
    whole: list[Stage] = []
    for span in run.spans():
        plan, dataset = run.loop.dataloader.sampler, run.loop.dataloader.dataset
        if whole and not span.switches and whole[-1].length == plan.steps:
            whole[-1] = replace(whole[-1], steps=whole[-1].steps + span.steps)
            continue
        modules = [] if plan.scales else list(run.model.modules())
        resizers = (one for one in modules[::-1] if isinstance(one, BatchSyncRandomResize))
        resizer = next((one for one in resizers if one.heights), None)
        where = span.epoch, span.first, span.steps, plan.steps, span.switches
        whole.append(Stage(*where, plan, dataset, pipeline_transforms(dataset), resizer))
    return [part for stage in whole for part in _cut_at_schedules(stage)]


def _cut_at_schedules(stage: Stage) -> list[Stage]:
    causes = {stage.epoch: list(stage.causes)}
    for name, schedule in stage.schedules.items():
        for epoch in schedule.epochs[1:]:
            if stage.epoch <= epoch <= stage.last_epoch:
                causes.setdefault(epoch, []).append(name)
    epochs = sorted(causes)
    edges = [(epoch - stage.epoch) * stage.length for epoch in epochs] + [stage.steps]
    return [
        replace(stage, epoch=e, first=stage.first + at, steps=stop - at, causes=tuple(causes[e]))
        for e, at, stop in zip(epochs, edges, edges[1:], strict=False)
    ]
