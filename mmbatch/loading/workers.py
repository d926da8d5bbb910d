"""Keeps loader workers alive when the whole job gets a SIGTERM, and counts the usable cores.

Clusters and torchrun signal every process, and a dead worker would end the run before it had saved.
"""

import gc
import multiprocessing
import os
import signal
import sys
import threading
from collections.abc import Callable
from functools import partial
from multiprocessing import queues, resource_tracker
from typing import Any

from torch.utils.data import DataLoader, get_worker_info
from torch.utils.data.dataloader import _BaseDataLoaderIter

from mmbatch.loading.stuck_reads import log_stuck_file
from mmbatch.storage.file_reading import with_retries

_SECONDS_BETWEEN_CHECKS = 1


def shield_workers(loader: object) -> None:
    """Make the workers of a ``DataLoader`` ignore a SIGTERM from any process but their parent.

    They also try a sample again if one of its files can't be read.
    """
    if not (
        isinstance(loader, DataLoader) and loader.num_workers and hasattr(signal, 'sigtimedwait')
    ):
        return
    if not isinstance(loader.worker_init_fn, _WorkerInit):
        loader.worker_init_fn = _WorkerInit(loader.worker_init_fn)
    if type(loader) is DataLoader:
        loader.__class__ = _ShieldedLoader


class _ShieldedLoader(DataLoader[object]):
    """Starts its workers with SIGTERM blocked: a spawned one takes seconds to block it itself."""

    def __iter__(self) -> _BaseDataLoaderIter:
        method = (self.multiprocessing_context or multiprocessing).get_start_method()
        if method == 'forkserver':  # The server would pass the block on to all its children.
            return super().__iter__()
        if method == 'spawn':
            resource_tracker.ensure_running()  # Starting it lifts the block.
        before = signal.pthread_sigmask(signal.SIG_BLOCK, {signal.SIGTERM})
        try:
            return super().__iter__()
        finally:
            signal.pthread_sigmask(signal.SIG_SETMASK, before)


class _WorkerInit:
    def __init__(self, user_init: Callable[[int], None] | None) -> None:
        self._user_init = user_init
        self._parent = os.getpid()

    def __call__(self, worker_id: int) -> None:
        signal.pthread_sigmask(signal.SIG_BLOCK, {signal.SIGTERM})
        threading.Thread(target=self._exit_with_parent, daemon=True).start()
        # By default a batch that can't be sent is dropped, and the training process waits for ever.
        queues.Queue._on_queue_feeder_error = staticmethod(_end_worker)  # type: ignore[attr-defined]
        gc.freeze()  # A collection would make the worker copy every page of objects that it shares.
        if self._user_init is not None:
            self._user_init(worker_id)
        dataset = getattr(get_worker_info(), 'dataset', None)  # This is the worker's own copy.
        if hasattr(dataset, '__dict__') and not hasattr(dataset, '__getitems__'):
            vars(dataset)['__getitems__'] = partial(_load_with_retries, dataset)

    def _exit_with_parent(self) -> None:
        """End the worker when its parent sends SIGTERM, or has died.

        torch's worker notices a dead parent too, but then waits for ever to send its last batch,
        and keeps the image cache in memory.
        """
        # Under the forkserver start method, these are two different processes.
        starter, parent = os.getppid(), multiprocessing.parent_process()
        while os.getppid() == starter and (parent is None or parent.is_alive()):
            received = signal.sigtimedwait({signal.SIGTERM}, _SECONDS_BETWEEN_CHECKS)
            # After the process was suspended, Python may return a result with no signal in it.
            if received and (received.si_signo, received.si_pid) == (signal.SIGTERM, self._parent):
                break
        try:
            log_stuck_file()
        finally:
            os._exit(0)


def _load_with_retries(dataset: Any, indices: list[Any]) -> list[object]:
    return [with_retries(partial(dataset.__getitem__, index)) for index in indices]


def _end_worker(error: Exception, batch: object) -> None:
    print(f"A loader worker can't send its batch: {error}", file=sys.stderr, flush=True)
    os._exit(1)


def usable_cores() -> int:
    return len(os.sched_getaffinity(0)) if hasattr(os, 'sched_getaffinity') else os.cpu_count() or 1
