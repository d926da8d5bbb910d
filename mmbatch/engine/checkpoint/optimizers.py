"""Reaches a run's optimisers (one, a dict of them, or ZeRO's shares) and its moving averages."""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager

from mmengine.optim import OptimWrapper, OptimWrapperDict
from mmengine.runner import Runner
from torch import nn
from torch.optim import Optimizer

from mmbatch.patching import replaced


def optim_wrappers(runner: Runner) -> dict[str, OptimWrapper]:
    """By name, which is empty if there is only one. There is none until they are built."""
    wrapper = runner.optim_wrapper
    if isinstance(wrapper, OptimWrapperDict):
        return dict(wrapper.items())
    return {'': wrapper} if isinstance(wrapper, OptimWrapper) else {}


def moving_averages(runner: Runner) -> list[nn.Module]:
    return [hook.ema_model for hook in runner.hooks if hasattr(hook, 'ema_model')]


def is_accumulating(runner: Runner) -> bool:
    """Whether there are gradients that have yet to be applied."""
    return not all(wrapper.should_update() for wrapper in optim_wrappers(runner).values())


def own_share(wrapper: OptimWrapper) -> Optimizer | None:
    """The optimiser in which ZeRO keeps this rank's state. None without ZeRO."""
    return getattr(wrapper.optimizer, 'optim', None)


@contextmanager
def optimisers_gathered(runner: Runner) -> Iterator[None]:
    """ZeRO's ``state_dict`` waits for all ranks, but the Runner calls it on rank 0 alone."""
    with ExitStack() as stack:
        for wrapper in optim_wrappers(runner).values():
            if hasattr(optimiser := wrapper.optimizer, 'consolidate_state_dict'):
                optimiser.consolidate_state_dict()
                stack.enter_context(replaced(optimiser, 'consolidate_state_dict', lambda: None))
        yield
