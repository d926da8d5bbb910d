"""Keeps a second job out of a folder, with a POSIX record lock on a file in it.

The system frees such a lock when its process ends in any way, and a forked worker never holds it.
filelock is not used here. Its older releases leave the lock with forked workers. On a file system
without locks, its newer ones lock by a file's existence, which outlasts a kill.
"""

import errno
import os
import socket
import sys
import tempfile
import time
from contextlib import suppress
from pathlib import Path
from weakref import WeakValueDictionary

from mmbatch.errors import InputError
from mmbatch.terminal import echo

_FILE = '.lock'
_STOPPING = ' (stopping)'
#: The longest wait for a job that is saving its last checkpoint. The other ranks wait in a
#: collective call meanwhile, which NCCL gives up after ten minutes.
_WAIT_SECONDS = 300
#: This process's locks. A process loses a lock when it closes any handle of the file, so all who
#: lock one folder share one handle.
_held: 'WeakValueDictionary[tuple[int, int, int], FolderLock]' = WeakValueDictionary()


class FolderLock:
    """The lock of a folder. It is released when nothing refers to this object."""

    def __init__(self, descriptor: int) -> None:
        self._descriptor = descriptor

    def __del__(self) -> None:
        with suppress(OSError):
            os.close(self._descriptor)

    def name_holder(self, is_stopping: bool = False) -> None:
        """Write who holds the lock. Another job waits for one that is stopping."""
        text = f'process {os.getpid()} on {socket.gethostname()}{_STOPPING * is_stopping}'
        with suppress(OSError):
            os.ftruncate(self._descriptor, os.pwrite(self._descriptor, text.encode(), 0))
            os.fsync(self._descriptor)


def lock_folder(folder: str) -> FolderLock | None:
    """Create a folder and lock it. Return None if its file system can't lock.

    Raises:
        InputError: Another process holds the lock.
        OSError: The folder can't be written to.
    """
    path = Path(folder, _FILE)
    path.parent.mkdir(parents=True, exist_ok=True)
    if sys.platform == 'win32':
        return None
    if lock := _held.get(_identity(path)):
        lock.name_holder()
        return lock
    wait_for_stopping_holder(folder)
    tempfile.TemporaryFile(dir=folder).close()
    try:
        descriptor = os.open(path, os.O_RDWR | os.O_CREAT | os.O_NOFOLLOW, 0o666)
    except PermissionError:  # The file is another user's.
        _refuse_if_held(path)
        return None
    lock = FolderLock(descriptor)
    try:
        os.lockf(descriptor, os.F_TLOCK, 0)
    except OSError:
        _refuse_if_held(path)
        return None
    with suppress(OSError):  # Whoever may write to the folder may lock it next.
        os.fchmod(descriptor, path.parent.stat().st_mode & 0o666)
    lock.name_holder()
    _held[_identity(path)] = lock
    return lock


def is_locked(folder: str | Path) -> bool:
    """Return whether another process holds the folder's lock."""
    return bool(_holder(Path(folder, _FILE)))


def wait_for_stopping_holder(folder: str | Path) -> None:
    """Wait while the folder's job saves its last checkpoint, as when it has been requeued."""
    path, deadline = Path(folder, _FILE), time.monotonic() + _WAIT_SECONDS
    if (holder := _holder(path)).endswith(_STOPPING):
        echo(f'Waiting for {holder} to save its last checkpoint.', file=sys.stderr)
    while _holder(path).endswith(_STOPPING) and time.monotonic() < deadline:
        time.sleep(0.1)


def _refuse_if_held(path: Path) -> None:
    if holder := _holder(path):
        raise InputError(
            f'Another job is training in {path.parent}: {holder}. Give this one another '
            '--work-dir, or stop that job first.'
        )


def _holder(path: Path) -> str:
    """Describe the other process that holds the lock, or return '' if none does."""
    if sys.platform == 'win32' or _identity(path) in _held:
        return ''
    with suppress(OSError), path.open(errors='replace') as file:
        try:
            os.lockf(file.fileno(), os.F_TEST, 0)
        except OSError as error:
            if error.errno in (errno.EACCES, errno.EAGAIN):
                return file.read(200) or 'an unknown process'
    return ''


def _identity(path: Path) -> tuple[int, int, int]:
    with suppress(OSError):
        status = path.stat()
        return os.getpid(), status.st_dev, status.st_ino
    return 0, 0, 0
