"""Every generator that a dataset or its transforms hold is seeded for each sample."""

import random
import sys
from dataclasses import dataclass
from functools import partial
from itertools import islice
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from mmengine.config import ConfigDict
from torch.utils.data import ConcatDataset, Subset
from torchvision.transforms import v2

from mmbatch import MultiSourceSampler, PlannedLoader

TOP_LEVEL = np.random.default_rng(0)


class Drawing:
    def __init__(self, draw):
        self.draw = draw

    def __len__(self):
        return 16

    def __getitem__(self, index):
        return float(self.draw())


class Jitter(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.options = {'generators': [SimpleNamespace(torch=torch.Generator())]}

    def forward(self, _):
        return torch.rand((), generator=self.options['generators'][0].torch, dtype=float)


class OfTheClass:
    generator = np.random.RandomState(0)

    def __call__(self):
        return self.generator.rand()


def in_a_closure():
    generator = np.random.Generator(np.random.Philox(0))
    return lambda: generator.random()


def helper():
    return [TOP_LEVEL.random() for _ in range(1)][0]


class Settings:
    generator = random.Random(0)


@dataclass(slots=True)
class WithSlots:
    generator: object

    def __getattr__(self, name):
        raise KeyError(name)

    def __call__(self):
        return self.generator.random()


def albumentations():
    library = pytest.importorskip('albumentations')
    compose = library.Compose([library.RandomCrop(1, 1)])
    image = np.arange(10**6, dtype=np.float32).reshape(1000, 1000)
    return lambda: compose(image=image)['image'].item()


DRAWS = {
    'random': lambda: random.Random(0).random,
    'default_rng': lambda: np.random.default_rng().random,
    'RandomState': lambda: np.random.RandomState(0).rand,
    'in a module in a Compose': lambda: partial(v2.Compose([Jitter()]), None),
    'of the class': OfTheClass,
    'in a closure': in_a_closure,
    'at the top level': lambda: lambda: TOP_LEVEL.random(),
    'in a helper function': lambda: lambda: helper(),
    'in a class of settings': lambda: lambda: Settings.generator.random(),
    'a default argument': lambda: lambda generator=random.Random(0): generator.random(),  # noqa: B008
    'in a slot': lambda: WithSlots(np.random.RandomState(np.random.PCG64(0))),
    'albumentations': albumentations,
}


def loader_of(draw, workers=0):
    dataset = Subset(ConcatDataset([Drawing(draw), Drawing(draw)]), range(32))
    return PlannedLoader(dataset, MultiSourceSampler(dataset, 4, seed=0), num_workers=workers)


@pytest.mark.parametrize('name', DRAWS)
def test_draws_differ_by_sample_and_epoch_but_not_by_workers_or_after_a_resume(name):
    loader, resumed = loader_of(DRAWS[name](), workers=2), loader_of(DRAWS[name]())
    whole = torch.cat([*loader, *loader]).tolist()
    assert len(set(whole)) == 64
    first = loader_of(DRAWS[name]())
    taken = list(islice(first, 3))
    resumed.load_state_dict(first.state_dict())
    assert torch.cat([*taken, *resumed, *resumed]).tolist() == whole


def test_a_generator_of_the_collate_function_is_seeded_for_each_batch():
    def loader(workers):
        generator, sampler = random.Random(0), MultiSourceSampler(range(16), 4, seed=0)
        options = dict(num_workers=workers, collate_fn=lambda samples: generator.random())
        return PlannedLoader(range(16), sampler, **options)

    whole, resumed = loader(2), loader(0)
    draws = [*whole, *whole]
    resumed.seek(1, 1)
    assert len(set(draws)) == 8 and list(resumed) == draws[5:]


def test_two_generators_of_one_dataset_draw_different_values():
    first, second = random.Random(0), random.Random(0)
    assert not torch.cat(list(loader_of(lambda: first.random() == second.random()))).any()


def test_a_generator_that_the_training_loop_shares_keeps_its_own_stream():
    shared, alone = np.random.default_rng(1), np.random.default_rng(1)
    assert [shared.random() for _ in loader_of(shared.random)] == alone.random(8).tolist()


def test_containers_that_override_their_methods_are_searched_without_calling_them():
    class Odd(list):
        def __len__(self):
            raise NotImplementedError

        __iter__ = __len__

    generator = random.Random(0)
    dataset = Drawing(lambda: list.__getitem__(dataset.held, 0)['values'].random())
    dataset.held = Odd([ConfigDict(values=generator)])
    loader = PlannedLoader(dataset, MultiSourceSampler(dataset, 4), num_workers=2)
    assert len(set(torch.cat(list(loader)).tolist())) == 16


def test_a_dataset_that_refers_to_itself_or_nests_deeply_loads():
    dataset = Drawing(random.random)
    dataset.links = nested = [dataset]
    for _ in range(2 * sys.getrecursionlimit()):
        nested.append(nested := [])
    assert len(list(PlannedLoader(dataset, MultiSourceSampler(dataset, 4)))) == 4
