"""Writes a file whole or not at all."""

import os
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path


@contextmanager
def atomic_write(path: Path, temporary_name: str) -> Iterator[Path]:
    """Yield a temporary path to write to, and rename that file to ``path`` when the block ends.

    A reader sees the old file or the new one, even after a kill or a power cut.

    Args:
        path: The file to write. Its folder is created if it is missing.
        temporary_name: The name of the temporary file, which lies beside ``path``. Processes that
            write at the same time need different names. With a fixed name, the next run
            overwrites the file that a killed run left.
    """
    temporary = path.with_name(temporary_name)
    path.parent.mkdir(parents=True, exist_ok=True)
    try:
        yield temporary
        with temporary.open('r+b') as file:
            os.fsync(file.fileno())
        temporary.replace(path)
    finally:
        temporary.unlink(missing_ok=True)
