"""Sorts a source's samples into classes, and computes the weights that balance them."""

import math

import numpy as np

from mmbatch.errors import InputError, InputTypeError, check_number
from mmbatch.plan.ragged import Ragged, starts_of

REPEAT_FACTOR = 'repeat_factor'
#: The label of a sample that is in no class, such as one whose every pixel is ignored.
IGNORED_LABEL = -(2**63)
Balance = float | str


def parse_balance(value: object) -> Balance:
    if not isinstance(value, str):
        return check_number('balance', value, 0, 1)
    if value != REPEAT_FACTOR:
        raise InputTypeError(
            f'balance must be a number from 0 to 1 or {REPEAT_FACTOR!r}, but got {value!r}.'
        )
    return value


class Classes:
    """The members of each class in one source.

    A sample belongs to every class that it has a label of. Samples with no label form the last
    class.

    Attributes:
        names: The labels that occur, sorted.
        sizes: The number of members of each class.
        members: The items of all classes, concatenated.
        overlap: Whether any item is in several classes.
    """

    def __init__(self, labels: Ragged) -> None:
        self.num_items = len(labels)
        self.names, classes = _unique_with_inverse(labels.values)
        if labels.lengths is None:
            self.members = _stable_order(classes, len(self.names))
        else:
            items = np.repeat(np.arange(self.num_items), labels.lengths)
            unlabelled = np.flatnonzero(labels.lengths == 0) + len(self.names) * self.num_items
            pairs = np.sort(np.append(classes * self.num_items + items, unlabelled))
            # An image with three people is in the class of people once.
            pairs = pairs[np.append(True, pairs[1:] != pairs[:-1])]
            classes, self.members = np.divmod(pairs, self.num_items)
        self.sizes, self.overlap = np.bincount(classes), len(classes) > self.num_items
        if self.names[:1].tolist() == [IGNORED_LABEL]:
            self.members = self.members[self.sizes[0] :]
            self.names, self.sizes = self.names[1:], self.sizes[1:]
            if not len(self.sizes):
                raise InputError(
                    'Class balance finds no class in the masks of a source: every pixel is '
                    'ignored. Check its classes, ignore_index and reduce_zero_label.'
                )
        self.starts = starts_of(self.sizes)

    def weights(self, balance: float) -> np.ndarray:
        """Return ``count ** (1 - balance)`` for each class."""
        counts, inverse = np.unique(self.sizes, return_inverse=True)
        # NumPy's power differs in the last bit between its versions and instruction sets.
        return np.array([math.pow(count, 1 - balance) for count in counts.tolist()])[inverse]

    def repeat_factors(self, threshold: float) -> np.ndarray:
        """Return each item's weight in LVIS sampling (Gupta, Dollár and Girshick 2019)."""
        named = len(self.names)
        by_class = np.sqrt(threshold / (self.sizes[:named] / self.num_items))
        factors = np.ones(self.num_items)
        for rare in np.argsort(by_class)[np.count_nonzero(by_class <= 1) :].tolist():
            start = self.starts[rare]
            factors[self.members[start : start + self.sizes[rare]]] = by_class[rare]
        return factors


def _unique_with_inverse(labels: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Return the distinct labels, and each label's position among them."""
    if labels.dtype.kind == 'i' and len(labels) and 0 <= labels.min() <= labels.max() < 2**20:
        present = np.bincount(labels) > 0
        return np.flatnonzero(present), (np.cumsum(present) - 1).take(labels)
    return np.unique(labels, return_inverse=True)


def _stable_order(classes: np.ndarray, count: int) -> np.ndarray:
    # NumPy sorts 16-bit keys by radix, several times faster.
    return np.argsort(classes.astype(np.uint16) if count <= 2**16 else classes, kind='stable')
