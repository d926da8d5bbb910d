"""Reads an image file through the cache of the loader that is loading the current sample."""

import hashlib
import os
from typing import Any

from mmbatch.context import current_sample
from mmbatch.storage.image_cache import Decode, ImageCache, Select, whole


def current_cache() -> ImageCache | None:
    """Return the cache of the loader that is loading the current sample, if there is one."""
    sample = current_sample.get()
    return sample.cache if sample else None


def cached_image(path: str, options: object, decode: Decode, select: Select = whole) -> Any:
    """Return ``select(decode())``, from the current loader's cache if possible.

    The result may be the cache's memory, so the caller must not write to it.

    Args:
        options: Everything apart from the file that the decoded pixels depend on.
        select: Takes the part of the image that is needed, so that only this part is copied.
    """
    cache = current_cache()
    key = cache and image_key(path, options)
    return cache.get(key, decode, select) if cache and key else select(decode())


def image_key(path: str, options: object) -> bytes | None:
    """Return a hash that changes when the file does, or None if ``path`` is no local file."""
    try:
        file = os.stat(path)
    except (OSError, ValueError):
        return None
    identity = (
        file.st_dev,
        file.st_ino,
        file.st_size,
        file.st_mtime_ns,
        file.st_ctime_ns,
        path,
        options,
    )
    return hashlib.blake2b(repr(identity).encode(), digest_size=16).digest()
