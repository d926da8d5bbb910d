"""Reads the call stack, to find what other packages' loops and loaders don't pass on.

mmbatch's own loader and loops pass these things on. This serves MMEngine's stock loops, the
building of a config's parts, and plain loaders.
"""

from __future__ import annotations

import inspect
import traceback
from collections.abc import Iterator
from pathlib import PurePath
from types import FrameType
from typing import TYPE_CHECKING, cast

from mmengine.dataset import BaseDataset

from mmbatch.errors import InputError
from mmbatch.hosts import HOSTS, has_class_name, has_role

if TYPE_CHECKING:
    from mmengine.runner import Runner

_SHARDING = tuple(host.package for host in HOSTS if host.sharding_wrappers)


def callers(*modules: str) -> Iterator[object]:
    """The objects from whose methods this call descends, the innermost first.

    Args:
        modules: Look only at the code of modules whose names begin so.
    """
    for frame in _frames(*modules):
        if (owner := frame.f_locals.get('self')) is not None:
            yield owner


def calling_runner() -> Runner | None:
    """The Runner, whose seed MMEngine doesn't give to batch samplers, models or rebuilt loaders."""
    owners = callers('mmengine.runner.', 'mmbatch.report.')
    runners = (owner for owner in owners if has_class_name(owner, 'Runner', 'FlexibleRunner'))
    return cast('Runner | None', next(runners, None))


def configured_batch_size() -> int | None:
    """The batch size of the loader that MMEngine is building, which it gives to no sampler."""
    for frame in _frames('mmengine.runner.'):
        if frame.f_code.co_name == 'build_dataloader':
            return frame.f_locals['dataloader'].get('batch_size')
    return None


def loader_reads_ahead() -> bool:
    """Whether torch's loader asks on behalf of workers. A trainer that shards again is refused.

    Only the stack shows this, as neither tells the sampler anything.
    """
    owners = list(callers('torch.utils.data.', *_SHARDING))
    for owner in owners:
        if has_role(owner, 'sharding_wrappers'):
            package = type(owner).__module__.partition('.')[0]
            raise InputError(
                f"{package} would deal out or skip the sampler's batches, which are one rank's "
                'already, so the run would lose samples. Use mmbatch.PlannedLoader in place of '
                "DataLoader, and resume by its state_dict(). transformers' Trainer takes it "
                'through mmbatch.PlannedTrainerMixin.'
            )
    return any(has_class_name(owner, '_MultiProcessingDataLoaderIter') for owner in owners)


def calling_pipeline() -> tuple[object, BaseDataset | None]:
    """The outermost ``Compose`` and the nearest dataset that are running the calling transform."""
    pipeline = None
    for owner in callers():
        if type(owner).__name__ == 'Compose':
            pipeline = owner
        elif isinstance(owner, BaseDataset):
            return pipeline, owner
    return pipeline, None


def texts_at(error: BaseException) -> Iterator[str]:
    """The strings and paths that the code which raised ``error`` held, the innermost first."""
    for frame, _ in reversed(list(traceback.walk_tb(error.__traceback__))):
        for held in list(frame.f_locals.values()):
            values = held.values() if isinstance(held, dict) else [held]
            yield from (str(value) for value in values if isinstance(value, (str, PurePath)))
    if error.__context__ is not None:
        yield from texts_at(error.__context__)


def _frames(*modules: str) -> Iterator[FrameType]:
    frame = inspect.currentframe()
    while frame is not None:
        if frame.f_globals.get('__name__', '').startswith(modules or ''):
            yield frame
        frame = frame.f_back
