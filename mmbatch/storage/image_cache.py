"""A cache of decoded images, which a rank's workers share. A miss just decodes.

It lies in an anonymous file in memory, which needs no ``/dev/shm`` and goes with its last process.
Its lock is the system's, so a process that is killed lets go of it. An entry's key is written last.
"""

import ctypes
import hashlib
import mmap
import os
import struct
import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from multiprocessing import context, reduction
from typing import Any

import numpy as np

from mmbatch.context import current_sample

Decode = Callable[[], np.ndarray | None]
Look = Callable[[Any], Any]
#: Bytes and images ever offered, bytes kept, bytes ever put in the ring, and the ring's length.
_HEAD = struct.Struct('5Q')
#: A key, where its pixels lie, whether that is in the ring, and their height and width.
_ENTRY = struct.Struct('16sQ?II')
_NO_KEY = bytes(16)
_CLOSE_ON_EXEC = 1
_PROBES, _MOST_SLOTS = 8, 2**22
# Samples often share a file, and even a third of the data is worth keeping.
_OVERSIZE = 3
# The ring's length is set at its first image, which may be a thumbnail.
_USUAL_BYTES = 2**20


def _as_it_is(pixels: object) -> object:
    return pixels


def current_cache() -> 'ImageCache | None':
    """That of the loader which is loading a sample."""
    sample = current_sample.get()
    return sample.cache if sample else None


def cached_image(path: str, how: object, decode: Decode, look: Look = _as_it_is) -> Any:
    """``look(decode())``, from the cache of the loader that asks. It is not to be written.

    Args:
        how: All that the pixels depend on but the file.
        look: Takes what is wanted of the image. The rest need not be copied out of the cache.
    """
    cache = current_cache()
    return cache.get(path, how, decode, look) if cache else look(decode())


class ImageCache:
    """Keeps images for good while the data may fit, and else only the latest, in a ring.

    Args:
        cap: Its greatest size, in bytes.
        samples: The dataset's, by which it judges whether the data fits.
        recent: How many of the latest images are likely to be read again.
    """

    def __init__(self, cap: int, samples: int, recent: int, file: int | None = None) -> None:
        self.cap, self.samples, self.recent = cap, samples, recent
        self._slots = min(4 * (samples + recent), _MOST_SLOTS, cap // (16 * _ENTRY.size)) + 1
        self._start = _HEAD.size + self._slots * _ENTRY.size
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

    def get(self, path: str, how: object, decode: Decode, look: Look = _as_it_is) -> Any:
        if (key := _key(path, how)) is None:
            return look(decode())
        if self._latest is not None and self._latest[0] == key:  # mmdet's MixUp reads twice.
            return look(self._latest[1])
        with self._locked(shared=True):
            if found := self._find(key):
                pixels, in_ring = found
                return look(pixels).copy() if in_ring else look(pixels)
        decoded = decode()
        if decoded is None or decoded.dtype != np.uint8 or decoded.shape[2:] != (3,):
            return look(decoded)
        pixels = np.ascontiguousarray(decoded)
        pixels.flags.writeable = False
        if key == _key(path, how):  # Else the file changed as it was read.
            self._put(key, pixels)
        self._latest = key, pixels
        return look(pixels)

    def peek(self, path: str, how: object) -> tuple[np.ndarray, bool] | None:
        """The image, and whether it is in the ring, where only its shape may be relied on."""
        if (key := _key(path, how)) is None:
            return None
        with self._locked(shared=True):
            return self._find(key)

    def _find(self, key: bytes) -> tuple[np.ndarray, bool] | None:
        *_, written, ring = _HEAD.unpack_from(self._memory)
        for place in self._places(key):
            found, at, in_ring, height, width = _ENTRY.unpack_from(self._memory, place)
            if found == key and not (in_ring and written > at + ring):
                start = self.cap - ring + at % ring if in_ring else at
                return np.ndarray((height, width, 3), np.uint8, self._memory, start), in_ring
        return None

    def _put(self, key: bytes, pixels: np.ndarray) -> None:
        size = pixels.nbytes + -pixels.nbytes % 64
        with self._locked(shared=False):
            offered, count, kept, written, ring = _HEAD.unpack_from(self._memory)
            offered, count, room = offered + size, count + 1, self.cap - self._start
            free, at = self._free_place(key, written - ring), None
            fits = offered / count * self.samples <= _OVERSIZE * room
            in_ring = not (fits and kept + size <= room - (ring or room // 2 * (self.recent > 0)))
            if free and not in_ring:
                at, kept = self._start + kept, kept + size
            elif free and size <= (
                length := ring
                or min(room - kept, self.recent * max(offered // count, _USUAL_BYTES))
            ):
                ring = length
                at = written + (-written % ring if written % ring + size > ring else 0)
                written = at + size
            # The head goes first, as it withdraws the entries that are about to be overwritten.
            os.pwrite(self._file, _HEAD.pack(offered, count, kept, written, ring), 0)
            if at is None or not free:
                return
            if (
                os.pwrite(self._file, pixels.data, self.cap - ring + at % ring if in_ring else at)
                == pixels.nbytes
            ):
                os.pwrite(self._file, _ENTRY.pack(_NO_KEY, at, in_ring, *pixels.shape[:2]), free)
                os.pwrite(self._file, key, free)

    def _free_place(self, key: bytes, oldest: int) -> int | None:
        """None if the key has an entry already, or if all its places are taken."""
        free = None
        for place in self._places(key):
            found, at, in_ring, *_ = _ENTRY.unpack_from(self._memory, place)
            if found == _NO_KEY or (in_ring and at < oldest):
                free = free or place
            elif found == key:
                return None
        return free

    def _places(self, key: bytes) -> list[int]:
        first = int.from_bytes(key[:8], 'little')
        return [
            _HEAD.size + (first + probe) % self._slots * _ENTRY.size for probe in range(_PROBES)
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


def _key(path: str, how: object) -> bytes | None:
    """It changes when the file does. None for what is no local file."""
    try:
        file = os.stat(path)
    except (OSError, ValueError):
        return None
    known = file.st_dev, file.st_ino, file.st_size, file.st_mtime_ns, file.st_ctime_ns, path, how
    return hashlib.blake2b(repr(known).encode(), digest_size=16).digest()
