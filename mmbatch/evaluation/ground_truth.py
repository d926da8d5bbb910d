"""Joins the COCO files of several sources into one that a metric can read."""

import json
from collections.abc import Mapping, Sequence
from operator import itemgetter
from pathlib import Path
from typing import Protocol

import numpy as np

from mmbatch.datasets.pipelines import pipeline_transforms
from mmbatch.hosts import has_class_name

Entry = dict[str, object]


class Source(Protocol):
    ann_file: str
    metainfo: Mapping[str, Sequence[str]]


class Converter(Protocol):
    """mmpose's ``KeypointConverter``."""

    num_keypoints: int
    mapping: Sequence[tuple[int | Sequence[int], int]]


def joined_id(image: object, file: int, files: int) -> object:
    """Return an image id that is unique across files, whose own ids each start at 0 or 1."""
    return int(image) * files + file if isinstance(image, (int, np.integer)) else f'{file}/{image}'


def converters_of(source: object) -> list[Converter]:
    return [
        transform
        for transform in pipeline_transforms(source)
        if has_class_name(transform, 'KeypointConverter')
    ]


def write_joined(sources: Sequence[Source], path: Path) -> bool:
    """Write all sources' annotations to ``path``, with the model's keypoints and classes.

    Return False if a source's file is not in COCO's format.
    """
    joined: dict[str, list[Entry]] = {'images': [], 'annotations': [], 'categories': []}
    for number, source in enumerate(sources):
        try:
            coco = json.loads(Path(source.ann_file).read_bytes())
            images, annotations, categories = (coco[part] for part in joined)
        except (OSError, ValueError, KeyError, TypeError):
            return False
        ids, categories = _categories(source, categories, annotations)
        by_id = {category['id']: category for category in joined['categories'] + categories}
        joined['categories'] = list(by_id.values())
        for image in images:
            joined['images'].append({**image, 'id': joined_id(image['id'], number, len(sources))})
        converters = converters_of(source)
        for each in (each for each in annotations if each['category_id'] in ids):
            if len(sources) > 1:
                each['id'] = len(joined['annotations']) + 1
            each['category_id'] = ids[each['category_id']]
            each['image_id'] = joined_id(each['image_id'], number, len(sources))
            if converters and 'keypoints' in each:
                _convert(each, converters)
            joined['annotations'].append(each)
    joined['categories'].sort(key=itemgetter('id'))
    path.write_text(json.dumps({'info': {}, **joined}))
    return True


def _categories(
    source: Source, listed: list[Entry], annotations: list[Entry]
) -> tuple[dict[object, object], list[Entry]]:
    """Return each category's new id, and the categories with those ids.

    In mmdet, two sources may use different category ids for the same label.
    """
    if not hasattr(source, 'cat_ids'):
        return {each['category_id']: each['category_id'] for each in annotations}, listed
    ids: dict[object, object] = {id_: label + 1 for label, id_ in enumerate(source.cat_ids)}
    return ids, [{**c, 'id': ids[c['id']]} for c in listed if c['id'] in ids]


def _convert(annotation: Entry, converters: Sequence[Converter]) -> None:
    points = np.array(annotation['keypoints'], float).reshape(-1, 3)
    for converter in converters:
        given, points = points, np.zeros((converter.num_keypoints, 3))
        for start, end in converter.mapping:
            ends = given[np.ravel(start)]
            points[end] = [*ends[:, :2].mean(0), ends[:, 2].min()]
    annotation['keypoints'] = points.ravel().tolist()
    annotation['num_keypoints'] = int((points[:, 2] > 0).sum())
