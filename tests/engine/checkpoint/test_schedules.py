"""A resume under other settings, against a run that had those settings from its start."""

import copy
import re

import pytest
import torch
from mmengine.hooks import Hook
from mmengine.optim import CosineAnnealingLR, OptimWrapper, OptimWrapperDict
from mmengine.registry import HOOKS, MODELS, OPTIM_WRAPPER_CONSTRUCTORS

from mmbatch import compat
from tests.engine.checkpoint.test_resume import assert_goes_on_as
from tests.engine.loops.test_train import LOADER, NO_SAVES, both_loops
from tests.harness.configs import toy_config
from tests.harness.in_process import log_of, train
from tests.harness.toys import TinyNet, items, sources

OPTIMIZER = 'optim_wrapper.optimizer.'
NEXT_EPOCH = {'train_cfg.on_plan_change': 'next_epoch'}
WARM_UP = dict(type='LinearLR', start_factor=0.1, by_epoch=False, end=4)
PLATEAU = dict(type='ReduceOnPlateauLR', monitor='toy/count', patience=0, factor=0.5)


@HOOKS.register_module()
class Options(Hook):
    """Lists the options that each step trains with."""

    replay_on_resume = False

    def before_train(self, runner):
        runner.options = []

    def before_train_iter(self, runner, **_):
        groups = runner.optim_wrapper.param_groups
        groups = sum(groups.values(), []) if isinstance(groups, dict) else groups
        names = ('lr', 'weight_decay', 'betas', 'eps')
        runner.options.append([{name: group.get(name) for name in names} for group in groups])


def run(folder, options, step=None, by_epoch=True, source=None):
    """With a ``step``, it resumes that checkpoint of ``source`` or of the folder's first run."""
    options = copy.deepcopy(options)  # Merging takes _delete_ out of them.
    config = toy_config(folder if step is None else folder / 'again', by_epoch, **options)
    config.custom_hooks.append(dict(type='Options'))
    return train(config, step and (source or folder) / f'iter_{step}.pth')


def rates(runner):
    return [groups[0]['lr'] for groups in runner.options]


def as_released(path):
    """Leave in a checkpoint only the keys that every release has written."""
    compat.apply()
    checkpoint = torch.load(path)
    for key in ('settings', 'memory', 'epoch_length'):
        del checkpoint['mmbatch'][key]
    torch.save(checkpoint, path)


def assert_applied(folder, old, new, by_epoch=True, released=False):
    first = run(folder, old, by_epoch=by_epoch)
    if released:
        as_released(folder / 'iter_7.pth')
    wanted = run(folder / 'new', old | new | NO_SAVES, by_epoch=by_epoch).options[7:]
    assert run(folder, old | new | NO_SAVES, 7, by_epoch).options == wanted != first.options[7:]


def schedulers(*configs):
    return {'param_scheduler': list(configs)}


def test_a_finished_cosine_goes_on_at_the_longer_ones_rate(tmp_path):
    cosine = schedulers(dict(type='CosineAnnealingLR'))
    saves = {'default_hooks.checkpoint.by_epoch': True}
    run(tmp_path, cosine | saves | {'train_cfg.max_epochs': 2})
    config = toy_config(tmp_path, **cosine, **{'train_cfg.max_epochs': 4})
    config.custom_hooks = [dict(type='Options')]
    resumed = train(config, tmp_path / 'epoch_2.pth')
    assert rates(resumed) == pytest.approx([0.05] * 5 + [0.05 * (1 - 0.5**0.5)] * 5)


@pytest.mark.parametrize('released', [False, True], ids=['present', 'released'])
@pytest.mark.parametrize(
    'change',
    [
        {'train_cfg.max_epochs': 4},
        {OPTIMIZER + 'lr': 0.01},
        {OPTIMIZER + 'weight_decay': 0.1, OPTIMIZER + 'betas': (0.8, 0.9), OPTIMIZER + 'eps': 0.1},
        {'optim_wrapper.paramwise_cfg': dict(bias_lr_mult=3.0, norm_decay_mult=0.0)},
        {'auto_scale_lr': dict(enable=True, base_batch_size=8)},
        schedulers(dict(type='CosineAnnealingLR', by_epoch=False, eta_min=0.05)),
        schedulers(WARM_UP, dict(type='StepLR', step_size=1), dict(type='LinearMomentum')),
        {'param_scheduler': None},
    ],
    ids=lambda change: next(iter(change)),
)
def test_a_changed_setting_gives_the_new_configs_values(tmp_path, change, released):
    old = {'optim_wrapper.paramwise_cfg': dict(bias_lr_mult=2.0), OPTIMIZER + 'weight_decay': 0.01}
    assert_applied(tmp_path, old, change, released=released)


def test_an_iteration_based_run_follows_its_new_length(tmp_path):
    assert_applied(tmp_path, {}, {'train_cfg.max_iters': 20}, by_epoch=False)


SCHEDULER_ARGUMENTS = {
    'Constant': (dict(factor=0.5), dict(factor=0.2)),
    'CosineAnnealing': ({}, dict(eta_min_ratio=0.1)),
    'CosineRestart': (dict(periods=[3], eta_min=0), dict(periods=[2], eta_min=0)),
    'Exponential': (dict(gamma=0.9), dict(gamma=0.8)),
    'Linear': ({}, dict(start_factor=0.5)),
    'MultiStep': (dict(milestones=[2]), dict(milestones=[1])),
    'Poly': ({}, dict(power=2.0)),
    'Step': (dict(step_size=2), dict(step_size=1)),
}


@pytest.mark.parametrize('name', SCHEDULER_ARGUMENTS)
def test_each_of_mmengines_schedulers_takes_new_arguments(tmp_path, name):
    old, new = (
        schedulers(
            WARM_UP,
            dict(type=f'{name}LR', convert_to_iter_based=True, **arguments),
            dict(type=f'{name}Momentum', **arguments),
            dict(type=f'{name}ParamScheduler', param_name='eps', by_epoch=False, **arguments),
        )
        for arguments in SCHEDULER_ARGUMENTS[name]
    )
    assert_applied(tmp_path, old, new)


def test_one_cycle_follows_a_new_peak_and_length(tmp_path):
    old, new = (
        schedulers(WARM_UP, dict(type='OneCycleLR', eta_max=peak, by_epoch=False, begin=4))
        for peak in (0.1, 0.2)
    )
    assert_applied(tmp_path, old, new | {'train_cfg.max_epochs': 4})


@pytest.mark.parametrize(
    ('others', 'change'),
    [
        ([], {OPTIMIZER + 'lr': 0.2}),
        ([WARM_UP], {'train_cfg.max_epochs': 6, OPTIMIZER + 'weight_decay': 0.1}),
    ],
)
def test_a_plateaus_cuts_and_counts_outlast_other_changes(tmp_path, others, change):
    momentum = PLATEAU | dict(type='ReduceOnPlateauMomentum')
    old = schedulers(*others, PLATEAU, momentum) | {'train_cfg.max_epochs': 4}
    run(tmp_path, old)
    wanted = run(tmp_path / 'new', old | change | NO_SAVES).options[12:]
    assert run(tmp_path, old | change, 12).options == wanted
    assert wanted[0][0]['betas'][0] == 0.45


def test_a_plateaus_new_factor_applies_to_later_cuts_and_a_mixed_change_is_refused(tmp_path):
    old = schedulers(WARM_UP, PLATEAU) | {'train_cfg.max_epochs': 4}
    run(tmp_path, old)
    resumed = run(tmp_path, old | schedulers(WARM_UP, PLATEAU | dict(factor=0.1)), 12)
    assert rates(resumed) == pytest.approx([0.05] * 3 + [0.005] * 5)
    with pytest.raises(ValueError, match='ReduceOnPlateau.*\n  param_scheduler.0.end: was 4'):
        run(tmp_path, old | schedulers(WARM_UP | dict(end=14), PLATEAU), 12)


@pytest.fixture(scope='module')
def saved(tmp_path_factory):
    folder = tmp_path_factory.mktemp('saved')
    return folder, run(folder, {})


@pytest.mark.parametrize(
    ('name', 'value'),
    [
        (OPTIMIZER + 'type', 'AdamW'),
        (OPTIMIZER + 'amsgrad', True),
        ('optim_wrapper.paramwise_cfg.bias_lr_mult', 2.0),
    ],
)
def test_a_setting_that_the_saved_moments_dont_fit_is_refused_by_name(tmp_path, saved, name, value):
    with pytest.raises(ValueError, match=re.escape(f'{name}: was')):
        run(tmp_path, {name: value}, 7, source=saved[0])


def test_with_nothing_changed_no_past_step_is_replayed(tmp_path, saved, monkeypatch):
    steps, step = [], CosineAnnealingLR.step
    monkeypatch.setattr(CosineAnnealingLR, 'step', lambda self: steps.append(step(self)))
    resumed = run(tmp_path, {OPTIMIZER + 'amsgrad': False}, 13, source=saved[0])
    assert len(steps) == 1 + 2  # One as it is built.
    assert_goes_on_as(resumed, saved[1], 13)


def test_a_checkpoint_with_no_optimizer_resumes_at_the_schedules_rate(tmp_path):
    saves = {'default_hooks.checkpoint.save_optimizer': False}
    whole, resumed = run(tmp_path, saves), run(tmp_path, saves, 7)
    assert rates(resumed) == rates(whole)[7:]
    assert "no optimiser's state" in log_of(resumed)


@HOOKS.register_module()
class Halve(Hook):
    def after_train_epoch(self, runner):
        runner.optim_wrapper.param_groups[0]['lr'] /= 2


def test_a_rate_that_a_hook_set_stays_when_another_option_changes(tmp_path):
    options = {'custom_hooks': [dict(type='Halve')], 'param_scheduler': None}
    options['auto_scale_lr'] = dict(enable=True, base_batch_size=4)
    whole = run(tmp_path, options)
    resumed = run(tmp_path, options | {OPTIMIZER + 'weight_decay': 0.5}, 7)
    assert rates(resumed) == rates(whole)[7:] and resumed.options[0][0]['weight_decay'] == 0.5


def test_a_half_accumulated_gradient_is_rescaled_for_the_new_count(tmp_path):
    def step_8(counts):
        options = {'optim_wrapper.accumulative_counts': counts, OPTIMIZER + 'type': 'SGD'}
        return run(tmp_path, options | {'train_cfg.max_iters': 8}, 7, False).model.state_dict()

    run(tmp_path, {'optim_wrapper.accumulative_counts': 2, OPTIMIZER + 'type': 'SGD'}, None, False)
    start = step_8(1)  # It has no use for step 7's gradient.
    # Step 7 has half of the update in twos, and stands for three quarters of it in fours.
    for name in ('net.0.weight', 'net.3.bias'):
        twos, fours = (step_8(counts)[name] - start[name] for counts in (2, 4))
        assert twos.abs().max() > 1e-5
        torch.testing.assert_close(fours, 1.5 * twos, atol=1e-6, rtol=1e-3)


@OPTIM_WRAPPER_CONSTRUCTORS.register_module()
class TwoOptimisers:
    def __init__(self, optim_wrapper_cfg, paramwise_cfg=None):
        self.config = optim_wrapper_cfg

    def __call__(self, model):
        parts = {'body': model.net[:2], 'head': model.net[3]}
        return OptimWrapperDict(
            **{
                name: OptimWrapper(
                    torch.optim.Adam(part.parameters(), **self.config[name]['optimizer']), 3
                )
                for name, part in parts.items()
            }
        )


@MODELS.register_module()
class TwoPartNet(TinyNet):
    def train_step(self, data, optim_wrapper):
        losses = self._run_forward(data, 'loss')
        for wrapper in optim_wrapper.values():
            wrapper.backward(losses['loss'], retain_graph=True)
        for wrapper in optim_wrapper.values():
            if wrapper.should_update():
                wrapper.step()
                wrapper.zero_grad()
        return losses


def test_several_optimizers_resume_in_mid_accumulation_and_take_new_rates(tmp_path):
    wrappers = {name: dict(optimizer=dict(lr=0.1)) for name in ('body', 'head')}
    old = {'optim_wrapper': dict(_delete_=True, constructor='TwoOptimisers', **wrappers)}
    old |= {'model.type': 'TwoPartNet', 'custom_hooks': [dict(type='EMAHook')]}
    whole = run(tmp_path, old)
    assert_goes_on_as(run(tmp_path, old, 7), whole, 7)
    assert_applied(tmp_path, old, {'optim_wrapper.head.optimizer.lr': 0.3})


FALL = dict(type='LinearLR', start_factor=1, end_factor=0.01)
ENDINGS = {
    'by iteration': [WARM_UP, FALL | dict(by_epoch=False, begin=4)],
    'converted': [
        dict(type='LinearLR', start_factor=0.1, end=1, convert_to_iter_based=True),
        FALL | dict(begin=1, end=3, convert_to_iter_based=True),
    ],
}


@both_loops
@pytest.mark.parametrize('ending', ENDINGS)
@pytest.mark.parametrize(('sizes', 'length'), [((13, 6), 5), ((28, 12), 10), ((9, 3), 3)])
def test_under_a_new_plan_the_run_takes_its_steps_and_ends_its_schedule(
    tmp_path, by_epoch, ending, sizes, length
):
    old = schedulers(*ENDINGS[ending])
    whole = run(tmp_path, old, by_epoch=by_epoch)
    new = old | {LOADER + 'dataset': sources(*sizes)}
    resumed = run(tmp_path, new | NEXT_EPOCH, 7, by_epoch)
    assert resumed.iter == resumed.max_iters
    if by_epoch and length != 5:
        assert len(resumed.options) == 2 * length - 2 * length // 5
        assert rates(resumed)[-2] > rates(resumed)[-1] == pytest.approx(0.001)
    else:
        assert rates(resumed) == rates(whole)[7:]
    for step in (8, 10):
        again = run(tmp_path / 'again', new | NO_SAVES, step, by_epoch)
        assert again.model.seen == resumed.model.seen[step - 7 :]
        assert again.options == resumed.options[step - 7 :]


def test_a_released_checkpoint_tells_how_much_of_its_epoch_was_left(tmp_path):
    run(tmp_path, {})
    as_released(tmp_path / 'iter_7.pth')
    resumed = run(tmp_path, {LOADER + 'dataset': sources(28, 12)} | NEXT_EPOCH, 7)
    assert len(resumed.options) == 6 + 10


@pytest.mark.parametrize('ending', ENDINGS)
@pytest.mark.parametrize('size', [12, 32])
def test_a_schedule_ends_with_the_run_when_a_hook_changes_the_epochs_length(tmp_path, ending, size):
    hooks = [dict(type='Swap', epoch=2, dataset=items(size, 500)), dict(type='EMAHook')]
    options = schedulers(*ENDINGS[ending]) | {'custom_hooks': hooks}
    whole = run(tmp_path, options)
    assert rates(whole)[-2] > rates(whole)[-1] == pytest.approx(0.001)
    for step in (10, 11):
        assert_goes_on_as(run(tmp_path, options | NO_SAVES, step), whole, step)
