"""What mmbatch needs of MMEngine's Runner that it keeps private."""

from __future__ import annotations

from typing import TYPE_CHECKING

from torch import nn

if TYPE_CHECKING:
    from mmengine.optim import OptimWrapper
    from mmengine.runner import Runner


def seeds_differ_by_rank(runner: Runner) -> bool:
    return bool(runner._randomness_cfg.get('diff_rank_seed'))


def run_seed(runner: Runner) -> int:
    """Rank 0's seed, on any rank."""
    return int(runner.seed) - runner.rank * seeds_differ_by_rank(runner)


def pretend_rank(runner: Runner, rank: int) -> None:
    """Give ``runner`` the rank and the seed that another process's has."""
    runner._seed = run_seed(runner) + rank * seeds_differ_by_rank(runner)
    runner._rank = rank


def is_resuming(runner: Runner) -> bool:
    """Whether a checkpoint that it loads gives more than its weights."""
    return bool(runner._resume)


def backward_passes(wrapper: OptimWrapper) -> int:
    """The count by which it accumulates gradients."""
    return int(wrapper._inner_count)


def has_train_loop(runner: Runner) -> bool:
    """Whether it is built. Asking the public property would build it."""
    return hasattr(runner._train_loop, 'dataloader')


def nominal_batch_size(runner: Runner) -> float:
    """The config's batch size, which only ``auto_scale_lr`` reads once the loop is built."""
    return runner._train_dataloader.get('batch_size', 1)


def set_nominal_batch_size(runner: Runner, size: float) -> None:
    given = runner._train_dataloader
    runner._train_dataloader = {**(given if isinstance(given, dict) else {}), 'batch_size': size}


def unwrapped_model(runner: Runner) -> nn.Module:
    """The model, without a wrapper such as ``DistributedDataParallel``."""
    from mmengine.model import is_model_wrapper  # It takes a second, which a sampler needn't wait.

    return runner.model.module if is_model_wrapper(runner.model) else runner.model
