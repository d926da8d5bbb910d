import random
from unittest.mock import patch

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image
from torchvision import transforms

import mmbatch
from mmbatch.errors import InputError
from mmbatch.ops.resizing.image import resize_image

SIDES = st.integers(1, 300)


@given(SIDES, SIDES, SIDES, SIDES, st.sampled_from(['RandomResizedCrop', 'CenterCrop']))
def test_a_crop_lies_inside_any_image_and_has_the_scale(width, height, out_width, out_height, name):
    crop = getattr(mmbatch, name)((out_width, out_height))
    results = crop({'img': np.zeros((height, width, 3), np.uint8)})
    assert results['img'].shape == (out_height, out_width, 3)
    corners = np.linalg.inv(results['homography_matrix']) @ [
        [0, out_width],
        [0, out_height],
        [1, 1],
    ]
    assert corners.min() > -1e-6
    assert (corners[:2, 1] < [width + 1e-6, height + 1e-6]).all()


def test_random_crops_are_distributed_as_torchvisions():
    random.seed(0)
    torch.manual_seed(0)
    img, crop = torch.empty(3, 300, 500), mmbatch.RandomResizedCrop()
    ours = np.array([crop.draw_box(500, 300, 1) for _ in range(3000)])
    draw = transforms.RandomResizedCrop.get_params
    theirs = np.array([draw(img, (0.08, 1), (3 / 4, 4 / 3)) for _ in range(3000)])[:, [1, 0, 3, 2]]
    for statistic in (np.mean, np.std):
        assert statistic(ours, 0) == pytest.approx(statistic(theirs, 0), abs=6)


def test_the_centre_crop_is_the_middle_of_the_short_side():
    img = np.random.default_rng(0).integers(0, 256, (256, 300, 3), np.uint8)
    assert (mmbatch.CenterCrop()({'img': img})['img'] == img[16:240, 38:262]).all()


@given(
    st.tuples(st.integers(60, 150), st.integers(60, 150)),
    st.sampled_from([(32, 32), (56, 56), (48, 64), (160, 160)]),
    st.sampled_from([0.7, 0.875, 0.95, 1]),
    st.sampled_from(['bilinear', 'bicubic']),
)
def test_the_centre_crop_has_timms_pixels(shape, scale, crop_pct, interpolation):
    timm_data = pytest.importorskip('timm.data')
    # Nothing clips, as Pillow's releases differ in which side they resize first.
    img = np.random.default_rng(0).integers(48, 208, (*shape, 3), np.uint8)
    options = {'crop_pct': crop_pct, 'interpolation': interpolation}
    theirs = timm_data.create_transform((3, *scale[::-1]), normalize=False, **options)
    ours = mmbatch.CenterCrop(scale, **options)({'img': img})['img']
    gap = theirs(Image.fromarray(img)).permute(1, 2, 0).numpy().astype(int) - ours
    assert np.abs(gap).max() <= 2 and ours.flags.c_contiguous


@pytest.mark.parametrize(('shape', 'crop_pct'), [((40, 400_000), 1), ((4000, 4000), 0.01)])
def test_the_centre_crop_resizes_only_the_middle_of_a_vast_image(shape, crop_pct):
    img = np.zeros(shape, np.uint8)
    y, x = np.floor_divide(shape, 2)
    img[y - 10 : y + 10, x - 10 : x + 10] = 255
    with patch('mmbatch.ops.lazy.geometry.resize_image', wraps=resize_image) as resize:
        results = mmbatch.CenterCrop(400, crop_pct, 'bilinear')({'img': img})
    assert max(resize.call_args.args[1]) <= 8 * 400
    assert np.array_equal(np.flatnonzero(results['img'][200] > 127), np.arange(100, 300))


@pytest.mark.parametrize('shape', [(40, 50), (40, 50, 1), (40, 50, 4)])
def test_the_crops_and_erasing_keep_the_channels_of_any_image(shape):
    img = np.random.default_rng(0).integers(0, 256, shape, np.uint8)
    assert np.array_equal(mmbatch.CenterCrop(20, 0.5)({'img': img})['img'], img[10:30, 15:35])
    assert mmbatch.RandomResizedCrop(9)({'img': img})['img'].shape == (9, 9, *shape[2:])
    random.seed(0)
    erased = mmbatch.RandomErasing(1, (0.2, 0.2))({'img': img})['img']
    assert (erased != img).mean() == pytest.approx(0.2, abs=0.02)


def test_erasing_paints_one_rectangle_of_a_copy():
    random.seed(0)
    img = np.zeros((100, 120, 3), np.uint8)
    erased = mmbatch.RandomErasing(1, (0.2, 0.2))({'img': img})['img']
    rows, cols = np.nonzero(erased.any(2))
    patch = erased[rows.min() : rows.max() + 1, cols.min() : cols.max() + 1]
    assert not img.any()
    assert patch.size / img.size == pytest.approx(0.2, abs=0.01)
    assert (patch.mean(), patch.std()) == pytest.approx((114, 57), abs=3)


def test_pixels_depend_only_on_the_seed_of_the_random_module():
    img = np.random.default_rng(0).integers(0, 256, (40, 50, 3), np.uint8)
    steps = [
        mmbatch.RandomResizedCrop(24),
        mmbatch.RandomFlip(),
        mmbatch.RandAugment(3),
        mmbatch.RandomErasing(0.5),
    ]

    def pixels(seed):
        random.seed(seed)
        return transforms.Compose(steps)({'img': img})['img'].tobytes()

    forward = [pixels(seed) for seed in range(40)]
    assert [pixels(seed) for seed in reversed(range(40))] == forward[::-1]
    assert len(set(forward)) == 40


@pytest.mark.parametrize(
    ('name', 'options'),
    [
        ('RandomResizedCrop', {'scale': 0}),
        ('RandomResizedCrop', {'scale': (0.08, 1.0)}),
        ('RandomResizedCrop', {'crop_ratio_range': (1, 0.5)}),
        ('CenterCrop', {'crop_pct': 87.5}),
        ('CenterCrop', {'interpolation': 'cubic'}),
        ('RandomFlip', {'direction': 'diagonal'}),
        ('RandAugment', {'magnitude': 30}),
        ('RandAugment', {'ops': ['Rotation']}),
    ],
)
def test_a_wrong_argument_is_named(name, options):
    with pytest.raises(InputError, match=next(iter(options))):
        getattr(mmbatch, name)(**options)


def test_a_pipeline_that_loads_no_image_says_so():
    with pytest.raises(InputError, match='LoadImage'):
        mmbatch.RandomFlip()({'img_path': 'a.jpg'})
