"""A file in memory that several processes map.

It has no path, so it needs no ``/dev/shm``, and the system frees it when its last process closes it
or is killed. A killed process also releases its lock.
"""

import ctypes
import mmap
import os
import secrets
import sys
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from multiprocessing import reduction
from typing import Any
from weakref import WeakValueDictionary

#: A process that has the file open, its file descriptor there, and the file's unique name.
Address = tuple[int, int, str]
_CLOSE_ON_EXEC = 1
# Closing any descriptor of a file releases the process's lock on it, so each file is opened once.
_OPEN: 'WeakValueDictionary[str, MemoryFile]' = WeakValueDictionary()
# A file lock belongs to a whole process, so it doesn't keep that process's threads apart.
_thread_lock = threading.Lock()


class MemoryFile(mmap.mmap):
    """The mapping of an in-memory file. Only the pages that were used take memory.

    Unless it is ``writable``, only ``write_at`` changes it, so no array that views it can.
    """

    descriptor: int
    name: str
    writable: bool

    @classmethod
    def create(cls, size: int, writable: bool = False) -> 'MemoryFile':
        name = f'mmbatch-images-{secrets.token_hex(8)}'
        # conda's Python is built without os.memfd_create.
        descriptor = ctypes.CDLL(None, use_errno=True).memfd_create(name.encode(), _CLOSE_ON_EXEC)
        if descriptor < 0:
            raise OSError(ctypes.get_errno(), os.strerror(ctypes.get_errno()))
        return _map(descriptor, name, writable, size)

    @classmethod
    def open(cls, pid: int, descriptor: int, name: str) -> 'MemoryFile | None':
        """Open the file at another process's ``address``. Return None if it is out of reach."""
        if (file := _OPEN.get(name)) is not None:
            return file
        link = f'/proc/{pid}/fd/{descriptor}'
        with suppress(OSError):
            # The descriptor may stand for another file by now, so check before and after.
            if name in os.readlink(link):
                own = os.open(link, os.O_RDWR | os.O_NONBLOCK)
                if name in os.readlink(f'/proc/self/fd/{own}'):
                    return _map(own, name, writable=False)
                os.close(own)
        return None

    def __del__(self, close: Callable[[int], None] = os.close) -> None:
        if hasattr(self, 'descriptor'):
            close(self.descriptor)

    def __reduce__(self) -> tuple[Callable[..., 'MemoryFile'], tuple[object, ...]]:
        return _receive, (reduction.DupFd(self.descriptor), self.name, self.writable)

    @property
    def address(self) -> Address:
        return os.getpid(), self.descriptor, self.name

    def write_at(self, offset: int, data: bytes | memoryview) -> bool:
        """Write ``data``. Return False if the system had no memory for all of it."""
        try:
            return os.pwrite(self.descriptor, data, offset) == memoryview(data).nbytes
        except OSError:
            return False

    @contextmanager
    def locked(self, shared: bool = False) -> Iterator[None]:
        """Keep out other threads, and other processes unless both locks are ``shared``.

        Don't take another file's lock inside the block.
        """
        import fcntl  # Windows lacks it.

        with _thread_lock:
            try:
                fcntl.lockf(self.descriptor, fcntl.LOCK_SH if shared else fcntl.LOCK_EX)
                yield
            finally:
                fcntl.lockf(self.descriptor, fcntl.LOCK_UN)


def is_supported() -> bool:
    return sys.platform == 'linux' and hasattr(ctypes.CDLL(None), 'memfd_create')


def _map(descriptor: int, name: str, writable: bool, size: int = 0) -> MemoryFile:
    try:
        if size:
            os.ftruncate(descriptor, size)
        file = MemoryFile(descriptor, 0, access=mmap.ACCESS_WRITE if writable else mmap.ACCESS_READ)
    except OSError:
        os.close(descriptor)
        raise
    file.descriptor, file.name, file.writable = descriptor, name, writable
    with suppress(OSError, AttributeError):
        file.madvise(mmap.MADV_DONTDUMP)  # A core dump would allocate and write every page.
    _OPEN[name] = file
    return file


def _receive(sent: Any, name: str, writable: bool) -> MemoryFile:
    return _map(sent.detach(), name, writable)


def _reset_thread_lock() -> None:
    """The thread that held the lock doesn't exist in a forked process."""
    global _thread_lock
    _thread_lock = threading.Lock()


if sys.platform == 'linux':
    os.register_at_fork(after_in_child=_reset_thread_lock)
