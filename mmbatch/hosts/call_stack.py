"""Reads the call stack, to find what another package's loop or loader doesn't pass on.

mmbatch's launcher, loops and ``PlannedLoader`` pass these values through ``mmbatch.context``. Only
``context.call_stack_module`` imports this module.
"""

from __future__ import annotations

import inspect
from collections.abc import Iterator
from types import FrameType
from typing import TYPE_CHECKING, Any

from mmengine.dataset import BaseDataset

from mmbatch.errors import InputError
from mmbatch.hosts import HOSTS, has_class_name, has_role
from mmbatch.hosts.lightning import FIT_LOOP_MODULES

if TYPE_CHECKING:
    from mmengine.runner import Runner

_SHARDING_PACKAGES = tuple(host.package for host in HOSTS if host.sharding_wrappers)


def callers(*modules: str) -> Iterator[Any]:
    """Yield the ``self`` of each method on the call stack, from the innermost call outwards.

    Args:
        modules: If given, look only at modules whose names begin with one of these.
    """
    for frame in _frames(*modules):
        if (caller := frame.f_locals.get('self')) is not None:
            yield caller


def calling_runner() -> Runner | None:
    """Return the Runner on the call stack, if there is one."""
    found = callers('mmengine.runner.')
    return next((one for one in found if has_class_name(one, 'Runner', 'FlexibleRunner')), None)


def calling_loader_cfg() -> dict[str, Any] | None:
    """Return the config of the loader that MMEngine is building, if it is building one."""
    frames = _frames('mmengine.runner.')
    builders = (frame for frame in frames if frame.f_code.co_name == 'build_dataloader')
    return next((frame.f_locals['dataloader'] for frame in builders), None)


def calling_loop_dataset() -> object:
    """Return the dataset of the innermost MMEngine loop on the call stack, or None."""
    return next((loop.dataloader.dataset for loop in _calling_loops()), None)


def calling_train_loop() -> object:
    """Return the innermost MMEngine loop on the call stack, unless it evaluates.

    A forked worker still has the stack of the process that started it.
    """
    loop = next(_calling_loops(), None)
    return None if hasattr(loop, 'evaluator') else loop


def loader_prefetches() -> bool:
    """Return whether a ``DataLoader`` with workers is reading the calling sampler.

    Raises an error if a trainer is about to split the sampler's batches among the ranks again.
    """
    found = list(callers('torch.utils.data.', *_SHARDING_PACKAGES))
    for caller in found:
        if has_role(caller, 'sharding_wrappers'):
            package = type(caller).__module__.partition('.')[0]
            raise InputError(
                f"{package} would deal out or skip the sampler's batches. They are already split "
                'among the ranks, so the run would lose samples. Use mmbatch.PlannedLoader in '
                "place of DataLoader, and resume by its state_dict(). transformers' Trainer takes "
                'it through mmbatch.PlannedTrainerMixin.'
            )
    return any(has_class_name(caller, '_MultiProcessingDataLoaderIter') for caller in found)


def calling_epoch() -> int | None:
    """Return the epoch of the Lightning loop or torchdata ``SamplerWrapper`` on the call stack."""
    for caller in callers('torchdata.nodes.', *FIT_LOOP_MODULES):
        if has_class_name(caller, 'SamplerWrapper'):
            return caller.epoch
        if hasattr(caller, 'trainer'):
            return caller.trainer.current_epoch
    return None


def calling_pipeline() -> tuple[object, BaseDataset | None]:
    """Return the outermost ``Compose`` and the nearest dataset that run the calling transform."""
    pipeline = None
    for caller in callers():
        if type(caller).__name__ == 'Compose':
            pipeline = caller
        elif isinstance(caller, BaseDataset):
            return pipeline, caller
    return pipeline, None


def _calling_loops() -> Iterator[Any]:
    return (one for one in callers('mmengine.runner.') if has_class_name(one, 'BaseLoop'))


def _frames(*modules: str) -> Iterator[FrameType]:
    frame = inspect.currentframe()
    while frame is not None:
        if frame.f_globals.get('__name__', '').startswith(modules or ''):
            yield frame
        frame = frame.f_back
