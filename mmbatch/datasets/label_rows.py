"""Checks labels in whatever form they come, and makes a row of each sample's."""

from collections.abc import Collection

import numpy as np

from mmbatch.errors import InputError, InputTypeError
from mmbatch.plan.ragged import Ragged

_SEVERAL = (list, tuple, set, frozenset, np.ndarray)


def as_rows(labels: object, size: int, origin: str) -> Ragged:
    """``size`` is the number of samples, and ``origin`` names the labels in an error."""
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
            return Ragged(_checked(array.reshape(-1), origin))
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
    return Ragged(_checked(values, origin), lengths)


def _as_row(label: object) -> Collection[object]:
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
        odd = [each for each in values.tolist() if not _is_a_label(each)] or values.tolist()
        raise InputTypeError(
            f'Labels must be whole numbers or strings, but {origin} gives {odd[:5]}. A sample '
            'without a label has None.'
        )
    return values.astype(np.int64, copy=False)


def _is_a_label(value: object) -> bool:
    return isinstance(value, (int, str)) or (isinstance(value, float) and value.is_integer())
