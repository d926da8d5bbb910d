"""Reads class names, and turns the labels in a dataset's files into class ids."""

import os
from collections import Counter
from collections.abc import Collection, Mapping, Sequence

from mmbatch.datasets.class_file import read_class_file
from mmbatch.errors import InputError
from mmbatch.label_maps.manifest import Manifest
from mmbatch.storage.image_files import is_hidden, walk_images
from mmbatch.storage.text import NUMBER, as_class_id, fold_name, normalize_accents

MAX_CLASS_ID = 2**24


def class_folders(folder: str) -> list[str]:
    """Return the sorted names of the sub-folders that hold an image."""
    paths = {name: os.path.join(folder, name) for name in os.listdir(folder) if not is_hidden(name)}
    return sorted(
        normalize_accents(name)
        for name, path in paths.items()
        if os.path.isdir(path) and any(walk_images(path))
    )


def read_classes(
    given: Sequence[str] | str | os.PathLike[str], labels: Collection[str] = ()
) -> list[str]:
    """Return class names from a list, a text file, a folder of class folders or of label maps.

    ``labels`` are those that occur in the data. They help to tell a file's title from a class.
    """
    if isinstance(given, (set, frozenset, Mapping)):
        raise InputError(
            f'classes must be a list of names in the order of their ids, but is {given!r:.80}.'
        )
    if not isinstance(given, (str, os.PathLike)):
        names = [str(name) for name in given]
    elif not os.path.isdir(path := os.path.expanduser(given)):
        names = read_class_file(path, labels)
    elif manifest := Manifest.read(path):
        names = manifest.classes or []
    else:
        names = class_folders(path)
    if not names:
        raise InputError(f'classes={given!r} names no class.')
    names = [normalize_accents(name) for name in names]
    name, count = Counter(names).most_common(1)[0]
    if count > 1:
        raise InputError(f'classes holds {name!r} {count} times. Give each class its own name.')
    return names


def number_labels(
    labels: Mapping[str, str], classes: list[str] | None, *, may_be_ids: bool
) -> tuple[dict[str, int], list[str] | None]:
    """Return the id of each label, and the class names, which stay None if the labels are ids.

    ``labels`` maps each distinct label to where it was found, for error messages.
    """
    numbers = {label: number for label in labels if (number := as_class_id(label)) is not None}
    all_named = classes is not None and set(labels) <= set(classes)
    if may_be_ids and len(numbers) == len(labels) and not all_named:
        limit = len(classes) if classes else MAX_CLASS_ID
        if numbers[last := max(numbers, key=numbers.__getitem__)] >= limit:
            raise InputError(
                f'{labels[last]} holds the label {numbers[last]}, but class ids run from 0 to '
                f'{limit - 1}.'
            )
        return numbers, classes
    if classes is None:
        classes = sorted(labels)
        if may_be_ids:
            _check_typed_names(classes, numbers, labels)
    loose = {fold_name(name): class_id for class_id, name in enumerate(classes)}
    exact = {name: class_id for class_id, name in enumerate(classes)}
    ids = {label: exact.get(label, loose.get(fold_name(label), -1)) for label in labels}
    if unknown := sorted(label for label, class_id in ids.items() if class_id < 0):
        raise InputError(
            f'{labels[unknown[0]]} has the class {unknown[0]!r}, which is not among the '
            f'{len(classes)} given in classes ({", ".join(classes[:3])}, ...).'
        )
    return ids, classes


def _check_typed_names(
    names: list[str], numbers: Collection[str], origins: Mapping[str, str]
) -> None:
    """Refuse likely typos in a list. Each would become a class, and shift the others' ids."""
    words = [name for name in names if name not in numbers]
    if any(map(NUMBER.fullmatch, names)):
        suspect = words[0] if len(words) <= len(numbers) or not numbers else min(numbers)
        raise InputError(
            f'{origins[suspect]} has the label {suspect!r}, but labels must be all class ids '
            'from 0 or all names. Correct it or, if these are names, list them in classes.'
        )
    first: dict[str, str] = {}
    for name in names:
        if (other := first.setdefault(fold_name(name), name)) != name:
            raise InputError(
                f'{origins[name]} has one of the labels {other!r} and {name!r}. Spell them alike, '
                'or list the names in classes.'
            )
