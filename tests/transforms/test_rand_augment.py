import random

import cv2
import numpy as np
import pytest
from PIL import Image

from mmbatch.context import SampleContext, current_sample
from mmbatch.ops.lazy.geometry import Warped
from mmbatch.ops.lazy.image import LazyImage
from mmbatch.ops.lazy.layers import Pixels
from mmbatch.transforms.rand_augment import COLOR_OPS, FILL, GEOMETRIC_OPS, RandAugment

COARSE = np.random.default_rng(0).integers(30, 220, (12, 16, 3), np.uint8)
IMAGE = cv2.resize(COARSE, (160, 120), interpolation=cv2.INTER_LINEAR)
NOISY = cv2.add(IMAGE, np.random.default_rng(1).integers(0, 30, IMAGE.shape, np.uint8))


@pytest.mark.parametrize('strength', [-0.9, 0.5])
@pytest.mark.parametrize('name', [*COLOR_OPS, *GEOMETRIC_OPS])
def test_each_operation_gives_timms_pixels(name, strength, monkeypatch):
    policy = pytest.importorskip('timm.data.auto_augment')
    monkeypatch.setattr(policy, '_randomly_negate', lambda value: value * np.sign(strength))
    theirs = next(n for n in (f'{name}Increasing', f'{name}Rel', name) if n in policy.NAME_TO_OP)
    settings = {'img_mean': FILL[::-1], 'interpolation': Image.Resampling.BILINEAR}
    operation = policy.AugmentOp(theirs, 1, 10 * abs(strength), settings)
    if name in COLOR_OPS:
        img, ours = NOISY, COLOR_OPS[name](NOISY, strength)
    else:
        matrix = np.array([*GEOMETRIC_OPS[name](strength, 160, 120), [0, 0, 1]], float)
        img, ours = IMAGE, LazyImage(Warped(Pixels(IMAGE), (160, 120), matrix, FILL)).render()
    expected = np.asarray(operation(Image.fromarray(img[..., ::-1])), int)[..., ::-1]
    assert np.abs(expected - img).mean() > 1.5
    assert np.abs(expected - ours).mean() < (1 if name in COLOR_OPS else 2)


@pytest.mark.parametrize('name', COLOR_OPS)
@pytest.mark.parametrize('shape', [(1, 1, 3), (30, 20, 3)])
def test_a_flat_image_is_no_trouble(name, shape):
    result = COLOR_OPS[name](np.full(shape, 77, np.uint8), 1.0)
    assert (result.shape, result.dtype) == (shape, np.uint8)


@pytest.mark.parametrize(('scale', 'magnitude'), [(None, 8), ((32, 32), 2), ((256, 256), 8)])
def test_the_strength_falls_with_the_planned_scale(scale, magnitude):
    def augmented(**options):
        random.seed(0)
        step = RandAugment(1, magnitude_std=0, prob=1, ops='Brightness', **options)
        return step({'img': IMAGE})['img']

    token = current_sample.set(context := SampleContext(scale))
    try:
        assert np.array_equal(augmented(magnitude=8, full_size=128), augmented(magnitude=magnitude))
    finally:
        current_sample.reset(token)
    assert not context.scale_claimed
