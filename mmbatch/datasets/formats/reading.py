"""Reads a split of any format, and lists the files that the result depends on."""

import os

import numpy as np

from mmbatch.datasets.formats import voc, yolo_layout
from mmbatch.datasets.formats.annotations import Annotations, Task
from mmbatch.datasets.formats.classification import read_class_folders, read_label_list
from mmbatch.datasets.formats.coco import read_coco
from mmbatch.datasets.formats.coco_images import image_folders
from mmbatch.datasets.formats.images import read_background
from mmbatch.datasets.formats.split import Split
from mmbatch.datasets.formats.yolo import read_yolo
from mmbatch.errors import InputError
from mmbatch.storage.image_files import walk_images


def read_split(split: Split) -> Annotations:
    """Read a split's labels. Raise an ``InputError`` for anything ambiguous."""
    if split.missing:
        raise InputError(split.missing)
    if split.format == 'background':
        return read_background(split.path)
    if split.format == 'class_folders':
        return read_class_folders(split.path)
    if split.format == 'voc':
        return voc.read_voc(split.path, split.images)
    read = {'coco': read_coco, 'yolo': read_yolo, 'label_list': read_label_list}[split.format]
    return read(split.path, split.images, split.name)


def files_read(split: Split) -> list[str]:
    """Return the files that ``read_split`` reads, and the folders whose names it looks up."""
    if split.missing:
        raise InputError(split.missing)
    if split.format == 'coco':
        # The first folder holds the whole export, and often files that change with every run.
        return [split.path, *image_folders(split.path, split.images, split.name)[1:]]
    if split.format == 'label_list':
        return [split.path]
    if split.format == 'yolo':
        found = yolo_layout.find_files(split.path, split.images, split.name)
        texts = filter(None, found.labels.values())
        return [found.class_file, *found.lists, *texts, *found.strays, *found.labels]
    if split.format == 'voc':
        files = voc.find_files(split.path, split.images)
        lists = [] if os.path.isdir(split.path) else [split.path]
        labels = (os.path.join(files.labels, name) for name in files.names)
        return [*lists, *labels, *_images_in(files.images)]
    images = _images_in(split.path)
    if split.format == 'class_folders':  # Only the images' names are read.
        return list(dict.fromkeys(map(os.path.dirname, images)))
    return images


def images_read(annotations: Annotations) -> list[str]:
    """Return the images and folders that ``files_read`` lacks, as only the labels name them."""
    if annotations.format not in ('coco', 'label_list'):
        return []
    parts = sorted({file.rpartition(os.sep)[0] for file in annotations.files})
    folders = [os.path.normpath(os.path.join(annotations.folder, part)) for part in parts]
    if not all(map(os.path.isdir, folders)):  # The images may yet be put anywhere.
        folders.append(annotations.folder)
    return [*folders, *map(annotations.path, np.flatnonzero(annotations.is_measured).tolist())]


def _images_in(folder: str) -> list[str]:
    return [os.path.join(folder, name) for name in walk_images(folder)]


def task_of(annotations: Annotations) -> Task:
    """Return the most detailed task that the labels serve."""
    if annotations.format in ('class_folders', 'label_list'):
        return 'classification'
    if annotations.keypoints[..., 2].any():
        return 'keypoints'
    return 'masks' if len(annotations.has_mask) and annotations.has_mask.all() else 'boxes'
