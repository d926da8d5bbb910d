"""Converts between a dataset's indices and (source, item) pairs."""

import numpy as np

from mmbatch.plan.ragged import starts_of


class Layout:
    """The layout of a concatenated dataset, whose sources have the given sizes."""

    def __init__(self, sizes: np.ndarray | list[int]) -> None:
        self.sizes = np.asarray(sizes, np.int64)
        self.total = int(self.sizes.sum())
        self._starts = starts_of(self.sizes)

    def index(self, sources: np.ndarray, items: np.ndarray) -> np.ndarray:
        """Return the dataset index of each (source, item) pair."""
        return self._starts.take(sources) + items

    def source_of(self, indices: np.ndarray) -> np.ndarray:
        return np.searchsorted(self._starts, indices, side='right') - 1

    def indices_of(self, source: int) -> np.ndarray:
        items = np.arange(self.sizes[source])
        return self.index(np.full_like(items, source), items)


class RepeatedLayout(Layout):
    """The layout of a dataset that repeats another one, as ``RepeatDataset`` does."""

    def __init__(self, inner: Layout, times: int) -> None:
        super().__init__(inner.sizes * times)
        self._inner = inner

    def index(self, sources: np.ndarray, items: np.ndarray) -> np.ndarray:
        copies, items = np.divmod(items, self._inner.sizes.take(sources))
        return copies * self._inner.total + self._inner.index(sources, items)

    def source_of(self, indices: np.ndarray) -> np.ndarray:
        return self._inner.source_of(indices % self._inner.total)


class ListedLayout(Layout):
    """The layout of a dataset that lists indices of another one, as ``Subset`` does."""

    def __init__(self, inner: Layout, listed: np.ndarray) -> None:
        self._sources = inner.source_of(listed)
        super().__init__(np.bincount(self._sources, minlength=len(inner.sizes)))
        self._by_source = np.argsort(self._sources, kind='stable')

    def index(self, sources: np.ndarray, items: np.ndarray) -> np.ndarray:
        return self._by_source.take(super().index(sources, items))

    def source_of(self, indices: np.ndarray) -> np.ndarray:
        return self._sources.take(indices)
