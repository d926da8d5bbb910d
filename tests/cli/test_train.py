import errno
import json
import os
import re
import subprocess
import sys
from importlib.util import find_spec

import pytest
import torch

from mmbatch.cli.main import main
from mmbatch.engine.launcher import load_config
from tests.harness import ROOT
from tests.harness.configs import TOY_CONFIG, write_config
from tests.harness.pose_runs import pose_config
from tests.harness.processes import environment
from tests.harness.recorder import records
from tests.harness.toys import TinyNet

TOY = str(TOY_CONFIG)
needs_mmpose = pytest.mark.skipif(find_spec('mmpose') is None, reason='needs mmpose')


@pytest.fixture(autouse=True)
def elsewhere(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def train(*args, options=(), config=TOY):
    options = ['--cfg-options', *options] if options else []
    return main(['train', str(config), '--work-dir', 'run', *args, *options])


def test_two_epochs_of_12_and_4_take_four_steps_each_validate_twice_and_end(capsys):
    assert train() == 0
    steps = records('run')
    assert [step['epoch'] for step in steps] == [0] * 4 + [1] * 4
    assert all(sum(item >= 1000 for item in step['ids']) == 1 for step in steps)
    for epoch in (steps[:4], steps[4:]):
        seen = sorted(item for step in epoch for item in step['ids'])
        assert seen == [*range(12), *range(1000, 1004)]
    assert [each['metrics']['toy/count'] for each in records('run', kind='val')] == [5, 5]
    assert '-> mmbatch.EpochBasedTrainLoop' in capsys.readouterr().out


def test_a_run_resumes_with_safe_loading_still_on(monkeypatch):
    options = {
        'train_cfg': dict(_delete_=True, by_epoch=False, max_iters=2),
        'default_hooks.checkpoint': dict(type='CheckpointHook', by_epoch=False, interval=2),
    }
    config = write_config(load_config(TOY, options), '.')
    assert train('--no-validate', config=config) == 0
    calls, load = [], torch.load
    monkeypatch.setattr(torch, 'load', lambda *a, **kw: calls.append(kw) or load(*a, **kw))
    assert train('--no-validate', '--resume', options=['train_cfg.max_iters=4'], config=config) == 0
    assert [step['iter'] for step in records('run')] == [0, 1, 2, 3]
    assert calls and all(call.get('weights_only') is not False for call in calls)
    assert 'TORCH_FORCE_NO_WEIGHTS_ONLY_LOAD' not in os.environ


def test_the_first_run_of_a_job_that_always_resumes_starts_from_load_from(capsys):
    assert main(['train', TOY, '--no-validate']) == 0
    weights = 'work_dirs/toy_config/epoch_2.pth'
    assert train('--resume', '--no-validate', options=[f'load_from={weights}']) == 0
    assert f'Load checkpoint from {weights}' in capsys.readouterr().out
    assert [step['iter'] for step in records('run')] == list(range(8))


def test_test_writes_the_metrics_of_a_checkpoint():
    assert train('--no-validate') == 0
    assert main(['test', TOY, 'run/epoch_2.pth', '--out', 'metrics.json']) == 0
    with open('metrics.json') as file:
        assert json.load(file)['toy/count'] == 5


def test_test_refuses_to_evaluate_random_weights(capsys):
    assert main(['test', TOY]) == 1
    assert 'Give a checkpoint' in refusal(capsys)


def test_auto_scale_lr_scales_by_the_batch_size():
    assert train('--auto-scale-lr', options=['auto_scale_lr.base_batch_size=8']) == 0
    assert torch.load('run/epoch_2.pth')['optimizer']['param_groups'][0]['lr'] == pytest.approx(
        0.01
    )


def test_options_keep_the_spaces_in_a_path_and_may_turn_workers_off():
    options = ['work_dir=my runs', 'train_dataloader.persistent_workers=True']
    assert main(['train', TOY, '--no-validate', '--cfg-options', *options]) == 0
    assert len(records('my runs')) == 8


def refusal(capsys):
    lines = capsys.readouterr().err.partition('mmbatch ')[2].strip().splitlines()
    assert 1 <= len(lines) <= 9
    return '\n'.join(lines)


@pytest.mark.parametrize(
    ('args', 'options', 'words'),
    [
        ([], ['train_dataloader.sampler.source_ratio=1,2,3'], ['source_ratio', '3', '2']),
        ([], ['train_dataloader.batch_size=8'], ['batch_size', '8', '4']),
        ([], ['train_dataloader.dataset.datasets.1.size=0'], ['empty']),
        ([], ['default_scope=mmocr'], ['mmocr', 'not installed', 'mmbatch doctor mmocr']),
        ([], ['default_scope=mmbatch'], ["type='mmbatch.Name'"]),
        ([], ['model.type=mmocr.CRNN'], ['mmocr', 'not installed']),
        (
            [],
            ['train_dataloader.sampler.type=mmbatch.MultiSorceSampler'],
            ["mean 'mmbatch.MultiSourceSampler'"],
        ),
        ([], ['train_dataloader.sampler.ratio=1'], ['MultiSourceSampler', "'ratio'"]),
        ([], ['custom_imports.imports=[no_such_module]'], ['no_such_module', 'PYTHONPATH']),
        ([], ['custom_hooks.5.priority=1'], ['custom_hooks.5.priority']),
        ([], ['train_cfg=None'], ['must set train_cfg']),
        ([], ['train_cfg.max_epoch=3'], ['TrainLoop', "unexpected keyword argument 'max_epoch'"]),
        ([], ['train_dataloader.batchsize=3'], ["no option 'batchsize'"]),
        ([], ['max_epochs=3'], ['change nothing', 'train_cfg.max_epochs']),
        ([], ['work_dir'], ['KEY=VALUE']),
        ([], ['a=[1,2'], ['brackets']),
        (['--resume', 'gone.pth'], [], ['gone.pth']),
        (['--resume', TOY], [], ['toy_config.py', 'no checkpoint']),
        (['--auto-scale-lr'], [], ['base_batch_size']),
        (['--launcher', 'pytorch'], [], ['RANK', 'torchrun']),
    ],
)
def test_a_mistake_ends_the_command_with_a_few_lines(capsys, args, options, words):
    assert train(*args, options=options) == 1
    message = refusal(capsys)
    assert all(word in message for word in words), message


@pytest.mark.parametrize('command', ['train', 'test', 'inspect'])
@pytest.mark.parametrize(
    ('option', 'words'),
    [
        ('optim_wrapper.optimizer.lr=nan', 'finite'),
        ('optim_wrapper.optimizer.lr=-1', 'at least 0'),
        ('optim_wrapper.optimizer.lr=fast', 'a number'),
        ('optim_wrapper.optimizer.betas=0.9,nan', 'a number'),
        ('optim_wrapper.clip_grad.max_norm=nan', 'a number'),
        ('optim_wrapper.accumulative_counts=0', 'at least 1'),
        ('param_scheduler.end=0', 'past its begin'),
        ('param_scheduler.step_size=0', 'above 0'),
        ('train_dataloader.num_workers=-1', 'from 0 to 1,024'),
        ('train_dataloader.batch_size=-4', 'from 1 to'),
        ('test_dataloader.batch_size=2.5', 'whole number'),
        (f'train_cfg.max_epochs={10**18}', 'from 1 to'),
        ('train_cfg.max_epochs=1.5', 'whole number'),
        ('train_cfg.max_iters=-1', 'from 1 to'),
        ('train_cfg.val_interval=0', 'at least 1'),
        ('train_cfg.dynamic_intervals=[(1,0)]', 'at least 1'),
        ('default_hooks.checkpoint.interval=0.5', 'whole number'),
        ('default_hooks.logger.interval=0', 'at least 1'),
        ('randomness.seed=-1', 'from 0 to'),
    ],
)
def test_an_impossible_number_is_named_before_anything_is_built(capsys, command, option, words):
    assert main([command, TOY, '--cfg-options', option]) == 1
    message = refusal(capsys)
    assert option.partition('=')[0] in message and words in message and not os.listdir()


def test_numbers_that_mmengine_takes_still_train():
    options = ['train_cfg.max_epochs=2e0', 'train_cfg.val_interval=inf']
    options += ['optim_wrapper.clip_grad.max_norm=1', 'optim_wrapper.clip_grad.norm_type=inf']
    assert train(options=options) == 0
    assert len(records('run')) == 8


def test_a_disk_that_fills_outside_a_save_is_reported_in_one_line(capsys, monkeypatch):
    def fill(*args, **kwargs):
        raise OSError(errno.ENOSPC, 'No space left on device', 'scalars.json')

    monkeypatch.setattr('mmengine.visualization.LocalVisBackend.add_scalars', fill)
    assert train() == 1
    assert "Can't write scalars.json: No space left on device" in refusal(capsys)


def test_a_mistake_in_a_worker_is_reported_without_the_workers_traceback(capsys):
    refuse = 'train_dataloader.dataset.datasets.0.pipeline.0.refuse=3'
    assert train(options=['train_dataloader.num_workers=1', refuse]) == 1
    assert refusal(capsys) == 'train: error: Item 3 is refused.'


@pytest.mark.skipif(torch.cuda.is_available(), reason='needs a machine with no GPU')
def test_amp_on_the_cpu_is_refused(capsys):
    assert train('--amp') == 1
    assert 'needs a GPU or NPU' in refusal(capsys)


def test_a_missing_config_lists_the_installed_ones(capsys):
    assert train(config='no/such.py') == 1
    message = refusal(capsys)
    assert 'no/such.py' in message
    assert 'mmbatch::pose/rtmo-s_mixed.py' in message


@needs_mmpose
def test_missing_data_is_named_before_anything_is_built(capsys, tmp_path):
    assert train(config='mmbatch::pose/yoloxpose-s_mixed.py') == 1
    message = refusal(capsys)
    assert str(tmp_path / 'data/crowdpose/images') in message
    assert 'train_dataloader.dataset.datasets.1.data_prefix' in message
    assert not (tmp_path / 'run').exists()


@needs_mmpose
@pytest.mark.parametrize(
    ('option', 'words'),
    [
        ({'val_dataloader.dataset.data_prefix.img': 'val2071'}, ['val2071', 'does not exist']),
        (
            {
                'model.data_preprocessor.batch_augments.0.type': 'mmbatch.BatchSyncRandomResize',
                'model.data_preprocessor.batch_augments.0.random_size_range': (100, 120),
            },
            ['100', '120', '32'],
        ),
        (
            {'train_dataloader.batch_sampler': {'type': 'mmdet.TrackAspectRatioBatchSampler'}},
            ['group_by_aspect'],
        ),
    ],
)
def test_a_mistake_in_a_pose_recipe_ends_it_with_a_few_lines(capsys, real_data, option, words):
    assert train(config=pose_config('.', 'yoloxpose-s', real_data, option)) == 1
    message = refusal(capsys)
    assert all(word in message for word in words), message


def test_a_bug_keeps_its_traceback(monkeypatch):
    monkeypatch.setattr(TinyNet, 'forward', lambda *args, **kwargs: 1 / 0)
    with pytest.raises(ZeroDivisionError):
        train()


def test_help_imports_no_torch_and_has_what_mim_looks_for():
    command = [sys.executable, '-X', 'importtime', ROOT / 'tools/train.py', '-h']
    done = subprocess.run(command, env=environment(), capture_output=True, text=True)
    assert '--launcher' in done.stdout
    assert not re.search(r'\| +torch\b', done.stderr)


FAKE_SRUN = """#!/usr/bin/env bash
while [[ $1 == --* ]]; do echo "$1" >>srun.txt; shift; done
export SLURM_NTASKS=2 SLURM_NODELIST='node[1-2]'
SLURM_PROCID=1 SLURM_LOCALID=1 "$@" &
SLURM_PROCID=0 SLURM_LOCALID=0 "$@" && wait $!
"""


def test_two_slurm_tasks_with_sync_batch_norm_learn_what_one_process_learns(tmp_path):
    for name, text in {'srun': FAKE_SRUN, 'scontrol': '#!/bin/sh\necho 127.0.0.1 other'}.items():
        (tmp_path / name).write_text(text)
        (tmp_path / name).chmod(0o755)
    env = environment(PATH=f'{tmp_path}:{os.environ["PATH"]}', GPUS='2')
    del env['MASTER_ADDR']
    halves = ['train_dataloader.batch_size=2', 'train_dataloader.sampler.batch_size=2']
    script = [ROOT / 'tools/slurm_train.sh', 'short', 'my job', TOY, 'two tasks']
    alike = ['randomness.seed=1', 'model.sync_norm=True', 'model.dropout=0']
    options = ['--cfg-options', *alike, *halves]
    done = subprocess.run([*script, *options], env=env, capture_output=True, text=True, timeout=200)
    assert done.returncode == 0, done.stderr[-3000:]
    asked = (tmp_path / 'srun.txt').read_text().splitlines()
    assert {'--partition=short', '--job-name=my job', '--gres=gpu:2', '--ntasks=2'} <= set(asked)

    assert train(options=alike) == 0
    one, two = (torch.load(f'{name}/epoch_2.pth')['state_dict'] for name in ('run', 'two tasks'))
    torch.testing.assert_close(two, one, atol=1e-4, rtol=1e-4)
