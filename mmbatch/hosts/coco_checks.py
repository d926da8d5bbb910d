"""Finds the entry of a COCO keypoint file that mmpose would crash on, lose or train to NaN."""

import json
import math
import os
from collections.abc import Callable, Iterator
from pathlib import Path

import numpy as np

from mmbatch.errors import InputError

Entry = dict[str, object]
Rule = tuple[Callable[[object], bool], str]


def check_coco_file(path: str, *, needs_boxes: bool = False, scored: bool = False) -> None:
    """Raise for the first wrong entry. A file of another format, or on a server, is left alone.

    Args:
        path: The annotation file.
        needs_boxes: Whether the dataset passes over an annotation that has no ``bbox``.
        scored: Whether an evaluator reads the file.
    """
    if not (os.path.isfile(path) and path.lower().endswith('.json')):
        return
    try:
        coco = json.loads(Path(path).read_bytes(), object_hook=_without_mask)
    except ValueError:
        return  # The dataset has its own way to read it, or has said why it can't.
    if isinstance(coco, dict) and 'images' in coco:
        for fault in _faults(coco, needs_boxes, scored):
            raise InputError(f'In {path}, {fault}')


def _without_mask(entry: Entry) -> Entry:
    entry.pop('segmentation', None)  # Most of a file's memory.
    return entry


def _is_whole(value: object) -> bool:
    return type(value) is int


def _is_size(value: object) -> bool:
    return isinstance(value, (int, float)) and 0 < value < math.inf


def _count_finite(value: object) -> int:
    """How many numbers ``value`` holds, or -1 unless all are finite as mmpose reads them."""
    try:
        if isinstance(value, list) and abs(sum(value)) < 1e30:
            return len(value)
    except TypeError:
        pass
    try:
        with np.errstate(over='ignore'):
            numbers = np.array(value, np.float32)
    except (TypeError, ValueError, OverflowError):
        return -1
    return numbers.size if np.isfinite(numbers).all() else -1


def _is_box(value: object) -> bool:
    numbers = isinstance(value, list) and set(map(type, value)) <= {int, float}
    return numbers and _count_finite(value) == 4


def _is_area(value: object) -> bool:
    return isinstance(value, (int, float)) and 0 <= value < 1e30


_WHOLE: Rule = (_is_whole, 'a whole number, written as 1 and not as 1.0 or "1"')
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
        'bbox': (_is_box, 'four finite numbers'),
        'keypoints': (
            lambda value: _count_finite(value) % 3 == 0,
            'finite numbers, three for each keypoint, with 0, 0, 0 for one that has no label',
        ),
        'area': (_is_area, 'a number from 0, or left out'),
        'iscrowd': (lambda value: value in (0, 1, None), '0 or 1'),
    },
}
_NOUNS = {'images': 'image', 'categories': 'category', 'annotations': 'annotation'}


def _faults(coco: Entry, needs_boxes: bool, scored: bool) -> Iterator[str]:
    parts: dict[str, list[Entry]] = {}
    for part, rules in _RULES.items():
        entries = coco.get(part, [])
        if not isinstance(entries, list) or not all(isinstance(each, dict) for each in entries):
            yield f'"{part}" must be a list of objects, but is {json.dumps(entries):.80}.'
            return
        parts[part] = entries
        for field, (holds, wanted) in {**rules, **({'id': _WHOLE} if scored else {})}.items():
            for entry in entries:
                if field in entry and not holds(entry[field]):
                    yield (
                        f'{_NOUNS[part]} {entry.get("id")} has "{field}": '
                        f'{json.dumps(entry[field]):.200}, which must be {wanted}.'
                    )
    yield from _shared_ids(parts['images'], 'images', 'file_name')
    yield from _shared_ids(parts['annotations'], 'annotations', 'image_id', 'keypoints')
    yield from _odd_annotations(parts['annotations'], needs_boxes)


def _shared_ids(entries: list[Entry], part: str, *fields: str) -> Iterator[str]:
    firsts: dict[str, Entry] = {}
    for entry in entries:
        first = firsts.setdefault(repr(entry.get('id')), entry)
        if (
            'id' in entry
            and first is not entry
            and any(first.get(f) != entry.get(f) for f in fields)
        ):
            yield (
                f"two {part} have the id {entry['id']}, so one would take the other's place. Give "
                'each its own id.'
            )


def _odd_annotations(annotations: list[Entry], needs_boxes: bool) -> Iterator[str]:
    firsts: dict[object, tuple[object, int]] = {}
    largest = 0.0
    for each in annotations:
        name, points, box = each.get('id'), each.get('keypoints'), each.get('bbox')
        if isinstance(box, list):
            largest = max(largest, *box)
        if not isinstance(points, list):
            continue
        if needs_boxes and box is None and any(points):
            yield f'annotation {name} has keypoints but no "bbox", so it would be lost. Add one.'
        other, count = firsts.setdefault(each.get('category_id'), (name, len(points)))
        if count != len(points):
            yield (
                f'annotation {name} has {len(points)} values in "keypoints", but annotation '
                f'{other} has {count}. Give 0, 0, 0 for each keypoint that has no label.'
            )
    if needs_boxes and 0 < largest < 1.5:
        yield 'every "bbox" runs from 0 to 1. Give boxes and keypoints in pixels.'
