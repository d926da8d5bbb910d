"""A classification dataset on a folder of images."""

import logging
import os
from collections.abc import Sequence

import numpy as np
from mmengine.dataset import BaseDataset
from mmengine.logging import print_log

from mmbatch.datasets.class_names import number_labels, read_classes
from mmbatch.datasets.label_list import SPLITS, read_label_list
from mmbatch.errors import InputError, check_flag
from mmbatch.registry import DATASETS
from mmbatch.storage.image_files import UNSUPPORTED_SUFFIXES, walk_images
from mmbatch.storage.images import read_image_scale
from mmbatch.storage.text import normal_name

Indices = int | Sequence[int] | None
# Serialising a longer list spares the workers' memory. It costs a full garbage collection.
_FEW_SAMPLES = 10_000


@DATASETS.register_module()
class ImageFolder(BaseDataset):
    """Images labelled by their class folders, or by a list.

    Args:
        data_root: The folder that ``data_prefix`` and ``ann_file`` are relative to.
        pipeline: Transforms. They get ``img_path``, ``img_name`` (relative) and ``gt_label``.
        ann_file: A list with an image's path and its label, a class id or a name, on each line.
        data_prefix: The sub-folder that holds the images.
        classes: The names in the order of their ids: a list, a text file, a folder of class
            folders or a label-map folder. By default, the sorted names that the images have.
        with_sizes: Read each image's ``width`` and ``height``, for ``group_by_aspect``.
        indices: Use only these samples, or the first so many.
        **kwargs: ``metainfo``, ``test_mode``, ``lazy_init`` and ``max_refetch``, as in MMEngine.
    """

    def __init__(
        self,
        data_root: str | os.PathLike[str],
        pipeline: Sequence[object] = (),
        *,
        ann_file: str | os.PathLike[str] = '',
        data_prefix: str = '',
        classes: Sequence[str] | str | os.PathLike[str] | None = None,
        with_sizes: bool = False,
        indices: Indices = None,
        **kwargs: object,
    ) -> None:
        root, prefix, listed = map(os.path.expanduser, (data_root, data_prefix, ann_file or ''))
        self.folder = os.path.normpath(os.path.join(root, prefix))
        self.with_sizes = check_flag('with_sizes', with_sizes)
        self._classes, self._chosen = classes, indices
        self._labels = np.empty(0, np.int64)
        self.has_given_classes = False
        super().__init__(ann_file=listed, data_root=root, pipeline=list(pipeline), **kwargs)

    def load_data_list(self) -> list[dict[str, object]]:
        if not os.path.isdir(self.folder):
            raise InputError(
                f"The image folder {self.folder} does not exist. Set the dataset's data_root "
                "(DATA_ROOT for mmbatch's configs) and data_prefix."
            )
        entries, ids, classes = self._read()
        if classes is not None:
            self._metainfo['classes'] = tuple(classes)
        if self._chosen is not None:
            entries = [entries[place] for place in _places(len(entries), self._chosen)]
        names, labels = [name for name, _ in entries], [ids[label] for _, label in entries]
        self._labels = np.array(labels, np.int64)
        if odd := [name for name in names if name.lower().endswith(UNSUPPORTED_SUFFIXES)]:
            raise InputError(
                f"{self.folder} holds {len(odd):,} images of a kind that mmbatch doesn't read, "
                f'such as {odd[0]}. Convert them to JPEG or PNG, or remove them.'
            )
        for step in self.pipeline.transforms:
            if hasattr(step, 'check_images'):
                step.bind_to(self.pipeline, self)
                step.check_images(self.folder, names, labels, named=classes is not None)
        data_list: list[dict[str, object]] = [
            {'img_name': name, 'gt_label': label} for name, label in zip(names, labels, strict=True)
        ]
        if self.with_sizes:
            for info, name in zip(data_list, names, strict=True):
                info['width'], info['height'] = read_image_scale(os.path.join(self.folder, name))
        self.serialize_data &= len(data_list) > _FEW_SAMPLES
        return data_list

    def get_data_info(self, idx: int) -> dict[str, object]:
        info = super().get_data_info(idx)
        info['img_path'] = os.path.join(self.folder, info['img_name'])
        if 'classes' in self._metainfo:
            info['num_classes'] = len(self._metainfo['classes'])
        return info

    def get_labels(self) -> np.ndarray:
        """Every sample's class id. No image is read."""
        self.full_init()
        return self._labels.copy()

    def get_cat_ids(self, idx: int) -> list[int]:
        return [super().get_data_info(idx)['gt_label']]

    def get_subset_(self, indices: Sequence[int] | int) -> None:
        labels = self.get_labels()
        super().get_subset_(indices)
        self._labels = labels[_places(len(labels), indices)]

    def get_subset(self, indices: Sequence[int] | int) -> 'ImageFolder':
        subset: ImageFolder = super().get_subset(indices)
        subset._labels = self._labels[_places(len(self), indices)]
        return subset

    def _read(self) -> tuple[list[tuple[str, str]], dict[str, int], list[str] | None]:
        """Each (image, label), the id of each label, and the classes."""
        given = self._metainfo.get('classes') if self._classes is None else self._classes
        self.has_given_classes = given is not None
        listed = read_label_list(self.ann_file, self.folder) if self.ann_file else None
        if listed:
            entries = listed.entries
            places = {label: f'Line {n} of {self.ann_file}' for label, n in listed.lines.items()}
        else:
            entries = self._scan(classes_given=given is not None)
            places = {label: self.folder for _, label in entries}
        classes = None if given is None else read_classes(given, places)
        if listed:
            listed.refuse_slips(classes or ())
        may_be_ids = listed is not None and not listed.are_texts
        return entries, *number_labels(places, classes, may_be_ids=may_be_ids)

    def _scan(self, *, classes_given: bool) -> list[tuple[str, str]]:
        names = list(walk_images(self.folder))
        entries = [(name, normal_name(name.partition('/')[0])) for name in names if '/' in name]
        if not entries:
            raise InputError(
                f'{self.folder} has no class folder with an image in it. Lay it out as '
                '<class>/<image>, or give a label list as ann_file.'
            )
        found = {label.lower() for _, label in entries}
        if found & {'train', 'training'} and found <= SPLITS:
            raise InputError(
                f'The folders of {self.folder} are {sorted(found)}, which are splits, not classes. '
                "Choose one with data_prefix='train'."
            )
        if len(found) == 1 and not classes_given and all(n.count('/') > 1 for n, _ in entries):
            raise InputError(
                f'{self.folder} has only the folder {entries[0][1]!r}, which holds more folders. '
                'If those are the classes, add it to data_prefix. If it is the class, give classes.'
            )
        if loose := [name for name in names if '/' not in name]:
            print_log(
                f'{len(loose):,} images in {self.folder}, such as {loose[0]}, are in no class '
                'folder and are left out.',
                'current',
                logging.WARNING,
            )
        return entries


def _places(length: int, indices: Sequence[int] | int) -> list[int]:
    """MMEngine's ``indices``: a list, the first n samples, or the last if n is negative."""
    every = range(length)
    if isinstance(indices, int):
        places = list(every[:indices] if indices >= 0 else every[indices:])
    else:
        places = list(indices)
    if not places or not all(-length <= place < length for place in places):
        raise InputError(f'indices must choose among {length:,} samples, but is {indices!s:.80}.')
    return places
