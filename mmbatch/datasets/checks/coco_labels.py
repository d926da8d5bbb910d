"""Reads the labels of a COCO file, and works out which of them mmpose or mmdet drops.

The hosts' rules are applied to whole arrays here, as going through a data list takes far longer.
"""

import os
import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Protocol

import numpy as np

from mmbatch.datasets.checks.coco_file import CocoFile, Entry
from mmbatch.datasets.checks.labels import Finding, Labels, by_first_reason, indices_of
from mmbatch.datasets.wrappers import data_info

_NO_IMAGE, _FILTERED = 'its image is not listed', 'left out by indices or a filter'


class CocoDataset(Protocol):
    """A COCO dataset. Only mmpose's has ``data_mode``, and only mmdet's has ``cat_ids``."""

    data_prefix: Mapping[str, str]
    filter_cfg: Mapping[str, int] | None
    test_mode: bool
    data_mode: str
    cat_ids: Sequence[object]
    metainfo: Mapping[str, Sequence[str]]

    def __len__(self) -> int: ...


@dataclass(frozen=True)
class _Filtering:
    """What a host's dataset does with a file.

    Attributes:
        dropped: For each reason, a mask of the annotations that are dropped for it.
        dropped_images: The same for images.
        length: The dataset's length after those drops.
        in_loss: For each field, a mask of the annotations in which it reaches the loss.
    """

    dropped: dict[str, np.ndarray]
    dropped_images: dict[str, np.ndarray]
    length: int
    in_loss: dict[str, np.ndarray]


def coco_labels(coco: CocoFile, dataset: CocoDataset, is_pose: bool, trains: bool) -> Labels:
    images, annotations, folder = coco.images, coco.annotations, dataset.data_prefix.get('img', '')
    by_id = {_key(image.get('id')): index for index, image in enumerate(images)}
    corners, folder = coco.boxes.values.astype(float), os.path.join(folder, '')
    names = [str(image.get('file_name')) for image in images]
    with np.errstate(invalid='ignore'):
        corners[:, 2:] += corners[:, :2]
    points = coco.keypoints.values if is_pose else np.zeros((len(annotations), 0))
    labels = Labels(
        coco.path,
        files=[name if os.path.isabs(name) else folder + name for name in names],
        scales=np.array([_scale(image) for image in images], float).reshape(-1, 2),
        used=np.ones(len(images), bool),
        ids=[each.get('id') for each in annotations],
        image=np.array([by_id.get(_key(each.get('image_id')), -1) for each in annotations], int),
        boxes=corners,
        has_box=coco.boxes.given,
        keypoints=points.reshape(len(points), points.shape[1] // 3, 3),
        box_classes=np.full(len(annotations), -1),
        is_coco=True,
    )
    with np.errstate(invalid='ignore'):
        filtering = (_mmpose_filtering if is_pose else _mmdet_filtering)(coco, labels, dataset)
    reasons, left_out = filtering.dropped_images, np.zeros(len(annotations), bool)
    if filtering.length != len(dataset):
        reasons[_FILTERED], left_out = _filtered(labels, dataset)
    labels.dropped_images = by_first_reason(reasons)
    for unused in labels.dropped_images.values():
        labels.used[unused] = False
    left_out |= ~np.append(labels.used, False)[labels.image]
    labels.dropped = by_first_reason({**filtering.dropped, _FILTERED: left_out})
    labels.findings = _findings(coco, labels, filtering, ~left_out & trains)
    if not is_pose:
        labels.findings += _class_order(coco, dataset)
    return labels


def _key(id_: object) -> object:
    return repr(id_) if isinstance(id_, (list, dict)) else id_


def _scale(image: Entry) -> list[float]:
    sides = image.get('width'), image.get('height')
    return [side if isinstance(side, (int, float)) else np.nan for side in sides]


def _flags(coco: CocoFile, field: str) -> np.ndarray:
    return np.array([bool(each.get(field)) for each in coco.annotations], bool)


def _has_any(labels: Labels, annotations: np.ndarray) -> np.ndarray:
    images = labels.image[annotations & (labels.image >= 0)]
    return np.bincount(images, minlength=len(labels.files)) > 0


def _mmpose_filtering(coco: CocoFile, labels: Labels, dataset: CocoDataset) -> _Filtering:
    clipped = labels.boxes.clip(0, np.tile(labels.image_scales, 2) - 1)
    declares_none = np.array([each.get('num_keypoints') == 0 for each in coco.annotations], bool)
    has_none = labels.keypoints[..., :2].max((1, 2), initial=0) <= 0
    is_read = (labels.image >= 0) & coco.boxes.given & coco.keypoints.given
    dropped: dict[str, np.ndarray] = {
        _NO_IMAGE: labels.image < 0,
        'it has no box': ~coco.boxes.given,
        'it is a crowd': _flags(coco, 'iscrowd'),
        'it has no labelled keypoint': has_none,
        'its num_keypoints is 0': declares_none,
        'its box is empty or off the image': (clipped[:, 2:] - clipped[:, :2]).min(1) <= 0,
    }
    # Bottom-up samples hold even those annotations, and leave it to the pipeline to drop them.
    is_topdown = dataset.data_mode == 'topdown'
    kept = ~np.any(list(dropped.values()), 0) if is_topdown else is_read
    used = _has_any(labels, kept) | (dataset.test_mode and not is_topdown)
    images = {
        'it has no annotation': ~used & ~_has_any(labels, labels.image >= 0),
        'all its annotations are dropped': ~used,
    }
    in_loss = {
        'bbox': kept & ~np.isfinite(clipped).all(1),
        'keypoints': kept,
        'area': kept & (not is_topdown),
    }
    return _Filtering(dropped, images, int((kept if is_topdown else used).sum()), in_loss)


def _mmdet_filtering(coco: CocoFile, labels: Labels, dataset: CocoDataset) -> _Filtering:
    numbers = {id_: label for label, id_ in enumerate(dataset.cat_ids)}
    given = (_key(each.get('category_id')) for each in coco.annotations)
    labels.box_classes = np.array([numbers.get(id_, -1) for id_ in given], int)
    clipped = labels.boxes.clip(0, np.tile(labels.image_scales, 2))
    dropped: dict[str, np.ndarray] = {
        _NO_IMAGE: labels.image < 0,
        'it is marked as ignored': _flags(coco, 'ignore'),
        'its box is empty or off the image': ~((clipped[:, 2:] - clipped[:, :2]).min(1) > 0),
        'its box is under a pixel wide or high': coco.boxes.values[:, 2:].min(1) < 1,
        'its area is 0': coco.areas.values[:, 0] <= 0,
        "its category is not among the dataset's classes": labels.box_classes < 0,
        'it is a crowd': _flags(coco, 'iscrowd'),
    }
    filters = {} if dataset.test_mode else dataset.filter_cfg or {}
    is_empty = ~_has_any(labels, labels.box_classes >= 0) & bool(filters.get('filter_empty_gt'))
    images = {
        'it has no annotation, and filter_empty_gt is set': is_empty,
        'it is smaller than min_size': labels.scales.min(1) < filters.get('min_size', 0),
    }
    length = int((~np.any(list(images.values()), 0)).sum())
    return _Filtering(dropped, images, length, {'bbox': ~np.any(list(dropped.values()), 0)})


def _class_order(coco: CocoFile, dataset: CocoDataset) -> list[Finding]:
    """Report categories whose order isn't that of ``classes``. mmdet follows the file's order."""
    names = {_key(category.get('id')): category.get('name') for category in coco.categories}
    pairs = zip(dataset.cat_ids, dataset.metainfo['classes'], strict=False)
    for label, (id_, name) in enumerate(pairs):
        if names.get(id_, name) != name:
            message = (
                f'gives {names[id_]!r} the label {label}, which is {name!r} in the classes of the '
                'dataset. List the same categories in the same order in both'
            )
            return [Finding('class_order', 'doubt', message)]
    return []


def _filtered(labels: Labels, dataset: CocoDataset) -> tuple[np.ndarray, np.ndarray]:
    """Return masks of the images and of the annotations that the data list lacks."""
    files, ids = set(), set()
    # A top-down sample is one annotation, unless its box comes from a detector.
    by_id = getattr(dataset, 'data_mode', '') == 'topdown' and not getattr(dataset, 'bbox_file', '')
    for index in range(len(dataset)):
        info = data_info(dataset, index)
        files.add(info['img_path'])
        ids.add(_key(info['id']) if by_id else None)
    missing = [by_id and _key(id_) not in ids for id_ in labels.ids]
    return np.array([file not in files for file in labels.files], bool), np.array(missing, bool)


def _findings(coco: CocoFile, labels: Labels, rules: _Filtering, kept: np.ndarray) -> list[Finding]:
    found = []
    for field in ('bbox', 'area', 'keypoints') if labels.keypoints.size else ('bbox', 'area'):
        column, stops = coco.columns[field], kept & rules.in_loss.get(field, False)
        for index in sorted({*indices_of(coco.not_finite(field))} - {*column.malformed}):
            found.append(labels.not_finite(index, field, column.values[index], bool(stops[index])))
    for index, each in enumerate(coco.annotations):
        polygons = each.get('segmentation')
        if isinstance(polygons, list) and re.search(r'\b(nan|inf|None)\b', repr(polygons)):
            message = 'has a "segmentation" that is not finite'
            found.append(labels.finding_for(index, 'not_finite', 'fault', message))
    for index in indices_of(labels.image < 0):
        image_id = coco.annotations[index].get('image_id')
        message = f'has the image_id {image_id!r}, which no image has'
        found.append(labels.finding_for(index, 'no_image', 'fault', message))
    declared = {_key(category.get('id')) for category in coco.categories}
    for index in indices_of(labels.box_classes < 0) if declared else ():
        if _key(id_ := coco.annotations[index].get('category_id')) not in declared:
            message = f"has the category_id {id_!r}, which the file doesn't list"
            found.append(labels.finding_for(index, 'unknown_class', 'fault', message))
    return found
