"""A small SegFormer on two sources, with balance and each way to change sizes."""

from collections import Counter
from pathlib import Path

import cv2
import numpy as np
import pytest
import torch

from mmbatch.errors import InputError
from mmbatch.report.display.image_grid import draw_page
from mmbatch.report.display.panels import describe_step
from mmbatch.report.step import batches_at
from mmbatch.report.summary import summarise
from tests.harness.in_process import inspected_pixels, recorded_steps
from tests.harness.same import assert_same, assert_same_steps
from tests.hosts import recipes
from tests.report.display.test_image_grid import columns_in

pytest.importorskip('mmseg')
#: RGB, of each class in the images and in the palette.
PAINT = np.array([(220, 30, 30), (30, 220, 30), (30, 30, 220)], np.uint8)
PALETTE = [[255, 0, 255], [255, 255, 0], [0, 255, 255]]
#: Each image shows one class, as a block on a black ground that is ignored.
CLASSES = {'city': [0] * 9 + [1, 1, 2], 'farm': [0] * 19 + [1]}
LOADING = [dict(type='LoadImageFromFile'), dict(type='LoadAnnotations')]
CROPPING = [
    dict(type='RandomResize', scale=(80, 56), ratio_range=(0.9, 1.2), keep_ratio=True),
    dict(type='RandomCrop', crop_size=(64, 64)),
    dict(type='RandomFlip', prob=0.5),
]
PACKING = dict(type='PackSegInputs')
SCALES = dict(type='mmbatch.MultiScaleSampler', scales=[(64, 32), (96, 64)], divided_factor=32)


def draw_sources(folder, pipeline):
    """The farm's masks count from 1, as under ``reduce_zero_label``."""
    rng, sources = np.random.default_rng(0), []
    for name, labels in CLASSES.items():
        reduced = name == 'farm'
        for part in ('images', 'masks'):
            (folder / name / part).mkdir(parents=True)
        for number, label in enumerate(labels):
            image = np.zeros((56, 80, 3), np.uint8)
            mask = np.full((56, 80), 0 if reduced else 255, np.uint8)
            x, y = rng.integers(4, 20, 2)
            block = np.s_[y : y + 32, x : x + 44]
            image[block], mask[block] = PAINT[label, ::-1], label + reduced
            cv2.imwrite(str(folder / name / 'images' / f'{number}.png'), image)
            cv2.imwrite(str(folder / name / 'masks' / f'{number}.png'), mask)
        source = dict(
            type='BaseSegDataset',
            source_name=name,
            data_root=str(folder / name),
            data_prefix=dict(img_path='images', seg_map_path='masks'),
            img_suffix='.png',
            metainfo=dict(classes=['roof', 'tree', 'pond'], palette=PALETTE),
            reduce_zero_label=reduced,
            pipeline=pipeline,
            serialize_data=False,
        )
        sources.append(source)
    return dict(type='ConcatDataset', datasets=sources, ignore_keys=['reduce_zero_label'])


def segformer(folder, resizer):
    """3:1 with equal classes in each source, in 2 epochs of 4 steps."""
    steps = [*CROPPING, *[dict(type='mmbatch.ResizeToPlan')] * (resizer == 'pipeline'), PACKING]
    options = {
        'model.backbone': dict(embed_dims=4, num_layers=[1] * 4, num_heads=[1] * 4, init_cfg=None),
        'model.decode_head': dict(in_channels=[4] * 4, channels=8, num_classes=3),
        'model.data_preprocessor.size': (64, 64),
        'train_dataloader.sampler': recipes.sampler(dict(city=3, farm=1), 4) | dict(balance=1),
        'train_dataloader.dataset': dict(_delete_=True, **draw_sources(folder, LOADING + steps)),
        'train_dataloader.num_workers': int(resizer == 'pipeline'),
        'train_cfg.max_iters': 8,
        'default_hooks.checkpoint': dict(by_epoch=False, interval=3),
    }
    resize = dict(type='mmbatch.BatchSyncRandomResize')
    if resizer == 'batch':
        resize.update(random_size_range=(32, 96), interval=1)
    else:
        options['train_dataloader.batch_sampler'] = SCALES
    if resizer != 'pipeline':
        options['model.data_preprocessor.batch_augments'] = [resize]
    name = 'mmseg::segformer/segformer_mit-b0_8xb2-160k_ade20k-512x512.py'
    return recipes.stock(name, folder, options)


def painted_classes(rgb):
    """(H, W), with 255 for the ground and for the grey padding."""
    rgb = np.asarray(rgb, float)
    return np.where(np.ptp(rgb, axis=2) > 95, rgb.argmax(2), 255)


@pytest.fixture(scope='module', params=['pipeline', 'batch', 'planned batch'])
def run(request, tmp_path_factory):
    cfg = segformer(tmp_path_factory.mktemp('segformer'), request.param)
    return cfg, recorded_steps(cfg)


def test_segformer_gets_the_ratio_and_equal_classes_in_each_source(run):
    drawn = Counter()
    for step in run[1].values():
        assert Counter(sample.source_name for sample in step.samples) == {'city': 3, 'farm': 1}
        for sample in step.samples:
            label, _ = sample.gt_sem_seg.data.unique().tolist()
            drawn[sample.source_name, label] += 1
    assert drawn == {('city', 0): 8, ('city', 1): 8, ('city', 2): 8, ('farm', 0): 4, ('farm', 1): 4}


def test_segformer_gets_changing_sizes_with_masks_on_their_pixels(run):
    cfg, steps = run
    is_planned = 'batch_sampler' in cfg.train_dataloader
    shapes = {(32, 64), (64, 96)} if is_planned else {(32, 32), (64, 64), (96, 96)}
    assert {step.inputs.shape[2:] for step in steps.values()} == shapes
    statistics = cfg.model.data_preprocessor
    for step in steps.values():
        assert 0 < step.loss < np.inf
        for image, sample in zip(step.inputs, step.samples, strict=True):
            painted = painted_classes(
                image.permute(1, 2, 0).numpy() * statistics.std + statistics.mean
            )
            (mask,) = sample.gt_sem_seg.data.numpy()
            assert (mask == painted)[(mask != 255) | (painted != 255)].mean() > 0.85
            _, right, _, bottom = sample.padding_size
            assert tuple(np.add(sample.img_shape, (bottom, right))) == mask.shape


def test_segformer_resumes_exactly_inside_an_epoch(run):
    cfg, steps = run
    resumed = recorded_steps(cfg, Path(cfg.work_dir, 'iter_3.pth'))
    assert list(resumed) == [4, 5, 6, 7, 8]
    assert_same_steps(resumed, steps)
    for number, step in resumed.items():
        for sample, unbroken in zip(step.samples, steps[number].samples, strict=True):
            assert_same(sample.gt_sem_seg.data, unbroken.gt_sem_seg.data)


def test_inspect_counts_what_segformer_got(run):
    cfg, steps = run
    assert torch.equal(inspected_pixels(cfg, 6), steps[6].inputs)
    summary = summarise(cfg)
    heights = Counter(step.inputs.shape[2] for step in steps.values())
    assert {row['height']: row['steps'] for row in summary['scales']} == heights
    classes = {row['name']: (row['size'], row['samples']) for row in summary['classes']}
    assert classes == {'roof': (28, 12), 'tree': (3, 12), 'pond': (1, 8)}


@pytest.mark.parametrize('swaps_channels', [True, False])
def test_inspect_draws_true_colours_and_the_datasets_palette(tmp_path, swaps_channels):
    cfg = segformer(tmp_path, 'batch')
    cfg.model.data_preprocessor.bgr_to_rgb = swaps_channels
    for source in cfg.train_dataloader.dataset.datasets:
        source.ignore_index = 2
    cfg.train_dataloader.sampler.update(balance=0, batch_size=16)
    cfg.train_dataloader.batch_size = 16
    _, tiles = describe_step(1, batches_at(cfg, 1))
    shown = {tile.targets.classes.max(): tile for tile in tiles}
    assert shown.keys() == {-1, 0, 1}
    for label in (0, 1):
        pixels = shown[label].image[shown[label].targets.classes == label]
        assert np.median(pixels, axis=0).tolist() == PAINT[label].tolist()
    draw_page('', list(shown.values()), tmp_path / 'page.png', set())
    found = [len(columns_in(tmp_path / 'page.png', np.divide(one, 255))) > 0 for one in PALETTE]
    assert found == [True, True, False]


def test_the_partners_of_random_mosaic_follow_the_ratio_and_the_balance(tmp_path):
    cfg = segformer(tmp_path, 'batch')
    sources, loader = cfg.train_dataloader.dataset, cfg.train_dataloader
    for source in sources.datasets:
        source.pipeline = LOADING
    mosaic = dict(type='RandomMosaic', prob=1, img_scale=(28, 40), center_ratio_range=(1, 1))
    loader.dataset = dict(type='MultiImageMixDataset', dataset=sources, pipeline=[mosaic, PACKING])
    loader.batch_size = loader.sampler.batch_size = 96
    cfg.model.data_preprocessor.batch_augments = None
    (batch,) = batches_at(cfg, 1)
    masks = torch.cat([sample.gt_sem_seg.data for sample in batch.arguments['data_samples']])
    # By size, the classes would have 88%, 9% and 3%.
    shares = masks[masks != 255].bincount() / (masks != 255).sum()
    assert shares.tolist() == pytest.approx([3 / 8, 3 / 8, 1 / 4], abs=0.06)


def test_a_resume_notices_that_a_masks_classes_have_changed(tmp_path):
    cfg = segformer(tmp_path, 'batch')
    cfg.train_cfg.max_iters = 3
    recorded_steps(cfg)
    cv2.imwrite(str(tmp_path / 'city' / 'masks' / '0.png'), np.full((56, 80), 2, np.uint8))
    with pytest.raises(InputError, match='labels: was'):
        recorded_steps(cfg, Path(cfg.work_dir, 'iter_3.pth'))
