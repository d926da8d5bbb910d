"""Cached transforms mix in their batch's earlier samples, and recent draws in place of others."""

import weakref
from collections import Counter

import cv2
import numpy as np
import pytest
import torch
from mmengine.dataset import BaseDataset, DefaultSampler
from torch.utils.data import BatchSampler, DataLoader, SubsetRandomSampler

from mmbatch import MultiScaleSampler, MultiSourceSampler, PlannedDataset, PlannedLoader, compat
from mmbatch.engine.loops.loader import plan_training
from mmbatch.loading.speed_settings import SpeedSettings
from mmbatch.tracing.dataset import planned_cache_transforms, swap_table
from tests.tracing.test_same_samples import DET_LOADING, assert_alike, build

COUNT = 24
BLEND = dict(type='CachedMixUp', img_scale=(16, 16), ratio_range=(1, 1), max_cached_images=8)
MOSAIC = dict(type='CachedMosaic', img_scale=(16, 16), max_cached_images=8)


@pytest.fixture(scope='module')
def greys(tmp_path_factory):
    """Flat images, each with one box whose label is a tenth of its grey level."""
    compat.apply()
    folder, infos = tmp_path_factory.mktemp('greys'), []
    for label in range(COUNT):
        cv2.imwrite(path := str(folder / f'{label}.jpg'), np.full((16, 16, 3), 10 * label, 'u1'))
        box = dict(bbox=[0, 0, 16, 16], bbox_label=label, ignore_flag=0)
        infos.append(dict(img_path=path, instances=[box]))
    transforms = [*DET_LOADING, dict(type='RandomFlip', prob=0.5), BLEND]
    dataset = build('mmdet', dict(type=BaseDataset, pipeline=transforms, lazy_init=True))
    dataset.load_data_list = lambda: infos
    dataset.full_init()
    return dataset


def batches(dataset, shuffle=True, seed=0, size=COUNT, **options):
    sampler = MultiSourceSampler(dataset, size, shuffle=shuffle, seed=seed, epoch_size=3 * size)
    return list(PlannedLoader(dataset, sampler, collate_fn=list, **options))


def test_a_partners_pixels_come_with_its_labels(greys):
    for sample in sum(batches(greys), []):
        own, partner = sample['gt_bboxes_labels']
        assert own == sample['sample_idx']
        assert np.abs(sample['img'] - 5 * (own + partner)).max() <= 1


def test_the_samples_are_the_same_with_workers_and_no_cache(greys):
    assert_alike(batches(greys, num_workers=2, image_cache_gb=0), batches(greys))


def test_the_front_of_a_batch_is_mixed_in_no_more_than_its_end(greys):
    halves = Counter()
    for seed in range(6):
        for batch in batches(greys, shuffle=False, seed=seed):
            front = {sample['sample_idx'] for sample in batch[: COUNT // 2]}
            halves.update(sample['gt_bboxes_labels'][1] in front for sample in batch)
    assert halves[True] / halves.total() == pytest.approx(0.5, abs=0.08)


def flat(greys, transforms, cls=BaseDataset, **loading):
    """The same images, with a polygon each, through other transforms."""
    load = [DET_LOADING[0], DET_LOADING[1] | loading]
    dataset = build('mmdet', dict(type=cls, pipeline=[*load, *transforms], lazy_init=True))
    infos = [greys.get_data_info(index) for index in range(COUNT)]
    for info in infos:
        info['instances'][0]['mask'] = [[0, 0, 8, 0, 8, 8, 0, 8]]
    dataset.load_data_list = lambda: infos
    dataset.full_init()
    return dataset


def test_images_of_floats_resume_exactly_too(greys):
    floats = dict(type='RandomApply', transforms=[dict(type='PhotoMetricDistortion')], prob=0.5)
    dataset = flat(greys, [floats, MOSAIC, floats, BLEND], with_mask=True)
    assert_alike(batches(dataset, size=4), batches(dataset, size=4))


def test_boxes_may_be_plain_arrays(greys):
    dataset = flat(greys, [MOSAIC, BLEND])
    usual = [sample['gt_bboxes'].numpy() for sample in sum(batches(dataset, size=3), [])]
    dataset.pipeline.transforms[1].box_type = None
    assert_alike([sample['gt_bboxes'] for sample in sum(batches(dataset, size=3), [])], usual)


def keep_the_first_image(results):
    return results if results['sample_idx'] == 0 else None


def test_partners_are_found_even_if_the_pipeline_rejects_all_recent_draws(greys):
    dataset = flat(greys, [keep_the_first_image, BLEND])
    for sample in sum(batches(dataset, seed=1, size=4), []):
        assert sample['gt_bboxes_labels'].tolist() == [0, 0]


class EvenBatches(BatchSampler):
    def __iter__(self):
        return ([index // 2 * 2 for index in batch] for batch in super().__iter__())


def labels_by_batch(dataset, recent_partners=False, **options):
    """Load two epochs as mmbatch's train loops do."""
    loader = DataLoader(dataset, collate_fn=list, **options)
    loader = plan_training(loader, 0, SpeedSettings(recent_partners=recent_partners))
    found = [*loader, *loader]
    return [np.concatenate([sample['gt_bboxes_labels'] for sample in batch]) for batch in found]


@pytest.mark.parametrize('size', [1, 6])
@pytest.mark.parametrize('by', ['sampler', 'batch sampler', 'MultiScaleSampler'])
@pytest.mark.parametrize('is_cached', [True, False])
def test_partners_stay_in_the_fold_that_a_sampler_draws(greys, is_cached, by, size):
    dataset = flat(greys, [MOSAIC] if is_cached else [])
    if not is_cached:
        mosaic = dict(type='Mosaic', img_scale=(16, 16))
        dataset = build(
            'mmdet', dict(type='MultiImageMixDataset', dataset=dataset, pipeline=[mosaic])
        )
    fold = SubsetRandomSampler(range(0, COUNT, 2), torch.Generator().manual_seed(0))
    batch_sampler = {
        'sampler': BatchSampler(fold, size, False),
        'batch sampler': EvenBatches(DefaultSampler(dataset, seed=0), size, False),
        'MultiScaleSampler': MultiScaleSampler(fold, size, scales=[32], seed=0),
    }[by]
    dataset = PlannedDataset(dataset, model_resizes=True)
    labels = labels_by_batch(dataset, not is_cached, batch_sampler=batch_sampler)
    assert len(labels[0]) > size and not (np.concatenate(labels) % 2).any()


def test_the_first_partners_of_a_stock_sampler_come_from_the_whole_dataset(greys):
    dataset = flat(greys, [MOSAIC])
    labels = labels_by_batch(dataset, sampler=DefaultSampler(dataset, False, 0), batch_size=2)
    assert labels[0].max() >= 2


class Relabelling(BaseDataset):
    def prepare_data(self, index):
        info = self.get_data_info(index)
        info['instances'][0]['bbox_label'] += 100
        return self.pipeline(info)


def test_a_partner_is_prepared_as_its_dataset_prepares_any_sample(greys):
    for sample in sum(batches(flat(greys, [BLEND], Relabelling), size=4), []):
        assert sample['gt_bboxes_labels'].min() >= 100


def move_polygons(results):
    for (polygon,) in results['gt_masks'].masks:
        polygon += 1
    return results


def test_a_later_transform_cannot_change_the_polygons_that_are_remembered(greys):
    dataset = flat(greys, [BLEND, move_polygons], with_mask=True, poly2mask=False)
    for sample in sum(batches(dataset, size=8), []):
        assert [polygon[1::2].min() for (polygon,) in sample['gt_masks'].masks] == [1, 1]


def test_a_remembered_crop_does_not_hold_its_whole_image(greys):
    wholes, most = weakref.WeakValueDictionary(), 0

    def decode(transform, data, path):
        nonlocal most
        wholes[object()] = whole = np.zeros((200, 200, 3), np.uint8)
        most = max(most, len(wholes))
        return whole

    crop = dict(type='RandomCrop', crop_size=(16, 16), allow_negative_crop=True)
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr('mmbatch.tracing.image_loading._decode', decode)
        batches(flat(greys, [crop, BLEND | dict(max_iters=1)]), size=8, image_cache_gb=0)
    assert most <= 2


def test_a_pipeline_of_ones_own_class_is_not_said_to_be_swapped_or_replayed(greys):
    dataset = flat(greys, [BLEND])
    dataset.pipeline.__class__ = type('Own', (type(dataset.pipeline),), {})
    assert not any(swap_table(dataset).values()) and not planned_cache_transforms(dataset)
