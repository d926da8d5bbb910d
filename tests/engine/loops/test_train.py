import json
from pathlib import Path

import numpy as np
import pytest
from mmengine.hooks import Hook
from mmengine.registry import DATASETS, HOOKS
from torch.utils.data import DataLoader, DistributedSampler, IterableDataset

from mmbatch import PlannedLoader
from mmbatch.engine import launcher
from mmbatch.engine.loops.loader import plan_training
from tests.harness.configs import toy_config
from tests.harness.in_process import calls_of, log_of, train
from tests.harness.toys import Noise, items, sources

LOADER = 'train_dataloader.'
DEFAULT_SAMPLER = {LOADER + 'sampler': dict(_delete_=True, type='DefaultSampler')}
NO_SAVES = {'default_hooks.checkpoint': None}
both_loops = pytest.mark.parametrize('by_epoch', [True, False], ids=['by epoch', 'by iteration'])


def scaled(scales, **options):
    return {
        LOADER + 'batch_sampler': dict(type='mmbatch.MultiScaleSampler', scales=scales, **options)
    }


def test_two_epochs_of_four_steps_validate_twice_and_end(tmp_path):
    runner = train(
        toy_config(tmp_path, **{LOADER + 'dataset': sources(12, 4), 'train_cfg.max_epochs': 2})
    )
    ids = np.array([step['ids'] for step in runner.model.seen])
    assert (ids >= 1000).sum(axis=1).tolist() == [1] * 8
    assert len(set(ids[:4].ravel())) == len(set(ids[4:].ravel())) == 16
    assert calls_of(runner).count('after_val_epoch') == 2
    assert isinstance(runner.train_dataloader, PlannedLoader)


@both_loops
def test_hooks_validation_and_schedulers_run_as_under_mmengines_loop(tmp_path, by_epoch):
    options = (
        DEFAULT_SAMPLER
        | NO_SAVES
        | {'train_cfg.val_interval': 2, 'train_cfg.dynamic_intervals': [(3, 1)]}
    )
    options |= {'train_cfg.max_epochs': 4} if by_epoch else {'train_cfg.max_iters': 5}
    config = toy_config(tmp_path, by_epoch, **options)
    ours = train(config)
    config.train_cfg.type = config.train_cfg.type.removeprefix('mmbatch.')
    stock = train(config)
    assert calls_of(ours).calls == calls_of(stock).calls
    assert [step['ids'] for step in ours.model.seen] == [step['ids'] for step in stock.model.seen]


@both_loops
def test_workers_change_neither_the_samples_nor_their_augmentation(tmp_path, by_epoch):
    seen = [
        train(
            toy_config(tmp_path, by_epoch, **NO_SAVES, **{LOADER + 'num_workers': workers})
        ).model.seen
        for workers in (0, 2)
    ]
    assert seen[0] == seen[1]
    noise = [value for step in seen[0] for sample in step['pixels'] for value in sample[:3]]
    assert len(set(noise)) == len(noise)


@pytest.mark.parametrize('loop', ['mmbatch.EpochBasedTrainLoop', 'EpochBasedTrainLoop'])
def test_a_rebuilt_loader_keeps_the_seed_and_the_epoch(tmp_path, loop):
    options = NO_SAVES | {'train_cfg.type': loop, 'randomness.diff_rank_seed': True}
    plain = train(toy_config(tmp_path, **options))
    swap = dict(type='Swap', epoch=1, dataset=sources(14, 6, shift=100), priority=48)
    swapped = train(toy_config(tmp_path, **options, custom_hooks=[swap]))
    assert [step['ids'] for step in swapped.model.seen] == [
        step['ids'] for step in plain.model.seen
    ]
    assert [step['pixels'][0][0] >= 100 for step in swapped.model.seen] == [False] * 5 + [True] * 10


def test_a_plain_dataset_swapped_in_sets_the_ratio_aside_and_recounts_the_steps(tmp_path):
    runner = train(
        toy_config(tmp_path, custom_hooks=[dict(type='Swap', epoch=2, dataset=items(8, 500))])
    )
    assert sorted(sum((step['ids'] for step in runner.model.seen[10:]), [])) == list(
        range(500, 508)
    )
    assert runner.iter == runner.max_iters == 12
    assert log_of(runner).count('is set aside') == 1


@pytest.mark.parametrize(
    ('options', 'message'),
    [
        ({LOADER + 'batch_size': 8}, 'batch_size is 8, but MultiSourceSampler plans batches of 4'),
        (
            {LOADER + 'batch_sampler': dict(type='Regrouping')},
            'regroups(.|\n)*group_by_aspect=True',
        ),
        ({LOADER + 'dataset': dict(_delete_=True, **items(9))}, 'the dataset has 1 source'),
        ({'train_cfg.on_plan_change': 'ignore'}, "one of 'error', 'next_epoch'"),
        (scaled([32], is_training=False), 'Set is_training=True'),
        (
            scaled([32]) | {'train_cfg.type': 'EpochBasedTrainLoop'},
            'every batch would have one size',
        ),
        (
            {'val_dataloader.batch_sampler': dict(type='mmbatch.MultiScaleSampler', scales=[32])},
            'Set is_training=False',
        ),
    ],
)
def test_a_loader_that_would_break_the_plan_is_refused(tmp_path, options, message):
    with pytest.raises(ValueError, match=message):
        train(toy_config(tmp_path, **options))


def test_a_loader_with_no_batch_is_an_error_and_not_a_hang(tmp_path):
    options = DEFAULT_SAMPLER | {LOADER + 'batch_size': 64, LOADER + 'drop_last': True}
    with pytest.raises(ValueError, match='yields no batch'):
        train(toy_config(tmp_path, by_epoch=False, **options))


def test_a_balanced_sampler_with_no_batch_size_takes_the_loaders(tmp_path):
    dataset = dict(_delete_=True, **items(20, fields={'gt_label': [0] * 18 + [1, 2]}))
    sampler = dict(_delete_=True, type='mmbatch.DistributedBalancedSampler')
    runner = train(
        toy_config(
            tmp_path, **NO_SAVES, **{LOADER + 'dataset': dataset, LOADER + 'sampler': sampler}
        )
    )
    ids = [step['ids'] for step in runner.model.seen]
    assert np.shape(ids) == (15, 4) and abs(sum(ids, []).count(19) - 20) <= 1


def test_the_log_shows_the_batch_sizes_and_the_schedule_ends_on_the_last_step(tmp_path):
    options = scaled([(320, 32), (320, 48), (320, 64)], fix_bs=False) | NO_SAVES
    options |= {LOADER + 'batch_size': 12, LOADER + 'dataset': sources(40, 10)}
    schedule = dict(
        type='LinearLR', start_factor=1, end_factor=0.01, end=3, convert_to_iter_based=True
    )
    runner = train(toy_config(tmp_path, **options, param_scheduler=[schedule]))
    sizes = {step['scale']: len(step['ids']) for step in runner.model.seen}
    assert sizes == {(320, 32): 12, (320, 48): 8, (320, 64): 6}
    table = [line.split() for line in log_of(runner).splitlines() if '320 ×' in line]
    assert [(row[2], row[3]) for row in table] == [('32', '12'), ('48', '8'), ('64', '6')]
    rates = [call[-1] for call in calls_of(runner).calls if call[0] == 'after_train_iter']
    assert len(rates) == runner.max_iters and rates[-2] > rates[-1] == pytest.approx(0.001)


def test_auto_scale_lr_uses_the_true_mean_batch_size(tmp_path):
    options = scaled([32, 64], fix_bs=False) | NO_SAVES | {LOADER + 'batch_size': 8}
    runner = train(
        toy_config(tmp_path, **options, auto_scale_lr=dict(enable=True, base_batch_size=10))
    )
    assert np.mean([len(step['ids']) for step in runner.model.seen]) == 5
    assert calls_of(runner).calls[0][-1] == pytest.approx(0.05)


def test_shares_and_scales_reach_the_log_and_the_visualiser(tmp_path):
    options = (
        scaled([32, 64]) | NO_SAVES | {'default_hooks.logger': dict(type='LoggerHook', interval=2)}
    )
    runner = train(toy_config(tmp_path, **options))
    assert 'share_1: Items, 6 samples, 25.0%' in log_of(runner)
    lines = Path(runner.log_dir, 'vis_data', 'scalars.json').read_text().splitlines()
    logged = [line for line in map(json.loads, lines) if 'loss' in line]
    assert len(logged) >= 6
    for line in logged:
        assert (line['share_0'], line['share_1']) == (0.75, 0.25)
        assert (line['scale_w'], line['scale_h']) == runner.model.seen[line['step'] - 1]['scale']


def test_schedules_count_the_plans_epochs_in_a_run_by_iteration(tmp_path):
    options = NO_SAVES | {
        LOADER + 'sampler.source_ratio': {'0': [1, 0], '2': [0, 1], '_delete_': True}
    }
    runner = train(toy_config(tmp_path, by_epoch=False, **options))
    assert [min(step['ids']) >= 1000 for step in runner.model.seen] == [False] * 10 + [True] * 5


def test_flexible_runner_keeps_mmengines_loop_and_refuses_ours(tmp_path):
    env = dict(dist_cfg=dict(backend='gloo'), mp_cfg={})
    config = toy_config(tmp_path, runner_type='FlexibleRunner', env_cfg=env, custom_hooks=[])
    with pytest.raises(ValueError, match="Set train_cfg.type to MMEngine's own loop"):
        launcher.train(config)
    config.train_cfg.type = 'EpochBasedTrainLoop'
    assert len(launcher.train(config).model.seen) == 15


@pytest.mark.parametrize('rank', [0, 1])
def test_torchs_sampler_may_have_other_replicas_than_the_process_group(rank):
    samples = list(range(8))
    sampler = DistributedSampler(samples, num_replicas=2, rank=rank, shuffle=False)
    loader = plan_training(DataLoader(samples, 2, sampler=sampler), 0)
    assert [batch.tolist() for batch in loader] == [[rank, rank + 2], [rank + 4, rank + 6]]
    assert list(next(loader.sampler.batches(0)).places) == [rank, rank + 2]


@HOOKS.register_module()
class Peek(Hook):
    """Takes batches from the train loader, as ``PreciseBNHook`` does."""

    def before_train(self, runner, *_, **__):
        next(iter(runner.train_dataloader))

    after_train_epoch = before_train

    def after_train_iter(self, runner, *_, **__):
        if runner.iter == 2:
            self.before_train(runner)
        if runner.iter == 6:
            assert len(list(runner.train_dataloader)) == 5


@both_loops
@pytest.mark.parametrize('sampler', [{}, DEFAULT_SAMPLER], ids=['ours', 'stock'])
def test_a_hook_that_reads_the_loader_changes_no_batch_and_no_checkpoint(
    tmp_path, by_epoch, sampler
):
    options = sampler | {LOADER + 'num_workers': 1, LOADER + 'persistent_workers': True}
    plain = train(toy_config(tmp_path / 'plain', by_epoch, **sampler)).model.seen
    config = toy_config(tmp_path, by_epoch, **options, custom_hooks=[dict(type='Peek')])
    assert train(config).model.seen == plain
    assert train(config, tmp_path / 'iter_7.pth').model.seen == plain[7:]


@DATASETS.register_module()
class Stream(IterableDataset):
    def __len__(self):
        return 20

    def __iter__(self):
        return (Noise()({'id': number}) for number in range(20))


@both_loops
def test_an_iterable_dataset_trains_on_mmengines_loop(tmp_path, by_epoch):
    options = {LOADER + 'dataset': dict(_delete_=True, type='Stream'), LOADER + 'sampler': None}
    options |= NO_SAVES | ({} if by_epoch else {'train_cfg.max_iters': 5})
    config = toy_config(tmp_path, by_epoch, **options)
    config.train_cfg.type = config.train_cfg.type.removeprefix('mmbatch.')
    runner = train(config, launched=True)
    assert sum((step['ids'] for step in runner.model.seen[:5]), []) == list(range(20))
    assert runner.iter == runner.max_iters and 'A resume is not exact' in log_of(runner)


@pytest.mark.parametrize('loop', ['mmbatch.EpochBasedTrainLoop', 'EpochBasedTrainLoop'])
def test_a_sampler_in_a_config_takes_the_loaders_batch_size(tmp_path, loop):
    config = toy_config(tmp_path, **NO_SAVES, **{LOADER + 'batch_size': 8, 'train_cfg.type': loop})
    del config.train_dataloader.sampler['batch_size']
    ids = np.array([step['ids'] for step in train(config).model.seen])
    assert ids.shape == (9, 8) and ((ids >= 1000).sum(axis=1) == 2).all()
