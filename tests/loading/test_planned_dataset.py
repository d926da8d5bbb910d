import pickle
import random
from collections import Counter

import numpy as np
import pytest
import torch
from mmengine.dataset import RepeatDataset
from torch.utils.data import DataLoader

from mmbatch import (
    MultiScaleSampler,
    MultiSourceSampler,
    PlannedDataset,
    PlannedLoader,
    PlannedPartners,
)
from tests.harness.toys import Items, Noise, items, sources
from tests.samplers.test_multi_source import combined


def planned_loader(dataset, workers=0, **options):
    dataset = PlannedDataset(dataset)
    sampler = MultiScaleSampler(MultiSourceSampler(dataset, 4, seed=0, **options), 4, [32, 64])
    return DataLoader(dataset, batch_sampler=sampler, num_workers=workers, collate_fn=list)


def test_the_scale_and_each_samples_seed_reach_the_workers():
    alone, helped = (
        [s for batch in planned_loader(items(16), workers) for s in batch] for workers in (0, 2)
    )
    assert Counter(tuple(sample['scale']) for sample in helped) == {(32, 32): 8, (64, 64): 8}
    assert [sample['inputs'].tolist() for sample in alone] == [
        sample['inputs'].tolist() for sample in helped
    ]


class Albumented:
    """Draws as a host's wrapper of Albumentations does, from generators that ``aug`` keeps."""

    def __init__(self):
        self.aug = self
        self.set_random_state(np.random.default_rng(), random.Random())

    def set_random_state(self, random_generator, py_random):
        self.generators = random_generator, py_random

    def __call__(self, results):
        return Noise()(results) | {'draws': [generator.random() for generator in self.generators]}


def test_the_generators_of_albumentations_are_seeded_for_each_sample():
    first, second = (
        [
            sample['draws']
            for batch in planned_loader(Items(8, pipeline=[Albumented()]))
            for sample in batch
        ]
        for _ in range(2)
    )
    assert first == second and len(np.unique(first)) == 16


def test_loading_in_the_main_process_leaves_its_generators_alone():
    def states():
        return random.getstate(), np.random.get_state()[1].tolist(), torch.get_rng_state().tolist()

    batches = iter(planned_loader(items(8)))
    before = states()
    assert len(next(batches)) == 4 and states() == before


@pytest.mark.parametrize('workers', [0, 1])
def test_a_scale_that_nothing_takes_up_fails_the_first_batch(workers):
    with pytest.raises(ValueError, match='nothing resized to it. Add .*ResizeToPlan'):
        next(iter(planned_loader(Items(8), workers)))


def test_attributes_are_read_from_and_written_to_the_wrapped_dataset():
    dataset = pickle.loads(pickle.dumps(PlannedDataset(items(3))))
    dataset.pipeline = str.upper
    assert (dataset.size, dataset.dataset.pipeline, len(dataset)) == (3, str.upper, 3)


def test_a_new_pipeline_reaches_the_sources_of_a_dataset_that_runs_none():
    dataset = PlannedDataset(dict(type='RepeatDataset', times=2, dataset=sources(2, 1)))
    dataset.pipeline = lambda results: -results['id']
    assert [dataset[index] for index in (1, 5)] == [-1, -1000]


def mix_in_partners(results):
    """Fetches partners as mmpose's Mosaic does."""
    dataset = results.pop('dataset')
    results['partners'] = [
        dataset.get_data_info(np.random.randint(len(dataset)))['id'] for _ in range(3)
    ]
    return results


def partners_of(dataset, **options):
    """(samples, 4): each sample's id, then those of its partners."""
    dataset = PlannedDataset(dataset)
    sampler = MultiSourceSampler(dataset, 4, seed=0, epoch_size=400, **options)
    samples = [sample for batch in sampler.batches(1) for sample in dataset.__getitems__(batch)]
    return np.array([[sample['id'], *sample.get('partners', ())] for sample in samples])


PARTS = [
    dict(type='Items', size=90, fields={'gt_label': [0] * 89 + [1]}),
    dict(type='Items', size=4, first=1000, fields={'gt_label': [0] * 4}),
]


def test_partners_follow_the_epochs_shares_and_balance_under_a_wrapper():
    dataset = RepeatDataset(combined(PARTS, pipeline=[PlannedPartners(mix_in_partners)]), 3)
    partners = partners_of(dataset, source_ratio={0: [1, 0], 1: [1, 3]}, balance=1)[:, 1:]
    assert (partners >= 1000).mean() == pytest.approx(0.75, abs=0.04)
    assert (partners == 89).mean() == pytest.approx(0.125, abs=0.03)


def test_partners_of_a_single_source_batch_come_from_that_source():
    dataset = combined(PARTS, pipeline=[PlannedPartners(mix_in_partners)])
    second = partners_of(dataset, source_ratio=[1, 1], single_source=True) >= 1000
    assert (second == second[:, :1]).all() and second.mean() == 0.5


def test_a_rejected_sample_is_replaced_from_its_own_source():
    dataset = combined(PARTS, pipeline=[lambda results: None if results['id'] % 2 else results])
    ids = partners_of(dataset, source_ratio=[1, 3]).reshape(-1, 4)
    assert ((ids >= 1000).sum(axis=1) == 3).all() and not (ids % 2).any()


def test_partners_that_cannot_see_the_plan_are_an_error():
    with pytest.raises(ValueError, match="can't see the plan"):
        combined(PARTS, pipeline=[PlannedPartners(mix_in_partners)])[0]


@pytest.mark.parametrize('workers', [0, 1])
def test_a_sampler_of_indices_seeds_each_sample_in_a_plain_loader(workers):
    def pixels(kind, dataset):
        sampler = MultiSourceSampler(dataset, 4, seed=0)
        loader = kind(dataset, sampler=sampler, batch_size=4, num_workers=workers, collate_fn=list)
        return [sample['inputs'].tolist() for batch in loader for sample in batch]

    dataset = PlannedDataset(items(8))
    assert pixels(DataLoader, dataset) == pixels(PlannedLoader, dataset.dataset)


def test_batches_that_cannot_be_seeded_are_refused():
    dataset = PlannedDataset(items(8))
    for sampler in (None, MultiSourceSampler(dataset, 2), MultiSourceSampler(dataset.dataset, 4)):
        with pytest.raises(ValueError, match="can't seed the samples. Use mmbatch.PlannedLoader"):
            next(iter(DataLoader(dataset, 4, sampler=sampler)))
