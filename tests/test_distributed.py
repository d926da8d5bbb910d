"""The ranks' exchange as it runs on an accelerator: through a real store, with no process group."""

from concurrent.futures import ThreadPoolExecutor
from datetime import timedelta

import pytest
from torch.distributed import TCPStore

from mmbatch import distributed
from mmbatch.distributed import Ranks
from mmbatch.errors import InputError


def connected(size, seconds=20):
    """Returns the store's server, and a connection for each rank."""
    timeout = timedelta(seconds=20)  # torch 2.1 can't connect with one of under a second.
    server = TCPStore('127.0.0.1', 0, is_master=True, timeout=timeout)
    stores = [TCPStore('127.0.0.1', server.port, timeout=timeout) for _ in range(size)]
    for store in stores:
        store.set_timeout(timedelta(seconds=seconds))
    return server, [Ranks(store, rank, size, False) for rank, store in enumerate(stores)]


def test_values_of_any_size_reach_their_ranks_and_leave_no_keys_behind():
    values = [None, bytes(range(256)) * 36_000, 'last']  # The store refuses 9 MB in one piece.

    def work(ranks):
        own = values[ranks.rank]
        sums = [ranks.sum(step * ranks.rank) for step in range(20)]
        return sums, ranks.exchange(own, 3, 1), ranks.exchange(ranks.rank, 1, 3)

    server, everyone = connected(3)
    before = server.num_keys()
    with ThreadPoolExecutor(3) as threads:
        sums, gathered, sent = zip(*threads.map(work, everyone), strict=True)
    assert sums == (list(range(0, 60, 3)),) * 3
    assert gathered == (values, [], []) and sent == ([0],) * 3
    assert server.num_keys() - before == 2  # The last sum's.


@pytest.mark.parametrize('size', [2, 64, 5000])
def test_flags_stay_apart_and_within_the_stores_counter_if_every_rank_sets_them(monkeypatch, size):
    def sum_of_equal_ranks(number):
        assert (number * (size + 1) + 1) * size < 2**63
        return number * size

    ranks = Ranks(None, 0, size, False)
    monkeypatch.setattr(ranks, 'sum', sum_of_equal_ranks)
    monkeypatch.setattr(distributed, '_ranks', lambda: ranks)
    for flags in ([True] * 11, [True, False, False, True, False]):
        assert distributed.any_rank(flags) == flags


def test_a_rank_that_never_comes_or_a_store_that_has_ended_gives_a_message():
    server, (first, second, _) = connected(3, seconds=0.2)
    with pytest.raises(InputError, match='Rank 0 has lost the other ranks'):
        first.sum(1)
    del server
    with pytest.raises(InputError, match='Rank 1 has lost the other ranks'):
        second.exchange(1, 3, 1)
