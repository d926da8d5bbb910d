from collections import Counter

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from mmengine.dataset import DefaultSampler, InfiniteSampler
from torch.utils.data import ConcatDataset, DistributedSampler

from mmbatch import MultiScaleSampler, MultiSourceSampler
from tests.harness.toys import Items


def on_ranks(dataset, batch_size, scales, ranks=1, ratio=None, **options):
    inner = [
        MultiSourceSampler(dataset, batch_size, ratio, seed=0, num_replicas=ranks, rank=rank)
        for rank in range(ranks)
    ]
    return [MultiScaleSampler(sampler, batch_size, scales, **options) for sampler in inner]


def shaped(sizes):
    widths, heights = zip(*sizes, strict=True)
    return Items(len(sizes), fields={'width': widths, 'height': heights})


def test_a_pixel_budget_gives_every_rank_the_same_whole_rounds():
    samplers = on_ranks(range(101), 16, [32, 64, 128], 3, fix_bs=False)
    for _ in range(5):
        for sampler in samplers:
            steps = Counter((batch.scale, len(batch)) for batch in sampler)
            assert steps == {((32, 32), 16): 3, ((64, 64), 4): 3, ((128, 128), 1): 3}
            assert len(sampler) == 9


def test_batch_sizes_follow_the_rounded_scales():
    (sampler,) = on_ranks(range(99), 12, [(327, 47), (320, 48), (320, 64), 999], fix_bs=False)
    assert {b.scale: len(b) for b in sampler} == {
        (320, 32): 12,
        (320, 48): 8,
        (320, 64): 6,
        (992, 992): 1,
    }


def test_scales_take_even_turns_in_each_epoch_and_over_the_run():
    (sampler,) = on_ranks(range(28), 4, [32, 48, 64, 80, 96])
    total, orders = Counter({(side, side): 0 for side in range(32, 97, 16)}), set()
    for _ in range(12):
        order = tuple(batch.scale for batch in sampler)
        total.update(order)
        orders.add(order)
        assert sorted(Counter(order).values()) == [1, 1, 1, 2, 2]
        assert max(total.values()) - min(total.values()) <= 1
    assert len(orders) == 12


def test_with_a_fixed_batch_size_the_batches_are_the_wrapped_samplers():
    dataset = ConcatDataset([range(50), range(9)])
    (sampler,) = on_ranks(dataset, 6, [32, 64], ratio=[3, 2])
    assert sum(sampler, []) == list(MultiSourceSampler(dataset, 6, [3, 2], seed=0))


@given(st.integers(1, 20), st.sampled_from([1, 2, 3]), st.booleans())
def test_quotas_hold_at_every_batch_size(batch_size, ranks, grouped):
    dataset, ratios = ConcatDataset([range(900), range(30)]), [*np.linspace(0.5, 3, 900), *[1] * 30]
    options = {'fix_bs': False, 'group_by_aspect': grouped, 'aspect_ratios': ratios}
    error = 0
    for sampler in on_ranks(dataset, batch_size, [48, 32, 80], ranks, [7, 3], **options):
        errors = np.array(
            [sum(index >= 900 for index in batch) - 0.3 * len(batch) for batch in sampler]
        )
        assert np.abs(errors).max() < 1 - 1e-9
        error += errors
    assert np.ptp(np.cumsum(error)) <= 5 * 3


def test_progressive_limits_the_heights_and_keeps_the_steps():
    progressive = {0: (0, 32), '1': (32, 64), 3: (128, 128)}
    (sampler,) = on_ranks(range(200), 16, [32, 64, 128], fix_bs=False, progressive=progressive)
    epochs = [[batch.scale[1] for batch in sampler] for _ in range(4)]
    assert [set(heights) for heights in epochs] == [{32}, {32, 64}, {32, 64}, {128}]
    assert {len(heights) for heights in epochs} == {30}
    assert sampler.mean_batch_size(4) == (16 + 10 + 10 + 1) / 4


@given(st.integers(1, 3000), st.integers(1, 12), st.sampled_from([1, 3]), st.booleans())
def test_grouping_changes_where_samples_go_but_not_which(size, batch_size, ranks, fix_bs):
    ratios = np.random.default_rng(size).lognormal(0.5, 0.7, size)
    options = {'fix_bs': fix_bs, 'aspect_ratios': ratios}
    plain, grouped = (
        [
            list(sampler)
            for sampler in on_ranks(
                range(size),
                batch_size,
                [(160, 32), (160, 64)],
                ranks,
                group_by_aspect=flag,
                **options,
            )
        ]
        for flag in (False, True)
    )
    assert Counter(i for rank in plain for b in rank for i in b) == Counter(
        i for rank in grouped for b in rank for i in b
    )
    for planned, step in zip(plain[0], zip(*grouped, strict=True), strict=True):
        (width, height), (full_width, full_height) = step[0].scale, planned.scale
        wanted = min(-(-ratios[sum(step, [])].max() * full_height // 8) * 8, 240)
        if fix_bs or wanted <= full_width:
            assert (width, height) == (wanted, full_height)
        else:
            fitting = [
                (w, h)
                for w in range(8, 241, 8)
                for h in range(16, full_height + 1, 16)
                if w * h <= full_width * full_height
            ]
            shown = {(w, h): min(w / wanted, h / full_height) for w, h in fitting}
            assert shown[width, height] == max(shown.values())


def test_a_late_step_of_a_grouped_epoch_is_reached_directly():
    ratios = np.random.default_rng(0).lognormal(0, 0.5, 40_000)
    (sampler,) = on_ranks(range(40_000), 100, [64], group_by_aspect=True, aspect_ratios=ratios)
    whole = list(sampler)
    for step in (63, 64, 319, 320, 385, 399):
        assert list(sampler.batches(0, step)) == whole[step:]


def test_real_word_crops_need_little_padding_and_stay_shuffled(real_data):
    sizes = np.concatenate(
        [np.load(path) for path in sorted(real_data.glob('image-sizes/text_iiit5k_*'))]
    )
    ratios = sizes[:, 0] / sizes[:, 1]
    (sampler,) = on_ranks(
        range(len(sizes)), 64, [(320, 32)], group_by_aspect=True, aspect_ratios=ratios
    )
    first, second = list(sampler), list(sampler)
    filled = sum(np.minimum(ratios[batch] * 32, batch.scale[0]).sum() for batch in first)
    assert filled / sum(batch.scale[0] * 64 for batch in first) > 0.88
    assert np.mean([max(len({*a} & {*b}) for b in second) for a in first]) < 32
    assert abs(np.corrcoef(range(len(first)), [batch.scale[0] for batch in first])[0, 1]) < 0.4


@pytest.mark.parametrize('ranks', [1, 4])
def test_three_images_fill_one_batch_on_every_rank(ranks):
    for sampler in on_ranks(
        shaped([(30, 30), (90, 30), (30, 90)]), 8, [64], ranks, group_by_aspect=True
    ):
        assert [(len(batch), batch.scale) for batch in sampler] == [(8, (96, 64))]


def test_max_w_caps_a_panorama_and_an_exact_width_is_not_rounded_up():
    options = {'group_by_aspect': True, 'max_w': 100}
    (sampler,) = on_ranks(shaped([(5000, 10), (640, 480)]), 1, [48], **options)
    assert {batch[0]: batch.scale for batch in sampler} == {0: (96, 48), 1: (64, 48)}


def test_sizes_are_needed_only_for_grouping():
    assert len(on_ranks(Items(9), 3, [32])[0]) == 3
    with pytest.raises(ValueError, match="'width' and 'height'.*aspect_ratios="):
        on_ranks(Items(9), 3, [32], group_by_aspect=True)


def test_mmposes_datasets_give_their_sizes(real_data):
    datasets = pytest.importorskip('mmpose.datasets')
    from PIL import Image

    root = real_data / 'coco-pose-mini'
    options = {'data_root': str(root), 'data_prefix': {'img': 'val2017'}, 'data_mode': 'bottomup'}
    dataset = datasets.CocoDataset('annotations/person_keypoints_val2017.json', **options)
    sizes = [Image.open(dataset.get_data_info(i)['img_path']).size for i in range(len(dataset))]
    (sampler,) = on_ranks(dataset, 4, [64], group_by_aspect=True)
    assert sampler.aspect_ratios.tolist() == [width / height for width, height in sizes]


def test_another_samplers_order_is_followed_and_wraps_round():
    sampler = MultiScaleSampler(
        DefaultSampler(range(10), seed=3), first_bs=4, scales=[32, 64], fix_bs=False
    )
    reference = DefaultSampler(range(10), seed=3)
    for epoch in range(3):
        reference.set_epoch(epoch)
        assert sum(sampler, []) == list(reference)
    assert list(MultiScaleSampler([5, 6, 7], 2, [32], seed=0)) == [[5, 6], [7, 5]]
    endless = MultiScaleSampler(InfiniteSampler(range(6), shuffle=False), 4, [32])
    assert [*endless, *endless] == [[0, 1, 2, 3], [4, 5, 0, 1], [2, 3, 4, 5], [0, 1, 2, 3]]


def test_the_epoch_of_a_repeating_sampler_keeps_its_length():
    datasets = pytest.importorskip('mmpretrain.datasets')
    assert len(MultiScaleSampler(datasets.RepeatAugSampler(range(96), seed=0), 8, [32])) == 12


def test_ranks_take_the_same_steps_when_one_has_a_sample_fewer(monkeypatch):
    for rank in range(3):
        monkeypatch.setattr('mmengine.dataset.sampler.get_dist_info', lambda rank=rank: (rank, 3))
        inner = DefaultSampler(range(13), seed=0, round_up=False)
        assert [len(batch) for batch in MultiScaleSampler(inner, 4, [32])] == [4, 4]


@given(st.integers(1, 40), st.integers(1, 7), st.sampled_from([1, 2, 3, 4, 8]), st.booleans())
def test_evaluation_gives_every_sample_once_after_gathering(size, batch_size, ranks, grouped):
    dataset = shaped([(30, 90) if index % 6 == 2 else (90, 30) for index in range(size)])
    parts = []
    for rank in range(ranks):
        inner = DistributedSampler(dataset, ranks, rank, shuffle=True)
        sampler = MultiScaleSampler(
            inner, batch_size, [(100, 30), 64], is_training=False, group_by_aspect=grouped
        )
        batches = list(sampler)
        assert len(batches) == len(sampler) and batches == list(sampler)
        assert {batch.scale for batch in batches} <= (
            {(16, 30), (96, 30)} if grouped else {(100, 30)}
        )
        parts.append(sum(batches, []))
    gathered = [index for row in zip(*parts, strict=True) for index in row][:size]
    assert (sorted(gathered) if grouped else gathered) == list(range(size))


@pytest.mark.parametrize(
    ('options', 'message'),
    [
        ({'scales': []}, 'scales must be a list'),
        ({'scales': 224}, 'scales must be a list'),
        ({'scales': [(1, 2, 3)]}, r'\(width, height\) pair'),
        ({'scales': [(320, 15)]}, r'rounds down to \(320, 0\)'),
        ({'divided_factor': 0}, 'divided_factor must be'),
        ({'first_bs': 8}, 'another name for batch_size'),
        ({'max_w': 4}, 'max_w must be'),
        ({'progressive': {0: (100, 200)}}, r'heights are \[32\]'),
        ({'progressive': {3: (0, 200)}}, 'start at epoch 0'),
        ({'group_by_aspect': True, 'aspect_ratios': [1, 2]}, 'has 2 values'),
        ({'group_by_aspect': True, 'aspect_ratios': [1, 0, 1]}, 'Sample 1 has the aspect ratio 0'),
    ],
)
def test_a_mistake_is_named_when_the_sampler_is_built(options, message):
    with pytest.raises(ValueError, match=message):
        on_ranks(range(3), 4, **{'scales': [32], **options})
