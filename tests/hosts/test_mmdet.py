from collections import Counter
from pathlib import Path

import numpy as np
import pytest
import torch

from mmbatch.report.display.panels import describe_step
from mmbatch.report.step import batches_at
from mmbatch.report.summary import summarise
from tests.harness.in_process import inspected_pixels, recorded_steps
from tests.harness.same import assert_same_steps
from tests.hosts import recipes

pytest.importorskip('mmdet')


def sources_of(step):
    return Counter(Path(sample.img_path).parent.name for sample in step.samples)


def painted(image):
    """Where an input, normalised or not, shows a block and not the grey or the padding."""
    return ((image[0] - image[2]).abs() > 0.5 * (image[0] - image[2]).abs().max()).numpy()


def box_around(mask):
    rows, columns = np.nonzero(mask)
    return [columns.min(), rows.min(), columns.max() + 1, rows.max() + 1]


@pytest.fixture(scope='module')
def yolox(tmp_path_factory):
    cfg = recipes.yolox(tmp_path_factory.mktemp('yolox'))
    return cfg, recorded_steps(cfg)


def test_yolox_gets_the_ratio_in_every_batch_and_among_its_partners(yolox):
    _, steps = yolox
    assert [sources_of(step) for step in steps.values()] == [{'red': 1, 'blue': 3}] * 8
    mixed = [sample for step in steps.values() if step.epoch < 2 for sample in step.samples]
    labels = torch.cat([sample.gt_instances.labels for sample in mixed])
    assert len(labels) > 3 * len(mixed)
    # With partners by size, about a quarter of the blocks would be blue.
    assert labels.float().mean() == pytest.approx(0.75, abs=0.15)


def test_the_mode_switch_of_yolox_turns_off_wrapped_mixing_and_boxes_follow_the_resize(yolox):
    _, steps = yolox
    assert [hasattr(step, 'loss_l1') for step in steps.values()] == [False] * 4 + [True] * 4
    assert {step.inputs.shape[2] for step in steps.values()} == {64, 96, 128}
    for step in list(steps.values())[4:]:
        for image, sample in zip(step.inputs, step.samples, strict=True):
            (box,) = sample.gt_instances.bboxes.tolist()
            assert box == pytest.approx(box_around(painted(image)), abs=1)


def test_the_mode_switch_of_yolox_reaches_sources_that_each_mix_their_own_images(tmp_path):
    cfg = recipes.yolox(tmp_path)
    wrapper = cfg.train_dataloader.dataset
    wrapper.pipeline = [transform.get('transform', transform) for transform in wrapper.pipeline]
    parts = [dict(wrapper, dataset=source) for source in wrapper.dataset.datasets]
    cfg.train_dataloader.dataset = dict(type='ConcatDataset', datasets=parts)
    mixed, plain = (batches_at(cfg, step)[0] for step in (4, 5))
    assert max(map(len, mixed.files)) > 1 == max(map(len, plain.files))


def test_yolox_resumes_exactly_after_its_mode_switch(yolox):
    cfg, steps = yolox
    resumed = recorded_steps(cfg, resume=Path(cfg.work_dir, 'epoch_3.pth'))
    assert list(resumed) == [7, 8]
    assert_same_steps(resumed, steps)


def test_inspect_follows_yolox_through_its_mode_switch(yolox):
    cfg, steps = yolox
    for number in (4, 5):
        assert torch.equal(inspected_pixels(cfg, number), steps[number].inputs)
    summary = summarise(cfg)
    heights = Counter(step.inputs.shape[2] for step in steps.values())
    assert {row['height']: row['steps'] for row in summary['scales']} == heights
    description, tiles = describe_step(4, batches_at(cfg, 4))
    for row, tile, sample in zip(description['samples'], tiles, steps[4].samples, strict=True):
        assert row['file'] == sample.img_path and 1 <= len(row['also_read']) <= 4
        np.testing.assert_array_equal(tile.targets.boxes, sample.gt_instances.bboxes)


def test_inspect_points_out_the_traps_of_a_yolox_config(tmp_path):
    cfg = recipes.yolox(tmp_path)
    pipeline = cfg.train_dataloader.dataset.pipeline
    pipeline[:] = [step.get('transform', step) for step in pipeline]
    cfg.model.data_preprocessor.batch_augments[0].type = 'BatchSyncRandomResize'
    assert "The host's BatchSyncRandomResize" not in str(summarise(cfg)['findings'])
    cfg.train_cfg.swap = False
    told = ' '.join(finding['text'] for finding in summarise(cfg)['findings'])
    assert 'Images that are mixed in have the same shares' in told
    assert "The host's BatchSyncRandomResize" in told
    cfg.custom_hooks[0].num_last_epochs = 15
    assert 'switches before the first step' in str(summarise(cfg)['findings'])


def with_stock_batches(folder, sampler):
    """SOLO with its own batch sampler, on 16 wide and tall images, in 2 epochs of 4 steps."""
    cfg = recipes.solo(folder)
    for source in cfg.train_dataloader.dataset.datasets:
        source.pipeline[3] = dict(type='Resize', scale=(96, 64), keep_ratio=True)
    cfg.train_dataloader.update(batch_size=4)
    cfg.train_dataloader.sampler = sampler
    cfg.train_dataloader.batch_sampler = dict(type='AspectRatioBatchSampler')
    cfg.train_cfg.max_epochs = 2
    cfg.default_hooks.checkpoint.update(by_epoch=False, interval=5)
    return cfg


def assert_resumes_and_is_inspected(cfg, steps):
    resumed = recorded_steps(cfg, Path(cfg.work_dir, 'iter_5.pth'))
    assert list(resumed) == [6, 7, 8]
    assert_same_steps(resumed, steps)
    assert torch.equal(inspected_pixels(cfg, 6), steps[6].inputs)


def test_our_sampler_groups_in_place_of_the_base_configs_batch_sampler(tmp_path):
    cfg = with_stock_batches(tmp_path, dict(type='mmbatch.MultiSourceSampler'))
    cfg.train_cfg.swap = False
    steps = recorded_steps(cfg)
    (log,) = tmp_path.rglob('*.log')
    assert 'AspectRatioBatchSampler -> mmbatch.MultiSourceSampler(group_by' in log.read_text()
    assert [sources_of(step) for step in steps.values()] == [{'red': 3, 'blue': 1}] * 8
    shapes = Counter(step.inputs.shape[2:] for step in steps.values())
    assert shapes == {(64, 96): 4, (96, 64): 4}, 'No batch is padded.'
    assert_resumes_and_is_inspected(cfg, steps)


@pytest.mark.parametrize('resizer', ['pipeline', 'preprocessor'])
@pytest.mark.parametrize('recipe', [recipes.solo, recipes.mask_rcnn])
def test_a_mask_model_gets_the_planned_shapes_with_masks_on_their_blocks(tmp_path, recipe, resizer):
    cfg = recipe(tmp_path)
    if resizer == 'preprocessor':
        for source in cfg.train_dataloader.dataset.datasets:
            source.pipeline = [step for step in source.pipeline if 'Resize' not in step.type]
        cfg.model.data_preprocessor.batch_augments = [dict(type='mmbatch.BatchSyncRandomResize')]
    steps = recorded_steps(cfg)
    assert sorted(len(step.inputs) for step in steps.values()) == [3, 3, 8, 8]
    for step in steps.values():
        width, height = step.samples[0].planned_scale
        assert step.inputs.shape[2:] == (height, width)
        assert width * height <= {8: 128, 3: 192}[len(step.inputs)] ** 2
        assert abs(sources_of(step)['red'] - sources_of(step)['blue']) <= 1
        assert 0 < step.loss_mask < np.inf
        for image, sample in zip(step.inputs, step.samples, strict=True):
            (mask,), block = sample.gt_instances.masks.to_ndarray() > 0, painted(image)
            assert (mask & block).sum() / (mask | block).sum() > 0.85
            assert sample.gt_instances.bboxes[0].tolist() == pytest.approx(box_around(block), abs=2)
    assert torch.equal(inspected_pixels(cfg, 3), steps[3].inputs)


def test_a_stock_loader_resumes_exactly_and_is_inspected_on_each_rank(tmp_path):
    cfg = with_stock_batches(tmp_path, dict(type='DefaultSampler'))
    assert_resumes_and_is_inspected(cfg, recorded_steps(cfg))
    together = [batch.indices for batch in batches_at(cfg, 1, world_size=2)]
    assert together == [batches_at(cfg, 1, world_size=2, rank=r)[0].indices for r in range(2)]
