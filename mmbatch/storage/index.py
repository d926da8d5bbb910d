"""The index: arrays that are built from annotation files once, and then shared through the disk.

Every rank, worker and later run maps the same file into memory. The file's name is a hash of all
that went into it, and a file is never written to again. Entries may hold pickles, so only files
that no other user can write are read.
"""

import ctypes
import gc
import hashlib
import io
import locale
import logging
import os
import pickle
import secrets
import shutil
import sys
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager, suppress
from functools import partial
from pathlib import Path
from typing import NamedTuple, TypeVar

import numpy as np
from filelock import FileLock, Timeout
from mmengine.fileio import LocalBackend, get_file_backend
from mmengine.logging import print_log

from mmbatch import __version__
from mmbatch.errors import InputError
from mmbatch.storage.array_file import Arrays, map_arrays, read_arrays, write_arrays
from mmbatch.storage.atomic import atomic_write
from mmbatch.storage.cache_folder import (
    cache_folder,
    is_local,
    is_private,
    make_private,
    temporary_folder,
    trim,
)

T = TypeVar('T')
FilePath = str | os.PathLike[str]

MAX_BYTES = 10 * 10**9
#: The index leaves this much of a disk free, as a full one would end the run at its checkpoint.
_SPARE_BYTES = 10**9
#: After this time a builder is taken to be stopped, or to be on a machine that has crashed. Other
#: ranks may be waiting for this one, and NCCL gives up after ten minutes.
_WAIT_SECONDS = 300
_QUIET_SECONDS = 5
#: Some file systems count in steps of two seconds. A file that is younger could change again
#: without a change to its times.
SETTLED_NS = 3 * 10**9
_LARGE_BYTES = 10**6
_SUFFIX = '.index'
_hashes: dict[object, bytes] = {}
_warned: set[Path] = set()


class Entry(NamedTuple):
    """Read-only arrays, and a hash of all that went into them, or None if that is unknown."""

    arrays: Arrays
    key: str | None


def is_enabled() -> bool:
    """Return whether the index is on. ``MMBATCH_INDEX=0`` turns it off."""
    setting = os.environ.get('MMBATCH_INDEX', '').strip()
    if setting not in ('', '0', '1'):
        raise InputError(f'MMBATCH_INDEX must be 0 (off) or 1 (on), but is {setting!r}.')
    return setting != '0' and os.name == 'posix'


def load_or_build(
    key: object,
    build: Callable[[], Mapping[str, np.ndarray | bytes]],
    files: Sequence[FilePath] = (),
    backend_args: Mapping[str, object] | None = None,
    is_current: Callable[[Arrays], bool] = lambda arrays: True,
) -> Entry:
    """Return the stored result of ``build``. If there is none, one process builds and stores it.

    Args:
        key: A picklable value with all options that affect the result. mmbatch's own code, and the
            versions of Python and NumPy, are added to it.
        build: Returns the arrays, by name. Bytes come back as an array of ``uint8``.
        files: The files that ``build`` reads. Their content is added to the key, but not their
            paths.
        backend_args: MMEngine's options for reading ``files``.
        is_current: For a ``build`` that finds out what else it must read, and notes that in its
            arrays. If this returns False for the stored ones, they are built again and replaced.
    """
    if not is_enabled():
        return Entry(_run(build), None)
    before = _file_versions(files, backend_args)
    # Parsers that open a file as text decode it by the locale.
    setting = _CODE, sys.version, np.__version__, locale.getpreferredencoding(False)
    name = hash_of((key, [content for content, _ in before], setting))

    def build_entry() -> Entry:
        arrays = _run(build)
        with suppress(OSError):
            if _file_versions(files, backend_args) == before and _own_code() == _CODE:
                return Entry(arrays, name)
        return Entry(arrays, None)

    folder = cache_folder() / 'index'
    deadline = time.monotonic() + _WAIT_SECONDS
    fetch = partial(_fetch, name=name, is_current=is_current, deadline=deadline)
    if is_local(folder):
        return fetch(folder, build_entry)
    # If another machine deletes a file on NFS, a process that has mapped it is killed by SIGBUS.
    # So a machine's processes map a local copy.
    return fetch(temporary_folder(), partial(fetch, folder, build_entry))


def cached_value(
    key: object,
    compute: Callable[[], T],
    files: Sequence[FilePath] = (),
    backend_args: Mapping[str, object] | None = None,
) -> T:
    """Return the result of ``compute``, which must be picklable. See ``load_or_build``."""
    entry = load_or_build(key, lambda: {'value': pickle.dumps(compute(), 4)}, files, backend_args)
    return pickle.loads(entry.arrays['value'].data)


def hash_of(value: object) -> str:
    """Return a hash of a picklable value."""
    pickler = pickle.Pickler(buffer := io.BytesIO(), 4)
    pickler.fast = True  # Otherwise the bytes depend on which equal strings are one object.
    pickler.dump(value)
    return hashlib.sha256(buffer.getbuffer()).hexdigest()[:32]


def file_version(path: str) -> tuple[bytes, object]:
    """Return the hash of a local file, and a value that changes whenever the file is written.

    Each process reads the content itself, but only once while that value stays the same.
    """
    with open(path, 'rb', buffering=0) as file:
        status = os.fstat(file.fileno())  # On NFS, only opening a file refreshes its times.
        stamp = status.st_ino, status.st_size, status.st_mtime_ns, status.st_ctime_ns
        if known := _hashes.get((path, stamp)):
            return known, stamp
        is_settled, digest = status.st_ctime_ns < time.time_ns() - SETTLED_NS, hashlib.sha256()
        while chunk := file.read(2**18):
            digest.update(chunk)
    if is_settled and status.st_size >= _LARGE_BYTES:
        _hashes[path, stamp] = digest.digest()
    return digest.digest(), stamp


def _fetch(
    folder: Path,
    build: Callable[[], Entry],
    name: str,
    is_current: Callable[[Arrays], bool],
    deadline: float,
) -> Entry:
    """Return the entry in ``folder``, which is first built and stored if it is missing."""
    path = folder / f'{name}{_SUFFIX}'
    try:
        make_private(folder)
    except OSError as error:
        _warn(folder, error)
        return build()
    if (arrays := _load(path)) is None or not is_current(arrays):
        with _turn_to_build(path, deadline):
            if (arrays := _load(path)) is None or not is_current(arrays):
                entry = build()
                if entry.key is None or not _store(path, entry.arrays):
                    return entry
                arrays = _load(path) or entry.arrays
    return Entry(arrays, name)


def _load(path: Path) -> Arrays | None:
    with suppress(OSError, ValueError), path.open('rb') as file:
        if is_private(os.fstat(file.fileno())):
            with suppress(OSError):
                os.utime(path)  # The files that were used last are kept longest.
            return map_arrays(file) if is_local(path) else read_arrays(file)
    return None


def _store(path: Path, arrays: Arrays) -> bool:
    size = sum(array.nbytes for array in arrays.values())
    try:
        make_private(path.parent)  # It may have been deleted during the build.
        if size > MAX_BYTES:
            raise OSError(f'it would take more than {MAX_BYTES / 1e9:g} GB')
        trim(path.parent, _SUFFIX, MAX_BYTES - size)
        if shutil.disk_usage(path.parent).free < size + min(size * 10, _SPARE_BYTES):
            raise OSError('the disk is nearly full')
        with (
            atomic_write(path, f'{path.name}.{secrets.token_hex(8)}') as temporary,
            open(temporary, 'xb', opener=partial(os.open, mode=0o600)) as file,
        ):
            write_arrays(file, arrays)
    except OSError as error:
        _warn(path.parent, error)
        return False
    return True


@contextmanager
def _turn_to_build(path: Path, deadline: float) -> Iterator[None]:
    """Keep other builders of ``path`` waiting during the block, or first wait for one to end.

    The system frees the lock of a killed process. A process that had to wait doesn't keep the lock:
    if the entry can't be stored, the ranks would otherwise build it one after another.
    """
    lock = FileLock(f'{path}.lock', mode=0o600)
    # Some file systems have no locks. Building twice is safe, as files are written atomically.
    with ExitStack() as held:
        with suppress(OSError, NotImplementedError):
            if _acquire(lock, 0):
                held.callback(lock.release)
            elif _acquire(lock, _QUIET_SECONDS):
                lock.release()
            elif (left := deadline - time.monotonic()) > 0:
                print_log(
                    f'Another process builds the annotation index. Waiting up to {left:.0f} s.',
                    'current',
                )
                if _acquire(lock, left):
                    lock.release()
        yield


def _acquire(lock: FileLock, seconds: float) -> bool:
    try:
        lock.acquire(seconds)
    except Timeout:
        return False
    return True


def _run(build: Callable[[], Mapping[str, np.ndarray | bytes]]) -> Arrays:
    """Call ``build``, and give the memory that it has freed back to the system."""
    collects = gc.isenabled()
    gc.disable()  # With millions of new objects, collections take half of a parser's time.
    try:
        built = build()
    finally:
        if collects:
            gc.enable()
    arrays = {}
    for name, value in built.items():
        array = np.frombuffer(value, np.uint8) if isinstance(value, bytes) else value.view()
        if array.dtype.hasobject:
            raise TypeError(f"The array {name!r} holds Python objects, which can't be mapped.")
        array.flags.writeable = False
        arrays[name] = array
    if malloc_trim := getattr(ctypes.pythonapi, 'malloc_trim', None):  # Only glibc has it.
        malloc_trim(0)
    return arrays


def _file_versions(
    files: Sequence[FilePath], backend_args: Mapping[str, object] | None
) -> list[tuple[bytes, object]]:
    versions: list[tuple[bytes, object]] = []
    for path in [os.fspath(file) for file in files]:
        backend = get_file_backend(path, backend_args=dict(backend_args or {}))
        if type(backend) is LocalBackend:
            versions.append(file_version(path))
        else:
            versions.append((hashlib.sha256(backend.get(path)).digest(), None))
    return versions


def _own_code() -> str:
    paths = filter(Path.is_file, sorted(Path(__file__).parents[1].rglob('*.py')))
    return hash_of([__version__, *map(Path.read_bytes, paths)])


def _warn(folder: Path, error: OSError) -> None:
    if folder not in _warned:
        _warned.add(folder)
        print_log(
            f"The annotation index can't be kept in {folder}: {error.strerror or error}. The run "
            'goes on without it, but starts more slowly and takes more memory. Set '
            'MMBATCH_CACHE_DIR to a folder with free space that only you can write to.',
            'current',
            logging.WARNING,
        )


# This is read now, as mmbatch may be upgraded while this process runs.
_CODE = _own_code()
