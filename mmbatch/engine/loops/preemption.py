"""Stops all ranks at the same step when any of them gets SIGTERM, or can't load its batch."""

import os
import secrets
import signal
import socket
import threading
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from multiprocessing import Process
from types import FrameType

from mmengine import dist

from mmbatch.distributed import any_rank, barrier, from_rank_0, group_store
from mmbatch.errors import InputError
from mmbatch.loading.stuck_reads import log_stuck_file, main_frame, waiting_for_batch

EXIT_STATUS = 128 + signal.SIGTERM
#: After SIGTERM, a run waits this many seconds for a batch. torchrun kills it after 30.
PATIENCE = 5.0
#: The same in validation. The run can't save there, so it gives up later.
VALIDATION_PATIENCE = 20.0
# The SIGTERM handlers that ``Preemption.listening`` has replaced.
_previous_handlers: list[Callable[[int, FrameType | None], object] | int] = []


def _restore_in_child() -> None:
    # A metric's multiprocessing.Pool ends its processes with SIGTERM, and waits until they have.
    if _previous_handlers:
        signal.signal(signal.SIGTERM, _previous_handlers[0])
        signal.set_wakeup_fd(-1)
        _previous_handlers.clear()


if hasattr(os, 'register_at_fork'):
    os.register_at_fork(after_in_child=_restore_in_child)


class BatchAbandoned(SystemExit):
    """Ends the wait for a batch that has not come, some seconds after SIGTERM."""


class Preemption:
    """Lets the ranks agree on when to stop, and on when to share their damaged files.

    Ranks get the signal at different moments, or only one gets it. So they vote before every step.
    The vote is held on the host, while the device may still work on the previous step.
    """

    def __init__(self) -> None:
        self._signalled = self._is_loading = False
        self._abandoned: FrameType | None = None
        self._result, self._voted_at = (False, False), time.monotonic()

    @contextmanager
    def listening(self) -> Iterator[None]:
        if threading.current_thread() is not threading.main_thread():
            yield
            return
        _previous_handlers.append(signal.signal(signal.SIGTERM, self._on_sigterm) or signal.SIG_DFL)
        try:
            with self._watching():
                yield
        finally:
            signal.signal(signal.SIGTERM, _previous_handlers.pop())

    def begin_loading(self) -> None:
        """Note that the next wait for a batch is for a training batch."""
        self._is_loading = True

    def begin_step(self, has_new_damage: bool, has_failed: bool, has_batch: bool) -> bool:
        """Vote, and return whether any rank has failed to load its batch.

        The ranks wait for each other here. One that began the step could no longer save.

        Args:
            has_new_damage: Whether this rank's batch had a new damaged file.
            has_batch: False if this rank has failed, or is at the end of its epoch.
        """
        self._is_loading = False
        votes = [self._signalled, has_new_damage, has_failed, has_batch, not has_batch]
        must_stop, has_new_damage, has_failed, some_go_on, some_are_done = any_rank(votes)
        self._result, self._voted_at = (has_new_damage, must_stop), time.monotonic()
        if some_go_on and some_are_done and not has_failed:
            barrier()
            raise InputError(
                'The train loader has more batches on some ranks than on others, so the ranks '
                'would wait for each other for ever. Give the sampler round_up=True and the batch '
                'sampler drop_last=False, or use mmbatch.MultiSourceSampler.'
            )
        return has_failed

    def end_step(self) -> tuple[bool, bool]:
        """Return whether any rank met a new damaged file, and whether the run must stop."""
        has_new_damage, must_stop = self._result
        return has_new_damage, self._signalled if dist.get_world_size() == 1 else must_stop

    def _on_sigterm(self, _: int, frame: FrameType | None) -> None:
        self._signalled = True
        if self._abandoned is not None and waiting_for_batch(frame) is self._abandoned:
            self._abandoned = None
            raise BatchAbandoned(EXIT_STATUS)

    @contextmanager
    def _watching(self) -> Iterator[None]:
        """Run ``_watch`` in a thread. Python runs no handler while the main thread is in C code."""
        if not hasattr(signal, 'pthread_kill'):
            yield
            return
        # torchrun keeps the store when it restarts the ranks, so each run needs a key of its own.
        key = f'mmbatch/SIGTERM/{from_rank_0(secrets.token_hex(8))}'
        signals, sender = socket.socketpair()
        signals.setblocking(False)
        sender.setblocking(False)
        previous = signal.set_wakeup_fd(sender.fileno(), warn_on_full_buffer=False)
        done = threading.Event()
        thread = threading.Thread(target=self._watch, args=(signals, key, done), daemon=True)
        thread.start()
        try:
            yield
        finally:
            signal.set_wakeup_fd(previous)
            done.set()
            thread.join()
            signals.close()
            sender.close()

    def _watch(self, signals: socket.socket, key: str, done: threading.Event) -> None:
        """After SIGTERM to any rank, abandon a batch that does not come."""
        signal.pthread_sigmask(signal.SIG_BLOCK, {signal.SIGTERM})
        while not (done.wait(PATIENCE / 10) or _has_sigterm(signals)):
            if time.monotonic() - self._voted_at > PATIENCE and _add(key, 0):
                break
        if not done.is_set():
            _add(key, 1)
        waiting, since = None, 0.0
        while not done.wait(PATIENCE / 10):
            patience = PATIENCE if self._is_loading else VALIDATION_PATIENCE
            if (now_waiting := waiting_for_batch(main_frame())) is not waiting:
                waiting, since = now_waiting, time.monotonic()
            elif waiting is not None and time.monotonic() - since > patience:
                self._abandon(waiting, done)

    def _abandon(self, waiting: FrameType, done: threading.Event) -> None:
        workers: Sequence[Process] = getattr(waiting.f_locals['self'], '_workers', ())
        if not workers:
            log_stuck_file()
        self._abandoned = waiting
        signal.pthread_kill(threading.main_thread().ident or 0, signal.SIGTERM)
        deadline = time.monotonic() + PATIENCE
        while waiting_for_batch(main_frame()) is waiting and not done.wait(PATIENCE / 100):
            if time.monotonic() > deadline:  # Some reads can't be interrupted, as on NFS.
                os._exit(EXIT_STATUS)
        if self._abandoned is None:
            for worker in workers:
                worker.terminate()  # It logs its file. torch would wait 5 s for each worker.
        self._abandoned = None


def _has_sigterm(signals: socket.socket) -> bool:
    with suppress(BlockingIOError):
        if signal.SIGTERM in signals.recv(4096):
            return True
    # The signal stays pending while the main thread is in a read that can't be interrupted.
    return signal.SIGTERM in signal.sigpending()


def _add(key: str, amount: int) -> int:
    """Add to a counter that the ranks share, and return its value."""
    with suppress(RuntimeError):  # The store may have ended with rank 0.
        if (store := group_store()) is not None:
            return store.add(key, amount)
    return 0
