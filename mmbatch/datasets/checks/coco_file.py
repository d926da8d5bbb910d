"""Reads a COCO file into arrays, and finds the entries that mmpose would crash on or mix up."""

import gc
import json
import math
import os
import re
from array import array
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path

import numpy as np

from mmbatch.errors import InputError

Entry = dict[str, object]
Rule = tuple[Callable[[object], bool], str]

_POLYGONS = re.compile(rb'"segmentation"\s*:\s*(?=\[)')
_NOUNS = {'images': 'image', 'categories': 'category', 'annotations': 'annotation'}


@dataclass(frozen=True)
class Column:
    """One numeric field of all M annotations.

    Attributes:
        values: (M, width) float32. Zeros where the field is left out, and NaN for a null.
        given: (M,) whether the field is there.
        malformed: The annotations in which it is not ``width`` numbers. Their values are NaN.
    """

    values: np.ndarray
    given: np.ndarray
    malformed: list[int]


@dataclass(frozen=True)
class CocoFile:
    """A COCO file's three lists. An annotation's polygons are kept only if they aren't finite."""

    path: str
    images: list[Entry]
    categories: list[Entry]
    annotations: list[Entry]

    @cached_property
    def boxes(self) -> Column:
        return _column([each.get('bbox', ...) for each in self.annotations], 4)

    @cached_property
    def areas(self) -> Column:
        areas = [[each['area']] if 'area' in each else ... for each in self.annotations]
        return _column(areas, 1)

    @cached_property
    def keypoints(self) -> Column:
        """The keypoints, with as many values as most annotations have."""
        listed = [each.get('keypoints', ...) for each in self.annotations]
        nested = (points for points in listed if isinstance(points, list))
        lengths = [len(p) * (3 if p and isinstance(p[0], list) else 1) for p in nested]
        counts = np.bincount(lengths or [0])
        most = next((length for length in lengths if counts[length] == counts.max()), 0)
        return _column(listed, most - most % 3)

    @property
    def columns(self) -> dict[str, Column]:
        return {'bbox': self.boxes, 'keypoints': self.keypoints, 'area': self.areas}

    def not_finite(self, field: str) -> np.ndarray:
        """Return a mask of the annotations in which ``field`` would make a loss NaN."""
        values = self.columns[field].values
        # The OKS loss takes the root of an area.
        return (~np.isfinite(values) | ((values < 0) & (field == 'area'))).any(1)


@contextmanager
def gc_paused() -> Iterator[None]:
    """Pause the garbage collector, which would scan the annotations many times as they load."""
    was_enabled = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if was_enabled:
            gc.enable()


@gc_paused()
def read_coco_file(path: str) -> CocoFile | None:
    """Read a COCO file. Return None if it has another format, or is not a local file."""
    if not (os.path.isfile(path) and path.lower().endswith('.json')):
        return None
    try:
        coco = json.loads(_without_polygons(Path(path).read_bytes()))
    except ValueError:
        return None  # The dataset has its own way to read it, or has said why it can't.
    if not isinstance(coco, dict) or 'images' not in coco:
        return None
    for part in _NOUNS:
        entries = coco.setdefault(part, [])
        if not isinstance(entries, list) or not set(map(type, entries)) <= {dict}:
            raise InputError(
                f'In {path}, "{part}" must be a list of objects, but is {json.dumps(entries):.80}.'
            )
    return CocoFile(path, *(coco[part] for part in _NOUNS))


def check_coco_file(path: str, *, scored: bool = False) -> None:
    """Raise an ``InputError`` for the first entry that is malformed or isn't finite."""
    if (coco := read_coco_file(path)) is None:
        return
    for problem in malformed_entries(coco, scored):
        raise InputError(f'In {path}, {problem}')
    for field, wanted in _WANTED.items():
        for index in np.flatnonzero(coco.not_finite(field)):
            problem = _describe('annotations', coco.annotations[index], field, wanted)
            raise InputError(f'In {path}, {problem}')


def _without_polygons(text: bytes) -> bytes:
    """Replace each finite polygon list by 0. Polygons take most of the time to parse a file."""
    kept, index = [], 0
    for found in _POLYGONS.finditer(text):
        start = found.end()
        limit = text.find(b'}', start)
        quote = text.find(b'"', start, limit)
        end = text.rfind(b']', start, limit if quote < 0 else quote) + 1
        value = text[start:end]
        # These letters begin NaN, Infinity and null. A brace would begin a run-length mask.
        if end and not (b'N' in value or b'I' in value or b'n' in value or b'{' in value):
            kept += [text[index:start], b'0']
            index = end
    return b''.join([*kept, text[index:]])


def _column(rows: Sequence[object], width: int) -> Column:
    """Pack one field's values into a ``Column``. A row is ``...`` if the field is left out."""
    numbers, malformed = array('f'), []
    for index, row in enumerate(rows):
        try:
            if len(row) == width:  # type: ignore[arg-type]
                numbers.fromlist(row)  # type: ignore[arg-type]
                continue
        except (TypeError, OverflowError):
            pass
        flat = [0.0] * width if row is ... else _flattened(row)
        if flat is None or len(flat) != width:
            malformed.append(index)
            flat = [math.nan] * width
        numbers.fromlist(flat)
    values = np.frombuffer(numbers, np.float32).reshape(len(rows), width)
    return Column(values, np.array([row is not ... for row in rows], bool), malformed)


def _flattened(row: object) -> list[float] | None:
    """Flatten a field as mmpose does, which accepts nested lists and reads a null as NaN."""
    if not isinstance(row, list):
        return None
    flat = [value for inner in row for value in (inner if isinstance(inner, list) else [inner])]
    if not set(map(type, flat)) <= {int, float, bool, type(None)}:
        return None
    return [math.nan if value is None else min(max(value, -1e39), 1e39) for value in flat]


def _is_size(value: object) -> bool:
    return isinstance(value, (int, float)) and 0 < value < math.inf


_WHOLE: Rule = (lambda v: type(v) is int, 'a whole number, written as 1 and not as 1.0 or "1"')
_SIZE: Rule = (_is_size, 'a number above 0')
_RULES: dict[str, dict[str, Rule]] = {
    'images': {
        'id': _WHOLE,
        'file_name': (lambda value: isinstance(value, str) and bool(value), 'a path'),
        'width': _SIZE,
        'height': _SIZE,
    },
    'categories': {'id': _WHOLE},
    'annotations': {
        'image_id': _WHOLE,
        'category_id': _WHOLE,
        'iscrowd': (lambda value: value in (0, 1, None), '0 or 1'),
    },
}
_AREA = 'a number from 0, or left out'
_WANTED = {
    'bbox': 'four finite numbers',
    'keypoints': 'finite numbers, three for each keypoint, with 0, 0, 0 for one that has no label',
    'area': _AREA,
}


def malformed_entries(coco: CocoFile, scored: bool) -> Iterator[str]:
    """Yield a message for each entry that mmpose can't use.

    ``scored`` says whether an evaluator reads the file, which needs more fields.
    """
    for part, rules in _RULES.items():
        if scored and part == 'annotations':
            rules = {**rules, 'id': _WHOLE, 'area': (lambda value: value is not None, _AREA)}
        for field, (is_valid, wanted) in rules.items():
            for entry in getattr(coco, part):
                if field in entry and not is_valid(entry[field]):
                    yield _describe(part, entry, field, wanted)
    for field, column in coco.columns.items():
        wanted = _WANTED[field]
        if field == 'keypoints':
            wanted += f', and as many as in the other annotations: {column.values.shape[1]}'
        for index in column.malformed:
            yield _describe('annotations', coco.annotations[index], field, wanted)
    yield from _shared_ids(coco.images, 'images', 'file_name')
    yield from _shared_ids(coco.annotations, 'annotations', 'image_id', 'keypoints')


def _shared_ids(entries: list[Entry], part: str, *fields: str) -> Iterator[str]:
    firsts: dict[object, Entry] = {}
    for entry in entries:
        id_ = entry.get('id', ...)
        first = firsts.setdefault(id_ if type(id_) is int else repr(id_), entry)
        is_shared = first is not entry and id_ is not ...
        if is_shared and any(first.get(field) != entry.get(field) for field in fields):
            yield (
                f"two {part} have the id {id_}, so one would take the other's place. Give each its "
                'own id.'
            )


def _describe(part: str, entry: Entry, field: str, wanted: str) -> str:
    value = json.dumps(entry[field])
    return f'{_NOUNS[part]} {entry.get("id")} has "{field}": {value:.200}, which must be {wanted}.'
