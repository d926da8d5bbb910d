"""Replaces ``results_cache``, the list of samples in ``CachedMosaic`` and ``CachedMixUp``."""

from collections import deque
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from copy import deepcopy

import numpy as np

from mmbatch.context import current_sample
from mmbatch.datasets.unlabelled import admit_entry, stamp_entry
from mmbatch.tracing.masks import LazyBitmapMasks
from mmbatch.tracing.sample import Results, make_lazy

# With a shorter list, CachedMosaic does not mix.
_MIN_LENGTH = 5


class PlannedResultsCache:
    """A list whose length is constant, and whose entries depend only on the plan.

    One worker loads a whole batch, so the batch's earlier samples are kept, as the host keeps them.
    The other entries would come from earlier batches, which a resumed run has not seen. Each of
    those is loaded from the plan's recent draws when the transform reads it. So is one whose source
    labels other classes than the sample's.
    """

    def __init__(self) -> None:
        self._batch: object = None
        self._kept: deque[Results] = deque()
        self._entries: dict[int, Results] = {}

    @contextmanager
    def for_sample(self, length: int, load_partner: Callable[[], Results]) -> Iterator[None]:
        """Serve one call of the transform.

        Args:
            length: The transform's ``max_cached_images``.
            load_partner: Runs a recent draw through the transforms before this one.
        """
        sample = current_sample.get()
        batch = sample and sample.recent
        kept = self._kept if batch is not None and batch is self._batch else ()
        self._batch, self._load_partner = batch, load_partner
        self._length = max(length, _MIN_LENGTH)
        # The transforms never read the last entry, which is the sample itself.
        self._kept = deque(kept, self._length - 1)
        self._entries = dict(enumerate(self._kept))
        try:
            yield
        finally:
            self._entries.clear()

    def __len__(self) -> int:
        return self._length

    def __getitem__(self, index: int) -> Results:
        if index not in self._entries or not admit_entry(self._entries[index]):
            self._entries[index] = entry = self._load_partner()
            stamp_entry(entry)
            make_lazy(entry, force=True)
            # mmdet converts plain arrays to its box class, but only those of the sample itself.
            if isinstance(boxes := entry['gt_bboxes'], np.ndarray):
                entry['gt_bboxes'] = type(self._kept[-1]['gt_bboxes'])(boxes)
        return self._entries[index]

    def append(self, entry: Results) -> None:
        masks = entry.get('gt_masks')
        if masks is not None and type(masks) is not LazyBitmapMasks:
            entry['gt_masks'] = deepcopy(masks)  # A later transform may change them in place.
        stamp_entry(entry)
        self._kept.append(entry)

    def pop(self, index: int) -> None:
        """Do nothing, as ``append`` has dropped the oldest entry already."""
