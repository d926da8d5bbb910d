"""Lets ranks exchange values on the host, and share out work.

Values go through the process group's key-value store, and not through its collective calls. On an
accelerator, those wait for the device and take its memory, and HCCL has no ``gather``. A second
group on gloo would need a connection between each pair of machines, which many clusters don't
allow. Every rank has reached the store before, because the group was opened through it.
"""

import pickle
import secrets
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import TypeVar, cast
from weakref import WeakKeyDictionary

import torch
from mmengine import dist
from torch import distributed

from mmbatch.errors import InputError
from mmbatch.hosts.private_names import require_private_names

T = TypeVar('T')
#: torch's store drops a connection that sends more than 8 MB at once.
_PART_BYTES = 2**20


class StorageError(InputError, OSError):
    """A checkpoint can't be written or read, as on a full disk."""


def from_rank_0(value: T) -> T:
    """Return rank 0's ``value`` on every rank. All ranks must call this."""
    ranks = _ranks()
    return ranks.exchange(value, 1, ranks.size)[0] if ranks else value


def gather_object(value: T) -> list[T]:
    """Return every rank's ``value`` on rank 0, and [] elsewhere. All ranks must call this."""
    ranks = _ranks()
    return ranks.exchange(value, ranks.size, 1) if ranks else [value]


def all_gather_object(value: T) -> list[T]:
    """Return every rank's ``value`` on every rank. All ranks must call this."""
    # Rank 0 passes the list on. Otherwise each rank would send a request for each other rank.
    return from_rank_0(gather_object(value))


def barrier() -> None:
    """Wait until all ranks have called this."""
    if ranks := _ranks():
        ranks.exchange(None, 0, 0)


def any_rank(flags: Sequence[bool]) -> list[bool]:
    """Return for each flag whether it is set on any rank. All ranks must call this.

    It is quick enough for every step, because rank 0 doesn't wait until the others have the result.
    So rank 0, which may serve the store, must not exit before another call of this module.
    """
    if (ranks := _ranks()) is None:
        return list(flags)
    # One sum of 63 bits counts the ranks, and several flags beside them.
    bits = ranks.size.bit_length()
    at_once, found = 63 // bits - 1, []
    for start in range(0, len(flags), at_once):
        some = flags[start : start + at_once]
        total = ranks.sum(sum(flag << bits * place for place, flag in enumerate(some)))
        found += [(total >> bits * place) % 2**bits > 0 for place in range(len(some))]
    return found


def on_rank_0(action: Callable[[], T], failure: str = '{}.') -> T:
    """Call ``action`` on rank 0, and return its result or raise its error on every rank.

    Args:
        failure: The message for an error from the system, with ``{}`` where the reason goes.
    """
    result, error = None, None
    cause: BaseException | None = None
    if dist.is_main_process():
        try:
            result = action()
        except InputError as refusal:
            error, cause = refusal, refusal.__cause__
        except OSError as fault:
            message = failure.replace('{}', fault.strerror or str(fault), 1)
            error, cause = StorageError(message), fault
        except Exception as bug:
            from_rank_0((None, InputError(f'Rank 0 has failed: {bug!r}')))
            raise
    result, error = from_rank_0((result, error))
    if error is not None:
        raise error from cause
    return cast(T, result)


def group_store() -> 'distributed.Store | None':
    """Return the process group's key-value store, or None if there is no group yet."""
    if distributed.is_available() and distributed.is_initialized():
        require_private_names('sharing a seed')
        return distributed.distributed_c10d._get_default_store()
    return None


def map_over_ranks(name: str, count: int, work: Callable[[int], bytes]) -> list[bytes]:
    """Return ``work(0)`` to ``work(count - 1)``, with the calls shared out among the ranks.

    Each call is made by the first rank that is free. Every rank gets the same results.

    Args:
        name: The job's name. It must be the same on all ranks, and differ from other jobs' names.
    """
    if (store := group_store()) is None:
        return [work(part) for part in range(count)]
    keys = [f'mmbatch/{name}/{part}' for part in range(count)]

    def finish(part: int) -> None:
        store.compare_set(keys[part], '', work(part))  # type: ignore[arg-type]
        store.add(f'{keys[part]}/done', 1)

    while (part := store.add(f'mmbatch/{name}/taken', 1) - 1) < count:
        finish(part)
    # The rank that took a part may be slow, or may have failed.
    for part, key in enumerate(keys):
        if not store.add(f'{key}/done', 0):
            finish(part)
    return [store.get(key) for key in keys]


class Ranks:
    """One rank's connection to the others. All ranks must make the same calls in the same order.

    Args:
        store: A store whose keys nothing else uses.
        on_gloo: Whether to wait in the process group, which notices at once that a rank has died.
    """

    def __init__(self, store: 'distributed.Store', rank: int, size: int, on_gloo: bool) -> None:
        self.rank, self.size = rank, size
        self._store, self._on_gloo = store, on_gloo
        self._sums = self._exchanges = 0

    def sum(self, number: int) -> int:
        """Wait for all ranks, and return the sum of their numbers, which must not be negative."""
        if self._on_gloo:
            distributed.all_reduce(summed := torch.tensor(number, device='cpu'))
            return int(summed)
        previous, key = f'sum/{self._sums}', f'sum/{self._sums + 1}'
        self._sums += 1
        with self._explained():
            counter = self._store.add(key, number * (self.size + 1) + 1)
            total, arrived = divmod(counter, self.size + 1)
            if arrived < self.size:
                return int(self._wait_for(f'{key}/total'))
            self._store.set(f'{key}/total', str(total))
            self._delete(previous, f'{previous}/total')
        return total

    def exchange(self, value: T, senders: int, receivers: int) -> list[T]:
        """Give the values of the first ``senders`` ranks to the first ``receivers`` ranks."""
        self._exchanges += 1
        key = f'exchange/{self._exchanges}'
        # A value that only rank 0 wants and has need not travel.
        sent = range(receivers == 1, senders)
        data = pickle.dumps(value) if self.rank in sent else b''
        with self._explained():
            starts = range(0, len(data), _PART_BYTES)
            for number, start in enumerate(starts):
                part = bytes([start == starts[-1]]) + data[start : start + _PART_BYTES]
                self._store.set(f'{key}/{self.rank}/{number}', part)  # type: ignore[arg-type]
        self.sum(0)
        with self._explained():
            parts = {r: self._parts(f'{key}/{r}') for r in sent if self.rank < receivers}
            self._let_rank_0_leave_last(key)
            if self.rank == 0:
                self._delete(*(name for named in parts.values() for name in named))
        return [
            value if rank == self.rank else pickle.loads(b''.join(parts[rank].values()))
            for rank in range(senders if self.rank < receivers else 0)
        ]

    def _parts(self, key: str) -> dict[str, bytes]:
        """Read one rank's value. The first byte of each part says whether it is the last."""
        parts: dict[str, bytes] = {}
        while True:
            part = self._wait_for(name := f'{key}/{len(parts)}')
            parts[name] = part[1:]
            if part[0]:
                return parts

    def _let_rank_0_leave_last(self, key: str) -> None:
        """Rank 0 removes the values, and the store may end with its process."""
        if self._on_gloo:
            self.sum(0)
            return
        if self._store.add(key, 1) == self.size:
            self._store.set(f'{key}/done', '1')
        if self.rank == 0:
            self._wait_for(f'{key}/done')
            self._delete(key, f'{key}/done')

    def _wait_for(self, key: str) -> bytes:
        timeout = self._store.timeout  # type: ignore[attr-defined]
        deadline = time.monotonic() + timeout.total_seconds()
        while True:
            try:
                return self._store.get(key)
            except RuntimeError as error:
                # torch 2.1 takes any signal for a timeout, SIGTERM among them.
                if 'Socket Timeout' not in str(error) or time.monotonic() >= deadline:
                    raise

    def _delete(self, *keys: str) -> None:
        for key in keys:
            self._store.delete_key(key)

    @contextmanager
    def _explained(self) -> Iterator[None]:
        try:
            yield
        except RuntimeError as error:
            reason = str(error).partition('\n')[0]
            raise InputError(
                f'Rank {self.rank} has lost the other ranks. One of them has ended, and its log '
                'says why, or it has taken longer than env_cfg.dist_cfg.timeout allows. torch '
                f'says: {reason}'
            ) from error


_connections: 'WeakKeyDictionary[object, Ranks]' = WeakKeyDictionary()


def _ranks() -> Ranks | None:
    """Return the connection to the other ranks, if there are any. The first call opens it."""
    if (store := group_store()) is None or (size := distributed.get_world_size()) == 1:
        return None
    if (group := distributed.group.WORLD) not in _connections:
        # torchrun keeps the store when it restarts the ranks, so each start needs keys of its own.
        token = torch.tensor([secrets.randbits(31)], dtype=torch.int32, device='cpu')
        dist.broadcast(token)
        own = distributed.PrefixStore(f'mmbatch/{int(token)}', _connect_again(store))
        on_gloo = distributed.get_backend() == 'gloo'
        _connections[group] = Ranks(own, distributed.get_rank(), size, on_gloo)
    return _connections[group]


def _connect_again(store: 'distributed.Store') -> 'distributed.Store':
    """Open a second connection, because a wait keeps all other threads from using the first."""
    while isinstance(store, distributed.PrefixStore):
        store = store.underlying_store
    if not isinstance(store, distributed.TCPStore):
        return store
    return distributed.TCPStore(store.host, store.port, timeout=store.timeout)  # type: ignore[attr-defined]
