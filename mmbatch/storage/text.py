"""Reads and normalises the lines, names and numbers that people and spreadsheets write."""

import re
import unicodedata
from pathlib import Path

from mmbatch.errors import InputError

#: A number as spreadsheets and ``numpy.savetxt`` write it.
NUMBER = re.compile(r'[-+]?\d+([.,]\d*)?([eE][-+]?\d{1,2})?')
#: Soft hyphens, zero-width spaces, direction marks, joined files' byte order marks, and padding.
_INVISIBLE = re.compile('[\xad\u200b\u200e\u200f\u202a-\u202e\u2060\ufeff\x1a\0]')


def normalize_accents(name: str) -> str:
    """Normalise accents to NFC, because macOS stores a letter and its accent separately."""
    return unicodedata.normalize('NFC', name)


def normalize_name(name: str) -> str:
    """Normalise accents, remove invisible characters, and collapse each run of white space."""
    return ' '.join(normalize_accents(_INVISIBLE.sub('', name)).split())


def fold_name(name: str) -> str:
    """Normalise a name for comparisons that ignore letter case, spacing and Unicode forms."""
    return normalize_name(name).casefold()


def as_class_id(label: str) -> int | None:
    """Return the class id that a label spells, such as 3 for '3.0', or None if it is none."""
    number = float(label.replace(',', '.')) if NUMBER.fullmatch(label) else -1.0
    return int(number) if number >= 0 and number.is_integer() else None


def unquote_cell(text: str) -> str | None:
    """Return the text between the quotes, or None if ``text`` is not one quoted cell."""
    if cell := re.fullmatch(r"""(["'])((?:(?!\1).|\1\1)*)\1""", text):
        return cell[2].replace(cell[1] * 2, cell[1]).strip()
    return cell[1].strip() if (cell := re.fullmatch('[“„‘](.*)[”“’]', text)) else None


def column_title(cell: str) -> str:
    """Return the letters and digits of a header cell, in lower case."""
    return re.sub(r'[\W_]', '', cell.casefold())


def read_lines(path: str) -> list[tuple[int, str]]:
    """Return (line number, line) for each line of a UTF-8 file that is not blank."""
    try:
        text = Path(path).read_text('utf-8-sig')
    except OSError as error:
        raise InputError(f"Can't read {path}: {error.strerror}.") from error
    except UnicodeError as error:
        raise InputError(f'{path} is not UTF-8 text. Save it again as UTF-8.') from error
    lines = _INVISIBLE.sub('', text).split('\n')
    return [(number, line) for number, line in enumerate(lines, 1) if line.strip()]


def strip_empty_cells(line: str) -> str:
    """Return a line without the empty cells at its end."""
    line = line.strip().rstrip(',;| \t')
    if not line.endswith('"'):
        return line
    return re.sub(r'([,;|\t]"")+$', '', line) if line.strip('",;|\t') else ''
