"""Cached steps mix in the earlier samples of their batch, and recent draws in place of others."""

from collections import Counter

import cv2
import numpy as np
import pytest
from mmengine.dataset import BaseDataset

from mmbatch import MultiSourceSampler, PlannedLoader, compat
from tests.transforms.swapping.test_same_samples import DET_LOADING, assert_alike, build

COUNT = 24


@pytest.fixture(scope='module')
def greys(tmp_path_factory):
    """Flat images, each with one box whose label is a tenth of its grey level."""
    compat.apply()
    folder, infos = tmp_path_factory.mktemp('greys'), []
    for label in range(COUNT):
        cv2.imwrite(path := str(folder / f'{label}.jpg'), np.full((16, 16, 3), 10 * label, 'u1'))
        box = dict(bbox=[0, 0, 16, 16], bbox_label=label, ignore_flag=0)
        infos.append(dict(img_path=path, instances=[box]))
    blend = dict(type='CachedMixUp', img_scale=(16, 16), ratio_range=(1, 1), max_cached_images=8)
    steps = [*DET_LOADING, dict(type='RandomFlip', prob=0.5), blend]
    dataset = build('mmdet', dict(type=BaseDataset, pipeline=steps, lazy_init=True))
    dataset.load_data_list = lambda: infos
    dataset.full_init()
    return dataset


def batches(dataset, shuffle=True, seed=0, **options):
    sampler = MultiSourceSampler(dataset, COUNT, shuffle=shuffle, seed=seed, epoch_size=3 * COUNT)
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
