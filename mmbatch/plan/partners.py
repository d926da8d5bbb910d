"""Extra samples outside the plan's batches, drawn by its shares: partners and replacements."""

from collections.abc import Callable

import numpy as np

from mmbatch.plan.classes import REPEAT_FACTOR, Balance
from mmbatch.plan.mix import Mix


class Partners:
    """Independent draws by a mix's source shares and class balance."""

    def __init__(self, mix: Mix) -> None:
        self.mix = mix
        self._edges: dict[tuple[int, Balance], np.ndarray] = {}

    def draw(self, epoch: int, uniform: Callable[[], float], source: int | None = None) -> int:
        """One dataset index, from ``source`` if given. ``uniform`` gives numbers in [0, 1)."""
        mix = self.mix
        if source is None:
            source = _pick(np.cumsum(mix.weights.at(epoch)), uniform())
        if source not in mix.classes:
            item = int(uniform() * mix.layout.sizes[source])
        else:
            balance, classes = mix.balance.at(epoch), mix.classes[source]
            if (source, balance) not in self._edges:
                self._edges[source, balance] = np.cumsum(mix.pool_weights(source, balance))
            item = _pick(self._edges[source, balance], uniform())
            if balance != REPEAT_FACTOR:
                item = classes.members[classes.starts[item] + int(uniform() * classes.sizes[item])]
        return int(mix.layout.index(np.array([source]), np.array([item]))[0])


def _pick(edges: np.ndarray, fraction: float) -> int:
    return int(np.searchsorted(edges, fraction * edges[-1], side='right'))
