"""The 64-bit hashes that link a stored map to its image."""

import hashlib
import os
from collections.abc import Iterator
from contextlib import contextmanager
from typing import NamedTuple

from mmbatch.errors import InputError


class ImageKeys(NamedTuple):
    """The three hashes of an image file.

    Attributes:
        content: The hash of the file's bytes. This alone decides which image a map belongs to.
        stamp: The hash of its name and ``os.stat``, which finds the map without reading the file.
        name: The hash of its name, for a quick check of a whole dataset.
    """

    content: int
    stamp: int
    name: int

    @classmethod
    def of(cls, path: str, name: str) -> 'ImageKeys':
        """Hash the file at ``path``, whose path within its image folder is ``name``."""
        stamp = stamp_key(path, name)  # First, so that a change during the read is noticed.
        return cls(content_key(path), stamp, name_key(name))


def content_key(path: str) -> int:
    with _reading(path), open(path, 'rb', buffering=0) as file:
        return _key(file.read())


def stamp_key(path: str, name: str) -> int:
    """Return a hash that changes when the file is written, replaced, renamed or copied.

    Programs can set a file's time of modification, but not its time of change or its inode.
    """
    with _reading(path):
        file = os.stat(path)
    return name_key(f'{name}/{file.st_size}/{file.st_mtime_ns}/{file.st_ctime_ns}/{file.st_ino}')


def name_key(name: str) -> int:
    return _key(name.encode('utf-8', 'surrogatepass'))


def _key(data: bytes) -> int:
    return int.from_bytes(hashlib.sha256(data).digest()[:8], 'little', signed=True)


@contextmanager
def _reading(path: str) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise InputError(f"Can't read the image {path}: {error.strerror}.") from error
