"""Writes one checkpoint, whole or not at all."""

import os
from pathlib import Path

from mmengine.fileio import LocalBackend, get_file_backend
from mmengine.runner import Runner

from mmbatch.engine.checkpoint.index import PARTIAL, CheckpointIndex, Entry, commit, digest_of


def write_checkpoint(
    runner: Runner, ledger: CheckpointIndex, path: str, series: str, options: dict[str, object]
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
            CheckpointIndex(
                ledger.work_dir, [*(e for e in ledger.entries if e != entry), entry]
            ).write()
            commit(written, Path(path))
        finally:
            written.unlink(missing_ok=True)
    else:
        # An object store shows a file only once its upload is complete.
        runner.save_checkpoint(folder, name, **options)
        entry = Entry(path, None, series)
        CheckpointIndex(ledger.work_dir, [*others, entry]).write()
    ledger.entries = [*others, entry]
