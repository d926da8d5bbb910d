"""The hosts' own mixing transforms, with no wrapper in the config."""

import pickle
from itertools import islice

import numpy as np
import pytest
from mmengine import DefaultScope
from mmengine.registry import DATASETS
from torch.utils.data import ConcatDataset, DataLoader

from mmbatch import MultiSourceSampler, PlannedLoader, PlannedPartners, compat
from tests.harness.toys import Items
from tests.samplers.test_multi_source import combined

PARTS = [dict(type='Items', size=90), dict(type='Items', size=10, first=1000)]


def listing_ids(results, partners):
    return {'ids': [results['id'], *(partner['id'] for partner in partners)]}


def pose_mosaic(monkeypatch, wrap):
    transform = pytest.importorskip('mmpose.datasets.transforms').Mosaic()
    monkeypatch.setattr(
        type(transform),
        'apply_mix',
        lambda _, r: listing_ids(r, r['mixed_data_list']),
        raising=True,
    )
    return combined(PARTS, pipeline=[wrap(transform)])


def wrapper_mosaic(host, name):
    def build(monkeypatch, wrap):
        compat.apply()
        transform = getattr(pytest.importorskip(f'{host}.datasets.transforms'), name)
        monkeypatch.setattr(transform, 'transform', lambda _, r: listing_ids(r, r['mix_results']))
        joined = dict(type='mmengine.ConcatDataset', datasets=PARTS)
        with DefaultScope.overwrite_default_scope(host):
            pipeline = [wrap(dict(type=name, prob=1.0))]
            return DATASETS.build(
                dict(type='MultiImageMixDataset', dataset=joined, pipeline=pipeline)
            )

    return build


def in_config(transform):
    return dict(type='mmbatch.PlannedPartners', transform=transform)


HOSTS = pytest.mark.parametrize(
    'build',
    [pose_mosaic, wrapper_mosaic('mmdet', 'Mosaic'), wrapper_mosaic('mmseg', 'RandomMosaic')],
    ids=['mmpose', 'mmdet', 'mmseg'],
)


def small_share(loader):
    ids = np.array([sample['ids'] for batch in loader for sample in batch])
    assert ids.shape == (400, 4)
    return (ids >= 1000).mean()


@HOSTS
@pytest.mark.parametrize('wrap', [lambda transform: transform, in_config], ids=['bare', 'wrapped'])
@pytest.mark.parametrize('loader_class', [PlannedLoader, DataLoader])
def test_nine_images_in_ten_come_from_the_source_with_that_share(
    monkeypatch, build, wrap, loader_class
):
    np.random.seed(0)
    dataset = build(monkeypatch, wrap)
    sampler = MultiSourceSampler(dataset, 10, [1, 9], seed=0, epoch_size=400)
    dataset = pickle.loads(pickle.dumps(dataset))
    loader = loader_class(dataset, sampler=sampler, batch_size=10, collate_fn=list)
    assert small_share(loader) == pytest.approx(0.9, abs=0.03)


@HOSTS
def test_partners_follow_a_schedule_or_the_loader_is_refused(monkeypatch, build):
    dataset = build(monkeypatch, lambda transform: transform)
    sampler = MultiSourceSampler(dataset, 10, {0: [1, 0], 1: [0, 1]}, seed=0, epoch_size=400)
    loader = PlannedLoader(
        dataset, sampler, collate_fn=list, num_workers=1, persistent_workers=True
    )
    assert [small_share(loader), small_share(loader)] == [0, 1]
    with pytest.raises(ValueError, match='would not follow .*PlannedLoader'):
        list(DataLoader(dataset, 10, sampler=sampler))


class WithAnUnusedCache:
    """Asks for partners as mmyolo's transforms do."""

    def __init__(self, use_cached):
        self.results_cache, self.use_cached = [], use_cached

    def get_indexes(self, dataset):
        return [np.random.randint(len(dataset)) for _ in range(3)]

    def __call__(self, results):
        dataset = results.pop('dataset')
        return listing_ids(results, map(dataset.get_data_info, self.get_indexes(dataset)))


@pytest.mark.parametrize(
    'wrap', [lambda transform: transform, PlannedPartners], ids=['bare', 'wrapped']
)
def test_a_cache_that_is_not_in_use_is_ignored(wrap):
    dataset = combined(PARTS, pipeline=[wrap(WithAnUnusedCache(False))])
    sampler = MultiSourceSampler(dataset, 10, [1, 9], seed=0, epoch_size=400)
    share = small_share(PlannedLoader(dataset, sampler, collate_fn=list))
    assert share == pytest.approx(0.9, abs=0.03)
    with pytest.raises(ValueError, match='from recent samples'):
        PlannedPartners(WithAnUnusedCache(True))


def test_natural_shares_leave_the_hosts_draws_alone():
    transform = WithAnUnusedCache(False)
    MultiSourceSampler(Items(9, pipeline=[transform]), 3)
    assert 'get_indexes' not in vars(transform)


def recent_loader(monkeypatch, build, workers=0, **options):
    dataset = build(monkeypatch, lambda transform: transform)
    sampler = MultiSourceSampler(dataset, 10, seed=0, epoch_size=400, **options)
    return PlannedLoader(
        dataset, sampler, collate_fn=list, num_workers=workers, recent_partners=True
    )


def ids_of(loader):
    return np.array([[sample['ids'] for sample in batch] for batch in loader])


@HOSTS
def test_recent_partners_are_draws_of_the_last_steps_for_any_workers_and_any_start(
    monkeypatch, build
):
    ids = ids_of(recent_loader(monkeypatch, build, source_ratio=[1, 9]))
    assert (ids >= 1000).mean() == pytest.approx(0.9, abs=0.03)
    for step in range(1, 40):
        assert np.isin(ids[step, :, 1:], ids[max(step - 25, 0) : step, :, 0]).all()
    resumed = recent_loader(monkeypatch, build, 2, source_ratio=[1, 9])
    resumed.seek(0, 31)
    assert np.array_equal(ids_of(resumed), ids[31:])


def test_recent_partners_keep_to_a_single_source_and_to_a_share_that_fell_to_0(monkeypatch):
    second = (
        ids_of(recent_loader(monkeypatch, pose_mosaic, source_ratio=[1, 1], single_source=True))
        >= 1000
    )
    assert (second == second[:, :1, :1]).all() and second.mean() == 0.5
    loader = recent_loader(monkeypatch, pose_mosaic, source_ratio={0: [1, 1], 1: [1, 0]})
    ids = [[sample['ids'] for sample in data] for _, data in islice(loader.take(endless=True), 80)]
    assert np.max(ids[:40]) >= 1000 > np.max(ids[40:])


class CustomMosaicDataset:
    """A wrapper of an unknown class, which the sampler takes for one source."""

    def __init__(self, joined, how):
        self.joined, self.how = joined, how
        self.mix = PlannedPartners(WithAnUnusedCache(False) if how != 'unasked' else dict.copy)

    def __len__(self):
        return len(self.joined)

    def get_data_info(self, index):
        return self.joined.get_data_info(index)

    def __getitem__(self, index):
        results = self.get_data_info(index)
        if self.how == 'get_indexes':
            indices = self.mix.get_indexes(self.joined)
            return listing_ids(results, map(self.get_data_info, indices))
        sources = {'joined': dict(dataset=self.joined), 'itself': dict(dataset=self), 'unasked': {}}
        return self.mix(results | sources[self.how])


@pytest.mark.parametrize('how', ['joined', 'itself', 'get_indexes', 'unasked'])
@pytest.mark.parametrize('loader_class', [PlannedLoader, DataLoader])
def test_partners_in_an_unknown_wrapper_follow_the_ratio_or_are_an_error(how, loader_class):
    dataset = CustomMosaicDataset(joined := combined(PARTS), how)
    sampler = MultiSourceSampler(joined, 10, [1, 1], seed=0, epoch_size=400)
    loader = loader_class(dataset, sampler=sampler, batch_size=10, collate_fn=list)
    if (how, loader_class) == ('itself', PlannedLoader):
        assert small_share(loader) == pytest.approx(0.5, abs=0.04)
    else:
        with pytest.raises(ValueError, match="can't see.*MultiImageMixDataset"):
            next(iter(loader))


def test_an_unknown_wrapper_is_an_error_only_where_its_partners_would_break_the_shares():
    dataset = CustomMosaicDataset(combined(PARTS), 'joined')
    sampler = MultiSourceSampler(dataset, 10, seed=0, epoch_size=400)
    share = small_share(PlannedLoader(dataset, sampler, collate_fn=list))
    assert share == pytest.approx(0.1, abs=0.03)
    outer = ConcatDataset([dataset, Items(5)])
    with pytest.raises(ValueError, match="sampler can't see"):
        next(iter(PlannedLoader(outer, MultiSourceSampler(outer, 10, [1, 1]), collate_fn=list)))
