"""A rank's draws of the last few steps, whose images have just been decoded."""

from collections.abc import Sequence

import numpy as np
from torch.utils.data import ConcatDataset

from mmbatch.datasets.wrappers import inner_index, is_same_dataset, wrapper_chain
from mmbatch.plan.layout import Layout

_DRAWS, _FEWEST_STEPS, _MOST_STEPS = 256, 2, 32
# With fewer, a sample would meet the same partners again and again.
_FEWEST_DRAWS = 4


def recent_steps(batch_size: int) -> int:
    """How many steps count as recent."""
    return min(max(_DRAWS // batch_size, _FEWEST_STEPS), _MOST_STEPS)


class RecentDraws:
    """Those of the present epoch, so that a schedule of shares holds.

    Args:
        indices: In ``dataset``, which is the loader's.
        single_source: The sources, if a sample's partners must be of its own.
        serves_all: Whether steps that would fetch from the whole dataset take these too.
    """

    def __init__(
        self,
        dataset: object,
        indices: Sequence[int],
        single_source: Layout | None,
        serves_all: bool,
    ) -> None:
        self._dataset, self._indices, self._layout = dataset, indices, single_source
        self.serves_all = serves_all
        self._found: dict[int, Sequence[int]] = {}

    def draw(self, inner: object, beside: int) -> int | None:
        """An index of ``inner``, as a partner for the sample ``beside``. None if it has too few."""
        if id(inner) not in self._found:
            indices = self._indices
            if self._layout is not None:  # All of a batch is of one source.
                sources = self._layout.source_of(np.array([beside, *indices]))
                indices = np.compress(sources[1:] == sources[0], indices).tolist()
            self._found[id(inner)] = _indices_in(self._dataset, indices, inner)
        found = self._found[id(inner)]
        return found[np.random.randint(len(found))] if len(found) >= _FEWEST_DRAWS else None


def _indices_in(outer: object, indices: Sequence[int], inner: object) -> Sequence[int]:
    """Those of ``outer``'s samples that are ``inner``'s, by their indices there."""
    for layer in wrapper_chain(outer):
        if is_same_dataset(layer, inner):
            return indices
        indices = [inner_index(layer, index) for index in indices]
    if isinstance(layer, ConcatDataset):
        for part, end in zip(layer.datasets, layer.cumulative_sizes, strict=True):
            start = end - len(part)  # type: ignore[arg-type]
            own = [index - start for index in indices if start <= index < end]
            if own and (found := _indices_in(part, own, inner)):
                return found
    return []
