"""One split of one source, as a dataset that makes the hosts' records from arrays."""

import copy
import os
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import numpy as np
from mmengine.dataset import BaseDataset

from mmbatch.datasets.checks.rules import explain_wrong_size, wrong_size
from mmbatch.datasets.source_names import SOURCE_INDEX, SOURCE_NAME
from mmbatch.datasets.sources.catalog import Catalog
from mmbatch.datasets.sources.tasks import DataMode
from mmbatch.datasets.unlabelled import note_source
from mmbatch.errors import InputError
from mmbatch.plan.ragged import Ragged
from mmbatch.storage.images import read_image_scale
from mmbatch.storage.index import hash_of

Record = dict[str, Any]
#: The parts of the skeleton that mmpose's transforms read from a record.
_SKELETON_KEYS = (
    'dataset_name', 'upper_body_ids', 'lower_body_ids', 'flip_pairs', 'dataset_keypoint_weights',
    'flip_indices', 'skeleton_links',
)  # fmt: skip
#: The part of its box that a person fills. mmpose and xtcocotools assume it if there is no area.
_FILLED_PART = 0.53


class Source(BaseDataset):
    """A part of ``Sources``. Its subclasses make the records of each task.

    Args:
        previous: The source before this one, whose numbers this one continues.

    Attributes:
        annotations: All of the split's labels, under the source's own classes and keypoints.
        class_map: The model's class for each of the source's own, or -1.
        labelled: A mask of the model's classes that this source labels completely.
        first_img_id: A record's ``img_id`` is this plus the index of its image in ``annotations``.
        first_ann_id: Likewise for the ``id`` of a pose record, and its row.
        samples: Each sample's image in ``annotations`` or, for top-down keypoints, its row.
    """

    samples: np.ndarray

    def __init__(
        self,
        catalog: Catalog,
        name: str,
        split: str,
        previous: 'Source | None',
        metainfo: Mapping[str, Any],
        filter_cfg: Mapping[str, Any] | None,
        test_mode: bool,
    ) -> None:
        indexed = catalog.indexed(name, split)
        self.annotations, self.task = indexed.annotations, catalog.task
        super().__init__(self.annotations.origin, test_mode=test_mode, lazy_init=True)
        self._metainfo, self.filter_cfg = dict(metainfo), filter_cfg
        self.source_name, self.is_background = name, catalog.data.sources[name].background
        self.class_map = catalog.class_map(name, split)
        self.labelled = catalog.labelled(name, split)
        self.source_index, self.first_img_id, self.first_ann_id = 0, 1, 1
        if previous is not None:
            self.source_index = previous.source_index + 1
            self.first_img_id = previous.first_img_id + len(previous.annotations.files)
            self.first_ann_id = previous.first_ann_id + len(previous.annotations.image)
        self._usable, self._labels_of = indexed.usable[self.task], np.append(self.class_map, -1)
        self._read_names(catalog, split)
        self.samples = self._choose_samples()
        self._split_key, self._fully_initialized = indexed.key, True

    def __len__(self) -> int:
        return len(self.samples)

    @property
    def index_key(self) -> str | None:
        """A value that changes whenever a record does. What is derived from them is kept by it."""
        if self._split_key is None:
            return None
        # The split's key stands for the arrays that are as long as the annotations.
        long = ('annotations', '_usable', '_listed')
        state = {name: value for name, value in vars(self).items() if name not in long}
        plain = {name: value for name, value in state.items() if not callable(value)}
        return hash_of((type(self).__name__, plain))

    @property
    def labels(self) -> np.ndarray:
        """The model's class for each row of ``annotations``, or -1."""
        return self._labels_of[self.annotations.classes]

    @property
    def images(self) -> np.ndarray:
        """Each sample's image in ``annotations``."""
        return self.samples

    def get_data_info(self, idx: int) -> Record:
        note_source(self)
        sample = int(self.samples[idx])
        image = self._image_of(sample)
        record = {
            'img_path': self.annotations.path(image),
            'img_id': self.first_img_id + image,
            'sample_idx': idx % len(self),
            SOURCE_INDEX: self.source_index,
            SOURCE_NAME: self.source_name,
        }
        if self.task != 'classification':
            record['width'], record['height'] = map(int, self.annotations.scales[image].tolist())
        return record | self._targets(sample)

    def shows_background(self, idx: int) -> bool:
        """Return whether a sample is meant to have no object. YOLO says so by having no label."""
        if self.annotations.may_be_empty[image := self._image_of(int(self.samples[idx]))]:
            return not self.annotations.rows(image)
        return self.is_background

    def check_loaded_size(self, idx: int, loaded: Record) -> None:
        """Raise if the pipeline has loaded an image of another size than its labels are for."""
        found, image = self.annotations, self._image_of(int(self.samples[idx]))
        scale = tuple(loaded.get('ori_shape', ()))[1::-1]
        if not scale or not (wrong := wrong_size(found, image, *scale)) or not wrong.stops:
            return
        # A loader may reduce the image on purpose, so the file itself decides.
        if loaded.get('img_path') != (path := found.path(image)) or not os.path.isfile(path):
            return
        upright = read_image_scale(path)
        if (wrong := wrong_size(found, image, *upright)) and wrong.stops:
            raise InputError(explain_wrong_size(path, wrong, found.origin))
        if scale == upright[::-1]:
            raise InputError(
                f"{path} was loaded without its EXIF rotation, so its labels don't fit it. OpenCV "
                '4.10 and earlier ignore that of a WebP. Save the image upright.'
            )

    def get_cat_ids(self, idx: int) -> list[int]:
        return self._labels_of[self.annotations.classes[self._rows_of(self.samples[idx])]].tolist()

    def get_labels(self) -> Ragged:
        """Return the classes of each sample's objects."""
        kept = self._kept()
        counts = np.bincount(self.annotations.image[kept], minlength=len(self.annotations.files))
        return Ragged(self.labels[kept], counts).take(self.samples)

    def get_aspect_ratios(self) -> np.ndarray:
        """Return the width / height of each sample's image."""
        widths, heights = self.annotations.scales[self.images].T
        return widths / heights

    def fingerprint_columns(self) -> Iterator[object]:
        """Yield the samples' file names and labels. None of them depends on where the files are."""
        annotations, kept = self.annotations, self._kept()
        yield '\0'.join([file.rpartition(os.sep)[2] for file in annotations.files])
        yield self.samples
        yield from (annotations.image[kept], self.labels[kept], annotations.is_crowd[kept])
        yield annotations.boxes[kept].astype(np.float32)

    def get_subset_(self, indices: Sequence[int] | int) -> None:
        if isinstance(indices, int):
            self.samples = self.samples[:indices] if indices >= 0 else self.samples[indices:]
        else:
            self.samples = self.samples[np.asarray(indices, np.int64)]

    def get_subset(self, indices: Sequence[int] | int) -> 'Source':
        subset = copy.copy(self)
        subset.get_subset_(indices)
        return subset

    def _kept(self) -> np.ndarray:
        """Return a mask of the rows that the model is trained on."""
        return self._usable & (self.labels >= 0)

    def _rows_of(self, image: int) -> np.ndarray:
        """Return those rows for one image."""
        start, end = self.annotations.offsets[image : image + 2].tolist()
        is_known = self._labels_of[self.annotations.classes[start:end]] >= 0
        return start + (self._usable[start:end] & is_known).nonzero()[0]

    def _has_objects(self, rows: np.ndarray) -> np.ndarray:
        """Return a mask of the images that have one of the ``rows``, which are a mask."""
        return np.bincount(self.annotations.image[rows], minlength=len(self.annotations.files)) > 0

    def _image_of(self, sample: int) -> int:
        return sample

    def _read_names(self, catalog: Catalog, split: str) -> None:
        """Take from the catalog what else the task needs."""

    def _choose_samples(self) -> np.ndarray:
        raise NotImplementedError

    def _targets(self, sample: int) -> Record:
        raise NotImplementedError


class DetectionSource(Source):
    """Makes the records of mmdet's ``CocoDataset``."""

    def _choose_samples(self) -> np.ndarray:
        options = {} if self.test_mode else self.filter_cfg or {}
        chosen = self.annotations.scales.min(1) >= options.get('min_size', 0)
        if options.get('filter_empty_gt') and not self.is_background:
            is_unlabelled = np.diff(self.annotations.offsets) == 0
            is_background = is_unlabelled & self.annotations.may_be_empty
            chosen &= self._has_objects(self._kept()) | is_background
        return np.flatnonzero(chosen)

    def _targets(self, sample: int) -> Record:
        annotations, rows = self.annotations, self._rows_of(sample)
        labels = self._labels_of[annotations.classes[rows]].tolist()
        columns = annotations.is_crowd[rows].tolist(), annotations.boxes[rows].tolist(), labels
        instances = [
            {'ignore_flag': int(is_crowd), 'bbox': box, 'bbox_label': label}
            for is_crowd, box, label in zip(*columns, strict=True)
        ]
        if self.task == 'masks':
            for instance, row in zip(instances, rows.tolist(), strict=True):
                instance['mask'] = annotations.segmentation(row)
        return {'seg_map_path': None, 'instances': instances}


class ClassificationSource(Source):
    """Makes the records of ``ImageFolder``, which mmpretrain's pipelines take too."""

    def get_labels(self) -> Ragged:
        return Ragged(self.labels[self.annotations.offsets[self.samples]])

    def get_aspect_ratios(self) -> np.ndarray:
        """Read them from the images' headers, as a classifier's labels have no sizes."""
        scales = (read_image_scale(self.annotations.path(image)) for image in self.samples.tolist())
        return np.array([width / height for width, height in scales])

    def _choose_samples(self) -> np.ndarray:
        return np.flatnonzero(self._has_objects(self._kept()))

    def _targets(self, sample: int) -> Record:
        annotations = self.annotations
        return {
            'img_name': annotations.files[sample],
            'gt_label': int(self._labels_of[annotations.classes[annotations.offsets[sample]]]),
            'num_classes': len(self.labelled),
        }


class PoseSource(Source):
    """The part that the records of mmpose's two modes share.

    Attributes:
        keypoint_map: For each of the model's keypoints, its position in ``annotations``, or -1.
    """

    data_mode: DataMode

    @property
    def has_keypoints(self) -> np.ndarray:
        """A mask of the model's keypoints that this source has."""
        return self.keypoint_map >= 0

    def keypoints(self, rows: np.ndarray | Sequence[int] | slice) -> np.ndarray:
        """Return (rows, the model's keypoints, 3). A keypoint that the source lacks is all 0."""
        own, has = self.annotations.keypoints[rows], self.has_keypoints
        mapped = np.zeros((len(own), len(has), 3), np.float32)
        mapped[:, has] = own[:, self.keypoint_map[has]]
        return mapped

    def fingerprint_columns(self) -> Iterator[object]:
        yield from super().fingerprint_columns()
        yield self.keypoints(self._kept())

    def _read_names(self, catalog: Catalog, split: str) -> None:
        self.keypoint_map = catalog.keypoint_map(self.source_name, split)
        # Mosaic joins the samples of all sources, so either all have weights or none has.
        self._has_weights = not self.test_mode and split == 'train' and catalog.lacks_keypoints
        if self.has_keypoints.sum() < self.annotations.keypoints.shape[1]:
            visible = self.annotations.keypoints[:, self.keypoint_map[self.has_keypoints], 2] > 0
            self._usable = self._usable & visible.any(1)

    def _people(self, image: int, rows: np.ndarray) -> Record:
        """Return the fields that have a value for each person."""
        annotations, keypoints = self.annotations, self.keypoints(rows)
        boxes = annotations.boxes[rows].clip(0, np.tile(annotations.scales[image] - 1, 2))
        guessed = ((boxes[:, 2:] - boxes[:, :2]).prod(1) * _FILLED_PART).clip(1)
        areas = annotations.areas[rows]
        return {
            'bbox': boxes.astype(np.float32),
            'bbox_score': np.ones(len(rows), np.float32),
            'keypoints': keypoints[..., :2].copy(),
            'keypoints_visible': self._visibility(keypoints[..., 2].clip(0, 1)),
            'area': np.where(np.isnan(areas), guessed, areas).astype(np.float32),
            'category_id': self._labels_of[annotations.classes[rows]] + 1,
            'num_keypoints': (keypoints[..., 2] > 0).sum(1).tolist(),
            'iscrowd': annotations.is_crowd[rows].astype(int).tolist(),
            'id': (rows + self.first_ann_id).tolist(),
        }

    def _visibility(self, visible: np.ndarray) -> np.ndarray:
        """Add what ``KeypointConverter`` adds: a weight of 0 for a keypoint that is lacking."""
        if not self._has_weights:
            return visible
        return np.stack(np.broadcast_arrays(visible, self.has_keypoints), 2)

    def _shared_fields(self, image: int) -> Record:
        fields = {key: copy.copy(self._metainfo[key]) for key in _SKELETON_KEYS}
        if not np.isnan(crowd_index := self.annotations.crowd_index[image]):
            fields['crowd_index'] = float(crowd_index)
        return fields


class TopdownSource(PoseSource):
    """Makes a record for each person."""

    data_mode = 'topdown'

    @property
    def images(self) -> np.ndarray:
        return self.annotations.image[self.samples]

    def get_cat_ids(self, idx: int) -> list[int]:
        return [int(self._labels_of[self.annotations.classes[self.samples[idx]]])]

    def get_labels(self) -> Ragged:
        return Ragged(self.labels[self.samples])

    def _image_of(self, sample: int) -> int:
        return int(self.annotations.image[sample])

    def _choose_samples(self) -> np.ndarray:
        return np.flatnonzero(self._kept())

    def _targets(self, sample: int) -> Record:
        image = self._image_of(sample)
        person = self._people(image, np.array([sample]))
        person |= {key: person[key][0] for key in ('num_keypoints', 'iscrowd', 'id')}
        person |= {key: person[key].reshape(()) for key in ('area', 'category_id')}
        return person | self._shared_fields(image)


class BottomupSource(PoseSource):
    """Makes a record for each image. As in mmpose, it lists crowds and people without keypoints."""

    data_mode = 'bottomup'

    def _choose_samples(self) -> np.ndarray:
        annotations = self.annotations
        self._listed = (self.labels >= 0) & (annotations.image >= 0) & annotations.has_box
        self._listed &= np.isfinite(annotations.boxes).all(1) & ~annotations.is_ignored
        self._listed &= np.isfinite(annotations.keypoints).all((1, 2))
        takes_all = self.test_mode or self.is_background
        return np.flatnonzero(self._has_objects(self._listed) | takes_all)

    def _targets(self, sample: int) -> Record:
        rows = np.array([row for row in self.annotations.rows(sample) if self._listed[row]], int)
        if not len(rows):
            people = {'id': []} if self.test_mode else self._nobody()
        else:
            people = self._people(sample, rows)
        invalid = [self.annotations.segmentation(row) for row in rows if not self._usable[row]]
        return people | {'invalid_segs': invalid} | self._shared_fields(sample)

    def _nobody(self) -> Record:
        """Return one person with no size and no keypoint, whom the pipeline later removes.

        ``BottomupRandomAffine`` fails on empty arrays, for which OpenCV returns None.
        """
        count = len(self.keypoint_map)
        return {
            'bbox': np.zeros((1, 4), np.float32),
            'bbox_score': np.ones(1, np.float32),
            'keypoints': np.zeros((1, count, 2), np.float32),
            'keypoints_visible': self._visibility(np.zeros((1, count), np.float32)),
            'area': np.zeros(1, np.float32),
            'category_id': np.ones(1, np.int64),
            'num_keypoints': [0],
            'iscrowd': [0],
            'id': [0],
        }
