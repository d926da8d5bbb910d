"""``ResizeToPlan`` and the batch resize read one table of fields."""

import numpy as np
import pytest
import torch
from mmengine.structures import BaseDataElement, InstanceData

from mmbatch import BatchSyncRandomResize, ResizeToPlan, compat
from mmbatch.errors import InputError

compat.apply()

SCALE = (96, 32)  # From 48×64: x doubles and y halves.


def in_pipeline(name, value):
    results = {'img': np.zeros((64, 48, 3), np.uint8), name: value}
    return ResizeToPlan(default_scale=SCALE)(results)[name]


def resized(sample):
    sample.set_metainfo(dict(planned_scale=SCALE))
    return BatchSyncRandomResize()(torch.zeros(1, 3, 64, 48), [sample])[1][0]


def in_instances(name, value):
    sample = pytest.importorskip('mmdet.structures').DetDataSample()
    sample.gt_instances = InstanceData(**{name: value})
    return resized(sample).gt_instances[name]


def in_sample(name, value):
    return resized(BaseDataElement(**{name: value})).get(name)


places = pytest.mark.parametrize('resize', [in_pipeline, in_instances, in_sample])


@places
@pytest.mark.parametrize(
    ('name', 'given', 'wanted'),
    [
        ('boxes', [2, 4, 6, 8], [4, 2, 12, 4]),
        ('gt_bboxes', [2, 4, 6, 8], [4, 2, 12, 4]),
        ('bboxes', [2, 4, 6, 8, 0.5], [4, 2, 12, 4, 0.5]),
        ('points', [2, 4], [4, 2]),
        ('polygons', [2, 4, 6, 8, 2, 8], [4, 2, 12, 4, 4, 4]),
        ('raw_boxes', [2, 4, 6, 8], [2, 4, 6, 8]),
        ('soft_labels', [0.5, 0.5], [0.5, 0.5]),
    ],
)
def test_a_field_is_resized_alike_wherever_it_lies(resize, name, given, wanted):
    assert resize(name, torch.tensor([given], dtype=torch.float32)).tolist() == [wanted]


@places
@pytest.mark.parametrize(
    ('name', 'value'),
    [
        ('landmarks', torch.ones(1, 5, 3)),
        ('gt_bboxes_ignore', np.ones((1, 4), int)),
        ('face_boxes', [[1, 2, 3, 4]]),
        ('tips', torch.ones(1, 2)),
        ('depth', torch.ones(1, 64, 48)),
        ('bboxes', torch.tensor([[30, 40, 20, 10, 0.7]])),
        ('bboxes', np.array([[1, 1, 9, 2, 8, 9, 0, 8]])),
    ],
)
def test_what_may_be_geometry_and_is_not_understood_is_refused_by_name(resize, name, value):
    with pytest.raises(InputError, match=name):
        resize(name, value)


def test_mmsegs_depth_is_not_blended_with_its_holes():
    structures = pytest.importorskip('mmseg.structures')
    from mmengine.structures import PixelData

    depth = PixelData(data=(torch.arange(64 * 48).view(1, 64, 48) % 2) * 7.0)
    sample = resized(structures.SegDataSample(gt_depth_map=depth))
    assert sample.gt_depth_map.shape == (32, 96)
    assert sample.gt_depth_map.data.unique().tolist() == [0, 7]
