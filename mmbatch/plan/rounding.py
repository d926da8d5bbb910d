"""Rounds shares to whole numbers again and again without bias, and sums them in closed form.

The shares lie next to each other on a line. In each round, their edges are shifted by a common
amount and rounded down (systematic sampling). The shift advances by the golden ratio, so errors
cancel within a few rounds and don't add up as random errors would.
"""

import math

import numpy as np

# Consecutive Fibonacci numbers: the golden ratio as a fraction, so that all sums are exact.
_STEP, _ONE = 1134903170, 1836311903


class Rounding:
    """Splits ``total`` in proportion to ``weights``, each part rounded down or up."""

    def __init__(self, weights: np.ndarray | tuple[float, ...], total: int, key: int) -> None:
        shares = np.asarray(weights, np.float64)
        shares = shares / math.fsum(shares.tolist()) * total
        # 0.3 of 10 is exactly 3, whatever floating point makes of it.
        nearest = np.rint(shares)
        shares = np.where(np.abs(shares - nearest) <= shares * 1e-14, nearest, shares)
        whole = shares.astype(np.int64)
        spare = np.cumsum(np.append(0.0, shares - whole))
        if spare[-1]:
            spare = spare / spare[-1] * (total - int(whole.sum()))
        carried = spare.astype(np.int64)
        self._whole = np.cumsum(np.append(0, whole)) + carried
        self._fraction = np.rint((spare - carried) * _ONE).astype(np.int64)
        self._phase = key % _ONE

    def counts(self, rounds: np.ndarray) -> np.ndarray:
        """Return the parts in each of the numbered ``rounds``, as (len(rounds), len(weights))."""
        shift = (rounds % _ONE * _STEP + self._phase) % _ONE
        return np.diff(self._whole + (self._fraction >= _ONE - shift[:, None]))

    def totals(self, rounds: np.ndarray) -> np.ndarray:
        """Return the parts summed over all rounds before each of ``rounds``, in the same shape."""
        rounds = rounds[:, None]
        edges = rounds * self._whole
        if self._fraction.any():
            periods, rest = np.divmod(rounds, _ONE)
            edges += periods * self._fraction + _floor_sum(rest, self._fraction + self._phase)
        return np.diff(edges)


def _floor_sum(terms: np.ndarray, offset: np.ndarray) -> np.ndarray:
    """Return the sum of (offset + t * _STEP) // _ONE over t < terms, in O(log terms).

    It counts the lattice points under a line, swapping the axes as in Euclid's algorithm.
    """
    total = np.zeros(np.broadcast_shapes(terms.shape, offset.shape), np.int64)
    slope, unit = _STEP, _ONE
    while terms.any():
        lift, offset = np.divmod(offset, unit)
        total += terms * (terms - 1) // 2 * (slope // unit) + terms * lift
        slope %= unit
        terms, offset = np.divmod(terms * slope + offset, unit)
        slope, unit = unit, slope
    return total
