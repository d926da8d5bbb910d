"""Checks that the sources of a dataset give each class the same id."""

import os
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

from mmbatch.datasets.image_folder import ImageFolder
from mmbatch.datasets.wrappers import concat_parts, given_name, wrapper_chain
from mmbatch.errors import InputError
from mmbatch.hosts import find_host, has_class_name
from mmbatch.storage.text import fold_name, normalize_accents

#: For each source's name, its classes: a list in the order of the ids, or each name's id.
Numberings = Mapping[str, Sequence[str] | Mapping[str, int]]

_FIX = 'Give every ImageFolder or Sources the classes= that the model is trained with.'
_FIX_FOR_OTHER_DATASETS = (
    "Give every source the same classes in the same order. With torchvision's ImageFolder, "
    'override find_classes, or map the ids with a target_transform.'
)
FIX_FOR_DETECTORS = (
    "Give every dataset the model's classes, and list them all in each file. Or give the data with "
    '--data, which matches classes by name.'
)


def check_class_names(dataset: object) -> None:
    """Raise an ``InputError`` if the sources of ``dataset`` number their classes differently.

    No sample is loaded. A source is not checked if the user's code may change its labels. Sources
    with no class name in common pass: they may have a head each, or one may be unlabelled.
    """
    leaves = list(plain_leaves(dataset))
    if len(leaves) < 2:
        return
    numberings: dict[str, dict[str, int]] = {}
    automatic = {}
    for number, (name, leaf) in enumerate(leaves):
        name += f' #{number}' * (name in numberings)
        numberings[name] = _class_ids(leaf)
        if not _has_chosen_ids(leaf):
            automatic[name] = numberings[name]
    all_ours = all(isinstance(leaf, ImageFolder) for _, leaf in leaves)
    fix = _FIX if all_ours else _FIX_FOR_OTHER_DATASETS
    fix = FIX_FOR_DETECTORS if any(hasattr(leaf, 'cat_ids') for _, leaf in leaves) else fix
    check_class_ids(numberings, fix=fix)
    _check_shared_ids(automatic, fix)


def check_class_ids(*numberings: Numberings, fix: str = _FIX) -> None:
    """Refuse a class name that has two ids. The names may differ, as a test set's often do."""
    first: dict[str, tuple[int, str]] = {}
    for source, classes in (entry for each in numberings for entry in each.items()):
        for name, class_id in _as_ids(classes).items():
            known, origin = first.setdefault(name, (class_id, source))
            if known != class_id and origin != source:
                raise InputError(
                    f'{name!r} is class {known} in {origin}, but class {class_id} in {source}. '
                    f'{fix}'
                )


def detector_classes(dataset: object) -> Numberings:
    """Return the classes of each of mmdet's datasets whose labels reach the batch unchanged."""
    leaves = plain_leaves(dataset)
    return {
        name: _class_ids(leaf) for name, leaf in leaves if has_class_name(leaf, 'BaseDetDataset')
    }


def _check_shared_ids(numberings: Mapping[str, Mapping[str, int]], fix: str) -> None:
    """Refuse an id that means different classes in two sources that have a class in common."""
    first_source: dict[str, str] = {}
    names = {source: {i: name for name, i in ids.items()} for source, ids in numberings.items()}
    for source, ids in numberings.items():
        for origin in dict.fromkeys(first_source.setdefault(name, source) for name in ids):
            for class_id, name in names[source].items():
                other = names[origin].get(class_id, name)
                if other not in ids and fold_name(other) != fold_name(name):
                    raise InputError(
                        f'Class {class_id} is {other!r} in {origin}, but {name!r} in {source}. '
                        f'{fix}'
                    )


def plain_leaves(dataset: object) -> Iterator[tuple[str, Any]]:
    """Yield the name and the dataset of each source whose labels reach the batch unchanged."""
    chain = wrapper_chain(dataset)
    if any(map(_may_change_labels, chain)):
        return
    parts = concat_parts(core := chain[-1])
    for part in parts:
        yield from plain_leaves(part)
    if not parts:
        paths = (getattr(core, key, None) for key in ('ann_file', 'folder', 'root', 'data_root'))
        path = next((p for p in paths if isinstance(p, (str, os.PathLike)) and p), None)
        yield given_name(dataset) or str(path or type(core).__name__), core


def _may_change_labels(dataset: Any) -> bool:
    # With return_classes, mmdet gives the model each sample's own class names.
    if getattr(dataset, 'target_transform', None) or getattr(dataset, 'return_classes', None):
        return True
    getters = [cls for cls in type(dataset).__mro__ if '__getitem__' in vars(cls)]
    # torch's Dataset only declares the method.
    stock = [_is_stock(cls) for cls in getters if cls.__name__ != 'Dataset']
    if any(stock) and not stock[0]:
        return True
    pipeline = getattr(dataset, 'pipeline', None)
    transforms = getattr(pipeline, 'transforms', pipeline)
    if isinstance(dataset, ImageFolder) or not isinstance(transforms, list):
        return False
    return not all(_is_stock(type(transform)) for transform in transforms)


def _is_stock(cls: type) -> bool:
    return cls.__module__.startswith('torchvision.') or find_host(cls.__module__) is not None


def _class_ids(dataset: Any) -> dict[str, int]:
    """Return the id of each class name, or nothing if the dataset doesn't say."""
    if isinstance(metainfo := getattr(dataset, 'metainfo', None), Mapping):
        return _as_ids(metainfo.get('classes'))
    ids = _as_ids(getattr(dataset, 'class_to_idx', None) or getattr(dataset, 'classes', None))
    if has_class_name(dataset, 'DatasetFolder'):
        # Users also relabel a folder by rewriting its samples, which outdates class_to_idx.
        for path, label, *_ in dataset.samples[:: len(dataset.samples) // 256 + 1]:
            folder = os.path.relpath(path, dataset.root).partition(os.sep)[0]
            if not isinstance(label, int) or ids.get(normalize_accents(folder)) != label:
                return {}
    return ids


def _as_ids(classes: object) -> dict[str, int]:
    if isinstance(classes, (list, tuple)):
        pairs = [(name, class_id) for class_id, name in enumerate(classes)]
    else:
        pairs = list(classes.items()) if isinstance(classes, Mapping) else []
    ids: dict[str, int] = {}
    for name, class_id in pairs:
        if isinstance(class_id, int):
            ids.setdefault(normalize_accents(str(name)), class_id)
    return ids


def _has_chosen_ids(dataset: object) -> bool:
    """Return whether the user numbered a folder's classes, and so may have merged some."""
    if isinstance(dataset, ImageFolder):
        return dataset.has_given_classes
    finder = getattr(dataset, 'find_classes', None)
    return finder is not None and not finder.__module__.startswith('torchvision.')
