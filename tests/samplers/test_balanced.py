from collections import Counter
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from mmengine import DefaultScope
from mmengine.dataset import ClassBalancedDataset, ConcatDataset, RepeatDataset
from mmengine.runner import Runner
from torch.utils import data

from mmbatch import DistributedBalancedSampler, MultiScaleSampler, MultiSourceSampler
from tests.harness.toys import Items


def balanced(labels, **options):
    return DistributedBalancedSampler(range(len(labels)), labels=labels, **{'seed': 0, **options})


def assert_rounded_shares(drawn, weights):
    shares = weights / weights.sum() * drawn.sum()
    assert (np.floor(shares + 1e-9) <= drawn).all() and (drawn <= np.ceil(shares - 1e-9)).all()


@given(
    st.lists(st.integers(1, 60), min_size=1, max_size=9),
    st.sampled_from([0.1, 0.5, 1]),
    st.sampled_from([1, 2, 3, 4, 8]),
    st.none() | st.integers(1, 9),
    st.booleans(),
)
def test_each_class_gets_its_share_of_every_epoch(counts, balance, ranks, batch_size, shuffle):
    labels = np.repeat(range(len(counts)), counts)
    options = {
        'balance': balance,
        'num_replicas': ranks,
        'batch_size': batch_size,
        'shuffle': shuffle,
    }
    samplers = [balanced(labels, rank=rank, **options) for rank in range(ranks)]
    for _ in range(4):
        drawn = np.bincount(
            labels[[i for sampler in samplers for i in sampler]], minlength=len(counts)
        )
        assert_rounded_shares(drawn, np.array(counts) ** (1.0 - balance))


@given(st.sampled_from([0.3, 1]), st.integers(1, 9), st.booleans())
def test_classes_get_their_shares_inside_each_source_at_any_batch_size(balance, batch_size, fix_bs):
    counts = np.array([[40, 9, 1], [2, 20, 5]])
    pools = np.repeat(range(6), counts.ravel())
    dataset = data.ConcatDataset([range(50), range(27)])
    inner = MultiSourceSampler(
        dataset, batch_size, [5, 2], seed=0, balance=balance, labels=pools % 3
    )
    sampler = MultiScaleSampler(
        inner, batch_size, [32, 48, 64], fix_bs, progressive={0: (0, 48), 2: (0, 64)}
    )
    for _ in range(4):
        drawn = np.bincount(pools[[i for batch in sampler for i in batch]], minlength=6).reshape(
            2, 3
        )
        for source in (0, 1):
            assert_rounded_shares(drawn[source], counts[source] ** (1.0 - balance))


def test_shares_below_one_draw_an_epoch_are_met_over_time():
    sampler = balanced(list(range(50)), batch_size=7, epoch_size=7)
    drawn = np.bincount([index for _ in range(500) for index in sampler])
    assert np.abs(drawn - 70).max() <= 5


@pytest.mark.parametrize(('classes', 'ranks'), [(5, 1), (5, 3), (300, 2)])
def test_at_full_balance_each_default_batch_is_a_new_shuffle_of_all_classes(classes, ranks):
    labels = np.repeat(range(classes), [90] + [3] * (classes - 1))
    sampler = balanced(labels, num_replicas=ranks, rank=ranks - 1)
    assert len(sampler) == -(-len(labels) // (classes * ranks)) * classes
    rounds = labels[list(sampler)].reshape(-1, classes)
    assert (np.sort(rounds) == np.arange(classes)).all()
    assert len(np.unique(rounds, axis=0)) > 1


def test_without_shuffling_each_class_is_walked_in_order():
    labels = [0, 0, 0, 0, 1]
    assert list(balanced(labels, shuffle=False, epoch_size=10)) == [0, 4, 1, 4, 2, 4, 3, 4, 0, 4]
    assert list(balanced(labels, shuffle=False, balance=0.5, batch_size=1, epoch_size=6)) == [
        0,
        4,
        1,
        2,
        4,
        3,
    ]


@pytest.mark.parametrize('name', ['imagenet_lt_train', 'places_lt_train', 'lvis_v1_train_image'])
@pytest.mark.parametrize('balance', [0.5, 1])
def test_real_long_tails_get_their_shares(real_data, name, balance):
    counts = np.load(real_data / 'long-tail' / f'{name}_counts.npy').astype(int)
    labels = np.random.default_rng(0).permutation(np.repeat(range(len(counts)), counts))
    options = {'balance': balance, 'batch_size': 64, 'num_replicas': 3}
    indices = [index for rank in range(3) for index in balanced(labels, rank=rank, **options)]
    assert_rounded_shares(np.bincount(labels[indices]), counts ** (1.0 - balance))


class Detections(Items):
    def get_cat_ids(self, index):
        return self.fields['classes'][index]


def test_repeat_factors_equal_mmengines_on_the_counts_of_lvis(real_data):
    counts = np.load(real_data / 'long-tail' / 'lvis_v1_train_image_counts.npy').astype(int)
    rng, classes = np.random.default_rng(0), [[] for _ in range(100_170)]
    for label, count in enumerate(counts):
        for image in rng.choice(len(classes), count, replace=False).tolist():
            classes[image] += [label, label]
    dataset = type(
        'Lvis', (), {'__len__': lambda _: len(classes), 'get_cat_ids': lambda _, i: classes[i]}
    )()
    expected = ClassBalancedDataset._get_repeat_factors(
        SimpleNamespace(dataset=dataset), dataset, 0.001
    )
    sampler = DistributedBalancedSampler(dataset, batch_size=16, balance='repeat_factor', seed=0)
    np.testing.assert_allclose(
        sampler.shares.classes[0].repeat_factors(0.001), expected, rtol=1e-12
    )
    assert max(expected) > 5
    for _ in range(2):
        assert_rounded_shares(
            np.bincount(list(sampler), minlength=len(classes)), np.array(expected)
        )


def test_a_sample_is_in_each_of_its_classes_and_unlabelled_ones_form_a_pool():
    dataset = Detections(5, fields={'classes': [[7, 7, 900], [7], [], [7], []]})
    drawn = Counter(DistributedBalancedSampler(dataset, epoch_size=18, seed=0))
    assert drawn == {0: 2 + 6, 1: 2, 3: 2, 2: 3, 4: 3}


def test_a_config_alone_chooses_it_under_mmpretrains_scope():
    pytest.importorskip('mmpretrain')
    labels = [0] * 90 + [1] * 9 + [2]
    with DefaultScope.overwrite_default_scope('mmpretrain'):
        sampler = dict(type='mmbatch.DistributedBalancedSampler')
        dataset = dict(type='Items', size=100, fields={'gt_label': labels})
        loader = Runner.build_dataloader(
            dict(batch_size=10, dataset=dataset, sampler=sampler), seed=0
        )
    assert loader.sampler.batch_size == 10
    counts = Counter(label for batch in loader for label in batch['gt_label'])
    assert sorted(counts.values()) == [33, 33, 34]


def test_labels_may_name_a_field_of_the_data_list():
    dataset = Items(4, fields={'camera': ['a', 'a', 'a', 'b'], 'gt_label': [0, 1, 1, 1]})
    assert Counter(DistributedBalancedSampler(dataset, labels='camera', epoch_size=6))[3] == 3


def offering(**members):
    return type('Offering', (), {'__len__': lambda _: 4, **members})()


LABELS = [5, 5, 5, 10**9]


@pytest.mark.parametrize(
    'dataset',
    [
        offering(get_labels=lambda _: ['cat', 'cat', 'cat', 'dög']),
        offering(get_gt_labels=lambda _: np.array(LABELS)),
        offering(targets=torch.tensor(LABELS)),
        offering(targets=list(torch.tensor(LABELS))),
        offering(targets=np.array([[-1.0], [-1.0], [-1.0], [2.0]])),
        offering(get_cat_ids=lambda _, i: [LABELS[i]]),
        Items(4, fields={'gt_label': LABELS}),
        ConcatDataset(
            [Items(2, fields={'gt_label': [5, 5]}), Items(2, fields={'gt_label': [5, [6]]})]
        ),
        data.Subset(RepeatDataset(Items(2, fields={'gt_label': [6, 5]}), 3), [1, 3, 5, 4]),
    ],
)
def test_labels_are_found_without_loading_a_sample(dataset):
    assert Counter(DistributedBalancedSampler(dataset, epoch_size=12)) == {0: 2, 1: 2, 2: 2, 3: 6}


@pytest.mark.parametrize(
    ('options', 'message'),
    [
        ({}, 'Items gives none. Pass labels='),
        ({'labels': [0, 1]}, 'labels for 2 samples, but the dataset has 3'),
        ({'labels': [0.5, 1, 2]}, 'whole numbers or strings'),
        ({'labels': 3}, 'must give a list'),
        ({'labels': 'camera'}, r"those of Items are \['id', 'img_path'"),
        ({'labels': np.eye(3)}, 'one-hot'),
        ({'labels': [0, 1, 2], 'balance': 2}, 'from 0 to 1'),
        ({'labels': [0, 1, 2], 'balance': 'sqrt'}, "'repeat_factor'"),
    ],
)
def test_a_mistake_is_named_when_the_sampler_is_built(options, message):
    with pytest.raises(ValueError, match=message):
        DistributedBalancedSampler(Items(3), **options)
