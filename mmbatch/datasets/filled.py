"""The boxes that a model adds to a source, and the COCO files and the data file that hold them."""

import json
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from itertools import chain
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import yaml

from mmbatch.datasets.formats.annotations import Annotations
from mmbatch.datasets.formats.coco import MODEL_LABELLED
from mmbatch.datasets.sources.dataset import Sources
from mmbatch.datasets.sources.names import NameIndex
from mmbatch.datasets.sources.source import Source
from mmbatch.storage.atomic import atomic_write

DATA_FILE = 'data.yaml'
Record = dict[str, Any]


class FoundBox(NamedTuple):
    """A model-labelled object. ``image`` is its image's index in the source's ``annotations``."""

    image: int
    label: int
    score: float
    box: list[float]
    polygons: list[list[float]] | None


@dataclass
class Filled:
    """What a model found in one source.

    Attributes:
        already_labelled: For each class, the boxes that were dropped as they overlap a label.
        damaged: The files that couldn't be decoded.
    """

    source: Source
    boxes: list[FoundBox] = field(default_factory=list)
    already_labelled: Counter[int] = field(default_factory=Counter)
    damaged: list[str] = field(default_factory=list)


def write_filled(dataset: Sources, found: Sequence[Filled], folder: Path) -> Path:
    """Write a COCO file for each source that has new boxes, and then the data file to train on."""
    classes = list(dataset.catalog.classes)
    content = dataset.catalog.data.to_dict()
    content['classes'] = classes
    for filled in (one for one in found if one.boxes):
        name, given = filled.source.source_name, filled.source.annotations
        entry, added = content['sources'][name], sorted({box.label for box in filled.boxes})
        # The source's `rename` still applies, so the file keeps the export's class names.
        names, renamed = list(given.class_names), NameIndex(entry.get('rename', ()))
        for label in added:
            names.append(classes[label])
            if classes[label] in renamed:
                names[-1] += ' (model-labelled)'
                entry['rename'][names[-1]] = classes[label]
        ids = {label: number for number, label in enumerate(added, len(given.class_names) + 1)}
        records = chain(_given_records(given), (_found_record(box, ids) for box in filled.boxes))
        _write_coco(folder / f'{name}.json', given, names, records)
        entry['train'] = f'./{name}.json'
        entry['images'] = {**entry.get('images', {}), 'train': given.folder}
    with atomic_write(folder / DATA_FILE, '.partial') as temporary:
        temporary.write_text(yaml.safe_dump(content, allow_unicode=True, sort_keys=False), 'utf-8')
    return folder / DATA_FILE


def _given_records(given: Annotations) -> Iterator[Record]:
    """Yield the source's own annotations, except those without an image, a class or a box."""
    boxes = given.xywh
    is_whole = (given.image >= 0) & (given.classes >= 0) & given.has_box & np.isfinite(boxes).all(1)
    for row in np.flatnonzero(is_whole).tolist():
        optional = {
            'segmentation': given.segmentation(row),
            'ignore': bool(given.is_ignored[row]),
            MODEL_LABELLED: bool(given.is_model_labelled[row]),
        }
        yield {
            'image_id': int(given.image[row]) + 1,
            'category_id': int(given.classes[row]) + 1,
            'bbox': boxes[row].tolist(),
            'area': float(np.nan_to_num(given.areas[row], nan=boxes[row, 2:].prod())),
            'iscrowd': int(given.is_crowd[row]),
            **{key: value for key, value in optional.items() if value},
        }


def _found_record(found: FoundBox, category_ids: dict[int, int]) -> Record:
    left, top, right, bottom = found.box
    return {
        'image_id': found.image + 1,
        'category_id': category_ids[found.label],
        'bbox': [round(value, 2) for value in (left, top, right - left, bottom - top)],
        'area': round((right - left) * (bottom - top), 2),
        'iscrowd': 0,
        **({'segmentation': found.polygons} if found.polygons else {}),
        MODEL_LABELLED: True,
        'score': round(found.score, 4),
    }


def _write_coco(
    path: Path, given: Annotations, names: list[str], records: Iterable[Record]
) -> None:
    """Write one record at a time, as a large source's would not fit into memory together."""
    is_background = given.may_be_empty & (np.diff(given.offsets) == 0)
    images = (
        {'file_name': file, 'width': int(width), 'height': int(height)}
        | ({'background': True} if is_background[image] else {})
        for image, (file, (width, height)) in enumerate(zip(given.files, given.scales, strict=True))
    )
    lists: dict[str, Iterable[Record]] = {
        'categories': ({'name': n} for n in names),
        'images': images,
        'annotations': records,
    }
    with atomic_write(path, '.partial') as temporary, temporary.open('w', encoding='ascii') as file:
        for opening, (key, items) in zip('{,,', lists.items(), strict=True):
            file.write(f'{opening}"{key}": [')
            for number, item in enumerate(items, 1):
                file.write(',' * (number > 1) + '\n' + json.dumps({'id': number, **item}))
            file.write('\n]')
        file.write('}\n')
