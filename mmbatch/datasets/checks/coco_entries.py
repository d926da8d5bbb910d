"""Finds the entries of a COCO file that mmdet or mmpose would crash on, or mix up.

``Sources`` reads most of them as they are meant. The hosts' own datasets are stricter.
"""

import json
import math
import os
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import numpy as np

from mmbatch.datasets.checks.labels import Finding, Labels
from mmbatch.datasets.formats.coco import annotations_of
from mmbatch.datasets.formats.coco_file import CocoFile, gc_paused
from mmbatch.errors import InputError

#: A test of a field's value, and what it asks for. A field that is left out is ``...``.
Rule = tuple[Callable[[Any], bool], str]

_MAX_LISTED = 100
_NOUNS = {'images': 'image', 'categories': 'category', 'annotations': 'annotation'}


def _is_number(value: object) -> bool:
    return isinstance(value, (int, float))


def _is_box(value: object) -> bool:
    return isinstance(value, list) and len(value) == 4 and all(map(_is_number, value))


def _if_given(rule: Rule) -> Rule:
    return lambda value: value is ... or rule[0](value), rule[1]


_WHOLE: Rule = (lambda v: type(v) is int, 'a whole number, written as 1 and not as 1.0 or "1"')
_ID: Rule = (lambda value: isinstance(value, (int, float, str)), 'a number or a text')
_SIZE: Rule = (lambda value: _is_number(value) and 0 < value < math.inf, 'a number above 0')
_CROWD: Rule = (lambda value: value in (0, 1, None, ...), '0 or 1')
_AREA = 'a number from 0, or left out'
_IMAGE = {
    'file_name': (lambda value: isinstance(value, str) and bool(value), 'a path'),
    'width': _SIZE,
    'height': _SIZE,
}
_Rules = dict[str, dict[str, Rule]]
_MMPOSE: _Rules = {
    'images': {field: _if_given(rule) for field, rule in {'id': _WHOLE, **_IMAGE}.items()},
    'categories': {'id': _if_given(_WHOLE)},
    'annotations': {
        'image_id': _if_given(_WHOLE),
        'category_id': _if_given(_WHOLE),
        'iscrowd': _CROWD,
    },
}
_MMPOSE_METRIC: _Rules = {
    'annotations': {'id': _if_given(_WHOLE), 'area': (lambda value: value is not None, _AREA)}
}
#: What mmdet needs to build a dataset.
_MMDET: _Rules = {
    'images': {'id': _ID, **_IMAGE},
    'categories': {'id': _ID, 'name': (lambda value: value is not ..., "the class's name")},
    'annotations': {
        **dict.fromkeys(('id', 'image_id', 'category_id'), _ID),
        'bbox': (_is_box, 'four numbers'),
        'area': (_is_number, "the object's area in pixels, or its box's"),
    },
}
_COLUMNS = {
    'bbox': 'four finite numbers',
    'keypoints': 'finite numbers, three for each keypoint, with 0, 0, 0 for one that has no label',
    'area': _AREA,
}


class MalformedFileError(InputError):
    """A COCO file from which a host can't build its dataset. ``labels`` has all the findings."""

    labels: Labels


def open_coco_file(path: str) -> CocoFile | None:
    """Parse a file as the hosts do. Return None if it has another format, or is not local."""
    if not (os.path.isfile(path) and path.lower().endswith('.json')):
        return None
    try:
        return CocoFile(path, exact_ids=True)
    except InputError as error:
        if 'at `$.' in str(error):  # It has COCO's lists, but something else is in one.
            raise
        return None  # The dataset has its own way to read it, or has said why it can't.


@gc_paused()
def check_coco_file(path: str, *, is_pose: bool = True, scored: bool = False) -> None:
    """Raise a ``MalformedFileError`` if mmpose, or else mmdet, can't load the file."""
    if (coco := open_coco_file(path)) is None:
        return
    if is_pose:
        findings = [*mmpose_findings(coco, scored), *_not_finite(coco)]
    else:
        findings = [*_broken_rules(coco, _MMDET), *_shared_ids(coco, 'annotations')]
    if findings:
        error = MalformedFileError(f'In {path}, {findings[0].text}')
        annotations = annotations_of(coco, '', [str(image.file_name) for image in coco.images])
        error.labels = Labels(annotations, np.zeros(len(coco.images), bool), findings=findings)
        raise error


def mmpose_findings(coco: CocoFile, scored: bool) -> Iterator[Finding]:
    """``scored`` says whether an evaluator reads the file, which needs more fields."""
    yield from _broken_rules(coco, _MMPOSE)
    yield from _broken_rules(coco, _MMPOSE_METRIC) if scored else ()
    for field, column in (
        ('bbox', coco.boxes),
        ('keypoints', coco.keypoints),
        ('area', coco.areas),
    ):
        wanted = _COLUMNS[field]
        if field == 'keypoints':
            wanted += f', and as many as in the other annotations: {column.values.shape[1]}'
        yield from _findings(coco, 'annotations', column.malformed, field, wanted)
    yield from _shared_ids(coco, 'images', 'file_name')
    yield from _shared_ids(coco, 'annotations', 'image_id', 'keypoints')


def mmdet_findings(coco: CocoFile, scored: bool) -> Iterator[Finding]:
    """Yield what is still wrong in a file from which mmdet has built a dataset."""
    yield from _shared_ids(coco, 'images', 'file_name')
    yield from _broken_rules(coco, {'annotations': {'iscrowd': _CROWD}})
    used = np.unique(coco.classes[coco.classes >= 0]).tolist()
    unnamed = [index for index in used if coco.categories[index].name in (None, '')]
    yield from _findings(coco, 'categories', unnamed, 'name', "the class's name")
    if scored:
        rows = np.flatnonzero(coco.where('iscrowd', (..., None).__contains__)).tolist()
        # mmbatch's commands take it as 0.
        wanted = "0 or 1 for mmdet's own scripts to score the file"
        yield from _findings(coco, 'annotations', rows, 'iscrowd', wanted, stops=False)


def _not_finite(coco: CocoFile) -> Iterator[Finding]:
    for field, column in (
        ('bbox', coco.boxes),
        ('keypoints', coco.keypoints),
        ('area', coco.areas),
    ):
        rows = np.flatnonzero(is_not_finite(column.values, field)).tolist()
        rows = sorted({*rows} - {*column.malformed})
        yield from _findings(coco, 'annotations', rows, field, _COLUMNS[field])


def is_not_finite(values: np.ndarray, field: str) -> np.ndarray:
    """Return a mask of the rows that would make a loss NaN. The OKS loss takes an area's root."""
    most = np.finfo(np.float32).max
    is_inside = (values >= (0 if field == 'area' else -most)) & (values <= most)
    return np.asarray(~is_inside.all(1))


def _broken_rules(coco: CocoFile, rules: _Rules) -> Iterator[Finding]:
    for part, fields in rules.items():
        for field, (is_valid, wanted) in fields.items():
            if part == 'annotations':
                valid = coco.where(field, is_valid)
            else:
                valid = np.array([is_valid(getattr(e, field)) for e in getattr(coco, part)], bool)
            yield from _findings(coco, part, np.flatnonzero(~valid).tolist(), field, wanted)


def _shared_ids(coco: CocoFile, part: str, *fields: str) -> Iterator[Finding]:
    """Report entries that have one id. With ``fields``, only if they differ in one of those."""
    firsts: dict[object, Any] = {}
    for entry in getattr(coco, part):
        first = firsts.setdefault(coco.key(entry.id), entry)
        if first is entry or entry.id is ...:
            continue
        if not fields or any(getattr(first, field) != getattr(entry, field) for field in fields):
            text = (
                f"two {part} have the id {entry.id}, so one would take the other's place. Give "
                'each its own id.'
            )
            yield Finding('malformed', 'fault', text, stops=True)
            return


def _findings(
    coco: CocoFile, part: str, indices: Sequence[int], field: str, wanted: str, stops: bool = True
) -> Iterator[Finding]:
    """Describe the first entries. A tool that writes one wrong often writes all of them so."""
    for index in indices[:_MAX_LISTED]:
        entry = getattr(coco, part)[index]
        name = f'{_NOUNS[part]} {"without an id" if entry.id is ... else entry.id}'
        value = getattr(entry, field)
        has = f'no "{field}"' if value is ... else f'"{field}": {json.dumps(value):.200}'
        text = f'{name} has {has}, which must be {wanted}.'
        if index == indices[0] and len(indices) > 1:
            text += f' Another {len(indices) - 1:,} have this fault.'
        row = index if part == 'annotations' else None
        yield Finding('malformed', 'fault', text, annotation=row, stops=stops)
