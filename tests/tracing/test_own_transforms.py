"""A user's own transforms and less usual options meet nothing that the swap keeps in flight."""

import pickle
import shutil
from pathlib import Path

import cv2
import numpy as np
import pytest
import torch
from mmengine.dataset import BaseDataset
from mmengine.registry import TRANSFORMS
from PIL import Image

from mmbatch import MultiSourceSampler, PlannedLoader
from mmbatch.storage.images import channels_first
from mmbatch.tracing import packing
from mmbatch.tracing.dataset import swap_table
from mmbatch.tracing.image_loading import load_image
from mmbatch.tracing.sample import make_real
from tests.tracing.test_same_samples import (
    DET_LOADING,
    LOADED,
    assert_alike,
    build,
    check,
    coco,
    samples,
)

MASKED = [DET_LOADING[0], dict(type='LoadAnnotations', with_mask=True)]
FLIP, PACK = dict(type='RandomFlip', prob=0.5), dict(type='PackDetInputs')
MOSAIC = dict(type='Mosaic', img_scale=(96, 96))
YOLOX_TARGETS = dict(type='GenerateTarget', encoder=dict(type='YOLOXPoseAnnotationProcessor'))


def mixing(folder, loading, pipeline):
    inner = coco(folder, loading)
    return build('mmdet', dict(type='MultiImageMixDataset', dataset=inner, pipeline=pipeline))


@TRANSFORMS.register_module()
class IntoOneBuffer:
    buffer = np.empty((64, 64, 3), np.uint8)

    def __call__(self, results):
        results['img'] = cv2.resize(results['img'], (64, 64), self.buffer)
        return results | dict(img_shape=(64, 64))


def test_a_transform_may_write_again_to_an_image_that_it_gave(folder):
    loading = [DET_LOADING[0], dict(type='IntoOneBuffer'), DET_LOADING[1]]
    check(mixing(folder, loading, [MOSAIC, PACK]), 0, ['IntoOneBuffer'])


def test_a_transform_that_is_added_after_packing_gets_the_rendered_image(folder):
    mosaic = dict(type='Mosaic', img_scale=(96, 96), pre_transform=LOADED)
    pipeline = [*LOADED, mosaic, YOLOX_TARGETS, dict(type='PackPoseInputs')]
    dataset = build('mmpose', coco(folder, pipeline, data_mode='bottomup'))
    loader = PlannedLoader(dataset, MultiSourceSampler(dataset, 2, seed=0), collate_fn=list)
    next(batches := iter(loader))
    dataset.pipeline.transforms.append(lambda packed: packed | dict(seen=packed['inputs'].clone()))
    assert all(torch.equal(sample['seen'], sample['inputs']) for sample in next(batches))


def test_a_file_that_fails_when_a_mosaic_is_rendered_is_replaced_as_without_that_delay(
    folder, tmp_path, monkeypatch
):
    own = shutil.copytree(folder, tmp_path / 'data')
    dataset = mixing(own, DET_LOADING, [MOSAIC, PACK])
    image = Path(dataset.dataset.get_data_info(0)['img_path'])
    jpeg = cv2.imencode('.jpg', cv2.imread(str(image)))[1].tobytes()
    image.write_bytes(jpeg[: len(jpeg) * 3 // 4])  # Its header is whole.
    with pytest.warns(UserWarning, match="can't be decoded"):
        found = samples(dataset, 0, count=10, batch_size=10)
    monkeypatch.setattr(packing, '_as_tensor', lambda image, _: channels_first(image.render()))
    expected = samples(dataset, 0, count=10, batch_size=10)
    for ours, plain in zip(found, expected, strict=True):
        assert torch.equal(ours['inputs'], plain['inputs'])


@TRANSFORMS.register_module()
class PasteTheBrighter:
    def get_indexes(self, dataset):
        return max(np.random.randint(6, size=2).tolist(), key=lambda i: cv2.mean(dataset[i]['img']))

    def __call__(self, results):
        results['img'][:30, :30] = cv2.resize(results['mix_results'][0]['img'], (30, 30))
        return results


def test_a_mixing_transform_gets_real_pixels_when_it_chooses_its_partners(folder):
    transforms = [FLIP, dict(type='PasteTheBrighter'), PACK]
    check(mixing(folder, DET_LOADING, transforms), 0, ['PasteTheBrighter'])


@TRANSFORMS.register_module()
class ThinOut:
    """Changes what lies deep in a sample, and rejects every other one."""

    def __call__(self, results):
        for instance in results['instances']:
            instance['bbox'][0] += 1
        results['gt_masks'].masks[0][:2] = results['gt_masks'].masks[0][2:4]
        return results if np.random.random() < 0.5 else None


def test_a_rejected_try_leaves_no_trace_in_the_next(folder):
    check(mixing(folder, MASKED, [FLIP, dict(type='ThinOut')]), 0, ['ThinOut'])


class ColorCodec:
    auxiliary_encode_keys = {'img'}
    field_mapping_table = instance_mapping_table = label_mapping_table = {}

    def encode(self, keypoints, keypoints_visible, img):
        return dict(keypoint_labels=np.array([cv2.mean(img)]))


def test_a_codec_that_asks_for_the_image_gets_real_pixels(folder):
    target = dict(type='GenerateTarget', encoder=dict(type=ColorCodec))
    check(build('mmpose', coco(folder, [dict(type='LoadImage'), target])), 0, ['GenerateTarget'])


@pytest.mark.parametrize('loading', [DET_LOADING, MASKED])
def test_boxes_and_masks_among_the_meta_keys_are_the_hosts(folder, loading):
    pack = PACK | dict(meta_keys=('gt_bboxes', 'gt_masks'))
    dataset = build('mmdet', coco(folder, [*loading, FLIP, pack]))
    check(dataset, 0)
    pickle.dumps(samples(dataset, 0))


def test_a_cached_mosaic_joins_masks_that_only_some_partners_had_drawn(folder):
    pad = dict(type='Pad', size_divisor=32, pad_val=dict(img=0, masks=1))
    transforms = [
        dict(type='RandomApply', transforms=[pad], prob=0.5),
        MOSAIC | dict(type='CachedMosaic'),
    ]
    for sample in samples(build('mmdet', coco(folder, [*MASKED, *transforms])), 0, count=12):
        assert len(sample['gt_masks']) == len(sample['gt_bboxes'])


@pytest.mark.parametrize('backend', ['cv2', 'pillow'])
@pytest.mark.parametrize(
    'options',
    [
        {},
        dict(color_type='unchanged'),
        dict(color_type='color_ignore_orientation'),
        dict(to_float32=True),
    ],
)
def test_unusual_files_give_the_hosts_pixels(tmp_path, backend, options):
    pixels = cv2.resize(np.random.default_rng(0).integers(0, 256, (4, 4, 3), np.uint8), (90, 60))
    image, exif = Image.fromarray(pixels), Image.Exif()
    for exif[274] in (3, 6):
        for suffix in ('jpg', 'png'):
            image.save(tmp_path / f'turned{exif[274]}.{suffix}', exif=exif)
    for name in ('L.jpg', 'CMYK.jpg', 'RGBA.png', 'P.png'):
        image.convert(name.partition('.')[0]).save(tmp_path / name)
    image.save(tmp_path / 'misnamed.jpg', 'PNG')
    cv2.imwrite(str(tmp_path / 'deep.png'), pixels.astype(np.uint16) * 257)
    files = sorted(tmp_path.iterdir())
    transforms = [
        dict(type='LoadImageFromFile', imdecode_backend=backend, **options),
        dict(type='Resize', scale=(50, 70)),
        FLIP,
    ]
    dataset = build('mmdet', dict(type=BaseDataset, pipeline=transforms, lazy_init=True))
    dataset.load_data_list = lambda: [dict(img_path=str(file)) for file in files]
    dataset.full_init()
    check(dataset, 0, count=2 * len(files))


@pytest.mark.parametrize('order', '<>')
def test_a_jpeg_with_damaged_tags_is_loaded_as_the_host_loads_it(tmp_path, order):
    exif, files = Image.Exif(), []
    exif.endian, exif[271], exif[274] = order, 'Some maker', 6
    for place in range(6, len(tags := exif.tobytes())):
        files.append(dict(img_path=str(tmp_path / f'{place}.jpg')))
        damaged = tags[:place] + b'\xff' + tags[place + 1 :]
        Image.new('RGB', (24, 8)).save(files[-1]['img_path'], exif=damaged)
    dataset = build('mmdet', dict(type=BaseDataset, pipeline=DET_LOADING[:1], lazy_init=True))
    (transform,) = dataset.pipeline.transforms
    for file in files:
        assert_alike(
            make_real(load_image(transform, dict(file), defer=True)), transform(dict(file))
        )


def test_gains_of_0_change_the_colours_as_the_host_does(folder):
    idle = dict(type='YOLOXHSVRandomAug', hue_delta=0, saturation_delta=0, value_delta=0)
    dataset = build('mmdet', coco(folder, [*DET_LOADING, idle]))
    for ours, hosts in zip(samples(dataset, 0), samples(dataset, 0, swap=False), strict=True):
        assert np.abs(ours['img'].astype(int) - hosts['img']).max() <= 1


def test_the_table_claims_no_transform_that_lies_in_one_that_is_left_alone(folder):
    inside = dict(type='KeyMapper', transforms=[FLIP], mapping=dict(img='img'), auto_remap=True)
    table = swap_table(build('mmdet', coco(folder, [DET_LOADING[0], inside])))
    assert table == dict(LoadImageFromFile=True, KeyMapper=False)


def test_mmsegs_mixing_wrapper_gives_the_same_samples(folder):
    source = build('mmdet', coco(folder, DET_LOADING[:1]))
    joined = dict(type='mmengine.ConcatDataset', datasets=[source])
    pipeline = [
        dict(type='Pad', size_divisor=64),
        dict(type='RandomResize', scale=[(50, 50), (90, 90)], resize_type='mmdet.Resize'),
    ]
    check(build('mmseg', dict(type='MultiImageMixDataset', dataset=joined, pipeline=pipeline)), 0)
