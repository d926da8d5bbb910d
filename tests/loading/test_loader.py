import json
import os
import pickle
import random
import signal
from itertools import islice
from pathlib import Path

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch.utils.data import ConcatDataset, DataLoader, DistributedSampler, get_worker_info

from mmbatch import (
    BatchSyncRandomResize,
    DistributedBalancedSampler,
    FastCollateTokenLabelMixup,
    MultiScaleSampler,
    MultiSourceSampler,
    PlannedDataset,
    PlannedLoader,
    TokenLabelMixup,
)


class Noisy:
    """Images whose whole part is their number."""

    def __init__(self, numbers):
        self.numbers = numbers

    def __len__(self):
        return len(self.numbers)

    def __getitem__(self, index):
        noise = torch.rand(3, 16, 16) * random.random() * np.random.rand()
        return self.numbers[index] + noise, self.numbers[index]


DATASET = ConcatDataset([Noisy(range(18)), Noisy(range(18, 24))])


def make(seed=0, **options):
    """6 steps an epoch."""
    return PlannedLoader(DATASET, MultiSourceSampler(DATASET, 4, [1, 1], seed=seed), **options)


def trained(batches):
    """What a model would get from new batch augments."""
    resize = BatchSyncRandomResize((8, 64), 1, 8, progressive={0: (8, 32), 1: (40, 64)})
    mixup = TokenLabelMixup(cutmix_alpha=1.0, num_classes=24)
    for images, labels in batches:
        mixed, targets = mixup(*resize(images, labels))
        yield labels.tolist(), mixed.shape[-1], mixed.sum().item(), targets.tolist()


def epochs(loader, count=2):
    return [step for _ in range(count) for step in trained(loader)]


def test_the_batches_are_the_samplers_whatever_the_workers():
    steps = epochs(make())
    sampler = make().sampler
    assert [step[0] for step in steps] == [*sampler.batches(0), *sampler.batches(1)]
    assert steps == epochs(make(num_workers=2, persistent_workers=True))
    assert max(step[1] for step in steps[:6]) <= 32 < min(step[1] for step in steps[6:])


@given(st.integers(0, 12), st.booleans())
def test_a_saved_state_goes_on_with_the_same_indices_pixels_and_draws(taken, sets_epoch):
    def run(loader, states):
        for epoch in range(loader.position[0], 2):
            if sets_epoch:
                loader.set_epoch(epoch)
            for step in trained(loader):
                states.append(loader.state_dict())
                yield step

    first, second = make(seed=None), make(seed=None)
    states = [first.state_dict()]
    whole = list(run(first, states))
    second.load_state_dict(states[taken])
    assert list(run(second, [])) == whole[taken:]


def test_the_state_counts_the_batches_taken_and_not_those_that_workers_fetched(tmp_path):
    loader, resumed = make(num_workers=2), make(seed=5)
    assert len(list(islice(loader, 3))) == 3
    torch.save(loader.state_dict(), tmp_path / 'state.pt')
    resumed.load_state_dict(torch.load(tmp_path / 'state.pt', weights_only=True))
    assert epochs(pickle.loads(pickle.dumps(resumed))) == epochs(make())[3:]


def test_a_state_saved_after_an_epoch_begins_the_next():
    loader, resumed = make(num_workers=1), make()
    list(loader)
    resumed.load_state_dict(loader.state_dict())
    assert epochs(resumed, 1) == epochs(make())[6:]


def test_a_stored_state_of_version_1_goes_on_as_its_run_did():
    """Every release must pass this on the stored file as it is."""
    stored = json.loads(Path(__file__).with_name('loader-v1.json').read_text())
    state, loader = stored['state'], make()
    for name in ('source shares', 'balance'):  # JSON made strings of the epochs.
        state['fingerprint'][name] = {int(k): v for k, v in state['fingerprint'][name].items()}
    loader.load_state_dict(state)
    assert [labels.tolist() for _, labels in loader] == stored['batches']


def test_a_state_of_another_plan_is_refused():
    state = make().state_dict()
    other = PlannedLoader(DATASET, MultiSourceSampler(DATASET, 2, [1, 1]))
    with pytest.raises(ValueError, match='global batch size: was 4, is now 2'):
        other.load_state_dict(state)


def test_a_state_of_two_ranks_loads_before_the_process_group_and_is_checked_at_the_pass():
    sampler = MultiSourceSampler(DATASET, 4, [1, 1], seed=0, num_replicas=2, rank=0)
    loader = make()
    loader.load_state_dict(PlannedLoader(DATASET, sampler).state_dict())
    with pytest.raises(ValueError, match='global batch size: was 8, is now 4'):
        next(iter(loader))


@pytest.mark.parametrize('options', [{}, dict(num_workers=1, persistent_workers=True)])
@pytest.mark.parametrize('at', [0, 3, 6])
def test_a_look_at_a_batch_changes_neither_the_run_nor_its_state(at, options):
    def looking():
        if not at:
            next(iter(loader))
        for number, batch in enumerate(loader, 1):
            if number == at:
                next(iter(loader))
                assert loader.position == (0, at)
            yield batch

    loader = make(**options)
    assert [*trained(looking()), *trained(loader)] == epochs(make())


def test_passes_that_are_left_early_move_on_and_so_do_repeated_looks():
    loader, expected = make(), [step[0] for step in epochs(make(), 4)]
    kept = iter(loader)
    next(kept)
    assert [[labels.tolist() for _, labels in islice(loader, 2)] for _ in range(2)] == [
        expected[6:8],
        expected[12:14],
    ]
    loader = make()
    assert len({tuple(next(iter(loader))[1].tolist()) for _ in range(6)}) >= 3


def test_the_global_generators_are_neither_read_nor_changed():
    def states():
        return random.getstate(), np.random.get_state()[1].tolist(), torch.get_rng_state().tolist()

    def collate(samples):
        return torch.rand(()).item()

    before = states()
    assert list(make(collate_fn=collate)) == list(make(collate_fn=collate, num_workers=1))
    assert states() == before


def test_a_planned_scale_reaches_the_batch_resize_or_is_an_error():
    def scaled(dataset):
        sampler = MultiScaleSampler(MultiSourceSampler(DATASET, 4, seed=0), scales=[32, 48])
        return PlannedLoader(dataset, sampler)

    loader, resize = scaled(DATASET), BatchSyncRandomResize()
    sides = [resize(images)[0].shape[-1] for images, _ in loader]
    assert sides == [batch.scale[0] for batch in loader.sampler.batches(0)]
    with pytest.raises(ValueError, match='nothing resized to it'):
        list(loader)
    assert len(list(scaled(PlannedDataset(DATASET, model_resizes=True)))) == 6


def test_a_pass_that_was_left_open_does_not_freeze_the_draws_of_a_later_loop():
    kept = iter(make())
    next(kept)
    resize = BatchSyncRandomResize((8, 64), 1, 8)
    assert len({resize(torch.zeros(1, 1, 8, 8))[0].shape for _ in range(100)}) > 4


def test_set_epoch_on_a_wrapped_sampler_of_torchs_is_followed():
    inner = DistributedSampler(DATASET, num_replicas=2, rank=1)
    dataset = PlannedDataset(DATASET, model_resizes=True)
    loader = PlannedLoader(dataset, batch_sampler=MultiScaleSampler(inner, 4, [32]))
    inner.set_epoch(5)
    expected = list(inner)
    assert torch.cat([labels for _, labels in loader]).tolist() == expected


def test_a_sampler_with_no_batch_size_takes_the_loaders():
    labels, ranks = list(range(100_000)), dict(num_replicas=256, rank=0, seed=0)
    sampler = DistributedBalancedSampler(labels, labels=labels, **ranks)
    assert len(next(iter(PlannedLoader(labels, sampler, batch_size=8, drop_last=True)))) == 8
    with pytest.raises(ValueError, match='Give it batch_size='):
        list(MultiSourceSampler(DATASET))


@pytest.mark.parametrize(
    ('dataset', 'options', 'message'),
    [
        (DATASET, dict(sampler=None, batch_size=4), "one of mmbatch's samplers"),
        (DATASET, dict(batch_size=8), 'batch_size is 8, but MultiSourceSampler plans batches of 4'),
        (DATASET, dict(shuffle=True), 'Remove shuffle'),
        (DATASET, dict(in_order=False), 'out of order'),
        (range(30), {}, 'built on 24 samples'),
    ],
)
def test_what_would_break_the_plan_is_refused(dataset, options, message):
    with pytest.raises(ValueError, match=message):
        PlannedLoader(dataset, **{'sampler': MultiSourceSampler(DATASET, 4), **options})


def test_a_plain_loaders_workers_make_a_samplers_state_an_error():
    sampler = MultiSourceSampler(range(100), 4)
    next(iter(DataLoader(range(100), 4, sampler=sampler, num_workers=1)))
    with pytest.raises(ValueError, match='a resume would skip. Use mmbatch.PlannedLoader'):
        sampler.state_dict()


def test_torchdatas_nodes_resume_it():
    nodes = pytest.importorskip('torchdata.nodes')
    first, second = (nodes.Loader(nodes.IterableWrapper(make(num_workers=2))) for _ in range(2))
    list(islice(first, 3))
    second.load_state_dict(first.state_dict())
    assert epochs(second) == epochs(make())[3:]


class Bytes(Noisy):
    def __getitem__(self, index):
        return torch.randint(256, (3, 8, 8), dtype=torch.uint8), index


@pytest.mark.parametrize('taken', [3, 6])
def test_torchdatas_stateful_loader_resumes_pixels_and_mixing_in_the_workers(taken):
    stateful = pytest.importorskip('torchdata.stateful_dataloader').StatefulDataLoader

    def build():
        dataset = PlannedDataset(Bytes(range(24)))
        collate = FastCollateTokenLabelMixup(num_classes=24)
        sampler = MultiSourceSampler(dataset, 4, seed=0)
        return stateful(dataset, 4, sampler=sampler, num_workers=2, collate_fn=collate)

    first, second, whole, states = build(), build(), [], []
    for _ in range(2):
        for images, _ in first:
            whole.append(images.tolist())
            states.append(first.state_dict())
    second.load_state_dict(states[taken - 1])
    assert [images.tolist() for _ in range(2) for images, _ in second] == whole[taken:]


class SignalledWhileStarting:
    """A spawned worker unpickles its dataset long before its ``worker_init_fn`` runs."""

    def __init__(self, signalled=False):
        import sys

        self.worked_around = 'mmbatch.compat' in sys.modules
        if signalled:
            os.system(f'kill -{signal.SIGTERM} {os.getpid()}')

    def __reduce__(self):
        return type(self), (True,)

    def __len__(self):
        return 2

    def __getitem__(self, index):
        return self.worked_around and get_worker_info() is not None


def test_a_spawned_worker_has_the_workarounds_and_outlives_a_sigterm_as_it_starts():
    from mmbatch import compat

    compat.apply()
    dataset = SignalledWhileStarting()
    options = dict(num_workers=1, multiprocessing_context='spawn', collate_fn=all)
    assert list(PlannedLoader(dataset, MultiSourceSampler(dataset, 2), **options)) == [True]


def test_a_batch_that_a_worker_cannot_send_ends_the_pass():
    dataset = [(lambda: 0) for _ in range(4)]
    sampler = MultiSourceSampler(dataset, 2, seed=0)
    loader = PlannedLoader(dataset, sampler, collate_fn=list, num_workers=1, timeout=60)
    with pytest.raises(RuntimeError, match='exited unexpectedly'):
        list(loader)
