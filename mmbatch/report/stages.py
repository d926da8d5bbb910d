"""Cuts a run into stages, in each of which the loader and every schedule stay the same."""

from dataclasses import dataclass, replace
from typing import Any

from mmbatch.engine.loops.loader import index_sampler
from mmbatch.engine.loops.model_parts import resizing_modules
from mmbatch.hosts.wrappers import pipeline_steps
from mmbatch.plan.schedule import Schedule
from mmbatch.report.rehearsal import Rehearsal
from mmbatch.samplers.multi_scale import MultiScaleSampler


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
    plan: Any
    dataset: Any
    transforms: list[Any]
    resizer: Any

    @property
    def end(self) -> tuple[int, int]:
        """The epoch and the step that follow the stage."""
        epochs, step = divmod(self.steps, self.length)
        return self.epoch + epochs, step

    @property
    def last_epoch(self) -> int:
        return self.epoch + (self.steps - 1) // self.length

    @property
    def schedules(self) -> dict[str, Schedule[Any]]:
        """By the name of the option that gave each."""
        found: dict[str, Schedule[Any]] = {}
        if sampler := index_sampler(self.plan):
            by_ratio = getattr(sampler, 'source_ratio', None) is not None
            found['source_ratio' if by_ratio else 'temperature'] = sampler.shares.weights
            found['balance'] = sampler.shares.balance
        if isinstance(self.plan, MultiScaleSampler):
            found['progressive'] = self.plan.in_use
        elif self.resizer is not None:
            found['progressive'] = self.resizer.in_use
        return found


def find_stages(run: Rehearsal) -> list[Stage]:
    whole: list[Stage] = []
    for span in run.spans():
        plan, dataset = run.loop.feed.plan, run.loop.dataloader.dataset
        if whole and not span.switches and whole[-1].length == plan.steps:
            whole[-1] = replace(whole[-1], steps=whole[-1].steps + span.steps)
            continue
        resizers = [] if isinstance(plan, MultiScaleSampler) else resizing_modules(run.model)
        resizer = next((one for one in reversed(resizers) if getattr(one, 'heights', ())), None)
        where = span.epoch, span.first, span.steps, plan.steps, span.switches
        whole.append(Stage(*where, plan, dataset, list(pipeline_steps(dataset)), resizer))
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
