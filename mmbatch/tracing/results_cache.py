"""Takes the place of the list in which ``CachedMosaic`` and ``CachedMixUp`` keep samples."""

from collections import deque
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from copy import deepcopy

import numpy as np

from mmbatch.context import current_sample
from mmbatch.tracing.masks import LazyBitmapMasks
from mmbatch.tracing.sample import Results, make_picture, make_stencils

# With fewer, the hosts' steps don't mix.
_FEWEST = 5


class PlannedMemory:
    """A list that is always full, and whose entries follow from the plan.

    One worker loads a whole batch, so the batch's earlier samples are kept as the host keeps them.
    Those that would have come from other batches are made from recent draws, when they are read.
    """

    def __init__(self, size: int) -> None:
        self._size = max(size, _FEWEST)
        self._batch: object = None
        # The hosts never read the last entry, which is the sample itself.
        self._kept: deque[Results] = deque(maxlen=self._size - 1)
        self._entries: dict[int, Results] = {}

    @contextmanager
    def opened(self, draw: Callable[[], Results]) -> Iterator[None]:
        """For one sample. ``draw`` takes a recent draw through the steps before this one."""
        sample = current_sample.get()
        batch = sample and sample.recent
        if batch is None or batch is not self._batch:
            self._kept.clear()
        self._batch, self._draw, self._entries = batch, draw, dict(enumerate(self._kept))
        try:
            yield
        finally:
            self._entries.clear()

    def __len__(self) -> int:
        return self._size

    def __getitem__(self, place: int) -> Results:
        if place not in self._entries:
            self._entries[place] = entry = self._draw()
            make_picture(entry)
            make_stencils(entry)
            if isinstance(boxes := entry['gt_bboxes'], np.ndarray):  # The step wraps its own.
                entry['gt_bboxes'] = type(self._kept[-1]['gt_bboxes'])(boxes)
        return self._entries[place]

    def append(self, entry: Results) -> None:
        masks = entry.get('gt_masks')
        if masks is not None and type(masks) is not LazyBitmapMasks:
            entry['gt_masks'] = deepcopy(masks)  # A later step may change the sample's in place.
        self._kept.append(entry)

    def pop(self, place: int) -> None:
        pass
