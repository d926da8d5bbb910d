"""Reads segmentation masks as mmseg does, and caches on disk which values occur in each."""

import hashlib
import io
import logging
import os
import secrets
import time
from collections.abc import Iterator, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import BinaryIO

import numpy as np
from mmengine.fileio import BaseStorageBackend, LocalBackend, get_file_backend
from mmengine.logging import print_log
from PIL import Image

from mmbatch.datasets.wrappers import class_names_of
from mmbatch.distributed import map_over_ranks
from mmbatch.errors import InputError
from mmbatch.storage.atomic import atomic_write
from mmbatch.storage.cache_folder import cache_folder

IGNORED = 255

# A mask's record in the cache has 8 bytes of its path's hash, 8 of the hash of its size and times,
# and a bit for each of the 256 values.
_HASH_SIZE, _HEADER_SIZE, _RECORD_SIZE = 8, 16, 48
_CHUNK_SIZE, _THREADS, _LOG_SECONDS = 64, 4, 30
#: Records by the hash of their path.
Records = dict[bytes, bytes]


def decode_mask(file: str | BinaryIO) -> np.ndarray:
    """Return a mask file's values: (H, W), or (H, W, C) if it holds colours."""
    with Image.open(file) as mask:
        return np.asarray(mask)


def present_values(mask: np.ndarray) -> np.ndarray:
    """Return (256,) flags for the values in an (H, W) mask. mmseg keeps only the lowest byte."""
    # Pillow counts bytes several times as fast as NumPy.
    return np.array(Image.fromarray(mask.astype(np.uint8, copy=False)).histogram()) > 0


@dataclass(frozen=True)
class MaskClasses:
    """How an mmseg dataset turns the values in a mask file into class ids.

    Attributes:
        ids: (256,), the class id of each value, or -1 if the loss ignores it.
        count: The number of classes, or 0 if the dataset doesn't list them.
    """

    ids: np.ndarray
    count: int

    @classmethod
    def of(cls, dataset: object) -> 'MaskClasses | None':
        """Return None for the datasets of other hosts, whose masks mean other things."""
        if not hasattr(dataset, 'reduce_zero_label'):
            return None
        ids = np.arange(256)
        if dataset.reduce_zero_label:
            ids = np.where((ids == 0) | (ids == IGNORED), IGNORED, ids - 1)
        label_map = getattr(dataset, 'label_map', None) or {}
        ids = np.array([label_map.get(value, value) for value in ids.tolist()])
        ids[ids == getattr(dataset, 'ignore_index', IGNORED)] = -1
        return cls(ids, len(class_names_of(dataset)))


def values_in_masks(paths: Sequence[str], backend_args: Mapping[str, object] | None) -> np.ndarray:
    """Return (len(paths), 256) flags for the values that occur in each mask.

    A local file is decoded only if it is new to the cache, or has changed.
    """
    backend = get_file_backend(paths[0], backend_args=dict(backend_args or {}))
    chunks = [paths[start : start + _CHUNK_SIZE] for start in range(0, len(paths), _CHUNK_SIZE)]
    last_log = time.monotonic()
    with _cached_records(paths, backend) as cache, ThreadPoolExecutor(_THREADS) as threads:
        # The files' times are read first, so that the next run notices a change during decoding.
        header = partial(_header, backend)
        headers = list(threads.map(lambda chunk: list(map(header, chunk)), chunks))

        def read_chunk(chunk: int) -> bytes:
            nonlocal last_log
            if time.monotonic() - last_log > _LOG_SECONDS:
                last_log, done = time.monotonic(), chunk * _CHUNK_SIZE
                print_log(f'Class balance has read {done:,} of {len(paths):,} masks.', 'current')
            read = partial(_read_record, backend, cache)
            return b''.join(threads.map(read, chunks[chunk], headers[chunk]))

        # Ranks share their results only if they see the same versions of the same files.
        name = hashlib.sha256(b''.join(map(b''.join, headers))).hexdigest()[:16]
        records = b''.join(map_over_ranks(f'masks/{name}', len(chunks), read_chunk))
        cache.update(_by_path(records))
    bits = np.frombuffer(records, np.uint8).reshape(-1, _RECORD_SIZE)[:, _HEADER_SIZE:]
    return np.unpackbits(bits, axis=1).view(bool)


def _header(backend: BaseStorageBackend, path: str) -> bytes:
    """Return the start of a mask's record, which identifies the file and its version."""
    version = None
    if isinstance(backend, LocalBackend):
        with suppress(OSError):  # Reading the file will name the cause.
            stat = os.stat(path)
            version = stat.st_size, stat.st_mtime_ns, stat.st_ctime_ns
        path = os.path.abspath(path)
    return _hash(path) + _hash(str(version))


def _read_record(backend: BaseStorageBackend, cache: Records, path: str, header: bytes) -> bytes:
    if cache.get(key := header[:_HASH_SIZE], b'').startswith(header):
        return cache[key]
    try:
        mask = decode_mask(io.BytesIO(backend.get(path)))
        if mask.ndim != 2:
            raise ValueError('it holds colours, where class ids are needed')
    except Exception as error:  # Damaged bytes fail in many ways.
        raise InputError(
            f"Class balance can't read the mask {path}: {error}. `mmbatch check` lists all such "
            'files. For masks in another format, give the sampler labels=.'
        ) from error
    cache[key] = header + np.packbits(present_values(mask)).tobytes()
    return cache[key]


@contextmanager
def _cached_records(paths: Sequence[str], backend: BaseStorageBackend) -> Iterator[Records]:
    """Yield the cached records of the masks' folder. Added ones are saved, even after an error."""
    if not isinstance(backend, LocalBackend):  # Nothing would show that a mask has changed.
        yield {}
        return
    folder = os.path.commonpath([os.path.dirname(os.path.abspath(path)) for path in paths])
    file = cache_folder() / 'masks' / f'{_hash(folder).hex()}.npz'
    stored: Records = {}
    with suppress(Exception), np.load(file) as arrays:  # The archive's checksum shows damage.
        stored = _by_path(arrays['records'].tobytes())
    cache = dict(stored)
    try:
        yield cache
    finally:
        if cache != stored:
            _save(cache, file)


def _save(records: Records, file: Path) -> None:
    """Write the cache. Each process has its own temporary file, so several may save at once."""
    try:
        with atomic_write(file, f'{file.stem}.{secrets.token_hex(8)}.npz') as temporary:
            np.savez(temporary, records=np.frombuffer(b''.join(records.values()), np.uint8))
    except OSError as error:
        print_log(
            f"The masks' classes can't be kept ({error}), so the next run reads them again. Set "
            'MMBATCH_CACHE_DIR to a folder that you can write to.',
            'current',
            logging.WARNING,
        )


def _by_path(records: bytes) -> Records:
    starts = range(0, len(records), _RECORD_SIZE)
    return {records[i : i + _HASH_SIZE]: records[i : i + _RECORD_SIZE] for i in starts}


def _hash(text: str) -> bytes:
    return hashlib.sha256(os.fsencode(text)).digest()[:_HASH_SIZE]
