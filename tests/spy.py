"""Trains in this process through the launcher, and keeps all that the model received."""

import copy
import secrets
from types import SimpleNamespace
from unittest.mock import patch

import torch
from mmengine.hooks import Hook
from mmengine.registry import HOOKS
from mmengine.runner import Runner

from mmbatch.engine import launcher
from mmbatch.report.step import batches_at


@HOOKS.register_module()
class Spy(Hook):
    """``steps`` maps each step, counted from 1, to its epoch, loss and the model's arguments."""

    def before_train(self, runner):
        self.steps = {}
        runner.model.register_forward_pre_hook(self._look, with_kwargs=True)

    def _look(self, model, args, arguments):
        if arguments['mode'] == 'loss':
            inputs, samples = copy.deepcopy((arguments['inputs'], arguments['data_samples']))
            self.seen = {'inputs': inputs, 'samples': samples}

    def after_train_iter(self, runner, batch_idx, data_batch=None, outputs=None):
        losses = {name: value.item() for name, value in outputs.items()}
        self.steps[runner.iter + 1] = SimpleNamespace(epoch=runner.epoch, **losses, **self.seen)


def spied_run(cfg, resume=None):
    """Train, from the checkpoint ``resume`` if given, and return ``Spy.steps``."""
    cfg = copy.deepcopy(cfg)
    cfg.custom_hooks = [*cfg.get('custom_hooks', []), {'type': 'Spy'}]
    cfg.experiment_name = secrets.token_hex(4)
    if resume is not None:
        cfg.resume, cfg.load_from = True, str(resume)
    # The report of the environment takes longer than these runs do.
    with patch.object(Runner, '_log_env'):
        runner = launcher.train(cfg)
    return next(hook for hook in runner.hooks if isinstance(hook, Spy)).steps


def inspected_pixels(cfg, step, **options):
    (batch,) = batches_at(cfg, step, **options)
    return batch.arguments['inputs']


def assert_same_steps(resumed, unbroken):
    assert max(resumed) == max(unbroken)
    for number, step in resumed.items():
        assert torch.equal(step.inputs, unbroken[number].inputs), number
        assert step.loss == unbroken[number].loss, number
