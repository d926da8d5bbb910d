"""Finds the images in a folder, in the same way for training and for labelling."""

import os
import re
from collections.abc import Iterator

from mmbatch.errors import InputError

IMAGE_SUFFIXES = (
    '.jpg', '.jpeg', '.jpe', '.jfif', '.png', '.bmp', '.webp', '.tif', '.tiff', '.ppm', '.pgm',
    '.pbm', '.pnm',
)  # fmt: skip
#: Not every build of OpenCV decodes these. They are listed so that no sample is lost silently.
UNSUPPORTED_SUFFIXES = ('.gif', '.heic', '.heif', '.avif', '.jxl', '.jp2')
ALL_SUFFIXES = IMAGE_SUFFIXES + UNSUPPORTED_SUFFIXES
#: Names that operating systems, file servers, notebooks and programs leave among a user's files.
_SYSTEM_FILES = re.compile(
    r'\..*|~\$.*|__MACOSX|__pycache__|_vti_cnf|lost\+found|found\.\d{3}'
    r'|\$RECYCLE\.BIN|RECYCLER|System Volume Information|AlbumArt(Small|_\{.*)\.jpg'
    r'|@(eaDir|tmp|Recycle|Recently-Snapshot|__thumb|Transcode|SynoResource)|#(recycle|snapshot)'
    r'|~snapshot|Network Trash Folder|Temporary Items',
    re.IGNORECASE | re.DOTALL,
)


def is_hidden(name: str) -> bool:
    """Whether a file or folder is one that a system or a program left behind."""
    return _SYSTEM_FILES.fullmatch(name) is not None


def walk_images(folder: str) -> Iterator[str]:
    """Yield the images at any depth of ``folder``, sorted, as relative paths with ``/``."""
    return walk_files(folder, ALL_SUFFIXES)


def walk_files(
    folder: str, suffixes: tuple[str, ...], _parents: tuple[str, ...] = ()
) -> Iterator[str]:
    real = os.path.realpath(folder)
    if real in _parents:  # A symbolic link to a parent folder.
        return
    try:
        with os.scandir(folder) as scan:
            entries = sorted((entry.name, entry.is_dir()) for entry in scan)
    except OSError as error:
        raise InputError(f"Can't list the folder {folder}: {error.strerror}.") from error
    for name, is_folder in entries:
        if is_hidden(name):
            continue
        if is_folder:
            inside = walk_files(os.path.join(folder, name), suffixes, (*_parents, real))
            yield from (f'{name}/{path}' for path in inside)
        elif name.lower().endswith(suffixes):
            yield name
