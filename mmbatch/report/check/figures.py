"""Draws the images with the worst findings and the highest losses, with their labels."""

from collections.abc import Iterator, Sequence
from itertools import chain, islice, zip_longest
from pathlib import Path

import cv2
import numpy as np

from mmbatch.datasets.checks.labels import KINDS, DatasetCheck, skeleton_names
from mmbatch.datasets.checks.rules import keypoint_names
from mmbatch.datasets.formats.annotations import Segmentation
from mmbatch.datasets.masks import MaskClasses, decode_mask
from mmbatch.datasets.sources.source import Source
from mmbatch.errors import InputError
from mmbatch.report.check.result import CheckResult
from mmbatch.report.display.image_grid import draw_page
from mmbatch.report.display.legend import legend_of
from mmbatch.report.display.panels import Panel, Targets, shrink
from mmbatch.report.formatting import number, shorten
from mmbatch.storage.images import read_bgr

_MAX_IMAGES = 24

#: A dataset, an image's index in it, the annotations to draw (None for all), and a caption.
_Entry = tuple[DatasetCheck, int, Sequence[int] | None, str]


def draw_figures(checked: CheckResult, path: Path, missing_chars: set[str]) -> list[Path]:
    """Save a figure of the findings at ``path``, and one of the highest losses beside it.

    A figure with nothing to show is left out. Return the paths that were saved.
    """
    loss_path = path.with_stem(f'{path.stem}_loss')
    figures = {
        path: ('Faults and doubts, with the labels concerned', _finding_entries(checked)),
        loss_path: ('The highest losses of each source', _loss_entries(checked)),
    }
    saved = []
    for file, (title, groups) in figures.items():
        # The groups take turns, so that one common kind or one large source can't fill the figure.
        interleaved: Iterator[_Entry] = filter(None, chain.from_iterable(zip_longest(*groups)))
        if panels := list(islice(filter(None, map(_panel, interleaved)), _MAX_IMAGES)):
            draw_page(title, panels, file, missing_chars)
            saved.append(file)
    return saved


def _finding_entries(checked: CheckResult) -> list[list[_Entry]]:
    groups: dict[tuple[str, str], list[_Entry]] = {}
    for check, finding in checked.findings():
        if finding.image is not None and not finding.kind.endswith('_file'):
            annotations = None if finding.annotation is None else [finding.annotation]
            caption = f'{finding.level.title()}: {KINDS[finding.kind]}'
            entry = check, finding.image, annotations, caption
            groups.setdefault((finding.level, finding.kind), []).append(entry)
    return list(groups.values())


def _loss_entries(checked: CheckResult) -> Iterator[list[_Entry]]:
    for losses in checked.losses:
        check, group = losses.check, list[_Entry]()
        for index in np.argsort(-losses.values, kind='stable')[:_MAX_IMAGES].tolist():
            loss, image = losses.values[index], int(losses.images[index])
            if np.isfinite(loss) and image >= 0:
                found, id_ = check.labels.annotations, losses.annotations.get(index)
                annotations = [row for row in found.rows(image) if found.ids[row] == id_] or None
                group.append((check, image, annotations, f'Loss {number(loss)}'))
        yield group


def _panel(entry: _Entry) -> Panel | None:
    check, image, annotations, caption = entry
    labels, found = check.labels, check.labels.annotations
    try:
        pixels = read_bgr(labels.files[image])
    except InputError:
        return None
    legend = legend_of(check.dataset, keypoint_names(found, skeleton_names(check.dataset)))
    indices = np.array(annotations or found.rows(image), int)
    boxed = indices[found.has_box[indices]]
    targets = Targets(boxes=found.boxes[boxed])
    if len(boxed) and (labels.classes[boxed] >= 0).all():
        targets.box_labels = labels.classes[boxed]
    if isinstance(source := check.dataset, Source) and source.task == 'masks':
        targets.masks = [
            _polygon_mask(source.annotations.segmentation(row), pixels) for row in boxed
        ]
    if found.keypoints.size:
        points = found.keypoints[indices]
        targets.keypoints = np.where(points[..., 2:] > 0, points[..., :2], np.nan)
    if labels.masks and (mask := labels.masks[image]) and check.mask_classes:
        targets.classes = _class_map(mask, check.mask_classes)
    if labels.image_classes and (given := labels.image_classes[image]) is not None:
        caption += ', labelled ' + ', '.join(map(legend.name_of, np.array(given).ravel().tolist()))
    name = shorten('/'.join(Path(labels.files[image]).parts[-2:]), 42)
    caption, rgb = f'{name}\n{shorten(caption, 44)}', shrink(pixels)[..., ::-1]
    height, width = pixels.shape[:2]
    return Panel(caption, rgb, (height, width), targets, legend, shows_outside=True)


def _polygon_mask(segmentation: Segmentation | None, pixels: np.ndarray) -> np.ndarray:
    """Return the polygons as a mask at the size to draw. A run-length mask is left blank."""
    mask = np.zeros(pixels.shape[:2], np.uint8)
    for polygon in segmentation if isinstance(segmentation, list) else ():
        points = np.reshape(polygon, (-1, 2)).clip(-(2**14), 2**15).round().astype(np.int32)
        cv2.fillPoly(mask, [points], (1,))
    return shrink(mask)


def _class_map(path: str, classes: MaskClasses) -> np.ndarray | None:
    """Return the mask's class ids at the size to draw, or None if it holds none."""
    try:
        mask = decode_mask(path)
    except Exception:  # Damaged bytes fail in many ways.
        return None
    ids = classes.ids.astype(np.int16)
    return shrink(ids[mask.astype(np.uint8)], exact=True) if mask.ndim == 2 else None
