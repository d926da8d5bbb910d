import copy
import pickle

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from hypothesis import given
from hypothesis import strategies as st
from mmengine import MessageHub
from mmengine.model import BaseModel
from mmengine.registry import MODELS
from mmengine.runner import Runner
from mmengine.structures import BaseDataElement, InstanceData, PixelData

from mmbatch import BatchSyncRandomResize, compat
from mmbatch.errors import InputError
from mmbatch.ops.resizing.image import MODES

compat.apply()

needs_cuda = pytest.mark.skipif(not torch.cuda.is_available(), reason='needs a CUDA GPU')
FLOATS = [torch.float32, torch.float16, torch.bfloat16]


def heights(resize, steps):
    images = torch.zeros(1, 1, 8, 8)
    return [resize(images, None)[0].shape[2] for _ in range(steps)]


def to_height(height):
    return BatchSyncRandomResize(random_sizes=[height])


def extent(mask):
    """The box around the true pixels of an (H, W) mask."""
    ys, xs = np.nonzero(np.asarray(mask))
    return [xs.min(), ys.min(), xs.max() + 1, ys.max() + 1]


def pose_sample(**labels):
    structures = pytest.importorskip('mmpose.structures')
    sample = structures.PoseDataSample(
        metainfo=dict(img_shape=(64, 128), pad_shape=(64, 128), input_size=(128, 64))
    )
    sample.gt_instance_labels = InstanceData(**labels)
    return sample


def det_sample(shape=(64, 128), **instances):
    structures = pytest.importorskip('mmdet.structures')
    sample = structures.DetDataSample(metainfo=dict(img_shape=shape, pad_shape=shape))
    sample.gt_instances = InstanceData(**instances)
    return sample


def test_a_box_still_fits_its_painted_rectangle():
    images = torch.zeros(1, 3, 64, 128)
    images[..., 10:40, 20:100] = 1
    sample = pose_sample(bboxes=torch.tensor([[20.0, 10, 100, 40]]))
    resized, [sample] = BatchSyncRandomResize((96, 96))(images, [sample])
    assert resized.shape == (1, 3, 96, 192)
    assert sample.gt_instance_labels.bboxes.tolist() == [extent(resized[0, 0] > 0.5)]
    assert sample.img_shape == sample.pad_shape == sample.batch_input_shape == (96, 192)
    assert sample.input_size == (192, 96)


@pytest.mark.parametrize(
    ('limits', 'wanted'), [((80, 112), {96}), ((64, 128), {64, 96, 128}), ((1, 63), {32})]
)
def test_heights_are_the_multiples_in_the_range_from_the_first_step(limits, wanted):
    assert set(heights(BatchSyncRandomResize(limits, interval=1, seed=0), 40)) == wanted


@given(st.integers(1, 300), st.integers(1, 300), st.integers(1, 9), st.sampled_from([1, 8, 32]))
def test_the_width_is_the_multiple_nearest_to_the_aspect_ratio(h, w, multiples, divisor):
    resize = BatchSyncRandomResize(random_sizes=[multiples * divisor], size_divisor=divisor, seed=0)
    resized, _ = resize(torch.zeros(1, 1, h, w, device='meta'))
    ideal = multiples * divisor * w / h
    best = min(abs(k * divisor - ideal) for k in range(1, 3000))
    assert resized.shape[3] % divisor == 0
    assert abs(resized.shape[3] - ideal) == pytest.approx(best)


def test_a_height_lasts_for_its_interval_and_all_are_used_evenly():
    drawn = np.reshape(heights(BatchSyncRandomResize((32, 128), 3, seed=1), 1200), (-1, 3))
    assert (drawn == drawn[:, :1]).all()
    assert np.unique(drawn[:, 0], return_counts=True)[1] == pytest.approx([100] * 4, abs=30)


def test_the_sequence_depends_on_the_seed_alone():
    state = torch.get_rng_state()
    first, again, other = (
        heights(BatchSyncRandomResize((32, 320), 1, seed=s), 8) for s in (5, 5, 6)
    )
    assert first == again != other
    assert first == [32, 128, 32, 32, 32, 224, 192, 64]  # Resumed runs rely on it.
    assert torch.equal(state, torch.get_rng_state())


def test_a_resumed_run_goes_on_with_the_heights_of_its_iteration():
    unbroken = heights(BatchSyncRandomResize((32, 320), 2, seed=3), 20)
    resumed = BatchSyncRandomResize((32, 320), 2, seed=3)
    for iteration in range(13, 20):
        MessageHub.get_current_instance().update_info('iter', iteration)
        assert heights(resumed, 1) == [unbroken[iteration]]


class Recorder(BaseModel):
    def __init__(self, resize):
        super().__init__()
        self.resize, self.layer, self.heights = resize, torch.nn.Linear(1, 1), []

    def forward(self, inputs, mode):
        self.heights += heights(self.resize, 1)
        return dict(loss=self.layer.bias.sum())


def train(model, folder, launcher='none', **randomness):
    runner = Runner(
        model,
        str(folder),
        train_dataloader=torch.utils.data.DataLoader([dict(inputs=0)] * 7),
        train_cfg=dict(by_epoch=True, max_epochs=2),
        optim_wrapper=dict(optimizer=dict(type='SGD', lr=0.1)),
        default_hooks=dict(checkpoint=None, logger=None),
        randomness=randomness,
        launcher=launcher,
        log_level='ERROR',
    )
    runner.train()
    return runner


def test_under_a_runner_it_follows_the_runs_seed_and_epoch(tmp_path):
    options = dict(random_size_range=(32, 640), interval=2, progressive={0: (32, 96), 1: (99, 640)})
    alone, wanted = BatchSyncRandomResize(**options, seed=7), []
    for epoch in range(2):
        alone.set_epoch(epoch)
        wanted += heights(alone, 7)
    model = Recorder(BatchSyncRandomResize(**options))
    train(model, tmp_path, seed=7)
    assert model.heights == wanted


def _train_a_rank(rank, folder):
    torch.distributed.init_process_group('gloo', f'file://{folder}/group', rank=rank, world_size=2)
    np.random.seed(rank)
    model = Recorder(BatchSyncRandomResize((32, 640), interval=1))
    runner = train(model, folder, 'pytorch', seed=None, diff_rank_seed=True)
    np.save(folder / f'{rank}.npy', [runner.seed, *model.heights])


def test_gloo_ranks_agree_under_diff_rank_seed_with_no_seed(tmp_path, monkeypatch):
    monkeypatch.setattr('mmengine.runner.runner.get_device', lambda: 'cpu')
    monkeypatch.setattr('mmengine.runner.Runner.wrap_model', lambda self, cfg, model: model)
    torch.multiprocessing.start_processes(_train_a_rank, (tmp_path,), 2, start_method='fork')
    (seed, *first), (other_seed, *second) = (np.load(tmp_path / f'{rank}.npy') for rank in (0, 1))
    assert seed != other_seed
    assert first == second and len(set(first)) > 3


def test_progressive_limits_the_heights_by_epoch():
    resize = BatchSyncRandomResize((32, 128), 1, progressive={0: (32, 64), '2': (96, 128)}, seed=0)
    assert set(heights(resize, 30)) == {32, 64}
    resize.set_epoch(2)
    assert set(heights(resize, 30)) == {96, 128}


def test_interpolations_are_drawn_from_the_list():
    images = torch.rand(1, 1, 8, 8)
    modes = ['nearest', 'bicubic']
    resize = BatchSyncRandomResize(random_sizes=[32], interpolations=modes, seed=0)
    wanted = {mode: F.interpolate(images, (32, 32), mode=mode) for mode in modes}
    results = [resize(images)[0] for _ in range(12)]
    seen = [m for got in results for m in modes if torch.allclose(got, wanted[m], atol=1e-4)]
    assert len(seen) == 12 and set(seen) == set(modes)


def test_it_builds_from_a_config_pickles_has_no_state_and_rests_in_eval_mode():
    resize = MODELS.build(dict(type='mmbatch.BatchSyncRandomResize', random_size_range=[32, 320]))
    heights(resize, 3)
    assert heights(pickle.loads(pickle.dumps(resize)), 30) == heights(resize, 30)
    assert not resize.state_dict() and not list(resize.buffers())
    images, samples = torch.zeros(1, 3, 5, 5), [BaseDataElement()]
    assert all(
        a is b for a, b in zip(resize.eval()(images, samples), (images, samples), strict=True)
    )


def test_pose_targets_equal_mmposes_and_shared_memory_is_left_alone():
    boxes = np.array([[8, 4, 40, 60]], np.float32)
    sample = pose_sample(
        bboxes=torch.from_numpy(boxes),
        keypoints=torch.tensor([[[10.0, 20, 0.5]]]),
        areas=torch.tensor([100]),
        keypoints_visible=torch.ones(1, 1),
    )
    sample.gt_instances = InstanceData(bboxes=boxes)
    sample.set_metainfo(dict(planned_scale=(64, 128)))
    _, resized = BatchSyncRandomResize()(torch.zeros(2, 3, 64, 128), [sample, sample])
    for labels in (each.gt_instance_labels for each in resized):
        assert labels.bboxes.tolist() == [[4, 8, 20, 120]]
        assert labels.keypoints.tolist() == [[[5, 40, 0.5]]]
        assert labels.areas.tolist() == [100]
        assert labels.keypoints_visible.tolist() == [[1]]
    assert boxes.tolist() == resized[0].gt_instances.bboxes.tolist() == [[8, 4, 40, 60]]
    assert sample.img_shape == (64, 128)


def test_fields_keep_their_stride_and_masks_stay_binary():
    sample = pose_sample(areas=torch.tensor([4.0]))
    heatmaps, mask = torch.rand(17, 16, 32), (torch.rand(1, 16, 32) > 0.5).float()
    sample.gt_fields = PixelData(heatmaps=heatmaps, heatmap_mask=mask)
    _, [sample] = to_height(96)(torch.zeros(1, 3, 64, 128), [sample])
    wanted = F.interpolate(heatmaps[None], (24, 48), mode='bilinear')[0]
    torch.testing.assert_close(sample.gt_fields.heatmaps, wanted, atol=1e-4, rtol=0)
    assert sample.gt_fields.heatmap_mask.shape == (1, 24, 48)
    assert sample.gt_fields.heatmap_mask.unique().tolist() == [0, 1]
    assert sample.gt_instance_labels.areas.tolist() == [9]


def test_a_lone_square_mask_is_still_read_rightly_by_a_head_that_divides_by_its_width():
    sample, mask = pose_sample(), torch.zeros(1, 64, 64, dtype=torch.bool)
    mask[:, 40:, 8:24] = True
    sample.gt_fields = PixelData(heatmap_mask=mask)
    sample.set_metainfo(dict(planned_scale=(128, 32)))
    _, [sample] = BatchSyncRandomResize()(torch.zeros(1, 3, 64, 64), [sample])
    assert sample.gt_fields.shape == (128, 128)
    assert extent(sample.gt_fields.heatmap_mask[0]) == [16, 20, 48, 32]


def test_each_level_of_a_multilevel_field_keeps_its_stride():
    sample = pose_sample()
    levels = pytest.importorskip('mmpose.structures').MultilevelPixelData()
    levels.set_field([torch.rand(2, 16, 32), torch.rand(2, 8, 16)], 'heatmaps')
    sample.gt_fields = levels
    _, [sample] = to_height(96)(torch.zeros(1, 3, 64, 128), [sample])
    assert [level.shape for level in sample.gt_fields.heatmaps] == [(2, 24, 48), (2, 12, 24)]
    assert sample.gt_fields.shape == ((24, 48), (12, 24))


@pytest.mark.parametrize('kind', ['bitmap', 'polygon', 'tensor'])
def test_detection_targets_of_a_small_image_in_a_padded_batch_stay_on_their_object(kind):
    boxes = pytest.importorskip('mmdet.structures.bbox')
    masks = pytest.importorskip('mmdet.structures.mask')
    box, painted = [8, 4, 40, 30], np.zeros((1, 40, 50), np.uint8)
    painted[:, 4:30, 8:40] = 1
    mask = dict(
        bitmap=masks.BitmapMasks(painted, 40, 50),
        polygon=masks.PolygonMasks([[np.array([8, 4, 40, 4, 40, 30, 8, 30])]], 40, 50),
        tensor=torch.from_numpy(painted).bool(),
    )[kind]
    sample = det_sample((40, 50), bboxes=boxes.HorizontalBoxes([box]), masks=mask)
    sample.ignored_instances = InstanceData(bboxes=torch.tensor([[*box, 7]]))
    sample.proposals = InstanceData(bboxes=torch.zeros(0, 4))
    sample.gt_sem_seg = PixelData(sem_seg=torch.tensor(painted * 9), metainfo=dict(ignore_index=3))
    sample.set_metainfo(dict(planned_scale=(256, 96), scale_factor=(0.5, 2.0)))
    images = F.pad(torch.tensor(painted).float(), (0, 78, 0, 24))[None]
    before = copy.deepcopy(sample)

    images, [resized] = BatchSyncRandomResize()(images, [sample])

    wanted = extent(images[0, 0] > 0.5)
    assert wanted == [16, 6, 80, 45]
    assert resized.gt_instances.bboxes.tensor.tolist() == [wanted]
    assert resized.ignored_instances.bboxes.tolist() == [[*wanted, 7]]
    mask = resized.gt_instances.masks
    mask = mask if kind == 'tensor' else mask.to_ndarray()
    assert mask.shape == (1, 60, 100) and extent(mask[0]) == wanted
    assert extent(resized.gt_sem_seg.sem_seg[0] == 9) == wanted
    assert resized.gt_sem_seg.sem_seg.unique().tolist() == [0, 9]
    assert resized.gt_sem_seg.ignore_index == 3
    assert resized.img_shape == (60, 100) and resized.scale_factor == (1, 3)
    assert torch.equal(sample.gt_instances.bboxes.tensor, before.gt_instances.bboxes.tensor)
    assert torch.equal(sample.gt_sem_seg.sem_seg, before.gt_sem_seg.sem_seg)


def test_an_image_without_objects_is_resized():
    masks = pytest.importorskip('mmdet.structures.mask')
    sample = det_sample(bboxes=torch.zeros(0, 4), masks=masks.BitmapMasks([], 64, 128))
    _, [sample] = to_height(96)(torch.zeros(1, 3, 64, 128), [sample])
    assert sample.gt_instances.masks.to_ndarray().shape == (0, 96, 192)


@pytest.mark.parametrize('name', ['keypoint_indices', 'keypoint_x_labels', 'displacements'])
@pytest.mark.parametrize('height', [64, 96])
def test_an_encoded_target_is_refused_by_name_even_at_an_unchanged_size(name, height):
    sample = pose_sample()
    if name == 'displacements':
        sample.gt_fields = PixelData(displacements=torch.zeros(34, 16, 32))
    else:
        sample.gt_instance_labels[name] = torch.zeros(1, 17, 2)
    with pytest.raises(InputError, match=name):
        to_height(height)(torch.zeros(1, 3, 64, 128), [sample])


def test_class_labels_pass_and_a_tensor_of_masks_follows():
    images, labels = torch.zeros(2, 3, 16, 16), torch.tensor([3, 4])
    assert to_height(32)(images, labels)[1] is labels
    assert to_height(32)(images, [BaseDataElement(gt_label=labels)])[1][0].gt_label is labels
    masks = torch.randint(9, (2, 16, 16))
    assert torch.equal(to_height(32)(images, masks)[1][:, ::2, 1::2], masks)


@pytest.mark.parametrize('targets', [{'boxes': 0}, [{'boxes': 0}], [torch.zeros(2, 4)]])
def test_targets_of_unknown_layout_are_refused(targets):
    with pytest.raises(InputError, match='data samples'):
        to_height(32)(torch.zeros(1, 3, 16, 16), targets)


def planned(scale, **metainfo):
    return BaseDataElement(metainfo=dict(planned_scale=scale, **metainfo))


def test_the_planned_scale_comes_before_the_range():
    images, _ = BatchSyncRandomResize((320, 640))(torch.zeros(1, 3, 64, 64), [planned((56, 48))])
    assert images.shape[2:] == (48, 56)


def test_a_batch_that_the_pipeline_resized_keeps_its_padding():
    images = torch.zeros(1, 3, 64, 64)
    done = planned((56, 48), img_shape=(48, 56))
    assert BatchSyncRandomResize()(images, [done])[0] is images
    # mmpose's affine transforms leave img_shape at the original image's.
    stale = planned((56, 48), img_shape=(48, 56), input_size=(64, 64))
    assert BatchSyncRandomResize()(images, [stale])[0].shape[2:] == (48, 56)


@pytest.mark.parametrize(
    ('samples', 'message'),
    [
        ([planned((32, 32)), planned((64, 64))], 'different planned scales'),
        ([planned((32, 32)), BaseDataElement()], 'different planned scales'),
        ([BaseDataElement(), BaseDataElement()], 'random_size_range'),
    ],
)
def test_a_missing_or_mixed_planned_scale_is_an_error(samples, message):
    with pytest.raises(InputError, match=message):
        BatchSyncRandomResize()(torch.zeros(2, 3, 8, 8), samples)


@pytest.mark.parametrize(
    ('arguments', 'message'),
    [
        (dict(random_size_range=(70, 90)), 'no multiple of size_divisor=32.*96'),
        (dict(random_size_range=(96, 64)), 'Swap'),
        (dict(random_size_range=64), r'\(low, high\)'),
        (dict(random_size_range=(32, 10**9)), '32,768'),
        (dict(random_size_range=(32, 64), random_sizes=[32]), 'not both'),
        (dict(random_sizes=[]), 'random_sizes'),
        (dict(random_sizes=[(32, 32)]), 'whole number'),
        (dict(interval=0), 'interval'),
        (dict(interpolations='linear'), 'bilinear'),
        (dict(progressive={0: (32, 64)}), 'needs heights'),
        (dict(random_sizes=[32], progressive={0: (64, 96)}), 'progressive'),
        (dict(seed=-1), 'seed'),
    ],
)
def test_wrong_arguments_are_refused_when_it_is_built(arguments, message):
    with pytest.raises(InputError, match=message):
        BatchSyncRandomResize(**arguments)


def full_batch(device, dtype):
    sample = BaseDataElement(
        gt_instances=InstanceData(
            bboxes=torch.rand(2, 5).cumsum(1),
            keypoints=torch.rand(2, 3, 3),
            masks=torch.rand(2, 8, 12) > 0.5,
        ),
        gt_fields=PixelData(heatmaps=torch.rand(2, 4, 6).to(dtype)),
        metainfo=dict(planned_scale=(20, 14)),
    )
    return torch.rand(1, 3, 8, 12).to(device, dtype), [sample.to(device)]


@pytest.mark.parametrize('dtype', FLOATS)
@pytest.mark.parametrize('mode', MODES)
def test_it_reads_nothing_back_from_the_device(dtype, mode):
    images, [sample] = BatchSyncRandomResize(interpolations=mode)(*full_batch('meta', dtype))
    assert (images.shape, images.dtype, images.is_meta) == ((1, 3, 14, 20), dtype, True)
    assert sample.gt_instances.masks.shape == (2, 14, 20) and sample.gt_instances.bboxes.is_meta
    assert sample.gt_fields.heatmaps.dtype == dtype


@needs_cuda
@pytest.mark.parametrize('dtype', FLOATS)
def test_on_cuda_it_gives_the_cpus_result_without_waiting(dtype):
    images, samples = full_batch('cuda', dtype)
    wanted_images, [wanted] = BatchSyncRandomResize()(images.cpu(), [samples[0].cpu()])
    torch.cuda.set_sync_debug_mode('error')
    try:
        images, [sample] = BatchSyncRandomResize()(images, samples)
    finally:
        torch.cuda.set_sync_debug_mode('default')
    torch.testing.assert_close(images.cpu(), wanted_images, atol=1e-2, rtol=0)
    torch.testing.assert_close(sample.cpu().gt_instances.to_dict(), wanted.gt_instances.to_dict())
