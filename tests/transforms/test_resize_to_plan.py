import contextlib
import pickle
from types import SimpleNamespace

import cv2
import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from mmengine.dataset import Compose
from mmengine.registry import TRANSFORMS
from mmengine.structures import InstanceData
from PIL import Image
from torchvision.transforms import v2

from mmbatch import MultiScaleSampler, MultiSourceSampler, PlannedDataset, ResizeToPlan, compat
from mmbatch.context import SampleContext, current_sample
from mmbatch.errors import InputError

BOX = [20, 10, 60, 30]
sides = st.integers(1, 70)

compat.apply()


@contextlib.contextmanager
def plan(scale, dataset=None):
    context = SampleContext(scale, dataset=dataset)
    token = current_sample.set(context)
    try:
        yield context
    finally:
        current_sample.reset(token)


def resized(sample, scale, **options):
    with plan(scale):
        return ResizeToPlan(**options)(sample)


def painted():
    img = np.zeros((40, 100, 3), np.uint8)
    img[10:30, 20:60] = 255
    return img


def extent(mask):
    ys, xs = np.nonzero(np.asarray(mask))
    return [xs.min(), ys.min(), xs.max() + 1, ys.max() + 1]


def noise(*shape):
    return np.random.default_rng(0).integers(256, size=shape, dtype=np.uint8)


def pose_results():
    return dict(
        img=painted(),
        img_shape=(40, 100),
        ori_shape=(40, 100),
        bbox=np.array([BOX], np.float32),
        keypoints=np.array([[BOX[:2], BOX[2:]]], np.float32),
        keypoints_visible=np.ones((1, 2), np.float32),
        area=np.array([800], np.float32),
        flip_indices=[0, 1],
    )


def test_it_builds_from_a_config_pickles_and_takes_the_scale():
    transform = pickle.loads(pickle.dumps(TRANSFORMS.build(dict(type='mmbatch.ResizeToPlan'))))
    with plan((50, 60)) as context:
        results = transform(dict(img=painted(), gt_label=3))
    assert context.scale_claimed
    assert np.array_equal(results['img'], cv2.resize(painted(), (50, 60)))
    assert (results['img_shape'], results['valid_ratio'], results['gt_label']) == ((60, 50), 1, 3)


@given(sides, sides, sides, sides, st.sampled_from([(), (1,), (3,)]))
def test_keep_ratio_fills_one_side_and_pads_the_other(h, w, height, width, channels):
    img = np.full((h, w, *channels), 200, np.uint8)
    results = resized(dict(img=img), (width, height), keep_ratio=True, pad_val=7)
    assert results['img'].shape == (height, width, *channels)
    plane = results['img'].reshape(height, width, -1)[..., 0]
    _, _, right, bottom = extent(plane == 200)
    assert right == width or bottom == height
    assert abs(right - min(width, w * height / h)) < 1 > abs(bottom - min(height, h * width / w))
    assert (plane == 7).sum() == plane.size - right * bottom
    assert results['valid_ratio'] == right / width


@pytest.mark.parametrize('keep_ratio', [False, True])
def test_detection_targets_stay_on_their_object(keep_ratio):
    boxes = pytest.importorskip('mmdet.structures.bbox')
    masks = pytest.importorskip('mmdet.structures.mask')
    mask = painted()[..., 0] // 255
    given_boxes = boxes.HorizontalBoxes([BOX])
    results = dict(
        img=painted(),
        gt_bboxes=given_boxes,
        gt_masks=masks.BitmapMasks(mask[None], 40, 100),
        masks=masks.PolygonMasks([[np.array([20, 10, 60, 10, 60, 30, 20, 30])]], 40, 100),
        gt_seg_map=mask * 5,
        gt_keypoints=np.array([[[20, 10, 2]]]),
        ignore_index=99,
    )
    results = resized(results, (150, 120), keep_ratio=keep_ratio)
    wanted = extent(results['img'][..., 0] > 127)
    assert wanted == ([30, 15, 90, 45] if keep_ratio else [30, 30, 90, 90])
    assert results['gt_bboxes'].tensor.tolist() == [wanted]
    assert given_boxes.tensor.tolist() == [BOX]
    for key in ('gt_masks', 'masks'):
        [mask] = results[key].to_ndarray()
        assert mask.shape == (120, 150) and extent(mask) == wanted
    assert extent(results['gt_seg_map'] == 5) == wanted
    assert (results['gt_seg_map'][60:] == 99).all() == keep_ratio
    assert results['gt_keypoints'].tolist() == [[[*wanted[:2], 2]]]
    assert (np.array(wanted) / np.tile(results['scale_factor'], 2)).tolist() == BOX
    assert (results['homography_matrix'] @ [20, 10, 1]).tolist() == [*wanted[:2], 1]


def test_a_second_resize_adds_to_what_the_first_recorded():
    results = resized(resized(dict(img=painted()), (200, 40), keep_ratio=True), (100, 80))
    assert results['scale_factor'] == (0.5, 2) and results['valid_ratio'] == 0.5
    assert np.array_equal(results['homography_matrix'], np.diag([0.5, 2, 1]))


def test_pose_targets_follow_and_heatmaps_keep_their_stride():
    results = pose_results()
    results['bbox'] = np.array([[[20, 10], [60, 10], [60, 30], [20, 30]]], np.float32)
    results['heatmaps'] = [np.ones((2, 20, 50), np.float32), np.ones((2, 10, 25), np.float32)]
    results['heatmap_mask'] = painted()[..., 0] > 0
    results = resized(results, (200, 160), keep_ratio=True)
    assert results['keypoints'].tolist() == [[[40, 20], [120, 60]]]
    assert results['bbox'].tolist() == [[[40, 20], [120, 20], [120, 60], [40, 60]]]
    assert results['area'].tolist() == [3200] and results['input_size'] == (200, 160)
    assert [level.shape for level in results['heatmaps']] == [(2, 80, 100), (2, 40, 50)]
    assert extent(results['heatmaps'][1][0]) == [0, 0, 50, 20]
    assert extent(results['heatmap_mask']) == [40, 20, 120, 60]


def test_a_lone_square_heatmap_mask_stays_square():
    results = dict(img=noise(8, 8, 3), heatmap_mask=np.ones((8, 8), bool))
    mask = resized(results, (32, 16))['heatmap_mask']
    assert mask.shape == (32, 32) and extent(mask) == [0, 0, 32, 16]


@pytest.mark.parametrize('keep_ratio', [False, True])
@pytest.mark.parametrize('letterboxed_before', [False, True])
def test_mmpose_maps_a_prediction_back_onto_the_untouched_truth(keep_ratio, letterboxed_before):
    models = pytest.importorskip('mmpose.models')
    transforms = pytest.importorskip('mmpose.datasets.transforms')
    before = [transforms.BottomupResize((128, 128))] if letterboxed_before else []
    pipeline = Compose([*before, ResizeToPlan(keep_ratio), transforms.PackPoseInputs()])
    with plan((384, 256), SimpleNamespace(test_mode=True, pipeline=pipeline)):
        packed = pipeline(pose_results())
    seen = np.reshape(extent(packed['inputs'][0] > 127), (1, 2, 2)).astype(np.float32)
    predicted = InstanceData(keypoints=seen, keypoint_scores=np.ones((1, 2)))
    [sample] = models.BottomupPoseEstimator.add_pred_to_datasample(
        None, [predicted], None, [packed['data_samples']]
    )
    assert sample.gt_instances.keypoints.ravel().tolist() == BOX
    assert sample.pred_instances.keypoints.ravel() == pytest.approx(BOX, abs=0.6)


@pytest.mark.parametrize('later', ['RandomFlip', 'BottomupGetHeatmapMask', 'GenerateTarget'])
@pytest.mark.parametrize('wrapper', ['Compose', 'RandomApply', 'KeyMapper'])
def test_a_later_mmpose_transform_that_would_misplace_targets_is_refused(later, wrapper):
    transforms = pytest.importorskip('mmpose.datasets.transforms')
    codec = dict(type='SPR', input_size=(64, 64), heatmap_size=(16, 16), sigma=2)
    later = getattr(transforms, later)(*[codec] * (later == 'GenerateTarget'))
    transform = ResizeToPlan(resize_targets=type(later).__name__ != 'RandomFlip')
    source = torch.utils.data.TensorDataset(torch.zeros(1))
    source.pipeline = Compose([transform])
    joined = torch.utils.data.ConcatDataset([source])
    joined.pipeline = Compose([getattr(pytest.importorskip('mmcv.transforms'), wrapper)([later])])
    with plan((96, 64), joined), pytest.raises(InputError, match=type(later).__name__):
        transform(pose_results())
    with plan((96, 64), SimpleNamespace(pipeline=Compose([later, transform]))):
        assert transform(pose_results())['img'].shape == (64, 96, 3)


@pytest.mark.parametrize('seen', [True, False], ids=['in a dataset', 'alone'])
@pytest.mark.parametrize('wrapper', ['bare', 'RandomApply', 'RandomChoice'])
@pytest.mark.parametrize('direction', ['horizontal', 'vertical'])
@pytest.mark.parametrize('scale', [(256, 128), (128, 128)])
def test_keypoints_stay_on_their_pixels_through_a_later_mmpose_flip(
    scale, direction, wrapper, seen
):
    transforms = pytest.importorskip('mmpose.datasets.transforms')
    from mmcv.transforms import RandomApply, RandomChoice

    flip = transforms.RandomFlip(1.0, direction)
    flip = dict(bare=flip, RandomApply=RandomApply([flip], 1.0), RandomChoice=RandomChoice([flip]))
    transform = ResizeToPlan(resize_targets=True, default_scale=scale)
    pipeline = Compose([transform, flip[wrapper], transforms.PackPoseInputs()])
    with plan(scale, SimpleNamespace(pipeline=pipeline)) if seen else contextlib.nullcontext():
        packed = pipeline(pose_results())
    truth, wanted = packed['data_samples'].gt_instances, extent(packed['inputs'][0] > 127)
    assert np.sort(truth.keypoints[0], 0).ravel() == pytest.approx(wanted, abs=1.5)
    assert truth.bboxes[0] == pytest.approx(wanted, abs=1.5)


def test_every_map_that_mmseg_lists_follows_and_is_padded():
    transforms = pytest.importorskip('mmseg.datasets.transforms')
    classes = painted()[..., 0] // 255 * 5
    maps = dict(gt_seg_map=classes, gt_edge_map=classes, parts=classes, gt_depth_map=classes * 1.0)
    results = dict(maps, img=painted(), seg_fields=list(maps))
    results = resized(results, (150, 120), keep_ratio=True)
    for name in maps:
        assert extent(results[name] == 5) == [30, 15, 90, 45]
        assert np.unique(results[name][60:]) == [0 if name == 'gt_depth_map' else 255]
    assert transforms.PackSegInputs()(results)['data_samples'].gt_depth_map.shape == (120, 150)


@pytest.mark.parametrize('interpolation', ['bilinear', 'bicubic'])
@pytest.mark.parametrize('scale', [(31, 17), (130, 90)])
@pytest.mark.parametrize('form', ['RGB', 'L', 'uint8', 'float32', 'video'])
def test_a_lone_image_comes_back_as_torchvision_would_give_it(form, scale, interpolation):
    smooth = cv2.blur(noise(40, 100, 3), (3, 3))
    tensor = torch.from_numpy(smooth).permute(2, 0, 1)
    image = dict(uint8=tensor, float32=tensor.float(), video=tensor.expand(2, 3, 40, 100)).get(form)
    image = Image.fromarray(smooth).convert(form) if image is None else image
    wanted = v2.Resize(scale[::-1], v2.InterpolationMode(interpolation), antialias=True)(image)
    got = resized(image, scale, interpolation=interpolation)
    assert type(got) is type(wanted) and np.asarray(got).dtype == np.asarray(wanted).dtype
    np.testing.assert_allclose(np.asarray(got).astype(float), np.asarray(wanted), atol=1)


@pytest.mark.parametrize('convert', [np.asarray, Image.fromarray, v2.functional.pil_to_tensor])
def test_each_channel_is_padded_with_its_own_value(convert):
    image = convert(Image.fromarray(painted()) if convert is not Image.fromarray else painted())
    got = resized(image, (100, 60), keep_ratio=True, pad_val=(1, 2, 3))
    pixels = got.permute(1, 2, 0).numpy() if isinstance(got, torch.Tensor) else np.asarray(got)
    assert np.array_equal(pixels[:40], painted()) and (pixels[40:] == (1, 2, 3)).all()


def test_a_small_pil_image_is_resized_as_pillow_does():
    image = Image.fromarray(noise(28, 20, 3))
    assert resized(image, (36, 30)) == image.resize((36, 30), Image.Resampling.BILINEAR)


def test_real_word_crops_keep_their_shape(real_data):
    rows = (real_data / 'iiit5k-words' / 'labels.tsv').read_text('utf-8').splitlines()
    rows = [row.split('\t') for row in rows if row.split('\t')[-1].isdigit()]
    assert len(rows) == 300
    for name, _, w, h in rows:
        img = cv2.imread(str(real_data / 'iiit5k-words' / 'images' / name))
        results = resized(dict(img=img), (600, 32), keep_ratio=True)
        assert results['valid_ratio'] * 600 == pytest.approx(32 * int(w) / int(h), abs=0.501)


@pytest.mark.parametrize('test_mode', [False, True])
def test_real_keypoints_keep_their_pixels_through_a_planned_loader(real_data, test_mode):
    mmpose = pytest.importorskip('mmpose.datasets')
    transforms = mmpose.transforms
    dataset = mmpose.CocoDataset(
        data_root=str(real_data / 'coco-pose-mini'),
        ann_file='annotations/person_keypoints_val2017.json',
        data_prefix=dict(img='val2017'),
        data_mode='bottomup',
        test_mode=test_mode,
        indices=4,
        pipeline=[
            transforms.LoadImage(),
            ResizeToPlan(keep_ratio=True),
            transforms.PackPoseInputs(),
        ],
    )
    truth = {info['img_id']: info for info in map(dataset.get_data_info, range(4))}
    planned = PlannedDataset(dataset)
    sampler = MultiSourceSampler(planned, 2, seed=0)
    batches = MultiScaleSampler(sampler, 2, [(320, 192), (128, 256)], seed=0)
    seen = set()
    for batch in torch.utils.data.DataLoader(planned, batch_sampler=batches, collate_fn=list):
        for item in batch:
            sample = item['data_samples']
            seen.add(item['inputs'].shape[1:])
            factor = min(np.divide(item['inputs'].shape[1:], sample.ori_shape))
            wanted = truth[sample.img_id]['keypoints'] * (1 if test_mode else factor)
            np.testing.assert_allclose(sample.gt_instances.keypoints, wanted, atol=0.5)
    assert seen == {(192, 320), (256, 128)}


def test_default_scale_serves_a_loader_without_a_plan():
    transform = ResizeToPlan(default_scale=(10, 20))
    assert transform(painted()).shape == (20, 10, 3)
    with plan((30, 40)):
        assert transform(painted()).shape == (40, 30, 3)
    with pytest.raises(InputError, match='resize_targets'):
        transform(pose_results())
    with pytest.raises(InputError, match='MultiScaleSampler'):
        ResizeToPlan()(painted())


@pytest.mark.parametrize(
    ('sample', 'options', 'message'),
    [
        (dict(inputs=0), {}, "no 'img'"),
        ('a.jpg', {}, 'got str'),
        (np.zeros((0, 4, 3), np.uint8), {}, 'not empty'),
        (Image.new('P', (4, 4)), {}, 'mode RGB or L'),
        (dict(img=painted(), mask=Image.new('L', (4, 4))), {}, "'mask'"),
        (dict(pose_results(), transformed_keypoints=0), {}, 'transformed_keypoints'),
        (painted(), dict(keep_ratio=True, pad_val=(1, 2)), 'pad_val has 2'),
        (painted(), dict(keep_ratio=True, pad_val=300), 'pad_val.*uint8'),
        (painted(), dict(keep_ratio='no'), 'keep_ratio'),
        (painted(), dict(interpolation='linear'), 'bilinear'),
    ],
)
def test_bad_input_is_named(sample, options, message):
    with pytest.raises(InputError, match=message):
        resized(sample, (32, 32), **options)
