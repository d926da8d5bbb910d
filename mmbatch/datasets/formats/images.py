"""Lists an export's images, and reads their sizes from their headers."""

import os
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor

import numpy as np

from mmbatch.datasets.formats.annotations import Annotations, Note
from mmbatch.errors import InputError
from mmbatch.storage.image_files import UNSUPPORTED_SUFFIXES, walk_images
from mmbatch.storage.images import read_image_scale

_THREADS, _CHUNK_SIZE = 16, 256


def read_background(folder: str) -> Annotations:
    """Read a folder of images that show none of the classes."""
    names = list(walk_images(folder))
    scales, notes = read_scales(folder, names)
    kept = np.flatnonzero(scales[:, 0] > 0)
    files = [names[index] for index in kept]
    return Annotations.of('background', folder, folder, files, scales=scales[kept], notes=notes)


def check_suffixes(folder: str, names: Sequence[str]) -> None:
    if unsupported := [name for name in names if name.lower().endswith(UNSUPPORTED_SUFFIXES)]:
        raise InputError(
            f"{folder} holds {len(unsupported):,} images of a kind that mmbatch doesn't read, such "
            f'as {unsupported[0]}. Convert them to JPEG or PNG, or remove them.'
        )


def read_scales(folder: str, names: Sequence[str]) -> tuple[np.ndarray, list[Note]]:
    """Return each image's upright (width, height). A damaged image gets zeros, and a note."""
    check_suffixes(folder, names)
    paths = [os.path.join(folder, name) for name in names]
    chunks = [paths[start : start + _CHUNK_SIZE] for start in range(0, len(paths), _CHUNK_SIZE)]
    pool = ThreadPoolExecutor(_THREADS)  # Network storage answers many requests at once.
    try:
        read = pool.map(lambda chunk: list(map(_scale, chunk)), chunks)
        scales = np.array([scale for chunk in read for scale in chunk], float).reshape(-1, 2)
    finally:
        pool.shutdown(cancel_futures=True)
    if not scales.any():
        example = f' {paths[0]} is damaged.' if paths else ''
        raise InputError(f'{folder} has no image that can be read.{example}')
    damaged = np.flatnonzero(scales[:, 0] == 0)
    return scales, [('damaged_file', paths[i], 'is damaged, and is left out') for i in damaged]


def _scale(path: str) -> tuple[int, int]:
    if not os.path.isfile(path):
        raise InputError(f"Can't read the image {path}: it does not exist, or is not a file.")
    try:
        return read_image_scale(path)
    except Exception as error:  # Damaged bytes fail in many ways.
        # The system's errors may pass, so an image must not be left out for one.
        if getattr(error.__cause__, 'errno', None):
            raise
        return 0, 0
