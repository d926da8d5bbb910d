"""The promises of every sampler, over all samplers and their combinations."""

import hashlib
import pickle
import random
import tracemalloc
from collections import Counter
from dataclasses import dataclass, replace
from itertools import islice

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from mmengine.dataset import DefaultSampler
from torch.utils.data import ConcatDataset, DataLoader, DistributedSampler

from mmbatch import DistributedBalancedSampler, MultiScaleSampler, MultiSourceSampler

SOURCE_OPTIONS = {
    'by size': {},
    'ratio': {'source_ratio': [0.6, 0.3, 0.1]},
    'ratio schedule': {'source_ratio': {0: [1, 0, 2], '2': [1, 5, 1]}},
    'temperature': {'temperature': {0: 3, 1: 1.5}},
    'in order': {'source_ratio': [3, 1, 1], 'shuffle': False},
    'single source': {'source_ratio': [3, 2, 1], 'single_source': True},
    'repeats': {'source_ratio': [3, 2, 1], 'num_repeats': 3},
    'ratio and balance': {'source_ratio': [3, 1, 1], 'balance': {0: 0, 1: 0.5, 3: 1}},
    'all at once': {'temperature': 2, 'balance': 0.5, 'single_source': True, 'num_repeats': 2},
}
BALANCE_OPTIONS = {
    'equal classes': {},
    'square root': {'balance': 0.5},
    'balanced in order': {'balance': {0: 0.3, 2: 1}, 'shuffle': False},
    'repeat factor': {'balance': 'repeat_factor', 'repeat_threshold': 0.5},
}
GROUPED_OPTIONS = {
    'ratio, grouped': {'source_ratio': [3, 2, 1], 'group_by_aspect': True},
    'square root, grouped': {'balance': 0.5, 'group_by_aspect': True},
}
ONE_SOURCE = [*BALANCE_OPTIONS, 'square root, grouped']
SCALE_OPTIONS = {
    'no scales': None,
    'scales': {},
    'pixel budget': {'fix_bs': False},
    'grouped': {'group_by_aspect': True},
    'budget, grouped, progressive': {
        'fix_bs': False,
        'group_by_aspect': True,
        'progressive': {0: (32, 48), 2: (48, 64)},
    },
}
OURS = [(inner, outer) for inner in SOURCE_OPTIONS | BALANCE_OPTIONS for outer in SCALE_OPTIONS]
OURS += [(inner, 'no scales') for inner in GROUPED_OPTIONS]
FOREIGN = [('foreign', outer) for outer in SCALE_OPTIONS if outer != 'no scales']
FIXED_SIZE = [kind for kind in OURS if 'budget' not in kind[1]]


@dataclass(frozen=True)
class Setup:
    sizes: tuple = (90, 31, 7)
    batch_size: int = 5
    world_size: int = 2
    seed: int = 0

    @property
    def labels(self):
        return [(i * i + i // 7) % 11 // 3 for i in range(sum(self.sizes))]

    @property
    def sources(self):
        return np.repeat(range(3), self.sizes).tolist()

    def build(self, kind, rank=0):
        inner, outer = kind
        dataset = ConcatDataset([range(size) for size in self.sizes])
        shared = {'num_replicas': self.world_size, 'rank': rank, 'seed': self.seed}
        ratios = [0.4 + i * 37 % 23 / 10 for i in range(len(dataset))]
        ours = {'batch_size': self.batch_size, 'labels': self.labels, **shared}
        ours |= (SOURCE_OPTIONS | BALANCE_OPTIONS | GROUPED_OPTIONS).get(inner, {})
        if inner == 'foreign':
            sampler = DistributedSampler(dataset, **shared)
        elif inner in ONE_SOURCE:
            sampler = DistributedBalancedSampler(dataset, **ours, aspect_ratios=ratios)
        else:
            sampler = MultiSourceSampler(dataset, **ours, aspect_ratios=ratios)
        if SCALE_OPTIONS[outer] is None:
            return sampler
        scales = [48, 32, 64]
        return MultiScaleSampler(
            sampler, self.batch_size, scales, aspect_ratios=ratios, **SCALE_OPTIONS[outer]
        )

    def ranks(self, kind):
        return [self.build(kind, rank) for rank in range(self.world_size)]


SETUPS = st.builds(
    Setup,
    st.tuples(st.integers(1, 4) | st.integers(1, 200), st.integers(1, 30), st.integers(1, 8)),
    st.integers(1, 9),
    st.sampled_from([1, 2, 3, 4, 8]),
    st.integers(0, 2**32),
)
few = settings(max_examples=6)


def over(kinds):
    return pytest.mark.parametrize('kind', kinds, ids='+'.join)


def one_pass(sampler):
    """A pass as (indices, scale) for each step."""
    items = list(sampler)
    if isinstance(sampler, MultiScaleSampler):
        return [(list(batch), batch.scale) for batch in items]
    size = sampler.batch_size
    return [(items[i : i + size], None) for i in range(0, len(items), size)]


def global_pass(ranks):
    """A pass as (the sorted global batch, the ranks' scales) for each step."""
    return [
        (sorted(index for indices, _ in step for index in indices), {scale for _, scale in step})
        for step in zip(*map(one_pass, ranks), strict=True)
    ]


@over(OURS + FOREIGN)
@few
@given(SETUPS)
def test_len_is_what_every_rank_yields_in_every_epoch(kind, setup):
    ranks = setup.ranks(kind)
    for _ in range(3):
        passes = [list(sampler) for sampler in ranks]
        assert (
            {len(items) for items in passes}
            == {len(sampler) for sampler in ranks}
            == {len(ranks[0])}
        )
        if kind[1] != 'no scales':
            for step in zip(*passes, strict=True):
                assert len({(len(batch), batch.scale[1]) for batch in step}) == 1
                assert kind[0] == 'foreign' or len({batch.scale for batch in step}) == 1


@over(OURS + FOREIGN)
@few
@given(SETUPS, st.integers(0, 10**6))
def test_any_step_is_a_function_of_seed_and_epoch_alone(kind, setup, step):
    walked, jumped = setup.build(kind), setup.build(kind)
    passes = [one_pass(walked) for _ in range(5)]
    for epoch in (4, 1, 1, 3, 0):
        jumped.set_epoch(epoch)
        assert one_pass(jumped) == passes[epoch]
    step %= len(passes[3])
    rest = [(list(batch), batch.scale) for batch in setup.build(kind).batches(3, step)]
    assert rest == passes[3][step:]


@over(OURS + FOREIGN)
def test_global_random_state_is_neither_read_nor_changed(kind):
    def states():
        return random.getstate(), np.random.get_state()[1].tolist(), torch.get_rng_state().tolist()

    results = []
    for seed in (1, 2):
        for seed_with in (random.seed, np.random.seed, torch.manual_seed):
            seed_with(seed)
        before = states()
        results.append(one_pass(Setup().build(kind)))
        assert states() == before
    assert results[0] == results[1]


@over(OURS + FOREIGN)
def test_a_pass_begins_at_its_first_item_and_the_next_is_the_next_epoch(kind):
    sampler, reference = Setup().build(kind), Setup().build(kind)
    expected = [list(reference) for _ in range(3)]
    iter(sampler)
    assert list(sampler) == expected[0] != expected[1]
    assert next(iter(sampler)) == expected[1][0]
    assert (list(sampler), sampler.epoch) == (expected[2], 2)


@over(OURS + FOREIGN)
@few
@given(SETUPS, st.integers(0, 10**6))
def test_a_saved_position_goes_on_at_the_next_item(kind, setup, taken):
    sampler = setup.build(kind)
    sampler.set_epoch(2)
    items = iter(sampler)
    list(islice(items, taken % len(sampler)))
    state = sampler.state_dict()
    restored = replace(setup, seed=setup.seed + 1).build(kind)
    restored.load_state_dict(state)
    restored.set_epoch(2)
    restored = pickle.loads(pickle.dumps(restored))
    assert restored.state_dict() == state
    assert list(restored) == list(items)
    assert one_pass(restored) == one_pass(sampler)


@over(FIXED_SIZE)
@few
@given(SETUPS)
def test_ranks_split_one_global_batch(kind, setup):
    alone = replace(setup, world_size=1, batch_size=setup.batch_size * setup.world_size)
    many, one = setup.ranks(kind), alone.ranks(kind)
    for _ in range(3):
        assert global_pass(many) == global_pass(one)


@over([kind for kind in OURS if kind[0] not in ('repeats', 'all at once', 'repeat factor')])
@few
@given(SETUPS)
def test_nothing_repeats_while_something_in_its_pool_waits(kind, setup):
    by_class = kind[0] in ONE_SOURCE or 'balance' in kind[0]
    sources = [0] * len(setup.labels) if kind[0] in ONE_SOURCE else setup.sources
    pools = [
        (source, by_class and label) for source, label in zip(sources, setup.labels, strict=True)
    ]
    ranks, drawn = setup.ranks(kind), Counter()
    for _ in range(5):
        drawn.update(index for batch, _ in global_pass(ranks) for index in batch)
        for pool in set(pools):
            counts = [drawn[index] for index, own in enumerate(pools) if own == pool]
            assert max(counts) - min(counts) <= 1


def test_each_pass_and_each_equal_pool_has_an_order_of_its_own():
    dataset = ConcatDataset([range(40), range(40)])
    sampler = MultiSourceSampler(dataset, 2, [1, 1], seed=0)
    passes = [np.sort(np.reshape(list(sampler), (-1, 2))) % 40 for _ in range(3)]
    assert len({tuple(order) for steps in passes for order in steps.T}) == 6


def test_neighbouring_seeds_do_not_replay_each_other():
    def order(seed, epoch):
        return tuple(next(MultiSourceSampler(range(50), 50, seed=seed).batches(epoch)))

    assert len({order(seed, epoch) for seed in range(4) for epoch in range(4)}) == 16


@pytest.mark.parametrize('scaled', [False, True])
def test_any_batch_of_trillions_of_samples_needs_little_memory(scaled):
    tracemalloc.start()
    sampler = MultiSourceSampler(ConcatDataset([range(2**42), range(2**33)]), 8, [2, 1], seed=0)
    if scaled:
        sampler = MultiScaleSampler(sampler, 8, [32, 64], fix_bs=False)
    batches = list(islice(sampler.batches(1000, sampler.steps - 50), 100))
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    indices = [index for batch in batches for index in batch]
    assert len(batches) == 50 and len(set(indices)) == len(indices)
    assert 2**42 < max(indices) < 2**42 + 2**33
    assert peak < 20e6


@over([('ratio', 'no scales'), ('square root', 'no scales'), ('ratio and balance', 'pixel budget')])
@pytest.mark.parametrize('workers', [0, 2])
def test_works_in_plain_and_stateful_loaders(kind, workers):
    def loader(loader_type):
        sampler = Setup().build(kind)
        how = (
            {'batch_sampler': sampler}
            if kind[1] != 'no scales'
            else {'sampler': sampler, 'batch_size': 5}
        )
        return loader_type(range(128), num_workers=workers, collate_fn=list, **how)

    reference = Setup().build(kind)
    epochs = [[indices for indices, _ in one_pass(reference)] for _ in range(3)]
    plain = loader(DataLoader)
    assert [list(plain), list(plain)] == epochs[:2]

    stateful = pytest.importorskip('torchdata.stateful_dataloader').StatefulDataLoader
    first, second, third = (loader(stateful) for _ in range(3))
    list(first)
    third.load_state_dict(first.state_dict())
    assert list(third) == epochs[1]
    batches = iter(first)
    assert [next(batches), next(batches)] == epochs[1][:2]
    second.load_state_dict(first.state_dict())
    assert [list(second), list(second)] == [epochs[1][2:], epochs[2]]


def test_set_epoch_on_the_wrapped_sampler_reaches_the_batch_sampler():
    for make in (
        lambda: DefaultSampler(range(40), seed=0),
        lambda: MultiSourceSampler(range(40), 4, seed=0),
    ):
        hooked, direct = (MultiScaleSampler(make(), 4, [32, 64]) for _ in range(2))
        for epoch in (3, 3, 4, 0):
            hooked.sampler.set_epoch(epoch)
            direct.set_epoch(epoch)
            assert one_pass(hooked) == one_pass(direct)


def test_a_state_of_another_plan_is_refused_with_what_changed():
    state = Setup().build(('ratio', 'no scales')).state_dict()
    with pytest.raises(
        ValueError, match=r'global batch size: was 10, is now 12(.|\n)*set_epoch\(1\)'
    ):
        Setup(batch_size=6).build(('ratio', 'no scales')).load_state_dict(state)
    with pytest.raises(ValueError, match='version 2.*Upgrade'):
        Setup().build(('ratio', 'no scales')).load_state_dict(state | {'version': 2})


# Checkpoints rely on these. Another result needs a new PLAN_VERSION and a way to resume old runs.
GOLDEN = {
    'by size': '0226550eb3bc0739',
    'ratio': '71b5409388050002',
    'ratio schedule': '389dc9de8fd72c55',
    'temperature': '0369ac6e6b1efc9f',
    'in order': 'ad591ba5776f436d',
    'single source': 'bd6d3741fa499cdb',
    'repeats': 'e45290701e8838cb',
    'ratio and balance': '603917ca48bb5a19',
    'all at once': '1f4dbc5e1389c4e6',
    'equal classes': 'fa87dc3a735abd33',
    'square root': 'bf41e8748a2493ff',
    'balanced in order': '1d01aad084ad6a9d',
    'repeat factor': '283a4edc87de3e71',
    'ratio, grouped': 'db137e9dedefb851',
    'square root, grouped': '05ccfb5c64cd0028',
}


def golden_digest(inner):
    small, large = Setup(seed=1), Setup((30_000, 5_000, 70), 50, 3, 2**40)
    hashed = hashlib.sha256()
    for setup in (small, large):
        for outer in ['no scales'] if inner in GROUPED_OPTIONS else SCALE_OPTIONS:
            sampler = setup.build((inner, outer), rank=1)
            for batch in (*sampler.batches(0), *sampler.batches(3)):
                keys = batch.scale, batch.key, batch.step_key, batch.places.tolist()
                hashed.update(repr((batch, keys)).encode())
    return hashed.hexdigest()[:16]


@pytest.mark.parametrize('inner', SOURCE_OPTIONS | BALANCE_OPTIONS | GROUPED_OPTIONS)
def test_batches_are_the_same_in_every_release_and_environment(inner):
    assert golden_digest(inner) == GOLDEN[inner]
