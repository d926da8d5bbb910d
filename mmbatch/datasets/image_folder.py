"""A classification dataset on a folder of images."""

import os
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np
from mmengine.dataset import BaseDataset

from mmbatch.datasets.formats.classification import number_folders, number_list, scan_class_folders
from mmbatch.datasets.formats.images import check_suffixes
from mmbatch.datasets.formats.label_list import parse_label_list
from mmbatch.errors import InputError, check_flag
from mmbatch.hosts.private_names import require_private_names
from mmbatch.registry import DATASETS
from mmbatch.storage.images import read_image_scale

# Only a longer data list is serialised. That saves the workers' memory, but costs a full garbage
# collection.
_FEW_SAMPLES = 10_000


@DATASETS.register_module()
class ImageFolder(BaseDataset):
    """Classification dataset that labels images by their class folders, or by a label list.

    Without ``ann_file``, the images lie at ``data_root/data_prefix/<class>/<image>``. Unlike
    torchvision's ``ImageFolder``, this is an MMEngine dataset: a sample is a dict that goes through
    ``pipeline``, and no image is read unless a transform such as ``LoadImage`` reads it.

    Args:
        data_root: The folder that ``data_prefix`` and ``ann_file`` are relative to.
        pipeline: Transforms, or their configs. The first gets a dict with ``img_path``,
            ``img_name`` (the path relative to the image folder) and ``gt_label`` (the class id).
            Default: ``()``.
        ann_file: A text or CSV file that has, on each line, an image's path and its label, which is
            a class id or a class name. Default: ``''``.
        data_prefix: The sub-folder of ``data_root`` that holds the images. Default: ``''``.
        classes: The class names in the order of their ids, as a list, a text file, a folder of
            class folders or a folder of label maps. If None, they are the sorted names that the
            images have. Default: ``None``.
        split: If the label list has a column of splits, the one to use, such as ``'train'`` or
            ``'val'``. A list of several splits needs it. Default: ``None``.
        with_sizes: Whether to read each image's ``width`` and ``height`` from its header, as
            ``group_by_aspect`` needs. Default: ``False``.
        indices: Use only the samples with these indices or, for a number, only the first so many.
            Default: ``None``.
        **kwargs: Other arguments of MMEngine's ``BaseDataset``, such as ``metainfo``,
            ``test_mode``, ``lazy_init`` and ``max_refetch``.

    Example:
        >>> from pathlib import Path
        >>> from mmbatch import ImageFolder
        >>> from mmbatch.demo.shapes import draw_shapes
        >>> draw_shapes(Path('shapes'), 'day', count=12)
        >>> dataset = ImageFolder('shapes')
        >>> len(dataset), dataset.metainfo['classes'][:2]
        (12, ('bar', 'disc'))
        >>> dataset[2]['img_name'], dataset[2]['gt_label']
        ('disc/00001.png', 1)
    """

    def __init__(
        self,
        data_root: str | os.PathLike[str],
        pipeline: Sequence[Mapping[str, Any] | Callable[..., Any]] = (),
        *,
        ann_file: str | os.PathLike[str] = '',
        data_prefix: str = '',
        classes: Sequence[str] | str | os.PathLike[str] | None = None,
        split: str | None = None,
        with_sizes: bool = False,
        indices: int | Sequence[int] | None = None,
        **kwargs: Any,
    ) -> None:
        root, prefix, listed = map(os.path.expanduser, (data_root, data_prefix, ann_file or ''))
        self.folder = os.path.normpath(os.path.join(root, prefix))
        self.with_sizes = check_flag('with_sizes', with_sizes)
        self._classes, self._split, self._chosen = classes, split, indices
        self._labels = np.empty(0, np.int64)
        self.has_given_classes = False
        require_private_names('datasets')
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
            entries = [entries[index] for index in _resolve_indices(len(entries), self._chosen)]
        names, labels = [name for name, _ in entries], [ids[label] for _, label in entries]
        self._labels = np.array(labels, np.int64)
        check_suffixes(self.folder, names)
        for transform in self.pipeline.transforms:
            if hasattr(transform, 'check_images'):
                transform.bind_to(self.pipeline, self)
                transform.check_images(self.folder, names, labels, named=classes is not None)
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
        """Return every sample's class id, without reading an image."""
        self.full_init()
        return self._labels.copy()

    def get_cat_ids(self, idx: int) -> list[int]:
        return [super().get_data_info(idx)['gt_label']]

    def get_subset_(self, indices: Sequence[int] | int) -> None:
        labels = self.get_labels()
        super().get_subset_(indices)
        self._labels = labels[_resolve_indices(len(labels), indices)]

    def get_subset(self, indices: Sequence[int] | int) -> 'ImageFolder':
        subset: ImageFolder = super().get_subset(indices)
        subset._labels = self._labels[_resolve_indices(len(self), indices)]
        return subset

    def _read(self) -> tuple[list[tuple[str, str]], dict[str, int], list[str] | None]:
        """Return the (image, label) pairs, the id of each label, and the class names."""
        given = self._metainfo.get('classes') if self._classes is None else self._classes
        self.has_given_classes = given is not None
        if self.ann_file:
            advice = 'Paths are relative to data_root joined with data_prefix.'
            listed = parse_label_list(self.ann_file, self.folder, advice)
            return listed.entries_of(self._split), *number_list(listed, given)
        if self._split is not None:
            raise InputError("split needs a label list. Choose a split's folder with data_prefix.")
        entries = scan_class_folders(self.folder, classes_given=given is not None)
        return entries, *number_folders(self.folder, entries, given)


def _resolve_indices(length: int, indices: Sequence[int] | int) -> list[int]:
    """Resolve MMEngine's ``indices``: a list, the first n samples, or the last if n < 0."""
    every = range(length)
    if isinstance(indices, int):
        chosen = list(every[:indices] if indices >= 0 else every[indices:])
    else:
        chosen = list(indices)
    if not chosen or not all(-length <= index < length for index in chosen):
        raise InputError(f'indices must choose among {length:,} samples, but is {indices!s:.80}.')
    return chosen
