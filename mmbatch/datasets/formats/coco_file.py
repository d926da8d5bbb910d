"""Parses a COCO file, and packs its fields into arrays. It refuses no value."""

import gc
import math
from array import array
from collections import Counter
from collections.abc import Callable, Hashable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from functools import cached_property
from itertools import repeat
from operator import attrgetter, is_
from typing import Any

import numpy as np

from mmbatch.datasets.formats.files import MB, read_bytes
from mmbatch.errors import InputError

MAX_COCO_BYTES, MAX_KEYPOINTS, _MAX_ID_LENGTH = 16_384 * MB, 1024, 255
_TRUE = (1, '1', 'true', 'True')


@dataclass(frozen=True)
class Column:
    """One numeric field of all M annotations.

    Attributes:
        values: (M, width) float64. Zeros where the field is not given, and NaN for what is no
            number. A number that is written as text is read.
        given: (M,) whether the field is there, and is not null or empty.
        malformed: The annotations in which it is there, but is not ``width`` numbers or nulls.
    """

    values: np.ndarray
    given: np.ndarray
    malformed: list[int]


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


class CocoFile:
    """A COCO file's entries, with the annotations sorted by image.

    Args:
        path: The file.
        exact_ids: Whether "1" and 1 are different ids, as they are to the hosts.

    Attributes:
        image: (M,), the index in ``images`` of each annotation's image, or -1.
        order: (M,), each annotation's position in the file.
    """

    def __init__(self, path: str, exact_ids: bool = False) -> None:
        from mmbatch.datasets.formats.coco_schema import decode

        document = decode(read_bytes(path, MAX_COCO_BYTES), path)
        self.path, self.images, self.categories = path, document.images, document.categories
        self.key: Callable[[Any], Hashable] = _exact_id if exact_ids else plain_id
        # Fields are packed in the file's order, and sorted as arrays. Visiting the entries in any
        # other order than their memory's takes several times as long.
        self._entries = document.annotations
        image = self._indices(self.images, self.in_file_order('image_id'))
        self.order = np.argsort(image, kind='stable')
        self.image = image[self.order]

    @cached_property
    def annotations(self) -> list[Any]:
        return [self._entries[index] for index in self.order.tolist()]

    def in_file_order(self, field: str) -> list[Any]:
        return list(map(attrgetter(field), self._entries))

    def lacks(self, field: str) -> bool:
        """Return whether no annotation has the field."""
        return all(map(is_, map(attrgetter(field), self._entries), repeat(...)))

    def where(self, field: str, test: Callable[[Any], bool]) -> np.ndarray:
        """Return a mask of the annotations whose ``field`` passes a test."""
        values = map(attrgetter(field), self._entries)
        return np.fromiter(map(test, values), bool, len(self.order))[self.order]

    def flags(self, field: str) -> np.ndarray:
        if self.lacks(field):
            return np.zeros(len(self.order), bool)
        return self.where(field, _TRUE.__contains__)

    def numbers(self, field: str) -> Column:
        if self.lacks(field):
            return _not_given(len(self.order), 1)
        return self._sorted(pack_numbers(self.in_file_order(field)))

    @cached_property
    def classes(self) -> np.ndarray:
        """(M,), the index in ``categories`` of each annotation's category, or -1."""
        return self._indices(self.categories, self.in_file_order('category_id'))[self.order]

    @cached_property
    def scales(self) -> np.ndarray:
        """(N, 2), the width and height that each image declares, or NaN."""
        return pack([[image.width, image.height] for image in self.images], 2).values

    @cached_property
    def boxes(self) -> Column:
        return self._sorted(pack(self.in_file_order('bbox'), 4))

    @cached_property
    def areas(self) -> Column:
        return self.numbers('area')

    @cached_property
    def keypoints(self) -> Column:
        """The keypoints, with as many values as most annotations have."""
        if self.lacks('keypoints'):
            return _not_given(len(self.order), 0)
        listed = self.in_file_order('keypoints')
        nested = (points for points in listed if isinstance(points, list) and points)
        lengths = Counter(len(p) * (3 if isinstance(p[0], list) else 1) for p in nested)
        count = self.check_keypoint_count(max(lengths, key=lengths.__getitem__, default=0) // 3)
        return self._sorted(pack(listed, 3 * count))

    def check_keypoint_count(self, count: int) -> int:
        if count > MAX_KEYPOINTS:
            raise InputError(
                f'{self.path} has {count:,} keypoints. The limit is {MAX_KEYPOINTS:,}.'
            )
        return count

    def _sorted(self, column: Column) -> Column:
        is_malformed = np.zeros(len(self.order), bool)
        is_malformed[column.malformed] = True
        malformed = np.flatnonzero(is_malformed[self.order]).tolist()
        return Column(column.values.take(self.order, 0), column.given[self.order], malformed)

    def _indices(self, entries: Sequence[Any], ids: list[Any]) -> np.ndarray:
        """Return the index of the last entry that has each id, or -1."""
        by_id = {self.key(each.id): i for i, each in enumerate(entries) if each.id is not ...}
        keys = ids if set(map(type, ids)) <= {int} else map(self.key, ids)
        return np.fromiter(map(by_id.get, keys, repeat(-1)), np.int64, len(ids))


def plain_id(id_: object) -> int | str:
    """Return an id as a whole number if it spells one, such as 7 for "7" or 7.0, or as text."""
    if isinstance(id_, int) or (isinstance(id_, float) and id_.is_integer()):
        return int(id_)
    text = id_.strip() if isinstance(id_, str) else '(no id)' if id_ in (..., None) else str(id_)
    is_number = text.isascii() and text.isdecimal() and len(text) < 100
    return int(text) if is_number and str(int(text)) == text else text


def _exact_id(id_: Any) -> Hashable:
    return repr(id_) if isinstance(id_, (list, dict)) else id_


def pack_ids(ids: list[Any]) -> np.ndarray:
    """Return ids as int64 if they all fit it, or else as text."""
    if not set(map(type, ids)) <= {int}:
        ids = list(map(plain_id, ids))
    try:
        return np.frombuffer(array('q', ids), np.int64)
    except (TypeError, OverflowError):
        return np.array([str(id_)[:_MAX_ID_LENGTH] for id_ in ids])


def pack_numbers(values: list[Any]) -> Column:
    """Pack a field that is one number."""
    try:
        numbers = np.frombuffer(array('d', values), float)
    except (TypeError, OverflowError):
        return pack([value if value is ... else [value] for value in values], 1)
    return Column(numbers[:, None], np.ones(len(values), bool), [])


def pack(rows: list[Any], width: int) -> Column:
    """Pack a field that is ``width`` numbers. A row is ``...`` if the field is left out."""
    if all(map(is_, rows, repeat(...))):
        return _not_given(len(rows), width)
    numbers, given, malformed = array('d'), np.ones(len(rows), bool), []
    for index, row in enumerate(rows):
        try:
            if len(row) == width:
                numbers.fromlist(row)
                continue
        except (TypeError, OverflowError):
            pass
        # mmpose accepts nested lists, and reads a null as NaN.
        nested = row if isinstance(row, list) else []
        flat = [v for inner in nested for v in (inner if isinstance(inner, list) else [inner])]
        is_numeric = set(map(type, flat)) <= {int, float, bool, type(None)}
        if row is not ... and not (flat and len(flat) == width and is_numeric):
            malformed.append(index)
        if row in (..., None, []):
            given[index], flat = False, [0] * width
        numbers.fromlist(list(map(_number, flat)) if len(flat) == width else [math.nan] * width)
    return Column(np.frombuffer(numbers, float).reshape(len(rows), width), given, malformed)


def _not_given(rows: int, width: int) -> Column:
    return Column(np.zeros((rows, width)), np.zeros(rows, bool), [])


def _number(value: Any) -> float:
    try:
        return float(value)
    except (TypeError, ValueError, OverflowError):
        return math.nan
