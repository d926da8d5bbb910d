"""Hooks that watch a toy's run, or change it half way."""

import copy
from functools import partial

from mmengine.hooks import Hook
from mmengine.registry import HOOKS
from mmengine.runner import Runner


@HOOKS.register_module()
class Calls(Hook):
    """Lists the hook calls, with the iteration and learning rate at each."""

    replay_on_resume = False

    def __init__(self):
        self.calls = []
        for stage in (
            'before_train_epoch',
            'after_train_iter',
            'after_train_epoch',
            'after_val_epoch',
        ):
            setattr(self, stage, partial(self._note, stage))

    def _note(self, stage, runner, batch_idx=None, **_):
        rate = runner.optim_wrapper.get_lr()['lr'][0]
        self.calls.append((stage, runner.epoch, runner.iter, batch_idx, rate))

    def count(self, stage):
        return sum(call[0] == stage for call in self.calls)


@HOOKS.register_module()
class Swap(Hook):
    """A mode switch on an exact epoch. It also changes weights, which must happen only once."""

    def __init__(self, epoch, dataset):
        self.epoch, self.dataset = epoch, dataset

    def before_train_epoch(self, runner):
        if runner.epoch == self.epoch:
            loader = copy.deepcopy(runner.cfg.train_dataloader)
            loader['dataset'] = self.dataset
            runner.train_loop.dataloader = Runner.build_dataloader(loader)
            model = getattr(runner.model, 'module', runner.model)
            model.gain = 2.0
            model.net[0].weight.data *= 0.5
