"""Makes the schedulers follow the compute spent, when sizes grow."""

from collections.abc import Mapping

from mmengine.hooks import ParamSchedulerHook
from mmengine.runner import Runner


class ComputeClockHook(ParamSchedulerHook):
    """When a part of the run's pixels is spent, each scheduler is that part of the way through."""

    def after_train_iter(self, runner: Runner, *_: object, **__: object) -> None:
        loop = runner.train_loop
        growth, length = loop.dataloader.sampler.growth, len(loop.dataloader)
        epoch, step = loop.dataloader.position
        done = epoch * length + step
        spent = growth.pixels(done, length)
        total = growth.pixels(done + runner.max_iters - runner.iter - 1, length)
        given = runner.param_schedulers or []
        for schedulers in given.values() if isinstance(given, Mapping) else [given]:
            units = {s: runner.max_epochs if s.by_epoch else runner.max_iters for s in schedulers}
            while due := [s for s in units if (s._global_step + 1) * total <= spent * units[s]]:
                min(due, key=lambda s: ((s._global_step + 1) / units[s], s.by_epoch)).step()

    def after_train_epoch(self, runner: Runner) -> None:
        pass


def follow_compute(runner: Runner) -> None:
    for hook in runner.hooks:
        if type(hook) is ParamSchedulerHook:
            hook.__class__ = ComputeClockHook
