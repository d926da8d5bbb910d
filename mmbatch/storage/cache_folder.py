"""Finds the folders in which mmbatch keeps what it can compute again, and bounds their size."""

import os
import re
import tempfile
import time
from contextlib import suppress
from pathlib import Path

#: File systems on which an open file stays readable after it is deleted, by whichever process.
_LOCAL_FILE_SYSTEMS = {
    'bcachefs', 'btrfs', 'ecryptfs', 'ext2', 'ext3', 'ext4', 'f2fs', 'overlay', 'ramfs', 'tmpfs',
    'xfs', 'zfs',
}  # fmt: skip
_MOUNTS = Path('/proc/self/mounts')
#: A smaller file counts as this large, which bounds the number of files too.
_LEAST_BYTES = 10**6
_ABANDONED_SECONDS = 3600


def cache_folder() -> Path:
    """Return the user's cache folder for mmbatch. It may not exist yet."""
    if chosen := os.environ.get('MMBATCH_CACHE_DIR'):
        return Path(os.path.expanduser(chosen))
    return Path(os.environ.get('XDG_CACHE_HOME') or os.path.expanduser('~/.cache'), 'mmbatch')


def temporary_folder() -> Path:
    """Return the user's folder among this machine's temporary files. It may not exist yet."""
    return Path(tempfile.gettempdir(), f'mmbatch-index-{os.geteuid()}')


def make_private(folder: Path) -> None:
    """Create the folder if it is missing, and close it to other users, or raise ``OSError``."""
    folder.mkdir(0o700, parents=True, exist_ok=True)
    if {folder.lstat().st_uid, folder.stat().st_uid} != {os.geteuid()}:
        raise PermissionError('it belongs to another user')
    if not is_private(folder.stat()):
        folder.chmod(0o700)
    if not is_private(folder.stat()):  # Some file systems ignore modes.
        raise PermissionError('other users can write to it')


def is_private(status: os.stat_result) -> bool:
    """Return whether only the present user can write to a file or folder."""
    return status.st_uid == os.geteuid() and not status.st_mode & 0o022


def is_local(folder: Path) -> bool:
    """Return whether the folder is on a disk of this machine, and not on NFS or the like."""
    if not _MOUNTS.exists():  # Only Linux lists its mounts there.
        return True
    kinds = {}
    for line in _MOUNTS.read_bytes().splitlines():
        _, point, kind = line.split()[:3]
        point = re.sub(rb'\\(\d{3})', lambda octal: bytes([int(octal[1], 8)]), point)
        kinds[Path(os.fsdecode(point))] = kind.decode()
    folder = folder.resolve()
    mounted = (kinds[path] for path in (folder, *folder.parents) if path in kinds)
    return next(mounted, None) in _LOCAL_FILE_SYSTEMS


def trim(folder: Path, suffix: str, max_bytes: int) -> None:
    """Delete the least recently used ``suffix`` files, until the rest fit in ``max_bytes``.

    The old locks and temporary files of killed processes are deleted too. Their names continue
    after the suffix.
    """
    files = []
    for path in folder.glob(f'*{suffix}*'):
        with suppress(FileNotFoundError):  # Another process is trimming too.
            files.append((path.stat(), path))
    total = 0
    for status, path in sorted(files, key=lambda file: -file[0].st_mtime_ns):
        if path.suffix == suffix:
            total += max(status.st_size, _LEAST_BYTES)
            if total > max_bytes:
                path.unlink(missing_ok=True)
        elif time.time() - status.st_mtime > _ABANDONED_SECONDS:
            path.unlink(missing_ok=True)
