"""Reads the header of a label list, to find the columns of paths and labels."""

import csv
import re
from dataclasses import dataclass

from mmbatch.errors import InputError
from mmbatch.storage.image_files import ALL_SUFFIXES
from mmbatch.storage.text import column_title, unquote_cell

# Patterns for a column's name in lower case and without punctuation, the best first.
_FILE_NAMES = (
    'file',
    '(image|img|photo|picture)?(file|path|filename|filepath)s?|(image|img)name|fname|relpath',
    '(image|img|photo|picture)s?',
)
_LABEL_NAMES = (
    'label',
    '(gt|true)?(label|class|classe|category|categorie|target)s?(id|idx|index|name)?',
    'text',
)
_NO_LABEL = re.compile('split|fold|set|subset|width|height|id|index')


@dataclass(frozen=True)
class Header:
    """A label list's header. ``file`` and ``label`` are indices into the column ``names``."""

    separator: str
    names: list[str]
    file: int
    label: int

    @property
    def is_plain(self) -> bool:
        """Whether each row is just a path and a label, which can be split without quotes."""
        return len(self.names) == 2 and self.file == 0

    def cells(self, row: str) -> list[str]:
        return _cells(row, self.separator)


def read_header(line: str, row: str, where: str) -> Header | None:
    """Parse ``line`` as the header above the first ``row``. Return None for a title or a row."""
    comment, line = line.startswith('#'), line.removeprefix('# ')
    separator = next((each for each in '\t;,|' if each in line and each in row), ' ')
    names, cells = _names(line, separator), _cells(row, separator)
    while names and not names[-1]:
        names.pop()
    files, labels = _find_columns(names, _FILE_NAMES), _find_columns(names, _LABEL_NAMES)
    if len(names) < 2 or (separator == ' ' and not (files and len(names) <= len(cells))):
        return None
    if separator != ' ' and not files:
        files = [index for index, cell in enumerate(cells) if cell.lower().endswith(ALL_SUFFIXES)]
        if not labels and len(names) == 2 and files != [1] and not _NO_LABEL.fullmatch(names[1]):
            return None
    others = [index for index, name in enumerate(names) if name and index not in files]
    if comment and not (files and labels):
        return None
    if not labels and len(others) == 1 and not _NO_LABEL.fullmatch(names[others[0]]):
        labels = others
    for columns, name, role in ((files, 'file', 'paths'), (labels, 'label', 'labels')):
        if len(columns) != 1:
            raise InputError(
                f"{where} has the columns {line.strip()[:200]!r}, which don't tell where the "
                f'{role} are. Name that one column {name!r}.'
            )
    return Header(separator, names, files[0], labels[0])


def names_a_label_column(line: str) -> bool:
    return bool(_find_columns(_names(re.sub('[\t;,|]', ' ', line), ' '), _LABEL_NAMES))


def _names(line: str, separator: str) -> list[str]:
    return [column_title(cell) for cell in _cells(line, separator)]


def _find_columns(names: list[str], patterns: tuple[str, ...]) -> list[int]:
    found = ([i for i, name in enumerate(names) if re.fullmatch(each, name)] for each in patterns)
    return next(filter(None, found), [])


def _cells(line: str, separator: str) -> list[str]:
    if separator == ' ':
        line = line.strip().replace('\t', ' ')
    (cells,) = csv.reader([line], delimiter=separator, skipinitialspace=True)
    return [unquote_cell(cell) or cell for cell in map(str.strip, cells)]
