"""``ImageFile``: an image that comes from the cache, or else from one read of its file."""

import hashlib
import os
import sys
from collections.abc import Callable
from functools import partial
from time import perf_counter
from typing import Any, NamedTuple

import numpy as np

from mmbatch.context import current_sample
from mmbatch.storage.file_reading import Backend, read_image_bytes, with_retries
from mmbatch.storage.image_cache import ImageCache, Select, whole
from mmbatch.storage.images import decode_bgr

if sys.platform == 'linux':
    import resource

_PAGE_CACHE_BYTES_PER_SECOND = 10**9


class ImageLoader(NamedTuple):
    """How a loading transform turns a path into pixels.

    Attributes:
        decode: Takes a file's bytes and its path. It raises ``DamagedFileError`` for bytes that
            are incomplete.
        options: Everything apart from the file that the pixels depend on, for the cache's key.
        backend: Where the files are. With None, they are local.
        reads_header: Whether the transform needs the file's bytes even if the image is cached.
    """

    decode: Callable[[bytes, str], np.ndarray | None] = decode_bgr
    options: str = ''
    backend: Backend | None = None
    reads_header: bool = False


class ImageFile:
    """One use of an image. It makes at most one ``stat``, and one read unless that fails.

    Attributes:
        stamp: A number that changes when the file does. None until ``key`` has looked it up.
        data: The file's bytes, once they have been read.
        on_request: Is called with the seconds for which each request waited for the storage.
    """

    on_request: Callable[[float], None] | None = None

    def __init__(self, path: str, loader: ImageLoader, cache: ImageCache | None) -> None:
        self.path, self.loader, self.cache = path, loader, cache
        self.stamp: int | None = None
        self.data: bytes | None = None
        self._key: bytes | None = None

    def key(self) -> bytes | None:
        """Return the image's key in the cache, or None if it can't be cached."""
        if self._key is None and self.cache is not None:
            # The stamp must be older than the bytes, or old pixels could get a new file's key.
            if self.stamp is None and self.data is None:
                self.stamp = self._find_stamp()
            if self.stamp is not None:
                name = ascii((self.stamp, self.path, self.loader.options))
                self._key = hashlib.blake2b(name.encode(), digest_size=16).digest()
        return self._key

    def is_cached(self) -> bool:
        key = self.key()
        return self.cache is not None and key is not None and key in self.cache

    def peek(self) -> tuple[np.ndarray, bool] | None:
        """Return what the cache's ``peek`` does."""
        key = self.key()
        return self.cache.peek(key) if self.cache is not None and key else None

    def read(self) -> bytes:
        """Return the file's bytes. They may be incomplete, and a failure is not tried again."""
        if self.data is None:
            preemptions, start = _preemptions(), perf_counter()
            self.data = read_image_bytes(self.path, self.loader.backend)
            self._report(start + len(self.data) / _PAGE_CACHE_BYTES_PER_SECOND, preemptions)
        return self.data

    def pixels(self, select: Select = whole) -> Any:
        """Return ``select`` of the image. It may be the cache's memory, so don't write to it.

        Args:
            select: Takes the part of the image that is needed, so that only this part is copied.
        """
        decode = partial(with_retries, self.decode)
        key = self.key()
        return self.cache.get(key, decode, select) if self.cache and key else select(decode())

    def decode(self) -> np.ndarray | None:
        """Decode the file's bytes. If that fails, the next call reads them again."""
        try:
            return self.loader.decode(self.read(), self.path)
        except Exception:
            self.data = None
            raise

    def _find_stamp(self) -> int | None:
        backend = self.loader.backend
        if backend is not None and not backend.is_local(self.path):
            return 0  # Back ends have no `stat`. Their files are taken not to change.
        preemptions, start = _preemptions(), perf_counter()
        try:
            file = os.stat(self.path)
        except (OSError, ValueError):
            return None
        self._report(start, preemptions)
        identity = file.st_dev, file.st_ino, file.st_size, file.st_mtime_ns, file.st_ctime_ns
        return hash(identity) % 2**64

    def _report(self, start: float, preemptions: int) -> None:
        # On a machine with more workers than cores, a wait for a core would look like slow storage.
        if self.on_request is not None and _preemptions() == preemptions:
            self.on_request(perf_counter() - start)


def _preemptions() -> int:
    """Return how often the system has taken the core away from this thread."""
    return resource.getrusage(resource.RUSAGE_THREAD).ru_nivcsw if sys.platform == 'linux' else 0


def open_image(path: str, loader: ImageLoader = ImageLoader()) -> ImageFile:  # noqa: B008
    """Return an image of the sample that is being loaded, with what has been read ahead of it."""
    sample = current_sample.get()
    file = ImageFile(path, loader, sample.cache if sample else None)
    if sample is not None and sample.read_ahead is not None:
        sample.read_ahead.hand_over(file, is_partner=sample.has_opened_image)
        sample.has_opened_image = True
    return file
