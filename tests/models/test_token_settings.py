"""The classifier's class target, temperature and vote, and a checkpoint's record of them."""

import numpy as np
import pytest
import torch
from mmengine.model import ExponentialMovingAverage
from mmengine.runner.checkpoint import load_state_dict
from mmengine.structures import BaseDataElement
from torch.nn import functional

import mmbatch
from mmbatch.engine.checkpoint.reading import read_checkpoint
from mmbatch.engine.launcher import build_runner, load_config, train
from mmbatch.errors import InputError
from tests.harness.token_runs import colour_model, write_token_run

LV_VIT = {'class_target': 'teacher', 'temperature': 1, 'token_vote': 0.5}
DRAWS = torch.Generator().manual_seed(0)
IMAGES = torch.randn(2, 3, 16, 24, generator=DRAWS)
TAUGHT = 5 * torch.randn(2, 3, 2, 3, generator=DRAWS)
LABELS = torch.tensor([2, 0])
SAMPLES = [
    BaseDataElement(label_maps=mmbatch.LabelMaps(scores, None, np.array([0.0, 0, 1, 1]), label))
    for scores, label in zip(TAUGHT, LABELS.tolist(), strict=True)
]
CELLS = functional.avg_pool2d(IMAGES, 8)
LOADERS = [torch.nn.Module.load_state_dict, lambda *given: load_state_dict(*given, strict=True)]


def losses(samples=SAMPLES, targets=None, **options):
    model = colour_model(8, mix_token=False, label_smoothing=0, **options)
    return model(IMAGES, samples, mode='loss', targets=targets)


def test_by_default_the_class_head_learns_the_label_and_tokens_the_softened_map():
    expected = {
        'loss_cls': functional.cross_entropy(CELLS.mean((2, 3)), LABELS),
        'loss_token': 16 * functional.cross_entropy(CELLS / 4, (TAUGHT / 4).softmax(1)),
    }
    torch.testing.assert_close(losses(), expected)


def test_lv_vits_settings_and_a_model_without_a_token_head_learn_the_teachers_opinion():
    whole = functional.cross_entropy(CELLS.mean((2, 3)), TAUGHT.mean((2, 3)).softmax(1))
    tokens = functional.cross_entropy(CELLS, TAUGHT.softmax(1))
    torch.testing.assert_close(losses(**LV_VIT), {'loss_cls': whole, 'loss_token': tokens})
    torch.testing.assert_close(losses(token_head=False), {'loss_cls': whole})


def test_plain_labels_are_not_softened():
    plain = [BaseDataElement(gt_label=label) for label in LABELS.tolist()]
    torch.testing.assert_close(losses(plain), losses(plain, temperature=1))


def test_finished_targets_have_the_temperature_1():
    mixup = mmbatch.TokenLabelMixup(0, label_smoothing=0, num_classes=3, label_size=(2, 3))
    targets = mixup(IMAGES, SAMPLES)[1]
    for given in (targets, targets.dense()):
        torch.testing.assert_close(losses(targets=given), losses(temperature=1))
    with pytest.raises(InputError, match='temperature=2'):
        losses(targets=targets, temperature=2)


@pytest.mark.parametrize('load', LOADERS)
def test_a_checkpoint_sets_what_the_config_leaves_out(load):
    state = colour_model(8, class_target='teacher', temperature=2.2, token_vote=0.3).state_dict()
    load(model := colour_model(8), state)
    assert model.settings == ('teacher', 2.2, 0.3)
    load(model := colour_model(8, token_vote=0), state)
    assert model.settings == ('teacher', 2.2, 0)


@pytest.mark.parametrize('load', LOADERS)
def test_a_checkpoint_without_a_record_keeps_lv_vits_settings_from_then_on(load):
    state = colour_model(8).state_dict()
    del state['token_settings']
    load(model := colour_model(8), state)
    load(later := colour_model(8), model.state_dict())
    assert model.settings._asdict() == later.settings._asdict() == LV_VIT


@pytest.mark.parametrize(
    ('stored', 'mix_token'),
    [([0, 2, 0.5], True), ([0, 2, 0.5, 0], False), ([0, 2, 0.5, 1], True), ([0, 2, 0.5, 2], None)],
)
def test_each_stored_form_of_the_record_is_read(stored, mix_token):
    state = {**colour_model(8).state_dict(), 'token_settings': torch.tensor(stored).double()}
    (model := colour_model(8)).load_state_dict(state)
    (later := colour_model(8)).load_state_dict(model.state_dict())
    assert (later.settings, later.mix_token) == (('label', 2, 0.5), mix_token)
    (own := colour_model(8, mix_token=not mix_token)).load_state_dict(state)
    assert own.mix_token is (not mix_token)


def test_a_plain_classifiers_weights_leave_a_students_settings_alone():
    model = colour_model(8)
    model.load_state_dict(colour_model(8, token_head=False).state_dict(), strict=False)
    assert model.settings == ('label', 4, 0)


def test_averaging_and_half_precision_keep_the_record():
    model = colour_model(8, temperature=2.2).half().float()
    average = ExponentialMovingAverage(model, update_buffers=True)
    for _ in range(3):
        average.update_parameters(model)
    (loaded := colour_model(8)).load_state_dict(average.module.state_dict())
    assert loaded.settings == ('label', 2.2, 0)


@pytest.mark.parametrize('wrong', [{'class_target': 'x'}, {'temperature': 0}, {'token_vote': -1}])
def test_a_wrong_setting_is_named(wrong):
    with pytest.raises(InputError, match=next(iter(wrong))):
        colour_model(8, **wrong)


@pytest.mark.parametrize('wrong', [0, [0, 4], [2, 4, 0], [0, 4, 0, 3]])
def test_a_wrong_record_is_named(wrong):
    model = colour_model(8)
    with pytest.raises(InputError, match='token_settings'):
        model.load_state_dict({**model.state_dict(), 'token_settings': torch.tensor(wrong)})


def test_a_run_without_a_record_resumes_and_tests_with_lv_vits_settings(tmp_path):
    config, path = write_token_run(tmp_path), tmp_path / 'work/epoch_1.pth'
    common = {'randomness.seed': 0, 'custom_hooks': [{'type': 'EMAHook', 'strict_load': True}]}
    given = {f'model.{name}': value for name, value in LV_VIT.items()}
    unbroken = train(load_config(config, {**common, **given})).model
    stored = read_checkpoint(str(path))
    del stored['state_dict']['token_settings'], stored['ema_state_dict']['module.token_settings']
    torch.save(stored, path)
    loading = {**common, 'load_from': str(path), 'work_dir': str(tmp_path / 'later')}
    loading['model.mix_token'] = None
    resumed = train(load_config(config, {**loading, 'resume': True})).model
    torch.testing.assert_close(resumed.state_dict(), unbroken.state_dict(), atol=0, rtol=0)
    (runner := build_runner(load_config(config, loading))).test()
    assert runner.model.settings._asdict() == LV_VIT
