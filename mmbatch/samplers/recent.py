"""A rank's draws of the last few steps. They are cheap partners, as their images are cached."""

from collections.abc import Sequence, Sized
from dataclasses import dataclass, field
from typing import Any

import numpy as np
from torch.utils.data import ConcatDataset, Subset

from mmbatch.datasets.wrappers import inner_index, is_same_dataset, iter_datasets, wrapper_chain
from mmbatch.hosts import find_host
from mmbatch.plan.layout import Layout
from mmbatch.samplers.batch_plan import BatchPlan

_DRAWS, _MIN_STEPS, _MAX_STEPS = 256, 2, 32
# With fewer draws, a sample would meet the same partners again and again.
_MIN_DRAWS = 4
#: The samplers and batch samplers of torch and of the hosts that hold no sample out.
_COVERING = {
    'AspectRatioBatchSampler', 'ClassAwareSampler', 'DefaultSampler', 'DistributedSampler',
    'GroupMultiSourceSampler', 'InfiniteSampler', 'MultiSourceSampler', 'RandomSampler',
    'RepeatAugSampler', 'SequentialSampler',
}  # fmt: skip


def recent_steps(batch_size: int) -> int:
    """Return how many steps count as recent."""
    return min(max(_DRAWS // batch_size, _MIN_STEPS), _MAX_STEPS)


def may_hold_out(plan: BatchPlan) -> bool:
    """Return whether the plan's sampler is an unknown one, which may draw only a training fold."""
    samplers = [plan.index_sampler, *([vars(plan)['batch_sampler']] if plan.regroups else [])]
    return not all(
        cls.__name__ in _COVERING
        and (find_host(cls.__module__) or cls.__module__.startswith('torch.'))
        for cls in map(type, samplers)
        if not issubclass(cls, BatchPlan)
    )


@dataclass
class RecentDraws:
    """The recent draws of one batch. All are from its epoch, so that a schedule of shares holds.

    Attributes:
        dataset: The loader's dataset.
        indices: The draws, as indices of ``dataset``.
        single_source: The layout of the sources, if partners must come from the sample's source.
        serves_all: Whether transforms that would fetch from the whole dataset use these draws too.
        spares: Draws to add if there are too few. They keep partners inside a training fold.
    """

    dataset: object
    indices: Sequence[int]
    single_source: Layout | None
    serves_all: bool
    spares: Sequence[int]
    _found: dict[int, Sequence[int]] = field(default_factory=dict)

    def draw(self, inner: object, sample_index: int) -> int | None:
        """Return a partner for a sample, as an index of ``inner``. None if there are too few."""
        if id(inner) not in self._found:
            indices = self.indices
            if self.single_source is not None:  # The whole batch is from one source.
                sources = self.single_source.source_of(np.array([sample_index, *indices]))
                indices = np.compress(sources[1:] == sources[0], indices).tolist()
            found = _indices_in(self.dataset, indices, inner)
            if len(found) < _MIN_DRAWS:
                found = self.spares and _indices_in(self.dataset, [*indices, *self.spares], inner)
            self._found[id(inner)] = found
        found = self._found[id(inner)]
        return found[np.random.randint(len(found))] if found else None


def any_index(outer: Any, inner: Sized) -> int:
    """Return a random index of ``inner``, but none that a ``Subset`` in ``outer`` holds out."""
    if any(isinstance(dataset, Subset) for dataset in iter_datasets(outer)):
        for count in (_DRAWS, 16 * len(outer)):  # ``inner`` may be a small part of ``outer``.
            indices = np.random.randint(len(outer), size=count).tolist()
            if found := _indices_in(outer, indices, inner):
                return found[0]
    return np.random.randint(len(inner))


def _indices_in(outer: object, indices: Sequence[int], inner: object) -> Sequence[int]:
    """Map indices of ``outer`` to indices of ``inner``. Drop samples of other datasets."""
    for layer in wrapper_chain(outer):
        if is_same_dataset(layer, inner):
            return indices
        indices = [inner_index(layer, index) for index in indices]
    if isinstance(layer, ConcatDataset):
        for part, end in zip(layer.datasets, layer.cumulative_sizes, strict=True):
            start = end - len(part)  # type: ignore[arg-type]
            in_part = [index - start for index in indices if start <= index < end]
            if in_part and (found := _indices_in(part, in_part, inner)):
                return found
    return []
