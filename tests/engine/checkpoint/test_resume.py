"""Resuming in this process, on a toy. ``test_kills.py`` does it to real models and processes."""

import multiprocessing
import os
import signal
import time
from pathlib import Path

import pytest
import torch
from mmengine.hooks import Hook
from mmengine.registry import HOOKS, TRANSFORMS

from mmbatch.engine.launcher import build_runner
from tests.engine.loops.test_train import DEFAULT_SAMPLER, LOADER, both_loops, scaled
from tests.harness.configs import toy_config
from tests.harness.in_process import calls_of, log_of, train
from tests.harness.toys import Count, items, sources

WORKERS = {LOADER + 'num_workers': 2, LOADER + 'persistent_workers': True}
INFINITE = {LOADER + 'sampler': dict(_delete_=True, type='InfiniteSampler')}
SETUPS = {
    'sources': {},
    'no seed': {'randomness.seed': None},
    'pixel budget': scaled([32, 48], fix_bs=False) | {'randomness.seed': None},
    'accumulation': {'optim_wrapper.accumulative_counts': 4},
    'DefaultSampler': DEFAULT_SAMPLER | {'randomness.seed': None},
    'regrouped': DEFAULT_SAMPLER | {LOADER + 'batch_sampler': dict(type='Regrouping')},
    'scaled DefaultSampler': DEFAULT_SAMPLER | scaled([32, 48], fix_bs=False),
    'InfiniteSampler': INFINITE,
    'regrouped InfiniteSampler': INFINITE | {LOADER + 'batch_sampler': dict(type='Regrouping')},
    'scaled InfiniteSampler': INFINITE | scaled([32, 48], fix_bs=False),
}


def weights(runner):
    average = next(hook.ema_model for hook in runner.hooks if hasattr(hook, 'ema_model'))
    return [
        value.tolist() for model in (runner.model, average) for value in model.state_dict().values()
    ]


def assert_goes_on_as(resumed, unbroken, step):
    assert resumed.model.seen == unbroken.model.seen[step:]
    assert weights(resumed) == weights(unbroken)
    assert (resumed.iter, resumed.epoch) == (unbroken.iter, unbroken.epoch)


@both_loops
@pytest.mark.parametrize('setup', SETUPS)
def test_a_resumed_run_equals_the_unbroken_one(tmp_path, by_epoch, setup):
    unbroken = train(toy_config(tmp_path, by_epoch, **SETUPS[setup]))
    for step in (3, 5, 11):
        config = toy_config(
            tmp_path / 'again', by_epoch, **SETUPS[setup], **{'default_hooks.checkpoint': None}
        )
        assert_goes_on_as(train(config, tmp_path / f'iter_{step}.pth'), unbroken, step)


def test_step_7_of_15_goes_on_with_the_third_batch_of_the_second_epoch(tmp_path):
    unbroken = train(toy_config(tmp_path))
    resumed = train(toy_config(tmp_path / 'again', **WORKERS), tmp_path / 'iter_7.pth')
    calls = calls_of(resumed).calls
    assert [call[:4] for call in calls[:2]] == [
        ('before_train_epoch', 1, 7, None),
        ('after_train_iter', 1, 7, 2),
    ]
    assert calls[1:] == calls_of(unbroken).calls[-len(calls) + 1 :]
    assert_goes_on_as(resumed, unbroken, 7)


def test_a_validation_that_the_checkpoint_preceded_is_not_lost_or_doubled(tmp_path):
    saves = {
        'default_hooks.checkpoint': dict(
            type='CheckpointHook', by_epoch=True, interval=1, save_best='toy/count', rule='greater'
        )
    }
    unbroken = train(toy_config(tmp_path, **saves))
    # The best result comes first, so only epoch 1 is saved again after its validation.
    for epoch, validations in [(1, 2), (2, 2), (3, 1)]:
        resumed = train(toy_config(tmp_path / 'again'), tmp_path / f'epoch_{epoch}.pth')
        assert calls_of(resumed).count('after_val_epoch') == validations
        assert_goes_on_as(resumed, unbroken, 5 * epoch)


@pytest.mark.parametrize(
    'dataset', [sources(14, 6, shift=9), items(11, 500)], ids=['pipeline', 'dataset']
)
def test_past_mode_switches_are_in_force_after_a_resume(tmp_path, dataset):
    hooks = [dict(type='Swap', epoch=2, dataset=dataset), dict(type='EMAHook')]
    options = WORKERS | {'custom_hooks': hooks, 'train_cfg.max_epochs': 5, 'randomness.seed': None}
    unbroken = train(toy_config(tmp_path, **options))
    for step in (9, 10, 11, 16):
        resumed = train(toy_config(tmp_path / 'again', **options), tmp_path / f'iter_{step}.pth')
        assert_goes_on_as(resumed, unbroken, step)


@both_loops
def test_no_skipped_sample_is_read(tmp_path, by_epoch):
    def config(folder, workers):
        options = (
            {'train_cfg.max_epochs': 1}
            if by_epoch
            else {'train_cfg.max_iters': 510, 'train_cfg.val_interval': 999}
        )
        options |= {
            LOADER + 'dataset': sources(765, 255, reads=str(folder / 'reads')),
            LOADER + 'batch_size': 2,
        }
        options |= {LOADER + 'sampler.batch_size': 2, LOADER + 'num_workers': workers}
        return toy_config(folder, by_epoch, **options, **{'default_hooks.checkpoint.interval': 500})

    unbroken = train(config(tmp_path, 0))
    for workers in (0, 2):
        folder = tmp_path / str(workers)
        assert_goes_on_as(train(config(folder, workers), tmp_path / 'iter_500.pth'), unbroken, 500)
        # By iteration, workers run up to 4 batches past the end.
        ahead = 0 if by_epoch else 4 * workers
        assert 20 <= len((folder / 'reads').read_text().split()) <= 20 + ahead


def test_the_learning_rate_is_scaled_once(tmp_path):
    options = {'auto_scale_lr': dict(enable=True, base_batch_size=8), 'param_scheduler': None}
    train(toy_config(tmp_path, **options))
    resumed = train(toy_config(tmp_path / 'again', **options), tmp_path / 'iter_3.pth')
    assert {call[-1] for call in calls_of(resumed).calls} == {0.05}


@pytest.fixture(scope='module')
def saved_at_7(tmp_path_factory):
    folders = {by_epoch: tmp_path_factory.mktemp('saved') for by_epoch in (True, False)}
    for by_epoch, folder in folders.items():
        train(toy_config(folder, by_epoch))
    return {by_epoch: folder / 'iter_7.pth' for by_epoch, folder in folders.items()}


@both_loops
@pytest.mark.parametrize(
    ('change', 'named'),
    [
        (
            {LOADER + 'batch_size': 2, LOADER + 'sampler.batch_size': 2},
            'global batch size: was 4, is now 2',
        ),
        ({LOADER + 'sampler.source_ratio': [1, 1]}, r'source shares: was \{0: \[0.75, 0.25\]\}'),
        ({LOADER + 'dataset': sources(14, 7)}, r'source sizes: was \[14, 6\], is now \[14, 7\]'),
        ({LOADER + 'dataset.datasets': [items(14, 3), items(6, 1000)]}, 'file names'),
    ],
)
def test_a_changed_plan_is_named_and_the_advice_works(
    tmp_path, saved_at_7, by_epoch, change, named
):
    with pytest.raises(ValueError, match=f'{named}(.|\n)*train_cfg.on_plan_change=next_epoch'):
        train(toy_config(tmp_path, by_epoch, **change), saved_at_7[by_epoch])
    config = toy_config(tmp_path, by_epoch, **change, **{'train_cfg.on_plan_change': 'next_epoch'})
    resumed = train(config, saved_at_7[by_epoch])
    plan = resumed.train_dataloader.sampler
    # By epoch, the three fifths that were left of the second epoch come first.
    rest = list(plan.batches(1, 2 * plan.steps // 5)) if by_epoch else []
    expected = rest + list(plan.batches(2))[:8]
    dataset = resumed.train_dataloader.dataset
    ids = [[dataset.get_data_info(index)['id'] for index in batch] for batch in expected]
    assert [step['ids'] for step in resumed.model.seen][: len(ids)] == ids
    assert resumed.iter == resumed.max_iters


@both_loops
def test_a_checkpoint_of_mmengines_own_loop_resumes_at_its_step_or_its_epoch(tmp_path, by_epoch):
    config = toy_config(tmp_path, by_epoch, **DEFAULT_SAMPLER)
    config.train_cfg.type = config.train_cfg.type.removeprefix('mmbatch.')
    if not by_epoch:
        config.train_cfg.max_iters = 4
    stock = train(config)
    resumed = train(
        toy_config(tmp_path / 'again', by_epoch, **DEFAULT_SAMPLER), tmp_path / 'iter_3.pth'
    )
    assert resumed.iter == resumed.max_iters == (18 if by_epoch else 15)
    assert resumed.model.seen[0]['ids'] == stock.model.seen[0 if by_epoch else 3]['ids']


@HOOKS.register_module()
class ReadAtStart(Hook):
    """Reads a batch before training, as a hook that computes statistics does."""

    replay_on_resume = False

    def before_train(self, runner):
        self.first_ids = next(iter(runner.train_dataloader))['id']


@both_loops
@pytest.mark.parametrize('priority', ['HIGHEST', 'LOWEST'])
def test_before_train_sees_the_saved_seeds_and_the_first_batch_at_any_priority(
    tmp_path, by_epoch, priority
):
    def run(folder, checkpoint=None):
        config = toy_config(folder, by_epoch, **SETUPS['no seed'])
        config.custom_hooks.append(dict(type='ReadAtStart', priority=priority))
        runner = train(config, checkpoint)
        return runner, next(hook.first_ids for hook in runner.hooks if hasattr(hook, 'first_ids'))

    unbroken, first_ids = run(tmp_path)
    resumed, first_ids_again = run(tmp_path / 'again', tmp_path / 'iter_7.pth')
    assert first_ids_again == first_ids
    assert_goes_on_as(resumed, unbroken, 7)


@HOOKS.register_module()
class ResumeAtStart(Hook):
    def __init__(self, path):
        self.path = path

    def before_train(self, runner):
        runner.resume(self.path)


@both_loops
def test_a_hook_may_resume_the_run_in_before_train(tmp_path, by_epoch):
    options = {'custom_hooks': [], 'randomness.seed': None}
    unbroken = train(toy_config(tmp_path, by_epoch, **options))
    options['custom_hooks'] = [dict(type='ResumeAtStart', path=str(tmp_path / 'iter_7.pth'))]
    resumed = train(toy_config(tmp_path / 'again', by_epoch, **options))
    assert resumed.model.seen == unbroken.model.seen[7:]


@HOOKS.register_module()
class SaveDirectly(Hook):
    def after_train_iter(self, runner, **_):
        if runner.iter + 1 == 7:
            runner.save_checkpoint(runner.work_dir, 'direct.pth', by_epoch=False)


@both_loops
def test_a_checkpoint_from_the_runners_own_save_method_resumes_exactly(tmp_path, by_epoch):
    config = toy_config(tmp_path, by_epoch, **SETUPS['no seed'])
    config.custom_hooks.append(dict(type='SaveDirectly', priority='LOWEST'))
    unbroken = train(config)
    assert_goes_on_as(train(config, tmp_path / 'direct.pth'), unbroken, 7)


def test_loading_only_the_weights_starts_a_new_plan(tmp_path, saved_at_7):
    runner = train(
        toy_config(
            tmp_path, load_from=str(saved_at_7[True]), **{LOADER + 'sampler.source_ratio': [1, 1]}
        )
    )
    assert len(runner.model.seen) == 15


def test_the_state_is_plain_values(tmp_path, saved_at_7):
    state = torch.load(saved_at_7[True], weights_only=False)['mmbatch']
    torch.save(state, tmp_path / 'state.pt')
    assert torch.load(tmp_path / 'state.pt', weights_only=True) == state
    assert (state['version'], state['seeds'], state['epoch'], state['step']) == (1, [7], 1, 2)


@HOOKS.register_module()
class Terminate(Hook):
    def __init__(self, step):
        self.step = step

    def before_train_iter(self, runner, batch_idx, data_batch=None):
        if runner.iter + 1 == self.step:
            os.kill(os.getpid(), signal.SIGTERM)


@both_loops
def test_sigterm_saves_at_the_end_of_the_step(tmp_path, by_epoch):
    options = {'default_hooks.checkpoint.interval': 100, 'optim_wrapper.accumulative_counts': 3}
    unbroken = train(toy_config(tmp_path / 'unbroken', by_epoch, **options))
    config = toy_config(tmp_path, by_epoch, **options)
    config.custom_hooks.append(dict(type='Terminate', step=8))
    handler = signal.getsignal(signal.SIGTERM)
    with pytest.raises(SystemExit, match='143'):
        train(config)
    assert signal.getsignal(signal.SIGTERM) == handler
    assert_goes_on_as(train(toy_config(tmp_path, by_epoch, **options, resume=True)), unbroken, 8)


def test_a_failed_save_leaves_the_only_kept_checkpoint_usable(tmp_path, monkeypatch):
    def write_half_of_the_third(self, content, path):
        Path(path).write_bytes(content[: len(content) // 2] if len(written) == 2 else content)
        written.append(path)
        if len(written) == 3:
            raise OSError('No space left on device')

    written, options = [], {'default_hooks.checkpoint.max_keep_ckpts': 1}
    monkeypatch.setattr('mmengine.fileio.LocalBackend.put', write_half_of_the_third)
    with pytest.raises(OSError, match='No space'):
        train(toy_config(tmp_path, **options))
    assert [path.name for path in tmp_path.glob('*.pth')] == ['iter_2.pth']
    assert len(train(toy_config(tmp_path, **options, resume=True)).model.seen) == 13
    assert [path.name for path in tmp_path.glob('*.pth')] == ['iter_15.pth']


def test_the_best_checkpoint_outlives_a_failed_save_of_a_better_one(tmp_path, monkeypatch):
    def fill_the_disk_at_the_third(self, content, path):
        written.append(Path(path).write_bytes(content))
        if len(written) == 3:
            raise OSError('No space left on device')

    written, scores = [], iter(range(9))
    monkeypatch.setattr('mmengine.fileio.LocalBackend.put', fill_the_disk_at_the_third)
    monkeypatch.setattr(Count, 'compute_metrics', lambda *_: {'count': next(scores)})
    saves = dict(
        _delete_=True, type='CheckpointHook', save_last=False, save_best='toy/count', rule='greater'
    )
    with pytest.raises(OSError, match='No space'):
        train(toy_config(tmp_path, **{'default_hooks.checkpoint': saves}))
    assert [path.name for path in tmp_path.glob('*.pth')] == ['best_toy_count_epoch_2.pth']


@HOOKS.register_module()
class EndAChild(Hook):
    def after_val_epoch(self, runner, metrics=None):
        context = multiprocessing.get_context('fork')
        started = context.Event()
        child = context.Process(target=lambda: (started.set(), time.sleep(20)))
        child.start()
        started.wait()
        child.terminate()
        child.join()
        runner.model.seen.append(child.exitcode)


def test_a_process_that_a_metric_forks_can_still_be_terminated(tmp_path):
    runner = train(toy_config(tmp_path, custom_hooks=[dict(type='EndAChild')]))
    assert runner.model.seen[-1] == -signal.SIGTERM


@TRANSFORMS.register_module()
class Remembering:
    results_cache = ()

    def __call__(self, results):
        return results


def test_a_transform_that_caches_samples_is_named_once(tmp_path):
    dataset = sources(14, 6)
    dataset['datasets'][0]['pipeline'].insert(0, dict(type='Remembering'))
    runner = train(toy_config(tmp_path, **{LOADER + 'dataset': dataset}))
    assert log_of(runner).count('Remembering mix') == 1


@both_loops
@pytest.mark.parametrize('first', ['val', 'load_or_resume'])
def test_a_script_may_load_the_checkpoint_before_it_trains(tmp_path, by_epoch, first):
    config = toy_config(tmp_path, by_epoch, custom_hooks=[])
    unbroken = train(config)
    config.merge_from_dict(dict(resume=True, load_from=str(tmp_path / 'iter_7.pth')))
    config.experiment_name = tmp_path.name
    runner = build_runner(config)
    getattr(runner, first)()
    runner.train()
    assert runner.model.seen == unbroken.model.seen[7:]
    torch.testing.assert_close(
        runner.model.state_dict(), unbroken.model.state_dict(), rtol=0, atol=0
    )
