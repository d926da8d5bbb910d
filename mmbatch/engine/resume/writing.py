"""Writes one checkpoint, whole or not at all. All ranks take part, and fail together."""

import os
from collections.abc import Callable
from pathlib import Path
from typing import TypeVar

from mmengine import dist
from mmengine.fileio import LocalBackend, get_file_backend
from mmengine.runner import Runner

from mmbatch.engine.resume.ledger import PARTIAL, Entry, Ledger, commit, digest_of
from mmbatch.errors import InputError

T = TypeVar('T')


class StorageError(InputError, OSError):
    """A checkpoint can't be written or read, as on a full disk."""


def on_rank_0(action: Callable[[], T], failure: str) -> T:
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
            dist.broadcast_object_list([None, InputError(f'Rank 0 has failed: {bug!r}')])
            raise
    shared = [result, error]
    dist.broadcast_object_list(shared)
    if isinstance(shared[1], InputError):
        raise shared[1] from cause
    return shared[0]  # type: ignore[return-value]


def write_checkpoint(
    runner: Runner, ledger: Ledger, path: str, series: str, options: dict[str, object]
) -> None:
    """Save on this rank, and list the file. ``options`` are those of ``Runner.save_checkpoint``."""
    folder, name = os.path.split(path)
    others = [entry for entry in ledger.entries if entry.path != path]
    if isinstance(get_file_backend(folder, backend_args=options.get('backend_args')), LocalBackend):
        written = Path(folder, PARTIAL)
        try:
            runner.save_checkpoint(folder, PARTIAL, **options)
            entry = Entry(path, digest_of(written), series)
            # Listed first, so that whichever file a kill leaves at the path is known.
            Ledger(ledger.work_dir, [*(e for e in ledger.entries if e != entry), entry]).write()
            commit(written, Path(path))
        finally:
            written.unlink(missing_ok=True)
    else:
        # An object store shows a file only once its upload is complete.
        runner.save_checkpoint(folder, name, **options)
        entry = Entry(path, None, series)
        Ledger(ledger.work_dir, [*others, entry]).write()
    ledger.entries = [*others, entry]
