"""Trains in this process, and reads the finished Runner."""

import copy
import secrets
from pathlib import Path
from unittest.mock import patch

from mmengine.runner import Runner

from mmbatch import compat
from mmbatch.engine import launcher
from mmbatch.report.step import batches_at
from tests.harness.hooks import Calls
from tests.harness.recorder import Recorder


def train(config, resume=None, launched=False):
    """Train, from the checkpoint ``resume`` if given. Returns the Runner.

    MMEngine's Runner takes the config as it is or, if ``launched``, as ``mmbatch train`` makes it.
    """
    config = copy.deepcopy(config)
    config.experiment_name = secrets.token_hex(5)
    if resume is not None:
        config.resume, config.load_from = True, str(resume)
    # The report of the environment takes longer than these runs do.
    with patch.object(Runner, '_log_env'):
        if launched:
            return launcher.train(config)
        compat.apply()
        runner = Runner.from_cfg(config)
        runner.train()
    return runner


def recorded_steps(config, resume=None):
    """Launch a run, and return all that its model received: ``Recorder.steps``."""
    config = copy.deepcopy(config)
    config.custom_hooks = [*config.get('custom_hooks', []), dict(type='Recorder', whole=True)]
    return _last_hook(train(config, resume, launched=True), Recorder).steps


def inspected_pixels(cfg, step, **options):
    (batch,) = batches_at(cfg, step, **options)
    return batch.arguments['inputs']


def calls_of(runner):
    return _last_hook(runner, Calls)


def log_of(runner):
    return Path(runner.logger.log_file).read_text('utf-8')


def _last_hook(runner, kind):
    return [hook for hook in runner.hooks if isinstance(hook, kind)][-1]
