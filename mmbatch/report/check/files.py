"""Reads every image and mask once, and finds damaged files and copies of validation images."""

import os
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from itertools import repeat

import numpy as np

from mmbatch.datasets.checks.labels import VALIDATION, DatasetCheck, Finding, indices_of
from mmbatch.datasets.checks.rules import wrong_size
from mmbatch.datasets.masks import MaskClasses, decode_mask, present_values
from mmbatch.datasets.pipelines import pipeline_transforms
from mmbatch.errors import DamagedFileError, InputError
from mmbatch.report.check.copies import SAMPLED_SIDE, Originals, Thumbnails, thumbnail
from mmbatch.storage.image_files import IMAGE_SUFFIXES
from mmbatch.storage.images import read_bgr, read_image_scale
from mmbatch.transforms.classification import LoadImage

_CHUNK_SIZE, _LARGE_FILE_BYTES = 64, 100_000

#: The datasets that use a file, each with the file's index among its images.
_Users = list[tuple[DatasetCheck, int]]
_Findings = list[tuple[DatasetCheck, Finding]]


def list_files(checks: Sequence[DatasetCheck]) -> dict[str, _Users]:
    """Return the users of each local image file. The files of the validation data come first."""
    files: dict[str, _Users] = {}
    for check in sorted(checks, key=lambda check: check.split != VALIDATION):
        for image in indices_of(check.labels.used) if check.is_local else ():
            files.setdefault(check.labels.files[image], []).append((check, image))
    return files


def read_files(files: dict[str, _Users], workers: int, advance: Callable[[int], object]) -> None:
    """Read the files on several threads, and add what is wrong to each dataset's findings.

    ``advance`` is called with the number of files that have just been read.
    """
    val_paths = [path for path, [(check, _), *_] in files.items() if check.split == VALIDATION]
    training_paths = list(files)[len(val_paths) :]

    def read_chunk(paths: list[str], originals: Originals) -> tuple[_Findings, Thumbnails]:
        findings: _Findings = []
        thumbnails = {}
        for path in paths:
            image = _check_file(path, files[path], findings)
            if image is not None and val_paths and training_paths:
                thumbnails[path] = thumbnail(image)
        for path, original in originals.find_copies(thumbnails):
            val_check, _ = files[original][0]
            message = f'looks the same as {original} of the validation source {val_check.source}'
            for check, index in files[path]:
                findings.append((check, Finding('in_both_splits', 'doubt', message, index)))
        return findings, thumbnails

    val_thumbnails: Thumbnails = {}
    pool = ThreadPoolExecutor(workers)
    try:
        for paths in (val_paths, training_paths):
            chunks = [paths[i : i + _CHUNK_SIZE] for i in range(0, len(paths), _CHUNK_SIZE)]
            results = pool.map(read_chunk, chunks, repeat(Originals(val_thumbnails)))
            for chunk, (findings, thumbnails) in zip(chunks, results, strict=True):
                for check, finding in findings:
                    check.labels.findings.append(finding)
                if paths is val_paths:
                    val_thumbnails.update(thumbnails)
                advance(len(chunk))
    finally:
        pool.shutdown(cancel_futures=True)  # Ctrl-C must not wait for the files that are left.


def _decode(path: str) -> tuple[np.ndarray, tuple[int, int]]:
    """Return the image and its full (width, height).

    A large JPEG is decoded at a reduced size, which is faster and still shows damage.
    """
    with suppress(OSError):
        if path.lower().endswith(('.jpg', '.jpeg')) and os.path.getsize(path) > _LARGE_FILE_BYTES:
            return read_bgr(path, min_side=SAMPLED_SIDE), read_image_scale(path)
    image = read_bgr(path)
    return image, (image.shape[1], image.shape[0])


def _read_error_finding(path: str, error: InputError, check: DatasetCheck, image: int) -> Finding:
    if not os.path.exists(path):
        return Finding('missing_file', 'fault', 'does not exist', image)
    message = str(error).removeprefix(f"Can't read the image {path}: ").removeprefix('it ')
    is_damaged = isinstance(error, DamagedFileError) and path.lower().endswith(IMAGE_SUFFIXES)
    if is_damaged or isinstance(error.__cause__, OSError):
        return Finding('damaged_file', 'fault', message, image)
    # A host's transform may still read it, such as a medical or a satellite image.
    is_ours = any(type(transform) is LoadImage for transform in pipeline_transforms(check.dataset))
    return Finding('unread_file', 'fault' if is_ours else 'doubt', message, image)


def _check_file(path: str, users: _Users, findings: _Findings) -> np.ndarray | None:
    """Return the image, or None if it can't be read. Add what is wrong to ``findings``."""
    try:
        image, (width, height) = _decode(path)
    except InputError as error:
        for check, index in users:
            findings.append((check, _read_error_finding(path, error, check, index)))
        return None
    for check, index in users:
        if found := wrong_size(check.labels.annotations, index, width, height):
            findings.append((check, found))
        mask = check.labels.masks[index] if check.labels.masks else None
        if mask and (found := _check_mask(mask, check.mask_classes, (height, width), index)):
            findings.append((check, found))
    return image


def _check_mask(
    path: str, classes: MaskClasses | None, shape: tuple[int, int], image: int
) -> Finding | None:
    try:
        mask = decode_mask(path)
    except Exception:  # Damaged bytes fail in many ways.
        if not os.path.exists(path):
            return Finding('missing_file', 'fault', f'has no mask at {path}', image)
        return Finding('damaged_file', 'fault', f'has a damaged mask at {path}', image)
    if mask.shape[:2] != shape:
        message = f'is {shape[1]}×{shape[0]}, but its mask is {mask.shape[1]}×{mask.shape[0]}'
        return Finding('wrong_size', 'fault', f'{message}: {path}', image)
    if classes is None:
        return None
    if mask.ndim != 2:
        message = f'has a mask of colours, where class ids are needed: {path}'
        return Finding('unknown_class', 'fault', message, image)
    used = present_values(mask) & (classes.ids >= 0)
    if classes.count and len(unknown := np.flatnonzero(used & (classes.ids >= classes.count))):
        message = f'has the value {unknown[0]} in its mask, but there are {classes.count} classes'
        return Finding('unknown_class', 'fault', f'{message}: {path}', image)
    if not used.any():
        message = f'has a mask in which every pixel is ignored: {path}'
        return Finding('empty_mask', 'doubt', message, image)
    return None
