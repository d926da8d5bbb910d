"""Reads the labels of a part of ``Sources``, which already has them as arrays."""

from collections.abc import Iterator
from dataclasses import replace
from typing import Protocol

import numpy as np

from mmbatch.datasets.checks.labels import FILTERED, Finding, Labels
from mmbatch.datasets.checks.rules import label_findings
from mmbatch.datasets.formats.annotations import CROWD, NO_MASK, Annotations, Task, Texts


class Source(Protocol):
    annotations: Annotations
    task: Task
    class_map: np.ndarray

    @property
    def images(self) -> np.ndarray: ...


def source_labels(source: Source) -> Labels:
    found, task = source.annotations, source.task
    crowds = list(_masks_as_crowds(found, source.class_map)) if task != 'keypoints' else []
    keypoints = found.keypoints if task == 'keypoints' else found.keypoints[:, :0]
    # The index stores the result, which polygons would make many times larger.
    found = replace(found, keypoints=keypoints, segmentations=Texts.blank(len(found.ids)))
    labels = Labels(found, np.ones(len(found.files), bool), source.class_map)
    dropped = found.unusable(task) | {'`rename` drops its class': labels.classes < 0}
    dropped['it is marked as difficult' if found.format == 'voc' else CROWD] = found.is_crowd
    is_unused = np.bincount(source.images, minlength=len(found.files)) == 0
    images = {
        'it has no annotation': is_unused & (np.diff(found.offsets) == 0),
        'all its annotations are dropped': is_unused
        & ~labels.images_with(~np.any(list(dropped.values()), 0)),
        FILTERED: is_unused,
    }
    labels.drop(dropped, images)
    if task == 'classification':
        labels.image_classes = labels.classes[found.offsets[:-1]].tolist()
    # A value that isn't finite is dropped with its annotation, and harms no loss or metric.
    labels.findings = crowds + [
        replace(each, kind='malformed', text=f'{each.text}, and is left out')
        if each.kind == 'not_finite'
        else each
        for each in label_findings(found, in_loss={})
    ]
    corners = [f for f in labels.findings if (f.kind, f.level) == ('box_as_corners', 'fault')]
    if len(corners) > max(len(found.ids) / 2, 2):
        text = 'most boxes fit only as x1, y1, x2, y2. Give each "bbox" as x, y, width, height.'
        labels.findings.insert(0, Finding('malformed', 'fault', text, stops=True))
    for row in map(int, labels.dropped.get(NO_MASK, ())):
        text = 'has no valid polygon or mask, and is left out'
        labels.findings.append(Finding.about(found, row, 'no_mask', 'fault', text))
    return labels


def _masks_as_crowds(found: Annotations, class_map: np.ndarray) -> Iterator[Finding]:
    """Report a class that would not be learned, as its tool marked each painted mask as a crowd."""
    rows = np.flatnonzero(found.is_crowd & found.has_mask & (found.classes >= 0))
    texts = found.segmentations
    run_lengths = rows[texts.data[texts.offsets[rows]] == ord('{')]
    crowds, totals = (
        np.bincount(classes, minlength=len(class_map))
        for classes in (found.classes[run_lengths], found.classes[found.classes >= 0])
    )
    for index in np.flatnonzero((2 * crowds > totals) & (class_map >= 0))[:1]:
        text = (
            f'{crowds[index]:,} of the {totals[index]:,} annotations of '
            f'{found.class_names[index]!r} have "iscrowd": 1, so they would be ignored. CVAT '
            'writes that for painted masks. Set "iscrowd" to 0 where a mask is one object.'
        )
        yield Finding('malformed', 'fault', text, stops=True)
