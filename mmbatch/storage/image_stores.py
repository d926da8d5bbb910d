"""The two stores of the image cache: the machine's kept images, and one rank's recent images.

Both hold (height, width, 3) uint8 arrays under keys of 16 bytes. A killed process can't corrupt
them, because the last write of an image is the one that makes it visible.
"""

import struct
from collections.abc import Callable
from typing import Any

import numpy as np

from mmbatch.storage.memory_file import MemoryFile

_NUMBER = struct.Struct('Q')
_ALIGNMENT = 64


def _aligned(size: int) -> int:
    return size + -size % _ALIGNMENT


class KeptImages:
    """Images that stay until the store is freed, shared by the ranks of a machine.

    The file holds a header, each rank's share of the cap, a hash table, and the images. The table
    gives the offset of a bucket's latest image, and each image that of the one before. An image
    never changes or moves, so a reader needs no lock.
    """

    #: The end of the used bytes, the number of ranks in the run, and the number of buckets.
    _HEADER = struct.Struct('3Q')
    #: What precedes an image's pixels: its key, the offset of the one before, height and width.
    _ENTRY = struct.Struct('16sQII')

    def __init__(self, file: MemoryFile) -> None:
        self.file = file
        _, self._world_size, self._buckets = self._HEADER.unpack_from(file)
        self._table = self._HEADER.size + self._world_size * _NUMBER.size

    @classmethod
    def create_file(cls, size: int, images: int, world_size: int) -> MemoryFile:
        """Return the file of an empty store, which can grow to ``size`` bytes."""
        buckets = min(max(2 * images, 2**14), 2**23, size // 2**10) + 1
        end = _aligned(cls._HEADER.size + (world_size + buckets) * _NUMBER.size)
        file = MemoryFile.create(max(size, end))
        if not file.write_at(0, cls._HEADER.pack(end, world_size, buckets)):
            raise OSError('out of memory')
        return file

    @property
    def size(self) -> int:
        """The bytes in use."""
        return int(_NUMBER.unpack_from(self.file)[0])

    @property
    def shares(self) -> list[int]:
        """The bytes that each rank has given to the store. Other machines' ranks are left out."""
        shares = np.ndarray(self._world_size, np.uint64, self.file, self._HEADER.size)
        return list(shares[shares > 0].tolist())

    @property
    def cap(self) -> int:
        return min(sum(self.shares), len(self.file))

    def set_share(self, rank: int, share: int) -> None:
        self.file.write_at(self._HEADER.size + rank * _NUMBER.size, _NUMBER.pack(share))

    def find(self, key: bytes) -> np.ndarray | None:
        """Return a read-only view of an image, or None."""
        (offset,) = _NUMBER.unpack_from(self.file, self._bucket(key))
        while offset:
            found, before, height, width = self._ENTRY.unpack_from(self.file, offset)
            if found == key:
                return np.ndarray((height, width, 3), np.uint8, self.file, offset + _ALIGNMENT)
            offset = before
        return None

    def add(self, key: bytes, pixels: np.ndarray) -> bool:
        """Keep an image. Return False if there is no room for it."""
        file, bucket, size = self.file, self._bucket(key), _ALIGNMENT + _aligned(pixels.nbytes)
        if self.size + size > self.cap:  # A full store is not worth waiting for its lock.
            return False
        with file.locked():
            if self.find(key) is not None:
                return True
            offset, (before,) = self.size, _NUMBER.unpack_from(file, bucket)
            return (
                offset + size <= self.cap
                and file.write_at(offset + _ALIGNMENT, pixels.data)
                and file.write_at(offset, self._ENTRY.pack(key, before, *pixels.shape[:2]))
                and file.write_at(0, _NUMBER.pack(offset + size))
                and file.write_at(bucket, _NUMBER.pack(offset))
            )

    def _bucket(self, key: bytes) -> int:
        return int(self._table + _NUMBER.unpack_from(key)[0] % self._buckets * _NUMBER.size)


class RecentImages:
    """A ring buffer of one rank's latest images, in which a new image overwrites the oldest.

    The file holds a header, a hash table and the ring. An image's position counts all the bytes
    that were written before it, which tells whether it has been overwritten since.

    Args:
        cap: The largest size of the store, in bytes.
        count: How many images it should hold.
    """

    #: The bytes written so far, and the ring's length, which is 0 until it is chosen.
    _HEADER = struct.Struct('2Q')
    #: A slot of the hash table: key, position, height and width.
    _ENTRY = struct.Struct('16sQII')
    _NO_KEY = bytes(16)
    _PROBES = 8
    # The least size assumed for an image when the length is chosen. The first may be a thumbnail.
    _MIN_IMAGE_BYTES = 2**20

    def __init__(self, cap: int, count: int) -> None:
        self._count = count
        # Small images take less room than was assumed, so the ring may hold many more.
        self._slots = min(64 * count, cap // 2**9) + 1
        self._start = _aligned(self._HEADER.size + self._slots * self._ENTRY.size)
        self.file = MemoryFile.create(max(cap, self._start + _ALIGNMENT))

    def __contains__(self, key: bytes) -> bool:
        return self._find(key) is not None

    @property
    def cap(self) -> int:
        """The most bytes that the store will use. This falls when the length is chosen."""
        length = self._HEADER.unpack_from(self.file)[1]
        return int(self._start + length if length else len(self.file))

    @property
    def is_growing(self) -> bool:
        written, length = self._HEADER.unpack_from(self.file)
        return bool(written < length)

    def choose_length(self, image_bytes: int) -> None:
        """Size the ring for images of about ``image_bytes``, unless another process has done so."""
        with self.file.locked():
            if not self._HEADER.unpack_from(self.file)[1]:
                wanted = self._count * max(image_bytes, self._MIN_IMAGE_BYTES)
                length = min(wanted, len(self.file) - self._start)
                self.file.write_at(0, self._HEADER.pack(0, length))

    def read(self, key: bytes, reader: Callable[[np.ndarray], Any]) -> Any:
        """Return ``reader(image)``, or None. The image may be overwritten once that call ends."""
        with self.file.locked(shared=True):
            pixels = self._find(key)
            return None if pixels is None else reader(pixels)

    def add(self, key: bytes, pixels: np.ndarray) -> None:
        file, size = self.file, _aligned(pixels.nbytes)
        with file.locked():
            written, length = self._HEADER.unpack_from(file)
            if size > length or key in self:
                return
            position = written + (-written % length if written % length + size > length else 0)
            slot = min(self._slot_offsets(key), key=self._age_order)
            # The header is written first, as it invalidates the images that will be overwritten.
            if (
                file.write_at(0, self._HEADER.pack(position + size, length))
                and file.write_at(self._start + position % length, pixels.data)
                and file.write_at(slot, self._ENTRY.pack(self._NO_KEY, position, *pixels.shape[:2]))
            ):
                file.write_at(slot, key)

    def _find(self, key: bytes) -> np.ndarray | None:
        written, length = self._HEADER.unpack_from(self.file)
        for slot in self._slot_offsets(key) if length else ():
            found, position, height, width = self._ENTRY.unpack_from(self.file, slot)
            if found == key and written <= position + length:
                start = self._start + position % length
                # Without the lock, the shape may belong to an entry that is being written.
                if start + height * width * 3 <= len(self.file):
                    return np.ndarray((height, width, 3), np.uint8, self.file, start)
        return None

    def _age_order(self, slot: int) -> int:
        """Sort empty slots first, and then the others from the oldest image to the latest."""
        key, position, *_ = self._ENTRY.unpack_from(self.file, slot)
        return -1 if key == self._NO_KEY else int(position)

    def _slot_offsets(self, key: bytes) -> list[int]:
        (first,) = _NUMBER.unpack_from(key)
        return [
            self._HEADER.size + (first + probe) % self._slots * self._ENTRY.size
            for probe in range(self._PROBES)
        ]
