"""Access to a run's optimisers (one, a dict of them, or ZeRO's shards) and its EMA models."""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager

from mmengine.optim import OptimWrapper, OptimWrapperDict
from mmengine.runner import Runner
from torch import nn
from torch.optim import Optimizer

from mmbatch.hosts.mmengine.runner import state_before_apex_starts
from mmbatch.patching import replaced


def optim_wrappers(runner: Runner) -> dict[str, OptimWrapper]:
    """Return the built optimiser wrappers by name. A single wrapper has the name ''."""
    wrapper = runner.optim_wrapper
    if isinstance(wrapper, OptimWrapperDict):
        return dict(wrapper.items())
    return {'': wrapper} if isinstance(wrapper, OptimWrapper) else {}


def ema_models(runner: Runner) -> list[nn.Module]:
    return [hook.ema_model for hook in runner.hooks if hasattr(hook, 'ema_model')]


def is_accumulating(runner: Runner) -> bool:
    """Return whether there are gradients that have yet to be applied."""
    return not all(wrapper.should_update() for wrapper in optim_wrappers(runner).values())


def zero_shard(wrapper: OptimWrapper) -> Optimizer | None:
    """Return the optimiser in which ZeRO keeps this rank's state, or None without ZeRO."""
    return getattr(wrapper.optimizer, 'optim', None)


@contextmanager
def consolidated_optimizers(runner: Runner) -> Iterator[None]:
    """Gather ZeRO's state on rank 0 for a save. All ranks must enter this.

    ZeRO's ``state_dict`` would wait for all ranks, but the Runner calls it on rank 0 alone.
    """
    with ExitStack() as stack:
        for wrapper in optim_wrappers(runner).values():
            if hasattr(optimizer := wrapper.optimizer, 'consolidate_state_dict'):
                optimizer.consolidate_state_dict()
                stack.enter_context(replaced(optimizer, 'consolidate_state_dict', lambda: None))
            if (state := state_before_apex_starts(wrapper)) is not None:
                stack.enter_context(replaced(wrapper, 'state_dict', state.copy))
        yield
