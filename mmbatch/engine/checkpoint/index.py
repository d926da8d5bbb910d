"""The work folder's list of the checkpoints that its run has written.

A name doesn't tell whose a file is: folders are renamed and copied, and runs share them. So a file
is resumed in place of another, or removed, only if it is still the one that was listed.
"""

import hashlib
import json
import os
import zipfile
import zlib
from contextlib import suppress
from dataclasses import asdict, dataclass, replace
from pathlib import Path

POINTER = 'last_checkpoint'
#: The name of any file while it is being written.
PARTIAL = '.partial'
#: The series of the best checkpoints, which hold no optimiser.
BEST = 'best'
_LEDGER = '.checkpoints.json'


@dataclass(frozen=True)
class Entry:
    """A checkpoint.

    Attributes:
        path: An absolute path or a URL.
        digest: That of ``digest_of``. None for a file in an object store, which isn't read back.
        series: The ``filename_tmpl`` of the hook that may remove it, ``BEST``, or empty.
    """

    path: str
    digest: str | None
    series: str

    def is_intact(self) -> bool:
        return self.digest is None or self.digest == digest_of(self.path)


@dataclass
class CheckpointIndex:
    """What rank 0 knows of a work folder.

    Attributes:
        entries: The oldest first.
        last: The path in ``last_checkpoint``, if there is such a file.
    """

    work_dir: str
    entries: list[Entry]
    last: str | None = None

    @classmethod
    def read(cls, work_dir: str) -> 'CheckpointIndex':
        """Paths in the work folder are given where it is now."""
        was, entries, last = work_dir, [], None
        with suppress(FileNotFoundError, ValueError, KeyError, TypeError):
            stored = json.loads(Path(work_dir, _LEDGER).read_bytes())
            was, entries = stored['work_dir'], [Entry(**entry) for entry in stored['checkpoints']]

        def moved(path: str) -> str:
            return str(Path(work_dir, Path(path).relative_to(was))) if lies_in(path, was) else path

        with suppress(FileNotFoundError):
            text = os.fsdecode(Path(work_dir, POINTER).read_bytes()).strip().strip('\0')
            last = text and moved(absolute(text))
        return cls(work_dir, [replace(e, path=moved(e.path)) for e in entries], last)

    def write(self) -> None:
        stored = {'work_dir': self.work_dir, 'checkpoints': list(map(asdict, self.entries))}
        self._write(_LEDGER, json.dumps(stored, indent=1))

    def point_to(self, path: str) -> None:
        """MMEngine reads this file too, so it holds the path alone."""
        self._write(POINTER, path)
        self.last = path

    def _write(self, name: str, text: str) -> None:
        written = Path(self.work_dir, f'{name}{PARTIAL}')
        try:
            written.write_bytes(os.fsencode(text))
            commit(written, written.with_name(name))
        finally:
            written.unlink(missing_ok=True)


def commit(written: Path, target: Path) -> None:
    with written.open('r+b') as file:
        os.fsync(file.fileno())
    written.replace(target)


def digest_of(path: str | Path, verify: bool = False) -> str:
    """Names a checkpoint's content by its archive's checksums. Empty if it is cut short or gone.

    Args:
        verify: Also read the whole file, and compare it with them.
    """
    try:
        with zipfile.ZipFile(path) as archive:
            sums = [(member.CRC, member.file_size) for member in archive.infolist()]
            # torch can be told to write no checksums.
            if verify and archive.infolist()[0].CRC and archive.testzip() is not None:
                return ''
    except (FileNotFoundError, IsADirectoryError, zipfile.BadZipFile, EOFError, zlib.error):
        return ''
    return hashlib.sha256(repr(sums).encode()).hexdigest()[:32]


def absolute(path: str | Path) -> str:
    return str(path) if '://' in str(path) else os.path.abspath(os.path.expanduser(path))


def lies_in(path: str, folder: str) -> bool:
    return Path(absolute(path)).is_relative_to(absolute(folder))
