"""Finds detection datasets whose labels would be trained or scored as another class."""

from collections.abc import Iterator, Sequence

import numpy as np

from mmbatch.datasets.checks.labels import TRAINING, DatasetCheck, Finding, Labels
from mmbatch.datasets.class_ids import FIX_FOR_DETECTORS
from mmbatch.datasets.wrappers import class_names_of
from mmbatch.storage.text import fold_name

_OR_SOURCES = 'Or give the data with --data, which matches classes by name.'


def misnumbered_classes(labels: Labels, classes: Sequence[str] | None) -> Iterator[Finding]:
    """Report a category whose label is not its place in ``classes``.

    mmdet numbers those of the file's categories that are among ``classes``, in the file's order.
    """
    names = [classes] if isinstance(classes, str) else list(map(str, classes or ()))
    found, folded = labels.annotations, list(map(fold_name, names))
    for index in np.unique(found.classes[found.classes >= 0]).tolist() if names else ():
        name, label = found.class_names[index], int(labels.class_map[index])
        if label < 0 and fold_name(name) in folded:
            text = (
                f'the category {name!r} is spelled {names[folded.index(fold_name(name))]!r} in the '
                "dataset's classes, so its objects would be left out. Spell the two alike."
            )
        elif label >= 0 and folded[label : label + 1] != [fold_name(name)]:
            meaning = repr(names[label]) if label < len(names) else 'no class'
            fix = 'List the same categories in the same order in both.'
            if twice := next((n for n in names if found.class_names.count(n) > 1), None):
                fix = f'The file lists {twice!r} twice: rename or remove the one that is unused.'
            text = (
                f'the category {name!r} gets the label {label}, which is {meaning} in the '
                f"dataset's classes. {fix}"
            )
        else:
            continue
        yield Finding('class_order', 'fault', f'{text} {_OR_SOURCES}', stops=True)
        return


def find_class_conflicts(checks: Sequence[DatasetCheck], unchanged: Sequence[object]) -> None:
    """Report a class that has two labels, and a label that is two classes in training.

    ``unchanged`` are the datasets whose labels no code of the user's can change later.
    """
    labels_by_name: dict[str, tuple[int, DatasetCheck]] = {}
    names_by_label: dict[int, tuple[str, DatasetCheck]] = {}
    for check in checks:
        is_detection = check.labels.annotations.has_box.any() and check.labels.class_map.size
        if not is_detection or getattr(check.dataset, 'return_classes', False):
            continue  # With return_classes, the model is told each sample's own class names.
        names, present = class_names_of(check.dataset), np.unique(check.labels.classes).tolist()
        for label, name in ((i, names[i]) for i in present if 0 <= i < len(names)):
            other_label, other = labels_by_name.setdefault(fold_name(name), (label, check))
            other_name = name
            if other_label == label and check.split == TRAINING:
                other_name, other = names_by_label.setdefault(label, (name, check))
            if other is check or (other_label, fold_name(other_name)) == (label, fold_name(name)):
                continue
            text = (
                f'{name!r} has the label {label}, but in {other.labels.origin}, {other_name!r} has '
                f'the label {other_label}. {FIX_FOR_DETECTORS}'
            )
            is_sure = all(any(c.dataset is each for each in unchanged) for c in (check, other))
            finding = Finding('class_order', 'fault' if is_sure else 'doubt', text, stops=is_sure)
            check.labels.findings.append(finding)
            break
