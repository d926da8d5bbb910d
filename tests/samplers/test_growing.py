from collections import Counter
from itertools import accumulate

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from mmengine.dataset import DefaultSampler

from mmbatch import MultiScaleSampler, MultiSourceSampler, PlannedLoader
from mmbatch.context import claim_planned_scale
from mmbatch.errors import InputError

SIDES = [16, 32, 48, 64]


class Sides:
    def __len__(self):
        return 24

    def __getitem__(self, index):
        return index, claim_planned_scale()[0]


def growing(scales=SIDES, **options):
    sampler = MultiSourceSampler(Sides(), 4, seed=0)
    return MultiScaleSampler(sampler, scales=scales, **{'grow': True, **options})


def pixels_of(batch):
    return len(batch) * batch.scale[0] * batch.scale[1]


@pytest.mark.parametrize('fix_bs', [True, False])
@pytest.mark.parametrize('grow', [True, [3, 3, 2, 2], [1, 2, 3, 14]])
def test_each_scale_gets_its_share_of_the_pixels(grow, fix_bs):
    sampler, spent = growing(grow=grow, epochs=1000, fix_bs=fix_bs), Counter()
    for epoch in range(1000):
        first = next(sampler.batches(epoch))
        spent[first.scale[0]] += pixels_of(first)
    asked = [1] * 4 if grow is True else grow
    shares = [spent[side] / spent.total() for side in SIDES]
    assert shares == pytest.approx([share / sum(asked) for share in asked], abs=0.01)


@settings(max_examples=40, deadline=None)
@given(st.integers(1, 12), st.lists(st.floats(1e-3, 1e3), min_size=4, max_size=4))
def test_sizes_only_grow_and_each_has_an_epoch_from_the_largest_down(epochs, shares):
    sampler = growing(grow=shares, epochs=epochs)
    sides = [batch.scale[0] for epoch in range(epochs) for batch in sampler.batches(epoch)]
    assert sides == sorted(sides) and len(sides) == epochs * len(sampler)
    assert sorted(set(sides)) == SIDES[-epochs:]


def test_the_compute_spent_is_the_part_of_the_pixels_seen():
    sampler = growing(epochs=9)
    batches = [batch for epoch in range(9) for batch in sampler.batches(epoch)]
    seen = list(accumulate(map(pixels_of, batches), initial=0))
    spent = [sampler.compute_spent(step) for step in range(len(seen) + 3)]
    assert spent == pytest.approx([pixels / seen[-1] for pixels in seen] + [1] * 3)


def test_growing_changes_no_sample_of_the_wrapped_sampler():
    plain = MultiSourceSampler(Sides(), 4, seed=0)
    assert list(growing(epochs=5).batches(3)) == list(plain.batches(3))
    foreign = DefaultSampler(Sides(), seed=1)
    order = list(foreign)
    batches = MultiScaleSampler(foreign, 4, SIDES, grow=True, epochs=5)
    assert [index for batch in batches for index in batch] == order


def test_a_planned_loader_grows_and_goes_on_from_its_state():
    def steps(loader, epochs):
        return [([*map(int, i)], int(side[0])) for _ in range(epochs) for i, side in loader]

    whole = steps(PlannedLoader(Sides(), growing(epochs=5)), 5)
    assert [side for _, side in whole[::6]] == [16, 16, 32, 48, 64]
    stopped, resumed = (PlannedLoader(Sides(), growing(epochs=5)) for _ in range(2))
    stopped.seek(2, 4)
    resumed.load_state_dict(stopped.state_dict())
    assert steps(resumed, 3) == whole[16:]
    with pytest.raises(InputError, match='grow'):
        PlannedLoader(Sides(), growing(epochs=9)).load_state_dict(stopped.state_dict())


@pytest.mark.parametrize(
    ('options', 'told'),
    [
        ({'scales': [64, 32]}, 'smallest to the largest'),
        ({'scales': [32, 36]}, 'once rounded'),
        ({'grow': [1, 2]}, 'each of the 4 scales'),
        ({'grow': []}, 'each of the 4 scales'),
        ({'grow': 'no'}, 'must be True'),
        ({'grow': [1, 0, 1, 1]}, 'A share in grow'),
        ({'progressive': {0: (16, 32)}}, 'Keep one'),
        ({'grow': False, 'epochs': 3}, 'only for grow'),
        ({'epochs': 0}, 'epochs must be'),
        ({}, 'needs the length of the run'),
    ],
)
def test_a_mistake_is_named(options, told):
    with pytest.raises(InputError, match=told):
        next(iter(growing(**options)))
