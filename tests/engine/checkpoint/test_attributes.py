"""Hooks, models and transforms that keep state outside any ``state_dict``."""

import json
import random
from collections import Counter, defaultdict, deque
from pathlib import Path

import numpy as np
import pytest
import torch
from mmengine.dataset import Compose
from mmengine.hooks import Hook
from mmengine.registry import DATA_SAMPLERS, HOOKS, MODELS, TRANSFORMS
from torch import nn

from mmbatch import compat
from mmbatch.engine.checkpoint.serialization import pack, stamp, unpack
from mmbatch.hosts.mmengine.runner import unwrapped_model
from tests.engine.checkpoint.test_resume import assert_goes_on_as
from tests.engine.checkpoint.test_schedules import as_released
from tests.engine.loops.test_train import LOADER, NO_SAVES, both_loops
from tests.harness.configs import toy_config, write_config
from tests.harness.in_process import log_of, train
from tests.harness.processes import launch, output
from tests.harness.recorder import records
from tests.harness.toys import Noise, TinyNet, sources

STORED = Path(__file__).parent.parent / 'stored'


def with_hooks(folder, *hooks, by_epoch=True, **options):
    return toy_config(folder, by_epoch, custom_hooks=[*hooks, dict(type='EMAHook')], **options)


def unrestored(runner):
    return log_of(runner).partition('It does not restore:')[2]


class Meter:
    def __init__(self):
        self.total = 0.0


@HOOKS.register_module()
class Anneal(Hook):
    """Sets the loss's gain from all that it has counted, drawn and seen."""

    def __init__(self, decay=0.9, level=1.0):
        self.decay, self.level = decay, level
        self.meter, self.recent, self.draws = Meter(), deque(maxlen=3), np.random.default_rng(0)
        self.epochs, self.is_fresh = 0, False

    def before_train_epoch(self, runner):
        self.epochs, self.is_fresh = self.epochs + 1, True

    def after_train_iter(self, runner, outputs, **_):
        self.level *= self.decay
        self.meter.total += outputs['loss'].item()
        self.recent.append(outputs['loss'].detach())
        parts = self.level, self.meter.total / 9, sum(self.recent).item() / 9, self.draws.random()
        unwrapped_model(runner).gain = (sum(parts) + self.epochs + self.is_fresh) / 9
        self.is_fresh = False


@HOOKS.register_module()
class AnnealWithState(Hook):
    def __init__(self, decay=0.9):
        self.decay, self.level = decay, 1.0

    def after_train_iter(self, runner, **_):
        runner.model.gain = self.level = self.level * self.decay

    def state_dict(self):
        return dict(vars(self))

    def load_state_dict(self, state):
        vars(self).update(state)


@HOOKS.register_module()
class Once(Hook):
    def after_train_iter(self, runner, **_):
        if runner.iter == 2:
            runner.model.net[2].p = 0.1
            runner.model.net[0].requires_grad_(False)

    def after_val_epoch(self, runner, **_):
        if runner.iter == 5:
            runner.model.gain = 3.0


@HOOKS.register_module()
class Shift(Hook):
    def after_train_epoch(self, runner):
        if runner.epoch == 0:
            runner.train_dataloader.dataset.datasets[0].pipeline.transforms[0].shift = 2


@both_loops
@pytest.mark.parametrize('hook', ['Anneal', 'AnnealWithState', 'Once', 'Shift'])
def test_what_a_hook_remembers_or_changes_is_restored(tmp_path, by_epoch, hook):
    def config(folder):
        return with_hooks(folder, dict(type=hook), by_epoch=by_epoch)

    whole = train(config(tmp_path))
    assert_goes_on_as(train(config(tmp_path / 'a'), tmp_path / 'iter_7.pth'), whole, 7)
    assert_goes_on_as(train(config(tmp_path / 'b'), tmp_path / 'a' / 'iter_10.pth'), whole, 10)


@pytest.mark.parametrize('hook', ['Anneal', 'AnnealWithState'])
def test_a_changed_option_of_a_hook_wins_and_its_counts_go_on(tmp_path, hook):
    train(with_hooks(tmp_path, dict(type=hook)))
    resumed = train(with_hooks(tmp_path, dict(type=hook, decay=0.5)), tmp_path / 'iter_13.pth')
    (found,) = (one for one in resumed.hooks if hasattr(one, 'level'))
    assert found.level == pytest.approx(0.9**13 * 0.5**2)


def test_a_changed_option_wins_over_what_the_hook_had_made_of_it(tmp_path):
    train(with_hooks(tmp_path, dict(type='Anneal')))
    resumed = train(with_hooks(tmp_path, dict(type='Anneal', level=5.0)), tmp_path / 'iter_13.pth')
    (found,) = (one for one in resumed.hooks if hasattr(one, 'level'))
    assert found.level == pytest.approx(5 * 0.9**2) and 'Anneal.level' in unrestored(resumed)


@HOOKS.register_module()
class LastEpoch(Hook):
    def __init__(self):
        self.has_switched = False

    def before_train_epoch(self, runner):
        if runner.epoch + 1 >= runner.max_epochs and not self.has_switched:
            runner.model.gain, self.has_switched = 0.0, True


def test_a_switch_moves_with_the_end_of_a_longer_run(tmp_path):
    train(with_hooks(tmp_path, dict(type='LastEpoch')))
    longer = with_hooks(tmp_path, dict(type='LastEpoch'), **{'train_cfg.max_epochs': 4})
    seen = train(longer, tmp_path / 'iter_12.pth').model.seen
    assert [step['loss'] == 0 for step in seen] == [False] * 3 + [True] * 5


@HOOKS.register_module()
class NewPipeline(Hook):
    def __init__(self):
        self.done = False

    def before_train_iter(self, runner, **_):
        if runner.iter >= 3 and not self.done:
            self.done = True
            runner.train_dataloader.dataset.datasets[0].pipeline = Compose([dict, Noise(50)])


@HOOKS.register_module()
class KeepsAnObject(Hook):
    def before_train(self, runner):
        self.teacher = nn.Linear(1, 1)

    def after_train_iter(self, runner, **_):
        self.thing = object()


@TRANSFORMS.register_module()
class OwnDraws(Noise):
    def __init__(self):
        super().__init__()
        self.draws = random.Random(0)


@DATA_SAMPLERS.register_module()
class OwnOrder(list):
    def __init__(self, dataset, seed=None):
        super().__init__(range(len(dataset)))


def test_what_cannot_be_restored_is_named_at_the_resume(tmp_path):
    dataset = sources(14, 6)
    dataset['datasets'][1]['pipeline'] = [dict(type='OwnDraws')]
    options = {
        LOADER + 'dataset': dataset,
        LOADER + 'sampler': dict(_delete_=True, type='OwnOrder'),
    }
    hooks = dict(type='KeepsAnObject'), dict(type='AnnealWithState', priority='LOWEST')
    assert not unrestored(train(with_hooks(tmp_path, *hooks, **options)))
    options[LOADER + 'num_workers'] = 1
    warning = unrestored(train(with_hooks(tmp_path, *hooks, **options), tmp_path / 'iter_13.pth'))
    names = 'KeepsAnObject.thing', 'KeepsAnObject.teacher', 'OwnOrder', 'last call'
    assert [name for name in names if name not in warning] == []
    assert 'OwnDraws' not in warning  # Its generator is seeded for each sample.


def test_a_hook_whose_change_is_lost_may_make_it_again(tmp_path):
    train(with_hooks(tmp_path, dict(type='NewPipeline')))
    resumed = train(with_hooks(tmp_path, dict(type='NewPipeline')), tmp_path / 'iter_7.pth')
    assert max(resumed.model.seen[-1]['pixels'])[0] >= 50 and 'pipeline.0' in unrestored(resumed)


@HOOKS.register_module()
class ShiftLast(Hook):
    def after_train_iter(self, runner, **_):
        if runner.iter == 5:
            runner.train_dataloader.dataset.datasets[0].pipeline.transforms[-1].shift = 2


@TRANSFORMS.register_module()
class Unchanged:
    def __call__(self, results):
        return results


@pytest.mark.parametrize('inserted', ['Unchanged', 'Noise'])
def test_a_changed_transform_is_found_after_another_is_inserted_or_it_is_named(tmp_path, inserted):
    """Every release must pass this on the stored file as it is: step 7 of ``whole``."""
    whole = train(with_hooks(tmp_path, dict(type='ShiftLast')))
    config = with_hooks(tmp_path, dict(type='ShiftLast'))
    config.train_dataloader.dataset.datasets[0].pipeline.insert(0, dict(type=inserted))
    resumed = train(config, STORED / 'transforms-v1.pth')
    if inserted == 'Noise':
        assert 'shift of pipeline.0 (Noise), which has moved' in unrestored(resumed)
        assert resumed.train_dataloader.dataset.datasets[0].pipeline.transforms[0].shift == 0
    else:
        pixels = [[step['pixels'] for step in one.model.seen[-8:]] for one in (resumed, whole)]
        assert pixels[0] == pixels[1] and 'pipeline' not in unrestored(resumed)


@pytest.mark.parametrize('persistent', [False, True])
def test_a_change_that_the_workers_had_not_seen_is_named(tmp_path, persistent):
    options = {LOADER + 'num_workers': 1, LOADER + 'persistent_workers': persistent}
    config = with_hooks(tmp_path, dict(type='ShiftLast'), **options)
    whole = train(config)
    config.merge_from_dict(NO_SAVES)
    assert '(Noise).shift, which the workers' in unrestored(train(config, tmp_path / 'iter_7.pth'))
    config.work_dir = str(tmp_path / 'later')
    later = train(config, tmp_path / 'iter_12.pth')
    assert ('workers' in unrestored(later)) == persistent
    assert (later.model.seen == whole.model.seen[12:]) != persistent
    if not persistent:
        assert 'having workers' in unrestored(train(config, STORED / 'transforms-v1.pth'))


def test_a_checkpoint_without_attributes_names_the_hooks_that_may_have_had_state(tmp_path):
    train(with_hooks(tmp_path, dict(type='Anneal')))
    as_released(tmp_path / 'iter_13.pth')
    resumed = train(with_hooks(tmp_path, dict(type='Anneal')), tmp_path / 'iter_13.pth')
    assert 'Anneal remembered' in unrestored(resumed)


@MODELS.register_module()
class Counting(TinyNet):
    def __init__(self):
        super().__init__(dropout=0)  # Its draws differ between versions of torch.
        self.calls, self.draws = 0, random.Random(1)
        self.register_buffer('mean', torch.zeros(()), persistent=False)

    def forward(self, inputs, id, scale, mode):
        self.calls += 1
        self.mean = self.mean * 0.9 + self.draws.random()
        self.gain = self.mean.item() / self.calls
        return super().forward(inputs, id, scale, mode)


def test_a_models_counts_generators_and_unsaved_buffers_are_restored(tmp_path):
    whole = train(toy_config(tmp_path, model=dict(type='Counting')))
    resumed = train(toy_config(tmp_path, model=dict(type='Counting')), tmp_path / 'iter_7.pth')
    assert_goes_on_as(resumed, whole, 7)


@pytest.mark.parametrize('epoch', [1, 2, 4])
def test_early_stopping_ends_a_resumed_run_where_it_ended_the_unbroken_one(tmp_path, epoch):
    stop = dict(type='EarlyStoppingHook', monitor='toy/count', rule='greater', patience=3)
    saves = dict(type='CheckpointHook', by_epoch=True, save_best='toy/count', rule='greater')
    options = {'default_hooks.checkpoint': saves, 'train_cfg.max_epochs': 9}
    whole = train(with_hooks(tmp_path, stop, **options))
    resumed = train(
        with_hooks(tmp_path, stop, **options | NO_SAVES), tmp_path / f'epoch_{epoch}.pth'
    )
    assert resumed.epoch == whole.epoch == 4


def test_each_rank_gets_its_own_attributes_back(tmp_path):
    imports = {'custom_imports.imports': ['tests.harness', __name__]}
    hooks = dict(type='Anneal'), dict(type='SyncBuffersHook'), dict(type='Recorder')
    config = write_config(with_hooks(tmp_path, *hooks, **imports), tmp_path)
    for name, resume in [('whole', ()), ('again', ('--resume', tmp_path / 'whole/iter_4.pth'))]:
        statuses = launch('train', config, tmp_path / name, *resume, ranks=2)
        assert statuses == [0, 0], output(tmp_path / name)
    for rank in (0, 1):
        assert records(tmp_path / 'again', rank) == records(tmp_path / 'whole', rank)[4:] != []


def test_packed_values_load_safely_and_come_back_as_they_were(tmp_path):
    values = [
        {(1, 'a'): {2, 3}, 'size': torch.Size([2]), 'big': 2**100, 'none': None},
        [np.float32(1.5), np.arange(6).reshape(2, 3).T, np.empty(0), torch.ones(2).bfloat16()],
        (deque([1], 3), Counter('aab'), defaultdict(list, a=[float('inf')])),
    ]
    torch.save(pack(values), tmp_path / 'packed.pt')
    back = unpack(torch.load(tmp_path / 'packed.pt', weights_only=True))
    assert repr(back) == repr(values) and stamp(back) == stamp(values)


def test_a_checkpoints_attributes_and_settings_load_safely(tmp_path):
    train(with_hooks(tmp_path, dict(type='Anneal'), model=dict(type='Counting')))
    compat.apply()
    torch.save(torch.load(tmp_path / 'iter_7.pth')['mmbatch'], tmp_path / 'state.pt')
    state = torch.load(tmp_path / 'state.pt', weights_only=True)
    assert state['memory'][0]['kept'].keys() == {'Anneal', 'model'}


def test_a_stored_checkpoint_with_attributes_and_settings_goes_on_as_its_run_did(tmp_path):
    """Every release must pass this on the stored files as they are."""
    config = with_hooks(tmp_path, dict(type='Anneal'), model=dict(type='Counting'))
    resumed = train(config, STORED / 'memory-v1.pth')
    losses = json.loads((STORED / 'memory-v1.json').read_text())
    assert [step['loss'] for step in resumed.model.seen] == pytest.approx(losses, rel=1e-3)
    assert 'apply from here on' not in log_of(resumed)
