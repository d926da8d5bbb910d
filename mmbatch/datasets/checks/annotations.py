"""Reads the labels of each source of a run's datasets, and runs the checks that need no image."""

import os
from collections.abc import Iterator, Mapping, Sequence, Sized
from contextlib import suppress
from dataclasses import dataclass
from functools import cached_property, lru_cache
from typing import cast

import numpy as np

from mmbatch.datasets.checks.coco_file import gc_paused, malformed_entries, read_coco_file
from mmbatch.datasets.checks.coco_labels import CocoDataset, coco_labels
from mmbatch.datasets.checks.geometry import are_all_fractions, geometry_findings
from mmbatch.datasets.checks.labels import Finding, Labels, indices_of
from mmbatch.datasets.masks import MaskClasses
from mmbatch.datasets.source_names import shown_names
from mmbatch.datasets.wrappers import data_info, leaf_datasets, metainfo_of, sources_of
from mmbatch.hosts import has_class_name
from mmbatch.hosts.private_names import require_private_names

TRAINING, VALIDATION, TEST = 'training', 'validation', 'test'
#: An id, a box, (K, 3) keypoints and a class id.
_Annotation = tuple[object, object, np.ndarray | None, int]


@dataclass(frozen=True)
class DatasetCheck:
    """The labels and findings of one leaf dataset. A concatenated source has several.

    Attributes:
        is_local: Whether its images can be opened as files.
    """

    split: str
    source: str
    dataset: Sized
    labels: Labels
    is_local: bool

    @cached_property
    def mask_classes(self) -> MaskClasses | None:
        return MaskClasses.of(self.dataset)


@gc_paused()
def check_datasets(datasets: Mapping[str, object], folders: bool = True) -> list[DatasetCheck]:
    """Check the dataset of each split. The findings are in each result's ``labels``.

    With ``folders=False``, datasets of class folders are skipped, as only their pixels can be
    wrong.
    """
    found = []
    for split, whole in datasets.items():
        for name, source in zip(shown_names(whole), sources_of(whole), strict=True):
            for dataset in leaf_datasets(source):
                if not folders and _lists_only_its_folder(dataset):
                    continue
                labels = _read_labels(dataset, trains=split == TRAINING)
                labels.findings += geometry_findings(labels)
                if split == TRAINING and are_all_fractions(labels):
                    message = 'every "bbox" runs from 0 to 1. Give boxes and keypoints in pixels.'
                    labels.findings.insert(0, Finding('malformed', 'fault', message, stops=True))
                is_local = _is_local(dataset, labels)
                labels.findings += _missing_files(labels) if is_local else ()
                found.append(DatasetCheck(split, name, dataset, labels, is_local))
    _find_shared_files(found)
    return found


def _missing_files(labels: Labels) -> Iterator[Finding]:
    """Yield the missing images and masks. Listing each folder beats asking for each file."""

    @lru_cache(maxsize=4096)
    def listing(folder: str) -> frozenset[str]:
        with suppress(OSError, ValueError):
            return frozenset(os.listdir(folder or '.'))
        return frozenset()

    def exists(path: str) -> bool:
        folder, _, name = path.rpartition(os.sep)
        return name in listing(folder) or os.path.exists(path)

    for image in indices_of(labels.used):
        if not exists(labels.files[image]):
            yield Finding('missing_file', 'fault', 'does not exist', image)
        if labels.masks and (mask := labels.masks[image]) and not exists(mask):
            yield Finding('missing_file', 'fault', f'has no mask at {mask}', image)


def _find_shared_files(checks: Sequence[DatasetCheck]) -> None:
    real_folder = lru_cache(maxsize=4096)(os.path.realpath)

    def files(check: DatasetCheck) -> Iterator[tuple[int, tuple[str, str]]]:
        for image in indices_of(check.labels.used):
            folder, _, name = check.labels.files[image].rpartition(os.sep)
            yield image, (real_folder(folder), name)

    validation = (check for check in checks if check.split == VALIDATION)
    held_out = {file: check.source for check in validation for _, file in files(check)}
    for check in (check for check in checks if check.split == TRAINING and held_out):
        for image, file in files(check):
            if file in held_out:
                message = f'is also in the validation source {held_out[file]}'
                check.labels.findings.append(Finding('in_both_splits', 'doubt', message, image))


def _read_labels(dataset: Sized, trains: bool) -> Labels:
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


def _lists_only_its_folder(dataset: Sized) -> bool:
    """Return whether the dataset found its images in a folder, and has only class labels."""
    first = next(_infos(dataset), {})
    target_fields = 'instances', 'keypoints', 'seg_map_path'
    has_targets = any(first.get(name) is not None for name in target_fields)
    return not has_targets and not getattr(dataset, 'ann_file', None)


def keypoint_names_in_file(dataset: object, count: int) -> list[str]:
    """Return the keypoints' names in the annotation file, if a category has ``count`` of them."""
    categories = cast(list[dict[str, list[str]]], metainfo_of(dataset).get('CLASSES') or [])
    listed = (category.get('keypoints') or () for category in categories)
    return next((list(map(str, names)) for names in listed if len(names) == count), [])


def _keypoint_names(dataset: object, count: int) -> Sequence[str]:
    """Return the keypoints' names. The file's come first: the metainfo may be the model's."""
    known = cast(dict[int, str], metainfo_of(dataset).get('keypoint_id2name', {})).values()
    in_metainfo = list(map(str, known)) if len(known) == count else []
    return keypoint_names_in_file(dataset, count) or in_metainfo


def _is_local(dataset: object, labels: Labels) -> bool:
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
