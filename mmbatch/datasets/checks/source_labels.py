"""Reads the labels of a part of ``Sources``, which already has them as arrays."""

from dataclasses import replace
from typing import Protocol

import numpy as np

from mmbatch.datasets.checks.labels import FILTERED, Finding, Labels
from mmbatch.datasets.checks.rules import label_findings
from mmbatch.datasets.formats.annotations import NO_MASK, Annotations, Task, Texts


class Source(Protocol):
    annotations: Annotations
    task: Task
    class_map: np.ndarray

    @property
    def images(self) -> np.ndarray: ...


def source_labels(source: Source) -> Labels:
    found, task = source.annotations, source.task
    keypoints = found.keypoints if task == 'keypoints' else found.keypoints[:, :0]
    # The index stores the result, which polygons would make many times larger.
    found = replace(found, keypoints=keypoints, segmentations=Texts.blank(len(found.ids)))
    labels = Labels(found, np.ones(len(found.files), bool), source.class_map)
    dropped = found.unusable(task) | {'`rename` drops its class': labels.classes < 0}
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
    labels.findings = [
        replace(each, kind='malformed', text=f'{each.text}, and is left out')
        if each.kind == 'not_finite'
        else each
        for each in label_findings(found, in_loss={})
    ]
    for row in map(int, labels.dropped.get(NO_MASK, ())):
        text = 'has no valid polygon or mask, and is left out'
        labels.findings.append(Finding.about(found, row, 'no_mask', 'fault', text))
    return labels
