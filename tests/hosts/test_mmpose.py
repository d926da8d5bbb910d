import json
import subprocess
import sys
from collections import Counter
from pathlib import Path

import numpy as np
import pytest
import torch
from mmengine.registry import MODELS, init_default_scope
from mmengine.structures import InstanceData

from mmbatch import compat
from mmbatch.engine.launcher import load_config
from mmbatch.report.display.image_grid import draw_step
from mmbatch.report.display.panels import describe_step
from mmbatch.report.step import batches_at
from mmbatch.report.summary import summarise
from tests.harness.in_process import inspected_pixels, recorded_steps
from tests.harness.pose_runs import pose_config
from tests.harness.processes import environment
from tests.harness.same import assert_same_steps
from tests.hosts import recipes

pytest.importorskip('mmpose')
pytest.importorskip('mmdet')


@pytest.fixture(scope='module')
def rtmpose(tmp_path_factory, real_data):
    cfg = recipes.rtmpose(tmp_path_factory.mktemp('rtmpose'), real_data)
    return cfg, recorded_steps(cfg)


def test_rtmpose_gets_the_ratio_on_one_skeleton_and_learns_no_face_from_a_source_with_none(rtmpose):
    _, steps = rtmpose
    faces = Counter()
    for step in steps.values():
        sources = [Path(sample.img_path).parent.name for sample in step.samples]
        assert Counter(sources) == {'coco': 1, 'aic': 3}
        for source, sample in zip(sources, step.samples, strict=True):
            (weights,) = sample.gt_instance_labels.keypoint_weights
            assert len(weights) == 17 and weights.any()
            faces[source] += int(weights[:5].sum())
    assert faces['coco'] > 0 == faces['aic']


def test_the_pipeline_switch_of_rtmpose_reaches_persistent_workers_and_a_resume(rtmpose, tmp_path):
    cfg, steps = rtmpose
    assert ['flip' in step.samples[0] for step in steps.values()] == [True] * 4 + [False] * 2
    assert_same_steps(recorded_steps(cfg, resume=Path(cfg.work_dir, 'epoch_2.pth')), steps)


def test_inspect_shows_the_crops_of_rtmpose_with_the_keypoints_that_it_trains_on(rtmpose, tmp_path):
    cfg, steps = rtmpose
    assert torch.equal(inspected_pixels(cfg, 4), steps[4].inputs)
    description, tiles = describe_step(5, batches_at(cfg, 5))
    for tile, sample in zip(tiles, steps[5].samples, strict=True):
        points, truth = tile.targets.keypoints, sample.gt_instances.transformed_keypoints
        inside = ~np.isnan(points).any(-1) & ((truth >= 0) & (truth < (63, 95))).all(-1)
        assert inside.any()
        np.testing.assert_allclose(points[inside], truth[inside], atol=0.5)
    assert draw_step(description, tiles, tmp_path / 'step.png', set())[0].is_file()


def test_the_command_prints_json_alone_in_a_process_that_has_run_nothing(rtmpose, tmp_path):
    cfg, steps = rtmpose
    cfg.dump(tmp_path / 'config.py')
    command = [sys.executable, '-m', 'mmbatch', 'inspect', tmp_path / 'config.py', '--json']
    printed = subprocess.check_output([*command, '--step', '3'], env=environment(), timeout=300)
    files = [row['file'] for row in json.loads(printed)['samples']]
    assert files == [sample.img_path for sample in steps[3].samples]


def test_inspect_follows_rtmo_to_another_dataset(tmp_path, real_data, monkeypatch):
    monkeypatch.chdir(tmp_path)
    options = {
        'train_dataloader.num_workers': 0,
        'train_cfg.val_begin': 9,
        'default_hooks.checkpoint': None,
    }
    cfg = load_config(pose_config(tmp_path, 'rtmo-s', real_data, options))
    steps, summary = recorded_steps(cfg), summarise(cfg)
    assert torch.equal(inspected_pixels(cfg, 3), steps[3].inputs)
    folders = [Path(one.img_path).parts[1] for step in steps.values() for one in step.samples]
    counts = [folders.count(name) for name in ('coco', 'crowdpose', 'aic')]
    assert [source['samples'] for source in summary['sources']] == counts == [20, 2, 2]


def test_inspect_shows_how_far_the_sampler_of_the_host_is_from_its_ratio(tmp_path, real_data):
    cfg = recipes.rtmpose(tmp_path, real_data)
    cfg.train_dataloader.sampler = dict(
        type='MultiSourceSampler', batch_size=4, source_ratio=[3, 2]
    )
    cfg.train_cfg.max_epochs = 30
    told = ' '.join(finding['text'] for finding in summarise(cfg)['findings'])
    assert '75.0% in place of 60.0%' in told
    assert "mmpose's sampler" in told


@pytest.mark.parametrize('recipe', ['rtmo-s', 'yoloxpose-s'])
def test_a_batch_of_backgrounds_gives_every_weight_of_a_one_stage_model_a_gradient(
    recipe, tmp_path, real_data
):
    compat.apply()
    from mmpose.structures import PoseDataSample

    init_default_scope('mmpose')
    cfg = load_config(pose_config(tmp_path, recipe, real_data))
    model = MODELS.build(cfg.model)
    model.head.use_aux_loss = True  # As after the mode switch.
    nobody = [PoseDataSample(gt_instance_labels=InstanceData()) for _ in range(2)]
    loss, _ = model.parse_losses(model.loss(torch.rand(2, 3, 64, 64), nobody))
    loss.backward()
    assert loss > 0 and model.head.use_aux_loss
    # On several ranks, DistributedDataParallel waits for all of them.
    assert [name for name, weight in model.named_parameters() if weight.grad is None] == []
    if recipe == 'rtmo-s':  # One small person among them may get a single positive location.
        inputs = torch.rand(1, 32), torch.tensor([[8.0, 8, 16, 16]]), torch.zeros(1, 2)
        assert model.head.dcc.forward_train(*inputs)[0].isfinite().all()
