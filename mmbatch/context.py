"""The values that the loader and the loops pass to transforms, batch augments and samplers.

A host calls a transform with only a sample, and builds a sampler with only its config. The scale,
the step and the Runner can't be arguments of these calls, so mmbatch sets them here.
"""

import sys
from collections.abc import Callable, Hashable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass, field
from importlib import import_module
from typing import TYPE_CHECKING, Any

from mmbatch.errors import InputError

if TYPE_CHECKING:
    from mmengine.runner import Runner

    from mmbatch.plan.shares import Partners
    from mmbatch.samplers.recent import RecentDraws
    from mmbatch.storage.image_cache import ImageCache
    from mmbatch.storage.read_ahead import ReadAhead

#: (width, height)
Scale = tuple[int, int]
#: The metainfo key under which a data sample holds its batch's planned scale.
PLANNED_SCALE = 'planned_scale'


@dataclass(frozen=True)
class Step:
    """One rank's training step.

    ``step`` counts within the epoch and ``iteration`` within the run. Both start at 0.
    """

    seed: int
    epoch: int
    step: int
    iteration: int
    rank: int
    scale: Scale | None = None


@dataclass
class BatchInfo:
    """What the training process knows about a batch that the loader has returned.

    Attributes:
        needs_resize: Whether the batch has yet to be resized to the planned scale.
        damaged: The files that could not be decoded, so that other samples replaced them.
        resized_to: The scale that a batch resize gave the batch.
        calls: For each batch augment that was called since the loader returned the batch, the
            number of calls and the targets of the last one.
        is_ambiguous: Whether another loader has since returned a batch that needs resizing.
    """

    step: Step
    indices: list[int]
    needs_resize: bool = False
    damaged: tuple[str, ...] = ()
    resized_to: Scale | None = None
    calls: dict[Hashable, tuple[int, object]] = field(default_factory=dict)
    is_ambiguous: bool = False

    def check_resized(self) -> None:
        """Raise an error if nothing resized the batch. Call this when the step is over."""
        if self.needs_resize:
            raise scale_not_applied_error(self.step.scale)


@dataclass
class SampleContext:
    """The sample that is being loaded.

    Attributes:
        index: The sample's index in ``dataset``, which is the loader's dataset.
        partners: Draws further samples, for Mosaic or MixUp, by the sampler's shares.
        recent: The samples of this rank's last few steps, if the pipeline takes partners from them.
        place: The sample's position in its batch, whose samples may be loaded in any order.
        scale_claimed: Whether a transform has taken on the resize to ``scale``.
        has_opened_image: Whether the sample's own image has been opened. Others are partners.
        pending_renders: The calls that will fill the sample's image tensor, which the loader makes
            later. If it is None, the image must be rendered at once.
    """

    scale: Scale | None
    epoch: int = 0
    index: int = 0
    dataset: object = None
    partners: 'Partners | None' = None
    recent: 'RecentDraws | None' = None
    cache: 'ImageCache | None' = None
    read_ahead: 'ReadAhead | None' = None
    place: int = 0
    scale_claimed: bool = False
    has_opened_image: bool = False
    pending_renders: list[Callable[[], object]] | None = None

    def render(self) -> None:
        while self.pending_renders:
            self.pending_renders.pop()()


current_sample: ContextVar[SampleContext | None] = ContextVar('current_sample', default=None)
#: The Runner that mmbatch is running, and the config of the loader that mmbatch is building.
_run: ContextVar['tuple[Runner | None, dict[str, Any] | None]'] = ContextVar(
    'run', default=(None, None)
)


@contextmanager
def use_runner(runner: 'Runner', loader_cfg: dict[str, Any] | None = None) -> Iterator[None]:
    """Pass the Runner, and the config of a loader, to the parts that this block builds or calls."""
    token = _run.set((runner, loader_cfg))
    try:
        yield
    finally:
        _run.reset(token)


def current_runner() -> 'Runner | None':
    """Return the Runner that is building or calling this part, if there is one."""
    runner = _run.get()[0]
    if runner is None and 'mmengine.runner' in sys.modules:
        return call_stack_module().calling_runner()
    return runner


def configured_batch_size() -> int | None:
    """Return the batch size of the loader that is being built. MMEngine tells no sampler."""
    loader_cfg = _run.get()[1]
    if loader_cfg is None and 'mmengine.runner' in sys.modules:
        loader_cfg = call_stack_module().calling_loader_cfg()
    return (loader_cfg or {}).get('batch_size')


def foreign_train_loop() -> object:
    """Return the MMEngine train loop that calls this part, if mmbatch is not running it."""
    if _run.get()[0] is None and 'mmengine.runner' in sys.modules:
        return call_stack_module().calling_train_loop()
    return None


def foreign_trainer_epoch() -> int | None:
    """Return the epoch of the calling Lightning loop or torchdata ``SamplerWrapper``, if any."""
    if sys.modules.keys().isdisjoint(('torchdata.nodes', 'lightning', 'pytorch_lightning')):
        return None
    return call_stack_module().calling_epoch()


def call_stack_module() -> Any:
    """Return ``hosts.call_stack``. Call this only under another package's loop or loader."""
    return import_module('mmbatch.hosts.call_stack')


def claim_planned_scale(required_by: str | None = None) -> Scale | None:
    """Return the planned scale of the sample being loaded. The caller must resize to it.

    Without a planned scale the result is None, or an error if ``required_by`` names the caller.
    """
    sample = current_sample.get()
    if sample is not None and sample.scale is not None:
        sample.scale_claimed = True
        return sample.scale
    if required_by is not None:
        raise InputError(
            f'{required_by} found no planned scale. Give the loader '
            "batch_sampler=dict(type='mmbatch.MultiScaleSampler', scales=...). Outside mmbatch's "
            'launcher and loops, use mmbatch.PlannedLoader.'
        )
    return None


def scale_not_applied_error(scale: Scale | None) -> InputError:
    return InputError(
        f'MultiScaleSampler planned the scale {scale}, but nothing resized to it. Add '
        "dict(type='mmbatch.ResizeToPlan') to the pipeline, or "
        "dict(type='mmbatch.BatchSyncRandomResize') to batch_augments. With several loaders, "
        'give each its own BatchSyncRandomResize(loader=...).'
    )
