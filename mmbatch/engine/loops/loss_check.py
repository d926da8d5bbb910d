"""Stops a run whose loss isn't finite, before it saves or removes a checkpoint."""

import math
import os
import shlex

from mmengine.hooks import Hook
from mmengine.runner import Runner, find_latest_checkpoint

from mmbatch.engine.checkpoint.optimizers import optim_wrappers
from mmbatch.errors import InputError
from mmbatch.hosts.mmengine.runner import run_seed

#: A loss scaler skips a step whose loss is not finite.
#: After this many in a row, the run has stopped learning.
_MAX_SKIPPED_STEPS = 100


class LossCheckHook(Hook):
    """Checks the loss that MMEngine has already logged, so it adds no wait for the device."""

    priority = 'HIGH'

    def __init__(self) -> None:
        self._in_a_row = 0

    def after_train_iter(self, runner: Runner, *_: object, **__: object) -> None:
        logged = runner.message_hub.log_scalars.get('train/loss')
        if logged is None or math.isfinite(loss := logged.current()):
            self._in_a_row = 0
            return
        self._in_a_row += 1
        if _has_loss_scaler(runner) and self._in_a_row < _MAX_SKIPPED_STEPS:
            return
        step = runner.iter + 2 - self._in_a_row
        since = f', and at all {self._in_a_row - 1} since' * (self._in_a_row > 1)
        raise InputError(
            f'The loss is {loss} at step {step}{since}. The checkpoints before it are kept. The '
            'cause is in that batch or the one before it, or else the learning rate is too high. '
            f'To see the batch:\n  {_inspect_command(runner, step)}'
        )


def _has_loss_scaler(runner: Runner) -> bool:
    for wrapper in optim_wrappers(runner).values():
        scaler = getattr(wrapper, 'loss_scaler', None)
        is_apex = hasattr(wrapper, 'opt_level')
        if not (scaler.is_enabled() if scaler else is_apex):
            return False
    return True


def _inspect_command(runner: Runner, step: int) -> str:
    """Return the command that shows a step's batch, from the config in the work folder."""
    name = os.path.basename(runner.cfg.filename or f'{runner.timestamp}.py')
    words = ['mmbatch', 'inspect', os.path.join(runner.work_dir, name), '--step', str(step)]
    if runner.world_size > 1:
        words += ['--world-size', str(runner.world_size), '--rank', str(runner.rank)]
    seed = run_seed(runner)
    # last_checkpoint may be an earlier run's. Use it only if the sampler has a seed of its own.
    if runner.train_dataloader.sampler.seed != seed and (
        last := find_latest_checkpoint(runner.work_dir)
    ):
        return shlex.join([*words, '--checkpoint', last])
    return shlex.join([*words, '--cfg-options', f'randomness.seed={seed}'])
