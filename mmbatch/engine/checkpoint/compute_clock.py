"""With growing sizes, schedulers count the compute spent in place of steps and epochs."""

from collections.abc import Callable, Mapping

from mmengine.hooks import ParamSchedulerHook
from mmengine.optim import _ParamScheduler
from mmengine.runner import Runner

#: Where a scheduler counts its steps.
CLOCK = '_global_step'


class ComputeClockHook(ParamSchedulerHook):
    """Takes the place of MMEngine's. ``spend`` takes the Runner and the steps that it has taken."""

    spend: Callable[[Runner, int], None]

    def after_train_iter(self, runner: Runner, *_: object, **__: object) -> None:
        self.spend(runner, runner.iter + 1)

    def after_train_epoch(self, runner: Runner) -> None:
        pass


def use_compute_clock(runner: Runner, spend: Callable[[Runner, int], None]) -> None:
    for hook in runner.hooks:
        if type(hook) is ParamSchedulerHook:
            hook.__class__, hook.spend = ComputeClockHook, spend
        elif isinstance(hook, ParamSchedulerHook):
            runner.logger.warning(
                f'{type(hook).__name__} steps the schedulers in its own way, so they do not follow '
                'the compute of the growing sizes.'
            )


def advance(runner: Runner, iteration: int, lengths: Mapping[_ParamScheduler, int]) -> None:
    """Step each scheduler to the share of the run's pixels that ``iteration`` steps have used.

    Args:
        lengths: The whole run, in each scheduler's own steps.
    """
    loader = runner.train_dataloader
    (epoch, step), steps, growth = loader.position, len(loader), loader.sampler.growth
    spent = epoch * steps + step
    total = spent + max(runner.max_iters - iteration, 0)
    if growth is not None:  # A hook may have swapped in a loader of one size.
        spent, total = growth.pixels(spent, steps), growth.pixels(total, steps)

    def next_tick(scheduler: _ParamScheduler) -> tuple[float, bool]:
        return (getattr(scheduler, CLOCK) + 1) / lengths[scheduler], scheduler.by_epoch

    # Each works from the value that another has left, so they keep the order of a plain run.
    while lengths and next_tick(first := min(lengths, key=next_tick))[0] <= spent / total:
        first.step()
