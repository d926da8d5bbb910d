"""Reads every image and mask once, and finds damaged files and copies of validation images."""

import os
from collections.abc import Callable, Iterable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from dataclasses import dataclass, field
from itertools import repeat

import cv2
import numpy as np

from mmbatch.datasets.checks.annotations import TRAINING, VALIDATION, DatasetCheck
from mmbatch.datasets.checks.labels import Finding
from mmbatch.datasets.masks import MaskClasses, decode_mask, present_values
from mmbatch.datasets.pipelines import pipeline_transforms
from mmbatch.errors import DamagedFileError, InputError
from mmbatch.storage.image_files import IMAGE_SUFFIXES
from mmbatch.storage.images import read_image, read_image_scale
from mmbatch.transforms.classification import LoadImage

_SIDE, SAMPLED_SIDE = 12, 72
#: The largest difference between copies, as a share of the image's contrast.
_MAX_DIFFERENCE = 0.13
#: In grey levels. Images with less contrast are blank, and would all match each other.
_MIN_CONTRAST = 2
_CHUNK_SIZE, _LARGE_FILE_BYTES = 64, 100_000

#: A file's path, with each dataset that uses it and its index among that dataset's images.
_Job = tuple[str, list[tuple[DatasetCheck, int]]]


def thumbnail(image: np.ndarray) -> np.ndarray:
    """Return 144 grey levels. Pixels are sampled, as averaging all takes as long as decoding."""
    sampled = cv2.resize(image, (SAMPLED_SIDE,) * 2, interpolation=cv2.INTER_LINEAR)
    gray = cv2.cvtColor(sampled, cv2.COLOR_BGR2GRAY)
    return cv2.resize(gray, (_SIDE, _SIDE), interpolation=cv2.INTER_AREA).ravel()


class ThumbnailIndex:
    """Nearest-neighbour search among the thumbnails of the original images."""

    def __init__(self, thumbnails: Sequence[np.ndarray]) -> None:
        self._originals = _centered(thumbnails)
        self._half_square_norms = np.square(self._originals).sum(1) / 2

    def find_copies(self, thumbnails: Sequence[np.ndarray]) -> Iterator[tuple[int, int]]:
        """Yield the index of each thumbnail that is a copy, with the index of its original."""
        if not thumbnails:
            return
        queries = _centered(thumbnails)
        similarity = queries @ self._originals.T
        similarity -= self._half_square_norms
        nearest = similarity.argmax(1)
        noise = np.sqrt(np.square(queries - self._originals[nearest]).mean(1))
        contrast = queries.std(1)
        is_copy = (noise <= _MAX_DIFFERENCE * contrast) & (contrast >= _MIN_CONTRAST)
        for index in np.flatnonzero(is_copy):
            yield int(index), int(nearest[index])


def _centered(thumbnails: Sequence[np.ndarray]) -> np.ndarray:
    return np.array(thumbnails, np.float32) - 128


@dataclass
class _ChunkResult:
    """The findings in a chunk of jobs, and a thumbnail for each job in ``jobs``."""

    findings: list[tuple[DatasetCheck, Finding]] = field(default_factory=list)
    jobs: list[_Job] = field(default_factory=list)
    thumbnails: list[np.ndarray] = field(default_factory=list)


def count_files(checks: Sequence[DatasetCheck]) -> int:
    return sum(map(len, _jobs(checks)))


def read_files(
    checks: Sequence[DatasetCheck], workers: int, advance: Callable[[int], object]
) -> None:
    """Read the files, and add what is wrong with them to each dataset's findings.

    ``advance`` is called with the number of files that have just been read.
    """
    masks = {id(check): MaskClasses.of(check.dataset) for check in checks if check.labels.masks}
    val_jobs, training_jobs = _jobs(checks)
    compares = bool(val_jobs and training_jobs)
    readable_val_jobs: list[_Job] = []
    thumbnails: list[np.ndarray] = []

    def read(jobs: Iterable[_Job], originals: ThumbnailIndex | None) -> _ChunkResult:
        result = _ChunkResult()
        for job in jobs:
            if (image := _check_file(job, masks, result)) is not None and compares:
                result.jobs.append(job)
                result.thumbnails.append(thumbnail(image))
        for index, original in originals.find_copies(result.thumbnails) if originals else ():
            file, [(source, _), *_] = readable_val_jobs[original]
            message = f'looks the same as {file} of the validation source {source.source}'
            for check, number in result.jobs[index][1]:
                result.findings.append((check, Finding('in_both_splits', 'doubt', message, number)))
        return result

    def read_chunks(jobs: list[_Job], originals: ThumbnailIndex | None) -> Iterator[_ChunkResult]:
        chunks = [jobs[first : first + _CHUNK_SIZE] for first in range(0, len(jobs), _CHUNK_SIZE)]
        for number, result in enumerate(pool.map(read, chunks, repeat(originals))):
            for check, finding in result.findings:
                check.labels.findings.append(finding)
            advance(len(chunks[number]))
            yield result

    pool = ThreadPoolExecutor(workers)
    try:
        for result in read_chunks(val_jobs, None):
            readable_val_jobs += result.jobs
            thumbnails += result.thumbnails
        for _ in read_chunks(training_jobs, ThumbnailIndex(thumbnails) if thumbnails else None):
            pass
    finally:
        pool.shutdown(cancel_futures=True)  # Ctrl-C must not wait for the files that are left.


def _jobs(checks: Sequence[DatasetCheck]) -> tuple[list[_Job], list[_Job]]:
    """Return the files of the validation data, and those that only the training data has."""
    users: dict[str, list[tuple[DatasetCheck, int]]] = {}
    counts = []
    for split in (VALIDATION, TRAINING):
        for check in (check for check in checks if check.split == split and check.is_local):
            for image in np.flatnonzero(check.labels.used).tolist():
                users.setdefault(check.labels.files[image], []).append((check, image))
        counts.append(len(users))
    jobs = list(users.items())
    return jobs[: counts[0]], jobs[counts[0] :]


def _decode(path: str) -> tuple[np.ndarray, tuple[int, int]]:
    """Return the image and its full (width, height).

    A large JPEG is decoded at a reduced size, which is faster and still shows damage.
    """
    with suppress(OSError):
        if path.lower().endswith(('.jpg', '.jpeg')) and os.path.getsize(path) > _LARGE_FILE_BYTES:
            return read_image(path, min_side=SAMPLED_SIDE), read_image_scale(path)
    image = read_image(path)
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


def _check_file(
    job: _Job, masks: dict[int, MaskClasses | None], result: _ChunkResult
) -> np.ndarray | None:
    path, users = job
    try:
        image, (width, height) = _decode(path)
    except InputError as error:
        for check, index in users:
            result.findings.append((check, _read_error_finding(path, error, check, index)))
        return None
    for check, index in users:
        w, h = check.labels.scales[index].tolist()
        if abs(w - width) >= 1 or abs(h - height) >= 1:
            message = f'is {width}×{height}, but its annotation says {w:g}×{h:g}'
            message += '. An EXIF tag may turn it' * ((w, h) == (height, width))
            result.findings.append((check, Finding('wrong_size', 'fault', message, index)))
        if check.labels.masks and (mask := check.labels.masks[index]):
            found = _check_mask(mask, masks[id(check)], (height, width), index)
            result.findings += [(check, found)] if found else []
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
