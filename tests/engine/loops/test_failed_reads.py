"""A run whose storage fails or hangs saves a checkpoint that resumes exactly, if it can."""

import multiprocessing
import os
import signal
import threading
import time

import pytest
import torch
from mmengine.hooks import Hook
from mmengine.registry import HOOKS
from torch import distributed
from torch.utils.data import DataLoader

from mmbatch.distributed import _ranks
from mmbatch.engine.loops import preemption
from mmbatch.errors import ReadError
from tests.engine.checkpoint.test_kills import last_checkpoint
from tests.engine.checkpoint.test_resume import assert_goes_on_as, both_loops
from tests.engine.checkpoint.test_saving import names
from tests.harness.configs import toy_config, write_config
from tests.harness.in_process import train
from tests.harness.processes import finish, launch, output
from tests.harness.recorder import records
from tests.harness.storage import image_items, set_faults, write_images

pytest.importorskip('mmcv')


@HOOKS.register_module()
class SwitchOnce(Hook):
    """As a mode switch does, it makes a change that no checkpoint holds, and remembers that."""

    has_switched = False

    def before_train_epoch(self, runner):
        if runner.epoch == 1 and not self.has_switched:
            self.has_switched = True
            runner.model.net.register_forward_hook(lambda net, inputs, output: output + 1)


@HOOKS.register_module()
class Outage(Hook):
    """From ``step`` on, each read of the given images commits ``fault``."""

    replay_on_resume = False

    def __init__(self, step, paths, fault):
        self.step, self.paths, self.fault = step, paths, fault

    def before_train_iter(self, runner, batch_idx, data_batch=None):
        if runner.iter + 1 == self.step and runner.rank == 0:
            for path in self.paths:
                set_faults(path, *[self.fault] * 50)


@HOOKS.register_module()
class TerminateWhenStuck(Hook):
    """Sends SIGTERM to rank 0 once a read is stuck and ``step`` steps are done."""

    def __init__(self, step, mark):
        self.step, self.mark = step, mark

    def before_run(self, runner):
        def terminate():
            while not (os.path.exists(self.mark) and runner.iter == self.step):
                time.sleep(0.02)
            time.sleep(0.2)
            os.kill(os.getpid(), signal.SIGTERM)

        preemption.PATIENCE = preemption.VALIDATION_PATIENCE = 1.0
        if ranks := _ranks():
            ranks._on_gloo = False  # They wait in the store, as on an accelerator.
        if runner.rank == 0:
            threading.Thread(target=terminate, daemon=True).start()


def config_of(folder, paths, by_epoch=True, **options):
    folder.mkdir(exist_ok=True)
    config = toy_config(folder, by_epoch, **options)
    pipeline = [dict(type='LoadImageFromFile'), dict(type='PixelsAsInputs')]
    config.train_dataloader.dataset = image_items(paths, pipeline)
    config.train_dataloader.sampler = dict(type='DefaultSampler')
    config.train_cfg.image_cache_gb = 0
    config.default_hooks.checkpoint.interval = 100
    config.custom_imports = dict(imports=['tests.harness', 'mmcv.transforms', __name__])
    return config


@pytest.fixture
def paths(tmp_path, monkeypatch):
    import mmcv.transforms  # noqa: F401

    monkeypatch.setattr('mmbatch.storage.read_ahead.THREADS', 0)  # A fault then hits a known step.
    return [str(path) for path in write_images(tmp_path, 20)]


@both_loops
@pytest.mark.parametrize('step', [5, 7])
def test_an_io_error_saves_first_also_at_the_start_of_an_epoch(tmp_path, paths, by_epoch, step):
    def run(folder, *hooks, **options):
        config = config_of(tmp_path / folder, paths, by_epoch, **options)
        config.custom_hooks += [dict(type='SwitchOnce'), *hooks]
        return train(config)

    unbroken = run('whole')
    with pytest.raises(ReadError, match=r'\.jpg: Input/output error'):
        run('broken', dict(type='Outage', step=step, paths=paths, fault='eio'))
    assert names(tmp_path / 'broken') == [f'iter_{step}.pth']
    for path in paths:
        set_faults(path, 'eio')
    assert_goes_on_as(run('broken', resume=True), unbroken, step)


def test_a_run_that_has_taken_no_step_saves_nothing(tmp_path, paths):
    with pytest.raises(FileNotFoundError, match='missing.jpg'):
        train(config_of(tmp_path, [f'{tmp_path}/images/missing.jpg'] * 8))
    assert not names(tmp_path)


def written(folder, paths, workers=0, *hooks):
    config = config_of(folder, paths, **{'train_dataloader.num_workers': workers})
    config.train_cfg.max_epochs, config.train_dataloader.batch_size = 1, 2
    config.custom_hooks = [dict(type='Recorder'), *hooks]
    return write_config(config, folder)


def terminator(step, path):
    return dict(type='TerminateWhenStuck', step=step, mark=f'{path}.stuck')


def test_all_ranks_save_when_one_has_an_io_error_or_a_stuck_read(tmp_path, paths):
    whole, broken = tmp_path / 'whole', tmp_path / 'broken'
    finish('train', written(whole, paths), whole, ranks=2)
    failing, stuck = (paths[records(whole, rank)[n]['ids'][0]] for rank, n in ((0, 2), (1, 4)))

    set_faults(failing, *['eio'] * 50)
    assert launch('train', written(broken, paths), broken, ranks=2) == [1, 1], output(broken)
    assert names(broken) == ['iter_2.pth']
    assert all(failing in (broken / f'rank{rank}.log').read_text() for rank in (0, 1))

    # Rank 1's worker is stuck. Only rank 0 gets the signal, while it waits for rank 1.
    set_faults(failing)
    set_faults(stuck, 'stuck')
    config = written(broken, paths, 1, terminator(4, stuck))
    assert launch('train', config, broken, '--resume', ranks=2) == [143, 143], output(broken)
    assert names(broken) == ['iter_2.pth', 'iter_4.pth'] and 'Traceback' not in output(broken)
    assert f'{stuck} has not returned' in output(broken)

    finish('train', written(broken, paths), broken, '--resume', ranks=2)
    assert all(records(broken, rank) == records(whole, rank) for rank in (0, 1))
    ends = [last_checkpoint(folder)['state_dict'] for folder in (broken, whole)]
    torch.testing.assert_close(*ends, rtol=0, atol=0)


def test_ranks_with_different_numbers_of_batches_stop_with_a_message(tmp_path, paths):
    config = config_of(tmp_path, paths[:5])
    config.train_dataloader.batch_size, config.train_dataloader.sampler.round_up = 2, False
    assert launch('train', write_config(config, tmp_path), tmp_path, ranks=2) == [1, 1]
    assert output(tmp_path).count('more batches on some ranks') == 2


def test_a_slow_batch_is_awaited_in_validation_and_after_torchrun_has_restarted_the_rank(tmp_path):
    def run(is_restart):
        store = distributed.FileStore(str(tmp_path / 'store'))  # torchrun's outlives its ranks too.
        distributed.init_process_group('gloo', store=store, rank=0, world_size=1)
        preemption.PATIENCE = 0.05
        with (listener := preemption.Preemption()).listening():
            listener.begin_loading() if is_restart else os.kill(os.getpid(), signal.SIGTERM)
            list(DataLoader([0.3], None, collate_fn=time.sleep))

    for is_restart in (False, True):
        process = multiprocessing.get_context('fork').Process(target=run, args=(is_restart,))
        process.start()
        process.join()
        assert process.exitcode == 0


@pytest.mark.parametrize(
    ('fault', 'loader', 'saved'),
    [('stuck', 'train', ['iter_3.pth']), ('deaf', 'train', []), ('stuck', 'val', ['iter_10.pth'])],
)
def test_sigterm_in_a_stuck_read_without_workers_names_the_file_and_ends(
    tmp_path, paths, fault, loader, saved
):
    stuck = paths[6]
    config = config_of(tmp_path, paths if loader == 'train' else paths[:4] * 5)
    config.train_dataloader.update(batch_size=2, sampler=dict(type='DefaultSampler', shuffle=False))
    config.train_cfg.max_epochs = 1
    config.val_dataloader.dataset = image_items(paths, config.train_dataloader.dataset.pipeline)
    if fault == 'deaf':  # The swap would read on a thread if the machine is busy.
        config.train_cfg.swap = False
    config.custom_hooks = [terminator(3 if loader == 'train' else 10, stuck)]
    set_faults(stuck, fault)
    assert launch('train', write_config(config, tmp_path), tmp_path) == [143], output(tmp_path)
    assert f'{stuck} has not returned' in output(tmp_path) and names(tmp_path) == saved
