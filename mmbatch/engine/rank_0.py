"""Work that rank 0 does for all ranks, which then go on or fail together."""

from collections.abc import Callable
from typing import TypeVar, cast

from mmengine import dist

from mmbatch.errors import InputError

T = TypeVar('T')


class StorageError(InputError, OSError):
    """A checkpoint can't be written or read, as on a full disk."""


def from_rank_0(value: T) -> T:
    """Rank 0's ``value``. All ranks must call this."""
    shared = [value]
    dist.broadcast_object_list(shared)
    return shared[0]


def on_rank_0(action: Callable[[], T], failure: str = '{}.') -> T:
    """Rank 0 acts, and every rank gets its result or an error.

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
            told = failure.replace('{}', fault.strerror or str(fault), 1)
            error, cause = StorageError(told), fault
        except Exception as bug:
            from_rank_0((None, InputError(f'Rank 0 has failed: {bug!r}')))
            raise
    result, error = from_rank_0((result, error))
    if error is not None:
        raise error from cause
    return cast(T, result)
