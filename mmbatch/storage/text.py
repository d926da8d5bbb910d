"""Lines, names and numbers as people and spreadsheets type them."""

import re
import unicodedata
from pathlib import Path

from mmbatch.errors import InputError

#: As spreadsheets and ``numpy.savetxt`` write them.
NUMBER = re.compile(r'[-+]?\d+([.,]\d*)?([eE][-+]?\d{1,2})?')
#: Soft hyphens, zero-width spaces, direction marks, joined files' byte order marks, and padding.
_UNSEEN = re.compile('[\xad\u200b\u200e\u200f\u202a-\u202e\u2060\ufeff\x1a\0]')


def normal_name(name: str) -> str:
    """One spelling of accents: macOS stores a letter and its accent apart."""
    return unicodedata.normalize('NFC', name)


def typed_name(name: str) -> str:
    """One spelling of what looks the same: any run of spaces is one plain space."""
    return ' '.join(normal_name(_UNSEEN.sub('', name)).split())


def loose_name(name: str) -> str:
    """What is left of a name when letter case, spacing and the spelling of accents don't count."""
    return typed_name(name).casefold()


def as_class_id(label: str) -> int | None:
    """The whole number that a label spells, or None."""
    number = float(label.replace(',', '.')) if NUMBER.fullmatch(label) else -1.0
    return int(number) if number >= 0 and number.is_integer() else None


def unquoted(text: str) -> str | None:
    """What stands between the quotes, if ``text`` is one quoted cell."""
    if cell := re.fullmatch(r"""(["'])((?:(?!\1).|\1\1)*)\1""", text):
        return cell[2].replace(cell[1] * 2, cell[1]).strip()
    return cell[1].strip() if (cell := re.fullmatch('[“„‘](.*)[”“’]', text)) else None


def column_title(cell: str) -> str:
    """A header cell's small letters and digits."""
    return re.sub(r'[\W_]', '', cell.casefold())


def read_lines(path: str) -> list[tuple[int, str]]:
    """A text file's lines with their numbers, without the blank ones."""
    try:
        text = Path(path).read_text('utf-8-sig')
    except OSError as error:
        raise InputError(f"Can't read {path}: {error.strerror}.") from error
    except UnicodeError as error:
        raise InputError(f'{path} is not UTF-8 text. Save it again as UTF-8.') from error
    lines = _UNSEEN.sub('', text).split('\n')
    return [(number, line) for number, line in enumerate(lines, 1) if line.strip()]


def trimmed(line: str) -> str:
    """A line without the empty cells at its end."""
    line = line.strip().rstrip(',;| \t')
    if not line.endswith('"'):
        return line
    return re.sub(r'([,;|\t]"")+$', '', line) if line.strip('",;|\t') else ''
