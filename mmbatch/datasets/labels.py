"""Finds the labels of a dataset's samples without loading any image."""

from collections.abc import Collection, Sized
from contextlib import suppress
from functools import partial

import numpy as np
from mmengine.dataset import BaseDataset

from mmbatch.datasets.derived import derived, index_key
from mmbatch.datasets.masks import IGNORED, MaskClasses, values_in_masks
from mmbatch.datasets.wrappers import data_info, leaf_datasets, per_sample
from mmbatch.errors import InputError, InputTypeError
from mmbatch.plan.classes import IGNORED_LABEL
from mmbatch.plan.ragged import Ragged

_COLLECTION_TYPES = (list, tuple, set, frozenset, np.ndarray)


def find_labels(dataset: Sized, labels: object) -> Ragged:
    """Return a row of labels for each index of ``dataset``.

    ``labels`` is None for the dataset's own labels, the name of a field of its data list, or the
    labels themselves.
    """
    if not (labels is None or isinstance(labels, str)):
        return _as_rows(labels, len(dataset), 'labels=')
    rows = per_sample(dataset, partial(_read_once, labels), 'Class balance')
    if labels is None and len(rows) and not rows.values.size:
        raise _no_labels_error(leaf_datasets(dataset)[0])
    return rows


def _read_once(field: str | None, dataset: Sized) -> Ragged:
    read = partial(_read, dataset) if field is None else partial(_read_field, field, dataset)
    # Labels in an attribute, such as `targets`, may change while the records stay the same.
    is_in_records = index_key(dataset) is not None and _stored_labels(dataset) is None
    return derived(dataset, ('labels', field), read) if is_in_records else read()


def _read(dataset: Sized) -> Ragged:
    name = type(dataset).__name__
    for method in ('get_labels', 'get_gt_labels'):
        # mmpretrain's datasets all have get_gt_labels, which fails on multi-label or missing ones.
        with suppress(KeyError, ValueError):
            if hasattr(dataset, method):
                found = getattr(dataset, method)()
                break
    else:
        found = _stored_labels(dataset)
    if found is None:
        with suppress(KeyError):
            found = _read_each(dataset)
    if isinstance(found, Ragged):
        return found
    if found is not None and (rows := _as_rows(found, len(dataset), name)).values.size:
        return rows
    if (classes := MaskClasses.of(dataset)) is not None:
        return _read_masks(dataset, classes)
    if found is not None and 'instances' in data_info(dataset, 0):
        return rows  # A detector's source of background images.
    raise _no_labels_error(dataset)


def _no_labels_error(dataset: Sized) -> InputError:
    return InputError(
        f'Class balance needs labels, and {type(dataset).__name__} gives none. Pass labels= to the '
        'sampler, with a label or a list of labels for each sample, or give the dataset '
        "get_labels(), targets, get_cat_ids(index) or a 'gt_label' field in its data list."
    )


def _read_masks(dataset: Sized, classes: MaskClasses) -> Ragged:
    """Return the classes that the loss sees in each mask."""
    paths = [data_info(dataset, index).get('seg_map_path') for index in range(len(dataset))]
    if None in paths:
        raise InputError(
            f'Class balance needs labels, and sample {paths.index(None)} of '
            f'{type(dataset).__name__} has no mask. Give its data_prefix a seg_map_path, or pass '
            'labels= to the sampler.'
        )
    found = values_in_masks(list(map(str, paths)), getattr(dataset, 'backend_args', None))
    ids, count = classes.ids, classes.count or IGNORED
    found &= ~np.isin(ids, [-1, IGNORED])
    if (unknown := found & (ids >= count)).any():
        index, value = divmod(int(unknown.argmax()), len(ids))
        raise InputError(
            f'Class balance finds the value {value} in the mask {paths[index]}, but there are '
            f"{count} classes. Check the dataset's classes, ignore_index and reduce_zero_label. "
            'If the pipeline maps the values to classes, pass labels= to the sampler.'
        )
    found = np.column_stack([found, ~found.any(axis=1)])
    return Ragged(np.append(ids, IGNORED_LABEL)[found.nonzero()[1]], found.sum(axis=1))


def _stored_labels(dataset: Sized) -> object:
    """Return the labels from where torchvision, timm or Hugging Face stores them, or None."""
    reader = getattr(dataset, 'reader', None)
    for owner in (dataset, reader):
        if (targets := getattr(owner, 'targets', None)) is not None:
            return targets
    if (samples := getattr(reader, 'samples', None)) is not None:
        return [sample[1] for sample in samples]
    columns = getattr(dataset, 'column_names', None) or ()
    return next((_column(dataset, name) for name in ('label', 'labels') if name in columns), None)


def _column(table: Sized, name: str) -> object:
    """Return a column of a Hugging Face dataset, without running the dataset's transform."""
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
        return _as_rows(_column(dataset, field), len(dataset), f'The column {field!r}')
    found = [data_info(dataset, index).get(field) for index in range(len(dataset))]
    if all(label is None for label in found):
        raise InputError(
            f'labels={field!r} must name a field of the data list, but those of '
            f'{type(dataset).__name__} are {sorted(columns or data_info(dataset, 0))}.'
        )
    return _as_rows(found, len(dataset), f'The field {field!r}')


def _as_rows(labels: object, size: int, origin: str) -> Ragged:
    """Check labels of any form, and return a row of them for each of ``size`` samples.

    ``origin`` says in an error message where the labels came from.
    """
    if isinstance(labels, (str, dict, set)) or not isinstance(labels, Collection):
        raise InputTypeError(
            f'{origin} must give a list with the labels of each sample, but gave {labels!r:.80}.'
        )
    if len(labels) != size:
        raise InputError(
            f'{origin} gives labels for {len(labels):,} samples, but the dataset has {size:,}.'
        )
    lengths = None
    if hasattr(labels, '__array__'):
        array = np.asarray(labels)
        if array.ndim > 1 and array.size != size:
            raise InputError(
                f'{origin} gives an array of shape {array.shape}, which could hold class ids or '
                'one-hot rows. Give one label, or a list of class ids, for each sample.'
            )
        # pandas gives names as Python objects, and NumPy 2 may as strings of any length.
        if array.dtype.kind not in 'OT':
            return Ragged(_check_values(array.reshape(-1), origin))
        listed = array.reshape(-1).tolist()
    else:
        listed = list(labels)
    if set(map(type, listed)) <= {int, str}:
        values = np.asarray(listed)
    else:
        rows = [_as_row(label) for label in listed]
        lengths = np.fromiter(map(len, rows), np.int64, size)
        flat = [label for row in rows for label in row]
        values = np.asarray(flat)
        # Among names, NumPy would spell a missing value as the class 'nan'.
        if values.dtype.kind == 'U' and any(isinstance(label, float) for label in flat):
            values = np.asarray(flat, object)
    return Ragged(_check_values(values, origin), lengths)


def _as_row(label: object) -> Collection[object]:
    if hasattr(label, 'tolist'):
        label = label.tolist()
    if label is None:
        return ()
    return label if isinstance(label, _COLLECTION_TYPES) else (label,)


def _check_values(values: np.ndarray, origin: str) -> np.ndarray:
    kind = values.dtype.kind
    if values.ndim == 1 and kind in 'US':
        return values
    whole = kind in 'biu' or (kind == 'f' and np.isfinite(values).all() and not (values % 1).any())
    if values.ndim != 1 or not whole:
        invalid = [each for each in values.tolist() if not _is_a_label(each)] or values.tolist()
        raise InputTypeError(
            f'Labels must be whole numbers or strings, but {origin} gives {invalid[:5]}. A sample '
            'without a label has None.'
        )
    return values.astype(np.int64, copy=False)


def _is_a_label(value: object) -> bool:
    return isinstance(value, (int, str)) or (isinstance(value, float) and value.is_integer())
