"""Decodes every file once, on several threads, and keeps next to nothing of it."""

import os
from collections import deque
from collections.abc import Callable, Iterable, Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import suppress
from dataclasses import dataclass, field
from itertools import islice

import numpy as np

from mmbatch.datasets.checks.labels import Finding
from mmbatch.datasets.checks.survey import TRAINING, VALIDATION, Survey
from mmbatch.datasets.pipelines import pipeline_transforms
from mmbatch.errors import DamagedFileError, InputError
from mmbatch.report.check.duplicates import SAMPLED_SIDE, Likenesses, thumbnail
from mmbatch.report.check.masks import MaskClasses
from mmbatch.storage.image_files import IMAGE_SUFFIXES
from mmbatch.storage.images import read_image, read_image_scale
from mmbatch.transforms.classification import LoadImage

_CHUNK, _LARGE_FILE = 64, 100_000

#: A file, with its place among the images of each dataset that gives it.
_Job = tuple[str, list[tuple[Survey, int]]]


@dataclass
class _Read:
    """What a chunk of jobs gave."""

    findings: list[tuple[Survey, Finding]] = field(default_factory=list)
    jobs: list[_Job] = field(default_factory=list)
    thumbnails: list[np.ndarray] = field(default_factory=list)


def count_files(surveys: Sequence[Survey]) -> int:
    return sum(map(len, _jobs(surveys)))


def read_files(surveys: Sequence[Survey], workers: int, advance: Callable[[int], object]) -> None:
    """Add to the surveys' findings. ``advance`` is told how many more files are done."""
    masks = {id(one): MaskClasses(one.dataset) for one in surveys if one.labels.masks}
    held_out_jobs, training_jobs = _jobs(surveys)
    compares = bool(held_out_jobs and training_jobs)
    held_out: list[_Job] = []
    thumbnails: list[np.ndarray] = []

    def read(jobs: Iterable[_Job], likenesses: Likenesses | None) -> _Read:
        done = _Read()
        for job in jobs:
            if (image := _check_file(job, masks, done)) is not None and compares:
                done.jobs.append(job)
                done.thumbnails.append(thumbnail(image))
        for place, twin in likenesses.twins(done.thumbnails) if likenesses else ():
            file, [(source, _), *_] = held_out[twin]
            told = f'looks the same as {file} of the validation source {source.source}'
            for one, number in done.jobs[place][1]:
                done.findings.append((one, Finding('in_both_splits', 'doubt', told, number)))
        return done

    def each_chunk(jobs: list[_Job], likenesses: Likenesses | None) -> Iterator[_Read]:
        chunks = (jobs[first : first + _CHUNK] for first in range(0, len(jobs), _CHUNK))
        begun = ((len(chunk), pool.submit(read, chunk, likenesses)) for chunk in chunks)
        waiting: deque[tuple[int, Future[_Read]]] = deque(islice(begun, 2 * workers))
        while waiting:
            size, future = waiting.popleft()
            waiting.extend(islice(begun, 1))
            for one, finding in future.result().findings:
                one.labels.findings.append(finding)
            advance(size)
            yield future.result()

    with ThreadPoolExecutor(workers) as pool:
        for done in each_chunk(held_out_jobs, None):
            held_out += done.jobs
            thumbnails += done.thumbnails
        deque(each_chunk(training_jobs, Likenesses(thumbnails) if thumbnails else None), maxlen=0)


def _jobs(surveys: Sequence[Survey]) -> tuple[list[_Job], list[_Job]]:
    """The validation data's files, and those that only training has."""
    users: dict[str, list[tuple[Survey, int]]] = {}
    counts = []
    for split in (VALIDATION, TRAINING):
        for one in (one for one in surveys if one.split == split and one.is_local):
            for image in np.flatnonzero(one.labels.used).tolist():
                users.setdefault(one.labels.files[image], []).append((one, image))
        counts.append(len(users))
    jobs = list(users.items())
    return jobs[: counts[0]], jobs[counts[0] :]


def _decoded(path: str) -> tuple[np.ndarray, tuple[int, int]]:
    """The image and its true scale. A large JPEG is decoded smaller, which shows damage too."""
    with suppress(OSError):
        if path.lower().endswith(('.jpg', '.jpeg')) and os.path.getsize(path) > _LARGE_FILE:
            return read_image(path, min_side=SAMPLED_SIDE), read_image_scale(path)
    image = read_image(path)
    return image, (image.shape[1], image.shape[0])


def _unread(path: str, error: InputError, one: Survey, image: int) -> Finding:
    if not os.path.exists(path):
        return Finding('missing_file', 'fault', 'does not exist', image)
    told = str(error).removeprefix(f"Can't read the image {path}: ").removeprefix('it ')
    is_damaged = isinstance(error, DamagedFileError) and path.lower().endswith(IMAGE_SUFFIXES)
    if is_damaged or isinstance(error.__cause__, OSError):
        return Finding('damaged_file', 'fault', told, image)
    # A host's loader may know the format, as it does those of scanners and satellites.
    is_ours = any(type(step) is LoadImage for step in pipeline_transforms(one.dataset))
    return Finding('unread_file', 'fault' if is_ours else 'doubt', told, image)


def _check_file(job: _Job, masks: dict[int, MaskClasses], done: _Read) -> np.ndarray | None:
    path, users = job
    try:
        image, (width, height) = _decoded(path)
    except InputError as error:
        done.findings += [(one, _unread(path, error, one, place)) for one, place in users]
        return None
    for one, place in users:
        said = one.labels.scales[place].tolist()
        if abs(said[0] - width) >= 1 or abs(said[1] - height) >= 1:
            told = f'is {width}×{height}, but its annotation says {said[0]:g}×{said[1]:g}'
            told += '. An EXIF tag may turn it' * (said == [height, width])
            done.findings.append((one, Finding('wrong_size', 'fault', told, place)))
        if one.labels.masks and (mask := one.labels.masks[place]):
            found = masks[id(one)].check(mask, (height, width), place)
            done.findings += [(one, found)] if found else []
    return image
