"""Finds the splits of a data file's sources, and reads each when it is first needed."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import get_args

from mmbatch.datasets.formats.annotations import Annotations, Task
from mmbatch.datasets.formats.exports import find_split, find_splits
from mmbatch.datasets.formats.split import Split
from mmbatch.datasets.sources.data_file import SPLITS, DataFile
from mmbatch.datasets.sources.indexed import IndexedSplit, load_split
from mmbatch.errors import InputError, check_choice


class SourceSplits:
    """The splits of each source. ``task`` chooses among an export's files, as COCO has several."""

    def __init__(self, data: DataFile, task: Task | None) -> None:
        if task is not None:
            check_choice('task', task, get_args(Task))
        self.data, self._task = data, task
        self._exports: dict[str, dict[str, Split]] = {}
        self._splits: dict[tuple[str, str], Split | None] = {}
        self._read: dict[Split, IndexedSplit] = {}

    def split(self, source: str, split: str) -> Split | None:
        """Return where a source keeps a split, or None. Without a test split, it is 'val'."""
        if (source, split) not in self._splits:
            with _naming(source):
                self._splits[source, split] = self._find(source, split)
        found = self._splits[source, split]
        return self.split(source, 'val') if found is None and split == 'test' else found

    def sources_with(self, split: str) -> list[str]:
        check_choice('split', split, SPLITS)
        return [source for source in self.data.sources if self.split(source, split)]

    def has_split(self, split: str) -> bool:
        return bool(self.sources_with(split))

    def indexed(self, source: str, split: str) -> IndexedSplit:
        if (found := self.split(source, split)) is None:
            raise InputError(f'The source {source!r} has no {split} split.')
        if found not in self._read:
            with _naming(source):
                self._read[found] = load_split(found)
        return self._read[found]

    def annotations(self, source: str, split: str) -> Annotations:
        return self.indexed(source, split).annotations

    @property
    def shares(self) -> dict[str, float] | None:
        """The share of each source that has a training split, or None to draw them by size."""
        shares = {source: self.data.sources[source].share for source in self.sources_with('train')}
        given = {source: share for source, share in shares.items() if share is not None}
        if given and (missing := [source for source in shares if source not in given]):
            raise InputError(
                f'The source {missing[0]!r} has no share, but {next(iter(given))!r} has one. Give '
                'every source a share or, to draw them by size, give none.'
            )
        return given or None

    def _find(self, source: str, split: str) -> Split | None:
        entry = self.data.sources[source]
        images = entry.images.get(split)
        path = entry.splits.get(split)
        if entry.background and split not in entry.splits and split == 'train':
            path = entry.path
        if path is not None:
            return find_split(
                path, split, images=images, background=entry.background, task=self._task
            )
        if entry.path is None or entry.background or split in entry.splits:
            return None
        if images is not None:
            return find_splits(entry.path, images=images, task=self._task).get(split)
        if source not in self._exports:
            self._exports[source] = find_splits(entry.path, task=self._task)
        return self._exports[source].get(split)

    def exists(self, source: str, split: str) -> bool:
        """Return whether a source has a split, and does not only name it."""
        return (found := self.split(source, split)) is not None and not found.missing


@contextmanager
def _naming(source: str) -> Iterator[None]:
    """Put the source's name before an error's message."""
    try:
        yield
    except InputError as error:
        raise InputError(f'Source {source!r}: {error}') from None
