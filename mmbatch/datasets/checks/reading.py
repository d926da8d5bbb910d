"""Reads the labels of any dataset that holds samples itself."""

import os
from collections.abc import Iterator, Mapping, Sequence, Sized
from typing import cast

import numpy as np

from mmbatch.datasets.checks.coco_file import malformed_entries, read_coco_file
from mmbatch.datasets.checks.coco_labels import CocoDataset, coco_labels
from mmbatch.datasets.checks.labels import Finding, Labels
from mmbatch.datasets.wrappers import data_info, metainfo_of
from mmbatch.hosts import has_class_name
from mmbatch.hosts.private_names import require_private_names

#: An id, a box, (K, 3) keypoints and a class id.
_Annotation = tuple[object, object, np.ndarray | None, int]


def read_labels(dataset: Sized, trains: bool) -> Labels:
    """Read the dataset's labels. ``trains`` says whether they go to a loss or to an evaluator."""
    require_private_names('reading datasets', dataset)
    is_pose = has_class_name(dataset, 'BaseCocoStyleDataset')
    stock, reader = ('BaseCocoStyleDataset', '_load_annotations')
    if not is_pose:
        stock, reader = 'CocoDataset', 'load_data_list'
    # Some datasets read the file their own way, and some make boxes from other fields.
    is_read, is_parsed = (
        getattr(getattr(dataset, name, None), '__qualname__', '').startswith(f'{stock}.')
        for name in (reader, 'parse_data_info')
    )
    is_known = is_read and (is_pose or (is_parsed and hasattr(dataset, 'cat_ids')))
    coco = read_coco_file(str(getattr(dataset, 'ann_file', ''))) if is_known else None
    if coco and is_parsed:
        labels = coco_labels(coco, cast(CocoDataset, dataset), is_pose, trains)
    else:
        labels = _read_data_list(dataset, trains)
    if coco and is_pose:
        faults = malformed_entries(coco, scored=not trains)
        labels.findings[:0] = [Finding('malformed', 'fault', text, stops=True) for text in faults]
    if count := labels.keypoints.shape[1]:
        labels.keypoint_names = _keypoint_names(dataset, count)
    return labels


def lists_only_its_folder(dataset: Sized) -> bool:
    """Return whether the dataset found its images in a folder, and has only class labels."""
    first = next(_infos(dataset), {})
    has_targets = any(
        first.get(name) is not None for name in ('instances', 'keypoints', 'seg_map_path')
    )
    return not has_targets and not getattr(dataset, 'ann_file', None)


def keypoint_names_in_file(dataset: object, count: int) -> list[str]:
    """Return the keypoints' names in the annotation file, if a category has ``count`` of them."""
    categories = cast(list[dict[str, list[str]]], metainfo_of(dataset).get('CLASSES') or [])
    listed = (category.get('keypoints') or () for category in categories)
    return next((list(map(str, names)) for names in listed if len(names) == count), [])


def _keypoint_names(dataset: object, count: int) -> Sequence[str]:
    """Return the keypoints' names. The file's come first: the metainfo may be the model's."""
    known = cast(dict[int, str], metainfo_of(dataset).get('keypoint_id2name', {})).values()
    return keypoint_names_in_file(dataset, count) or (
        list(map(str, known)) if len(known) == count else ()
    )


def is_on_this_machine(dataset: object, labels: Labels) -> bool:
    """Return whether the images are local files, and don't come from a storage back end."""
    transforms = getattr(getattr(dataset, 'pipeline', None), 'transforms', ())
    backends = (getattr(one, 'backend_args', None) for one in (dataset, *transforms))
    is_mapped = any(given and given.get('backend', 'local') != 'local' for given in backends)
    return not is_mapped and not any('://' in file for file in labels.files[:1])


def _infos(dataset: Sized) -> Iterator[Mapping[str, object]]:
    if not hasattr(dataset, 'get_data_info'):  # As torchvision's folders keep them.
        listed = (one for one in getattr(dataset, 'samples', ()) if isinstance(one, tuple))
        return ({'img_path': one[0], 'gt_label': one[-1]} for one in listed)
    return (data_info(dataset, index) for index in range(len(dataset)))


def _read_data_list(dataset: Sized, trains: bool) -> Labels:
    image_indices: dict[str, int] = {}
    scales: list[object] = []
    classes, masks, images = [], [], []
    annotations: list[_Annotation] = []
    for info in _infos(dataset):
        if not isinstance(path := info.get('img_path'), (str, os.PathLike)):
            break  # Pixels that the dataset holds itself, or frames of a video.
        position = image_indices.setdefault(os.fspath(path), len(image_indices))
        if position == len(scales):
            scales.append((info.get('width') or np.nan, info.get('height') or np.nan))
            classes.append(info.get('gt_label'))
            masks.append(cast(str | None, info.get('seg_map_path')))
        if 'instances' in info or 'keypoints' in info:
            annotations += (new := [*_detection_annotations(info), *_pose_annotations(info)])
            images += [position] * len(new)
    ids, boxes, points, box_classes = zip(*annotations, strict=True) if annotations else [()] * 4
    shapes = {np.shape(each) for each in points}
    has_points = len(shapes) == 1 and shapes != {()}
    labels = Labels(
        str(getattr(dataset, 'ann_file', '') or getattr(dataset, 'data_root', '') or ''),
        files=list(image_indices),
        scales=np.array(scales, float).reshape(-1, 2),
        used=np.ones(len(image_indices), bool),
        ids=ids,
        image=np.array(images, int),
        boxes=np.array([(0,) * 4 if box is None else box for box in boxes], float).reshape(-1, 4),
        has_box=np.array([box is not None for box in boxes], bool),
        keypoints=np.array(points, np.float32) if has_points else np.zeros((len(ids), 0, 3)),
        box_classes=np.array(box_classes, int),
        image_classes=classes if any(label is not None for label in classes) else (),
        masks=masks if any(masks) else (),
    )
    for field, values in (('bbox', labels.boxes), ('keypoints', labels.keypoints)):
        for position in sorted(set(np.nonzero(~np.isfinite(values))[0].tolist())):
            labels.findings.append(labels.not_finite(position, field, values[position], trains))
    labels.findings += _unknown_classes(labels, metainfo_of(dataset).get('classes'))
    return labels


def _detection_annotations(info: Mapping[str, object]) -> Iterator[_Annotation]:
    for number, each in enumerate(cast(list[dict[str, int]], info.get('instances') or ()), 1):
        box = each.get('bbox', 0)
        yield number, box if np.shape(box) == (4,) else None, None, each.get('bbox_label', -1)


def _pose_annotations(info: Mapping[str, object]) -> Iterator[_Annotation]:
    if (points := np.asarray(info.get('keypoints'))).ndim != 3:
        return
    boxes, ids = np.asarray(info.get('bbox')), np.ravel(np.asarray(info.get('id', ()))).tolist()
    visible = np.asarray(info.get('keypoints_visible', np.ones(points.shape[:2])))
    # A detector's boxes come with keypoints that are all 0, but marked as visible.
    labelled = visible.reshape(*points.shape[:2], -1)[..., :1] * points.any(-1, keepdims=True)
    for number, pose in enumerate(np.concatenate([points[..., :2], labelled], -1)):
        box = boxes[number] if boxes.shape == (len(points), 4) else None
        yield ids[number] if len(ids) == len(points) else number + 1, box, pose, -1


def _unknown_classes(labels: Labels, names: object) -> Iterator[Finding]:
    if not isinstance(names, (list, tuple)) or not names:
        return
    for image, given in enumerate(labels.image_classes):
        for label in given if isinstance(given, (list, tuple)) else [given]:
            if isinstance(label, (int, np.integer)) and not 0 <= label < len(names):
                message = f'has the label {label}, but there are {len(names)} classes, from 0'
                yield Finding('unknown_class', 'fault', message, image)
