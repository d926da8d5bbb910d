"""The cache of decoded images: decides which images to keep, and where.

``image_stores.py`` holds the images, and ``loading/loader_cache.py`` opens a loader's cache.
"""

import os
import sys
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from multiprocessing.context import get_spawning_popen
from typing import Any
from weakref import WeakSet

import numpy as np

from mmbatch.storage.free_memory import memory_limits
from mmbatch.storage.image_stores import KeptImages, RecentImages
from mmbatch.storage.memory_file import MemoryFile

Decode = Callable[[], np.ndarray | None]
Select = Callable[[Any], Any]
# Images are kept if the dataset seems at most this many times as large as the cache. Even a third
# of the data is worth keeping. For less, the memory does more good as page cache for the files.
_OVERSIZE = 3
# The cache grows only while more memory is free than a fraction of all memory, plus a fraction of
# its own size. The latter covers page tables, which take 0.2% of the cache in each worker.
_RESERVE_OF_TOTAL, _RESERVE_OF_CACHE = 0.1, 0.25
_SECONDS_BETWEEN_MEMORY_CHECKS = 0.05
# Each process counts its hits and misses in its own row, which is one cache line of the CPU.
_COUNTER_ROWS, _COUNTER_COLUMNS = 64, 8
_HIT, _MISS = 0, 1

_CACHES: 'WeakSet[ImageCache]' = WeakSet()
_inherited: ContextVar['ImageCache | None'] = ContextVar('inherited_cache', default=None)


def whole(pixels: object) -> object:
    return pixels


class ImageCache:
    """One rank's view of the cache, which its workers and threads share.

    It keeps images for all ranks of the machine if the dataset roughly fits. An image that is not
    kept goes to this rank's ring of recent images. A key is a digest of 16 bytes.

    Args:
        share: The bytes that this rank adds to the cache's cap.
        images: The number of images in the dataset, from which the cache estimates whether it fits.
        recent: How many of this rank's latest images are likely to be read again.
        file: The file of the machine's ``KeptImages``, or None to make one for this rank alone.
        rank: This rank's number among all ranks of the run.
    """

    _latest: tuple[bytes, np.ndarray] | None

    def __init__(
        self, share: int, images: int, recent: int, file: MemoryFile | None = None, rank: int = 0
    ) -> None:
        self._share, self._images, self._rank = share, images, rank
        self.kept: KeptImages | None = KeptImages(file or KeptImages.create_file(share, images, 1))
        self._recent = RecentImages(share // 2, recent) if recent else None
        self._counter_file = MemoryFile.create(_COUNTER_ROWS * _COUNTER_COLUMNS * 8, writable=True)
        self._reported = np.zeros(_COUNTER_COLUMNS, np.int64)
        self._give_share(self.kept)
        self._start_process()

    def __getstate__(self) -> dict[str, object]:
        """Only a process that is being spawned gets the memory. Any other copy is closed."""
        state = {**vars(self), '_counts': None, '_latest': None}
        closed = {'kept': None, '_recent': None, '_counter_file': None}
        return state if get_spawning_popen() else state | closed

    def __setstate__(self, state: dict[str, object]) -> None:
        vars(self).update(state)
        if self.kept is not None:
            self._start_process()

    def __contains__(self, key: bytes) -> bool:
        """Whether the image is cached now. This takes no lock, and is not counted as a hit."""
        kept, recent = self.kept, self._recent
        is_kept = kept is not None and kept.find(key) is not None
        return is_kept or (recent is not None and key in recent)

    def get(self, key: bytes, decode: Decode, select: Select = whole) -> Any:
        """Return ``select`` of the cached image. On a miss, decode the image and cache it."""
        kept, recent, latest = self.kept, self._recent, self._latest
        if kept is None:
            return select(decode())
        if latest is not None and latest[0] == key:  # mmdet's MixUp reads twice.
            return select(latest[1])
        if (pixels := kept.find(key)) is not None:
            self._counts[_HIT] += 1
            return select(pixels)
        if recent is not None:
            copied = recent.read(key, lambda pixels: select(pixels).copy())
            if copied is not None:
                self._counts[_HIT] += 1
                return copied
        self._counts[_MISS] += 1
        decoded = decode()
        if decoded is None or decoded.dtype != np.uint8 or decoded.shape[2:] != (3,):
            return select(decoded)
        pixels = np.ascontiguousarray(decoded)
        pixels.flags.writeable = False
        self._add(kept, key, pixels)
        self._latest = key, pixels
        return select(pixels)

    def peek(self, key: bytes) -> tuple[np.ndarray, bool] | None:
        """Return a cached image and whether it is in the ring, or None if it is not cached.

        An image in the ring may be overwritten at any time, so only its shape is reliable.
        """
        kept, recent = self.kept, self._recent
        if kept is not None and (pixels := kept.find(key)) is not None:
            self._counts[_HIT] += 1
            return pixels, False
        return None if recent is None else recent.read(key, lambda pixels: (pixels, True))

    def take_hit_rate(self) -> float | None:
        """Return the hit rate of this rank's processes since the last call, if they read images."""
        totals = np.frombuffer(self._counter_file, np.int64).reshape(_COUNTER_ROWS, -1).sum(0)
        counts, self._reported = totals - self._reported, totals
        return float(counts[_HIT] / counts.sum()) if counts.sum() > 0 else None

    def close(self) -> None:
        """Let go of the images in this process. From now on, every image is decoded."""
        self.kept = self._recent = self._latest = None

    def _start_process(self) -> None:
        row = os.getpid() % _COUNTER_ROWS * _COUNTER_COLUMNS
        self._counts = memoryview(self._counter_file).cast('Q')[row : row + _COUNTER_COLUMNS]
        self._latest = None
        self._offered_bytes = self._offered_images = 0
        self._spare_memory, self._next_memory_check = 0.0, 0.0
        _CACHES.add(self)

    def _give_share(self, kept: KeptImages) -> None:
        """Give the machine's store what this rank's ring doesn't need."""
        kept.set_share(self._rank, max(self._share - (self._recent.cap if self._recent else 0), 1))

    def _add(self, kept: KeptImages, key: bytes, pixels: np.ndarray) -> None:
        recent = self._recent
        if recent is not None and not self._offered_images:
            recent.choose_length(pixels.nbytes)
            self._give_share(kept)
        self._offered_images += 1
        self._offered_bytes += pixels.nbytes
        fits = self._offered_bytes / self._offered_images * self._images <= _OVERSIZE * kept.cap
        if fits and self._may_grow(kept.size) and kept.add(key, pixels):
            return
        if recent is not None and (not recent.is_growing or self._may_grow(0)):
            recent.add(key, pixels)

    def _may_grow(self, size: int) -> bool:
        """Whether enough memory is free for a store of ``size`` bytes to grow."""
        if (now := time.monotonic()) >= self._next_memory_check:
            self._spare_memory = min(
                free - total * _RESERVE_OF_TOTAL for total, free in memory_limits()
            )
            self._next_memory_check = now + _SECONDS_BETWEEN_MEMORY_CHECKS
        return self._spare_memory > size * _RESERVE_OF_CACHE


@contextmanager
def inherited_by_workers(cache: ImageCache | None) -> Iterator[None]:
    """Let the processes that this block forks keep ``cache``.

    Any other forked process closes it. Otherwise a process that never reads the cache, such as a
    persistent validation worker, would keep it in memory after its loader is gone.
    """
    token = _inherited.set(cache)
    try:
        yield
    finally:
        _inherited.reset(token)


def _after_fork() -> None:
    for cache in list(_CACHES):
        if cache is _inherited.get():
            cache._start_process()
        else:
            cache.close()


if sys.platform == 'linux':
    os.register_at_fork(after_in_child=_after_fork)
