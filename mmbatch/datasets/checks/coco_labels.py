"""Reads the labels of a host's COCO dataset, and works out which of them mmpose or mmdet drops.

The hosts' rules are applied to whole arrays here, as going through a data list takes far longer.
"""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Protocol

import numpy as np

from mmbatch.datasets.checks.classes import misnumbered_classes
from mmbatch.datasets.checks.coco_entries import is_not_finite, mmdet_findings, mmpose_findings
from mmbatch.datasets.checks.labels import FILTERED, Finding, Labels, indices_of, skeleton_names
from mmbatch.datasets.checks.rules import label_findings, not_finite
from mmbatch.datasets.formats import annotations as reasons
from mmbatch.datasets.formats.annotations import Annotations, Texts
from mmbatch.datasets.formats.coco import annotations_of
from mmbatch.datasets.formats.coco_file import CocoFile, pack_ids
from mmbatch.datasets.wrappers import data_info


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
    """``trains`` says whether the labels go to a loss or to an evaluator."""
    files = [str(image.file_name) for image in coco.images]
    found = annotations_of(coco, dataset.data_prefix.get('img', ''), files)
    keypoints = found.keypoints if is_pose else found.keypoints[:, :0]
    # The index stores the result, which polygons would make many times larger.
    slim = replace(found, keypoints=keypoints, segmentations=Texts.blank(len(found.ids)))
    labels = Labels(slim, np.ones(len(files), bool))
    with np.errstate(invalid='ignore'):
        filtering = (_mmpose_filtering if is_pose else _mmdet_filtering)(coco, labels, dataset)
    images, left_out = filtering.dropped_images, np.zeros(len(found.ids), bool)
    if filtering.length != len(dataset):
        images[FILTERED], left_out = _filtered(found, dataset)
    left_out = labels.drop(filtering.dropped, images, left_out)

    stops = {field: rows & ~left_out & trains for field, rows in filtering.in_loss.items()}
    malformed = list((mmpose_findings if is_pose else mmdet_findings)(coco, not trains))
    others = [
        *label_findings(slim, stops, skeleton_names(dataset)),
        *_not_finite_areas_and_masks(coco, found, stops),
    ]
    named = {finding.annotation for finding in malformed if finding.stops} - {None}
    labels.findings = malformed + [each for each in others if each.annotation not in named]
    if not is_pose:
        labels.findings += misnumbered_classes(labels, dataset.metainfo.get('classes'))
        labels.without_mask = _without_mask(coco, found, filtering.in_loss['mask'] & ~left_out)
    return labels


def _mmpose_filtering(coco: CocoFile, labels: Labels, dataset: CocoDataset) -> _Filtering:
    found = labels.annotations
    shared = found.unusable('keypoints')
    dropped: dict[str, np.ndarray] = {
        **{why: shared[why] for why in (reasons.NO_IMAGE, reasons.NO_BOX, reasons.CROWD)},
        reasons.NO_KEYPOINT: found.keypoints[..., :2].max((1, 2), initial=0) <= 0,
        'its num_keypoints is 0': coco.where('num_keypoints', lambda count: count == 0),
        reasons.EMPTY_BOX: shared[reasons.EMPTY_BOX],
    }
    # Bottom-up samples hold even those annotations, and leave it to the pipeline to drop them.
    is_topdown = dataset.data_mode == 'topdown'
    is_read = (found.image >= 0) & found.has_box & coco.keypoints.given
    kept = ~np.any(list(dropped.values()), 0) if is_topdown else is_read
    used = labels.images_with(kept) | (dataset.test_mode and not is_topdown)
    images = {
        'it has no annotation': ~used & (np.diff(found.offsets) == 0),
        'all its annotations are dropped': ~used,
    }
    in_loss = {
        'bbox': kept & np.isnan(found.boxes).any(1),  # An infinite box is clipped.
        'keypoints': kept,
        'area': kept & (not is_topdown),
    }
    return _Filtering(dropped, images, int((kept if is_topdown else used).sum()), in_loss)


def _mmdet_filtering(coco: CocoFile, labels: Labels, dataset: CocoDataset) -> _Filtering:
    found = labels.annotations
    numbers = {id_: label for label, id_ in enumerate(dataset.cat_ids)}
    labels.class_map = np.array([numbers.get(coco.key(c.id), -1) for c in coco.categories], int)
    is_known = labels.classes >= 0
    dropped = found.unusable('boxes') | {
        reasons.NOT_FINITE_BOX: np.isnan(found.boxes).any(1),  # mmdet keeps an infinite box.
        'its area is 0': found.areas <= 0,
        "its category is not among the dataset's classes": ~is_known,
    }
    kept = ~np.any(list(dropped.values()), 0)
    filters = {} if dataset.test_mode else dataset.filter_cfg or {}
    is_empty = ~labels.images_with(is_known) & bool(filters.get('filter_empty_gt'))
    images = {
        'it has no annotation, and filter_empty_gt is set': is_empty,
        'it is smaller than min_size': found.scales.min(1) < filters.get('min_size', 0),
    }
    length = int((~np.any(list(images.values()), 0)).sum())
    in_loss = {'bbox': kept & ~found.is_crowd, 'mask': kept}
    return _Filtering(dropped | {reasons.CROWD: found.is_crowd}, images, length, in_loss)


def _filtered(found: Annotations, dataset: CocoDataset) -> tuple[np.ndarray, np.ndarray]:
    """Return masks of the images and of the annotations that the data list lacks."""
    files, ids = set(), []
    # A top-down sample is one annotation, unless its box comes from a detector.
    by_id = getattr(dataset, 'data_mode', '') == 'topdown' and not getattr(dataset, 'bbox_file', '')
    for index in range(len(dataset)):
        info = data_info(dataset, index)
        files.add(info['img_path'])
        ids += [info['id']] if by_id else []
    missing = ~np.isin(found.ids, pack_ids(ids).astype(found.ids.dtype)) & by_id
    return np.array([file not in files for file in found.paths()], bool), missing


def _not_finite_areas_and_masks(
    coco: CocoFile, found: Annotations, stops: Mapping[str, np.ndarray]
) -> Iterator[Finding]:
    for row in indices_of(is_not_finite(coco.areas.values, 'area')):
        yield not_finite(found, row, 'area', coco.areas.values[row], stops)
    for row in indices_of(~found.has_mask & (np.diff(found.segmentations.offsets) > len('null'))):
        if 'null' in found.segmentations[row]:  # NaN and Infinity have become null too.
            text = 'has a "segmentation" that is not finite'
            yield Finding.about(found, row, 'not_finite', 'fault', text)


def _without_mask(coco: CocoFile, found: Annotations, kept: np.ndarray) -> np.ndarray:
    """Return the kept rows on whose segmentation mmdet's ``LoadAnnotations`` would fail."""
    lengths = np.array(list(map(len, coco.in_file_order('segmentation'))), int)[coco.order]
    is_empty = lengths <= len('[]')
    is_odd = ~found.has_mask | (lengths != np.diff(found.segmentations.offsets))
    for row in indices_of(kept & is_odd & ~is_empty):
        text = b''.join(bytes(coco.annotations[row].segmentation).split())
        # It skips a polygon that has too few points.
        is_polygons = text.startswith(b'[[') and b'null' not in text and b'"' not in text
        is_empty[row] = not (is_polygons or (found.has_mask[row] and text.startswith(b'{')))
    return np.flatnonzero(kept & is_empty)
