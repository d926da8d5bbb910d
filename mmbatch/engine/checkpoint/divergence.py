"""Stops a run that has diverged, before it saves a checkpoint or removes an earlier one.

``LossCheckHook`` checks the loss at each step. ``DivergenceCheck`` checks the weights and the
optimiser's state at each save.
"""

import cmath
import math
import os
import shlex
from collections.abc import Iterator, Mapping
from itertools import chain

from mmengine.hooks import Hook
from mmengine.runner import Runner, find_latest_checkpoint
from torch import Tensor, nn

from mmbatch.distributed import all_gather_object
from mmbatch.engine.checkpoint.optimizers import (
    ema_models,
    is_accumulating,
    optim_wrappers,
    zero_shard,
)
from mmbatch.errors import InputError
from mmbatch.hosts.mmengine.runner import run_seed, unwrapped_model

#: A loss scaler skips a step whose loss is not finite.
#: After this many in a row, the run has stopped learning.
_MAX_SKIPPED_STEPS = 100


class DivergenceCheck:
    """Tells a diverged tensor from one that is infinite by design, as an attention mask is."""

    def __init__(self) -> None:
        self._finite: set[str] = set()
        self._infinite: set[str] = set()
        self._nan: set[str] = set()

    def record_built(self, model: nn.Module) -> None:
        """Record the buffers that are not finite by design. Call before a checkpoint is loaded."""
        for name, buffer in _not_finite(dict(model.named_buffers())):
            (self._nan if buffer.isnan().any() else self._infinite).add(name)

    def record_started(self, model: nn.Module) -> None:
        """Record which tensors are infinite when training begins."""
        for name, tensor in _float_tensors(model.state_dict()):
            if tensor.numel():
                (self._infinite if tensor.isinf().any() else self._finite).add(name)

    def check(self, runner: Runner, filename: str) -> None:
        """Raise an error on all ranks if any rank has diverged. All ranks must call this."""
        first = next(chain(self._in_models(runner), _in_optimizers(runner)), None)
        for rank, tensor_name in enumerate(all_gather_object(first)):
            if tensor_name is not None:
                where = f' on rank {rank}' * (runner.world_size > 1)
                raise InputError(
                    f'The run has diverged: {tensor_name} is not finite{where}. So {filename} is '
                    'not saved, and the earlier checkpoints are kept. Check the data, or lower the '
                    'learning rate or set optim_wrapper.clip_grad, and go on with --resume.'
                )

    def _in_models(self, runner: Runner) -> Iterator[str]:
        """Describe each tensor of this rank's model and EMA models that has diverged."""
        model, by_design = unwrapped_model(runner), self._infinite | self._nan
        buffers = dict(model.named_buffers(remove_duplicate=False))
        for name, tensor in _not_finite(model.state_dict()):
            # A buffer that the first step creates has no earlier value to compare with.
            may_be_infinite = name in self._infinite or (
                name in buffers and name not in self._finite
            )
            if name not in self._nan and (not may_be_infinite or tensor.isnan().any()):
                yield f"the model's {name}"
            by_design.add(name)
        for average in ema_models(runner):
            for key, _ in _not_finite(average.state_dict()):
                # An average of infinities is NaN, so any value is allowed for these names.
                if (name := key.removeprefix('module.')) not in by_design:
                    yield f'the moving average of {name}'


def _in_optimizers(runner: Runner) -> Iterator[str]:
    """Describe each of this rank's optimiser states and pending gradients that has diverged."""
    model, wrappers = unwrapped_model(runner), optim_wrappers(runner).values()
    for wrapper in wrappers:
        states = (zero_shard(wrapper) or wrapper.optimizer).state
        for name, parameter in model.named_parameters():
            for key, _ in _not_finite(states.get(parameter, {})):
                yield f"the optimiser's {key} of {name}"
    # A loss scaler skips the step that such a gradient belongs to.
    if is_accumulating(runner) and not any(hasattr(w, 'loss_scaler') for w in wrappers):
        for name, _ in _not_finite({n: p.grad for n, p in model.named_parameters()}):
            yield f'the accumulated gradient of {name}'


def _not_finite(values: Mapping[str, object]) -> Iterator[tuple[str, Tensor]]:
    """Yield the tensors that hold a NaN or an infinity, on the host."""
    for name, tensor in _float_tensors(values):
        # Unlike isfinite, a sum needs no memory on the device. But it may have overflowed.
        if not (cmath.isfinite(tensor.sum().item()) or (tensor := tensor.cpu()).isfinite().all()):
            yield name, tensor


def _float_tensors(values: Mapping[str, object]) -> Iterator[tuple[str, Tensor]]:
    """Yield the tensors that can hold a NaN, in a form that every device can test."""
    for name, value in values.items():
        for item in value if isinstance(value, (list, tuple)) else [value]:
            if not isinstance(item, Tensor) or nn.parameter.is_lazy(item) or item.is_meta:
                continue
            if item.is_floating_point() or item.is_complex():
                dense = item.coalesce().values() if item.is_sparse else item
                yield name, dense.float() if dense.element_size() == 1 else dense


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
