"""Draws samples outside the planned batches: mosaic partners, and replacements for bad files."""

from collections.abc import Callable

import numpy as np

from mmbatch.plan.classes import REPEAT_FACTOR, Balance
from mmbatch.plan.shares import Shares


class Partners:
    """Draws independent samples that follow the sampler's source ratio and class balance."""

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
