"""Works out an export's format and splits from its files' names. No labels are parsed."""

import mmap
import os
from collections.abc import Iterable
from contextlib import suppress
from dataclasses import replace

from mmbatch.datasets.formats import voc, yolo_layout
from mmbatch.datasets.formats.annotations import Task
from mmbatch.datasets.formats.coco_images import ANNOTATION_FOLDERS
from mmbatch.datasets.formats.files import list_folder, subfolder
from mmbatch.datasets.formats.label_list import parse_label_list
from mmbatch.datasets.formats.split import SPLIT_NAMES, Split, split_in, words_of
from mmbatch.datasets.formats.yolo_layout import YAML_SUFFIXES, is_yolo_data_file
from mmbatch.errors import InputError
from mmbatch.storage.image_files import ALL_SUFFIXES, walk_images

Path = str | os.PathLike[str]
#: Splits by name. An export that is not divided has one, under None.
_Splits = dict[str | None, Split]

_LIST_SUFFIXES = ('.txt', '.csv', '.tsv', '.lst', '.list')
#: Words in the names of COCO's other files, which have no objects to detect.
_OTHER_TASKS = {'captions', 'panoptic', 'stuff', 'info'}
_MAX_JSON_FILES = 64


def find_splits(
    path: Path, *, images: Path | None = None, task: Task | None = None
) -> dict[str, Split]:
    """Return an export's splits. An export that is not divided is all 'train'."""
    path, folder = _existing(path), None if images is None else _existing(images)
    splits = _splits_at(path, task)
    if (whole := splits.get(None)) and whole.format == 'label_list':
        present = set(parse_label_list(path, folder or os.path.dirname(path)).splits)
        splits = {name: whole for name in ('train', 'val', 'test') if name in present} or splits
    named = {name or 'train': split for name, split in splits.items()}
    return {name: replace(split, name=name, images=folder) for name, split in named.items()}


def find_split(
    path: Path,
    name: str,
    *,
    images: Path | None = None,
    background: bool = False,
    task: Task | None = None,
) -> Split:
    """Return the split at ``path``. If ``path`` holds several, return the one called ``name``."""
    path, folder = _existing(path), None if images is None else _existing(images)
    if background and os.path.isdir(path):
        return Split('background', path, name)
    splits = _splits_at(path, task)
    first = next(iter(splits.values()))
    if found := splits.get(name) or splits.get(None):
        return replace(found, name=name, images=folder)
    if len(splits) == 1 and first.format == 'coco' and (name == 'train') == ('train' in splits):
        return replace(first, name=name, images=folder)
    return _lacking(path, name, splits)


def _lacking(path: str, name: str | None, splits: _Splits) -> Split:
    missing = (
        f'{path} has no {name} split, only {" and ".join(map(str, splits))}. To use another one '
        'for it, give the file, list or folder of that split.'
    )
    return Split(next(iter(splits.values())).format, path, name or 'train', missing=missing)


def _existing(path: Path) -> str:
    if not os.path.exists(path := os.path.abspath(os.path.expanduser(path))):
        raise InputError(f'{path} does not exist.')
    return path


def _splits_at(path: str, task: Task | None) -> _Splits:
    if os.path.isdir(path):
        return _splits_in_folder(path, task)
    name = path.lower()
    if name.endswith(YAML_SUFFIXES) and is_yolo_data_file(path):
        return _yolo_splits(path)
    if name.endswith('.json'):
        return {None: Split('coco', path)}
    if name.endswith(_LIST_SUFFIXES) and os.path.isfile(path):
        is_yolo = (
            task != 'classification' and name.endswith('.txt') and yolo_layout.is_image_list(path)
        )
        format = 'voc' if voc.is_image_set(path) else 'yolo' if is_yolo else 'label_list'
        return {None: Split(format, path)}
    raise InputError(
        f"{path} is in no format that mmbatch reads. Give an export's folder, a COCO .json file, a "
        'YOLO data.yaml with `names`, or a .txt or .csv list. An archive must be unpacked first.'
    )


def _yolo_splits(data_file: str) -> _Splits:
    splits: _Splits = {}
    for name, paths in yolo_layout.split_paths(data_file).items():
        splits[name] = Split('yolo', data_file)
        try:
            for path in paths:
                yolo_layout.find_path(data_file, path)
        except InputError as error:
            splits[name] = Split('yolo', data_file, missing=str(error))
    if not splits:
        raise InputError(f'{data_file} names no split. Add a line such as `train: images/train`.')
    return splits


def _splits_in_folder(folder: str, task: Task | None, depth: int = 3) -> _Splits:
    if task != 'classification' and (splits := _detection_splits(folder, task)):
        return splits
    names = list_folder(folder)
    folders = [name for name in names if os.path.isdir(os.path.join(folder, name))]
    named = _split_folders(folder)
    # A class may be called 'train', but then the folders here hold only images.
    paths = (os.path.join(folder, name) for name in folders)
    if depth and named and (len(named) > 1 or not any(map(_holds_only_images, paths))):
        return {name: _split_in_folder(path, name, task, depth - 1) for name, path in named.items()}
    has_images = any(name.lower().endswith(ALL_SUFFIXES) for name in names)
    if depth and len(folders) == 1 and not has_images:  # As an unpacked archive has.
        inner = os.path.join(folder, folders[0])
        if task not in (None, 'classification') or not _holds_only_images(inner):
            return _splits_in_folder(inner, task, depth - 1)
    if task is None and any(_is_an_export(os.path.join(folder, name)) for name in folders):
        raise InputError(
            f'{folder} holds several exports. Give one of them, or list them under `sources` in a '
            'data file.'
        )
    classes = (name for name in folders if name.lower() != 'images')
    if task in (None, 'classification') and any(
        any(walk_images(os.path.join(folder, name))) for name in classes
    ):
        return {None: Split('class_folders', folder)}
    wanted = 'class folders' if task == 'classification' else 'COCO, YOLO or Pascal VOC labels'
    raise InputError(
        f"Can't find {wanted} in {folder}. Give the annotation file or label list itself or, if "
        'the images show none of the classes, set `background: true`.'
    )


def _split_in_folder(folder: str, name: str | None, task: Task | None, depth: int) -> Split:
    """Return the split that has its own folder. What is wrong matters only if it is used."""
    try:
        splits = _splits_in_folder(folder, task, depth)
    except InputError as error:
        return Split('background', folder, missing=str(error))
    if len(splits) == 1:  # The folder's name counts. CVAT calls any single split 'train'.
        return next(iter(splits.values()))
    return splits.get(name) or _lacking(folder, name, splits)


def _is_an_export(folder: str) -> bool:
    """Return whether a folder is no class folder, as it has labels or splits in place of images."""
    if any(name.lower().endswith(ALL_SUFFIXES) for name in list_folder(folder)):
        return False
    return bool(_detection_splits(folder, None)) or len(_split_folders(folder)) > 1


def _is_a_split(name: str) -> bool:
    words = [word for word in words_of(name) if word not in ('set', 'data', 'images', 'obj')]
    return len(words) == 1 and words[0] in SPLIT_NAMES


def _holds_only_images(folder: str) -> bool:
    names = [name.lower() for name in list_folder(folder)]
    has_labels = any(name.endswith(('.json', '.xml', '.txt')) for name in names)
    return not has_labels and any(name.endswith(ALL_SUFFIXES) for name in names)


def _detection_splits(folder: str, task: Task | None) -> _Splits:
    data_file = yolo_layout.data_file_in(folder)
    if data_file and yolo_layout.split_paths(data_file):
        return _yolo_splits(data_file)
    if files := _coco_files(folder, task):
        named = _by_split(files)
        return _of_format('coco', named or {None: _only(files)})
    if labels := voc.labels_in(folder):
        sets = subfolder(folder, 'imagesets/main', 'imagesets')
        named = _by_split(_lists_in(sets)) if sets else {}
        return _of_format('voc', named or _split_folders(labels) or {None: folder})
    if lists := _by_split(filter(yolo_layout.is_image_list, _lists_in(folder))):
        return _of_format('yolo', lists)
    if not yolo_layout.has_labels(folder):
        return {}
    return _of_format(
        'yolo', _split_folders(subfolder(folder, 'images') or folder) or {None: folder}
    )


def _split_folders(folder: str) -> dict[str | None, str]:
    paths = (os.path.join(folder, name) for name in list_folder(folder) if _is_a_split(name))
    return _by_split(filter(os.path.isdir, paths))


def _of_format(format: str, paths: dict[str | None, str]) -> _Splits:
    return {name: Split(format, path) for name, path in paths.items()}


def _lists_in(folder: str) -> list[str]:
    """Return lists such as train.txt, but not VOC's lists for one class, such as cat_train.txt."""
    names = {f'{split}.txt' for split in (*SPLIT_NAMES, 'trainval', 'default')}
    return [os.path.join(folder, name) for name in list_folder(folder) if name.lower() in names]


def _by_split(paths: Iterable[str]) -> dict[str | None, str]:
    """Return the path that is named after each split."""
    groups: dict[str, list[str]] = {}
    unassigned = []  # CVAT calls the images that are in no subset 'default'.
    for path in paths:
        if split := split_in(name := os.path.basename(path)):
            groups.setdefault(split, []).append(path)
        elif 'default' in words_of(name):
            unassigned.append(path)
    if 'trainval' in groups and 'train' not in groups:
        groups['train'] = groups['trainval']
        groups.pop('val', None)  # Its images would be trained on.
    if groups and unassigned:
        groups.setdefault('train', []).extend(unassigned)
    return {name: _only(groups[name]) for name in ('train', 'val', 'test') if name in groups}


def _only(paths: list[str]) -> str:
    if len(paths) > 1:
        raise InputError(
            f"Either {paths[0]} or {paths[1]} could be meant. Give each split as the source's "
            '`train`, `val` or `test`.'
        )
    return paths[0]


def _coco_files(folder: str, task: Task | None) -> list[str]:
    folders = filter(None, (folder, subfolder(folder, *ANNOTATION_FOLDERS)))
    names = [
        (each, n) for each in folders for n in list_folder(each) if n.lower().endswith('.json')
    ]
    paths = [os.path.join(*pair) for pair in names if _OTHER_TASKS.isdisjoint(words_of(pair[1]))]
    paths = list(filter(_names_images, paths[:_MAX_JSON_FILES]))
    is_pose = task == 'keypoints'
    fitting = [p for p in paths if ('keypoints' in words_of(os.path.basename(p))) == is_pose]
    return fitting or paths


def _names_images(path: str) -> bool:
    """Return whether a JSON file has COCO's key "file_name"."""
    if not os.path.isfile(path):
        return False
    with (
        suppress(OSError, ValueError),
        open(path, 'rb') as file,
        mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ) as data,
    ):
        return data.find(b'"file_name"') >= 0 or data.find(b'\0', 0, 4) >= 0  # Or UTF-16.
    return False
