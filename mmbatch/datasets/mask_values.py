"""Finds the values that occur in each of a segmenter's masks, and keeps them on disk."""

import hashlib
import io
import logging
import os
import secrets
import time
from collections.abc import Iterator, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, suppress
from functools import partial
from pathlib import Path

import numpy as np
from mmengine.fileio import BaseStorageBackend, LocalBackend, get_file_backend
from mmengine.logging import print_log
from PIL import Image

from mmbatch.datasets.mask_classes import bytes_in
from mmbatch.distributed import map_over_ranks
from mmbatch.errors import InputError

# A mask's record: 8 bytes for its path, 8 for its size and times, and a bit for each of 256 values.
_PATH, _HEAD, _RECORD = 8, 16, 48
_MASKS_IN_A_PART, _THREADS, _SECONDS_TO_A_LINE = 64, 4, 30
#: Records by the bytes for their path.
Records = dict[bytes, bytes]


def values_in_masks(paths: Sequence[str], backend_args: Mapping[str, object] | None) -> np.ndarray:
    """(len(paths), 256) flags. A local file is decoded only if it has changed since it last was."""
    backend = get_file_backend(paths[0], backend_args=dict(backend_args or {}))
    parts = [paths[at : at + _MASKS_IN_A_PART] for at in range(0, len(paths), _MASKS_IN_A_PART)]
    last_line = time.monotonic()
    with _kept(paths, backend) as known, ThreadPoolExecutor(_THREADS) as threads:
        # The times are read first, so that a change during the decoding shows the next time.
        heads = list(threads.map(lambda part: [_head(backend, path) for path in part], parts))

        def read_part(part: int) -> bytes:
            nonlocal last_line
            if time.monotonic() - last_line > _SECONDS_TO_A_LINE:
                last_line, done = time.monotonic(), part * _MASKS_IN_A_PART
                print_log(f'Class balance has read {done:,} of {len(paths):,} masks.', 'current')
            return b''.join(threads.map(partial(_record, backend, known), parts[part], heads[part]))

        # Ranks share the job only if they see the very same files, unchanged since it was done.
        name = hashlib.sha256(b''.join(map(b''.join, heads))).hexdigest()[:16]
        records = b''.join(map_over_ranks(f'masks/{name}', len(parts), read_part))
        known.update(_by_path(records))
    bits = np.frombuffer(records, np.uint8).reshape(-1, _RECORD)[:, _HEAD:]
    return np.unpackbits(bits, axis=1).view(bool)


def _head(backend: BaseStorageBackend, path: str) -> bytes:
    """The start of the mask's record: which file it is, and which version of it."""
    version = None
    if isinstance(backend, LocalBackend):
        with suppress(OSError):  # Reading the file will name the cause.
            stat = os.stat(path)
            version = stat.st_size, stat.st_mtime_ns, stat.st_ctime_ns
        path = os.path.abspath(path)
    return _short(path) + _short(str(version))


def _record(backend: BaseStorageBackend, known: Records, path: str, head: bytes) -> bytes:
    if known.get(key := head[:_PATH], b'').startswith(head):
        return known[key]
    try:
        with Image.open(io.BytesIO(backend.get(path))) as mask:
            if len(mask.getbands()) > 1:
                raise ValueError('it holds colours, where class ids are needed')
            found = bytes_in(np.asarray(mask))
    except Exception as error:  # Damaged bytes fail in many ways.
        raise InputError(
            f"Class balance can't read the mask {path}: {error}. `mmbatch check` lists all such "
            'files. For masks in another format, give the sampler labels=.'
        ) from error
    known[key] = head + np.packbits(found).tobytes()
    return known[key]


@contextmanager
def _kept(paths: Sequence[str], backend: BaseStorageBackend) -> Iterator[Records]:
    """The records of the masks' folder. Those that the caller adds are saved, even on an error."""
    if not isinstance(backend, LocalBackend):  # Nothing would show that a mask has changed.
        yield {}
        return
    folder = os.path.commonpath([os.path.dirname(os.path.abspath(path)) for path in paths])
    home = os.environ.get('XDG_CACHE_HOME') or os.path.expanduser('~/.cache')
    file = Path(home, 'mmbatch', 'masks', f'{_short(folder).hex()}.npz')
    stored: Records = {}
    with suppress(Exception), np.load(file) as arrays:  # The archive's checksum shows damage.
        stored = _by_path(arrays['records'].tobytes())
    known = dict(stored)
    try:
        yield known
    finally:
        if known != stored:
            _save(known, file)


def _save(records: Records, file: Path) -> None:
    """Any number of processes may save at once, as each renames a whole file into place."""
    own = file.with_suffix(f'.{secrets.token_hex(8)}.npz')
    try:
        file.parent.mkdir(parents=True, exist_ok=True)
        np.savez(own, records=np.frombuffer(b''.join(records.values()), np.uint8))
        own.replace(file)
    except OSError as error:
        with suppress(OSError):
            own.unlink()
        print_log(
            f"The masks' classes can't be kept ({error}), so the next run reads them again. Set "
            'XDG_CACHE_HOME to a folder that you can write to.',
            'current',
            logging.WARNING,
        )


def _by_path(records: bytes) -> Records:
    starts = range(0, len(records), _RECORD)
    return {records[at : at + _PATH]: records[at : at + _RECORD] for at in starts}


def _short(text: str) -> bytes:
    return hashlib.sha256(os.fsencode(text)).digest()[:_PATH]
