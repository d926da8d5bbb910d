"""A cache of decoded images that a rank's workers share.

The cache is an anonymous file in memory, so it needs no ``/dev/shm`` and is freed when its last
process exits. The file holds a header, a hash table, the images that are kept permanently, and at
its end a ring buffer of recent images.

A killed worker can't corrupt or block the cache. The system releases its file lock, and an entry
becomes visible only when its key is written, which happens last.
"""

import ctypes
import mmap
import os
import struct
import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from multiprocessing import context, reduction
from pathlib import Path
from typing import Any

import numpy as np
from mmengine.dist import get_world_size

Decode = Callable[[], np.ndarray | None]
Select = Callable[[Any], Any]
#: The header: the bytes and the number of all images offered so far, the bytes kept permanently,
#: the bytes written to the ring so far, and the ring's length.
_HEADER = struct.Struct('5Q')
#: A slot of the hash table: key, offset of the pixels, whether they are in the ring, height, width.
_ENTRY = struct.Struct('16sQ?II')
_NO_KEY = bytes(16)
_CLOSE_ON_EXEC = 1
_PROBES, _MAX_SLOTS = 8, 2**22
# Images are kept permanently if the dataset seems at most this many times as large as the cache.
# Samples often share a file, and even a third of the data is worth keeping.
_OVERSIZE = 3
# The least size assumed for an image when the ring is laid out. The first may be a thumbnail.
_MIN_IMAGE_BYTES = 2**20


def whole(pixels: object) -> object:
    return pixels


class ImageCache:
    """Keeps all images if the dataset roughly fits, and otherwise only the most recent ones.

    Args:
        cap: The largest size of the cache, in bytes.
        samples: The length of the dataset, from which the cache estimates whether it fits.
        recent: How many of the latest images are likely to be read again.
        file: The descriptor of an existing cache to share, or None to make a new one.
    """

    def __init__(self, cap: int, samples: int, recent: int, file: int | None = None) -> None:
        self.cap, self.samples, self.recent = cap, samples, recent
        self._slots = min(4 * (samples + recent), _MAX_SLOTS, cap // (16 * _ENTRY.size)) + 1
        self._start = _HEADER.size + self._slots * _ENTRY.size
        self._file = _memory_file() if file is None else file
        os.ftruncate(self._file, max(cap, self._start))
        self._memory = mmap.mmap(self._file, 0, access=mmap.ACCESS_READ)
        self._latest: tuple[bytes, np.ndarray] | None = None

    def __del__(self, close: Callable[[int], None] = os.close) -> None:
        if hasattr(self, '_file'):
            close(self._file)

    def __reduce__(self) -> tuple[Callable[..., 'ImageCache'], tuple[object, ...]]:
        shared = reduction.DupFd(self._file) if context.get_spawning_popen() else None
        return _rebuild, (self.cap, self.samples, self.recent, shared)

    def __contains__(self, key: bytes) -> bool:
        return self.peek(key) is not None

    def get(self, key: bytes, decode: Decode, select: Select = whole) -> Any:
        """Return ``select`` of the cached image. On a miss, decode the image and cache it."""
        if self._latest is not None and self._latest[0] == key:  # mmdet's MixUp reads twice.
            return select(self._latest[1])
        with self._locked(shared=True):
            if found := self._find(key):
                pixels, in_ring = found
                return select(pixels).copy() if in_ring else select(pixels)
        decoded = decode()
        if decoded is None or decoded.dtype != np.uint8 or decoded.shape[2:] != (3,):
            return select(decoded)
        pixels = np.ascontiguousarray(decoded)
        pixels.flags.writeable = False
        self._put(key, pixels)
        self._latest = key, pixels
        return select(pixels)

    def peek(self, key: bytes) -> tuple[np.ndarray, bool] | None:
        """Return a cached image and whether it is in the ring, or None if it is not cached.

        An image in the ring may be overwritten at any time, so only its shape is reliable.
        """
        with self._locked(shared=True):
            return self._find(key)

    def _find(self, key: bytes) -> tuple[np.ndarray, bool] | None:
        *_, written, ring = _HEADER.unpack_from(self._memory)
        for slot in self._slot_offsets(key):
            found, at, in_ring, height, width = _ENTRY.unpack_from(self._memory, slot)
            if found == key and not (in_ring and written > at + ring):
                start = self.cap - ring + at % ring if in_ring else at
                return np.ndarray((height, width, 3), np.uint8, self._memory, start), in_ring
        return None

    def _put(self, key: bytes, pixels: np.ndarray) -> None:
        size = pixels.nbytes + -pixels.nbytes % 64
        with self._locked(shared=False):
            offered, count, kept, written, ring = _HEADER.unpack_from(self._memory)
            offered, count, room = offered + size, count + 1, self.cap - self._start
            free, at = self._free_slot(key, written - ring), None
            fits = offered / count * self.samples <= _OVERSIZE * room
            in_ring = not (fits and kept + size <= room - (ring or room // 2 * (self.recent > 0)))
            wanted_ring = self.recent * max(offered // count, _MIN_IMAGE_BYTES)
            if free and not in_ring:
                at, kept = self._start + kept, kept + size
            elif free and size <= (length := ring or min(room - kept, wanted_ring)):
                ring = length
                at = written + (-written % ring if written % ring + size > ring else 0)
                written = at + size
            # The header is written first, as it invalidates the entries that will be overwritten.
            os.pwrite(self._file, _HEADER.pack(offered, count, kept, written, ring), 0)
            if at is None or not free:
                return
            start = self.cap - ring + at % ring if in_ring else at
            if os.pwrite(self._file, pixels.data, start) == pixels.nbytes:
                os.pwrite(self._file, _ENTRY.pack(_NO_KEY, at, in_ring, *pixels.shape[:2]), free)
                os.pwrite(self._file, key, free)

    def _free_slot(self, key: bytes, oldest: int) -> int | None:
        """Return a free slot's offset, or None if the key is cached or all its slots are taken."""
        free = None
        for slot in self._slot_offsets(key):
            found, at, in_ring, *_ = _ENTRY.unpack_from(self._memory, slot)
            if found == _NO_KEY or (in_ring and at < oldest):
                free = free or slot
            elif found == key:
                return None
        return free

    def _slot_offsets(self, key: bytes) -> list[int]:
        first = int.from_bytes(key[:8], 'little')
        return [
            _HEADER.size + (first + probe) % self._slots * _ENTRY.size for probe in range(_PROBES)
        ]

    @contextmanager
    def _locked(self, shared: bool) -> Iterator[None]:
        import fcntl

        fcntl.lockf(self._file, fcntl.LOCK_SH if shared else fcntl.LOCK_EX)
        try:
            yield
        finally:
            fcntl.lockf(self._file, fcntl.LOCK_UN)


def is_supported() -> bool:
    return sys.platform == 'linux' and hasattr(ctypes.CDLL(None), 'memfd_create')


def _memory_file() -> int:
    # conda's Python is built without os.memfd_create.
    file = ctypes.CDLL(None, use_errno=True).memfd_create(b'mmbatch-images', _CLOSE_ON_EXEC)
    if file < 0:
        raise OSError(ctypes.get_errno(), "Can't make the image cache. Set image_cache_gb=0")
    return int(file)


def _rebuild(cap: int, samples: int, recent: int, shared: Any) -> ImageCache:
    return ImageCache(cap, samples, recent, shared and shared.detach())


#: The fraction of the free memory that the caches of a machine's ranks may take together.
_MEMORY_FRACTION = 0.25
#: For cgroups v2 and v1: the files with the limit and the usage, and the name of the page cache.
_CGROUP_FILES = {
    '': ('memory.max', 'memory.current', 'inactive_file'),
    'memory': ('memory.limit_in_bytes', 'memory.usage_in_bytes', 'total_inactive_file'),
}


def default_cap(root: Path = Path('/')) -> int:
    """Return a rank's default cache size in bytes, within a container's or Slurm job's limits."""
    free = [_read_stat(root / 'proc/meminfo', 'MemAvailable:') * 1024]
    with suppress(OSError):
        for line in (root / 'proc/self/cgroup').read_text().splitlines():
            _, controller, group = line.split(':', 2)
            if controller in _CGROUP_FILES:
                free += _cgroup_free(root, controller, Path(group[1:]))
    ranks = int(os.environ.get('LOCAL_WORLD_SIZE') or min(get_world_size(), 16))
    return max(min([int(min(free) * _MEMORY_FRACTION) // ranks, *_process_caps(root)]), 0)


def _process_caps(root: Path) -> list[int]:
    """Return the caps from ``ulimit -f`` and ``-v``, as the cache is one memory-mapped file."""
    import resource  # Windows lacks it.

    file = resource.getrlimit(resource.RLIMIT_FSIZE)[0]
    space = resource.getrlimit(resource.RLIMIT_AS)[0]
    unmapped = space - _read_stat(root / 'proc/self/status', 'VmSize:') * 1024
    caps = (file, file), (space, int(unmapped * _MEMORY_FRACTION))
    return [cap for limit, cap in caps if limit != resource.RLIM_INFINITY]


def _cgroup_free(root: Path, controller: str, group: Path) -> list[int]:
    """Return the free bytes under the limit of a control group, and of each group above it."""
    limit, use, cached = _CGROUP_FILES[controller]
    free = []
    for folder in (root / 'sys/fs/cgroup' / controller / each for each in (group, *group.parents)):
        with suppress(OSError, ValueError):  # The limit may be 'max'.
            taken = int((folder / use).read_text()) - _read_stat(folder / 'memory.stat', cached)
            free.append(int((folder / limit).read_text()) - taken)
    return free


def _read_stat(path: Path, name: str) -> int:
    words = path.read_text().split() if path.exists() else []
    return int(words[words.index(name) + 1]) if name in words else 0
