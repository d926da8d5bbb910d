"""Steps the schedulers by the compute spent, for runs whose image size grows.

Early steps on small images cost less, so they use up less of the schedule.
"""

from collections.abc import Callable, Mapping

from mmengine.hooks import ParamSchedulerHook
from mmengine.optim import _ParamScheduler
from mmengine.runner import Runner

#: The attribute in which a scheduler counts its steps.
STEP_COUNTER = '_global_step'


class ComputeClockHook(ParamSchedulerHook):
    """Replaces MMEngine's ``ParamSchedulerHook``.

    Attributes:
        advance: Steps the schedulers, given the number of training steps so far.
    """

    advance: Callable[[int], None]

    def after_train_iter(self, runner: Runner, *_: object, **__: object) -> None:
        self.advance(runner.iter + 1)

    def after_train_epoch(self, runner: Runner) -> None:
        pass


def use_compute_clock(runner: Runner, advance: Callable[[int], None]) -> None:
    for hook in runner.hooks:
        if type(hook) is ParamSchedulerHook:
            hook.__class__, hook.advance = ComputeClockHook, advance
        elif isinstance(hook, ParamSchedulerHook):
            runner.logger.warning(
                f'{type(hook).__name__} steps the schedulers in its own way, so they do not follow '
                'the compute of the growing sizes.'
            )


def step_by_compute(runner: Runner, iteration: int, lengths: Mapping[_ParamScheduler, int]) -> None:
    """Step each scheduler to the share of the run's pixels that ``iteration`` steps have used.

    Args:
        lengths: For each scheduler, the number of its steps in the whole run.
    """
    loader = runner.train_dataloader
    (epoch, step), steps, growth = loader.position, len(loader), loader.sampler.growth
    spent = epoch * steps + step
    total = spent + max(runner.max_iters - iteration, 0)
    if growth is not None:  # A hook may have swapped in a loader of one size.
        spent, total = growth.pixels(spent, steps), growth.pixels(total, steps)

    def next_tick(scheduler: _ParamScheduler) -> tuple[float, bool]:
        return (getattr(scheduler, STEP_COUNTER) + 1) / lengths[scheduler], scheduler.by_epoch

    # A scheduler starts from the value that the previous one set, so keep a plain run's order.
    while lengths and next_tick(first := min(lengths, key=next_tick))[0] <= spent / total:
        first.step()
