"""Finds the parts of a YOLO export: its data.yaml, class names, images and label files."""

import os
import re
from contextlib import suppress
from dataclasses import dataclass
from functools import cache
from typing import Any

from mmbatch.datasets.class_names import read_classes
from mmbatch.datasets.formats.files import (
    MAX_LABEL_BYTES,
    MAX_LIST_BYTES,
    ListedFiles,
    check_file,
    list_folder,
    mirror_folder,
    path_endings,
    subfolder,
)
from mmbatch.datasets.formats.split import SPLIT_NAMES, split_in
from mmbatch.datasets.formats.yaml_file import read_yaml
from mmbatch.errors import InputError
from mmbatch.storage.image_files import ALL_SUFFIXES, walk_files, walk_images
from mmbatch.storage.text import as_class_id, fold_name, normalize_name, read_lines

YAML_SUFFIXES = ('.yaml', '.yml')
_CLASS_FILE = re.compile(r'classes\.txt|.*\.names|_darknet\.labels', re.IGNORECASE)
_NO_LABEL_FILE = re.compile(r'(classes|labels|readme.*|licen[sc]e.*|train|val|valid|test)\.txt')
_LAST_IMAGES_FOLDER = re.compile(r'^(.*/|)images/', re.IGNORECASE)
_NULL = ('', '~', 'null', 'Null', 'NULL', 'None')


def _load(path: str) -> dict[str, Any]:
    content = read_yaml(path)
    items = content.items() if isinstance(content, dict) else ()
    return {key.strip().lower(): value for key, value in items if value not in _NULL}


def is_yolo_data_file(path: str) -> bool:
    """Return whether ``path`` is a YOLO data.yaml, and not a data file of mmbatch's."""
    if not (path.lower().endswith(YAML_SUFFIXES) and os.path.isfile(path)):
        return False
    content = _load(path)
    return 'sources' not in content and ('names' in content or 'nc' in content)


def data_file_in(folder: str) -> str | None:
    """Return the YOLO data.yaml in a folder, if there is one."""
    found = []
    for name in list_folder(folder):
        try:
            found += [name] * is_yolo_data_file(os.path.join(folder, name))
        except InputError:
            if name.lower().startswith('data'):
                raise
    if len(found := [name for name in found if name.lower() == 'data.yaml'] or found) > 1:
        raise InputError(f'{folder} has both {found[0]} and {found[1]}. Give the path of one.')
    return os.path.join(folder, found[0]) if found else None


def split_paths(data_file: str) -> dict[str, list[str]]:
    """Return the folders and lists that a data.yaml names for each split, as they are written."""
    found = {}
    for key, value in _load(data_file).items():
        if key in SPLIT_NAMES and (paths := value if isinstance(value, list) else [value]):
            if not all(isinstance(path, str) for path in paths):
                raise InputError(f'In {data_file}, `{key}` must be a path or a list of paths.')
            found[SPLIT_NAMES[key]] = paths
    return found


def find_path(data_file: str, written: str) -> str:
    """Find a split's folder or list. The data.yaml may come from another machine."""
    folder, root = os.path.dirname(data_file), _load(data_file).get('path')
    root, written = _with_slashes(root if isinstance(root, str) else ''), _with_slashes(written)
    files = ListedFiles(folder)
    # Roboflow writes '../train/images' for a folder that lies beside the file. Another export may
    # lie at that path.
    others = (_with_slashes(each) for paths in split_paths(data_file).values() for each in paths)
    if not root and any(each.startswith('../') and files.find(each[3:]) for each in others):
        written = written.removeprefix('../')
    roots = [os.path.expanduser(root), '', *path_endings(root)]
    exact = [os.path.join(each, os.path.expanduser(written)) for each in roots]
    # A bare 'images' would take the images of every split.
    endings = [end for end in path_endings(written) if split_in(end) or not split_in(written)]
    for path in (*exact, *endings):
        if found := '.' if os.path.normpath(path) == '.' else files.find_as_written(path):
            return os.path.normpath(os.path.join(folder, found))
    raise InputError(f'{data_file} names {written:.200}, which does not exist. Correct the path.')


def _with_slashes(path: str) -> str:
    return path.strip().replace('\\', '/')


def find_class_file(path: str) -> str:
    """Return the data.yaml or class file of a split's folder or list."""
    start = folder = path if os.path.isdir(path) else os.path.dirname(path)
    labels = labels_folder(subfolder(folder, 'images') or folder)
    for _ in range(3):
        names = [name for name in list_folder(folder) if _CLASS_FILE.fullmatch(name)]
        if found := data_file_in(folder) or (names and os.path.join(folder, names[0])):
            return found
        if labels and (name := ListedFiles(labels).find('classes.txt')):
            return os.path.join(labels, name)
        folder, name = os.path.split(folder)
        if not (split_in(name) or name.lower() in ('images', 'labels', 'data')):
            break
    raise InputError(
        f'The YOLO labels of {path} have no class names. Put a classes.txt with a name on each '
        f'line, or a data.yaml, in {start}.'
    )


def read_class_names(path: str) -> tuple[dict[int, str], bool]:
    """Return each class's name by its id, and whether the labels go on with keypoints."""
    if not path.lower().endswith(YAML_SUFFIXES):
        check_file(path, MAX_LABEL_BYTES)
        try:
            return dict(enumerate(read_classes(path))), False
        except InputError as error:
            fix = 'A data.yaml beside it, with `names: [cat, dog]`, is read in its place.'
            where = '' if path in str(error) else f'{path}: '
            raise InputError(f'{where}{error!s:.1000} {fix}') from None
    content = _load(path)
    given, names = content.get('names'), {}
    pairs = given.items() if isinstance(given, dict) else ()
    for key, name in enumerate(given) if isinstance(given, list) else pairs:
        id_ = as_class_id(str(key))
        if id_ is None or id_ in names or not (isinstance(name, str) and normalize_name(name)):
            raise InputError(f'In {path}, entry {key} of `names` must be a new id with one name.')
        names[id_] = normalize_name(name)
    if not names:
        raise InputError(f'In {path}, `names` must list the classes, as in `names: [cat, dog]`.')
    if isinstance(count := content.get('nc'), str) and as_class_id(count) != len(names):
        raise InputError(
            f'In {path}, `nc` is {count:.80}, but `names` has {len(names)}. A missing name would '
            'shift the classes after it. Correct one of the two.'
        )
    return dict(sorted(names.items())), 'kpt_shape' in content


def labels_folder(images: str) -> str | None:
    """Return the folder that mirrors ``images``, with 'labels' for its last 'images'."""
    return mirror_folder(images, ('images', 'jpegimages'), ('labels',))


def images_folder(labels: str) -> str | None:
    return mirror_folder(labels, ('labels',), ('images', 'jpegimages'))


@dataclass(frozen=True)
class YoloFiles:
    """The files of one split.

    Attributes:
        class_file: Its data.yaml or its class file.
        lists: The text files that list its images.
        labels: For each image's path, its label file, or '' for a background.
        strays: The label files that no image has.
    """

    class_file: str
    lists: list[str]
    labels: dict[str, str]
    strays: list[str]


def find_files(path: str, images: str | None, split: str) -> YoloFiles:
    """Find the files of a data.yaml's ``split``, or of a folder or a list of images."""
    if path.lower().endswith(YAML_SUFFIXES):
        named = split_paths(path)  # A data.yaml in a split's own folder may call it anything.
        written = named.get(split) or next(iter(named.values()))
        class_file, paths = path, [find_path(path, each) for each in written]
    else:
        class_file, paths = find_class_file(path), [path]
    lists = [each for each in paths if not os.path.isdir(each)]
    labels: dict[str, str] = {}
    strays = []
    for each in paths:
        if each in lists:
            labels |= _pair_listed(each, images)
            continue
        pairs, others = _pair_in_folder(each, images, split)
        labels |= pairs
        strays += others
    if not any(labels.values()):
        raise InputError(
            f'No image of {paths[0]} has a label file, such as labels/a.txt for images/a.jpg. If '
            'the images show none of the classes, give their folder with `background: true`.'
        )
    _check_one_image_each(labels)
    return YoloFiles(class_file, lists, labels, strays)


def _pair_in_folder(folder: str, given: str | None, split: str) -> tuple[dict[str, str], list[str]]:
    if given:
        images = subfolder(given, os.path.basename(folder), split) or given
        labels = subfolder(folder, 'labels') or labels_folder(folder) or folder
    else:
        images = subfolder(folder, 'images') or images_folder(folder) or folder
        labels = labels_folder(images) or images
    texts = {fold_name(name): name for name in walk_files(labels, ('.txt',))}
    files, pairs = ListedFiles(labels), {}
    for name in walk_images(images):
        found = _label_name(files, name)
        pairs[os.path.join(images, name)] = os.path.join(labels, found) if found else ''
        texts.pop(fold_name(found or ''), None)
    strays = (n for key, n in texts.items() if not _NO_LABEL_FILE.fullmatch(os.path.basename(key)))
    return pairs, [os.path.join(labels, name) for name in strays]


def _label_name(files: ListedFiles, image: str) -> str | None:
    return files.find(f'{os.path.splitext(image)[0]}.txt') or files.find(f'{image}.txt')


def _pair_listed(path: str, images: str | None) -> dict[str, str]:
    """Return the label file of each image that the text file at ``path`` lists."""
    check_file(path, MAX_LIST_BYTES)
    export = ListedFiles(os.path.dirname(path))
    files = ListedFiles(images) if images else export

    @cache
    def labels_of(folder: str) -> ListedFiles:
        return ListedFiles(labels_folder(folder) or folder)

    pairs = {}
    for number, line in read_lines(path):
        if (line := line.strip().strip('"')).startswith('#'):
            continue
        found = files.find_as_written(line) or files.find_ending(line)
        if not (found and found.lower().endswith(ALL_SUFFIXES)):
            raise InputError(
                f'Line {number} of {path} names {line:.200}, which is no image in {files.root}. '
                "Remove the line, or give the images' folder as the source's `images`."
            )
        image = os.path.normpath(os.path.join(files.root, found))
        # An export that was made without its images keeps the labels where those would be.
        listed = _LAST_IMAGES_FOLDER.sub(r'\1labels/', _with_slashes(line))
        labels = export
        if not (label := images and export.find_ending(f'{os.path.splitext(listed)[0]}.txt')):
            labels = labels_of(os.path.dirname(image))
            label = _label_name(labels, os.path.basename(image))
        pairs[image] = os.path.join(labels.root, label) if label else ''
    return pairs


def _check_one_image_each(labels: dict[str, str]) -> None:
    firsts: dict[str, str] = {}
    for image, label in labels.items():
        if label and firsts.setdefault(label, image) != image:
            raise InputError(f'{label} could belong to {firsts[label]} or to {image}. Keep one.')


def is_image_list(path: str) -> bool:
    """Return whether a text file begins with an image's path that has no label beside it."""
    with suppress(OSError), open(path, encoding='utf-8-sig', errors='replace') as file:
        lines = (line.strip().strip('"') for line in file.read(2**16).splitlines())
        first = next((line for line in lines if line and line[0] != '#'), '')
        return first.lower().endswith(ALL_SUFFIXES)
    return False


def has_labels(folder: str) -> bool:
    """Return whether a folder holds YOLO's images or labels."""
    images = subfolder(folder, 'images') or images_folder(folder) or folder
    if labels := labels_folder(images):
        return any(walk_files(labels, ('.txt',)))
    names = {name.lower() for name in list_folder(images)}
    stems = (os.path.splitext(name)[0] for name in names if name.endswith(ALL_SUFFIXES))
    return any(f'{stem}.txt' in names for stem in stems)
