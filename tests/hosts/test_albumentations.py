"""The hosts' configs with the installed release of Albumentations. CI runs this on three."""

import random

import numpy as np
import pytest
from mmengine.registry import TRANSFORMS

from mmbatch import compat
from mmbatch.engine.launcher import load_config
from mmbatch.errors import InputError
from tests.harness.drawn_sources import draw_mice, draw_objects
from tests.harness.in_process import recorded_steps
from tests.harness.same import assert_same_steps
from tests.hosts.test_own_data import MASK_RCNN, NARROW, RTMPOSE, short_run

albumentations = pytest.importorskip('albumentations')
pytest.importorskip('mmpose')

ALBU = 'mmdet::albu_example/mask-rcnn_r50_fpn_albu-1x_coco.py'


def build(config):
    compat.apply()
    wrapper = TRANSFORMS.build(config)
    random.seed(0)
    if hasattr(wrapper.aug, 'set_random_state'):
        wrapper.aug.set_random_state(np.random.default_rng(0), random.Random(0))
    return wrapper


def stock_step(name):
    pipeline = load_config(name).train_dataloader.dataset.pipeline
    return {**next(step for step in pipeline if 'Albu' in step.type), '_scope_': name.split(':')[0]}


@pytest.mark.parametrize('name', [RTMPOSE, ALBU], ids=['mmpose', 'mmdet'])
def test_a_stock_config_trains_and_resumes_exactly(name, tmp_path, monkeypatch):
    monkeypatch.setitem(NARROW, ALBU, NARROW[MASK_RCNN])
    data = draw_objects(tmp_path) if name == ALBU else draw_mice(tmp_path)
    late = {'custom_hooks.0.switch_epoch': 9} if name == RTMPOSE else {}
    cfg = short_run(name, data, tmp_path, **late)
    cfg.val_cfg = cfg.val_dataloader = cfg.val_evaluator = None
    assert 'Albu' in str(cfg.train_dataloader.dataset)
    steps = recorded_steps(cfg)
    assert_same_steps(recorded_steps(cfg, tmp_path / 'work/epoch_1.pth'), steps)


def test_rtmposes_hole_is_one_rectangle_of_20_to_40_percent_of_each_side():
    wrapper, shares = build(stock_step(RTMPOSE)), []
    for _ in range(100):
        hole = wrapper({'img': np.full((200, 100, 3), 255, np.uint8)})['img'][..., 0] == 0
        height, width = hole.any(1).sum(), hole.any(0).sum()
        assert hole.sum() == height * width
        shares.append((height / 200, width / 100))
    assert np.min(shares) >= 0.2 and np.max(shares) <= 0.4
    np.testing.assert_allclose(np.mean(shares, 0), 0.3, atol=0.02)


def detection_sample(boxes):
    from mmdet.structures.bbox import HorizontalBoxes
    from mmdet.structures.mask import BitmapMasks

    masks = np.zeros((len(boxes), 64, 96), np.uint8)
    for mask, (x1, y1, x2, y2) in zip(masks, boxes, strict=True):
        mask[y1:y2, x1:x2] = 1
    return dict(
        img=np.full((64, 96, 3), 128, np.uint8),
        img_path='a.png',
        gt_bboxes=HorizontalBoxes(np.array(boxes, np.float32).reshape(-1, 4)),
        gt_bboxes_labels=np.arange(len(boxes)) + 5,
        gt_ignore_flags=np.zeros(len(boxes), bool),
        gt_masks=BitmapMasks(masks, 64, 96),
    )


def test_mmdets_example_keeps_its_border_and_quality_and_each_box_keeps_its_label_and_mask():
    wrapper, counts = build(stock_step(ALBU)), set()
    jpeg = wrapper.aug.transforms[3]
    assert (getattr(jpeg, 'quality_range', 0) or (jpeg.quality_lower, jpeg.quality_upper)) == (
        85,
        95,
    )
    for _ in range(40):
        sample = wrapper(detection_sample([(0, 0, 1, 1), (30, 20, 60, 40)]))
        assert sample['img'].min() > 80  # The border is reflected, and not black.
        counts.add(len(sample['gt_bboxes']))
        assert sample['gt_bboxes_labels'].tolist() == [5, 6][-len(sample['gt_bboxes']) :]
        around_mask = sample['gt_masks'].get_bboxes('hbox').numpy()[-1]
        np.testing.assert_allclose(sample['gt_bboxes'].numpy()[-1], around_mask, atol=1.01)
    assert counts == {1, 2}


@pytest.mark.parametrize('boxes', [[], [(0, 0, 1, 1)]], ids=['none', 'lost'])
def test_a_sample_without_a_box_is_skipped_or_kept_as_the_config_says(boxes):
    shift = dict(type='ShiftScaleRotate', shift_limit=(-0.2, -0.2), scale_limit=0, rotate_limit=0)
    step = stock_step(ALBU) | dict(transforms=[dict(shift, p=1)])
    assert build(step)(detection_sample(boxes)) is None
    sample = build(step | dict(skip_img_without_anno=False))(detection_sample(boxes))
    assert sample['gt_masks'].masks.shape == (0, 64, 96) and not len(sample['gt_bboxes'])
    assert (sample['gt_bboxes_labels'].dtype, sample['gt_ignore_flags'].dtype) == (np.int64, bool)


@pytest.mark.parametrize('name', ['mmpretrain.Albu', 'mmseg.Albu'])
def test_old_arguments_keep_their_strength_in_the_other_wrappers(name):
    pytest.importorskip(name.partition('.')[0])
    noise = dict(type='GaussNoise', var_limit=(100, 100), always_apply=True, p=0)
    hole = dict(type='CoarseDropout', max_holes=1, fill_value=255, p=1)
    wrapper = build(dict(type=name, transforms=[noise, hole]))
    image = wrapper(dict(img=np.full((64, 64, 3), 128, np.uint8), img_path='a.png'))['img']
    assert (image == 255).sum() == 8 * 8 * 3
    assert image[image < 255].std() == pytest.approx(10, abs=1)


@pytest.mark.parametrize('wrong', [dict(type='Blur', limit=3), dict(type='Blurr')])
def test_a_name_that_the_release_lacks_is_refused(wrong):
    nested = dict(type='OneOf', transforms=[wrong])
    with pytest.raises(InputError, match=f'{albumentations.__version__}.* no .*(limit|Blurr)'):
        build(dict(type='mmpose.Albumentation', transforms=[nested]))
