"""Reads a classifier's labels: class folders, or a label list."""

import logging
import os
from collections.abc import Sequence

import numpy as np
from mmengine.logging import print_log

from mmbatch.datasets.class_names import number_labels, read_classes
from mmbatch.datasets.formats.annotations import Annotations
from mmbatch.datasets.formats.images import check_suffixes
from mmbatch.datasets.formats.label_list import LabelList, parse_label_list
from mmbatch.datasets.formats.split import SPLIT_NAMES
from mmbatch.errors import InputError
from mmbatch.storage.image_files import walk_images
from mmbatch.storage.text import normalize_accents

Classes = Sequence[str] | str | os.PathLike[str] | None
#: An image's path, and its label as it is written.
Entry = tuple[str, str]


def read_class_folders(folder: str) -> Annotations:
    """Read images that lie at ``folder/<class>/<image>``."""
    entries = scan_class_folders(folder, classes_given=False)
    return _annotations(
        'class_folders', folder, folder, entries, *number_folders(folder, entries, None)
    )


def read_label_list(path: str, images: str | None = None, split: str = 'train') -> Annotations:
    """Read a list of images and labels. If it has a column of splits, read those of ``split``."""
    folder = images or os.path.dirname(os.path.abspath(path))
    listed = parse_label_list(path, folder, "Give the images' folder as the source's `images`.")
    present = set(listed.splits)
    # A list that is all 'test' may serve for validation, but none changes to or from training.
    is_whole = not present or (split != 'train' and present in ({'val'}, {'test'}))
    entries = listed.entries_of(None if is_whole else split)
    return _annotations('label_list', path, folder, entries, *number_list(listed, None))


def number_folders(
    folder: str, entries: Sequence[Entry], given: Classes
) -> tuple[dict[str, int], list[str] | None]:
    """Return the id of each folder's name, and the class names."""
    origins = {label: folder for _, label in entries}
    classes = None if given is None else read_classes(given, origins)
    return number_labels(origins, classes, may_be_ids=False)


def number_list(listed: LabelList, given: Classes) -> tuple[dict[str, int], list[str] | None]:
    """Return the id of each label, and the class names. All splits of a list share them."""
    origins = {label: f'Line {number} of {listed.path}' for label, number in listed.lines.items()}
    classes = None if given is None else read_classes(given, origins)
    listed.check_suspect_labels(classes or ())
    return number_labels(origins, classes, may_be_ids=not listed.are_texts)


def scan_class_folders(folder: str, *, classes_given: bool) -> list[Entry]:
    names = list(walk_images(folder))
    entries = [(name, normalize_accents(name.partition('/')[0])) for name in names if '/' in name]
    if not entries:
        raise InputError(
            f'{folder} has no class folder with an image in it. Lay it out as <class>/<image>, or '
            'give a label list as ann_file.'
        )
    found = {label.lower() for _, label in entries}
    if found & {'train', 'training'} and found <= SPLIT_NAMES.keys():
        raise InputError(
            f'The folders of {folder} are {sorted(found)}, which are splits, not classes. Choose '
            "one with data_prefix='train'."
        )
    if len(found) == 1 and not classes_given and all(n.count('/') > 1 for n, _ in entries):
        raise InputError(
            f'{folder} has only the folder {entries[0][1]!r}, which holds more folders. If those '
            'are the classes, add it to data_prefix. If it is the class, give classes.'
        )
    if loose := [name for name in names if '/' not in name]:
        print_log(
            f'{len(loose):,} images in {folder}, such as {loose[0]}, are in no class folder and '
            'are left out.',
            'current',
            logging.WARNING,
        )
    return entries


def _annotations(
    format: str,
    origin: str,
    folder: str,
    entries: Sequence[Entry],
    ids: dict[str, int],
    names: list[str] | None,
) -> Annotations:
    files = [file for file, _ in entries]
    check_suffixes(folder, files)
    class_ids = sorted(set(ids.values())) if names is None else list(range(len(names)))
    return Annotations.of(
        format,
        origin,
        folder,
        files,
        np.arange(len(files)),
        class_names=names or list(map(str, class_ids)),
        class_ids=class_ids,
        has_class_names=names is not None,
        classes=np.searchsorted(class_ids, [ids[label] for _, label in entries]),
    )
