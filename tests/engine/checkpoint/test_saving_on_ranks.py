"""Saves that fail, and signals that ask for one, in real processes."""

import os
import signal
import subprocess
import sys
import time

import pytest
import torch
from mmengine.hooks import Hook
from mmengine.registry import HOOKS

from tests.engine.checkpoint.test_kills import last_checkpoint, rewritten
from tests.engine.checkpoint.test_saving import config_of, cut, names
from tests.harness import ROOT
from tests.harness.configs import write_config
from tests.harness.processes import environment, finish, launch, output
from tests.harness.recorder import records
from tests.harness.token_runs import write_token_run

ZERO = {'optim_wrapper.optimizer': dict(type='ZeroRedundancyOptimizer', optimizer_type='Adam')}


def written(folder, *hooks, options=None, **saves):
    folder.mkdir(exist_ok=True)
    config = config_of(folder, dict(type='Recorder'), *hooks, options=options, **saves)
    config.custom_imports = dict(imports=['tests.harness', __name__])
    return write_config(config, folder)


def assert_same_end(folder, other):
    ours, theirs = last_checkpoint(folder), last_checkpoint(other)
    assert len(ours['optimizer']['state']) == 6
    torch.testing.assert_close(ours['state_dict'], theirs['state_dict'], rtol=0, atol=0)
    torch.testing.assert_close(
        ours['optimizer']['state'], theirs['optimizer']['state'], rtol=0, atol=0
    )


@pytest.mark.parametrize(
    ('hook', 'options', 'words'),
    [
        (dict(type='Overflow', what='buffer', step=9), {}, 'running_var is not finite on rank 1'),
        (dict(type='Overflow', what='optimizer', step=9), ZERO, 'is not finite on rank 1'),
        (dict(type='FillDisk', step=8), {}, 'No space left on device'),
    ],
    ids=['a buffer', 'a shard of ZeRO', 'a full disk'],
)
def test_all_ranks_stop_with_the_same_message_when_one_cannot_save(tmp_path, hook, options, words):
    config = written(tmp_path, hook, options=options)
    assert launch('train', config, tmp_path, ranks=2) == [1, 1], output(tmp_path)
    for rank in (0, 1):
        log = (tmp_path / f'rank{rank}.log').read_text()
        assert words in log and 'Traceback' not in log, log
    assert names(tmp_path) == ['iter_3.pth', 'iter_6.pth']


@HOOKS.register_module()
class Remembered(Hook):
    """Rank 0 alone has kept ten damaged files, as when only its copy of the data is the old one."""

    def before_train(self, runner):
        if runner.rank == 0:
            runner.train_dataloader.damaged.files = {f'{number}.jpg': [] for number in range(10)}


def test_all_ranks_stop_when_one_knows_of_too_many_damaged_files(tmp_path):
    config, work = rewritten(write_token_run(tmp_path), {}, ['Remembered']), tmp_path / 'work'
    next(tmp_path.glob('day/*/*')).write_bytes(b'')
    imports = f'custom_imports.imports=[{__name__}]'
    assert launch('train', config, work, '--cfg-options', imports, ranks=2) == [1, 1]
    for rank in (0, 1):
        assert 'passed over 11 damaged' in (work / f'rank{rank}.log').read_text()


def test_zero_saves_at_sigterm_and_all_ranks_pass_over_a_checkpoint_that_is_cut_short(tmp_path):
    whole, broken = tmp_path / 'whole', tmp_path / 'broken'
    finish('train', written(whole, options=ZERO), whole, ranks=2)
    config = written(broken, dict(type='Killer'), options=ZERO)
    for kill in ('SIGTERM:4', 'SIGTERM:7'):
        statuses = launch('train', config, broken, '--resume', ranks=2, KILL=kill)
        assert statuses == [143, 143], output(broken)
    assert names(broken) == ['iter_6.pth', 'iter_8.pth']
    cut(broken / 'iter_8.pth')
    finish('train', config, broken, '--resume', ranks=2)
    for rank in (0, 1):
        assert [step['iter'] for step in records(broken, rank)] == [*range(8), *range(6, 9)]
    assert_same_end(broken, whole)


@HOOKS.register_module()
class SoftRestart(Hook):
    def before_train_epoch(self, runner):
        optimizer = runner.optim_wrapper.optimizer
        optimizer.param_groups[0]['lr'] /= 2
        for state in optimizer.optim.state.values():
            state['exp_avg'].zero_()


def test_a_replayed_hook_changes_neither_zeros_shards_nor_its_rate_again(tmp_path):
    whole, again, hook = tmp_path / 'whole', tmp_path / 'again', dict(type='SoftRestart')
    finish('train', written(whole, hook, options=ZERO), whole, ranks=2)
    resume = ('--resume', whole / 'iter_6.pth')
    finish('train', written(again, hook, options=ZERO), again, *resume, ranks=2)
    assert_same_end(again, whole)


def test_spawned_workers_outlive_a_sigterm_to_the_whole_group(tmp_path):
    whole, broken = tmp_path / 'whole', tmp_path / 'broken'
    finish('train', written(whole), whole)
    options = {'env_cfg': dict(mp_cfg=dict(mp_start_method='spawn'))}
    for loader in ('train_dataloader', 'val_dataloader'):
        options |= {f'{loader}.num_workers': 1, f'{loader}.persistent_workers': True}
    config = written(broken, dict(type='Killer'), dict(type='StartMethod'), options=options)
    # The first validation, after step 5, has left its worker running.
    assert launch('train', config, broken, KILL='SIGTERM:7') == [143], output(broken)
    log = (broken / 'rank0.log').read_text()
    assert '2 workers by spawn' in log and 'Traceback' not in log, log
    assert last_checkpoint(broken)['meta']['iter'] == 7
    forked = ('--cfg-options', 'env_cfg.mp_cfg.mp_start_method=fork')
    finish('train', config, broken, '--resume', *forked)
    assert records(broken) == records(whole)
    assert_same_end(broken, whole)


@HOOKS.register_module()
class StartMethod(Hook):
    def after_val_epoch(self, runner, metrics=None):
        workers = torch.multiprocessing.active_children()
        print(f'{len(workers)} workers by {torch.multiprocessing.get_start_method()}', flush=True)


# As Slurm does, it kills the tasks at a SIGTERM, and hands SIGUSR1 to each of their processes.
SRUN = """
import os, signal, subprocess, sys
command = sys.argv[1:]
while command[0].startswith('--'):
    command.pop(0)
task = subprocess.Popen(
    command,
    env=dict(os.environ, SLURM_NTASKS='1', SLURM_PROCID='0', SLURM_LOCALID='0'),
    start_new_session=True,
)
signal.signal(signal.SIGTERM, lambda *_: os.killpg(task.pid, signal.SIGKILL))
signal.signal(signal.SIGUSR1, lambda *_: os.killpg(task.pid, signal.SIGUSR1))
sys.exit(task.wait())
"""


def test_a_sigterm_to_the_slurm_script_and_its_group_ends_in_a_checkpoint(tmp_path):
    (tmp_path / 'srun').write_text(f'#!{sys.executable}{SRUN}')
    (tmp_path / 'srun').chmod(0o755)
    options = {'train_cfg.max_epochs': 2000, 'train_dataloader.num_workers': 1}
    config = written(tmp_path, options=options, interval=-1, save_last=False)
    command = [ROOT / 'tools/slurm_train.sh', 'short', 'job', config, tmp_path]
    env = environment(PATH=f'{tmp_path}:{os.environ["PATH"]}', GPUS='1')
    with (tmp_path / 'rank0.log').open('w') as log:
        script = subprocess.Popen(command, env=env, stdout=log, stderr=log, start_new_session=True)
    while not records(tmp_path) and script.poll() is None:
        time.sleep(0.1)
    os.killpg(script.pid, signal.SIGTERM)
    assert script.wait(200) == 143, output(tmp_path)
    assert last_checkpoint(tmp_path)['meta']['iter'] == len(records(tmp_path))
