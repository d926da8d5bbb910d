"""Helpers that run a piece of work on one rank, and give its result or error to all ranks."""

from collections.abc import Callable
from typing import TypeVar, cast

from mmengine import dist
from torch import distributed

from mmbatch.errors import InputError
from mmbatch.hosts.private_names import require_private_names

T = TypeVar('T')


class StorageError(InputError, OSError):
    """A checkpoint can't be written or read, as on a full disk."""


def from_rank_0(value: T) -> T:
    """Return rank 0's ``value`` on every rank. All ranks must call this."""
    shared = [value]
    dist.broadcast_object_list(shared)
    return shared[0]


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
