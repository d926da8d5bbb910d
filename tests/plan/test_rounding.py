import math
from fractions import Fraction

import numpy as np
from hypothesis import given
from hypothesis import strategies as st

from mmbatch.plan.rounding import Rounding

TENTHS = st.lists(st.integers(0, 40), min_size=1, max_size=8).filter(any)
TOTALS, KEYS = st.integers(0, 600), st.integers(0, 2**64 - 1)


@given(TENTHS, TOTALS, KEYS)
def test_parts_are_shares_rounded_down_or_up_and_sum_to_the_total(tenths, total, key):
    counts = Rounding([part / 10 for part in tenths], total, key).counts(np.arange(300))
    assert (counts.sum(axis=1) == total).all()
    for part, column in zip(tenths, counts.T, strict=True):
        share = Fraction(part * total, sum(tenths))
        assert set(column.tolist()) <= {math.floor(share), math.ceil(share)}


@given(st.lists(st.floats(1e-3, 1), min_size=2, max_size=8), TOTALS, KEYS, st.integers(0, 10**10))
def test_any_1000_consecutive_rounds_are_within_5_of_their_share(weights, total, key, start):
    counts = Rounding(weights, total, key).counts(start + np.arange(1000))
    error = np.cumsum(counts - total * np.array(weights) / sum(weights), axis=0)
    assert (np.maximum(error.max(axis=0), 0) - np.minimum(error.min(axis=0), 0)).max() < 5


@given(TENTHS, TOTALS, KEYS, st.sampled_from([0, 10**6, 1836311903 - 50, 10**11]))
def test_totals_equal_the_sum_of_all_earlier_rounds(tenths, total, key, start):
    rounding = Rounding(tenths, total, key)
    turns = start + np.arange(200)
    assert np.array_equal(np.diff(rounding.totals(turns), axis=0), rounding.counts(turns[:-1]))
    assert not rounding.totals(np.array([0])).any()


def test_a_million_tiny_shares_still_round_to_0_or_1():
    counts = Rounding(np.ones(10**6), 7, 5).counts(np.arange(3))
    assert (counts.min(), counts.max()) == (0, 1)
    assert counts.sum(axis=1).tolist() == [7, 7, 7]
