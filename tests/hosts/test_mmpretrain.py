from collections import Counter
from pathlib import Path

import pytest
import torch

from mmbatch.engine.launcher import build_runner
from mmbatch.report.summary import summarise
from tests.harness.in_process import inspected_pixels, recorded_steps
from tests.harness.same import assert_same_steps
from tests.hosts import recipes

pytest.importorskip('mmpretrain')

OURS = dict(num_classes=3, label_smoothing=0, cutmix_alpha=1.0, mode='elem')
MIXING = {
    'ours': [dict(type='mmbatch.TokenLabelMixup', **OURS)],
    "the host's": [dict(type='Mixup', alpha=1.0), dict(type='CutMix', alpha=1.0)],
    'in the workers': None,
}


@pytest.fixture(scope='module', params=MIXING)
def run(request, tmp_path_factory):
    cfg = recipes.resnet(tmp_path_factory.mktemp('resnet'), MIXING[request.param])
    if MIXING[request.param] is None:
        cfg.model.train_cfg = None
        cfg.train_dataloader.collate_fn = dict(type='mmbatch.token_label_collate', **OURS)
    return cfg, recorded_steps(cfg)


def test_classes_of_18_5_and_1_get_a_third_of_every_batch(run):
    cfg, steps = run
    labels = [Counter(int(sample.gt_label) for sample in step.samples) for step in steps.values()]
    assert labels == [{0: 2, 1: 2, 2: 2}] * 8
    assert [row['samples'] for row in summarise(cfg)['classes']] == [16] * 3


def test_each_soft_label_is_the_mix_of_colours_in_its_image(run):
    _, steps = run
    scores = torch.stack([sample.gt_score for step in steps.values() for sample in step.samples])
    colours = torch.cat([step.inputs.mean((2, 3)) for step in steps.values()])
    torch.testing.assert_close(scores, colours, atol=0.005, rtol=0)
    assert (scores.amax(1) < 0.99).sum() >= 10


def test_a_resume_and_an_inspection_mix_as_the_run_did(run):
    cfg, steps = run
    assert_same_steps(recorded_steps(cfg, resume=Path(cfg.work_dir, 'epoch_1.pth')), steps)
    assert torch.equal(inspected_pixels(cfg, 6), steps[6].inputs)


def test_a_switch_of_recipe_turns_mixing_on_for_a_run_a_resume_and_an_inspection(tmp_path):
    cfg = recipes.resnet(tmp_path, None)
    cfg.model.train_cfg, cfg.data_preprocessor.to_onehot, cfg.train_cfg.max_epochs = None, True, 3
    cfg.model.head.loss.use_soft = True  # mmpretrain's unmixed one-hot labels are integers.
    recipe = dict(action_epoch=2, batch_augments=dict(augments=MIXING['ours']))
    cfg.custom_hooks = [dict(type='SwitchRecipeHook', schedule=[recipe])]
    steps = recorded_steps(cfg)
    mixed = [any(one.gt_score.max() < 1 for one in step.samples) for step in steps.values()]
    assert mixed == [False] * 4 + [True] * 8
    assert_same_steps(recorded_steps(cfg, resume=Path(cfg.work_dir, 'epoch_2.pth')), steps)
    assert torch.equal(inspected_pixels(cfg, 9), steps[9].inputs)


def test_images_are_stacked_in_the_loader_as_under_mmpretrains_tools(tmp_path):
    loader = build_runner(recipes.resnet(tmp_path, None)).train_dataloader
    assert next(iter(loader))['inputs'].shape[:2] == (loader.batch_size, 3)
