"""What is saved, what is removed, and which file a run goes on from."""

import errno
import math
import os
import shutil
import time
from pathlib import Path

import pytest
import torch
from mmengine.hooks import Hook
from mmengine.registry import HOOKS, LOOPS, MODELS
from mmengine.runner import EpochBasedTrainLoop, find_latest_checkpoint

from mmbatch.errors import InputError
from tests.engine.checkpoint.test_resume import assert_goes_on_as
from tests.harness.configs import toy_config
from tests.harness.in_process import log_of, train
from tests.harness.toys import Count, TinyNet

BEST = dict(save_best='toy/count', rule='greater')


def config_of(folder, *hooks, options=None, **saves):
    """15 steps, of which every third is saved and the last two of those are kept."""
    config = toy_config(folder, **options or {})
    config.default_hooks.checkpoint.update({'interval': 3, 'max_keep_ckpts': 2, **saves})
    config.custom_hooks += hooks
    return config


def stop(config, step):
    config.custom_hooks.append(dict(type='Terminate', step=step))
    with pytest.raises(SystemExit, match='143'):
        train(config)


def resumed(config):
    config.resume = True
    return train(config)


def names(folder):
    return sorted(path.name for path in Path(folder).glob('*.pth'))


def contents(folder):
    return {path.name: path.read_bytes() for path in Path(folder).glob('*.pth')}


def cut(path):
    path.write_bytes(path.read_bytes()[:-2000])


def remove_index(folder):
    """Leave the folder as MMEngine or the first release would have."""
    Path(folder, '.checkpoints.json').unlink()


@pytest.fixture(scope='module')
def unbroken(tmp_path_factory):
    return train(config_of(tmp_path_factory.mktemp('unbroken')))


@pytest.fixture
def improving(monkeypatch):
    scores = iter(range(99))
    monkeypatch.setattr(Count, 'compute_metrics', lambda *_: {'count': next(scores)})


@HOOKS.register_module()
class Overflow(Hook):
    """Makes one value of the last rank infinite after a step, where no loss shows it yet."""

    priority = 'LOW'

    def __init__(self, what, step):
        self.what, self.step = what, step

    def after_train_iter(self, runner, batch_idx, data_batch=None, outputs=None):
        if runner.iter + 1 != self.step or runner.rank != runner.world_size - 1:
            return
        net = getattr(runner.model, 'module', runner.model).net
        optimizer = runner.optim_wrapper.optimizer
        average = next(hook.ema_model for hook in runner.hooks if hasattr(hook, 'ema_model'))
        tensor = {
            'parameter': net[0].weight,
            'buffer': net[1].running_var,
            'average': average.module.net[0].weight,
            'optimizer': next(iter(getattr(optimizer, 'optim', optimizer).state.values()))[
                'exp_avg_sq'
            ],
            'gradient': net[0].weight.grad,
        }[self.what]
        tensor.data.view(-1)[0] = math.inf


@pytest.mark.parametrize(
    ('what', 'named'),
    [
        ('parameter', "model's net.0.weight"),
        ('buffer', "model's net.1.running_var"),
        ('average', 'moving average of net.0.weight'),
        ('optimizer', "optimiser's exp_avg_sq of net.0.weight"),
        ('gradient', 'accumulated gradient of net.0.weight'),
    ],
)
def test_what_has_diverged_is_not_saved_and_the_good_checkpoints_stay(tmp_path, what, named):
    options = {'optim_wrapper.accumulative_counts': 2}
    with pytest.raises(InputError, match=f'{named} is not finite. So iter_9.pth is not saved'):
        train(config_of(tmp_path, dict(type='Overflow', what=what, step=9), options=options))
    assert names(tmp_path) == ['iter_3.pth', 'iter_6.pth']
    assert len(resumed(config_of(tmp_path, options=options)).model.seen) == 9


def test_sigterm_does_not_save_what_has_diverged(tmp_path):
    hooks = dict(type='Overflow', what='buffer', step=7), dict(type='Terminate', step=7)
    with pytest.raises(InputError, match='iter_7.pth is not saved'):
        train(config_of(tmp_path, *hooks))
    assert names(tmp_path) == ['iter_3.pth', 'iter_6.pth']


def test_a_better_score_does_not_save_what_has_diverged(tmp_path, improving):
    hook = dict(type='Overflow', what='buffer', step=10)
    with pytest.raises(InputError, match='best_toy_count_iter_10.pth is not saved'):
        train(config_of(tmp_path, hook, interval=-1, **BEST))
    assert names(tmp_path) == ['best_toy_count_iter_5.pth']


@MODELS.register_module()
class Masked(TinyNet):
    def __init__(self):
        super().__init__()
        self.register_buffer('mask', torch.full((3, 3), -math.inf).triu(1))
        self.register_buffer('unset', torch.tensor(math.nan))
        self.observer = torch.ao.quantization.MinMaxObserver()


def test_buffers_that_began_infinite_are_saved_and_resumed(tmp_path):
    options = {'model.type': 'Masked'}
    stop(config_of(tmp_path, options=options), 4)
    model = resumed(config_of(tmp_path, options=options)).model
    assert names(tmp_path) == ['iter_12.pth', 'iter_15.pth']
    assert model.mask[0, 1] == -math.inf and model.observer.min_val == math.inf


@pytest.mark.parametrize('by_epoch', [True, False])
def test_five_sigterms_leave_no_more_than_max_keep_ckpts(tmp_path, unbroken, by_epoch):
    saves = dict(by_epoch=by_epoch, interval=1 if by_epoch else 6)
    for step in (2, 4, 7, 8, 11):
        stop(config_of(tmp_path, options={'resume': True}, **saves), step)
        assert len(names(tmp_path)) <= 2 and f'iter_{step}.pth' in names(tmp_path)
    assert_goes_on_as(resumed(config_of(tmp_path, **saves)), unbroken, 11)
    assert len(names(tmp_path)) == 2


@pytest.mark.parametrize('listed', [True, False], ids=['listed', 'unlisted'])
@pytest.mark.parametrize('how', ['renamed', 'copied'])
def test_a_moved_folder_resumes_its_own_weights_and_leaves_the_old_name_alone(
    tmp_path, unbroken, improving, how, listed
):
    old, new = tmp_path / 'old', tmp_path / 'new'
    stop(config_of(old, **BEST), 7)
    (shutil.move if how == 'renamed' else shutil.copytree)(old, new)
    if not listed:
        remove_index(new)
    stop(config_of(old, options={'randomness.seed': 8}, **BEST), 7)
    others = contents(old)
    assert_goes_on_as(resumed(config_of(new, published_keys='state_dict', **BEST)), unbroken, 7)
    assert contents(old) == others
    kept = [name for name in names(new) if '-' not in name]
    assert kept == ['best_toy_count_iter_15.pth', 'iter_12.pth', 'iter_15.pth']
    assert find_latest_checkpoint(new) == str(new / 'iter_15.pth')


@pytest.mark.parametrize('listed', [True, False], ids=['listed', 'unlisted'])
def test_a_copy_resumes_from_out_dir_and_removes_nothing_of_the_original(
    tmp_path, unbroken, improving, listed
):
    saves = dict(out_dir=str(tmp_path / 'out'), **BEST)
    stop(config_of(tmp_path / 'a', **saves), 7)
    shutil.copytree(tmp_path / 'a', tmp_path / 'b')
    if not listed:
        remove_index(tmp_path / 'b')
    original = contents(tmp_path / 'out/a')
    assert_goes_on_as(resumed(config_of(tmp_path / 'b', **saves)), unbroken, 7)
    assert contents(tmp_path / 'out/a') == original and len(names(tmp_path / 'out/b')) == 3


def test_files_in_out_dir_that_another_run_has_overwritten_are_not_resumed(tmp_path):
    saves = dict(out_dir=str(tmp_path / 'out'))
    stop(config_of(tmp_path / 'a', **saves), 7)
    shutil.move(tmp_path / 'a', tmp_path / 'b')
    stop(config_of(tmp_path / 'a', options={'randomness.seed': 8}, **saves), 7)
    with pytest.raises(InputError, match="another run's"):
        resumed(config_of(tmp_path / 'b', **saves))


def test_a_named_checkpoint_does_not_remove_the_files_whose_names_it_remembers(tmp_path, improving):
    for folder in 'ab':
        stop(config_of(tmp_path / folder, **BEST), 7)
    before = [contents(tmp_path / folder) for folder in 'ab']
    train(config_of(tmp_path / 'b', max_keep_ckpts=1, **BEST), tmp_path / 'a/iter_7.pth')
    assert contents(tmp_path / 'a') == before[0]
    assert contents(tmp_path / 'b').items() > before[1].items()


def blank(path):
    content = path.read_bytes()
    path.write_bytes(content[:500] + bytes(500) + content[1000:])


@pytest.mark.parametrize('damage', [cut, blank, Path.unlink], ids=['cut', 'blanked', 'gone'])
def test_a_damaged_last_checkpoint_gives_way_to_the_same_runs_previous_one(
    tmp_path, unbroken, damage
):
    stop(config_of(tmp_path, options={'randomness.seed': 8}, interval=100), 7)
    stop(config_of(tmp_path), 8)
    damage(tmp_path / 'iter_8.pth')
    runner = resumed(config_of(tmp_path))
    assert_goes_on_as(runner, unbroken, 6)
    assert f'goes on from its previous one, {tmp_path / "iter_6.pth"}' in log_of(runner)
    assert 'iter_7.pth' in names(tmp_path)


@pytest.mark.parametrize('folder', ['original', 'copy'])
def test_with_no_index_a_damaged_last_checkpoint_is_an_error_whose_advice_works(
    tmp_path, unbroken, folder
):
    stop(config_of(tmp_path / 'original', options={'randomness.seed': 8}, interval=100), 7)
    stop(config_of(tmp_path / 'original'), 8)
    remove_index(tmp_path / 'original')
    shutil.copytree(tmp_path / 'original', tmp_path / 'copy')
    cut(tmp_path / folder / 'iter_8.pth')
    before = contents(tmp_path / folder)
    with pytest.raises(InputError, match='no earlier one is known.*--resume FILE'):
        resumed(config_of(tmp_path / folder))
    assert contents(tmp_path / folder) == before
    runner = train(config_of(tmp_path / folder), tmp_path / folder / 'iter_6.pth')
    assert_goes_on_as(runner, unbroken, 6)
    assert contents(tmp_path / folder)['iter_7.pth'] == before['iter_7.pth']


def test_a_loop_that_is_not_ours_gets_the_same_care_from_the_launcher(tmp_path):
    def config(folder, *hooks):
        options = {'train_cfg.type': 'OwnLoop', 'resume': True}
        return config_of(tmp_path / folder, *hooks, options=options)

    with pytest.raises(InputError, match='iter_9.pth is not saved'):
        train(config('a', dict(type='Overflow', what='buffer', step=9)), launched=True)
    shutil.move(tmp_path / 'a', tmp_path / 'b')
    assert f'from {tmp_path / "b/iter_6.pth"}' in log_of(train(config('b'), launched=True))


@LOOPS.register_module()
class OwnLoop(EpochBasedTrainLoop):
    pass


def test_a_step_that_the_hook_and_a_sigterm_both_save_counts_once(tmp_path, monkeypatch):
    monkeypatch.setattr(time, 'strftime', lambda *_: '20240101_000000')  # Within one second.
    stop(config_of(tmp_path), 6)
    stop(config_of(tmp_path, options={'resume': True}), 8)
    assert names(tmp_path) == ['iter_6.pth', 'iter_8.pth']


def test_an_empty_pointer_gives_way_to_the_newest_checkpoint(tmp_path, unbroken):
    stop(config_of(tmp_path), 8)
    (tmp_path / 'last_checkpoint').write_text('')
    assert_goes_on_as(resumed(config_of(tmp_path)), unbroken, 8)


def test_a_damaged_checkpoint_is_an_error_if_named_or_if_no_other_is_the_runs(tmp_path):
    stop(config_of(tmp_path, options={'randomness.seed': 8}), 2)
    stop(config_of(tmp_path), 4)
    cut(tmp_path / 'iter_4.pth')
    with pytest.raises(InputError, match='iter_4.pth: it is cut short'):
        train(config_of(tmp_path), tmp_path / 'iter_4.pth', launched=True)
    cut(tmp_path / 'iter_3.pth')
    with pytest.raises(InputError, match='no earlier one is known'):
        resumed(config_of(tmp_path))
    assert names(tmp_path) == ['iter_2.pth', 'iter_3.pth', 'iter_4.pth']


@HOOKS.register_module()
class FillDisk(Hook):
    """From a step on, a checkpoint is half written."""

    def __init__(self, step):
        self.step = step

    def before_train_iter(self, runner, batch_idx, data_batch=None):
        if runner.iter + 1 == self.step:
            save = runner.save_checkpoint

            def save_half(folder, name, **options):
                save(folder, name, **options)
                cut(Path(folder, name))
                raise OSError(errno.ENOSPC, 'No space left on device')

            runner.save_checkpoint = save_half


def test_a_full_disk_is_reported_and_leaves_no_partial_file(tmp_path, unbroken):
    with pytest.raises(InputError, match=r"Can't save .*iter_9.pth: No space left on device\."):
        train(config_of(tmp_path, dict(type='FillDisk', step=8)))
    assert names(tmp_path) == ['iter_3.pth', 'iter_6.pth'] and not list(tmp_path.glob('*.partial'))
    assert_goes_on_as(resumed(config_of(tmp_path)), unbroken, 6)


def test_a_checkpoint_is_on_the_disk_before_it_has_its_name(tmp_path, monkeypatch):
    synced, path = {}, tmp_path / 'iter_15.pth'
    monkeypatch.setattr(os, 'fsync', lambda file: synced.update({os.fstat(file)[1]: path.exists()}))
    train(config_of(tmp_path, interval=15))
    assert synced[path.stat().st_ino] is False
