"""Real runs through tools/train.py, killed and resumed, against runs that never stopped."""

import json
import multiprocessing
import os
import random
import signal
import subprocess
import threading
from pathlib import Path

import pytest
import torch
from mmengine.fileio import LocalBackend
from mmengine.hooks import Hook
from mmengine.registry import HOOKS, MODELS

from mmbatch import compat
from mmbatch.engine.checkpoint import rank_state
from mmbatch.engine.launcher import load_config
from mmbatch.storage import read_ahead
from mmbatch.storage.memory_file import is_supported
from tests.harness.configs import toy_config, write_config
from tests.harness.pose_runs import pose_config
from tests.harness.processes import launch, output
from tests.harness.recorder import records
from tests.harness.token_runs import write_token_run
from tests.harness.toys import TinyNet, sources

IMPORTS = {'custom_imports.imports': ['tests.harness', __name__]}
EVERY_THIRD = dict(
    _delete_=True, type='CheckpointHook', by_epoch=False, interval=3, max_keep_ckpts=1
)


@HOOKS.register_module()
class Killer(Hook):
    """Does what KILL says at a step, to a rank and its workers at once, as a cluster does."""

    def before_train_iter(self, runner, batch_idx, data_batch=None):
        how, step = os.environ.get('KILL', 'never:0').split(':')
        if runner.iter + 1 != int(step):
            return
        if how == 'save':
            LocalBackend.put = _die_half_way
        elif how == 'worker':
            if runner.rank == runner.world_size - 1:
                multiprocessing.active_children()[0].kill()
        elif runner.rank == runner.world_size - 1:
            command = f'kill -{how.removeprefix("SIG")} -{os.getpgrp()}'
            subprocess.run(command, shell=True, start_new_session=True, check=True)


@HOOKS.register_module()
class ReadingAhead(Hook):
    """Reads ahead as on slow storage or, with READ_AHEAD=0, never."""

    def before_run(self, runner):
        read_ahead.SLOW_SECONDS = -1
        read_ahead.THREADS *= os.environ.get('READ_AHEAD') != '0'

    def after_train_iter(self, runner, batch_idx, data_batch=None, outputs=None):
        if any(thread.name == 'read-ahead' for thread in threading.enumerate()):
            runner.logger.info('Files are being read ahead.')


def _die_half_way(backend, content, path):
    Path(path).write_bytes(content[: len(content) // 2])
    os.killpg(0, signal.SIGKILL)


def last_checkpoint(work_dir):
    compat.apply()
    return torch.load(Path(work_dir, 'last_checkpoint').read_text())


def rewritten(path, options, hooks):
    config = load_config(path, IMPORTS | options)
    config.custom_hooks = [*config.get('custom_hooks', []), *({'type': name} for name in hooks)]
    config.dump(path)
    return path


def survive_kills(config, folder, ranks, steps, seed, workers):
    """Kill a run three ways at seeded steps, and compare it with one that never stopped.

    The killed run has the image cache, the annotation index and reading ahead. The other has none.
    """
    rng, work_dir = random.Random(seed), folder / 'killed'
    kills = [f'SIGKILL:{rng.randint(4, 6)}', f'SIGTERM:{rng.randint(7, 8)}', 'save:12', 'never:0']
    for number, kill in enumerate(kills):
        options = f'train_dataloader.num_workers={workers[number % len(workers)]}'
        statuses = launch(
            'train', config, work_dir, '--resume', '--cfg-options', options, ranks=ranks, KILL=kill
        )
        how, step = kill.split(':')
        saved = last_checkpoint(work_dir)['meta']['iter']
        if how == 'SIGTERM':
            assert statuses == [143] * ranks and saved - int(step) in (0, 1), output(work_dir)
        elif how == 'never':
            assert statuses == [0] * ranks and saved == steps, output(work_dir)
        else:
            # The rank that wasn't killed has ended too, with an error.
            assert sorted(statuses) == [-signal.SIGKILL, 1][:ranks], output(work_dir)
            assert saved == (9 if how == 'save' else 3)

    killed = last_checkpoint(work_dir)
    whole_dir, same_seed = folder / 'whole', f'randomness.seed={killed["meta"]["seed"]}'
    plain = ('--cfg-options', same_seed, 'train_cfg.image_cache_gb=0')
    variables = dict(MMBATCH_INDEX='0', READ_AHEAD='0')
    statuses = launch('train', config, whole_dir, *plain, ranks=ranks, **variables)
    assert statuses == [0] * ranks, output(whole_dir)
    for rank in range(ranks):
        for kind in ('step', 'val'):
            whole = {line['iter']: line for line in records(whole_dir, rank, kind)}
            lines = records(work_dir, rank, kind)
            assert whole and {line['iter'] for line in lines} == set(whole)
            assert lines == [whole[line['iter']] for line in lines]
    for key in ('state_dict', 'ema_state_dict', 'optimizer'):
        ours, theirs = (
            saved[key].get('state', saved[key]) for saved in (killed, last_checkpoint(whole_dir))
        )
        torch.testing.assert_close(ours, theirs, rtol=0, atol=0)
    return records(whole_dir)


def test_yolox_pose_survives_kills_across_its_mode_switch(tmp_path, real_data, cache_dir):
    pytest.importorskip('mmpose')
    options = {
        'randomness.seed': None,
        'train_dataloader.batch_size': 2,
        'train_dataloader.sampler.batch_size': 2,
        'train_dataloader.sampler.epoch_size': 16,
        'train_cfg.val_interval': 2,
        'val_dataloader.dataset.indices': 2,
        'default_hooks.checkpoint': EVERY_THIRD,
    }
    config = pose_config(tmp_path, 'yoloxpose-s', real_data, options)
    config = rewritten(config, {}, ['Killer', 'ReadingAhead'])
    steps = survive_kills(config, tmp_path, ranks=2, steps=12, seed=2, workers=[2, 0])
    killed, whole = ((tmp_path / name / 'rank0.log').read_text() for name in ('killed', 'whole'))
    assert f'scale_h: {steps[3]["shape"][2]}' in whole
    assert 'being read ahead' in killed and any((cache_dir / 'index').iterdir())
    assert ('shared by 2 ranks' in killed) == is_supported() and 'cache_hit_rate' not in whole
    assert ['loss_bbox_aux' in step['losses'] for step in steps] == [False] * 4 + [True] * 8


@pytest.mark.parametrize(('ranks', 'by_epoch', 'workers'), [(1, True, [2, 0]), (2, False, [0, 2])])
def test_the_token_label_classifier_survives_kills(tmp_path, ranks, by_epoch, workers):
    options = {
        'default_hooks.checkpoint': EVERY_THIRD,
        'optim_wrapper.accumulative_counts': 2,
        'randomness': dict(seed=None, diff_rank_seed=True),
    }
    if not by_epoch:
        options['train_cfg'] = dict(_delete_=True, by_epoch=False, max_iters=12, val_interval=3)
        options['log_processor.by_epoch'] = False
    hooks = ['Recorder', 'EMAHook', 'Killer', 'ReadingAhead']
    config = rewritten(write_token_run(tmp_path), options, hooks)
    steps = survive_kills(config, tmp_path, ranks, 12, 2 + ranks, workers)
    assert {step['shape'][-1] for step in steps} == {32, 48}


def test_both_ranks_end_when_one_worker_is_killed(tmp_path):
    options = {'train_dataloader.num_workers': 2}
    config, work_dir = rewritten(write_token_run(tmp_path), options, ['Killer']), tmp_path / 'run'
    assert launch('train', config, work_dir, ranks=2, KILL='worker:2') == [1, 1], output(work_dir)
    assert 'DataLoader worker' in (work_dir / 'rank1.log').read_text()


def run_toy(folder, ranks, batch_size, *args, **options):
    """Returns the global batches as sorted (id, pixels), the last learning rate, and max_iters."""
    folder.mkdir()
    options = {
        'train_dataloader.dataset': sources(30, 10),
        'randomness.seed': None,
        **IMPORTS,
        **options,
    }
    config = toy_config(
        folder, **options, custom_hooks=[dict(type='Recorder')], param_scheduler=None
    )
    for owner in (config.train_dataloader, config.train_dataloader.sampler):
        if 'batch_size' in owner:
            owner.batch_size = batch_size
    if any(launch('train', write_config(config, folder), folder, *args, ranks=ranks)):
        raise RuntimeError(output(folder))
    steps = zip(*(records(folder, rank) for rank in range(ranks)), strict=True)
    batches = [
        sorted(pair for part in step for pair in zip(part['ids'], part['pixels'], strict=True))
        for step in steps
    ]
    (end,) = records(folder, kind='end')
    return batches, end['rates']['lr'][0], end['total']


@pytest.mark.parametrize(
    'sampler', [{}, dict(_delete_=True, type='DefaultSampler')], ids=['ours', 'stock']
)
def test_a_run_saved_on_2_ranks_goes_on_with_the_same_batches_on_1_and_4(tmp_path, sampler):
    options = {
        'train_dataloader.sampler': sampler,
        'auto_scale_lr': dict(enable=True, base_batch_size=16),
    }
    whole, rate, _ = run_toy(tmp_path / '2', 2, 4, **options)
    assert (len(whole), rate) == (15, 0.05)
    resume = ('--resume', tmp_path / '2' / 'iter_7.pth')
    for ranks in (1, 4):
        assert run_toy(tmp_path / str(ranks), ranks, 8 // ranks, *resume, **options) == (
            whole[7:],
            0.05,
            15,
        )

    with pytest.raises(RuntimeError, match='global batch size: was 8, is now 4') as refusal:
        run_toy(tmp_path / 'half', 1, 4, *resume, **options)
    advice = str(refusal.value).split()[-2:]
    assert advice == ['--cfg-options', 'train_cfg.on_plan_change=next_epoch']
    # Three fifths of the second epoch are left, and the third.
    assert len(run_toy(tmp_path / 'advised', 1, 4, *resume, *advice, **options)[0]) == 6 + 10


def test_two_ranks_run_the_logged_total_of_steps_at_changing_batch_sizes(tmp_path):
    scales = dict(type='mmbatch.MultiScaleSampler', scales=[32, 64], fix_bs=False)
    options = {
        'train_dataloader.dataset': sources(40, 10),
        'train_dataloader.batch_sampler': scales,
    }
    batches, _, total = run_toy(tmp_path / 'run', 2, 8, **options)
    assert sorted(map(len, batches)) == [4] * 12 + [16] * 12 and total == 24
    assert '[3][8/8]' in (tmp_path / 'run' / 'rank0.log').read_text()


@MODELS.register_module()
class TwoHeads(TinyNet):
    """Has a parameter that only the batches of the second source use."""

    def __init__(self, gradient_bytes):
        super().__init__()
        self.extra = torch.nn.Parameter(torch.ones(()))
        rank_state.MAX_GRADIENT_BYTES = gradient_bytes

    def forward(self, inputs, id, scale, mode):
        result = super().forward(inputs, id, scale, mode)
        if mode == 'loss':
            self.seen[-1]['extra'] = self.extra.item()
            result['loss'] = result['loss'] * (self.extra if id[0] >= 1000 else 1)
        return result


@pytest.mark.parametrize('gradient_bytes', [2**20, 0], ids=['each stored', 'the mean stored'])
def test_a_head_used_only_before_a_mid_accumulation_save_stays_alike_on_all_ranks(
    tmp_path, gradient_bytes
):
    options = {
        'model': dict(type='TwoHeads', gradient_bytes=gradient_bytes),
        'find_unused_parameters': True,
        'optim_wrapper': dict(accumulative_counts=2, optimizer=dict(type='SGD')),
        'train_dataloader.sampler.single_source': True,
        'randomness.seed': 0,
    }
    batches, _, _ = run_toy(tmp_path / 'whole', 2, 4, **options)
    step = next(s for s in range(1, 13, 2) if batches[s][0][0] < 1000 <= batches[s - 1][0][0])
    run_toy(
        tmp_path / 'again', 2, 4, '--resume', tmp_path / 'whole' / f'iter_{step}.pth', **options
    )
    whole, first, second = (
        [line['extra'] for line in records(tmp_path / name, rank)]
        for name, rank in [('whole', 0), ('again', 0), ('again', 1)]
    )
    assert first == second == pytest.approx(whole[step:], rel=1e-5) and first[0] != first[1]


def test_three_ranks_resume_bit_for_bit_but_not_on_other_ranks_if_they_regroup(tmp_path):
    options = {'train_dataloader.sampler': dict(_delete_=True, type='DefaultSampler')}
    options['train_dataloader.batch_sampler'] = dict(type='Regrouping')
    run_toy(tmp_path / 'whole', 3, 2, **options)
    resume = ('--resume', tmp_path / 'whole' / 'iter_3.pth')
    run_toy(tmp_path / 'again', 3, 2, *resume, **options)
    assert records(tmp_path / 'again', 2) == records(tmp_path / 'whole', 2)[3:]
    with pytest.raises(RuntimeError, match='number of ranks: was 3, is now 1'):
        run_toy(tmp_path / 'alone', 1, 6, *resume, **options)
    assert (
        len(
            run_toy(
                tmp_path / 'later', 1, 6, '--resume', tmp_path / 'whole' / 'iter_7.pth', **options
            )[0]
        )
        == 14
    )


STORED = Path(__file__).parent.parent / 'stored'
STORED_OPTIONS = {
    'optim_wrapper.accumulative_counts': 2,
    'train_dataloader.batch_sampler': dict(type='mmbatch.MultiScaleSampler', scales=[32, 48]),
    'train_dataloader.sampler.balance': 0.5,
    'train_dataloader.sampler.labels': [index % 5 // 4 for index in range(40)],
}


def test_a_checkpoint_of_plan_version_1_goes_on_as_its_run_did(tmp_path):
    """Every release must pass this on the stored files as they are: step 7, saved on 2 ranks."""
    resume = ('--resume', STORED / 'plan-v1.pth')
    batches, _, _ = run_toy(tmp_path / 'run', 2, 4, *resume, **STORED_OPTIONS)
    expected = json.loads((STORED / 'plan-v1.json').read_text())
    assert json.loads(json.dumps(batches)) == expected['batches']
    assert [step['scale'] for step in records(tmp_path / 'run', 1)] == expected['scales']
