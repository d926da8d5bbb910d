"""The hosts' own mixing steps, with no wrapper in the config."""

import pickle
from itertools import islice

import numpy as np
import pytest
from mmengine import DefaultScope
from mmengine.registry import DATASETS
from torch.utils.data import DataLoader

from mmbatch import MultiSourceSampler, PlannedLoader, PlannedPartners, compat
from tests.harness.toys import Items
from tests.samplers.test_multi_source import combined

PARTS = [dict(type='Items', size=90), dict(type='Items', size=10, first=1000)]


def listing_ids(results, partners):
    return {'ids': [results['id'], *(partner['id'] for partner in partners)]}


def pose_mosaic(monkeypatch, wrap):
    step = pytest.importorskip('mmpose.datasets.transforms').Mosaic()
    monkeypatch.setattr(
        type(step), 'apply_mix', lambda _, r: listing_ids(r, r['mixed_data_list']), raising=True
    )
    return combined(PARTS, pipeline=[wrap(step)])


def wrapper_mosaic(host, name):
    def build(monkeypatch, wrap):
        compat.apply()
        step = getattr(pytest.importorskip(f'{host}.datasets.transforms'), name)
        monkeypatch.setattr(step, 'transform', lambda _, r: listing_ids(r, r['mix_results']))
        joined = dict(type='mmengine.ConcatDataset', datasets=PARTS)
        with DefaultScope.overwrite_default_scope(host):
            pipeline = [wrap(dict(type=name, prob=1.0))]
            return DATASETS.build(
                dict(type='MultiImageMixDataset', dataset=joined, pipeline=pipeline)
            )

    return build


def in_config(step):
    return dict(type='mmbatch.PlannedPartners', transform=step)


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
@pytest.mark.parametrize('wrap', [lambda step: step, in_config], ids=['bare', 'wrapped'])
@pytest.mark.parametrize('kind', [PlannedLoader, DataLoader])
def test_nine_images_in_ten_come_from_the_source_with_that_share(monkeypatch, build, wrap, kind):
    np.random.seed(0)
    dataset = build(monkeypatch, wrap)
    sampler = MultiSourceSampler(dataset, 10, [1, 9], seed=0, epoch_size=400)
    dataset = pickle.loads(pickle.dumps(dataset))
    loader = kind(dataset, sampler=sampler, batch_size=10, collate_fn=list)
    assert small_share(loader) == pytest.approx(0.9, abs=0.03)


@HOSTS
def test_partners_follow_a_schedule_or_the_loader_is_refused(monkeypatch, build):
    dataset = build(monkeypatch, lambda step: step)
    sampler = MultiSourceSampler(dataset, 10, {0: [1, 0], 1: [0, 1]}, seed=0, epoch_size=400)
    loader = PlannedLoader(
        dataset, sampler, collate_fn=list, num_workers=1, persistent_workers=True
    )
    assert [small_share(loader), small_share(loader)] == [0, 1]
    with pytest.raises(ValueError, match='would not follow .*PlannedLoader'):
        list(DataLoader(dataset, 10, sampler=sampler))


class WithAnUnusedCache:
    """Asks for partners as mmyolo's steps do."""

    def __init__(self, use_cached):
        self.results_cache, self.use_cached = [], use_cached

    def get_indexes(self, dataset):
        return [np.random.randint(len(dataset)) for _ in range(3)]

    def __call__(self, results):
        dataset = results.pop('dataset')
        return listing_ids(results, map(dataset.get_data_info, self.get_indexes(dataset)))


@pytest.mark.parametrize('wrap', [lambda step: step, PlannedPartners], ids=['bare', 'wrapped'])
def test_a_cache_that_is_not_in_use_is_no_memory(wrap):
    dataset = combined(PARTS, pipeline=[wrap(WithAnUnusedCache(False))])
    sampler = MultiSourceSampler(dataset, 10, [1, 9], seed=0, epoch_size=400)
    share = small_share(PlannedLoader(dataset, sampler, collate_fn=list))
    assert share == pytest.approx(0.9, abs=0.03)
    with pytest.raises(ValueError, match='from recent samples'):
        PlannedPartners(WithAnUnusedCache(True))


def test_natural_shares_leave_the_hosts_draws_alone():
    step = WithAnUnusedCache(False)
    MultiSourceSampler(Items(9, pipeline=[step]), 3)
    assert 'get_indexes' not in vars(step)


def recent_loader(monkeypatch, build, workers=0, **options):
    dataset = build(monkeypatch, lambda step: step)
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
