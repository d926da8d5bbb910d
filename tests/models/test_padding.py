import copy

import numpy as np
import pytest
import torch
from mmengine.registry import MODELS
from mmengine.structures import InstanceData

from mmbatch import ResizeToPlan, compat
from mmbatch.errors import InputError
from mmbatch.models.padding import fit_preprocessor

compat.apply()

SCALES = [(128, 128), (256, 128)]


def model_with(package, **config):
    pytest.importorskip(f'{package}.models')
    model = torch.nn.Module()
    model.data_preprocessor = MODELS.build(dict(config, _scope_=package))
    return model


def detector(*augments, **options):
    return model_with('mmdet', type='DetDataPreprocessor', batch_augments=augments, **options)


def det_batch(*shapes, **metainfo):
    from mmdet.structures import DetDataSample
    from mmdet.structures.mask import BitmapMasks

    masks = (BitmapMasks(np.ones((1, *shape), np.uint8), *shape) for shape in shapes)
    samples = [DetDataSample(gt_instances=InstanceData(masks=m), metainfo=metainfo) for m in masks]
    return dict(inputs=[torch.ones(3, *shape) for shape in shapes], data_samples=samples)


@pytest.mark.parametrize('scale', SCALES)
def test_mmsegs_model_gets_the_planned_size(scale):
    model = model_with('mmseg', type='SegDataPreProcessor', size=(512, 512))
    from mmseg.datasets.transforms import PackSegInputs

    fit_preprocessor(model, SCALES)
    results = dict(img=np.ones((40, 40, 3), np.uint8), gt_seg_map=np.ones((40, 40), np.uint8))
    packed = PackSegInputs()(ResizeToPlan(default_scale=scale)(results))
    data = model.data_preprocessor({key: [value] for key, value in packed.items()}, True)
    assert data['inputs'].shape[2:] == data['data_samples'][0].gt_sem_seg.shape == scale[::-1]


def test_mmdets_fixed_padding_gives_way_to_the_plan():
    model = detector(dict(type='BatchFixedSizePad', size=(512, 512), pad_mask=True))
    fit_preprocessor(model, SCALES)
    assert model.data_preprocessor(det_batch((128, 256)), True)['inputs'].shape[2:] == (128, 256)


def test_masks_still_cover_a_batch_of_unequal_images_that_is_resized_whole():
    pad = dict(type='BatchFixedSizePad', size=(512, 512), pad_mask=True)
    model = detector(pad, dict(type='mmbatch.BatchSyncRandomResize'))
    fit_preprocessor(model, SCALES)
    data = model.data_preprocessor(det_batch((64, 32), (32, 64), planned_scale=(128, 128)), True)
    for image, sample in zip(data['inputs'], data['data_samples'], strict=True):
        assert np.array_equal(sample.gt_instances.masks.masks[0], image[0] > 0.5)


@pytest.mark.parametrize(
    ('augments', 'divisor', 'message'),
    [
        ([dict(type='BatchSyncRandomResize', random_size_range=(64, 96))], 1, 'would replace'),
        ([dict(type='BatchResize', scale=(800, 800))], 1, 'BatchResize would replace'),
        ([], 96, 'divided_factor=96'),
    ],
)
def test_settings_that_would_change_the_size_are_refused_at_once(augments, divisor, message):
    with pytest.raises(InputError, match=message):
        fit_preprocessor(detector(*augments, pad_size_divisor=divisor), SCALES)


def test_a_training_batch_of_a_size_that_was_not_planned_is_refused():
    model = detector()
    fit_preprocessor(model, [(64, 64)])
    fit_preprocessor(model, SCALES)
    preprocessor = copy.deepcopy(model).data_preprocessor
    assert preprocessor(det_batch((128, 128)), True)['inputs'].shape[2:] == (128, 128)
    assert preprocessor(det_batch((512, 512)), False)['inputs'].shape[2:] == (512, 512)
    with pytest.raises(InputError, match='512×512.*Pad'):
        preprocessor(det_batch((512, 512)), training=True)


def test_without_planned_scales_the_padding_stays():
    model = detector(dict(type='BatchFixedSizePad', size=(64, 64)))
    fit_preprocessor(model, [])
    assert model.data_preprocessor(det_batch((8, 8)), True)['inputs'].shape[2:] == (64, 64)
