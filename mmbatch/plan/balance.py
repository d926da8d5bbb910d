"""Balances the classes within one source, by deciding which item each draw returns."""

from collections import Counter
from collections.abc import Callable
from functools import partial

import numpy as np

from mmbatch.plan.classes import REPEAT_FACTOR
from mmbatch.plan.hashing import extend_keys, make_key
from mmbatch.plan.permutation import Permutations, shuffled_rows
from mmbatch.plan.ragged import runs
from mmbatch.plan.rounding import Rounding
from mmbatch.plan.shares import Shares

# Up to this many classes, sorting a round's keys is faster than the Feistel network.
_MAX_SORTED_CLASSES = 128


class BalancedSource:
    """Divides a source's draws in each epoch among its classes.

    Epochs with the same balance and the same number of draws share one ``Rounding``. The number of
    items that a class gave before any epoch is therefore a sum over a few such types of epoch, and
    a resume need not replay the earlier epochs.

    Args:
        drawn_before: Returns how many draws the source made before each of the given epochs.
    """

    def __init__(
        self,
        shares: Shares,
        source: int,
        seed: int,
        drawn_before: Callable[[np.ndarray], np.ndarray],
    ) -> None:
        self._shares = shares
        self._source = source
        self._key = make_key(seed, 'balance', source)
        self._drawn_before = drawn_before
        self._classes = shares.classes[source]
        self._pools = Permutations(self._classes.sizes)
        self._order: _Rounds | _Slots | None
        self._rewind()

    def items(self, epoch: int, numbers: np.ndarray) -> np.ndarray:
        """Return the item for each of the source's draw ``numbers``, which lie in ``epoch``."""
        if self._order is None or epoch != self._epoch:
            self._order = self._start_epoch(epoch)
        pools, pool_draws = self._order.locate(numbers - self._first)
        if self._shares.balance.at(epoch) == REPEAT_FACTOR:
            return pools
        pool_draws += self._drawn.take(pools)
        places = self._pools.draw(pools, pool_draws, self._key if self._shares.shuffle else None)
        places += self._classes.starts.take(pools)
        return self._classes.members.take(places)

    def _rewind(self) -> None:
        self._epoch = self._first = 0
        self._epoch_counts: Counter[tuple[int, int]] = Counter()
        self._drawn = np.zeros_like(self._classes.sizes)
        self._order = None

    def _start_epoch(self, epoch: int) -> '_Rounds | _Slots':
        if epoch < self._epoch:
            self._rewind()
        epochs = np.arange(self._epoch, epoch + 2)
        drawn = self._drawn_before(epochs)
        stages = self._shares.balance.stages(epochs[:-1])
        *past, epoch_type = zip(stages.tolist(), np.diff(drawn).tolist(), strict=True)
        for past_type, count in Counter(past).items():
            rounds = self._epoch_counts[past_type] + np.array([0, count])
            if self._shares.balance.values[past_type[0]] != REPEAT_FACTOR:
                self._drawn += np.diff(self._rounding(*past_type).totals(rounds), axis=0)[0]
            self._epoch_counts[past_type] += count
        self._epoch, self._first = epoch, int(drawn[-2])
        quotas = self._rounding(*epoch_type).counts(np.array([self._epoch_counts[epoch_type]]))[0]
        key = make_key(self._key, 'order', epoch) if self._shares.shuffle else None
        return (_Rounds if self._shares.balance.at(epoch) == 1 else _Slots)(quotas, key)

    def _rounding(self, stage: int, total: int) -> Rounding:
        weights = self._shares.pool_weights(self._source, self._shares.balance.values[stage])
        return Rounding(weights, total, make_key(self._key, 'quotas', stage, total))


class _Rounds:
    """An epoch's order at full balance: each round visits every pool once.

    The last round has only the pools whose quota was rounded up.
    """

    def __init__(self, quotas: np.ndarray, key: int | None) -> None:
        self._count, self._whole, self._key = len(quotas), quotas.min(), key
        self._last = np.flatnonzero(quotas > self._whole)
        self._shuffles = Permutations([self._count])
        if key is not None and len(self._last):
            order = np.arange(len(self._last))
            self._last = self._last[Permutations([len(order)]).apply(order, key)]

    def locate(self, draws: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Return each draw's pool, and how often the epoch has drawn from that pool before."""
        rounds = draws // self._count
        places = draws - rounds * self._count
        if self._key is None:
            pools = places
        elif self._count <= _MAX_SORTED_CLASSES:
            first = rounds.min()
            keys = extend_keys(self._key, np.arange(first, rounds.max() + 1))
            pools = shuffled_rows(keys, self._count).take(draws - first * self._count)
        else:
            pools = self._shuffles.apply(places, extend_keys(self._key, rounds))
        late = np.flatnonzero(rounds == self._whole)
        pools[late] = self._last[places[late]]
        return pools, rounds


class _Slots:
    """An epoch's order at any other balance: all of its draws are shuffled together.

    Without a key, each pool's draws are in order and evenly spaced.
    """

    def __init__(self, quotas: np.ndarray, key: int | None) -> None:
        self._edges = np.cumsum(np.append(0, quotas))
        total = int(self._edges[-1])
        self._slots_of: Callable[[np.ndarray], np.ndarray]
        if key is None:
            times = (runs(np.zeros_like(quotas), quotas) + 0.5) / np.repeat(quotas, quotas)
            self._slots_of = np.argsort(times, kind='stable').take
        else:
            self._slots_of = partial(Permutations([total]).apply, keys=key)
        # With about 16 buckets for each pool, this table finds most pools without a binary search.
        self._shift = (total // (16 * len(quotas))).bit_length()
        self._lookup = np.repeat(np.arange(len(quotas)), np.diff(-(-self._edges >> self._shift)))

    def locate(self, draws: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Return each draw's pool, and its number among the epoch's draws from that pool."""
        slots = self._slots_of(draws)
        pools = self._lookup.take(slots >> self._shift)
        late = np.flatnonzero(slots >= self._edges[1:].take(pools))
        pools[late] = np.searchsorted(self._edges, slots[late], side='right') - 1
        return pools, slots - self._edges.take(pools)
