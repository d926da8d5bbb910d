"""Reads class names from lists, folders and class files, and turns labels into class ids.

A class file is a text file with a class name on each line.
"""

import csv
import os
import re
from collections import Counter
from collections.abc import Collection, Mapping, Sequence

from mmbatch.errors import InputError
from mmbatch.label_maps.manifest import Manifest
from mmbatch.storage.image_files import is_hidden, walk_images
from mmbatch.storage.text import (
    NUMBER,
    as_class_id,
    column_title,
    fold_name,
    normalize_accents,
    normalize_name,
    read_lines,
    strip_empty_cells,
    unquote_cell,
)

MAX_CLASS_ID = 2**24
_WORD = 'class(es)?|labels?|names?|category|categories'
_HEADER = re.compile(rf'(\W*({_WORD}|id|idx|index|no|display)_?)+\W*|sep=.?')
_MAY_BE_A_TITLE = re.compile(r'.*:|x|.*\b(classes|labels|names|categories|list of|exported)\b.*')
# Patterns for a column's title, the best first.
_NAME_COLUMNS = ('(class|label|category|display)?name', 'class|label|category')
_ID_COLUMNS = ('(class|label|category)?(id|idx|index)', 'class|label|category')
_NUMBER_FIRST = re.compile(r'"?(?P<id>\d+)(\.0?)?"?(\s*[,;:|]\s*|\s+)(?P<name>.+)')
_NUMBER_LAST = re.compile(r'(?P<name>.+?)\s*[,;:|\t]\s*"?(?P<id>\d+)(\.0)?"?')

Lines = list[tuple[int, str]]


def _class_folders(folder: str) -> list[str]:
    """Return the sorted names of the sub-folders that hold an image."""
    paths = {name: os.path.join(folder, name) for name in os.listdir(folder) if not is_hidden(name)}
    return sorted(
        normalize_accents(name)
        for name, path in paths.items()
        if os.path.isdir(path) and any(walk_images(path))
    )


def read_classes(
    given: Sequence[str] | str | os.PathLike[str], labels: Collection[str] = ()
) -> list[str]:
    """Return class names from a list, a text file, a folder of class folders or of label maps.

    ``labels`` are those that occur in the data. They help to tell a file's title from a class.
    """
    if isinstance(given, (set, frozenset, Mapping)):
        raise InputError(
            f'classes must be a list of names in the order of their ids, but is {given!r:.80}.'
        )
    if not isinstance(given, (str, os.PathLike)):
        names = [str(name) for name in given]
    elif not os.path.isdir(path := os.path.expanduser(given)):
        names = _read_class_file(path, labels)
    elif manifest := Manifest.read(path):
        names = manifest.classes or []
    else:
        names = _class_folders(path)
    if not names:
        raise InputError(f'classes={given!r} names no class.')
    names = [normalize_accents(name) for name in names]
    name, count = Counter(names).most_common(1)[0]
    if count > 1:
        raise InputError(f'classes holds {name!r} {count} times. Give each class its own name.')
    return names


def number_labels(
    labels: Mapping[str, str], classes: list[str] | None, *, may_be_ids: bool
) -> tuple[dict[str, int], list[str] | None]:
    """Return the id of each label, and the class names, which stay None if the labels are ids.

    ``labels`` maps each distinct label to where it was found, for error messages.
    """
    numbers = {label: number for label in labels if (number := as_class_id(label)) is not None}
    all_named = classes is not None and set(labels) <= set(classes)
    if may_be_ids and len(numbers) == len(labels) and not all_named:
        limit = len(classes) if classes else MAX_CLASS_ID
        if numbers[last := max(numbers, key=numbers.__getitem__)] >= limit:
            raise InputError(
                f'{labels[last]} holds the label {numbers[last]}, but class ids run from 0 to '
                f'{limit - 1}.'
            )
        return numbers, classes
    if classes is None:
        classes = sorted(labels)
        if may_be_ids:
            _check_typed_names(classes, numbers, labels)
    loose = {fold_name(name): class_id for class_id, name in enumerate(classes)}
    exact = {name: class_id for class_id, name in enumerate(classes)}
    ids = {label: exact.get(label, loose.get(fold_name(label), -1)) for label in labels}
    if unknown := sorted(label for label, class_id in ids.items() if class_id < 0):
        raise InputError(
            f'{labels[unknown[0]]} has the class {unknown[0]!r}, which is not among the '
            f'{len(classes)} given in classes ({", ".join(classes[:3])}, ...).'
        )
    return ids, classes


def _check_typed_names(
    names: list[str], numbers: Collection[str], origins: Mapping[str, str]
) -> None:
    """Refuse likely typos in a list. Each would become a class, and shift the others' ids."""
    words = [name for name in names if name not in numbers]
    if any(map(NUMBER.fullmatch, names)):
        suspect = words[0] if len(words) <= len(numbers) or not numbers else min(numbers)
        raise InputError(
            f'{origins[suspect]} has the label {suspect!r:.200}, but labels must be all class ids '
            'from 0 or all names. Correct it or, if these are names, list them in classes.'
        )
    first: dict[str, str] = {}
    for name in names:
        if (other := first.setdefault(fold_name(name), name)) != name:
            raise InputError(
                f'{origins[name]} has one of the labels {other!r:.200} and {name!r:.200}. Spell '
                'them alike, or list the names in classes.'
            )


def _read_class_file(path: str, labels: Collection[str]) -> list[str]:
    """Return the class names in the order of their ids.

    ``labels`` are those that occur in the data, if known. They help to tell a title from a class:
    one line that is misread either way would shift every later id.
    """
    lines = read_lines(path)
    if all(len(line) == 1 for _, line in lines):  # An alphabet: even # and , are classes.
        return [line for _, line in lines]
    if lines and re.match(r'\s*[\[{]\s*(["\']|\d+:|$)', lines[0][1]):
        raise InputError(f'{path} holds JSON or Python, but must have one class name on each line.')
    used = {fold_name(label) for label in labels}
    lines = [(number, text) for number, line in lines if (text := strip_empty_cells(line))]
    lines = [(n, text) for n, text in lines if text[0] != '#' or fold_name(text) in used]
    ids = [as_class_id(label) for label in labels]
    # The number of classes that the labels need, if they are ids.
    count = max(filter(None, ids), default=0) + 1 if ids and None not in ids else None
    while not (column := _name_column(lines, path)) and len(lines) > 1:
        if not _is_a_title(lines, used, count, path):
            break
        lines = lines[1:]
    lines = column or lines
    names = [_name(text) for _, text in lines]
    if used & {fold_name(name) for name in names}:
        return names
    return _numbered_names(lines, bool(used) and count is None, path) or names


def _name(text: str) -> str:
    return normalize_name(unquote_cell(text) or text)


def _name_column(lines: Lines, path: str) -> Lines | None:
    """Return the name column of a table, as 'id,name' if it has ids. None if it is no table."""
    separator = next((each for each in '\t;,|' if lines and each in lines[0][1]), None)
    if separator is None:
        return None
    header, *rows = (next(csv.reader([text[:10_000]], delimiter=separator)) for _, text in lines)
    titles = [column_title(cell) for cell in header]

    def holds_numbers(column: int) -> bool:
        return all(''.join(row[column : column + 1]).strip().isdecimal() for row in rows)

    ids = _matching_columns(titles, _ID_COLUMNS)
    names = [
        index for index in _matching_columns(titles, _NAME_COLUMNS) if not holds_numbers(index)
    ]
    if not names:
        return None
    indices = [*(index for index in ids if index != names[0]), names[0]]
    column = []
    for (number, text), row in zip(lines[1:], rows, strict=True):
        cells = [row[index].strip() if index < len(row) else '' for index in indices]
        if not cells[-1] or len(row) > len(header):
            raise InputError(
                f"Line {number} of {path} must have the header's columns, with a name, but is "
                f'{text[:200]!r}.'
            )
        id_ = next((each for each in map(as_class_id, cells[:-1]) if each is not None), None)
        column.append((number, cells[-1] if id_ is None else f'{id_},{cells[-1]}'))
    return column


def _matching_columns(titles: list[str], patterns: Sequence[str]) -> list[int]:
    """Return the columns whose title matches a pattern, those of the best pattern first."""
    return [i for each in patterns for i, title in enumerate(titles) if re.fullmatch(each, title)]


def _is_a_title(lines: Lines, used: set[str], count: int | None, path: str) -> bool:
    number, name = lines[0][0], fold_name(_name(lines[0][1]))
    rest = [text for _, text in lines[1:]]
    # pandas calls a column that has no name 0.
    header = _HEADER.fullmatch(name) or (name == '0' and not any(map(str.isdecimal, rest)))
    has_gap = lines[1][0] > number + 1 and len(rest) > 1 and lines[-1][0] - lines[1][0] < len(rest)
    above_a_header = _HEADER.fullmatch(fold_name(rest[0])) and fold_name(rest[0]) not in used
    if not (header or has_gap or above_a_header or _MAY_BE_A_TITLE.fullmatch(name)):
        return False
    if (count is None and name in used) or (count == len(lines) and '0' in used):
        return False
    # One word, such as 'label', can be a class as well.
    if header and (count == len(rest) or (used and count is None) or not name.isalnum()):
        return True
    raise InputError(
        f'Line {number} of {path}, {lines[0][1][:200]!r}, may be a title or a class, and the '
        'other ids depend on it. Delete the line or, if it is a class, give the names as a list.'
    )


def _numbered_names(lines: Lines, labels_are_names: bool, path: str) -> list[str] | None:
    """Return the names in the order of their ids if each line also has an id, or else None."""
    for form in (_NUMBER_FIRST, _NUMBER_LAST):
        rows = [row for _, text in lines if (row := form.fullmatch(text))]
        names = {int(row['id']): _name(row['name']) for row in rows}
        if len(lines) < 2 or len(names) < len(lines):
            continue
        ids = sorted(names)
        if ids[-1] == len(ids) - 1 or labels_are_names:
            return [names[each] for each in ids]
        raise InputError(
            f'{path} numbers its {len(ids)} classes from {ids[0]} to {ids[-1]}, but class ids run '
            f'from 0 to {len(ids) - 1}. Number the classes and the labels so or, if the numbers '
            'are part of the names, give the names as a list.'
        )
    return None
