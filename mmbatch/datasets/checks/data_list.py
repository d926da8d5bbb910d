"""Reads the labels of any other dataset from its data list, one sample after another."""

import os
from collections.abc import Iterator, Mapping, Sized
from typing import cast

import numpy as np

from mmbatch.datasets.checks.labels import Finding, Labels, skeleton_names
from mmbatch.datasets.checks.rules import label_findings
from mmbatch.datasets.formats.annotations import Annotations
from mmbatch.datasets.formats.coco_file import pack_ids
from mmbatch.datasets.wrappers import data_info, metainfo_of

#: An image's index, an id, a box, (K, 3) keypoints and a class id.
_Row = tuple[int, object, object, np.ndarray | None, int]


def lists_only_its_folder(dataset: Sized) -> bool:
    """Return whether the dataset found its images in a folder, and has only class labels."""
    first = next(_infos(dataset), {})
    target_fields = 'instances', 'keypoints', 'seg_map_path'
    has_targets = any(first.get(name) is not None for name in target_fields)
    return not has_targets and not getattr(dataset, 'ann_file', None)


def _infos(dataset: Sized) -> Iterator[Mapping[str, object]]:
    if not hasattr(dataset, 'get_data_info'):  # As torchvision's folders keep them.
        listed = (one for one in getattr(dataset, 'samples', ()) if isinstance(one, tuple))
        return ({'img_path': one[0], 'gt_label': one[-1]} for one in listed)
    return (data_info(dataset, index) for index in range(len(dataset)))


def data_list_labels(dataset: Sized, trains: bool) -> Labels:
    images: dict[str, int] = {}
    scales: list[object] = []
    classes, masks = [], []
    rows: list[_Row] = []
    for info in _infos(dataset):
        if not isinstance(path := info.get('img_path'), (str, os.PathLike)):
            break  # Pixels that the dataset holds itself, or frames of a video.
        image = images.setdefault(os.fspath(path), len(images))
        if image == len(scales):
            scales.append((info.get('width') or np.nan, info.get('height') or np.nan))
            classes.append(info.get('gt_label'))
            masks.append(cast(str | None, info.get('seg_map_path')))
        if 'instances' in info or 'keypoints' in info:
            rows += [*_detection_rows(info, image), *_pose_rows(info, image)]
    rows.sort(key=lambda row: row[0])
    indices, ids, boxes, points, box_classes = zip(*rows, strict=True) if rows else [()] * 5
    shapes = {np.shape(each) for each in points}
    has_points = len(shapes) == 1 and shapes != {()}
    keypoints = np.array(points, np.float32) if has_points else np.zeros((len(ids), 0, 3))
    class_map, own_classes = np.unique(np.array(box_classes, int), return_inverse=True)
    found = Annotations.of(
        'data_list',
        str(getattr(dataset, 'ann_file', '') or getattr(dataset, 'data_root', '') or ''),
        '',
        list(images),
        indices,
        keypoint_names=_keypoint_names_in_file(dataset, keypoints.shape[1]),
        scales=np.array(scales, float).reshape(-1, 2),
        ids=pack_ids(list(ids)),
        classes=own_classes,
        boxes=np.array([(0,) * 4 if box is None else box for box in boxes], float).reshape(-1, 4),
        has_box=np.array([box is not None for box in boxes], bool),
        keypoints=keypoints,
    )
    labels = Labels(
        found,
        np.ones(len(images), bool),
        class_map,
        image_classes=classes if any(label is not None for label in classes) else (),
        masks=masks if any(masks) else (),
    )
    in_loss = dict.fromkeys(('bbox', 'keypoints'), np.full(len(rows), trains))
    unknown = _unknown_classes(labels, metainfo_of(dataset).get('classes'))
    labels.findings = [*label_findings(found, in_loss, skeleton_names(dataset)), *unknown]
    return labels


def _keypoint_names_in_file(dataset: object, count: int) -> list[str]:
    """Return the names of a category that has ``count`` keypoints. mmpose keeps the categories."""
    categories = metainfo_of(dataset).get('CLASSES') if count else None
    listed = (each.get('keypoints') or () for each in cast(list[dict], categories or []))
    return next((list(map(str, names)) for names in listed if len(names) == count), [])


def _detection_rows(info: Mapping[str, object], image: int) -> Iterator[_Row]:
    for number, each in enumerate(cast(list[dict[str, int]], info.get('instances') or ()), 1):
        box = each.get('bbox', 0)
        yield (
            image,
            number,
            box if np.shape(box) == (4,) else None,
            None,
            each.get('bbox_label', -1),
        )


def _pose_rows(info: Mapping[str, object], image: int) -> Iterator[_Row]:
    if (points := np.asarray(info.get('keypoints'))).ndim != 3:
        return
    boxes, ids = np.asarray(info.get('bbox')), np.ravel(np.asarray(info.get('id', ()))).tolist()
    visible = np.asarray(info.get('keypoints_visible', np.ones(points.shape[:2])))
    # A detector's boxes come with keypoints that are all 0, but marked as visible.
    labelled = visible.reshape(*points.shape[:2], -1)[..., :1] * points.any(-1, keepdims=True)
    for number, pose in enumerate(np.concatenate([points[..., :2], labelled], -1)):
        box = boxes[number] if boxes.shape == (len(points), 4) else None
        yield image, ids[number] if len(ids) == len(points) else number + 1, box, pose, -1


def _unknown_classes(labels: Labels, names: object) -> Iterator[Finding]:
    if not isinstance(names, (list, tuple)) or not names:
        return
    for image, given in enumerate(labels.image_classes):
        for label in given if isinstance(given, (list, tuple)) else [given]:
            if isinstance(label, (int, np.integer)) and not 0 <= label < len(names):
                message = f'has the label {label}, but there are {len(names)} classes, from 0'
                yield Finding('unknown_class', 'fault', message, image)
