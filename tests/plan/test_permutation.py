import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from mmbatch.plan.hashing import extend_keys, make_key
from mmbatch.plan.permutation import MAX_SIZE, Permutations, shuffled_rows

KEYS = st.integers(0, 2**64 - 1)


def surprise(counts):
    """Chi-squared against equal counts, in standard deviations."""
    expected = counts.mean()
    return (((counts - expected) ** 2 / expected).sum() - counts.size + 1) / (
        2 * counts.size
    ) ** 0.5


@pytest.mark.parametrize('power', range(1, 19))
def test_is_a_bijection_at_and_around_powers_of_two(power):
    for size in (2**power - 1, 2**power, 2**power + 1):
        order = Permutations([size]).apply(np.arange(size), make_key(size))
        assert np.array_equal(np.sort(order), np.arange(size))


@given(st.sampled_from([2**32 - 1, 2**32 + 1, 2**33, 10**12, MAX_SIZE]), KEYS)
def test_huge_pools_give_distinct_items_from_their_whole_range(size, key):
    order = Permutations([size]).apply(np.arange(size - 4000, size), key)
    assert len(set(order.tolist())) == 4000
    assert 0 <= order.min() <= order.max() < size
    assert abs(surprise(np.bincount(order * 16 // size, minlength=16))) < 6


@given(st.lists(st.integers(1, 300) | st.just(2**40), min_size=2, max_size=6), KEYS)
def test_a_pools_order_does_not_depend_on_the_pools_beside_it(sizes, key):
    positions = [np.arange(min(size, 300)) for size in sizes]
    pools = np.repeat(np.arange(len(sizes)), [len(part) for part in positions])
    together = Permutations(sizes).apply(np.concatenate(positions), key, pools)
    alone = [
        Permutations([size]).apply(part, key) for size, part in zip(sizes, positions, strict=True)
    ]
    assert np.array_equal(together, np.concatenate(alone))


@pytest.mark.parametrize('size', [2, 3, 5, 8, 17, 64, 65, 100])
def test_every_pair_of_items_is_equally_likely_to_come_first(size):
    keys = extend_keys(0, np.arange(50_000))
    first, second = (Permutations([size]).apply(np.full(len(keys), i), keys) for i in (0, 1))
    pairs = np.bincount(first * size + second, minlength=size**2).reshape(size, size)
    assert surprise(pairs[~np.eye(size, dtype=bool)]) < 4


@pytest.mark.parametrize('lag', [0, 1, 2, 256, 512])
def test_an_item_says_nothing_of_its_position_or_its_neighbours(lag):
    size = 200_003
    order = Permutations([size]).apply(np.arange(size), make_key(1))
    other = np.roll(order, lag) if lag else np.arange(size)
    assert abs(surprise(np.bincount(order * 32 // size * 32 + other * 32 // size))) < 4
    assert abs(surprise(np.bincount(order % 32 * 32 + other % 32))) < 4


def test_short_lists_take_each_order_equally_often():
    rows = shuffled_rows(extend_keys(3, np.arange(24_000)), 4)
    orders, counts = np.unique(rows, axis=0, return_counts=True)
    assert np.array_equal(np.sort(orders), np.tile(np.arange(4), (24, 1)))
    assert surprise(counts) < 4


@given(KEYS, st.integers(0, 2**62))
def test_keys_on_arrays_equal_keys_on_ints(seed, number):
    assert extend_keys(make_key(seed), np.array([number]))[0] == make_key(seed, number)
