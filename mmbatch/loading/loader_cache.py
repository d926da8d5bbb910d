"""Opens a loader's image cache: works out this rank's share, and joins the machine's ranks."""

import hashlib
import warnings
from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np

from mmbatch.datasets.wrappers import data_info, leaf_datasets
from mmbatch.storage.free_memory import Limit, mappable_bytes, memory_limits, slurm_limits
from mmbatch.storage.image_cache import ImageCache
from mmbatch.storage.image_stores import KeptImages
from mmbatch.storage.local_ranks import count_local_ranks, rank_in_group, share_file
from mmbatch.storage.memory_file import is_supported
from mmbatch.tracing.tested import why_untested

GB = 10**9
#: The fraction of the free memory that a machine's ranks give to their cache by default.
_DEFAULT_FRACTION = 0.5
_RECORD_METHODS, _PAIRS_COMPARED = ('__len__', 'get_data_info'), 128


class LoaderCache:
    """Holds a loader's image cache, which is opened at the loader's first pass.

    Args:
        gigabytes: The loader's ``image_cache_gb``.

    Attributes:
        cache: The cache, or None if it is off or has not been opened.
        share: The bytes that this rank gives to the cache.
    """

    def __init__(self, gigabytes: float | None) -> None:
        self._gigabytes = gigabytes
        self.cache: ImageCache | None = None
        self.share = 0
        self._group: tuple[int, int] | None = None
        self._recent = 0

    def __del__(self) -> None:
        self.close()  # The dataset's wrapper also refers to the cache, and may outlive the loader.

    @property
    def is_outdated(self) -> bool:
        """Whether the process group has begun or changed since the cache was opened."""
        return self.cache is not None and self._group != rank_in_group()

    def open(
        self, data_id: Callable[[], object], dataset: object, recent: int
    ) -> ImageCache | None:
        """Return the cache for a pass, which is the last pass's if that still suits.

        Args:
            data_id: Returns a value that is equal for the ranks' loaders of the same data.
            dataset: The dataset, whose images are counted.
            recent: How many of this rank's latest images are likely to be read again.
        """
        if self._gigabytes == 0 or not is_supported():
            return None
        if self.is_outdated:
            self.close()
        kept = self.cache.kept if self.cache else None
        if kept is not None and recent <= self._recent:
            return self.cache
        rank, world_size = group = rank_in_group()
        if group != self._group:
            self.share = _rank_share(self._gigabytes, count_local_ranks(world_size))
        self._group, self._recent, self.cache = group, recent, None
        if self.share <= 0:
            return None
        images = sum(map(_count_images, leaf_datasets(dataset)))
        try:
            file = kept.file if kept else None
            if file is None and world_size > 1:
                name = hashlib.sha256(repr((data_id(), world_size)).encode()).hexdigest()
                size = max(_largest_cap(), self.share)
                file = share_file(name, partial(KeptImages.create_file, size, images, world_size))
            self.cache = ImageCache(self.share, images, recent, file, rank)
        except OSError as error:
            warnings.warn(f"The image cache is off, as it can't be made: {error}.", stacklevel=2)
        return self.cache

    def take_over(self, old: 'LoaderCache', is_same_data: Callable[[], bool]) -> None:
        """Keep the cache of the loader that this one replaces, or free it if the data differs."""
        if self.cache is None and old.cache is not None and self._gigabytes == old._gigabytes:
            # The old cache stays in memory until all ranks have let go of it, so a share that is
            # worked out from the free memory now would be too small.
            self.share, self._group = old.share, old._group
            if is_same_data():
                self.cache, self._recent, old.cache = old.cache, old._recent, None
        old.close()

    def close(self) -> None:
        if self.cache is not None:
            self.cache.close()
        self.cache = None

    def take_hit_rate(self) -> float | None:
        """Return the share of images that were cached since the last call, if any were read."""
        return self.cache.take_hit_rate() if self.cache else None

    def describe(self) -> str | None:
        """Return a line for the log, or None if there is no cache."""
        if self.cache is None or (kept := self.cache.kept) is None:
            return None
        ranks = len(kept.shares)
        cap = min(ranks * self.share, len(kept.file)) / GB
        users = f', shared by {ranks} ranks on this machine' if ranks > 1 else ''
        return f'The image cache holds up to {cap:,.2f} GB{users}. image_cache_gb sets the cap.'


def _count_images(leaf: Any) -> int:
    """Estimate the number of image files. A top-down dataset has a run of samples for each."""
    size = len(leaf)
    if size < 2 or not hasattr(leaf, 'get_data_info') or why_untested(leaf, *_RECORD_METHODS):
        return size
    pairs, same = min(size - 1, _PAIRS_COMPARED), 0
    for index in np.random.default_rng(0).choice(size - 1, pairs, replace=False).tolist():
        first, second = (data_info(leaf, one).get('img_path') for one in (index, index + 1))
        same += isinstance(first, str) and first == second
    return size - (size - 1) * same // pairs


def _rank_share(gigabytes: float | None, local_ranks: int) -> int:
    if gigabytes is None:
        free = min(limit.free for limit in _limits())
        return min(int(free * _DEFAULT_FRACTION), _largest_cap()) // local_ranks
    share, largest = int(gigabytes * GB), _largest_cap() // local_ranks
    if share > largest:
        warnings.warn(
            f'image_cache_gb={gigabytes:g} is more than the {largest / GB:,.2f} GB that memory '
            'limits allow for each rank, so the cache is smaller. Lower it, or leave it unset.',
            stacklevel=2,
        )
    return min(share, largest)


def _largest_cap() -> int:
    return min([*(limit.total for limit in _limits()), *mappable_bytes()])


def _limits() -> list[Limit]:
    return memory_limits() + slurm_limits()
