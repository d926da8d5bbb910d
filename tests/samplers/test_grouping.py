"""Aspect grouping with no resize. The contract's tests cover it too."""

from collections import Counter

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from torch.utils.data import ConcatDataset

from benchmarks import det_padding
from mmbatch import MultiScaleSampler, MultiSourceSampler
from mmbatch.errors import InputError


def batches(sampler, epoch=0):
    return np.array(list(sampler.batches(epoch)))


@settings(max_examples=12)
@given(st.integers(0, 99), st.integers(1, 6), st.integers(1, 3), st.sampled_from([0, 0.5, 1]))
def test_grouping_keeps_each_batchs_quotas_and_the_epochs_draws(seed, size, ranks, balance):
    rng, dataset = np.random.default_rng(seed), ConcatDataset([range(300), range(20)])
    options = dict(labels=rng.integers(0, 4, 320), aspect_ratios=rng.uniform(0.2, 5, 320))
    options.update(balance=balance, seed=seed, num_replicas=ranks)

    def on_ranks(**more):
        samplers = (
            MultiSourceSampler(dataset, size, [5, 2], rank=rank, **options, **more)
            for rank in range(ranks)
        )
        return np.array(list(map(batches, samplers)))

    plain, grouped = on_ranks(), on_ranks(group_by_aspect=True)
    assert np.array_equal(grouped >= 300, plain >= 300)
    assert Counter(grouped.ravel()) == Counter(plain.ravel())


def test_in_64_steps_one_batch_at_most_has_both_tall_and_wide_images():
    ratios = np.random.default_rng(0).choice([0.75, 0.99, 1, 1.5], 64 * 8 * 5)
    sampler = MultiSourceSampler(ratios, 8, seed=0, group_by_aspect=True, aspect_ratios=ratios)
    tall = (ratios[batches(sampler)] < 1).sum(axis=1).reshape(5, 64)
    assert ((tall % 8 > 0).sum(axis=1) <= 1).all()
    assert (np.diff(tall) != 0).mean() > 0.3, 'Tall and wide batches take turns.'


def test_the_copies_of_a_small_sources_images_are_not_sorted_into_one_batch():
    ratios = np.geomspace(1, 1.4, 8)
    options = dict(epoch_size=512, group_by_aspect=True, aspect_ratios=ratios)
    sampler = MultiSourceSampler(ratios, 4, seed=0, **options)
    assert np.mean([len(set(batch)) for batch in batches(sampler)]) > 3


def test_a_state_is_refused_once_grouping_is_turned_on():
    grouped = MultiSourceSampler(range(2), 2, seed=0, group_by_aspect=True, aspect_ratios=[1, 2])
    with pytest.raises(InputError, match='aspect ratios: was None'):
        grouped.load_state_dict(MultiSourceSampler(range(2), 2, seed=0).state_dict())
    with pytest.raises(InputError, match='Move group_by_aspect=True to MultiScaleSampler'):
        MultiScaleSampler(grouped, 2, [32])


@pytest.mark.parametrize('recipe', [det_padding.soft_teacher, det_padding.mask_rcnn])
def test_coco_is_padded_no_more_than_under_mmdets_samplers(recipe, real_data):
    pytest.importorskip('mmdet')
    theirs, ours = recipe(det_padding.coco_sizes(real_data)[:15_000])
    assert ours <= theirs
