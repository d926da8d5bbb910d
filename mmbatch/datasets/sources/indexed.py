"""Reads a split's annotations once, and maps them from the index into every process."""

import os
import pickle
import stat
import time
from collections.abc import Callable
from contextlib import suppress
from dataclasses import astuple, dataclass
from functools import cache
from importlib.metadata import version
from typing import get_args

import numpy as np

from mmbatch.datasets.formats.annotations import Annotations, Task
from mmbatch.datasets.formats.reading import files_read, images_read, read_split
from mmbatch.datasets.formats.split import Split
from mmbatch.errors import InputError
from mmbatch.storage.array_file import Arrays
from mmbatch.storage.index import SETTLED_NS, file_version, hash_of, load_or_build


@dataclass(frozen=True, eq=False)
class IndexedSplit:
    """A split's annotations.

    Attributes:
        usable: For each task, a mask of the rows that its models can be trained on.
        key: Identifies the content, or is None if the index doesn't hold it.
    """

    annotations: Annotations
    usable: dict[Task, np.ndarray]
    key: str | None


def load_split(split: Split) -> IndexedSplit:
    if split.missing:
        raise InputError(split.missing)
    start_ns, listing = time.time_ns(), cache(_listing)
    hashed = [split.path] if os.path.isfile(split.path) and os.access(split.path, os.R_OK) else []
    stamped = [path for path in files_read(split) if path not in hashed]

    def stamps(paths: list[str], start_ns: int) -> str:
        return hash_of([(path, _stamp(path, start_ns, listing)) for path in paths])

    def build() -> dict[str, np.ndarray | bytes]:
        annotations = read_split(split)
        arrays, plain = annotations.to_arrays()
        usable = {f'usable_for_{task}': annotations.usable(task) for task in get_args(Task)}
        paths = images_read(annotations)
        found = stamps(paths, start_ns)
        # If a path has changed meanwhile, its stamp may not be of what the reader saw.
        is_sure = not any(_has_changed(path, start_ns) for path in (*stamped, *paths))
        images = paths, start_ns, found if is_sure else None
        return {**arrays, **usable, 'plain': pickle.dumps(plain), 'images': pickle.dumps(images)}

    def is_current(arrays: Arrays) -> bool:
        paths, built_ns, stored = pickle.loads(arrays['images'].data)
        return stored is not None and stamps(paths, built_ns) == stored

    key = 'split', astuple(split), stamps(stamped, start_ns), version('msgspec'), version('pillow')
    arrays, name = load_or_build(key, build, hashed, is_current=is_current)
    annotations = Annotations.from_arrays(arrays, pickle.loads(arrays['plain'].data))
    usable = {task: arrays[f'usable_for_{task}'] for task in get_args(Task)}
    images = pickle.loads(arrays['images'].data)[2]
    return IndexedSplit(annotations, usable, name and images and name + images)


def _stamp(path: str, start_ns: int, listing: Callable[[str], str]) -> object:
    """Return what identifies a folder's names, or a file's content, for a read from ``start_ns``.

    An export may have a file for each image. Those are too many to read at every start, so their
    sizes and times stand for them, unless they had only just changed.
    """
    with suppress(OSError, ValueError):  # The reader names what is missing.
        status = os.stat(path)
        if stat.S_ISDIR(status.st_mode):
            return listing(path)
        is_recent = stat.S_ISREG(status.st_mode) and status.st_ctime_ns > start_ns - SETTLED_NS
        content = file_version(path)[0] if is_recent else None
        return status.st_size, status.st_mtime_ns, status.st_ctime_ns, content
    return None


def _listing(folder: str) -> str:
    """Return a hash of a folder's names. In a mounted bucket, a folder's times never change."""
    return hash_of('/'.join(sorted(os.listdir(folder))))


def _has_changed(path: str, start_ns: int) -> bool:
    with suppress(OSError, ValueError):
        return start_ns <= os.stat(path).st_ctime_ns <= time.time_ns()
    return False
