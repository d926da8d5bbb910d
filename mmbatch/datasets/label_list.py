"""Lists of labelled images and of class names, as people save them."""

import os
import re
import unicodedata
from pathlib import Path

from mmbatch.datasets.images import IMAGE_SUFFIXES, UNSUPPORTED_SUFFIXES
from mmbatch.errors import InputError

_SUFFIX = '|'.join(map(re.escape, IMAGE_SUFFIXES + UNSUPPORTED_SUFFIXES))
# A path may hold any separator, so it is the image's suffix that marks where it ends.
_ENTRY = re.compile(rf"""(["']?)\s*(.+(?:{_SUFFIX}))\s*\1[\s,;|]+(.+)""", re.IGNORECASE)
_NAMES_A_FILE = re.compile(r"""\.[a-z]\w{1,3}["']?([\s,;|]|$)""", re.IGNORECASE)
#: As spreadsheets and ``numpy.savetxt`` write them.
NUMBER = re.compile(r'[-+]?\d+([.,]\d*)?([eE][-+]?\d{1,2})?')
_SEVERAL_COLUMNS = re.compile(r'.*[\t,;|].*|[\d.]+(\s+[\d.]+)+')


def normal_name(name: str) -> str:
    """One spelling of accents: macOS stores a letter and its accent apart."""
    return unicodedata.normalize('NFC', name)


def loose_name(name: str) -> str:
    """What is left of a name when letter case and the spelling of accents don't count."""
    return normal_name(name).casefold()


def as_class_id(label: str) -> int | None:
    """The whole number that a label spells, or None."""
    number = float(label.replace(',', '.')) if NUMBER.fullmatch(label) else -1.0
    return int(number) if number >= 0 and number.is_integer() else None


def unquoted(text: str) -> str | None:
    """What stands between the quotes, if ``text`` is one quoted cell."""
    cell = re.fullmatch(r"""(["'])((?:(?!\1).|\1\1)+)\1""", text)
    return cell[2].replace(cell[1] * 2, cell[1]).strip() if cell else None


def read_lines(path: str) -> list[tuple[int, str]]:
    """A text file's lines with their numbers, without blank lines and comments."""
    try:
        lines = Path(path).read_text('utf-8-sig').split('\n')
    except OSError as error:
        raise InputError(f"Can't read {path}: {error.strerror}.") from error
    except UnicodeError as error:
        raise InputError(f'{path} is not UTF-8 text. Save it again as UTF-8.') from error
    stripped = (line.strip().rstrip(',;| \t\x1a') for line in lines)
    return [
        (number, line)
        for number, line in enumerate(stripped, 1)
        if line.strip('",;') and not (line.startswith('#') and not _ENTRY.fullmatch(line))
    ]


def read_label_list(path: str, folder: str) -> list[tuple[str, str]]:
    """Each line's (image, label). The image's path in ``folder`` is spelled as on the disk."""
    files = _Files(folder)
    entries: list[tuple[str, str]] = []
    seen: dict[str, str] = {}
    for number, line in read_lines(path):
        entry = _ENTRY.fullmatch(line)
        if entry is None and not entries and not _NAMES_A_FILE.search(line):
            continue  # A title or a header.
        label = _label(entry[3]) if entry else None
        if entry is None or label is None:
            raise InputError(
                f"Line {number} of {path} must be an image's path and then one label, as in "
                f"'cats/001.jpg 3', but is {line[:200]!r}. Quote a label that holds a comma."
            )
        name = files.find(entry[2])
        if name is None and line.startswith('#'):
            continue
        if name is None:
            raise InputError(
                f'Line {number} of {path} names {entry[2][:200]!r}, which is not in {folder}. '
                'Paths are relative to data_root joined with data_prefix.'
            )
        if seen.setdefault(name, label) != label:
            raise InputError(
                f'Line {number} of {path} labels {name} {label!r}, but an earlier line labels it '
                f'{seen[name]!r}. Keep one.'
            )
        entries.append((name, label))
    if not entries:
        raise InputError(f"{path} lists no image. Each line must be like 'cats/001.jpg 3'.")
    return entries


def _label(text: str) -> str | None:
    if text.isdecimal():
        return text
    text = text.removesuffix(',""')
    if (inside := unquoted(text)) is not None:
        return normal_name(inside) or None
    return None if _SEVERAL_COLUMNS.fullmatch(text) else normal_name(text)


class _Files:
    """Finds listed paths with one look at each folder, rather than one at each file."""

    def __init__(self, root: str) -> None:
        self.root = root
        self.exact: dict[str, set[str]] = {}
        self.loose: dict[str, dict[str, list[str]]] = {}

    def find(self, listed: str) -> str | None:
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

    def _spelling(self, folder: str, name: str) -> str | None:
        if folder not in self.exact:
            path = os.path.join(self.root, folder)
            self.exact[folder] = set(os.listdir(path)) if os.path.isdir(path) else set()
        if name in self.exact[folder]:
            return name
        if folder not in self.loose:
            self.loose[folder] = {}
            for present in self.exact[folder]:
                self.loose[folder].setdefault(loose_name(present), []).append(present)
        matches = self.loose[folder].get(loose_name(name), [])
        return matches[0] if len(matches) == 1 else None
