"""Finds the images of a COCO file, which doesn't say what folder its file names refer to."""

import os
from collections.abc import Iterator, Sequence
from contextlib import suppress
from itertools import islice

from mmbatch.datasets.formats.files import ListedFiles
from mmbatch.datasets.formats.split import split_in, words_of
from mmbatch.errors import InputError
from mmbatch.storage.image_files import is_hidden

#: Folders that lie beside the images' folder, and not above it.
ANNOTATION_FOLDERS = ('annotations', 'annotation', 'annos', 'ann', 'json', 'jsons', 'labels')
_IMAGE_WORDS = {'images', 'image', 'imgs', 'img', 'photos', 'frames', 'data', 'default'}
_DEPTH, _MAX_ENTRIES, _PROBES = 3, 2000, 64


def image_folders(path: str, images: str | None, split: str) -> list[str]:
    """Return the folders that may hold the file's images. The first is above all the others."""
    folder, name = os.path.split(path)
    is_apart = os.path.basename(folder).lower() in ANNOTATION_FOLDERS
    root = images or (os.path.dirname(folder) if is_apart else folder)
    stem = os.path.splitext(name)[0]
    split = split_in(stem) or split
    splits = {'train', 'val', split} if split == 'trainval' else {split}

    def walk(parent: str, depth: int) -> Iterator[str]:
        yield parent
        for child in _subfolders(parent) if depth else ():
            said = split_in(child)
            is_named = stem.endswith(child) or not _IMAGE_WORDS.isdisjoint(words_of(child))
            if said in splits or (said in (None, 'trainval') and is_named):
                yield from walk(os.path.join(parent, child), depth - 1)

    return list(walk(root, _DEPTH))


def _subfolders(folder: str) -> list[str]:
    """Return the sub-folders' names. Of a folder that is full of images, only the start is read."""
    names = {'images'} if os.path.isdir(os.path.join(folder, 'images')) else set()
    with suppress(OSError), os.scandir(folder) as entries:
        names |= {entry.name for entry in islice(entries, _MAX_ENTRIES) if entry.is_dir()}
    return sorted(name for name in names if not is_hidden(name))


def find_images(
    path: str, names: Sequence[str], images: str | None, split: str
) -> tuple[str, list[str]]:
    """Return the images' folder, and their paths in it. A missing image keeps its name."""
    folders = [ListedFiles(folder) for folder in image_folders(path, images, split)]
    probes = names[:: len(names) // _PROBES + 1]
    for find in (ListedFiles.find_as_written, ListedFiles.find_ending):
        found = {files: [find(files, name) for name in probes] for files in folders}
        if most := max(sum(map(bool, each)) for each in found.values()):
            best = {files: each for files, each in found.items() if sum(map(bool, each)) == most}
            files = _only_folder(best, path, images)
            spelled = [find(files, name) or name for name in names]
            if find is ListedFiles.find_ending:
                _check_distinct(names, spelled, path)
            return files.root, spelled
    if images or not names:
        return folders[0].root, list(names)
    raise InputError(
        f"Can't find the images of {path}, such as {names[0]:.200}, in {folders[0].root} or in the "
        "usual folders below it. Give their folder as the source's `images`."
    )


def _only_folder(
    found: dict[ListedFiles, list[str | None]], path: str, images: str | None
) -> ListedFiles:
    """Choose among folders that hold equally many of the images."""
    # The user's word counts, and so does a folder that is named after the split.
    named = [f for f in found if f.root == images] or [
        f for f in found if split_in(os.path.relpath(f.root, os.path.dirname(path)))
    ]
    first, *others = named or found

    def example(files: ListedFiles) -> str:
        return os.path.realpath(os.path.join(files.root, next(filter(None, found[files]))))

    if other := next((files for files in others if example(files) != example(first)), None):
        raise InputError(
            f'Both {first.root} and {other.root} hold the images that {path} names. Give the right '
            "folder as the source's `images`."
        )
    return first


def _check_distinct(names: Sequence[str], spelled: Sequence[str], path: str) -> None:
    firsts: dict[str, str] = {}
    for name, file in zip(names, spelled, strict=True):
        if firsts.setdefault(file, name) != name:
            raise InputError(
                f'{path} names {firsts[file]:.200} and {name:.200}, which do not exist, and {file} '
                'could be either. Correct their "file_name".'
            )
