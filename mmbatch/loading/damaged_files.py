"""Files whose bytes can't be decoded: telling them from other errors, and counting them."""

import os
from collections.abc import Callable, Iterable, Iterator, Mapping
from itertools import count

import numpy as np
from PIL import Image

from mmbatch.datasets.wrappers import find_layout, leaf_datasets
from mmbatch.errors import DamagedFileError, InputError
from mmbatch.hosts.call_stack import texts_at
from mmbatch.plan.hashing import make_key
from mmbatch.plan.layout import Layout
from mmbatch.plan.partners import Partners
from mmbatch.storage.image_files import IMAGE_SUFFIXES
from mmbatch.storage.images import read_image

_FEWEST_ALLOWED, _SHARE_ALLOWED = 10, 0.001
_DRAWS, _MOST_TRIES = 8, 1000


def damaged_file(error: BaseException) -> str | None:
    """The file that caused ``error`` by its bytes, if one did.

    Hosts' loaders fail in many ways that name no file, so those that they held are tried again.
    """
    if isinstance(error, DamagedFileError):
        return os.fspath(error.path)
    if isinstance(error, (InputError, MemoryError)) or getattr(error, 'errno', None):
        return None
    held = (text for text in texts_at(error) if text.lower().endswith(IMAGE_SUFFIXES))
    return next(filter(_is_undecodable, dict.fromkeys(held)), None)


def _is_undecodable(path: str) -> bool:
    try:
        read_image(path)
    except DamagedFileError:
        try:
            with Image.open(path) as image:
                image.load()  # The loader that failed may read more than OpenCV does.
        except Exception:  # Damaged bytes fail in many ways.
            return True
    except InputError:
        pass
    return False


def replacement_indices(
    dataset: object, partners: Partners | None, epoch: int, index: int, key: int
) -> Iterator[int]:
    """Indices to try in place of ``index``: draws from its source, and then the source in order."""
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
    items = (int(uniform() * size) + np.arange(min(size * _DRAWS, _MOST_TRIES))) % size
    yield from layout.index(source.repeat(len(items)), items).tolist()


def _layout(dataset: object) -> Layout:
    try:
        return find_layout(dataset)
    except InputError:  # A wrapper that mmbatch's samplers refuse, under another package's.
        return Layout([len(dataset)])  # type: ignore[arg-type]


class DamagedFiles:
    """Those that a run has met, each with its size and time, by which a mended one is known."""

    def __init__(self) -> None:
        self.files: dict[str, list[int]] = {}

    def add(self, paths: Iterable[str], warn: Callable[[str], object]) -> None:
        for path in paths:
            if path not in self.files:
                self.files[path] = _stamp(path)
                warn(f"{path} can't be decoded. Another sample of its source takes its place.")

    def restore(self, stored: Mapping[str, list[int]]) -> None:
        self.files = {path: stamp for path, stamp in stored.items() if _stamp(path) == stamp}

    def are_too_many(self, dataset: object) -> bool:
        if len(self.files) <= _FEWEST_ALLOWED:
            return False
        return len(self.files) > _SHARE_ALLOWED * sum(map(len, leaf_datasets(dataset)))

    def listed(self) -> str:
        head = f'The run passed over {len(self.files):,} damaged file(s). Mend or replace them:'
        return '\n  '.join([head, *sorted(self.files)])

    def refusal(self) -> str:
        limit = f'{_FEWEST_ALLOWED} files or {_SHARE_ALLOWED:.1%} of them, whichever is more'
        return f'{self.listed()}\nA run stops past {limit}.'


def _stamp(path: str) -> list[int]:
    try:
        found = os.stat(path)
    except OSError:
        return []
    return [found.st_size, found.st_mtime_ns]
