"""What the checks know of a dataset: its labels, what it does with them, and the findings."""

from collections.abc import Mapping, Sequence, Sized
from dataclasses import dataclass, field
from functools import cached_property
from typing import Literal, cast

import numpy as np

from mmbatch.datasets.formats.annotations import Annotations, by_first_reason
from mmbatch.datasets.masks import MaskClasses
from mmbatch.datasets.wrappers import metainfo_of

TRAINING, VALIDATION, TEST = 'training', 'validation', 'test'
FILTERED = 'left out by indices or a filter'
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
    'no_labels': 'image without a label file',
    'no_mask': 'object without a mask',
    'no_box': 'keypoints without a box',
    'empty_box': 'empty box',
    'box_as_fractions': 'box given as fractions',
    'box_as_corners': 'box given as corners',
    'box_off_image': 'box off the image',
    'far_keypoints': 'keypoints far from their box',
    'unknown_class': 'class that the dataset lacks',
    'class_order': 'classes in another order',
    'keypoint_mapping': "keypoints that don't fit the skeleton",
    'rejected_source': 'source that the pipeline rejects',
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
        annotation: The annotation's row, or None if it concerns a whole image.
        stops: Whether training must refuse to start.
        file: The file that it concerns, if that is no image of the dataset.
    """

    kind: str
    level: Level
    text: str
    image: int | None = None
    annotation: int | None = None
    stops: bool = field(default=False, compare=False)
    file: str | None = None

    @classmethod
    def about(
        cls, found: Annotations, row: int, kind: str, level: Level, text: str, stops: bool = False
    ) -> 'Finding':
        """Return a finding about one annotation."""
        image = int(found.image[row])
        message = f'{found.name_of(row)} {text}'
        return cls(kind, level, message, image if image >= 0 else None, row, stops)


@dataclass
class Labels:
    """A dataset's N images and M annotations, and what it does with them.

    Attributes:
        used: (N,), whether the dataset uses the image.
        class_map: The model's class for each of the annotations' own, or -1. Empty if unknown.
        image_classes: For a classifier, each image's class ids.
        masks: For a segmenter, each image's file of classes.
        without_mask: The rows on which a pipeline that loads masks would fail.
        dropped: For each reason, the rows that the dataset or its pipeline drops for it.
        dropped_images: The same for images.
        findings: The problems found so far.
    """

    annotations: Annotations
    used: np.ndarray
    class_map: np.ndarray = field(default_factory=lambda: np.zeros(0, int))
    image_classes: Sequence[object] = ()
    masks: Sequence[str | None] = ()
    without_mask: np.ndarray = field(default_factory=lambda: np.zeros(0, int))
    dropped: dict[str, np.ndarray] = field(default_factory=dict)
    dropped_images: dict[str, np.ndarray] = field(default_factory=dict)
    findings: list[Finding] = field(default_factory=list)

    @property
    def origin(self) -> str:
        return self.annotations.origin

    @cached_property
    def files(self) -> list[str]:
        return self.annotations.paths()

    @property
    def classes(self) -> np.ndarray:
        """(M,), the model's class for each row, or -1."""
        own = self.annotations.classes
        return np.append(self.class_map, -1)[own] if len(self.class_map) else np.full(len(own), -1)

    def images_with(self, rows: np.ndarray) -> np.ndarray:
        """Return a mask of the images that have a row in the mask ``rows``."""
        images = self.annotations.image[rows]
        return np.bincount(images[images >= 0], minlength=len(self.used)) > 0

    def drop(
        self,
        rows: Mapping[str, np.ndarray],
        images: Mapping[str, np.ndarray],
        filtered: np.ndarray | bool = False,
    ) -> np.ndarray:
        """Record masks of what is dropped, by reason. Return a mask of the rows in no sample."""
        self.dropped_images = by_first_reason(images)
        for unused in self.dropped_images.values():
            self.used[unused] = False
        left_out = ~np.append(self.used, False)[self.annotations.image] | filtered
        self.dropped = by_first_reason({**rows, FILTERED: left_out})
        return left_out

    def file_of(self, finding: Finding) -> str:
        return finding.file or (self.origin if finding.image is None else self.files[finding.image])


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


def skeleton_names(dataset: object) -> list[str]:
    """Return the keypoints' names in a dataset's metainfo."""
    names = cast(dict[int, str], metainfo_of(dataset).get('keypoint_id2name', {}))
    return list(map(str, names.values()))


def indices_of(mask: np.ndarray) -> list[int]:
    return np.flatnonzero(mask).tolist()
