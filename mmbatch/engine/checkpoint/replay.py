"""Helpers for replaying ``before_train_epoch`` of past epochs when a run resumes.

A hook may change the run at the start of an epoch, as YOLOX's mode switch replaces the pipeline
and the loss. No checkpoint holds such a change, so a resume calls the hook again.
"""

import copy
from collections.abc import Iterator
from contextlib import contextmanager

from mmengine.hooks import Hook
from mmengine.runner import Runner
from mmengine.utils import apply_to
from torch import is_tensor

from mmbatch.engine.checkpoint.optimizers import optim_wrappers, zero_shard


def allows_replay(hook: Hook) -> bool:
    return bool(getattr(hook, 'replay_on_resume', True))


def hooks_to_replay(runner: Runner) -> list[Hook]:
    """Return the hooks whose ``before_train_epoch`` is not MMEngine's, which switches nothing."""
    return [
        hook
        for hook in runner.hooks
        if allows_replay(hook) and not hook.before_train_epoch.__module__.startswith('mmengine.')
    ]


@contextmanager
def preserve_training_state(runner: Runner) -> Iterator[None]:
    """Undo what replayed hooks do to the weights and the optimiser, which already include it."""
    if not hooks_to_replay(runner):
        yield
        return
    weights, optimizers = _snapshot(runner.model.state_dict()), {}
    for name, wrapper in optim_wrappers(runner).items():
        # ZeRO's own state_dict is whole on rank 0 and empty on the others. That of Apex's wrapper
        # fails before the first step.
        state = _snapshot((zero_shard(wrapper) or wrapper.optimizer).state_dict())
        optimizers[name] = state, [dict(group) for group in wrapper.param_groups]
    yield
    runner.model.load_state_dict(weights, strict=False)
    for name, wrapper in optim_wrappers(runner).items():
        state, groups = optimizers[name]
        (zero_shard(wrapper) or wrapper.optimizer).load_state_dict(state)
        # At each step, ZeRO copies these options to its shard.
        for group, options in zip(wrapper.param_groups, groups, strict=True):
            group.update(options, params=group['params'])


def _snapshot(state: dict[str, object]) -> dict[str, object]:
    # A shallow copy keeps a state dict's _metadata, without which modules migrate their keys.
    snapshot = copy.copy(state)
    snapshot.update(apply_to(dict(state), is_tensor, lambda tensor: tensor.to('cpu', copy=True)))
    return snapshot
