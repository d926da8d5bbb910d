"""Runs all the checks that read no image, on each source of a run's datasets."""

import os
from collections.abc import Iterator, Mapping, Sequence, Sized
from contextlib import suppress
from dataclasses import dataclass
from functools import lru_cache

from mmbatch.datasets.checks.coco_file import gc_paused
from mmbatch.datasets.checks.geometry import are_all_fractions, geometry_findings
from mmbatch.datasets.checks.labels import Finding, Labels, indices_of
from mmbatch.datasets.checks.reading import is_on_this_machine, lists_only_its_folder, read_labels
from mmbatch.datasets.source_names import shown_names
from mmbatch.datasets.wrappers import leaf_datasets, sources_of

TRAINING, VALIDATION, TEST = 'training', 'validation', 'test'


@dataclass(frozen=True)
class DatasetCheck:
    """The labels and findings of one leaf dataset. A concatenated source has several.

    Attributes:
        is_local: Whether its images can be opened as files.
    """

    split: str
    source: str
    dataset: Sized
    labels: Labels
    is_local: bool


@gc_paused()
def check_datasets(datasets: Mapping[str, object], folders: bool = True) -> list[DatasetCheck]:
    """Check the dataset of each split. The findings are in each result's ``labels``.

    With ``folders=False``, datasets of class folders are skipped, as only their pixels can be
    wrong.
    """
    found = []
    for split, whole in datasets.items():
        for name, source in zip(shown_names(whole), sources_of(whole), strict=True):
            for dataset in leaf_datasets(source):
                if not folders and lists_only_its_folder(dataset):
                    continue
                labels = read_labels(dataset, trains=split == TRAINING)
                labels.findings += geometry_findings(labels)
                if split == TRAINING and are_all_fractions(labels):
                    message = 'every "bbox" runs from 0 to 1. Give boxes and keypoints in pixels.'
                    labels.findings.insert(0, Finding('malformed', 'fault', message, stops=True))
                is_local = is_on_this_machine(dataset, labels)
                labels.findings += _missing_files(labels) if is_local else ()
                found.append(DatasetCheck(split, name, dataset, labels, is_local))
    _find_shared_files(found)
    return found


def _missing_files(labels: Labels) -> Iterator[Finding]:
    """Yield the missing images and masks. Listing each folder beats asking for each file."""

    @lru_cache(maxsize=4096)
    def listing(folder: str) -> frozenset[str]:
        with suppress(OSError, ValueError):
            return frozenset(os.listdir(folder or '.'))
        return frozenset()

    def exists(path: str) -> bool:
        folder, _, name = path.rpartition(os.sep)
        return name in listing(folder) or os.path.exists(path)

    for image in indices_of(labels.used):
        if not exists(labels.files[image]):
            yield Finding('missing_file', 'fault', 'does not exist', image)
        if labels.masks and (mask := labels.masks[image]) and not exists(mask):
            yield Finding('missing_file', 'fault', f'has no mask at {mask}', image)


def _find_shared_files(checks: Sequence[DatasetCheck]) -> None:
    real_folder = lru_cache(maxsize=4096)(os.path.realpath)

    def files(check: DatasetCheck) -> Iterator[tuple[int, tuple[str, str]]]:
        for image in indices_of(check.labels.used):
            folder, _, name = check.labels.files[image].rpartition(os.sep)
            yield image, (real_folder(folder), name)

    validation = (check for check in checks if check.split == VALIDATION)
    held_out = {file: check.source for check in validation for _, file in files(check)}
    for check in (check for check in checks if check.split == TRAINING and held_out):
        for image, file in files(check):
            if file in held_out:
                message = f'is also in the validation source {held_out[file]}'
                check.labels.findings.append(Finding('in_both_splits', 'doubt', message, image))
