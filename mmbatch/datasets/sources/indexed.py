"""Reads a split's annotations once, and maps them from the index into every process."""

import os
import pickle
import time
from contextlib import suppress
from dataclasses import astuple, dataclass
from importlib.metadata import version
from typing import get_args

import numpy as np

from mmbatch.datasets.formats.annotations import Annotations, Task
from mmbatch.datasets.formats.reading import files_read, read_split
from mmbatch.datasets.formats.split import Split
from mmbatch.errors import InputError
from mmbatch.storage.index import load_or_build

# Some file systems count in steps of two seconds. A file that is younger could change again
# without a change to its times.
_SETTLED_NS = 3 * 10**9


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

    def build() -> dict[str, np.ndarray | bytes]:
        annotations = read_split(split)
        arrays, plain = annotations.to_arrays()
        usable = {f'usable_for_{task}': annotations.usable(task) for task in get_args(Task)}
        return {**arrays, **usable, 'plain': pickle.dumps(plain)}

    hashed, stamps = _stamps(split)
    key = 'split', astuple(split), stamps, version('msgspec'), version('pillow')
    entry = load_or_build(key, build, files=hashed)
    arrays = entry.arrays
    annotations = Annotations.from_arrays(arrays, pickle.loads(arrays['plain'].data))
    usable = {task: arrays[f'usable_for_{task}'] for task in get_args(Task)}
    return IndexedSplit(annotations, usable, entry.key)


def _stamps(split: Split) -> tuple[list[str], list[tuple[object, ...]]]:
    """Return the files to know by their content, and what identifies each of the others.

    An export may have a file for each image. Those are too many to read at every start, so their
    sizes and times stand for them, unless they have only just changed.
    """
    hashed, recent = [], time.time_ns() - _SETTLED_NS
    stamps: list[tuple[object, ...]] = []
    for path in files_read(split):
        stamp: tuple[object, ...] = ()
        with suppress(OSError):  # The reader names what is missing.
            status = os.stat(path)
            stamp = status.st_size, status.st_mtime_ns, status.st_ctime_ns
            if path == split.path or status.st_ctime_ns > recent:
                if os.path.isdir(path):
                    stamp += tuple(sorted(os.listdir(path)))
                elif os.access(path, os.R_OK):
                    hashed.append(path)
                    stamp = ()
        stamps.append((path, *stamp))
    return hashed, stamps
