"""The oracle is a real run: what its model received is counted, and the summary must agree."""

from collections import Counter

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from mmengine.registry import MODELS

from mmbatch import MultiSourceSampler
from mmbatch.errors import InputError
from mmbatch.report import summary as summary_module
from mmbatch.report.summary import summarise
from tests.harness.configs import toy_config
from tests.harness.in_process import train
from tests.harness.toys import items, sources

SAMPLER, BATCHES = 'train_dataloader.sampler', 'train_dataloader.batch_sampler'
DATASET = 'train_dataloader.dataset'
SCALES = dict(type='mmbatch.MultiScaleSampler', scales=[32, 16, 48], fix_bs=False, divided_factor=8)
LABELS = [0] * 9 + [1] * 4 + [2] + [0, 0, 0, 2, 2, 5]
SEVERAL = [[label, 7] if number % 3 else [] for number, label in enumerate(LABELS)]


def only(**sampler):
    return {SAMPLER: dict(_delete_=True, **sampler)}


PLANS = {
    'a ratio that does not divide the batch': {f'{SAMPLER}.source_ratio': [7, 3]},
    'a schedule': {f'{SAMPLER}.source_ratio': {'_delete_': True, '0': [1, 0], '1': [2, 5]}},
    'single sources': {f'{SAMPLER}.single_source': True},
    'repeats': {f'{SAMPLER}.num_repeats': 3, f'{SAMPLER}.source_ratio': [1, 1]},
    'scales': {BATCHES: dict(SCALES, progressive={'0': (0, 32), '2': (32, 48)})},
    'balance in sources': {f'{SAMPLER}.balance': {'0': 0, '1': 1}, f'{SAMPLER}.labels': LABELS},
    'balance over sources': only(type='mmbatch.DistributedBalancedSampler', labels=LABELS),
    'several labels': only(type='mmbatch.DistributedBalancedSampler', labels=SEVERAL, balance=0.5),
    'repeat factors': only(
        type='mmbatch.DistributedBalancedSampler',
        labels=SEVERAL,
        balance='repeat_factor',
        repeat_threshold=0.5,
    ),
    'DefaultSampler': only(type='DefaultSampler') | {'train_dataloader.batch_size': 3},
    'DefaultSampler, whole batches': only(type='DefaultSampler')
    | {'train_dataloader.batch_size': 3, 'train_dataloader.drop_last': True},
    'DefaultSampler under scales': only(type='DefaultSampler') | {BATCHES: SCALES},
    'InfiniteSampler': only(type='InfiniteSampler'),
}


def plain(tmp_path, by_epoch=True, **options):
    quiet = {'custom_hooks': [], 'default_hooks.checkpoint': None, 'train_cfg.val_interval': 99}
    length = {} if by_epoch else {'train_cfg.max_iters': 13}
    return toy_config(tmp_path, by_epoch, **quiet | length | options)


def column(rows, name):
    return [row[name] for row in rows]


def computed(monkeypatch, cfg, world_size=None):
    with monkeypatch.context() as patch:
        patch.setattr(summary_module, 'COUNTING_BUDGET', 0)
        return summarise(cfg, world_size)


@pytest.mark.parametrize('by_epoch', [True, False])
@pytest.mark.parametrize('name', PLANS)
def test_counts_equal_what_the_model_of_a_real_run_receives(tmp_path, name, by_epoch):
    cfg = plain(tmp_path, by_epoch, **PLANS[name])
    summary, seen = summarise(cfg), train(cfg).model.seen
    ids = [id_ for step in seen for id_ in step['ids']]
    assert (summary['steps'], summary['samples']) == (len(seen), len(ids))
    by_source = np.bincount(np.array(ids) // 1000, minlength=2)
    assert column(summary['sources'], 'samples') == by_source.tolist()
    assert column(summary['sources'], 'passes') == pytest.approx(by_source / [14, 6])
    scales = Counter((*step['scale'], len(step['ids'])) for step in seen if step['scale'][0])
    rows = [row for row in summary['scales'] if row['steps']]
    assert {(r['width'], r['height'], r['batch_size']): r['steps'] for r in rows} == scales
    if labels := cfg.train_dataloader.sampler.get('labels'):
        held = [np.ravel(labels[id_ % 1000 + 14 * (id_ // 1000)]).tolist() or [None] for id_ in ids]
        classes = {row['label']: row['samples'] for row in summary['classes'] if row['samples']}
        assert classes == Counter(label for own in held for label in own)
    assert all(summary['exact'][part] for part in ('sources', 'classes', 'scales'))


@pytest.mark.parametrize('name', PLANS)
def test_a_run_too_long_to_count_gets_the_same_figures_or_says_that_they_are_expected(
    tmp_path, monkeypatch, name
):
    cfg = plain(tmp_path, False, **PLANS[name], **{'train_cfg.max_iters': 301})
    walked, worked_out = summarise(cfg, 2), computed(monkeypatch, cfg, 2)
    assert walked['exact']['classes'] and not worked_out['exact']['classes']
    assert (worked_out['samples'], worked_out['scales']) == (walked['samples'], walked['scales'])
    near = 0.02 * walked['samples']
    for part, slack in (
        ('sources', 0 if worked_out['exact']['sources'] else near),
        ('classes', near),
    ):
        expected = pytest.approx(column(walked[part], 'samples'), abs=slack)
        assert column(worked_out[part], 'samples') == expected


@settings(max_examples=10)
@given(
    ratio=st.lists(st.integers(1, 9), min_size=2, max_size=2),
    world_size=st.integers(2, 5),
    steps=st.integers(1, 40),
)
def test_totals_cover_all_ranks(tmp_path, monkeypatch, ratio, world_size, steps):
    from torch.utils.data import ConcatDataset

    cfg = plain(tmp_path, False, **{f'{SAMPLER}.source_ratio': ratio, 'train_cfg.max_iters': steps})
    dataset, second = ConcatDataset([range(14), range(6)]), 0
    for rank in range(world_size):
        sampler = MultiSourceSampler(dataset, 4, ratio, seed=7, num_replicas=world_size, rank=rank)
        indices = [index for _ in range(steps) for index in sampler][: 4 * steps]
        second += sum(index >= 14 for index in indices)
    for summary in (summarise(cfg, world_size), computed(monkeypatch, cfg, world_size)):
        assert column(summary['sources'], 'samples') == [4 * steps * world_size - second, second]


def test_a_switch_of_dataset_changes_the_length_of_an_epoch_and_keeps_its_source(tmp_path):
    swap = dict(type='Swap', epoch=1, dataset=items(6, 1000))
    cfg = plain(tmp_path, custom_hooks=[swap])
    summary, seen = summarise(cfg), train(cfg).model.seen
    assert summary['steps'] == len(seen) == 5 + 2 + 2
    assert column(summary['sources'], 'samples') == [15, 5 + 16]
    assert column(summary['stages'], 'causes') == [[], ['Swap']]
    assert column(summary['stages'], 'first_step') == [1, 6]


def test_no_model_is_built_and_no_sample_is_loaded(tmp_path):
    @MODELS.register_module(force=True)
    def unbuildable():
        raise AssertionError

    reads = tmp_path / 'reads'
    options = {'model.type': 'unbuildable', DATASET: sources(14, 6, reads=str(reads))}
    assert summarise(plain(tmp_path / 'work', **options))['steps'] == 15
    assert not list(tmp_path.iterdir())


def test_the_learning_rate_is_the_one_that_a_run_starts_with(tmp_path):
    options = {
        BATCHES: SCALES,
        'auto_scale_lr': dict(enable=True, base_batch_size=16),
        'optim_wrapper.accumulative_counts': 2,
    }
    cfg = plain(tmp_path, **options)
    summary, runner = summarise(cfg), train(cfg)
    rate = runner.optim_wrapper.param_groups[0]['initial_lr']
    assert summary['learning_rate']['effective'] == pytest.approx(rate) != 0.1
    sizes = [len(step['ids']) for step in runner.model.seen]
    assert summary['effective_batch_size'] == pytest.approx(2 * np.mean(sizes))


def test_padding_is_the_part_of_a_batch_that_its_images_leave_free(tmp_path):
    grouped = dict(
        SCALES, scales=[(64, 32)], group_by_aspect=True, aspect_ratios=[1] * 14 + [2] * 6
    )
    # Each batch holds three squares and one image twice as wide.
    padding = summarise(plain(tmp_path, **{BATCHES: grouped}))['padding']
    assert padding == {'share': pytest.approx(3 / 8), 'min_width': 64, 'max_width': 64}


def test_padding_without_grouping_comes_from_the_sizes_in_the_data_list(tmp_path, monkeypatch):
    wide = items(3000, fields={'width': [40] * 3000, 'height': [10] * 3000})
    square = items(6, fields={'width': [10] * 6, 'height': [10] * 6})
    wide['pipeline'] = square['pipeline'] = [dict(type='mmbatch.ResizeToPlan', keep_ratio=True)]
    options = {BATCHES: dict(SCALES, scales=[32]), f'{DATASET}.datasets': [wide, square]}
    padding = computed(monkeypatch, plain(tmp_path, **options))['padding']
    assert padding['share'] == pytest.approx(3 / 4 * 3 / 4)


def test_repeats_by_a_wrapper_count_as_passes(tmp_path):
    repeated = dict(type='RepeatDataset', times=10, dataset=items(3, 1000))
    summary = summarise(plain(tmp_path, **{f'{DATASET}.datasets': [items(90), repeated]}))
    assert [summary['sources'][1][key] for key in ('size', 'distinct', 'passes')] == [30, 3, 30]


@pytest.mark.parametrize(
    ('options', 'world_size', 'message'),
    [
        ({}, 0, '--world-size must be from 1'),
        ({'train_cfg': None}, 1, 'sets no train_cfg'),
        ({'train_cfg.max_epochs': 0}, 1, 'number of steps'),
        ({'train_dataloader.batch_size': 8}, 1, 'breaks its quotas'),
        ({'custom_hooks': [dict(type='Swap', epoch=2, dataset=dict(type='Itms'))]}, 1, 'Items'),
    ],
)
def test_what_would_stop_a_run_stops_an_inspection(tmp_path, options, world_size, message):
    with pytest.raises(InputError, match=message):
        summarise(plain(tmp_path, **options), world_size)
