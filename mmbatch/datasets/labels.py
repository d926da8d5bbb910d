"""Finds the labels of a dataset's samples without loading any image."""

from collections.abc import Sized
from contextlib import suppress
from functools import partial
from typing import cast

import numpy as np
from mmengine.dataset import BaseDataset

from mmbatch.datasets.label_rows import as_rows
from mmbatch.datasets.mask_classes import IGNORED, class_table
from mmbatch.datasets.mask_values import values_in_masks
from mmbatch.datasets.wrappers import data_info, metainfo_of, per_sample
from mmbatch.errors import InputError
from mmbatch.plan.classes import NOTHING_TO_LEARN
from mmbatch.plan.ragged import Ragged


def find_labels(dataset: Sized, labels: object) -> Ragged:
    """Each index's labels: the dataset's own, a field of its data list, or those given."""
    if labels is None:
        return per_sample(dataset, _read, 'Class balance')
    if isinstance(labels, str):
        return per_sample(dataset, partial(_read_field, labels), 'Class balance')
    return as_rows(labels, len(dataset), 'labels=')


def _read(dataset: Sized) -> Ragged:
    name = type(dataset).__name__
    for method in ('get_labels', 'get_gt_labels'):
        # mmpretrain's datasets all have get_gt_labels, which fails on multi-label or missing ones.
        with suppress(KeyError, ValueError):
            if hasattr(dataset, method):
                found = getattr(dataset, method)()
                break
    else:
        found = _stored(dataset)
    if found is None:
        with suppress(KeyError):
            found = _read_each(dataset)
    if found is not None and (rows := as_rows(found, len(dataset), name)).values.size:
        return rows
    if (table := class_table(dataset)) is not None:
        return _read_masks(dataset, table)
    raise InputError(
        f'Class balance needs labels, and {name} gives none. Pass labels= to the sampler, with a '
        'label or a list of labels for each sample, or give the dataset get_labels(), targets, '
        "get_cat_ids(index) or a 'gt_label' field in its data list."
    )


def _read_masks(dataset: Sized, table: np.ndarray) -> Ragged:
    """The classes that the loss sees in each mask. ``table`` has the class of each value."""
    paths = [data_info(dataset, index).get('seg_map_path') for index in range(len(dataset))]
    if None in paths:
        raise InputError(
            f'Class balance needs labels, and sample {paths.index(None)} of '
            f'{type(dataset).__name__} has no mask. Give its data_prefix a seg_map_path, or pass '
            'labels= to the sampler.'
        )
    found = values_in_masks(list(map(str, paths)), getattr(dataset, 'backend_args', None))
    found &= ~np.isin(table, [IGNORED, getattr(dataset, 'ignore_index', IGNORED)])
    count = len(cast(Sized, metainfo_of(dataset).get('classes') or ())) or IGNORED
    if (strange := found & (table >= count)).any():
        index, value = divmod(int(strange.argmax()), len(table))
        raise InputError(
            f'Class balance finds the value {value} in the mask {paths[index]}, but there are '
            f"{count} classes. Check the dataset's classes, ignore_index and reduce_zero_label. "
            'If the pipeline maps the values to classes, pass labels= to the sampler.'
        )
    found = np.column_stack([found, ~found.any(axis=1)])
    return Ragged(np.append(table, NOTHING_TO_LEARN)[found.nonzero()[1]], found.sum(axis=1))


def _stored(dataset: Sized) -> object:
    """The labels where torchvision, timm or Hugging Face keeps them."""
    reader = getattr(dataset, 'reader', None)
    for holder in (dataset, reader):
        if (targets := getattr(holder, 'targets', None)) is not None:
            return targets
    if (samples := getattr(reader, 'samples', None)) is not None:
        return [sample[1] for sample in samples]
    columns = getattr(dataset, 'column_names', None) or ()
    return next((_column(dataset, name) for name in ('label', 'labels') if name in columns), None)


def _column(table: Sized, name: str) -> object:
    """A column of a Hugging Face dataset, read without running the dataset's transform."""
    return table.with_format(None)[name][:] if hasattr(table, 'with_format') else None


def _read_each(dataset: Sized) -> list[object] | None:
    inherited = getattr(type(dataset), 'get_cat_ids', None) is BaseDataset.get_cat_ids
    if hasattr(dataset, 'get_cat_ids') and not inherited:
        return [dataset.get_cat_ids(index) for index in range(len(dataset))]
    if hasattr(dataset, 'get_data_info'):
        infos = (data_info(dataset, index) for index in range(len(dataset)))
        return [info.get('gt_label', info.get('category_id')) for info in infos]
    return None


def _read_field(field: str, dataset: Sized) -> Ragged:
    columns = getattr(dataset, 'column_names', None) or ()
    if field in columns:
        return as_rows(_column(dataset, field), len(dataset), f'The column {field!r}')
    found = [data_info(dataset, index).get(field) for index in range(len(dataset))]
    if all(label is None for label in found):
        raise InputError(
            f'labels={field!r} must name a field of the data list, but those of '
            f'{type(dataset).__name__} are {sorted(columns or data_info(dataset, 0))}.'
        )
    return as_rows(found, len(dataset), f'The field {field!r}')
