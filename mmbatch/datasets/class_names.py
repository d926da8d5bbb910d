"""Class names, and the ids that labels get from them."""

import os
from collections import Counter
from collections.abc import Collection, Mapping, Sequence

from mmbatch.datasets.class_file import read_class_file
from mmbatch.errors import InputError
from mmbatch.label_maps.manifest import Manifest
from mmbatch.storage.image_files import is_hidden, walk_images
from mmbatch.storage.text import NUMBER, as_class_id, loose_name, normal_name

MAX_CLASS_ID = 2**24


def class_folders(folder: str) -> list[str]:
    """The sorted names of the sub-folders that hold an image."""
    paths = {name: os.path.join(folder, name) for name in os.listdir(folder) if not is_hidden(name)}
    return sorted(
        normal_name(name)
        for name, path in paths.items()
        if os.path.isdir(path) and any(walk_images(path))
    )


def read_classes(
    given: Sequence[str] | str | os.PathLike[str], labels: Collection[str] = ()
) -> list[str]:
    """Names from a list, a text file, a folder of class folders or a label-map folder.

    The data's ``labels`` help to tell a file's title from its first class.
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
    names = [normal_name(name) for name in names]
    name, count = Counter(names).most_common(1)[0]
    if count > 1:
        raise InputError(f'classes holds {name!r} {count} times. Give each class its own name.')
    return names


def number_labels(
    labels: Mapping[str, str], classes: list[str] | None, *, may_be_ids: bool
) -> tuple[dict[str, int], list[str] | None]:
    """The id of each distinct label, and the classes, which stay None if the labels are ids.

    ``labels`` says where each was found.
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
    places = {loose_name(name): place for place, name in enumerate(classes)}
    exact = {name: place for place, name in enumerate(classes)}
    ids = {label: exact.get(label, places.get(loose_name(label), -1)) for label in labels}
    if unknown := sorted(label for label, place in ids.items() if place < 0):
        raise InputError(
            f'{labels[unknown[0]]} has the class {unknown[0]!r}, which is not among the '
            f'{len(classes)} given in classes ({", ".join(classes[:3])}, ...).'
        )
    return ids, classes


def _check_typed_names(
    names: list[str], numbers: Collection[str], places: Mapping[str, str]
) -> None:
    """A slip in a list would otherwise become a class, and shift the ids of the others."""
    strays = [name for name in names if name not in numbers]
    if any(map(NUMBER.fullmatch, names)):
        odd = strays[0] if len(strays) <= len(numbers) or not numbers else min(numbers)
        raise InputError(
            f'{places[odd]} has the label {odd!r}, but labels must be all class ids from 0 or all '
            'names. Mend it or, if these are names, list them in classes.'
        )
    first: dict[str, str] = {}
    for name in names:
        if (other := first.setdefault(loose_name(name), name)) != name:
            raise InputError(
                f'{places[name]} has one of the labels {other!r} and {name!r}. Spell them alike, '
                'or list the names in classes.'
            )
