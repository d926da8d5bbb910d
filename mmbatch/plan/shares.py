"""The distribution that a sampler draws from, and extra draws from it for Mosaic and MixUp.

The distribution depends on neither the seed nor the batch size.
"""

import hashlib
from collections.abc import Callable
from dataclasses import dataclass, field
from functools import cached_property

import numpy as np

from mmbatch.plan.classes import REPEAT_FACTOR, Balance, Classes
from mmbatch.plan.layout import Layout
from mmbatch.plan.schedule import Schedule


@dataclass(frozen=True, eq=False)
class Shares:
    """The sources, their weights, and the class balance within them.

    Attributes:
        classes: The classes of each source that is drawn from. Empty if balance is always 0.
    """

    layout: Layout
    weights: Schedule[tuple[float, ...]]
    balance: Schedule[Balance] = Schedule((0,), (0.0,))
    classes: dict[int, Classes] = field(default_factory=dict)
    repeat_threshold: float = 0.001
    shuffle: bool = True
    single_source: bool = False
    num_repeats: int = 1

    def at(self, epoch: int) -> np.ndarray:
        """Return each source's share of the draws at ``epoch``. The shares sum to 1."""
        weights = np.array(self.weights.at(epoch))
        return weights / weights.sum()

    @property
    def is_natural(self) -> bool:
        """Whether drawing uniformly from the dataset would follow these shares."""
        by_size = self.layout.sizes / self.layout.total
        alike = all(np.allclose(self.at(epoch), by_size) for epoch in self.weights.epochs)
        return alike and not (self.classes or self.single_source)

    @property
    def is_constant(self) -> bool:
        """Whether every batch of a run has the same shares and balance."""
        return len(self.weights.epochs) == len(self.balance.epochs) == 1 and not self.single_source

    def pool_weights(self, source: int, balance: Balance) -> np.ndarray:
        """Return the weights of a source's classes or, for repeat factors, of its items."""
        if isinstance(balance, str):
            return self.classes[source].repeat_factors(self.repeat_threshold)
        return self.classes[source].weights(balance)

    @cached_property
    def fingerprint(self) -> dict[str, object]:
        """Plain values for a checkpoint. If the draws would change, one of them changes."""
        tables = [table for one in self.classes.values() for table in (one.sizes, one.members)]
        repeats = REPEAT_FACTOR in self.balance.values
        return {
            'source sizes': self.layout.sizes.tolist(),
            'source shares': {
                epoch: [float(f'{share:.10g}') for share in self.at(epoch)]
                for epoch in self.weights.epochs
            },
            'balance': dict(zip(self.balance.epochs, self.balance.values, strict=True)),
            'labels': digest(*tables) if tables else None,
            'repeat_threshold': self.repeat_threshold if repeats else None,
            'shuffle': self.shuffle,
            'single_source': self.single_source,
            'num_repeats': self.num_repeats,
        }


def digest(*arrays: np.ndarray) -> str:
    """Return a short hash of the arrays' contents."""
    hashed = hashlib.sha256()
    for array in arrays:
        hashed.update(np.ascontiguousarray(array).data)
    return hashed.hexdigest()[:16]


class Partners:
    """Draws samples outside the planned batches: mosaic partners, and replacements for bad files.

    The draws are independent, and follow the sampler's source ratio and class balance.
    """

    def __init__(self, shares: Shares) -> None:
        self.shares = shares
        self._edges: dict[tuple[int, Balance], np.ndarray] = {}

    def draw(self, epoch: int, uniform: Callable[[], float], source: int | None = None) -> int:
        """Return a dataset index, from ``source`` if given. ``uniform`` gives numbers in [0, 1)."""
        shares = self.shares
        if source is None:
            source = _pick(np.cumsum(shares.weights.at(epoch)), uniform())
        if source not in shares.classes:
            item = int(uniform() * shares.layout.sizes[source])
        else:
            balance, classes = shares.balance.at(epoch), shares.classes[source]
            if (source, balance) not in self._edges:
                self._edges[source, balance] = np.cumsum(shares.pool_weights(source, balance))
            item = _pick(self._edges[source, balance], uniform())
            if balance != REPEAT_FACTOR:
                item = classes.members[classes.starts[item] + int(uniform() * classes.sizes[item])]
        return int(shares.layout.index(np.array([source]), np.array([item]))[0])


def _pick(edges: np.ndarray, fraction: float) -> int:
    return int(np.searchsorted(edges, fraction * edges[-1], side='right'))
