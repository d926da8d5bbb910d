"""A run owns its folders, and a bare ``--resume`` continues the run last started there."""

import errno
import os
import shutil
import signal
import subprocess
import sys
import tempfile
import time
from contextlib import contextmanager
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch
from mmengine.hooks import Hook
from mmengine.registry import HOOKS, MODELS

from mmbatch.cli.main import main
from mmbatch.engine.checkpoint.reading import read_checkpoint
from mmbatch.errors import InputError
from mmbatch.storage import folder_lock
from mmbatch.storage.folder_lock import is_locked, lock_folder
from tests.engine.checkpoint.test_resume import assert_goes_on_as
from tests.engine.checkpoint.test_saving import config_of, contents, resumed, stop
from tests.harness.configs import TOY_CONFIG
from tests.harness.in_process import log_of, train
from tests.harness.recorder import records
from tests.harness.toys import TinyNet

# Holds a folder's lock until its input ends. Its forked worker outlives it.
HOLDER = """
import os, sys, time
from mmbatch.storage.folder_lock import lock_folder
lock = lock_folder(sys.argv[1])
lock.name_holder(is_stopping=sys.argv[2] == 'True')
print(flush=True) if os.fork() else time.sleep(600)
sys.stdin.read()
"""


@contextmanager
def other_job(folder, is_stopping=False):
    command = [sys.executable, '-c', HOLDER, str(folder), str(is_stopping)]
    pipes = dict(stdin=subprocess.PIPE, stdout=subprocess.PIPE)
    with subprocess.Popen(command, start_new_session=True, **pipes) as job:
        try:
            assert job.stdout.readline()
            yield job
        finally:
            os.killpg(job.pid, signal.SIGKILL)


def command(folder, *args, name='train'):
    return main([name, str(TOY_CONFIG), *map(str, args), '--work-dir', str(folder)])


def files(folder):
    return {path: path.is_file() and path.read_bytes() for path in Path(folder).rglob('*')}


@HOOKS.register_module()
class Do(Hook):
    """Calls ``Do.action`` before the second step."""

    replay_on_resume = False

    def before_train_iter(self, runner, **_):
        if runner.iter == 1:
            Do.action(runner)


@pytest.fixture
def doing(monkeypatch):
    def hook(action):
        monkeypatch.setattr(Do, 'action', action, raising=False)
        return dict(type='Do')

    return hook


def test_a_second_job_is_refused_before_it_writes_and_a_killed_one_blocks_nothing(tmp_path, capsys):
    assert command(tmp_path) == 0
    with other_job(tmp_path) as job:
        before = files(tmp_path)
        assert command(tmp_path, '--resume') == 1 and files(tmp_path) == before
        assert (
            f'Another job is training in {tmp_path}: process {job.pid}' in capsys.readouterr().err
        )
        with pytest.raises(InputError, match='Another job'):  # As under a host's own script.
            train(config_of(tmp_path))
        assert command(tmp_path, tmp_path / 'epoch_2.pth', name='test') == 0
        job.kill()
        job.wait()
        assert command(tmp_path, '--resume') == 0


def test_a_job_waits_for_one_that_is_saving_its_last_checkpoint(tmp_path, monkeypatch, capsys):
    stop(config_of(tmp_path), 2)
    assert (tmp_path / '.lock').read_text().endswith('(stopping)')
    with other_job(tmp_path, is_stopping=True) as job:
        monkeypatch.setattr(time, 'sleep', lambda _: job.stdin.close())
        lock = lock_folder(tmp_path)
    assert lock and f'Waiting for process {job.pid}' in capsys.readouterr().err


@pytest.mark.parametrize('launched', [True, False])
def test_a_run_holds_its_folder_until_it_ends_in_any_way(tmp_path, doing, launched):
    def is_locked_for_others():
        if not (child := os.fork()):
            os._exit(is_locked(tmp_path))
        return bool(os.waitpid(child, 0)[1])

    with pytest.raises(SystemExit, match='True') as kept:
        hook = doing(lambda _: sys.exit(is_locked_for_others()))
        train(config_of(tmp_path, hook), launched=launched)
    assert kept.traceback and not is_locked_for_others()
    runner = train(config_of(tmp_path), launched=launched)
    assert runner.iter == 15 and not is_locked_for_others()


def failing(code):
    def fail(*args, **kwargs):
        raise OSError(code, os.strerror(code))

    return fail


@pytest.mark.parametrize('code', [errno.ENOLCK, errno.ENOSYS])
def test_a_file_system_without_locks_does_not_stop_a_run(tmp_path, monkeypatch, code):
    monkeypatch.setattr(os, 'lockf', failing(code))
    assert "can't be locked" in log_of(train(config_of(tmp_path), launched=True))


def test_a_bare_resume_never_takes_an_older_runs_weights(tmp_path, doing, capsys):
    assert command(tmp_path / 'teacher') == command(tmp_path / 'run') == 0
    weights = tmp_path / 'teacher/epoch_1.pth'
    with pytest.raises(SystemExit):
        train(config_of(tmp_path / 'run', doing(lambda _: sys.exit())), launched=True)
    assert f'--resume {tmp_path / "run/epoch_2.pth"}' in capsys.readouterr().out
    assert command(tmp_path / 'run', '--resume', '--cfg-options', f'load_from={weights}') == 0
    assert f'Load checkpoint from {weights}' in capsys.readouterr().out
    assert [step['iter'] for step in records(tmp_path / 'run')] == [*range(8)] * 2


def test_a_bare_resume_goes_on_from_the_file_that_the_last_run_began_with(tmp_path, doing):
    whole = train(config_of(tmp_path / 'a', interval=1, max_keep_ckpts=-1))
    stop(config_of(tmp_path / 'b', options={'randomness.seed': 8}), 7)
    with pytest.raises(SystemExit):
        train(config_of(tmp_path / 'b', doing(lambda _: sys.exit())), tmp_path / 'a/iter_1.pth')
    assert_goes_on_as(resumed(config_of(tmp_path / 'b')), whole, 1)
    assert (tmp_path / 'a/iter_1.pth').exists()


def test_work_folders_of_one_name_cannot_share_an_out_dir_but_one_may_move(tmp_path):
    saves = dict(out_dir=str(tmp_path / 'out'))
    stop(config_of(tmp_path / 'a/run', **saves), 4)
    before = contents(tmp_path / 'out/run')
    shutil.copytree(tmp_path / 'a', tmp_path / 'copy')
    with pytest.raises(InputError, match=f'checkpoints of the work folder {tmp_path}/a/run'):
        resumed(config_of(tmp_path / 'copy/run', **saves))
    shutil.move(tmp_path / 'a', tmp_path / 'moved')
    with pytest.raises(InputError, match='another name, or another out_dir'):
        train(config_of(tmp_path / 'b/run', **saves))
    assert contents(tmp_path / 'out/run') == before
    assert len(resumed(config_of(tmp_path / 'moved/run', **saves)).model.seen) == 11


@MODELS.register_module()
class Renamed(TinyNet):
    def __init__(self, name, size=1, frozen=False):
        super().__init__()
        self.add_module(name, type(self.net[0])(size, 1).requires_grad_(not frozen))


@pytest.mark.parametrize('frozen', [False, True])
def test_a_resume_refuses_a_renamed_or_resized_module(tmp_path, frozen):
    def config(**model):
        return config_of(tmp_path, options={'model': dict(type='Renamed', frozen=frozen, **model)})

    stop(config(name='neck'), 2)
    with pytest.raises(InputError, match='it lacks fpn.weight, and 1 more. The model has no neck'):
        resumed(config(name='fpn'))
    resized = config(name='neck', size=2)
    with pytest.raises(InputError, match="moving average doesn't fit the model: size mismatch"):
        train(resized, tmp_path / 'iter_2.pth', launched=True)
    resized.custom_hooks = []
    with pytest.raises(InputError, match=r'neck.weight has the shape \(1, 1\), not \(1, 2\)'):
        resumed(resized)


def test_a_deleted_work_folder_is_named_as_the_cause(tmp_path, doing):
    hook = doing(lambda runner: shutil.rmtree(runner.work_dir))
    with pytest.raises(InputError, match='was deleted or moved during the run'):
        train(config_of(tmp_path / 'run', hook), launched=True)


def test_a_read_only_work_folder_is_refused_with_advice(tmp_path, monkeypatch, capsys):
    assert command(tmp_path) == 0
    # Permissions don't stop root, so fail as a read-only mount does.
    monkeypatch.setattr(tempfile, 'TemporaryFile', failing(errno.EROFS))
    monkeypatch.setattr(
        os, 'makedirs', lambda path, **_: os.path.isdir(path) or failing(errno.EROFS)()
    )
    assert command(tmp_path, '--resume') == 1
    assert 'Read-only file system. Give another --work-dir. To resume' in capsys.readouterr().err
    assert command(tmp_path / 'new') == 1
    assert 'Read-only file system. Give another --work-dir.' in capsys.readouterr().err


@pytest.mark.parametrize('launched', [True, False])
def test_a_refused_resume_leaves_the_folder_to_its_earlier_run(tmp_path, launched):
    stop(config_of(tmp_path / 'run'), 7)
    other = {'train_dataloader.batch_size': 2, 'train_dataloader.sampler.batch_size': 2}
    stop(config_of(tmp_path / 'other', options=other), 2)
    with pytest.raises(InputError, match='The plan has changed'):
        train(config_of(tmp_path / 'run'), tmp_path / 'other/iter_2.pth', launched=launched)
    assert len(resumed(config_of(tmp_path / 'run')).model.seen) == 8


@pytest.mark.parametrize('keys', [['state_dict'], ['state_dict', 'meta']])
def test_a_resume_from_published_weights_is_refused_and_keeps_the_last_checkpoint(tmp_path, keys):
    stop(config_of(tmp_path / 'run'), 7)
    saved = read_checkpoint(str(tmp_path / 'run/iter_7.pth'))
    torch.save({key: saved[key] for key in keys}, tmp_path / 'weights.pth')
    with pytest.raises(InputError, match='weights.pth: it has weights, but .* set load_from'):
        train(config_of(tmp_path / 'run'), tmp_path / 'weights.pth', launched=True)
    assert len(resumed(config_of(tmp_path / 'run')).model.seen) == 8


def test_an_out_dir_in_the_home_folder_is_claimed_where_the_checkpoints_go(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv('HOME', str(tmp_path / 'home'))
    stop(config_of(tmp_path / 'run', out_dir='~/out'), 2)
    assert {'.work_dir', 'iter_2.pth'} <= set(os.listdir('home/out/run'))
    assert not Path('~').exists()


def test_a_resume_refuses_a_renamed_module_under_a_loop_of_the_users(tmp_path):
    config = config_of(tmp_path, options={'model': dict(type='Renamed', name='neck')})
    config.train_cfg, config.custom_hooks = dict(type='OwnLoop', max_epochs=1), []
    train(config, launched=True)
    config.model.name, config.train_cfg.max_epochs, config.resume = 'fpn', 2, True
    with pytest.raises(InputError, match='it lacks fpn.weight'):
        train(config, launched=True)


def test_a_hosts_script_chooses_its_checkpoint_after_the_stopping_jobs_save(tmp_path, monkeypatch):
    stop(config_of(tmp_path), 2)
    (tmp_path / 'last_checkpoint').rename(tmp_path / 'unsaved')
    with other_job(tmp_path, is_stopping=True) as job:

        def save_and_end(_):
            (tmp_path / 'unsaved').rename(tmp_path / 'last_checkpoint')
            job.stdin.close()
            job.wait()

        monkeypatch.setattr(
            folder_lock, 'time', SimpleNamespace(monotonic=time.monotonic, sleep=save_and_end)
        )
        assert len(resumed(config_of(tmp_path)).model.seen) == 13
