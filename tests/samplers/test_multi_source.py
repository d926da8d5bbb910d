import math
from collections import Counter
from fractions import Fraction

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from mmengine.dataset import ClassBalancedDataset, ConcatDataset, RepeatDataset
from mmengine.runner import Runner
from torch.utils import data

from mmbatch import MultiSourceSampler
from tests.harness.toys import Items


def joined(*sizes):
    return data.ConcatDataset([range(size) for size in sizes])


def combined(parts, **options):
    datasets = pytest.importorskip('mmpose.datasets')
    from mmengine import DefaultScope

    with DefaultScope.overwrite_default_scope('mmpose'):
        skeleton = {'from_file': 'configs/_base_/datasets/coco.py'}
        return datasets.CombinedDataset(skeleton, parts, **options)


def quotas(sampler, sizes, epochs=1):
    """(steps, sources): how many of each source every batch holds."""
    indices = np.reshape([list(sampler) for _ in range(epochs)], (-1, sampler.batch_size))
    sources = np.searchsorted(np.cumsum(sizes), indices, side='right')
    return np.stack([(sources == source).sum(axis=1) for source in range(len(sizes))], axis=1)


RATIOS = st.lists(st.integers(0, 12), min_size=1, max_size=5).filter(any)


@given(
    RATIOS, st.integers(1, 20), st.sampled_from([1, 2, 3, 4, 8]), st.booleans(), st.integers(0, 99)
)
def test_every_rank_gets_its_share_rounded_and_the_total_is_unbiased(
    ratio, size, ranks, shuffle, seed
):
    sizes = [50 + 7 * source for source in range(len(ratio))]
    options = {'epoch_size': 500 * size * ranks, 'num_replicas': ranks, 'seed': seed}
    counts = np.array(
        [
            quotas(
                MultiSourceSampler(joined(*sizes), size, ratio, shuffle, rank=rank, **options),
                sizes,
                2,
            )
            for rank in range(ranks)
        ]
    )
    for source, part in enumerate(ratio):
        share = Fraction(part * size, sum(ratio))
        assert set(counts[..., source].ravel().tolist()) <= {math.floor(share), math.ceil(share)}
        error = np.cumsum([0, *(counts[..., source].sum(axis=0) - float(share * ranks))])
        assert np.ptp(error) <= 5


@pytest.mark.parametrize(
    ('ratio', 'size'),
    [([0.5, 0.3, 0.2], 2), ([10, 1, 1], 4), ([1, 0, 1], 4), ([9, 1, 0], 4), ([0.6, 0.3, 0.1], 16)],
)
def test_small_shares_are_met_over_time_and_a_share_of_0_never(ratio, size):
    counts = quotas(MultiSourceSampler(joined(10, 10, 10), size, ratio, seed=0), [10] * 3, 60)
    expected = np.array(ratio) / sum(ratio) * counts.sum()
    assert np.abs(counts.sum(axis=0) - expected).max() <= 5
    assert not counts[:, expected == 0].any()


def test_a_tiny_source_is_used_up_before_it_repeats():
    batches = np.reshape(list(MultiSourceSampler(joined(1000, 7), 8, [3, 1], seed=0)), (-1, 8))
    assert ((batches >= 1000).sum(axis=1) == 2).all()
    for steps in range(1, 30):
        counts = np.bincount(batches[:steps].ravel(), minlength=1007)[1000:]
        assert np.ptp(counts) <= 1


def test_a_rare_source_reaches_every_rank_and_every_position():
    for rank in range(4):
        sampler = MultiSourceSampler(joined(5000, 50), 2, [7, 1], seed=0, num_replicas=4, rank=rank)
        rare = np.reshape(list(sampler), (-1, 2)) >= 5000
        assert np.allclose(rare.mean(axis=0), 1 / 8, atol=0.04)


def test_a_repeated_part_of_a_combined_dataset_counts_at_its_repeated_size():
    repeated = dict(type='RepeatDataset', times=4, dataset=dict(type='Items', size=3))
    sampler = MultiSourceSampler(
        combined([repeated, dict(type='Items', size=5)]), 4, [1, 1], seed=0
    )
    assert sampler.shares.layout.sizes.tolist() == [12, 5]
    assert (quotas(sampler, [12, 5], 4) == 2).all()


def test_sample_ratio_factor_sets_the_sizes_of_the_sources():
    parts = [dict(type='Items', size=12), dict(type='Items', size=40, first=1000)]
    dataset = combined(parts, sample_ratio_factor=[1, 0.1])
    ids = [dataset[index]['id'] for index in MultiSourceSampler(dataset, 4, seed=0)]
    assert (np.reshape(ids, (4, 4)) >= 1000).sum(axis=1).tolist() == [1] * 4
    with pytest.raises(ValueError, match='Remove sample_ratio_factor'):
        MultiSourceSampler(dataset, 4, balance=1)


class Tagged(ConcatDataset):
    def get_cat_ids(self, index):
        return [int(self.get_data_info(index)['id'] % 5 == 0)]


BOTH = dict(
    type=Tagged, datasets=[dict(type='Items', size=9), dict(type='Items', size=4, first=1000)]
)


@pytest.mark.parametrize(
    'make',
    [
        lambda: RepeatDataset(BOTH, 3),
        lambda: RepeatDataset(dict(type='RepeatDataset', dataset=BOTH, times=2), 2),
        lambda: data.Subset(RepeatDataset(BOTH, 2), [23, 0, 13, 1, 5, 21, 10]),
        lambda: RepeatDataset(dict(type=ClassBalancedDataset, dataset=BOTH, oversample_thr=0.9), 2),
    ],
)
def test_sources_are_found_under_wrappers(make):
    dataset = make()
    sampler = MultiSourceSampler(dataset, 4, [1, 3], seed=0, epoch_size=400)
    indices = list(sampler)
    second = np.reshape([dataset[index]['id'] >= 1000 for index in indices], (-1, 4))
    assert (second.sum(axis=1) == 3).all()
    assert set(indices) == set(range(len(dataset)))


@pytest.mark.parametrize(
    ('options', 'shares'),
    [({}, [0.9, 0.1]), ({'temperature': 2}, [0.75, 0.25]), ({'temperature': 1e-4}, [1, 0])],
)
def test_shares_follow_size_and_temperature(options, shares):
    counts = quotas(MultiSourceSampler(joined(900, 100), 20, seed=0, **options), [900, 100])
    assert (counts == np.multiply(shares, 20)).all()


def test_a_schedule_holds_each_value_until_the_next_key():
    sampler = MultiSourceSampler(joined(8, 8), 4, {'2': [0, 1], 0: [3, 1], 3: [1, 1]}, seed=0)
    assert quotas(sampler, [8, 8], 5)[::4].tolist() == [[3, 1], [3, 1], [0, 4], [2, 2], [2, 2]]


def test_without_shuffling_sources_come_in_order():
    sampler = MultiSourceSampler(joined(5, 3), 4, [3, 1], shuffle=False)
    assert [list(sampler), list(sampler)] == [[0, 1, 2, 5, 3, 4, 0, 6], [1, 2, 3, 7, 4, 0, 1, 5]]


@pytest.mark.parametrize(
    ('options', 'steps'),
    [({}, 4), ({'round_up': False}, 3), ({'epoch_size': 61}, 11), ({'num_repeats': 4}, 4)],
)
def test_an_epochs_steps(options, steps):
    assert (
        len(MultiSourceSampler(range(20), 3, seed=0, num_replicas=2, rank=0, **options))
        == steps * 3
    )


def test_single_source_batches_agree_across_ranks_and_share_out_the_steps():
    options = {'single_source': True, 'num_replicas': 3, 'seed': 0, 'epoch_size': 12_000}
    ranks = [
        MultiSourceSampler(joined(9, 9, 9), 4, [6, 3, 1], rank=rank, **options) for rank in range(3)
    ]
    counts = np.array([quotas(sampler, [9] * 3) for sampler in ranks])
    assert (counts == counts[0]).all() and (counts[0].max(axis=1) == 4).all()
    assert np.abs(counts[0].sum(axis=0) / 4 - [600, 300, 100]).max() <= 5


def test_repeats_share_a_global_batch_and_the_cut_falls_on_any_source():
    options = {'num_repeats': 3, 'num_replicas': 2, 'seed': 0}
    ranks = [
        MultiSourceSampler(joined(2000, 2000), 5, [1, 1], rank=rank, **options) for rank in (0, 1)
    ]
    batches = np.hstack([np.reshape(list(sampler), (-1, 5)) for sampler in ranks])
    for batch in batches.tolist():
        assert sorted(Counter(batch).values()) == [1, 3, 3, 3]
        assert sum(index < 2000 for index in set(batch)) == 2
    assert (batches < 2000).mean() == pytest.approx(0.5, abs=0.02)
    assert len(set(batches.ravel().tolist())) == 4 * len(batches)


def _draw_in_a_rank(rank, folder):
    torch.distributed.init_process_group('gloo', f'file://{folder}/group', rank=rank, world_size=2)
    np.random.seed(rank)
    torch.manual_seed(rank)
    np.save(folder / f'{rank}.npy', list(MultiSourceSampler(range(12), 3)))


def test_gloo_ranks_with_no_seed_agree_on_one(tmp_path):
    torch.multiprocessing.start_processes(_draw_in_a_rank, (tmp_path,), 2, start_method='fork')
    assert sorted(index for rank in (0, 1) for index in np.load(tmp_path / f'{rank}.npy')) == list(
        range(12)
    )


def test_with_no_seed_two_samplers_differ():
    assert list(MultiSourceSampler(range(99), 3)) != list(MultiSourceSampler(range(99), 3))


@pytest.mark.parametrize(
    ('sizes', 'options', 'message'),
    [
        ((5, 5), {'source_ratio': [1, 1, 1]}, r'3 values, but the dataset has 2 sources'),
        ((5, 5), {'source_ratio': '3:1'}, r'list of numbers, such as \[3, 1\]'),
        ((5, 5), {'source_ratio': [1, -1]}, 'at least 0, but got -1'),
        ((5, 5), {'source_ratio': [1, float('nan')]}, 'finite'),
        ((5, 5), {'source_ratio': [0, 0]}, 'draws nothing'),
        ((5, 5), {'source_ratio': {1: [1, 1]}}, 'start at epoch 0'),
        ((5, 5), {'source_ratio': {0: [1, 1], '0': [1, 2]}}, 'epoch 0 twice'),
        ((5, 5), {'source_ratio': [1, 1], 'temperature': 2}, 'Give one of them'),
        ((5, 5), {'temperature': 0}, 'above 0'),
        ((5, 0), {'source_ratio': {0: [1, 0], 9: [1, 1]}}, 'Source 1, range, is empty'),
        ((0, 0), {}, 'is empty'),
        ((1, 2), {'round_up': False}, 'no whole batch'),
        ((5, 5), {'batch_size': 0}, 'batch_size must be'),
        ((5, 5), {'batch_size': 4.0}, 'whole number'),
        ((5, 5), {'shuffle': 'no'}, 'True or False'),
        ((5, 5), {'num_replicas': 2, 'rank': 0}, 'Pass seed='),
        ((5, 5), {'num_replicas': 2, 'rank': 2, 'seed': 0}, 'rank must be from 0 to 1'),
        ((5, 5), {'num_replicas': 2, 'seed': 0}, 'Pass rank='),
        ((2**49, 5), {}, "dataset's length must be"),
    ],
)
def test_a_mistake_is_named_when_the_sampler_is_built(sizes, options, message):
    with pytest.raises(ValueError, match=message):
        MultiSourceSampler(joined(*sizes), **{'batch_size': 4, **options})


def test_an_empty_source_with_no_share_is_allowed():
    assert sorted(MultiSourceSampler(joined(0, 4, 0), 4, [0, 1, 0])) == [0, 1, 2, 3]


def test_num_batch_per_epoch_is_refused_as_it_would_hide_most_of_the_data():
    sampler = dict(type='mmbatch.MultiSourceSampler', batch_size=2)
    with pytest.raises(ValueError, match='epoch_size='):
        Runner.build_dataloader(
            dict(dataset=Items(9), batch_size=2, sampler=sampler, num_batch_per_epoch=2)
        )
