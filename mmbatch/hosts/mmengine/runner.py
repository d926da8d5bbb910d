"""Reads and sets the private attributes of MMEngine's Runner."""

from __future__ import annotations

from collections.abc import Callable
from typing import TYPE_CHECKING, Any

from mmengine.logging import MessageHub
from torch import nn

from mmbatch.hosts.private_names import require_private_names

if TYPE_CHECKING:
    from mmengine.optim import OptimWrapper
    from mmengine.runner import Runner


def seeds_differ_by_rank(runner: Runner) -> bool:
    require_private_names("reading the Runner's seed")
    return bool(runner._randomness_cfg.get('diff_rank_seed'))


def run_seed(runner: Runner) -> int:
    """Return rank 0's seed, on any rank."""
    return int(runner.seed) - runner.rank * seeds_differ_by_rank(runner)


def set_rank(runner: Runner, rank: int) -> None:
    """Give ``runner`` the rank and the seed that it would have in the process of ``rank``."""
    runner._seed = run_seed(runner) + rank * seeds_differ_by_rank(runner)
    runner._rank = rank


def is_resuming(runner: Runner) -> bool:
    """Return whether the Runner resumes from its checkpoint, and doesn't only load the weights."""
    return bool(runner._resume)


def backward_passes(wrapper: OptimWrapper) -> int:
    """Return the number of backward passes so far, which times gradient accumulation."""
    return int(wrapper._inner_count)


def state_before_apex_starts(wrapper: OptimWrapper) -> dict[str, Any] | None:
    """Return the state of an ``ApexOptimWrapper`` that has taken no step, or else None.

    Its own ``state_dict`` fails until its first step has called ``apex.amp.initialize``.
    """
    if not hasattr(wrapper, '_apex_amp_state_dict'):
        return None
    try:
        wrapper.state_dict()
    except AttributeError:
        loaded = wrapper._apex_amp_state_dict
        return wrapper.optimizer.state_dict() | ({} if loaded is None else {'apex_amp': loaded})
    return None


def has_train_loop(runner: Runner) -> bool:
    """Return whether the train loop is built. Reading ``runner.train_loop`` would build it."""
    return hasattr(runner._train_loop, 'dataloader')


def unbuilt_train_configs(runner: Runner) -> tuple[dict[str, Any], dict[str, Any]]:
    """Return the configs from which the Runner will build its train loop and that loop's loader.

    They are the Runner's own copies, so a change to them doesn't reach ``runner.cfg``. A part that
    is absent or already built gives an empty dict.
    """
    loop, loader = runner._train_loop, runner._train_dataloader
    if not isinstance(loop, dict):
        return {}, {}
    return loop, loader if isinstance(loader, dict) else {}


def set_test_dataset(runner: Runner, dataset: dict[str, Any]) -> None:
    """Change the dataset of the test loader, which is not yet built, but not in ``runner.cfg``."""
    runner._test_dataloader = {**runner._test_dataloader, 'dataset': dataset}


def nominal_batch_size(runner: Runner) -> float:
    """Return the config's batch size. Once the loop is built, only ``auto_scale_lr`` reads it."""
    return runner._train_dataloader.get('batch_size', 1)


def set_nominal_batch_size(runner: Runner, size: float) -> None:
    loader = runner._train_dataloader
    runner._train_dataloader = {**(loader if isinstance(loader, dict) else {}), 'batch_size': size}


def unwrapped_model(runner: Runner) -> nn.Module:
    """Return the model, without a wrapper such as ``DistributedDataParallel``."""
    from mmengine.model import is_model_wrapper  # A slow import, which samplers don't need.

    return runner.model.module if is_model_wrapper(runner.model) else runner.model


def forget_logged_metrics(is_forgotten: Callable[[str], object]) -> None:
    """Drop the values that earlier evaluations logged for some metrics, chosen by their names.

    The log would average a metric with 'time' or 'loss' in its name over past evaluations.
    """
    scalars = MessageHub.get_current_instance().log_scalars
    for key in [key for key in scalars if key.startswith(('val/', 'test/'))]:
        if is_forgotten(key.partition('/')[2]):
            del scalars[key]
