"""The work folder's index of the checkpoints that its run has written.

A file's name doesn't say which run wrote it: folders are renamed and copied, and runs share them.
So a run removes a file, or falls back to it, only if its content still matches the index.
"""

import hashlib
import json
import os
import zipfile
import zlib
from contextlib import suppress
from dataclasses import asdict, dataclass, replace
from pathlib import Path

from mmbatch.storage.atomic import atomic_write

#: The file that holds the path of the last checkpoint.
POINTER = 'last_checkpoint'
#: The name of a checkpoint, and the suffix of any other file, while it is being written.
PARTIAL = '.partial'
#: The series of the best checkpoints, which hold no optimiser.
BEST = 'best'
_INDEX_FILE = '.checkpoints.json'


@dataclass(frozen=True)
class Entry:
    """One checkpoint file.

    Attributes:
        path: An absolute path or a URL.
        digest: The result of ``digest_of``. None in an object store, where files aren't read back.
        series: The ``filename_tmpl`` of the hook that may remove it, ``BEST``, or empty.
    """

    path: str
    digest: str | None
    series: str

    def is_intact(self) -> bool:
        return self.digest is None or self.digest == digest_of(self.path)


@dataclass
class CheckpointIndex:
    """The content of a work folder's ``.checkpoints.json`` and ``last_checkpoint``.

    Attributes:
        entries: The run's checkpoints, the oldest first.
        last: The path in ``last_checkpoint``, if there is such a file.
    """

    work_dir: str
    entries: list[Entry]
    last: str | None = None

    @classmethod
    def read(cls, work_dir: str) -> 'CheckpointIndex':
        """Read both files. If the work folder has moved, the paths inside it move too."""
        old_dir, entries, last = work_dir, [], None
        with suppress(FileNotFoundError, ValueError, KeyError, TypeError):
            stored = json.loads(Path(work_dir, _INDEX_FILE).read_bytes())
            old_dir, entries = stored['work_dir'], [Entry(**e) for e in stored['checkpoints']]

        def moved(path: str) -> str:
            if not is_inside(path, old_dir):
                return path
            return str(Path(work_dir, Path(path).relative_to(old_dir)))

        with suppress(FileNotFoundError):
            text = os.fsdecode(Path(work_dir, POINTER).read_bytes()).strip().strip('\0')
            last = text and moved(absolute(text))
        return cls(work_dir, [replace(e, path=moved(e.path)) for e in entries], last)

    def write(self) -> None:
        stored = {'work_dir': self.work_dir, 'checkpoints': list(map(asdict, self.entries))}
        self._write(_INDEX_FILE, json.dumps(stored, indent=1))

    def point_to(self, path: str) -> None:
        """Write ``last_checkpoint``. MMEngine reads it too, so it holds nothing but the path."""
        self._write(POINTER, path)
        self.last = path

    def _write(self, name: str, text: str) -> None:
        with atomic_write(Path(self.work_dir, name), name + PARTIAL) as partial:
            partial.write_bytes(os.fsencode(text))


def digest_of(path: str | Path, verify: bool = False) -> str:
    """Return a hash of the checksums in a checkpoint's archive, or '' if it is damaged or gone.

    Args:
        verify: Also read the whole file, and compare it with those checksums.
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


def is_inside(path: str, folder: str) -> bool:
    return Path(absolute(path)).is_relative_to(absolute(folder))
