"""Threads that read the next samples' image files, while the storage is slow.

The caller times its own requests. On a local disk they are fast, and no thread is ever started.
A thread makes one attempt at a file. If that fails, the caller reads the file as it would have.
"""

import atexit
import hashlib
import os
import threading
from collections.abc import Iterable
from contextlib import suppress
from dataclasses import dataclass

import torch

from mmbatch.storage.cached_images import ImageFile, ImageLoader
from mmbatch.storage.image_cache import ImageCache

#: The number of threads in a process that loads samples. With 0, nothing is read ahead.
THREADS = 8
#: No new read begins while this many bytes wait to be used.
MAX_BYTES = 32 * 2**20
#: The storage counts as slow when this many of the last requests have each waited this long.
_SLOW_REQUESTS, _LAST_REQUESTS, SLOW_SECONDS = 3, 32, 0.001
#: It then counts as slow for this many images, and is timed again. A thread can't time it, as
#: that also waits for Python's interpreter lock.
_SLOW_IMAGES = 4096
#: At a fork and at exit, the reads that are under way get this long to end.
_WAIT_SECONDS = 5
_STAMP_SLOTS = 2**15
#: The instances whose threads are running.
_running: set['ReadAhead'] = set()


class RecentStamps:
    """The stamps of the files that a rank's workers have opened lately, in shared memory.

    With these, a partner from the last few steps is found in the cache with no ``stat``.
    """

    def __init__(self, is_shared: bool) -> None:
        table = torch.zeros(2 * _STAMP_SLOTS, dtype=torch.int64, device='cpu')
        self._table = table.share_memory_() if is_shared else table

    def view(self) -> memoryview:
        return self._table.numpy().data.cast('B').cast('Q')


@dataclass
class _Job:
    file: ImageFile
    uses: int = 0
    size: int = 0
    is_done: bool = False


class ReadAhead:
    """Reads ahead for one process, in one pass over a loader. Call ``close`` at its end.

    Args:
        name: Tells this pass's stamps from those of earlier passes.
        stamps: Given if the pipeline takes its partners from the last few steps. The threads then
            also decode into the cache, where the other workers look for their partners.
    """

    def __init__(self, cache: ImageCache | None, name: str, stamps: RecentStamps | None) -> None:
        self._cache, self._name, self._stamps = cache, name, stamps.view() if stamps else None
        self._slow_history = self._slow_images_left = 0
        self._changed = threading.Condition()
        self._jobs: dict[str, _Job] = {}
        self._queued: dict[str, _Job] = {}
        self._threads: list[threading.Thread] = []
        self._held_bytes = self._busy_threads = 0
        self._is_paused = self._is_closed = False

    @property
    def is_active(self) -> bool:
        """Whether ``expect`` has anything to do."""
        return self._slow_images_left > 0 or bool(self._jobs)

    def expect(self, files: Iterable[tuple[str, ImageLoader]]) -> None:
        """Say which files come next, in their order. Those of earlier calls are dropped."""
        files = list(files)
        with self._changed:
            for job in self._jobs.values():
                job.uses = 0
            for path, loader in files:
                if path not in self._jobs and self._slow_images_left > 0:
                    job = _Job(ImageFile(path, loader, self._cache))
                    self._jobs[path] = self._queued[path] = job
                if path in self._jobs:
                    self._jobs[path].uses += 1
            for path in [path for path, job in self._jobs.items() if not job.uses]:
                self._drop(path)
            with suppress(RuntimeError):  # The system may allow no more threads.
                while len(self._threads) < min(THREADS, len(self._queued)):
                    # A daemon, so that a read that never returns can't keep the process alive.
                    thread = threading.Thread(target=self._work, name='read-ahead', daemon=True)
                    thread.start()
                    self._threads.append(thread)
                    _running.add(self)
            self._changed.notify_all()

    def hand_over(self, file: ImageFile, is_partner: bool) -> None:
        """Give ``file`` what is known of it: its stamp, and its bytes if they have been read."""
        file.on_request = self._note_request
        self._slow_images_left -= 1
        job = self._take(file.path, is_partner) if file.path in self._jobs else None
        if job is not None and job.file.loader.backend == file.loader.backend:
            file.stamp, file.data = job.file.stamp, job.file.data
        if self._stamps is not None:
            self._share_stamp(file, is_partner)

    def close(self) -> None:
        """Drop all bytes. Each thread ends when its present read does."""
        with self._changed:
            self._is_closed, self._slow_images_left = True, 0
            for path in list(self._jobs):
                self._drop(path)
            self._changed.notify_all()

    def _note_request(self, seconds: float) -> None:
        history = (self._slow_history << 1 | (seconds > SLOW_SECONDS)) % 2**_LAST_REQUESTS
        if history.bit_count() >= _SLOW_REQUESTS and THREADS:
            history, self._slow_images_left = 0, _SLOW_IMAGES
        self._slow_history = history

    def _take(self, path: str, is_partner: bool) -> _Job | None:
        """Wait for the file's job. If no thread has begun it, cancel it and return None."""
        with self._changed:
            job = self._jobs[path]
            while not job.is_done and path not in self._queued:
                self._changed.wait()
            job.uses -= not is_partner
            if not (job.uses and job.is_done):
                self._drop(path)
            return job if job.is_done else None

    def _drop(self, path: str) -> None:
        self._queued.pop(path, None)
        was_full = self._held_bytes >= MAX_BYTES
        self._held_bytes -= self._jobs.pop(path).size
        if was_full:
            self._changed.notify_all()

    def _work(self) -> None:
        while self._do_next_job():
            pass

    def _do_next_job(self) -> bool:
        with self._changed:
            while self._is_paused or not self._queued or self._held_bytes >= MAX_BYTES:
                if self._is_closed:
                    self._threads.remove(threading.current_thread())
                    if not self._threads:
                        _running.discard(self)
                    return False
                self._changed.wait()
            job = self._queued.pop(next(iter(self._queued)))
            self._busy_threads += 1
        try:
            with suppress(Exception):
                self._fetch(job.file)
        finally:
            with self._changed:
                job.is_done = True
                self._busy_threads -= 1
                if self._jobs.get(job.file.path) is job:
                    job.size = len(job.file.data or b'')
                    self._held_bytes += job.size
                self._changed.notify_all()
        return True

    def _fetch(self, file: ImageFile) -> None:
        is_cached = file.is_cached()
        if not is_cached or file.loader.reads_header:
            file.read()
        if self._stamps is not None:
            self._share_stamp(file, is_partner=False)
            if not is_cached and self._cache is not None and (key := file.key()):
                self._cache.get(key, file.decode)

    def _share_stamp(self, file: ImageFile, is_partner: bool) -> None:
        """Put the stamp of a sample's own image in the table, or take a partner's from there.

        A slot holds the stamp, and its XOR with a hash of the path. So no lock is needed: a slot
        that is half written matches no path.
        """
        assert self._stamps is not None
        name = ascii((self._name, file.path)).encode()
        tag = int.from_bytes(hashlib.blake2b(name, digest_size=8).digest(), 'little')
        slot = 2 * (tag % _STAMP_SLOTS)
        stamp, check = self._stamps[slot], self._stamps[slot + 1]
        if is_partner:
            if file.stamp is None and file.data is None and stamp ^ check == tag:
                file.stamp = stamp
        elif file.key() and file.stamp is not None:
            self._stamps[slot], self._stamps[slot + 1] = file.stamp, file.stamp ^ tag

    def _pause(self) -> None:
        self._changed.acquire()
        self._is_paused = True
        self._changed.wait_for(lambda: not self._busy_threads, _WAIT_SECONDS)

    def _resume(self) -> None:
        self._is_paused = False
        self._changed.notify_all()
        self._changed.release()


_paused = threading.local()


def _before_fork() -> None:
    """Let the present reads end. A lock that one of them held would stay locked in the child."""
    _paused.readers = list(_running)
    for reader in _paused.readers:
        reader._pause()


def _after_fork() -> None:
    for reader in vars(_paused).pop('readers'):
        reader._resume()


def _after_fork_in_child() -> None:
    """The child has none of the threads, so it must not wait for their jobs."""
    for reader in vars(_paused).pop('readers'):
        reader._changed = threading.Condition()
        reader.close()
    _running.clear()


@atexit.register
def _at_exit() -> None:
    """Let the present reads end. Python aborts if it exits while a thread is in OpenCV."""
    for reader in list(_running):
        reader.close()
        reader._pause()
        reader._resume()


if hasattr(os, 'register_at_fork'):
    os.register_at_fork(
        before=_before_fork, after_in_parent=_after_fork, after_in_child=_after_fork_in_child
    )
