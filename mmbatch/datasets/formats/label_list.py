"""Reads label lists: text or CSV files with an image's path and its label on each line."""

import csv
import logging
import re
import unicodedata
from collections.abc import Collection, Iterator
from dataclasses import dataclass
from typing import NamedTuple

from mmengine.logging import print_log

from mmbatch.datasets.formats.files import MAX_LIST_BYTES, ListedFiles, check_file
from mmbatch.datasets.formats.split import SPLIT_NAMES
from mmbatch.errors import InputError
from mmbatch.storage.image_files import ALL_SUFFIXES
from mmbatch.storage.text import (
    as_class_id,
    column_title,
    fold_name,
    normalize_name,
    read_lines,
    strip_empty_cells,
    unquote_cell,
)

_MAX_LINE_LENGTH = 65_536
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
_SPLIT_COLUMN = re.compile('(data|dataset)?split(name)?')
#: Columns of true or false, with the split of the rows that are true and of the others.
_SPLIT_FLAGS = {
    re.compile('(is)?train(ing)?(image|img|set)?'): ('train', 'val'),
    re.compile('isval(id|idation)?|val|validation'): ('val', 'train'),
    re.compile('(is)?test'): ('test', 'train'),
}
_FLAGS = {'1': True, 'true': True, 'yes': True, '0': False, 'false': False, 'no': False}
_SUFFIX = '|'.join(map(re.escape, ALL_SUFFIXES))
# A path may hold any separator, so it is the image's suffix that marks where it ends.
_ENTRY = re.compile(rf"""(["']?)\s*(.+(?:{_SUFFIX}))\s*?\1([\s,;|]+)(.+)""", re.IGNORECASE)
_NAMES_AN_IMAGE = re.compile(rf"""\W*\w.*(?:{_SUFFIX})\s*["']?([\s,;|]|$)""", re.IGNORECASE)
_NAMES_A_FILE = re.compile(r"""\.[a-z]\w{1,3}["']?([\s,;|]|$)""", re.IGNORECASE)
_SEVERAL_COLUMNS = re.compile(r'.*[\t;|].*|[\d.]+(\s+[\d.]+)+')
#: What spreadsheets, pandas, R and databases write where a value is missing.
_MISSING = re.compile(r'#(N/?[AV]|[A-Z/0]+[!?])|<NA>|N/?A|n/a|NaN|nan|NULL|null|None|\\N|\?+|-+')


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


@dataclass(frozen=True)
class LabelList:
    """The contents of a label list.

    Attributes:
        path: The list's file.
        entries: The (image, label) pairs. An image's path is spelled as it is on the disk.
        lines: The number of the first line that has each label.
        are_texts: Whether the labels are the text that the images show. Then '7' is no class id,
            and 'The' is no typo for 'the'.
        suspects: An error message for each label that looks like a mistake.
        splits: Each entry's split, if a column gives them.
    """

    path: str
    entries: list[tuple[str, str]]
    lines: dict[str, int]
    are_texts: bool
    suspects: dict[str, str]
    splits: list[str]

    def entries_of(self, split: str | None) -> list[tuple[str, str]]:
        """Return the entries of ``split``. None takes all, and refuses a list of several splits."""
        present = list(dict.fromkeys(self.splits))
        shown = ', '.join(f'{name!r:.40}' for name in present[:8])
        if split is None and len(present) > 1:
            raise InputError(
                f"{self.path} has rows of the splits {shown}. Choose one with the dataset's "
                "option split, as in split='train', so that no held-out image is trained on."
            )
        if split is None:
            return self.entries
        if (chosen := _split_name(str(split))) not in present:
            others = f'Its splits are {shown}.' if present else "It has no column 'split'."
            raise InputError(f'{self.path} has no row of the split {split!r}. {others}')
        odd = [name for name in self.splits if name not in SPLIT_NAMES]
        if odd and chosen in SPLIT_NAMES:
            message = (
                f'{len(odd):,} rows of {self.path} are left out, as their split is no usual one'
            )
            print_log(f'{message}, such as {odd[0]!r:.40}.', 'current', logging.WARNING)
        return [e for e, name in zip(self.entries, self.splits, strict=True) if name == chosen]

    def check_suspect_labels(self, classes: Collection[str]) -> None:
        """Raise for a label that looks like a mistake, unless it is one of ``classes``."""
        known = {fold_name(name) for name in classes}
        for label, message in self.suspects.items():
            if fold_name(label) not in known:
                raise InputError(message)


class _Row(NamedTuple):
    number: int
    image: str
    label: str
    #: Whether only spaces separate the label from the path. Its words may then be columns.
    spaced: bool
    #: All its cells, if it has more than a path and a label.
    cells: list[str]


def parse_label_list(path: str, folder: str, advice: str = '') -> LabelList:
    """Read the list at ``path``. ``advice`` says what to do if its images aren't in ``folder``."""
    check_file(path, MAX_LIST_BYTES)
    lines = [(number, line) for number, line in read_lines(path) if strip_empty_cells(line)]
    if long := next((number for number, line in lines if len(line) > _MAX_LINE_LENGTH), None):
        raise InputError(f'Line {long} of {path} has more than {_MAX_LINE_LENGTH:,} characters.')
    first = next((i for i, (_, line) in enumerate(lines) if _is_a_row(line)), len(lines))
    above, header = lines[:first], None
    files = ListedFiles(folder)
    try:
        if above and first < len(lines):
            number, line = above[-1]
            if _names_a_label_column(line) or not _names_an_image(line, files):
                header = _read_header(line, lines[first][1], f'Line {number} of {path}')
        repeated = above.pop()[1] if header else None  # Concatenated lists repeat it.
        body = [each for each in lines[first:] if each[1] != repeated]
        rows = list(_rows(body, header, files, path, advice))
    except csv.Error as error:
        raise InputError(f"Can't read {path} as a table: {error}.") from error
    first_lines = {row.label: row.number for row in reversed(rows)}
    for number, line in above:
        if not line.startswith('#') and _is_a_broken_row(line, first_lines, files):
            raise _malformed_line(number, line, path)
    if not rows:
        raise InputError(f"{path} lists no image. Each line must be like 'cats/001.jpg 3'.")
    are_texts = header is not None and header.names[header.label] == 'text'
    suspects = {} if are_texts else dict(_suspect_labels(rows, path))
    splits = _splits(rows, header) if header and not header.is_plain else []
    entries = [(row.image, row.label) for row in rows]
    return LabelList(path, entries, first_lines, are_texts, suspects, splits)


def _splits(rows: list[_Row], header: Header) -> list[str]:
    """Return each row's split, from a column that is known by its title or by its values."""
    for index, title in enumerate(header.names):
        if index in (header.file, header.label):
            continue
        cells = [row.cells[index] if index < len(row.cells) else '' for row in rows]
        names = {cell: _split_name(cell) for cell in set(cells)}
        values = set(names.values())
        for pattern, (true, false) in _SPLIT_FLAGS.items():
            if pattern.fullmatch(title) and values <= _FLAGS.keys():
                return [true if _FLAGS[names[cell]] else false for cell in cells]
        holds_splits = len(values & {'train', 'trainval', 'val', 'test'}) >= min(2, len(values))
        if _SPLIT_COLUMN.fullmatch(title) or (holds_splits and len(values) <= 8):
            return [names[cell] for cell in cells]
    return []


def _split_name(cell: str) -> str:
    return SPLIT_NAMES.get(column_title(unicodedata.normalize('NFKC', cell)), fold_name(cell))


def _is_a_row(line: str) -> bool:
    if line.lstrip().startswith('#'):
        is_comment = line.lstrip().startswith('# ')
        return not is_comment and bool(_ENTRY.fullmatch(strip_empty_cells(line)))
    return bool(_NAMES_AN_IMAGE.match(line))


def _rows(
    lines: list[tuple[int, str]], header: Header | None, files: ListedFiles, path: str, advice: str
) -> Iterator[_Row]:
    seen: dict[str, str] = {}
    for number, line in lines:
        row = _cells(line, header.separator) if header and not header.is_plain else []
        cells = _split_row(row, header) if header and row else _split_line(line)
        image = files.find(cells[0]) if cells else None
        if image is None and line.lstrip().startswith('#') and not _MISSING.match(line):
            continue
        if cells is None:
            raise _malformed_line(number, line, path, header)
        if image is None:
            raise InputError(
                f'Line {number} of {path} names {cells[0][:200]!r}, which is not in {files.root}. '
                f'{advice}'
            )
        label = cells[1] if cells[1].isdecimal() else normalize_name(cells[1])
        if seen.setdefault(image, label) != label:
            raise InputError(
                f'Line {number} of {path} labels {image} {label!r}, but an earlier line labels it '
                f'{seen[image]!r}. Keep one.'
            )
        yield _Row(number, image, label, cells[2] and header is None, row)


def _split_line(line: str) -> tuple[str, str, bool] | None:
    """Return a line's path and label, and whether only spaces separate them."""
    if (entry := _ENTRY.fullmatch(strip_empty_cells(line))) is None:
        return None
    _, image, gap, label = entry.groups()
    separator = gap.strip() or gap.strip(' \xa0')
    if len(separator) > 1:  # An empty cell.
        return None
    if label.isdecimal():
        return image, label, False
    if (inside := unquote_cell(label)) is not None:
        return (image, inside, False) if inside else None
    if _SEVERAL_COLUMNS.fullmatch(label) or (',' in label and separator in ('', ',')):
        return None
    return image, label, not separator


def _split_row(cells: list[str], header: Header) -> tuple[str, str, bool] | None:
    if len(cells) <= max(header.file, header.label) or any(cells[len(header.names) :]):
        return None
    if header.separator == ' ' and len(cells) < len(header.names):  # Any cell may be the lost one.
        return None
    image, label = cells[header.file], cells[header.label]
    return (image, label, False) if label and image.lower().endswith(ALL_SUFFIXES) else None


def _malformed_line(number: int, line: str, path: str, header: Header | None = None) -> InputError:
    wanted = (
        "be an image's path, with its suffix, and then one label, as in 'cats/001.jpg 3'"
        if header is None or header.is_plain
        else "have the header's columns, with an image's path and one label"
    )
    advice = '' if header else " Other columns need a header that names 'file' and 'label'."
    return InputError(
        f'Line {number} of {path} must {wanted}, but is {line.strip()[:200]!r}. Quote a label that '
        f'holds a comma, and begin a comment with #.{advice}'
    )


def _names_an_image(line: str, files: ListedFiles) -> bool:
    """Return whether the line begins with an image's path that lacks its suffix."""
    line = strip_empty_cells(line).replace('"', '')
    stems = (line[: gap.start()] for gap in re.finditer(r'[\s,;|]+|$', line[:500]))
    return any(files.find(stem + suffix) for stem in stems for suffix in ALL_SUFFIXES)


def _is_a_broken_row(line: str, labels: Collection[str], files: ListedFiles) -> bool:
    """Return whether a line above the first valid row is a malformed row, and not a title."""
    cells = re.split(r'[\s,;|]+', strip_empty_cells(line).replace('"', ''))
    if _NAMES_A_FILE.search(line) or _names_an_image(line, files):
        return True
    # pandas numbers the columns that have no name.
    if len(cells) != 2 or cells == ['0', '1']:
        return False
    number = as_class_id(cells[1])
    return cells[1] in labels or (number is not None and number < 1000)


def _suspect_labels(rows: list[_Row], path: str) -> Iterator[tuple[str, str]]:
    """Yield each label that would become a class by mistake, with its error message.

    A label that is also the name of one of the image's folders is trusted.
    """
    firsts = {row.label: row for row in reversed(rows)}
    lengths = {len(row.label.split()) if row.spaced else 1 for row in firsts.values()}
    for row in sorted(firsts.values()):
        folders = fold_name(row.image.replace('_', ' ')).split('/')[:-1]
        if fold_name(row.label) in folders:
            continue
        words, parts = row.label.split(), re.split(r' ?[,;|] ?', row.label)
        if _MISSING.fullmatch(row.label):
            problem = 'stands for a missing value. Label the image or remove the line'
        elif re.fullmatch(r'\[.*\]', row.label) or (len(parts) > 1 and set(parts) <= firsts.keys()):
            problem = 'is several labels. Keep one'
        elif (
            row.spaced
            and len(words) > 1
            and (len(lengths) == 1 or words[-1].lower() in SPLIT_NAMES)
        ):
            problem = "may be several columns. Add a header that names 'file', 'label' and the rest"
        else:
            continue
        message = (
            f'Line {row.number} of {path} has the label {row.label[:200]!r}, which {problem}. '
            "If it is a class's name, list the names in classes."
        )
        yield row.label, message


def _read_header(line: str, row: str, where: str) -> Header | None:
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


def _names_a_label_column(line: str) -> bool:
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
