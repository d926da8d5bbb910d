"""The step of a plan, and its way to the parts that draw by it.

Hosts call a transform with a sample alone and a batch augment with a batch alone, so the step
can't be an argument. The loader sets it here.
"""

from contextvars import ContextVar
from dataclasses import dataclass
from importlib import import_module
from typing import TYPE_CHECKING, Any

from mmbatch.errors import InputError

if TYPE_CHECKING:
    from mmbatch.plan.partners import Partners
    from mmbatch.samplers.recent import RecentDraws
    from mmbatch.storage.image_cache import ImageCache

#: (width, height)
Scale = tuple[int, int]
#: The metainfo key under which a data sample holds its batch's planned scale.
PLANNED_SCALE = 'planned_scale'


@dataclass(frozen=True)
class Step:
    """One rank's step. All count from 0: ``step`` in its epoch, and ``iteration`` in the run."""

    seed: int
    epoch: int
    step: int
    iteration: int
    rank: int
    scale: Scale | None = None


@dataclass
class BatchInfo:
    """A batch in the training process.

    Attributes:
        scale_owed: Whether it has yet to be resized to its step's scale.
        damaged: The files that other samples took the place of.
        resized_to: The scale that a batch resize gave it.
    """

    step: Step
    indices: list[int]
    scale_owed: bool = False
    damaged: tuple[str, ...] = ()
    resized_to: Scale | None = None

    def settle(self) -> None:
        """Call when the step is over."""
        if self.scale_owed:
            raise scale_not_taken(self.step.scale)


class Training:
    """Holds the batch that the caller took last. Threads share it, as a model's replicas must."""

    current: BatchInfo | None = None


@dataclass
class SampleContext:
    """The sample that is being loaded.

    Attributes:
        index: Its index in ``dataset``, which is the loader's.
        partners: Draws further samples by the plan's shares.
        recent: The rank's draws of the last few steps, where the pipeline takes partners from them.
    """

    scale: Scale | None
    epoch: int = 0
    index: int = 0
    dataset: object = None
    partners: 'Partners | None' = None
    recent: 'RecentDraws | None' = None
    cache: 'ImageCache | None' = None
    scale_taken: bool = False


current_sample: ContextVar[SampleContext | None] = ContextVar('current_sample', default=None)


def foreign() -> Any:
    """Return ``hosts.call_stack``. Call this only under another package's loop or loader."""
    return import_module('mmbatch.hosts.call_stack')


def take_planned_scale(required_by: str | None = None) -> Scale | None:
    """The planned scale of the sample being loaded. The caller must resize to it.

    Without a planned scale the result is None, or an error if ``required_by`` names the caller.
    """
    sample = current_sample.get()
    if sample is not None and sample.scale is not None:
        sample.scale_taken = True
        return sample.scale
    if required_by is not None:
        raise InputError(
            f'{required_by} found no planned scale. Give the loader '
            "batch_sampler=dict(type='mmbatch.MultiScaleSampler', scales=...). Outside mmbatch's "
            'launcher and loops, use mmbatch.PlannedLoader.'
        )
    return None


def take_batch_scale() -> Scale | None:
    """The planned scale of the batch in training. The caller must resize to it."""
    if (batch := Training.current) is None:
        return None
    batch.scale_owed = False
    return batch.step.scale


def note_resize(scale: Scale) -> None:
    if Training.current is not None:
        Training.current.resized_to = scale


def scale_not_taken(scale: Scale | None) -> InputError:
    return InputError(
        f'MultiScaleSampler planned the scale {scale}, but nothing resized to it. Add '
        "dict(type='mmbatch.ResizeToPlan') to the pipeline, or "
        "dict(type='mmbatch.BatchSyncRandomResize') to batch_augments."
    )
