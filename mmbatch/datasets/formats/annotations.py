"""The labels of one split as plain arrays, in the same form for every format."""

import json
import os
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, fields
from typing import Any, Literal

import numpy as np

Task = Literal['boxes', 'masks', 'keypoints', 'classification']
#: COCO's polygons, as [[x, y, x, y, ...], ...], or its run-length mask with 'size' and 'counts'.
Segmentation = list[list[float]] | dict[str, Any]
#: A kind of finding, the file that it concerns, and a text that follows the file's name.
Note = tuple[str, str, str]

# Reasons to drop an annotation.
NO_IMAGE = 'its image is not listed'
NO_BOX = 'it has no box'
NOT_FINITE_BOX = 'its box is not four finite numbers'
EMPTY_BOX = 'its box is empty or off the image'
CROWD = 'it is a crowd'
NO_KEYPOINT = 'it has no labelled keypoint'
NO_MASK = 'it has no valid segmentation'

_JOINED = 256


@dataclass(frozen=True, eq=False)
class Texts:
    """A list of strings in two arrays. String ``i`` is ``data[offsets[i]:offsets[i + 1]]``."""

    data: np.ndarray
    offsets: np.ndarray

    @classmethod
    def of(cls, texts: Iterable[str]) -> 'Texts':
        return cls.of_bytes([text.encode('utf-8', 'surrogatepass') for text in texts])

    @classmethod
    def of_bytes(cls, texts: Sequence[bytes], order: np.ndarray | None = None) -> 'Texts':
        """With ``order``, string ``i`` is ``texts[order[i]]``."""
        lengths = np.fromiter(map(len, texts), np.int64, len(texts))
        order = np.arange(len(texts)) if order is None else order
        data = bytearray()
        # A join visits each text several times, so few enough must be joined to stay in the cache.
        for start in range(0, len(order), _JOINED):
            data += b''.join([texts[index] for index in order[start : start + _JOINED].tolist()])
        return cls(np.frombuffer(data, np.uint8), np.append(0, np.cumsum(lengths[order])))

    @classmethod
    def blank(cls, count: int) -> 'Texts':
        return cls(np.zeros(0, np.uint8), np.zeros(count + 1, np.int64))

    def __len__(self) -> int:
        return len(self.offsets) - 1

    def __getitem__(self, index: int) -> str:
        text = self.data[self.offsets[index] : self.offsets[index + 1]].tobytes()
        return text.decode('utf-8', 'surrogatepass')

    def __iter__(self) -> Iterator[str]:
        data, ends = self.data.tobytes(), self.offsets.tolist()
        for start, end in zip(ends, ends[1:], strict=False):
            yield data[start:end].decode('utf-8', 'surrogatepass')


@dataclass(frozen=True, eq=False)
class Annotations:
    """The labels of N images, as M rows. A row is an object or, for a classifier, an image's class.

    The rows are sorted by image, and otherwise keep the file's order. They include those that
    can't be used, so that these can be named, drawn and scored: ``usable`` tells them apart.

    Attributes:
        format: 'coco', 'yolo', 'voc', 'background', 'class_folders' or 'label_list'. The checks
            also make 'data_list', from the samples of any dataset.
        origin: The annotation file or the folder that was read.
        folder: The folder that ``files`` are relative to.
        class_names: The classes as the export lists them. Some may be unused, or repeated.
        class_ids: The export's own id for each of them.
        has_class_names: False if the export gives only ids. The names are then the ids as text.
        keypoint_names: The K names, or none if the export doesn't name K keypoints.
        notes: What the reader left out or got round, each as a kind, a file and a text.
        files: (N,), each image's path.
        label_files: (N,), the path of each image's own label file, or ''.
        image_ids: (N,), the export's ids as int64 or as text. Without ids, the positions.
        scales: (N, 2) float64, the width and height. NaN for a classifier's images.
        is_measured: (N,), whether a COCO file lacks that size, so that it was read from the image.
        crowd_index: (N,) float64, CrowdPose's ``crowdIndex``, or NaN.
        may_be_empty: (N,), whether the image is a background if it has no rows, as in YOLO.
        offsets: (N + 1,). Image ``i`` has the rows from ``offsets[i]`` to ``offsets[i + 1]``. The
            rows of images that aren't listed come first.
        image: (M,), the index of each row's image, or -1.
        ids: (M,), COCO's id as int64 or as text, YOLO's line, or VOC's object counted from 1.
        classes: (M,), the index in ``class_names``, or -1.
        boxes: (M, 4) float64, as x1, y1, x2, y2 in pixels, not clipped. NaN if malformed.
        has_box: (M,). Without one, the box is all 0.
        areas: (M,) float64, the object's area, or NaN if the export gives none.
        is_crowd: (M,), COCO's ``iscrowd`` or VOC's ``difficult``.
        is_ignored: (M,), COCO's ``ignore``.
        is_model_labelled: (M,), whether a model made the label, as ``mmbatch fill`` does.
        keypoints: (M, K, 3) float32, as x, y and COCO's visibility. NaN if malformed.
        num_keypoints: (M,), as the export declares it, or else the number that have a label.
        segmentations: (M,), as JSON text. Read one with ``segmentation``.
        has_mask: (M,), whether the row has a valid segmentation.
    """

    format: str
    origin: str
    folder: str
    class_names: list[str]
    class_ids: list[int | str]
    has_class_names: bool
    keypoint_names: list[str]
    notes: list[Note]

    files: Texts
    label_files: Texts
    image_ids: np.ndarray
    scales: np.ndarray
    is_measured: np.ndarray
    crowd_index: np.ndarray
    may_be_empty: np.ndarray
    offsets: np.ndarray

    image: np.ndarray
    ids: np.ndarray
    classes: np.ndarray
    boxes: np.ndarray
    has_box: np.ndarray
    areas: np.ndarray
    is_crowd: np.ndarray
    is_ignored: np.ndarray
    is_model_labelled: np.ndarray
    keypoints: np.ndarray
    num_keypoints: np.ndarray
    segmentations: Texts
    has_mask: np.ndarray

    @classmethod
    def of(
        cls,
        format: str,
        origin: str,
        folder: str,
        files: Sequence[str],
        image: Sequence[int] | np.ndarray = (),
        **given: Any,
    ) -> 'Annotations':
        """Build from the fields that a format has, with its rows already sorted by image."""
        image = np.asarray(image, np.int64)
        images, rows = len(files), len(image)
        defaults = {
            'class_names': [],
            'class_ids': list(range(len(given.get('class_names', ())))),
            'has_class_names': True,
            'keypoint_names': [],
            'notes': [],
            'label_files': Texts.blank(images),
            'image_ids': np.arange(images),
            'scales': np.full((images, 2), np.nan),
            'is_measured': np.zeros(images, bool),
            'crowd_index': np.full(images, np.nan),
            'may_be_empty': np.full(images, format == 'yolo'),
            'offsets': np.searchsorted(image, np.arange(images + 1)),
            'ids': np.arange(1, rows + 1),
            'classes': np.full(rows, -1),
            'boxes': np.zeros((rows, 4)),
            'has_box': np.full(rows, 'boxes' in given),
            'areas': np.full(rows, np.nan),
            'keypoints': np.zeros((rows, 0, 3), np.float32),
            'num_keypoints': np.zeros(rows, np.int64),
            'segmentations': Texts.blank(rows),
        }
        flags = 'is_crowd', 'is_ignored', 'is_model_labelled', 'has_mask'
        values: dict[str, Any] = defaults | {name: np.zeros(rows, bool) for name in flags} | given
        return cls(format, origin, folder, files=Texts.of(files), image=image, **values)

    def to_arrays(self) -> tuple[dict[str, np.ndarray], dict[str, Any]]:
        """Return the arrays by name, and the other fields as values for JSON."""
        arrays: dict[str, np.ndarray] = {}
        plain = {}
        for field in fields(self):
            if isinstance(value := getattr(self, field.name), Texts):
                arrays |= {f'{field.name}_data': value.data, f'{field.name}_offsets': value.offsets}
            elif isinstance(value, np.ndarray):
                arrays[field.name] = value
            else:
                plain[field.name] = value
        return arrays, plain

    @classmethod
    def from_arrays(
        cls, arrays: Mapping[str, np.ndarray], plain: Mapping[str, Any]
    ) -> 'Annotations':
        """Undo ``to_arrays``. No array is copied or changed, so they may be memory-mapped."""
        values = dict(plain)
        for name, type_ in ((field.name, field.type) for field in fields(cls)):
            if type_ is Texts:
                values[name] = Texts(arrays[f'{name}_data'], arrays[f'{name}_offsets'])
            elif type_ is np.ndarray:
                values[name] = arrays[name]
        return cls(**values)

    def path(self, image: int) -> str:
        return os.path.join(self.folder, self.files[image])

    def paths(self) -> list[str]:
        folder = os.path.join(self.folder, '')
        return [file if os.path.isabs(file) else folder + file for file in self.files]

    def rows(self, image: int) -> range:
        return range(self.offsets[image], self.offsets[image + 1])

    def segmentation(self, row: int) -> Segmentation | None:
        """Return the row's polygons or run-length mask, or None if it has no valid one."""
        return json.loads(self.segmentations[row]) if self.has_mask[row] else None

    def name_of(self, row: int) -> str:
        """Return where a row is written, such as 'annotation 7' or 'line 2 of labels/a.txt'."""
        noun = {'yolo': 'line', 'voc': 'object'}.get(self.format, 'annotation')
        file = self.label_files[self.image[row]] if self.image[row] >= 0 else ''
        return f'{noun} {self.ids[row]}' + (f' of {file}' if file else '')

    @property
    def xywh(self) -> np.ndarray:
        """(M, 4), the boxes as COCO writes them. Rounding undoes the error of x + width - x."""
        with np.errstate(invalid='ignore', over='ignore'):
            return np.hstack([self.boxes[:, :2], (self.boxes[:, 2:] - self.boxes[:, :2]).round(9)])

    @property
    def image_scales(self) -> np.ndarray:
        """(M, 2), the width and height of each row's image, or NaN."""
        return np.vstack([self.scales, [np.nan] * 2]).take(self.image, 0)

    def usable(self, task: Task) -> np.ndarray:
        """Return an (M,) mask of the rows that a model of ``task`` can be trained on."""
        return ~np.any(list(self.unusable(task).values()), 0)

    def dropped(self, task: Task) -> dict[str, np.ndarray]:
        """Return the other rows' indices for each reason. A row counts for its first reason."""
        return by_first_reason(self.unusable(task))

    def unusable(self, task: Task) -> dict[str, np.ndarray]:
        """Return, for each reason, a mask of the rows that can't be used for it.

        These are the rules of mmdet and mmpose. A detector keeps crowds, as regions to ignore.
        """
        reasons: dict[str, Any] = {NO_IMAGE: self.image < 0}
        reasons['its class is not listed'] = self.classes < 0
        if task == 'classification':
            return reasons
        is_pose = task == 'keypoints'
        # mmpose clips a box to the last pixel, and mmdet to the image's edge.
        sides, boxes = self.image_scales.T.copy() - is_pose, self.boxes.T.copy()
        starts, ends = boxes[:2], boxes[2:]
        reasons |= {
            NO_BOX: ~self.has_box,
            NOT_FINITE_BOX: ~np.isfinite(boxes).all(0),
            'it is marked as ignored': self.is_ignored,
        }
        if is_pose:
            reasons |= {
                CROWD: self.is_crowd,
                'its keypoints are malformed': ~np.isfinite(self.keypoints).all((1, 2)),
                NO_KEYPOINT: ~(self.keypoints[..., 2] > 0).any(1),
            }
        with np.errstate(invalid='ignore', over='ignore'):
            reasons[EMPTY_BOX] = (ends.clip(0, sides) <= starts.clip(0, sides)).any(0)
            if not is_pose:
                reasons['its box is under a pixel wide or high'] = (
                    (ends - starts).round(9) < 1
                ).any(0)
        if task == 'masks':
            reasons[NO_MASK] = ~self.has_mask
        return reasons


def by_first_reason(reasons: Mapping[str, np.ndarray]) -> dict[str, np.ndarray]:
    """Return the indices in each reason's mask. An index counts for its first reason only."""
    found, taken = {}, np.zeros((), bool)
    for reason, mask in reasons.items():
        if len(indices := np.flatnonzero(mask & ~taken)):
            found[reason] = indices
        taken = taken | mask
    return found
