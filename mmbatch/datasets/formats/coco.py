"""Reads COCO files: boxes, polygons, run-length masks and keypoints."""

import os
from collections.abc import Hashable, Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from mmbatch.datasets.formats.annotations import Annotations
from mmbatch.datasets.formats.coco_file import (
    CocoFile,
    gc_paused,
    pack,
    pack_ids,
    pack_numbers,
    plain_id,
)
from mmbatch.datasets.formats.coco_images import find_images
from mmbatch.datasets.formats.images import read_scales
from mmbatch.datasets.formats.segmentations import box_around, pack_segmentations
from mmbatch.datasets.sources.names import name_key
from mmbatch.errors import InputError
from mmbatch.storage.text import normalize_name

#: The key that is true in an annotation which a model made.
MODEL_LABELLED = 'model_labelled'
_MAX_SIDE = 2**20


@gc_paused()
def read_coco(path: str, images: str | None = None, split: str = 'train') -> Annotations:
    """Read a COCO file. Without ``images``, their folder is looked for near the file."""
    coco = CocoFile(path := os.path.abspath(path))
    _check_categories(coco)
    _join_repeated_images(coco)
    folder, files = find_images(path, [image.file_name for image in coco.images], images, split)
    is_measured = _fill_in_scales(coco, folder, files)
    found = annotations_of(coco, folder, files)
    if union := _keypoints_by_name(coco):
        counts = (union[0][..., 2] > 0).sum(1)
        found = replace(found, keypoints=union[0], keypoint_names=union[1], num_keypoints=counts)
    for row in np.flatnonzero(found.has_mask & ~found.boxes.any(1)).tolist():
        if isinstance(polygons := found.segmentation(row), list):
            found.boxes[row], found.has_box[row] = box_around(polygons), True
    # Some tools write an area of 0 for every object.
    areas = np.where((found.areas > 0) & (found.areas <= _MAX_SIDE**2), found.areas, np.nan)
    return replace(found, areas=areas, is_measured=is_measured)


def annotations_of(coco: CocoFile, folder: str, files: Sequence[str]) -> Annotations:
    """Return the file's labels as they are written. Nothing is mended or refused."""
    corners, width = coco.boxes.values.copy(), coco.keypoints.values.shape[1]
    with np.errstate(invalid='ignore', over='ignore'):
        corners[:, 2:] += corners[:, :2]
        corners[np.abs(corners) > np.finfo(np.float32).max] *= np.inf
        keypoints = coco.keypoints.values.astype(np.float32).reshape(len(corners), width // 3, 3)
    declared = coco.numbers('num_keypoints')
    is_declared = declared.given & (np.abs(declared.values[:, 0]) <= width)
    counts = np.where(is_declared, declared.values[:, 0], (keypoints[..., 2] > 0).sum(1))
    image_scales = np.vstack([coco.scales, [np.nan] * 2])[coco.image]
    segmentations, has_mask = pack_segmentations(
        coco.in_file_order('segmentation'), coco.order, image_scales
    )
    listed = (_keypoint_names(coco, index) for index in _classes_with_keypoints(coco))
    return Annotations.of(
        'coco',
        coco.path,
        folder,
        files,
        coco.image,
        class_names=[_name(category.name) for category in coco.categories],
        class_ids=[plain_id(category.id) for category in coco.categories],
        keypoint_names=next((names for names in listed if 3 * len(names) == width), []),
        image_ids=pack_ids([image.id for image in coco.images]),
        scales=coco.scales,
        crowd_index=pack_numbers([image.crowd_index for image in coco.images]).values[:, 0],
        may_be_empty=np.array([image.background is True for image in coco.images], bool),
        ids=pack_ids(coco.in_file_order('id'))[coco.order],
        classes=coco.classes,
        boxes=corners,
        has_box=coco.boxes.given.copy(),
        areas=np.where(coco.areas.given, coco.areas.values[:, 0], np.nan),
        is_crowd=coco.flags('iscrowd'),
        is_ignored=coco.flags('ignore'),
        is_model_labelled=coco.flags(MODEL_LABELLED),
        keypoints=keypoints,
        num_keypoints=counts.astype(np.int64),
        segmentations=segmentations,
        has_mask=has_mask,
    )


def _name(name: object) -> str:
    return normalize_name(str(name)) if isinstance(name, (str, int, float)) else ''


def _keypoint_names(coco: CocoFile, category: int) -> list[str]:
    names = coco.categories[category].keypoints
    return list(map(_name, names)) if isinstance(names, list) else []


def _classes_with_keypoints(coco: CocoFile) -> list[int]:
    return np.unique(coco.classes[coco.keypoints.given & (coco.classes >= 0)]).tolist()


def _keypoints_by_name(coco: CocoFile) -> tuple[np.ndarray, list[str]] | None:
    """Put categories that have different skeletons onto their union. None if they have one."""
    skeletons = {index: _keypoint_names(coco, index) for index in _classes_with_keypoints(coco)}
    keys = {index: tuple(map(name_key, names)) for index, names in skeletons.items()}
    if len(set(keys.values()) - {()}) < 2:
        return None
    union: dict[str, str] = {}
    for name in (name for names in skeletons.values() for name in names):
        union.setdefault(name_key(name), name)
    shape = len(coco.image), coco.check_keypoint_count(len(union)), 3
    keypoints, listed = np.zeros(shape, np.float32), coco.in_file_order('keypoints')
    for index, names in keys.items():
        rows = np.flatnonzero(coco.classes == index)
        values = pack([listed[at] for at in coco.order[rows]], 3 * len(names)).values
        if names and len(set(names)) == len(names):
            with np.errstate(over='ignore'):
                columns = list(map(list(union).index, names))
                keypoints[rows[:, None], columns] = values.reshape(len(rows), -1, 3)
        else:
            keypoints[rows[coco.keypoints.given[rows]]] = np.nan
    return keypoints, list(union.values())


def _check_categories(coco: CocoFile) -> None:
    """Refuse categories that leave the class of some annotation in doubt."""
    used = {coco.key(coco.categories[index].id) for index in np.unique(coco.classes) if index >= 0}
    names: dict[Hashable, str] = {}
    for category in coco.categories:
        id_, name = coco.key(category.id), _name(category.name)
        if id_ in used and not name:
            raise InputError(f'In {coco.path}, category {id_} has no "name". Give it one.')
        if id_ in used and names.setdefault(id_, name) != name:
            raise InputError(
                f'In {coco.path}, the categories {names[id_]!r:.80} and {name!r:.80} both have the '
                f'id {id_}. Give each its own id.'
            )
    rows = np.flatnonzero(coco.classes < 0).tolist()
    unlisted = {coco.key(coco.annotations[row].category_id): row for row in reversed(rows)}
    ids = sorted(id_ for each in coco.categories if isinstance(id_ := plain_id(each.id), int))
    # One list counts from 0 and the other from 1, so every class may be off by one.
    shifts = [(ids[0] - 1, ids[-1]), (ids[-1] + 1, ids[0])] if ids else []
    suspects = [beyond for beyond, last in shifts if beyond in unlisted and last not in used]
    for suspect in suspects if used else list(unlisted)[-1:]:
        raise InputError(
            f'In {coco.path}, annotation {plain_id(coco.annotations[unlisted[suspect]].id)} has '
            f'the category_id {suspect!r:.80}, which "categories" does not list. The two may be '
            'numbered differently. Correct the ids, or list that category.'
        )


def _join_repeated_images(coco: CocoFile) -> None:
    """Keep one entry for an image that is listed twice. Refuse two images with one id."""
    used, kept = set(np.unique(coco.image).tolist()), {}
    last: dict[Hashable, tuple[int, Any]] = {}
    for index, image in reversed(list(enumerate(coco.images))):
        if not (isinstance(image.file_name, str) and image.file_name.strip()):
            raise InputError(f'In {coco.path}, image {plain_id(image.id)} has no "file_name".')
        chosen, file = last.setdefault(coco.key(image.id), (index, image.file_name))
        if file != image.file_name and chosen in used:
            raise InputError(
                f'In {coco.path}, the images {image.file_name:.200} and {file:.200} both have the '
                f'id {plain_id(image.id)}, so its annotations could belong to either. Give each '
                'its own id.'
            )
        if chosen == index or file != image.file_name:
            kept[index] = image
    if len(kept) < len(coco.images):
        indices = sorted(kept)
        coco.images = [kept[index] for index in indices]
        coco.image = np.where(coco.image < 0, -1, np.searchsorted(indices, coco.image))


def _fill_in_scales(coco: CocoFile, folder: str, files: Sequence[str]) -> np.ndarray:
    """Read the size of each image for which the file gives none. Return a mask of those images."""
    is_unknown = ~np.all((coco.scales >= 1) & (coco.scales <= _MAX_SIDE), axis=1)
    if len(unknown := np.flatnonzero(is_unknown)):
        coco.scales[unknown], damaged = read_scales(folder, [files[i] for i in unknown.tolist()])
        for _, file, _ in damaged:
            raise InputError(f'{coco.path} gives no size for {file}, which is damaged. Remove it.')
    coco.scales.round(out=coco.scales)
    return is_unknown
