"""Reads the labels of each source of a run's datasets, and runs the checks that decode no image."""

import os
from collections.abc import Iterator, Mapping, Sequence, Sized
from contextlib import suppress
from functools import lru_cache
from typing import cast

from mmbatch.datasets.checks.classes import find_class_conflicts
from mmbatch.datasets.checks.coco_entries import mmpose_findings, open_coco_file
from mmbatch.datasets.checks.coco_labels import CocoDataset, coco_labels
from mmbatch.datasets.checks.data_list import data_list_labels, lists_only_its_folder
from mmbatch.datasets.checks.geometry import are_all_fractions
from mmbatch.datasets.checks.labels import (
    TRAINING,
    VALIDATION,
    DatasetCheck,
    Finding,
    Labels,
    indices_of,
    skeleton_names,
)
from mmbatch.datasets.checks.pipelines import Hooks, pipeline_findings
from mmbatch.datasets.checks.rules import wrong_size
from mmbatch.datasets.checks.source_labels import Source, source_labels
from mmbatch.datasets.class_ids import plain_leaves
from mmbatch.datasets.derived import derived
from mmbatch.datasets.formats.annotations import Annotations
from mmbatch.datasets.formats.coco_file import gc_paused
from mmbatch.datasets.formats.images import read_scales
from mmbatch.datasets.source_names import shown_names
from mmbatch.datasets.wrappers import leaf_datasets, metainfo_of, sources_of
from mmbatch.errors import InputError
from mmbatch.hosts import has_class_name
from mmbatch.hosts.private_names import require_private_names

_MEASURED_IMAGES = 500


@gc_paused()
def check_datasets(
    datasets: Mapping[str, object], folders: bool = True, hooks: Hooks = ()
) -> list[DatasetCheck]:
    """Check the dataset of each split. The findings are in each result's ``labels``.

    With ``folders=False``, datasets of class folders are skipped, as only their pixels can be
    wrong. ``hooks`` are the configs of the run's custom hooks.
    """
    found = []
    for split, whole in datasets.items():
        for name, source in zip(shown_names(whole), sources_of(whole), strict=True):
            for dataset in leaf_datasets(source):
                if folders or _is_a_source(dataset) or not lists_only_its_folder(dataset):
                    found.append(_check_dataset(split, name, dataset, whole, hooks))
    _find_shared_files(found)
    unchanged = [leaf for whole in datasets.values() for _, leaf in plain_leaves(whole)]
    find_class_conflicts([each for each in found if not _is_a_source(each.dataset)], unchanged)
    return found


def _is_a_source(dataset: object) -> bool:
    """Return whether the dataset is a part of ``Sources``, which adapts itself to the model."""
    return isinstance(getattr(dataset, 'annotations', None), Annotations)


def _check_dataset(
    split: str, name: str, dataset: Sized, whole: object, hooks: Hooks
) -> DatasetCheck:
    trains, is_source = split == TRAINING, _is_a_source(dataset)
    ann_file = str(getattr(dataset, 'ann_file', ''))
    # A source's own key already covers its files.
    files = [ann_file] if os.path.isfile(ann_file) and not is_source else []
    key = 'checks', trains, metainfo_of(dataset).get('classes'), skeleton_names(dataset)
    labels = derived(dataset, key, lambda: _read_labels(dataset, trains), files)
    if trains and are_all_fractions(labels.annotations):
        message = 'every "bbox" runs from 0 to 1. Give boxes and keypoints in pixels.'
        labels.findings.insert(0, Finding('malformed', 'fault', message, stops=True))
    check = DatasetCheck(split, name, dataset, labels, _is_local(dataset, labels))
    labels.findings += () if is_source else pipeline_findings(check, whole, hooks)
    labels.findings += _missing_files(labels, stops=is_source) if check.is_local else ()
    labels.findings += _wrong_sizes(labels) if is_source and check.is_local else ()
    return check


def _wrong_sizes(labels: Labels) -> Iterator[Finding]:
    """Compare some images with their sizes in a COCO file. Other readers have measured them all."""
    images = indices_of(labels.used) if labels.annotations.format == 'coco' else []
    images = images[:: len(images) // _MEASURED_IMAGES + 1]
    with suppress(InputError):  # A missing or damaged image has its own finding.
        scales, _ = read_scales('', [labels.files[image] for image in images])
        for image, scale in zip(images, scales.tolist(), strict=True):
            if scale[0] and (finding := wrong_size(labels.annotations, image, *scale)):
                yield finding


def _missing_files(labels: Labels, stops: bool) -> Iterator[Finding]:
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
            yield Finding('missing_file', 'fault', 'does not exist', image, stops=stops)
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


def stock_coco_methods(dataset: object) -> tuple[bool, bool]:
    """Return whether a host's own code reads the dataset's COCO file, and makes its records.

    Some datasets read the file their own way, and some make boxes from other fields.
    """
    stock, reader = 'CocoDataset', 'load_data_list'
    if has_class_name(dataset, 'BaseCocoStyleDataset'):
        stock, reader = 'BaseCocoStyleDataset', '_load_annotations'
    is_read, is_parsed = (
        getattr(getattr(dataset, name, None), '__qualname__', '').startswith(f'{stock}.')
        for name in (reader, 'parse_data_info')
    )
    return is_read, is_parsed


def _read_labels(dataset: Sized, trains: bool) -> Labels:
    """Read the dataset's labels. ``trains`` says whether they go to a loss or to an evaluator."""
    if _is_a_source(dataset):
        return source_labels(cast(Source, dataset))
    require_private_names('reading datasets', dataset)
    is_pose = has_class_name(dataset, 'BaseCocoStyleDataset')
    is_read, is_parsed = stock_coco_methods(dataset)
    is_known = is_read and (is_pose or (is_parsed and hasattr(dataset, 'cat_ids')))
    coco = open_coco_file(str(getattr(dataset, 'ann_file', ''))) if is_known else None
    if coco and is_parsed:
        return coco_labels(coco, cast(CocoDataset, dataset), is_pose, trains)
    labels = data_list_labels(dataset, trains)
    labels.findings[:0] = mmpose_findings(coco, scored=not trains) if coco else ()
    return labels


def _is_local(dataset: object, labels: Labels) -> bool:
    """Return whether the images are local files, and don't come from a storage back end."""
    transforms = getattr(getattr(dataset, 'pipeline', None), 'transforms', ())
    backends = (getattr(one, 'backend_args', None) for one in (dataset, *transforms))
    is_mapped = any(given and given.get('backend', 'local') != 'local' for given in backends)
    return not is_mapped and not any('://' in file for file in labels.files[:1])
