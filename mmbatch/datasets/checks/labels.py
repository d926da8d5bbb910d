"""A dataset's labels as arrays, in one form for all hosts, and the findings about them."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Literal

import numpy as np

Level = Literal['fault', 'doubt']

#: Each kind of finding, with the description that tables and logs show.
KINDS = {
    'malformed': 'malformed entry',
    'missing_file': 'missing file',
    'damaged_file': 'damaged file',
    'unread_file': "format that mmbatch doesn't read",
    'wrong_size': "size is not the annotation's",
    'not_finite': "value that isn't finite",
    'no_image': 'annotation of no listed image',
    'no_box': 'keypoints without a box',
    'empty_box': 'empty box',
    'box_as_fractions': 'box given as fractions',
    'box_as_corners': 'box given as corners',
    'box_off_image': 'box off the image',
    'far_keypoints': 'keypoints far from their box',
    'unknown_class': 'class that the dataset lacks',
    'class_order': 'classes in another order',
    'empty_mask': 'mask with no class',
    'left_right': 'likely left-right swap',
    'no_loss': 'sample that gives no loss',
    'in_both_splits': 'image in training and validation',
}


@dataclass(frozen=True)
class Finding:
    """A problem in the data. A fault is certainly wrong, and a doubt may be.

    Attributes:
        image: The index in ``Labels.files``, or None if it concerns the annotation file.
        annotation: The index in ``Labels.ids``, or None if it concerns a whole image.
        stops: Whether training must refuse to start.
    """

    kind: str
    level: Level
    text: str
    image: int | None = None
    annotation: int | None = None
    stops: bool = False


@dataclass
class Labels:
    """The labels of a dataset with N images and M annotations.

    Attributes:
        origin: The annotation file or the folder.
        scales: (N, 2), the width and height that the annotations declare, or NaN.
        used: (N,), whether the dataset uses the image.
        image: (M,), the index in ``files`` of each annotation's image, or -1.
        boxes: (M, 4) as x1, y1, x2, y2, with ``has_box``.
        keypoints: (M, K, 3) as x, y and a visibility, which is 0 without a label.
        box_classes: (M,), -1 where there is none.
        is_coco: Whether the boxes were given as x, y, width, height.
        image_classes: For a classifier, each image's class ids.
        masks: For a segmenter, each image's file of classes.
        dropped: For each reason, the annotations that the dataset or its pipeline drops for it.
        dropped_images: The same for images.
        findings: The problems found so far.
    """

    origin: str
    files: list[str]
    scales: np.ndarray
    used: np.ndarray
    ids: Sequence[object]
    image: np.ndarray
    boxes: np.ndarray
    has_box: np.ndarray
    keypoints: np.ndarray
    box_classes: np.ndarray
    is_coco: bool = False
    keypoint_names: Sequence[str] = ()
    image_classes: Sequence[object] = ()
    masks: Sequence[str | None] = ()
    dropped: dict[str, np.ndarray] = field(default_factory=dict)
    dropped_images: dict[str, np.ndarray] = field(default_factory=dict)
    findings: list[Finding] = field(default_factory=list)

    @property
    def image_scales(self) -> np.ndarray:
        """(M, 2), the width and height of each annotation's image, or NaN."""
        return np.vstack([self.scales, [np.nan] * 2])[self.image]

    def finding_for(
        self, index: int, kind: str, level: Level, text: str, stops: bool = False
    ) -> Finding:
        """Return a finding about the annotation at ``index``."""
        image = int(self.image[index])
        message = f'annotation {self.ids[index]} {text}'
        return Finding(kind, level, message, image if image >= 0 else None, index, stops)

    def not_finite(self, index: int, field: str, values: np.ndarray, stops: bool) -> Finding:
        """Return the finding that an annotation's ``values`` in ``field`` aren't finite."""
        where = ''
        if field == 'keypoints':
            point = int(np.flatnonzero(~np.isfinite(values))[0]) // 3
            values, where = values.reshape(-1, 3)[point], f' for keypoint {point}'
        shown = ', '.join(f'{value:g}' for value in values).replace('nan', 'NaN or null')
        message = f'has "{field}": {shown if len(values) == 1 else f"[{shown}]"}{where}'
        return self.finding_for(index, 'not_finite', 'fault', message, stops)

    def file_of(self, finding: Finding) -> str:
        return self.origin if finding.image is None else self.files[finding.image]


def indices_of(mask: np.ndarray) -> list[int]:
    return np.flatnonzero(mask).tolist()


def by_first_reason(reasons: dict[str, np.ndarray]) -> dict[str, np.ndarray]:
    """Return the indices in each reason's mask. An index counts for its first reason only."""
    found, taken = {}, np.zeros((), bool)
    for reason, mask in reasons.items():
        if len(indices := np.flatnonzero(mask & ~taken)):
            found[reason] = indices
        taken = taken | mask
    return found
