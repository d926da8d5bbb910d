"""Finds, replaces and counts the image files that can't be decoded."""

import os
import traceback
from collections.abc import Callable, Iterable, Iterator, Mapping
from itertools import count
from pathlib import PurePath
from types import FrameType

import numpy as np

from mmbatch.datasets.wrappers import find_layout, leaf_datasets
from mmbatch.errors import DamagedFileError, InputError
from mmbatch.plan.hashing import make_key
from mmbatch.plan.layout import Layout
from mmbatch.plan.shares import Partners
from mmbatch.storage.file_reading import error_chain, read_image_bytes
from mmbatch.storage.image_files import IMAGE_SUFFIXES
from mmbatch.storage.images import is_damaged

_MIN_ALLOWED, _SHARE_ALLOWED = 10, 0.001
_DRAWS, _MAX_TRIES = 8, 1000


def damaged_file(error: BaseException) -> str | None:
    """Return the damaged file that caused ``error``, if one did.

    The hosts' loaders fail in many ways that name no file. So this decodes each image whose path
    is in a variable of the code that failed.
    """
    if isinstance(error, DamagedFileError):
        return os.fspath(error.path)
    if isinstance(error, (InputError, MemoryError)) or getattr(error, 'errno', None):
        return None
    frames = [
        frame
        for one in error_chain(error)
        for frame, _ in reversed(list(traceback.walk_tb(one.__traceback__)))
    ]
    for frame in frames:  # mmcv's loader still holds the bytes, whichever back end gave them.
        path, data = (frame.f_locals.get(name) for name in ('filename', 'img_bytes'))
        if isinstance(path, (str, PurePath)) and isinstance(data, (bytes, bytearray, memoryview)):
            return str(path) if is_damaged(bytes(data)) else None
    paths = (path for frame in frames for path in image_paths_in(frame))
    return next(filter(_is_undecodable, dict.fromkeys(paths)), None)


def image_paths_in(frame: FrameType) -> Iterator[str]:
    """Yield the paths of images that are in a frame's variables, or in the dicts among those."""
    for variable in list(frame.f_locals.values()):
        for value in list(variable.values()) if isinstance(variable, dict) else [variable]:
            if isinstance(value, (str, PurePath)) and str(value).lower().endswith(IMAGE_SUFFIXES):
                yield str(value)


def _is_undecodable(path: str) -> bool:
    try:
        return is_damaged(read_image_bytes(path))
    except InputError:
        return False


def replacement_indices(
    dataset: object, partners: Partners | None, epoch: int, index: int, key: int
) -> Iterator[int]:
    """Yield indices to try in place of ``index``: draws from its source, then all in order."""
    if partners is not None and (partners.shares.classes or len(partners.shares.layout.sizes) > 1):
        layout = partners.shares.layout
    else:
        layout, partners = _layout(dataset), None
    source = layout.source_of(np.array([index]))
    size, numbers = int(layout.sizes[source[0]]), count()

    def uniform() -> float:
        return (make_key(key, 'stand-in', next(numbers)) >> 11) / 2**53

    if partners is not None:
        yield from (partners.draw(epoch, uniform, int(source[0])) for _ in range(_DRAWS))
    # A small source is gone through several times, as it may be the partners that are damaged.
    items = (int(uniform() * size) + np.arange(min(size * _DRAWS, _MAX_TRIES))) % size
    yield from layout.index(source.repeat(len(items)), items).tolist()


def _layout(dataset: object) -> Layout:
    try:
        return find_layout(dataset)
    except InputError:  # mmbatch's samplers refuse this wrapper, but another sampler is in use.
        return Layout([len(dataset)])  # type: ignore[arg-type]


class DamagedFiles:
    """The damaged files that a run has met. Their sizes and times show when one is repaired."""

    def __init__(self) -> None:
        self.files: dict[str, list[int]] = {}

    def add(self, paths: Iterable[str], warn: Callable[[str], object]) -> None:
        for path in paths:
            if path not in self.files:
                self.files[path] = _size_and_time(path)
                warn(f"{path} can't be decoded. Another sample of its source takes its place.")

    def restore(self, stored: Mapping[str, list[int]]) -> None:
        # A file behind a back end has no stamp. If it is still damaged, it will be found again.
        self.files = {
            path: stamp for path, stamp in stored.items() if stamp and _size_and_time(path) == stamp
        }

    def are_too_many(self, dataset: object) -> bool:
        if len(self.files) <= _MIN_ALLOWED:
            return False
        return len(self.files) > _SHARE_ALLOWED * sum(map(len, leaf_datasets(dataset)))

    def listed(self) -> str:
        head = f'The run passed over {len(self.files):,} damaged file(s). Mend or replace them:'
        return '\n  '.join([head, *sorted(self.files)])

    def refusal(self) -> str:
        limit = f'{_MIN_ALLOWED} files or {_SHARE_ALLOWED:.1%} of them, whichever is more'
        return f'{self.listed()}\nA run stops past {limit}.'


def _size_and_time(path: str) -> list[int]:
    try:
        found = os.stat(path)
    except OSError:
        return []
    return [found.st_size, found.st_mtime_ns]
