"""Finds the model's classes and keypoints in a data file, and maps each source onto them."""

import json
from collections.abc import Mapping, Sequence
from functools import cached_property
from typing import Any

import numpy as np

from mmbatch.datasets.formats.annotations import Task
from mmbatch.datasets.formats.reading import task_of
from mmbatch.datasets.sources.data_file import SPLITS, Data, parse_names, read_data_file
from mmbatch.datasets.sources.names import NameIndex, did_you_mean, listed, name_key
from mmbatch.datasets.sources.skeleton import Skeleton, keypoint_names
from mmbatch.datasets.sources.splits import SourceSplits
from mmbatch.datasets.sources.tables import NameTable, name_tables
from mmbatch.errors import InputError
from mmbatch.hosts.mmpose import read_dataset_info

#: The splits in which the default classes and keypoints are found.
_NAMING_SPLITS = ('train', 'val')
_WANTED = {'boxes': 'box', 'masks': 'mask', 'keypoints': 'keypoint', 'classification': 'class'}


class Catalog(SourceSplits):
    """The classes and keypoints of a data file. A split is read when something first needs it.

    A source's *own* names are those in its files. ``rename`` turns them into the model's.

    Args:
        data: What ``read_data_file`` takes.
        task: None takes it from the files.
        classes: The model's classes, such as a checkpoint's, in place of the data file's.
        keypoints: Likewise, the model's keypoints.
        skeleton: The config's skeleton: mmpose's ``dataset_info``, as a dict or as JSON text, or
            ``dict(from_file=...)``.
    """

    def __init__(
        self,
        data: Data,
        task: Task | None = None,
        classes: Sequence[str] | None = None,
        keypoints: Sequence[str] | None = None,
        skeleton: Mapping[str, Any] | str | None = None,
    ) -> None:
        super().__init__(data := read_data_file(data), task)
        self._classes = data.classes if classes is None else parse_names(classes, 'classes')
        self._keypoints = (
            data.keypoints if keypoints is None else parse_names(keypoints, 'keypoints')
        )
        self._config_skeleton = json.loads(skeleton) if isinstance(skeleton, str) else skeleton

    @cached_property
    def task(self) -> Task:
        """The given task, or else the most detailed one that all sources have labels for."""
        if self._task is not None:
            return self._task
        tasks = {task_of(self.annotations(*where)): where[0] for where in self._naming_splits()}
        if 'classification' in tasks and len(tasks) > 1:
            other = next(source for task, source in tasks.items() if task != 'classification')
            raise InputError(
                f'The source {tasks["classification"]!r} has a class for each image, but {other!r} '
                'has objects. One model cannot train on both.'
            )
        return next(iter(tasks)) if len(tasks) == 1 else 'boxes'

    @cached_property
    def classes(self) -> tuple[str, ...]:
        """The model's classes: those given, or else all that have an annotation."""
        if self._classes is not None:
            return tuple(self._classes)
        found = NameIndex()
        for source in self.data.sources:
            own = [
                (name, count)
                for split in self._naming_splits_of(source)
                for name, count in zip(
                    self.class_names(source, split), self.own_counts(source, split), strict=True
                )
                if name is not None
            ]
            annotated = dict.fromkeys(name for name, count in own if count)
            _check_letters(source, list(annotated))
            keys = set(map(name_key, annotated))
            for name, _ in own:
                if name_key(name) in keys:
                    found.add(name)
        if not found.names:
            raise InputError(
                f'No source has a usable {_WANTED[self.task]}, so there is no class to learn. '
                '`mmbatch check` says why annotations are dropped.'
            )
        return tuple(found.names)

    def class_names(self, source: str, split: str) -> list[str | None]:
        """Return the name of each of a split's own classes after ``rename``. None is dropped."""
        annotations, rename = self.annotations(source, split), self.data.sources[source].rename
        names = annotations.class_names
        if not annotations.has_class_names:
            renamed = NameIndex(rename)
            names = [name if name in renamed else self._name_of_id(source, name) for name in names]
        return self._renamed(source, names)

    def own_counts(self, source: str, split: str, model_labelled: bool = True) -> np.ndarray:
        """Return how many usable annotations each of a split's own classes has."""
        indexed = self.indexed(source, split)
        annotations, rows = indexed.annotations, indexed.usable[self.task]
        rows = rows if model_labelled else rows & ~annotations.is_model_labelled
        return np.bincount(annotations.classes[rows], minlength=len(annotations.class_names))

    def class_map(self, source: str, split: str) -> np.ndarray:
        """Return the model's class for each of a split's own, or -1 if it is dropped or unused."""
        annotations, counts = self.annotations(source, split), self.own_counts(source, split)
        if len(annotations.image) and not counts.any():
            reason, rows = max(annotations.dropped(self.task).items(), key=lambda one: len(one[1]))
            raise InputError(
                f'The source {source!r} has no usable {_WANTED[self.task]} in '
                f'{annotations.origin}. For example, {annotations.name_of(rows[0])} is dropped '
                f'because {reason}. Choose a config for the labels that it has, or remove it.'
            )
        names, found = self.class_names(source, split), self._class_map(source, split)
        unknown = [i for i, name in enumerate(names) if name and counts[i] and found[i] < 0]
        if unknown:
            own, name = annotations.class_names[unknown[0]], str(names[unknown[0]])
            others = [annotations.class_names[i] for i in unknown[1:]]
            raise InputError(
                f'The source {source!r} has the class {name!r} in {annotations.origin}, but the '
                f"model's classes are {listed(self.classes)}.{did_you_mean(name, self.classes)} "
                f'Give the source rename: {{{own!r}: CLASS}} to map it, or {{{own!r}: null}} to '
                'drop it.' + f' The same goes for {listed(others)}.' * bool(others)
            )
        if (
            self.data.sources[source].background
            and (kept := found[counts > 0]).max(initial=-1) >= 0
        ):
            raise InputError(
                f'The source {source!r} is a background, but {annotations.origin} has annotations '
                f'of {self.classes[kept.max()]!r}. Remove "background" from the source.'
            )
        return found

    def counts(self, source: str, split: str, model_labelled: bool = True) -> np.ndarray:
        """Return how many usable annotations a split has of each of the model's classes."""
        own, found = self.own_counts(source, split, model_labelled), self._class_map(source, split)
        return np.bincount(found + 1, own, len(self.classes) + 1)[1:].astype(np.int64)

    def labelled(self, source: str, split: str) -> np.ndarray:
        """Return a mask of the model's classes that a split labels completely."""
        entry, labelled = self.data.sources[source], np.zeros(len(self.classes), bool)
        if isinstance(entry.annotates, list):
            labelled[[self._annotated_class(source, name) for name in entry.annotates]] = True
            if split == 'train':  # `mmbatch fill` has completed the classes that it added.
                labelled |= self.counts(source, split) > self.counts(source, split, False)
        elif entry.annotates == 'all' or entry.background or self.task == 'classification':
            labelled[:] = True
        else:
            if split != 'train':
                labelled |= self._labelled_in_training(source)
            labelled |= self.counts(source, split, model_labelled=split == 'train') > 0
        return labelled

    @cached_property
    def skeleton(self) -> Skeleton | None:
        """The keypoints that are given, or else the config's if a source has all, or the union."""
        if self.task != 'keypoints':
            return None
        config = read_dataset_info(self._config_skeleton or {})
        if (names := self._keypoints) is None:
            names, known = keypoint_names(config), NameIndex(keypoint_names(config))
            splits = self._naming_splits()
            own = [list(filter(None, self.keypoint_names(*where))) for where in splits]
            if not names or not any({*map(known.find, one)} >= {*range(len(names))} for one in own):
                union = NameIndex()
                for name in (name for one in own for name in one):
                    union.add(known.names[known.find(name)] if name in known else name)
                names = union.names
        if not names:
            raise InputError('No source has keypoints. A pose model needs COCO keypoint files.')
        return Skeleton(names, self.data, config)

    def keypoint_names(self, source: str, split: str) -> list[str | None]:
        """Return the name of each of a split's own keypoints after ``rename``. None is dropped."""
        annotations = self.annotations(source, split)
        names, count = annotations.keypoint_names, annotations.keypoints.shape[1]
        if count and not names:
            names = [str(number) for number in range(count)]
            if len(self.data.keypoints or ()) == count:
                renamed = NameIndex(self.data.sources[source].rename)
                given = zip(names, self.data.keypoints or (), strict=True)
                names = [number if number in renamed else name for number, name in given]
            elif not set(names) <= set(self.data.sources[source].rename):
                raise InputError(
                    f"{annotations.origin} has {count} keypoints, but doesn't name them. List "
                    f'their {count} names under "keypoints" in the data file or, if the model has '
                    f'others, give the source {source!r} rename: {{0: NAME, 1: NAME, ...}}.'
                )
        return self._renamed(source, names)

    def keypoint_map(self, source: str, split: str) -> np.ndarray:
        """Return, for each of the model's keypoints, its position in a split, or -1."""
        assert self.skeleton is not None
        index, own = NameIndex(self.skeleton.names), self.keypoint_names(source, split)
        found = np.full(len(index.names), -1)
        for position, name in enumerate(own):
            if name is not None and (keypoint := index.find(name)) >= 0:
                if found[keypoint] >= 0:
                    raise InputError(
                        f'The keypoints {found[keypoint]} and {position} of the source {source!r} '
                        f'both match {index.names[keypoint]!r}. Rename or drop one of them.'
                    )
                found[keypoint] = position
        if own and (found < 0).all():
            raise InputError(
                f'The source {source!r} has the keypoints {listed(list(filter(None, own)))}, and '
                f"none is among the model's: {listed(index.names)}. Map them with rename."
            )
        return found

    @cached_property
    def lacks_keypoints(self) -> bool:
        """Whether some source's training split lacks one of the model's keypoints."""
        return self.skeleton is not None and any(
            (self.keypoint_map(source, 'train') < 0).any()
            for source in self.sources_with('train')
            if not self.data.sources[source].background
        )

    def check_renaming(self, source: str) -> None:
        """Refuse a ``rename`` of a name that the source doesn't have, which is likely a typo."""
        rename = self.data.sources[source].rename
        unmatched, own = NameIndex(rename), []
        for split in (split for split in SPLITS if self.exists(source, split)):
            if not unmatched.names:
                break
            annotations = self.annotations(source, split)
            numbers = map(str, range(annotations.keypoints.shape[1]))
            own += [*annotations.class_names, *(annotations.keypoint_names or numbers)]
            matched = {_find_renamed(unmatched, name) for name in own}
            unmatched = NameIndex(n for i, n in enumerate(unmatched.names) if i not in matched)
        if unmatched.names:
            name = unmatched.names[0]
            hint = ' Put a space after the colon.' if ':' in name else did_you_mean(name, own)
            raise InputError(
                f'The source {source!r} renames {name!r}, but has no class or keypoint of that '
                f'name.{hint} It has {listed(list(dict.fromkeys(own)), 30)}.'
            )
        meant = {*(self._classes or ()), *(self._keypoints or ())}
        if python := [old for old, new in rename.items() if new == 'None' and new not in meant]:
            raise InputError(
                f"The source {source!r} renames {python[0]!r} to 'None'. To drop it, write null. "
                "If that is a class's name, list it in classes."
            )

    def tables(self, splits: Sequence[str] = _NAMING_SPLITS) -> list[NameTable]:
        """Return the table of classes by source and, for a pose model, that of keypoints."""
        return name_tables(self, splits)

    def _naming_splits_of(self, source: str) -> list[str]:
        if self.data.sources[source].background:
            return []
        found = [split for split in _NAMING_SPLITS if self.exists(source, split)]
        # If none exists, reading a missing one gives the error that says why.
        return found or [split for split in SPLITS if self.split(source, split)][:1]

    def _naming_splits(self) -> list[tuple[str, str]]:
        sources = self.data.sources
        return [(source, split) for source in sources for split in self._naming_splits_of(source)]

    def _name_of_id(self, source: str, class_id: str) -> str:
        """Name a class that has only an id. Ids count in the data file's ``classes``."""
        classes = self.data.classes
        if classes is None and len({source for source, _ in self._naming_splits()}) > 1:
            raise InputError(
                f'The source {source!r} numbers its classes but does not name them, so they '
                "can't be matched with the other sources'. Give it rename: {0: NAME, 1: NAME, ...}."
            )
        if classes is None or class_id in classes or int(class_id) >= len(classes):
            return class_id
        return classes[int(class_id)]

    def _renamed(self, source: str, names: Sequence[str]) -> list[str | None]:
        rename = self.data.sources[source].rename
        old, new = NameIndex(rename), list(rename.values())
        return [new[at] if (at := _find_renamed(old, name)) >= 0 else name for name in names]

    @cached_property
    def _class_index(self) -> NameIndex:
        return NameIndex(self.classes)

    def _class_map(self, source: str, split: str) -> np.ndarray:
        names = self.class_names(source, split)
        return np.array([-1 if n is None else self._class_index.find(n) for n in names], np.int64)

    def _labelled_in_training(self, source: str) -> np.ndarray | bool:
        try:
            return self.exists(source, 'train') and self.counts(source, 'train', False) > 0
        except InputError as error:
            raise InputError(
                f'{error} Its training split tells which classes it labels. To do without that '
                'split, give the source annotates: [CLASS, ...] or annotates: all.'
            ) from None

    def _annotated_class(self, source: str, name: str) -> int:
        """Find a name of ``annotates``, which may be the model's or the source's own."""
        for spelling in filter(None, [name, *self._renamed(source, [name])]):
            if spelling in self._class_index:
                return self._class_index.find(spelling)
        raise InputError(
            f"The source {source!r} annotates {name!r}, which is not among the model's classes: "
            f'{listed(self.classes)}.{did_you_mean(name, self.classes)} Write a list, such as '
            'annotates: [cat, dog], or annotates: all.'
        )


def _find_renamed(old: NameIndex, name: str) -> int:
    """Find a name among the keys of ``rename``. A key 'a' must leave the class 'A' alone."""
    position = old.find(name)
    return -1 if position >= 0 and len(name) == 1 and old.names[position] != name else position


def _check_letters(source: str, names: Sequence[str]) -> None:
    """Refuse to merge 'A' and 'a' of one source. To a reader of characters they are two classes."""
    letters = {name for name in names if len(name) == 1}
    if both := [name for name in names if name in letters and name.upper() in letters - {name}]:
        raise InputError(
            f'The source {source!r} has the classes {both[0].upper()!r} and {both[0]!r}. To keep '
            'them apart, list all classes under "classes". To merge them, rename one to the other.'
        )
