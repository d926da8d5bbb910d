"""Finds the labels of a dataset's samples without loading any."""

from collections.abc import Collection
from contextlib import suppress
from functools import partial
from typing import Any

import numpy as np
from mmengine.dataset import BaseDataset

from mmbatch.errors import InputError, InputTypeError
from mmbatch.hosts.wrappers import data_info, per_sample
from mmbatch.plan.ragged import Ragged

_SEVERAL = (list, tuple, set, frozenset, np.ndarray)


def find_labels(dataset: Any, labels: Any) -> Ragged:
    """Each index's labels: the dataset's own, a field of its data list, or those given."""
    if labels is None:
        return per_sample(dataset, _read, 'Class balance')
    if isinstance(labels, str):
        return per_sample(dataset, partial(_read_field, labels), 'Class balance')
    return _as_rows(labels, len(dataset), 'labels=')


def _read(dataset: Any) -> Ragged:
    name = type(dataset).__name__
    for method in ('get_labels', 'get_gt_labels'):
        # mmpretrain's datasets all have get_gt_labels, which fails on multi-label or missing ones.
        with suppress(KeyError, ValueError):
            if hasattr(dataset, method):
                found = getattr(dataset, method)()
                break
    else:
        found = getattr(dataset, 'targets', None)
    if found is None:
        with suppress(KeyError):
            found = _read_each(dataset)
    if found is None or not (rows := _as_rows(found, len(dataset), name)).values.size:
        raise InputError(
            f'Class balance needs labels, and {name} gives none. Pass labels= to the sampler, with '
            'a label or a list of labels for each sample, or give the dataset get_labels(), '
            "targets, get_cat_ids(index) or a 'gt_label' field in its data list."
        )
    return rows


def _read_each(dataset: Any) -> list[Any] | None:
    if (
        getattr(type(dataset), 'get_cat_ids', BaseDataset.get_cat_ids)
        is not BaseDataset.get_cat_ids
    ):
        return [dataset.get_cat_ids(index) for index in range(len(dataset))]
    if hasattr(dataset, 'get_data_info'):
        infos = (data_info(dataset, index) for index in range(len(dataset)))
        return [info.get('gt_label', info.get('category_id')) for info in infos]
    return None


def _read_field(field: str, dataset: Any) -> Ragged:
    found = [data_info(dataset, index).get(field) for index in range(len(dataset))]
    if all(label is None for label in found):
        raise InputError(
            f'labels={field!r} must name a field of the data list, but those of '
            f'{type(dataset).__name__} are {sorted(data_info(dataset, 0))}.'
        )
    return _as_rows(found, len(dataset), f'The field {field!r}')


def _as_rows(labels: Any, size: int, origin: str) -> Ragged:
    if isinstance(labels, (str, dict, set)) or not isinstance(labels, Collection):
        raise InputTypeError(
            f'{origin} must give a list with the labels of each sample, but gave {labels!r:.80}.'
        )
    if len(labels) != size:
        raise InputError(
            f'{origin} gives labels for {len(labels):,} samples, but the dataset has {size:,}.'
        )
    lengths = None
    if hasattr(labels, '__array__') and (array := np.asarray(labels)).dtype != object:
        values = array.reshape(-1)
        if array.ndim > 1 and array.size != size:
            raise InputError(
                f'{origin} gives an array of shape {array.shape}, which could hold class ids or '
                'one-hot rows. Give one label, or a list of class ids, for each sample.'
            )
    elif set(map(type, labels)) <= {int, str}:
        values = np.asarray(labels)
    else:
        rows = [_as_row(label) for label in labels]
        lengths = np.fromiter(map(len, rows), np.int64, size)
        values = np.asarray([label for row in rows for label in row])
    return Ragged(_checked(values, origin), lengths)


def _as_row(label: Any) -> Collection[Any]:
    if hasattr(label, 'tolist'):
        label = label.tolist()
    if label is None:
        return ()
    return label if isinstance(label, _SEVERAL) else (label,)


def _checked(values: np.ndarray, origin: str) -> np.ndarray:
    kind = values.dtype.kind
    if values.ndim == 1 and kind in 'US':
        return values
    whole = kind in 'biu' or (kind == 'f' and np.isfinite(values).all() and not (values % 1).any())
    if values.ndim != 1 or not whole:
        raise InputTypeError(
            f'Labels must be whole numbers or strings, but {origin} gives {values[:5].tolist()}.'
        )
    return values.astype(np.int64, copy=False)
