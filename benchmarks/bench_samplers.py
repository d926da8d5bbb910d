"""Samplers

Each side is built, on datasets that have only a length, and yields one rank's epoch. Class counts
are Zipf-like. Memory is a new process's growth. Padding is a share of all pixels: for IIIT5K's
crops at a height of 32, and for COCO's image sizes, resized as in each config.
"""

from collections import deque
from itertools import islice
from unittest import mock

import numpy as np
import torch
from mmengine.dataset import DefaultSampler
from mmpose.datasets import CombinedDataset
from mmpose.datasets import samplers as mmpose_samplers
from timm.data.scheduled_sampler import ScheduledBatchSampler
from torch.utils.data import RandomSampler, WeightedRandomSampler

from benchmarks import det_padding
from benchmarks.harness import DATA, Case, Figure, peak_growth
from mmbatch import DistributedBalancedSampler, MultiScaleSampler, MultiSourceSampler

SCALES = [128, 160, 192, 224, 256]


def combined(sizes):
    dataset = CombinedDataset.__new__(CombinedDataset)
    dataset.datasets, dataset._lens, dataset._len = [range(n) for n in sizes], sizes, sum(sizes)
    return dataset


def walk(sampler, limit=None, keep=19_200):
    """Consume as a loader does, and keep the first few items for the check."""
    items = islice(sampler, limit) if limit else iter(sampler)
    head = list(islice(items, keep))
    deque(items, maxlen=0)
    return head


def sources(work, sizes, ratio, batch_size, world_size, target=2, limit=None, repeats=5):
    dataset = combined(sizes)

    def peer():
        with mock.patch.object(mmpose_samplers, 'get_dist_info', lambda: (0, world_size)):
            sampler = mmpose_samplers.MultiSourceSampler(dataset, batch_size, ratio, seed=0)
        return walk(sampler, limit)

    def ours():
        ranks = {'num_replicas': world_size, 'rank': 0}
        return walk(MultiSourceSampler(dataset, batch_size, ratio, seed=0, **ranks), limit)

    def same_quotas(*results):
        edges = np.cumsum([0, *sizes])
        np.testing.assert_array_equal(*(np.histogram(head, edges)[0] for head in results))

    name = 'mmpose `MultiSourceSampler`'
    return Case(work, name, peer, ours, same_quotas, target, threaded=False, repeats=repeats)


def long_tail(size, num_classes):
    counts = 1 / (np.arange(num_classes) + num_classes / 100)
    counts = np.maximum(counts * size / counts.sum(), 1).astype(int)
    return np.random.default_rng(0).permutation(np.repeat(np.arange(num_classes), counts))


def balanced(work, size, num_classes, balance, repeats=5):
    labels = long_tail(size, num_classes)

    def peer():
        weights = torch.from_numpy(np.bincount(labels) ** -balance)[labels]
        return walk(WeightedRandomSampler(weights, len(labels)))

    def ours():
        options = {'batch_size': 256, 'balance': balance, 'labels': labels, 'seed': 0}
        return walk(DistributedBalancedSampler(range(len(labels)), **options))

    def same_mix(*results):
        peer_mean, our_mean = (labels[head].mean() / num_classes for head in results)
        np.testing.assert_allclose(our_mean, peer_mean, atol=0.02)

    name = 'torch `WeightedRandomSampler`'
    return Case(work, name, peer, ours, same_mix, threaded=False, repeats=repeats)


def multi_scale(work, size, batch_size, repeats=5, wrap=None):
    batch_sizes = [SCALES[0] ** 2 * batch_size // scale**2 for scale in SCALES]

    def peer():
        return walk(ScheduledBatchSampler(RandomSampler(range(size)), batch_sizes, seed=0), keep=99)

    def ours():
        inner = wrap(range(size)) if wrap else MultiSourceSampler(range(size), batch_size, seed=0)
        return walk(MultiScaleSampler(inner, batch_size, SCALES, fix_bs=False), keep=99)

    def same_sizes(*results):
        np.testing.assert_equal(*({len(batch) for batch in head} for head in results))

    name = 'timm `ScheduledBatchSampler`'
    return Case(work, name, peer, ours, same_sizes, threaded=False, repeats=repeats)


def memory(case):
    peer, ours = (f'{peak_growth(lambda s=side: s):,.0f} MB' for side in (case.peer, case.ours))
    return Figure(f'Memory. {case.work}', case.peer_name, peer, ours)


def padding():
    paths = sorted((DATA / 'image-sizes').glob('text_iiit5k_*'))
    width, height = np.concatenate([np.load(path) for path in paths]).astype(float).T
    ratios = width / height
    inner = MultiSourceSampler(range(len(ratios)), 64, seed=0)
    grouped = MultiScaleSampler(inner, 64, [(320, 32)], group_by_aspect=True, aspect_ratios=ratios)
    planned = [(batch, batch.scale[0]) for _ in range(10) for batch in grouped]
    shuffled = np.reshape([index for _ in range(10) for index in inner], (-1, 64))
    random = [(batch, min(ratios[batch].max() * 32, 480)) for batch in shuffled]
    peer, ours = (
        1 - sum(np.minimum(ratios[b] * 32, w).sum() for b, w in side) / sum(w * 64 for _, w in side)
        for side in (random, planned)
    )
    work = 'Padding of IIIT5K word crops, batches of 64'
    return Figure(work, 'random batches', f'{peer:.1%}', f'{ours:.1%}', '12% or less', ours <= 0.12)


def detector_padding():
    sizes = det_padding.coco_sizes(DATA)
    for work, peer, (theirs, ours) in (
        ('Mask R-CNN, batches of 2', 'AspectRatioBatchSampler', det_padding.mask_rcnn(sizes)),
        ('Mask R-CNN, batches of 8', 'AspectRatioBatchSampler', det_padding.mask_rcnn(sizes, 8)),
        ('Soft Teacher', 'GroupMultiSourceSampler', det_padding.soft_teacher(sizes)),
    ):
        shares = f'{theirs:.1%}', f'{ours:.1%}'
        yield Figure(f'Padding of {work}', f'mmdet `{peer}`', *shares, 'No more', ours <= theirs)


def cases():
    big, ratio = [6_000_000, 3_000_000, 1_000_000], [2, 1, 1]
    # First, as the heap that the timed rows leave behind would hide some of the growth.
    for times in (1, 10):
        sizes = [times * size // 10 for size in big]
        yield memory(sources(f'{times}M samples, 3 sources', sizes, ratio, 32, 1))
        yield memory(
            balanced(f'{1.16 * times:g}M samples, 1,000 classes', 1_160_000 * times, 1000, 1.0)
        )
        yield memory(multi_scale(f'{1.28 * times:g}M samples, 5 scales', 1_280_000 * times, 256))
    yield sources(
        'An epoch: 10M samples, 3 sources, batch 32, 8 ranks', big, ratio, 32, 8, 10, repeats=3
    )
    yield sources('The same on 1 rank', big, ratio, 32, 1, repeats=3)
    yield sources('The same, first batch', big, ratio, 32, 1, 100, limit=32, repeats=1)
    yield sources('An epoch: 1M samples, 50 sources, batch 100', [20_001] * 50, [1] * 50, 100, 1)
    yield sources('An epoch: 200K samples, 2 sources, batch 2', [150_000, 50_003], [1, 1], 2, 1)
    yield balanced('Equal classes: 1.16M samples, 1,000 classes', 1_160_000, 1000, 1.0)
    yield balanced('Equal classes: 11.6M samples, 21,843 classes', 11_600_000, 21_843, 1.0, 1)
    yield multi_scale('Five scales at constant pixels: 1.28M samples', 1_280_000, 256)
    yield multi_scale('The same, 100K samples, batch 8', 100_000, 8)
    yield multi_scale(
        '1.28M samples in the order of a `DefaultSampler`',
        1_280_000,
        256,
        wrap=lambda d: DefaultSampler(d, seed=0),
    )
    if DATA:
        yield padding()
        yield from detector_padding()
