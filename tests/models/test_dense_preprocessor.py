import copy

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from mmengine.model import ImgDataPreprocessor
from mmengine.registry import MODELS
from mmengine.structures import BaseDataElement, InstanceData, PixelData

from mmbatch import BatchSyncRandomResize, compat
from mmbatch.errors import InputError
from mmbatch.models.dense_preprocessor import (
    DetDataPreprocessor,
    PoseDataPreprocessor,
    move_samples,
)
from mmbatch.ops.resizing.image import MODES
from tests.harness.same import assert_same

compat.apply()

IMAGENET = dict(mean=[123.675, 116.28, 103.53], std=[58.395, 57.12, 57.375])
shapes = st.lists(st.tuples(st.integers(1, 40), st.integers(1, 40)), min_size=1, max_size=3)
settings = st.builds(
    lambda statistics, **others: statistics | others,
    st.sampled_from([{}, IMAGENET, dict(mean=[0, 0, 0], std=[1, 1, 1]), dict(mean=[9], std=[2])]),
    pad_size_divisor=st.sampled_from([1, 7, 32]),
    pad_value=st.sampled_from([0, 114, -1.5]),
    bgr_to_rgb=st.booleans(),
)
dtypes = st.sampled_from([torch.uint8, torch.uint8, torch.float32, torch.int16])


def images_of(sizes, dtype=torch.uint8):
    generator = torch.Generator().manual_seed(0)
    return [torch.randint(256, (3, *size), generator=generator).to(dtype) for size in sizes]


def pose_batch(sizes):
    structures = pytest.importorskip('mmpose.structures')
    samples = []
    for size in sizes:
        sample = structures.PoseDataSample(metainfo=dict(img_shape=size, flip_indices=[1, 0]))
        sample.gt_instance_labels = InstanceData(
            bboxes=torch.rand(2, 4), keypoints=torch.rand(2, 5, 2), labels=torch.arange(2)
        )
        sample.gt_instances = InstanceData(bboxes=np.ones((2, 4)))
        sample.gt_fields = PixelData(heatmap_mask=torch.rand(1, *size) > 0.5)
        samples.append(sample)
    return dict(inputs=images_of(sizes), data_samples=samples)


@given(shapes, settings, dtypes, st.booleans())
def test_pixels_equal_mmengines_bit_for_bit(sizes, options, dtype, interleaved):
    images = images_of(sizes, dtype)
    if interleaved:
        images = [image.permute(1, 2, 0).contiguous().permute(2, 0, 1) for image in images]
    before = copy.deepcopy(images)
    got = PoseDataPreprocessor(**options)(dict(inputs=images))
    assert_same(got, ImgDataPreprocessor(**options)(dict(inputs=images)))
    assert_same(images, before)


@given(shapes, settings, dtypes, st.sampled_from(MODES), st.sampled_from([8, 32, 56]))
def test_one_pass_equals_stacking_and_then_interpolating(sizes, options, dtype, mode, height):
    resize = BatchSyncRandomResize(random_sizes=[height], size_divisor=8, interpolations=mode)
    data = dict(inputs=images_of(sizes, dtype))
    got = PoseDataPreprocessor(**options, batch_augments=[resize])(data, True)['inputs']
    stacked = ImgDataPreprocessor(**options)(data)['inputs']
    wanted = torch.nn.functional.interpolate(stacked, got.shape[2:], mode=mode)
    assert got.shape[2] == height
    torch.testing.assert_close(got, wanted, rtol=0, atol=1e-4 * max(stacked.abs().max(), 1))


@pytest.mark.parametrize('training', [False, True])
def test_pose_batches_equal_mmposes_and_the_batch_given_is_unchanged(training):
    stock = pytest.importorskip('mmpose.models').PoseDataPreprocessor
    data = pose_batch([(50, 70), (64, 33)])
    before = copy.deepcopy(data)

    def augments():
        return [BatchSyncRandomResize((96, 96)), BatchSyncRandomResize((32, 32))]

    got = PoseDataPreprocessor(**IMAGENET, pad_size_divisor=32, batch_augments=augments())
    wanted = stock(**IMAGENET, pad_size_divisor=32)
    wanted.batch_augments = torch.nn.ModuleList(augments())
    got, wanted = got(data, training), wanted(data, training)
    assert got['inputs'].shape[2] == (32 if training else 64)
    assert_same(got, wanted)
    assert_same(data, before)


@pytest.mark.parametrize('training', [False, True])
@pytest.mark.parametrize('flag', [False, True])
def test_detection_batches_equal_mmdets(training, flag):
    stock = pytest.importorskip('mmdet.models').DetDataPreprocessor
    from mmdet.structures import DetDataSample
    from mmdet.structures.bbox import HorizontalBoxes
    from mmdet.structures.mask import BitmapMasks, PolygonMasks

    sizes = [(50, 70), (64, 33), (9, 9)]
    masks = [
        BitmapMasks(np.ones((1, 50, 70), np.uint8), 50, 70),
        PolygonMasks([[np.arange(6.0)]], 64, 33),
        BitmapMasks([], 9, 9),
    ]
    samples = [
        DetDataSample(
            gt_instances=InstanceData(bboxes=HorizontalBoxes(torch.rand(len(m), 4)), masks=m),
            ignored_instances=InstanceData(bboxes=HorizontalBoxes(torch.rand(1, 4))),
            gt_sem_seg=PixelData(sem_seg=torch.ones(1, *size, dtype=torch.uint8)),
        )
        for size, m in zip(sizes, masks, strict=True)
    ]
    data = dict(inputs=images_of(sizes), data_samples=samples)
    before = copy.deepcopy(data)
    options = dict(pad_size_divisor=32, pad_mask=flag, pad_seg=flag, boxtype2tensor=flag)
    got = DetDataPreprocessor(**options, mask_pad_value=1)(data, training)
    assert_same(data, before)
    assert_same(got, stock(**options, mask_pad_value=1)(data, training))


def test_a_stacked_batch_and_grey_images_are_taken():
    data = dict(
        inputs=torch.randint(256, (2, 1, 5, 9)).byte(), data_samples=[BaseDataElement()] * 2
    )
    got = PoseDataPreprocessor([4], [2], 4)(data)
    assert_same(got['inputs'], ImgDataPreprocessor([4], [2], 4)(data)['inputs'])
    assert got['data_samples'][0].pad_shape == (8, 12)


def test_it_builds_from_a_config_and_has_nothing_to_checkpoint():
    resize = dict(type='mmbatch.BatchSyncRandomResize', random_sizes=[64])
    for name in ('Pose', 'Det'):
        config = dict(type=f'mmbatch.{name}DataPreprocessor', batch_augments=[resize], **IMAGENET)
        built = MODELS.build(config)
        data = dict(inputs=images_of([(8, 8)]))
        assert built(data, True)['inputs'].shape == (1, 3, 64, 64)
        assert built.eval()(data, True)['inputs'].shape == (1, 3, 8, 8)
        assert not built.state_dict()


def on_device(device):
    resize = BatchSyncRandomResize((96, 96))
    options = dict(pad_size_divisor=32, pad_value=3, bgr_to_rgb=True, non_blocking=True)
    return PoseDataPreprocessor(**IMAGENET, **options, batch_augments=[resize]).to(device)


def test_everything_reaches_the_device_and_nothing_is_read_back():
    data = pose_batch([(50, 70), (200, 100)])
    got, wanted = on_device('meta')(data, True), on_device('cpu')(data, True)
    assert got['inputs'].is_meta and got['inputs'].shape == wanted['inputs'].shape
    for mine, theirs in zip(got['data_samples'], wanted['data_samples'], strict=True):
        for part in ('gt_instance_labels', 'gt_fields'):
            for name, tensor in theirs.get(part).items():
                moved = mine.get(part).get(name)
                assert (moved.is_meta, moved.shape, moved.dtype) == (
                    True,
                    tensor.shape,
                    tensor.dtype,
                )


def test_joined_transfers_keep_their_values_and_are_independent():
    samples = pose_batch([(5, 7), (6, 3)])['data_samples']
    # To torch, cpu:0 is another device than cpu, so the tensors take the accelerator's path.
    moved = move_samples(samples, torch.device('cpu', 0), False)
    assert_same(moved, samples)
    first, second = (sample.gt_instance_labels.bboxes for sample in moved)
    assert first.untyped_storage().data_ptr() == second.untyped_storage().data_ptr()
    loss = (torch.ones(4, requires_grad=True) * first).sum()
    second.zero_()
    loss.backward()


def test_heatmaps_at_several_strides_join_the_transfer_and_the_samples_are_left_as_they_were():
    structures = pytest.importorskip('mmpose.structures')
    levels = [torch.rand(2, side, side) for side in (8, 4)]
    sample = structures.PoseDataSample(gt_fields=structures.MultilevelPixelData(heatmaps=levels))
    maps = move_samples([sample], torch.device('cpu', 0), False)[0].gt_fields
    moved = [*maps.heatmaps, maps[0].heatmaps, maps[1].heatmaps]
    torch.testing.assert_close(moved, levels * 2)
    assert len({tensor.untyped_storage().data_ptr() for tensor in moved}) == 1
    assert sample.gt_fields.heatmaps[0] is sample.gt_fields[0].heatmaps is levels[0]


@pytest.mark.skipif(not torch.cuda.is_available(), reason='needs a CUDA GPU')
def test_on_cuda_it_gives_the_cpus_result():
    data = pose_batch([(50, 70), (200, 100)])
    got, wanted = on_device('cuda')(data, True), on_device('cpu')(data, True)
    torch.testing.assert_close(got['inputs'].cpu(), wanted['inputs'], rtol=0, atol=1e-3)
    for mine, theirs in zip(got['data_samples'], wanted['data_samples'], strict=True):
        torch.testing.assert_close(
            mine.gt_instance_labels.cpu().to_dict(), theirs.gt_instance_labels.to_dict()
        )


@pytest.mark.parametrize(
    ('options', 'inputs', 'message'),
    [
        (dict(mean=[0, 0, 0]), [], 'std is None'),
        (dict(mean=[0], std=[0]), [], 'std must not hold 0'),
        (dict(bgr_to_rgb=True, rgb_to_bgr=True), [], 'only one'),
        (dict(pad_size_divisor=0), [], 'pad_size_divisor'),
        (dict(batch_augments=dict(type='mmbatch.BatchSyncRandomResize')), [], 'must be a list'),
        ({}, [], 'PackPoseInputs'),
        ({}, [np.zeros((4, 4, 3))], 'ndarray'),
        ({}, [torch.zeros(3, 4, 4), torch.zeros(1, 4, 4)], r'\(1, 4, 4\)'),
        (IMAGENET, [torch.zeros(1, 4, 4)], '1 channel'),
    ],
)
def test_bad_input_is_named(options, inputs, message):
    with pytest.raises(InputError, match=message):
        PoseDataPreprocessor(**options)(dict(inputs=inputs))


def test_a_resizes_forward_hook_fires():
    resize = dict(type='mmbatch.BatchSyncRandomResize', random_sizes=[32])
    preprocessor, shapes = PoseDataPreprocessor(batch_augments=[resize]), []
    preprocessor.batch_augments[0].register_forward_hook(lambda *a: shapes.append(a[2][0].shape))
    preprocessor(dict(inputs=[torch.zeros(3, 8, 8)]), True)
    assert shapes == [(1, 3, 32, 32)]
