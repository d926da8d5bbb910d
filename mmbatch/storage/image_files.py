"""Finds the images in a folder, the same for training and for labelling."""

import os
import re
from collections.abc import Iterator

from mmbatch.errors import InputError

IMAGE_SUFFIXES = (
    '.jpg', '.jpeg', '.jpe', '.jfif', '.png', '.bmp', '.webp', '.tif', '.tiff', '.ppm', '.pgm',
    '.pbm', '.pnm',
)  # fmt: skip
#: Images that not every build of OpenCV decodes. Passing over them would lose samples silently.
UNSUPPORTED_SUFFIXES = ('.gif', '.heic', '.heif', '.avif', '.jxl', '.jp2')
ALL_SUFFIXES = IMAGE_SUFFIXES + UNSUPPORTED_SUFFIXES
#: What macOS, Windows, Linux, file servers, notebooks and programs leave among a user's files.
_LITTER = re.compile(
    r'\..*|~\$.*|__MACOSX|__pycache__|_vti_cnf|lost\+found|found\.\d{3}'
    r'|\$RECYCLE\.BIN|RECYCLER|System Volume Information|AlbumArt(Small|_\{.*)\.jpg'
    r'|@(eaDir|tmp|Recycle|Recently-Snapshot|__thumb|Transcode|SynoResource)|#(recycle|snapshot)'
    r'|~snapshot|Network Trash Folder|Temporary Items',
    re.IGNORECASE | re.DOTALL,
)


def is_hidden(name: str) -> bool:
    """Whether a file or folder is one that a system or a program left behind."""
    return _LITTER.fullmatch(name) is not None


def walk_images(folder: str, _above: tuple[str, ...] = ()) -> Iterator[str]:
    """The images at any depth of ``folder``, sorted, as relative paths with forward slashes."""
    real = os.path.realpath(folder)
    if real in _above:  # A link that leads back up.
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
            inside = walk_images(os.path.join(folder, name), (*_above, real))
            yield from (f'{name}/{path}' for path in inside)
        elif name.lower().endswith(ALL_SUFFIXES):
            yield name
