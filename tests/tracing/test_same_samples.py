"""With one seed, a swapped pipeline gives the samples of the host's own classes."""

import copy

import cv2
import numpy as np
import pytest
import torch
from hypothesis import Phase, given, settings
from hypothesis import strategies as st
from mmengine import DefaultScope
from mmengine.registry import DATASETS, TRANSFORMS
from mmengine.structures import BaseDataElement

from benchmarks.stock_pipelines import CONFIGS, lay_out, stock_dataset
from mmbatch import MultiSourceSampler, PlannedLoader
from mmbatch.tracing.dataset import swap_table, untested_classes
from tests.tracing.conftest import SIZES

few = settings(max_examples=12, phases=[Phase.generate])


def build(host, dataset):
    pytest.importorskip(f'{host}.datasets')
    with DefaultScope.overwrite_default_scope(host):
        return DATASETS.build(copy.deepcopy(dataset))


def coco(folder, pipeline, **options):
    own = dict(data_root=str(folder), ann_file='coco.json', data_prefix=dict(img=''))
    return dict(type='CocoDataset', pipeline=pipeline, serialize_data=False, **own, **options)


def samples(dataset, seed, count=6, batch_size=2, **options):
    sampler = MultiSourceSampler(dataset, batch_size, seed=seed, epoch_size=count)
    return sum(PlannedLoader(dataset, sampler, collate_fn=list, **options), [])


def assert_alike(ours, hosts, where='sample'):
    assert type(ours) is type(hosts) or type(hosts) is np.int64, where
    if isinstance(hosts, BaseDataElement):
        assert_alike(dict(ours.all_items()), dict(hosts.all_items()), where)
    elif isinstance(hosts, dict):
        assert ours.keys() == hosts.keys(), where
        for key in hosts.keys() - {'dataset'}:
            (assert_same_pixels if key in ('inputs', 'img') else assert_alike)(
                ours[key], hosts[key], key
            )
    elif isinstance(hosts, (list, tuple)):
        for pair in zip(ours, hosts, strict=True):
            assert_alike(*pair, where)
    elif isinstance(hosts, (np.ndarray, torch.Tensor)):
        assert (ours.shape, ours.dtype) == (hosts.shape, hosts.dtype), where
        if np.array_equal(ours, hosts):  # Masks are slow to compare as floats.
            return
        np.testing.assert_allclose(
            np.asarray(ours, float), np.asarray(hosts, float), 0, 0.01, err_msg=where
        )
    elif hasattr(hosts, '__dict__'):
        assert_alike(vars(ours), vars(hosts), where)
    else:
        assert ours == hosts, where


def assert_same_pixels(ours, hosts, _):
    if isinstance(hosts, dict):  # Several branches, of which some are None
        assert [*ours] == [*hosts]
        ours, hosts = [*ours.values()], [*hosts.values()]
    if hosts is None:
        assert ours is None
        return
    if isinstance(hosts, list):  # Several views
        for pair in zip(ours, hosts, strict=True):
            assert_same_pixels(*pair, _)
        return
    assert (type(ours), ours.shape, ours.dtype) == (type(hosts), hosts.shape, hosts.dtype)
    if isinstance(hosts, torch.Tensor):
        assert ours.is_contiguous()
        ours, hosts = (image.permute(1, 2, 0).numpy() for image in (ours, hosts))
    gap = np.atleast_3d(ours.astype(np.float32) - hosts)
    assert np.abs(cv2.blur(gap, (4, 4))).mean() <= 1
    # Aliasing, or a shift by a pixel, would show in single pixels.
    assert np.abs(gap).mean() <= 1.5 and (np.abs(gap) > 24).mean() < 0.002


def check(dataset, seed, left_alone=(), count=6, batch_size=2):
    assert [name for name, swapped in swap_table(dataset).items() if not swapped] == [*left_alone]
    assert not untested_classes(dataset)
    hosts = samples(dataset, seed, count, batch_size, swap=False, image_cache_gb=0)
    assert_alike(samples(dataset, seed, count, batch_size), hosts)


def options_of(cls, **options):
    drawn = {k: v if isinstance(v, st.SearchStrategy) else st.just(v) for k, v in options.items()}
    return st.fixed_dictionaries({'type': st.just(cls), **drawn})


def among(*values):
    return st.sampled_from(values)


def pipelines(*transforms):
    return st.tuples(*transforms).map(lambda drawn: [one for one in drawn if one])


def maybe(strategy):
    return strategy | st.none()


SEEDS, FLAG = st.integers(0, 2**31), st.booleans()
SCALE = among((96, 96), (128, 64), (70, 101))
PROB = among(1.0, 0.6)
FLIP = options_of('RandomFlip', prob=PROB, direction=among('horizontal', 'vertical', 'diagonal'))
HSV = options_of('YOLOXHSVRandomAug', hue_delta=among(5, 70, 170), saturation_delta=among(30, 300))
# Before 3.2, mmdet refuses a meta key that the sample lacks.
PACK = dict(type='PackDetInputs', meta_keys=('img_id', 'img_path', 'ori_shape', 'img_shape'))
LOADED = [dict(type='LoadImage')]
YOLOX_CODEC = options_of('GenerateTarget', encoder=dict(type='YOLOXPoseAnnotationProcessor'))


@few
@given(
    SEEDS,
    pipelines(
        options_of('LoadImage'),
        maybe(
            options_of(
                'Mosaic',
                img_scale=SCALE,
                pre_transform=LOADED,
                prob=PROB,
                center_range=among((0.5, 1.5), (0.1, 1.9)),
                pad_val=among(114.0, 0),
            )
        ),
        options_of(
            'BottomupRandomAffine',
            input_size=SCALE,
            transform_mode=among('affine', 'affine_udp', 'perspective'),
            distribution=among('uniform', 'trunc_norm'),
            scale_factor=among((0.75, 1.5), (0.1, 2.0)),
            scale_type=among('short', 'long'),
            pad_val=among(114, (0, 90, 200)),
            bbox_keep_corner=False,
            clip_border=FLAG,
        ),
        maybe(
            options_of(
                'YOLOXMixUp',
                img_scale=SCALE,
                ratio_range=among((0.8, 1.6), (0.3, 0.9)),
                pre_transform=LOADED,
                prob=PROB,
            )
        ),
        maybe(HSV),
        FLIP,
        options_of('FilterAnnotations', by_box=True, keep_empty=FLAG),
        YOLOX_CODEC,
        options_of('PackPoseInputs'),
    ),
)
def test_one_stage_pose(folder, seed, pipeline):
    check(build('mmpose', coco(folder, pipeline, data_mode='bottomup')), seed)


@few
@given(
    SEEDS,
    pipelines(
        options_of(
            'LoadImage',
            imdecode_backend=among('cv2', 'pillow'),
            to_float32=among(False, False, True),
        ),
        options_of('GetBBoxCenterScale'),
        FLIP,
        options_of('RandomHalfBody', prob=PROB),
        options_of(
            'RandomBBoxTransform',
            shift_prob=PROB,
            shift_factor=among(0.16, 2.0),
            rotate_factor=among(80, 0),
            scale_factor=among((0.5, 1.5), (2, 6)),
        ),
        options_of('TopdownAffine', input_size=(48, 64), use_udp=FLAG),
        maybe(
            options_of(
                'GenerateTarget',
                encoder=dict(
                    type='MSRAHeatmap', input_size=(48, 64), heatmap_size=(12, 16), sigma=1
                ),
            )
        ),
        options_of('PackPoseInputs', pack_transformed=FLAG),
    ),
)
def test_top_down_pose(folder, seed, pipeline):
    check(build('mmpose', coco(folder, pipeline)), seed)


@pytest.mark.parametrize('seed', range(3))
def test_bottom_up_pose_from_combined_sources(folder, seed):
    convert = dict(type='KeypointConverter', num_keypoints=17, mapping=[(0, 0), (1, 2), (2, 1)])
    codec = dict(type='AssociativeEmbedding', input_size=(64, 64), heatmap_size=(16, 16), sigma=1)
    pipeline = [
        dict(type='LoadImage'),
        dict(type='BottomupRandomAffine', input_size=(64, 64)),
        dict(type='RandomFlip'),
        dict(type='GenerateTarget', encoder=codec),
        dict(type='BottomupGetHeatmapMask'),
        dict(type='PackPoseInputs'),
    ]
    parts = [coco(folder, transforms, data_mode='bottomup') for transforms in ([], [convert])]
    metainfo = dict(from_file='configs/_base_/datasets/coco.py')
    combined = dict(type='CombinedDataset', metainfo=metainfo, datasets=parts, pipeline=pipeline)
    check(build('mmpose', combined), seed)


INTERPOLATION = among('bilinear', 'bilinear', 'nearest', 'bicubic', 'area')
RESIZE = st.one_of(
    options_of(
        'Resize', scale=SCALE, keep_ratio=FLAG, interpolation=INTERPOLATION, clip_object_border=FLAG
    ),
    options_of('Resize', scale_factor=among(0.5, 2.3), backend=among('cv2', 'pillow')),
    options_of('RandomResize', scale=(200, 200), ratio_range=(0.1, 2.0), keep_ratio=FLAG),
    options_of('RandomChoiceResize', scales=[(60, 333), (200, 333)], keep_ratio=True),
)
CROP = st.one_of(
    options_of('RandomCrop', crop_size=SCALE, allow_negative_crop=FLAG, bbox_clip_border=FLAG),
    options_of('RandomCrop', crop_size=(0.4, 0.6), crop_type='relative_range', recompute_bbox=True),
)
PAD = st.one_of(
    options_of(
        'Pad', size_divisor=32, padding_mode=among('constant', 'reflect'), pad_val=among(0, 114)
    ),
    options_of(
        'Pad',
        pad_to_square=True,
        pad_val=among(dict(img=(114.0, 9.0, 1.0)), dict(img=7.0, masks=1)),
    ),
)
CHOICE = options_of(
    'RandomChoice', transforms=st.lists(pipelines(RESIZE, maybe(CROP)), min_size=2, max_size=2)
)


@settings(few, max_examples=30)
@given(
    SEEDS,
    pipelines(
        options_of('LoadImageFromFile', color_type=among('color', 'color', 'grayscale')),
        options_of('LoadAnnotations', with_mask=FLAG, poly2mask=among(True, True, False)),
        maybe(FLIP),
        RESIZE | CHOICE,
        maybe(CROP),
        maybe(FLIP),
        maybe(
            options_of('FilterAnnotations', min_gt_bbox_wh=(4, 4), by_mask=FLAG, keep_empty=False)
        ),
        maybe(st.just(PACK)),
    ),
    maybe(PAD),
)
def test_detection_with_masks(folder, seed, pipeline, pad):
    if pad and pipeline[0]['color_type'] == 'color':
        pipeline.insert(3, pad)
    if not pipeline[1]['with_mask']:
        pipeline = [one for one in pipeline if not one.get('by_mask')]
    check(build('mmdet', coco(folder, pipeline)), seed)


DET_LOADING = [dict(type='LoadImageFromFile'), dict(type='LoadAnnotations')]


@few
@given(
    SEEDS,
    pipelines(
        options_of(
            'Mosaic', img_scale=SCALE, prob=PROB, bbox_clip_border=FLAG, pad_val=among(114.0, 3)
        ),
        options_of(
            'RandomAffine',
            scaling_ratio_range=(0.1, 2),
            border=among((0, 0), (-16, -16)),
            bbox_clip_border=FLAG,
            border_val=among((114, 114, 114), (0, 50, 255)),
        ),
        maybe(
            options_of(
                'MixUp',
                img_scale=SCALE,
                ratio_range=(0.5, 1.6),
                bbox_clip_border=FLAG,
                pad_val=among(114.0, 20.5),
            )
        ),
        maybe(HSV),
        FLIP,
        RESIZE,
        PAD,
        options_of('PackDetInputs'),
    ),
)
def test_yolox(folder, seed, pipeline):
    mixing = dict(type='MultiImageMixDataset', dataset=coco(folder, DET_LOADING), pipeline=pipeline)
    check(build('mmdet', mixing), seed)


def test_mmengines_dataset_wrappers_pass_lazy_samples_on(folder):
    repeated = dict(type='RepeatDataset', dataset=coco(folder, DET_LOADING), times=2)
    balanced = dict(type='ClassBalancedDataset', dataset=repeated['dataset'], oversample_thr=1)
    joined = dict(type='mmengine.ConcatDataset', datasets=[repeated, balanced])
    pipeline = [dict(type='Mosaic', img_scale=(96, 96)), PACK]
    dataset = build('mmdet', dict(type='MultiImageMixDataset', dataset=joined, pipeline=pipeline))
    check(dataset, 0)


class Scripted(list):
    """A ``results_cache`` whose every entry is the partner that the swapped transform drew."""

    def __init__(self, size, entry):
        super().__init__([entry] * size)

    def append(self, entry):
        pass


@few
@given(
    SEEDS,
    st.one_of(
        options_of(
            'CachedMosaic', img_scale=among((96, 96), (150, 150)), prob=PROB, bbox_clip_border=FLAG
        ),
        options_of(
            'CachedMixUp',
            img_scale=SCALE,
            ratio_range=among((1.0, 1.0), (0.5, 1.5)),
            prob=PROB,
            pad_val=among(114.0, (114, 0, 9)),
        ).filter(
            # mmdet makes int64 pixels of a tuple, which OpenCV can't resize.
            lambda config: config['pad_val'] == 114 or config['ratio_range'] == (1, 1)
        ),
    ),
    st.integers(0, len(SIZES) - 1),
    among(True, False, None),
    among(False, False, True),
)
def test_a_cached_transform_does_to_its_partners_what_the_hosts_does(
    folder, seed, cached, partner, bitmaps, floats
):
    loading = [
        DET_LOADING[0] | dict(to_float32=floats),
        dict(type='LoadAnnotations', with_mask=bitmaps is not None, poly2mask=bool(bitmaps)),
    ]
    dataset = build('mmdet', coco(folder, [*loading, cached, PACK]))
    own = dataset.pipeline.transforms[2]
    own.results_cache = Scripted(
        own.max_cached_images, build('mmdet', coco(folder, loading))[partner]
    )
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr('mmbatch.tracing.transforms.recent_index', lambda dataset: partner)
        check(dataset, seed, batch_size=1)


@few
@given(
    SEEDS,
    pipelines(
        options_of('LoadImageFromFile'),
        options_of(
            'RandomResizedCrop',
            scale=among(32, (40, 200)),
            interpolation=INTERPOLATION,
            backend=among('cv2', 'pillow'),
        ),
        FLIP,
        options_of('PackInputs'),
    ).filter(
        lambda transforms: (
            (transforms[1]['backend'], transforms[1]['interpolation']) != ('pillow', 'area')
        )
    ),
)
def test_classification(folder, seed, pipeline):
    dataset = dict(
        type='CustomDataset',
        data_root=str(folder),
        ann_file='list.txt',
        serialize_data=False,
        pipeline=pipeline,
    )
    check(build('mmpretrain', dataset), seed)


@TRANSFORMS.register_module()
class Scribble:
    """Writes into the image and the masks, which must be real and the sample's own."""

    def __call__(self, results):
        assert type(results['img']) is np.ndarray and results['gt_masks'].masks.flags.writeable
        assert type(results['gt_bboxes']).__module__.startswith('mmdet.')
        results['img'][:20] //= 2
        return results


def test_an_unknown_transform_gets_real_pixels_and_cannot_spoil_the_cache(folder):
    masked = [DET_LOADING[0], dict(type='LoadAnnotations', with_mask=True), dict(type='Scribble')]
    flip = dict(type='RandomFlip', prob=0.5)
    chance = dict(type='RandomApply', transforms=[flip, dict(type='Scribble')], prob=0.5)
    dataset = build('mmdet', coco(folder, [*masked, chance, flip, PACK]))
    check(dataset, 0, ['Scribble'], count=24)


def test_a_subclass_and_a_namesake_are_left_alone(folder):
    dataset = build('mmdet', coco(folder, [*DET_LOADING, dict(type='RandomFlip', prob=0.5)]))
    flip = dataset.pipeline.transforms[2]
    flip.__class__ = type('RandomFlip', (type(flip),), {})
    check(dataset, 0, ['RandomFlip'])


@pytest.mark.parametrize('name', [name for name in CONFIGS if not name.startswith('RTMDet')])
def test_the_stock_pipelines_on_real_photos(name, real_data, tmp_path, monkeypatch):
    pytest.importorskip(CONFIGS[name].partition('::')[0])
    monkeypatch.chdir(tmp_path)
    lay_out(tmp_path, real_data)
    check(stock_dataset(name), 0, ['Albumentation'] * (name == 'RTMPose'), count=8)
