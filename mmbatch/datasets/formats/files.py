"""Opens the files of an export within limits, and finds them however their names are spelled."""

import os
from collections.abc import Iterator
from urllib.parse import unquote

from mmbatch.errors import InputError
from mmbatch.storage.image_files import is_hidden
from mmbatch.storage.text import fold_name

MB = 2**20
#: The largest list of images or labels, and the largest file that describes one image or export.
MAX_LIST_BYTES, MAX_LABEL_BYTES = 4096 * MB, 64 * MB


def check_file(path: str, max_bytes: int) -> None:
    """Refuse a file that is too large, and a pipe or device, which might never end."""
    if not os.path.isfile(path):
        problem = 'it is not a file' if os.path.exists(path) else 'it does not exist'
        raise InputError(f"Can't read {path}: {problem}.")
    if (size := os.path.getsize(path)) > max_bytes:
        raise InputError(
            f'{path} has {size // MB:,} MB, but such a file may have up to {max_bytes // MB:,} MB.'
        )


def read_bytes(path: str, max_bytes: int) -> bytes:
    check_file(path, max_bytes)
    try:
        with open(path, 'rb') as file:
            return file.read()
    except OSError as error:
        raise InputError(f"Can't read {path}: {error.strerror}.") from error


def list_folder(folder: str) -> list[str]:
    """Return the sorted names in a folder, without hidden ones. A missing folder has none."""
    return sorted(name for name in _names_in(folder) if not is_hidden(name))


def _names_in(folder: str) -> list[str]:
    try:
        return os.listdir(folder) if os.path.isdir(folder) else []
    except OSError as error:
        raise InputError(f"Can't list the folder {folder}: {error.strerror}.") from error


def subfolder(folder: str, *names: str) -> str | None:
    """Return the path of the first of ``names`` that is a folder here, in any letter case."""
    files = ListedFiles(folder)
    found = (os.path.join(folder, each) for each in map(files.find, names) if each)
    return next(filter(os.path.isdir, found), None)


def mirror_folder(folder: str, names: tuple[str, ...], others: tuple[str, ...]) -> str | None:
    """Return 'a/labels/train' for 'a/images/train': one of ``others`` replaces one of ``names``."""
    parts = folder.split(os.sep)
    for index in reversed(range(1, len(parts))):
        if parts[index].lower() in names:
            paths = ('/'.join([other, *parts[index + 1 :]]) for other in others)
            return subfolder(os.sep.join(parts[:index]) or os.sep, *paths)
    return None


def path_endings(path: str) -> Iterator[str]:
    """Yield 'a/b/c', 'b/c' and 'c' for a path or address that was written on another machine."""
    for spelling in dict.fromkeys((path, unquote(path).replace('?d=', '/'))):
        parts = [part for part in spelling.replace('\\', '/').split('/') if part.strip('.')]
        yield from ('/'.join(parts[start:]) for start in range(len(parts))[-8:])


class ListedFiles:
    """Finds listed paths on the disk, ignoring letter case. It lists each folder only once."""

    def __init__(self, root: str) -> None:
        self.root = root
        self.exact: dict[str, set[str]] = {}
        self.loose: dict[str, dict[str, list[str]]] = {}

    def find(self, listed: str) -> str | None:
        """Return the path relative to the root, as the disk spells it, or None."""
        folder, slash, name = listed.rpartition('/')
        if name in self.exact.get(folder + slash, ()):
            return listed
        path = os.path.normpath(listed.replace('\\', '/'))
        if os.path.isabs(path):
            path = os.path.relpath(path, self.root)
        found = ''
        for part in path.split(os.sep):
            spelled = part if part == '..' else self._spelling(found, part)
            if spelled is None:
                return None
            found += f'{spelled}/'
        return found[:-1]

    def find_as_written(self, listed: str) -> str | None:
        """As ``find``, but an absolute path stays absolute."""
        if os.path.isabs(listed):
            return listed if os.path.exists(listed) else None
        return self.find(listed)

    def find_ending(self, listed: str) -> str | None:
        """Find the longest ending of a path whose first folders are another machine's."""
        return next(filter(None, map(self.find, path_endings(listed))), None)

    def _spelling(self, folder: str, name: str) -> str | None:
        if folder not in self.exact:
            self.exact[folder] = set(_names_in(os.path.join(self.root, folder)))
        if name in self.exact[folder]:
            return name
        if folder not in self.loose:
            self.loose[folder] = {}
            for present in self.exact[folder]:
                self.loose[folder].setdefault(fold_name(present), []).append(present)
        matches = self.loose[folder].get(fold_name(name), [])
        return matches[0] if len(matches) == 1 else None
