import copy
import json
import operator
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
from PIL import Image
from torch.utils.data import ConcatDataset, DataLoader, DistributedSampler, Subset, get_worker_info
from torchvision.datasets import ImageFolder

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


def with_whole_epochs(state):
    """JSON has made strings of a stored state's epochs."""
    for name in ('source shares', 'balance'):
        state['fingerprint'][name] = {int(k): v for k, v in state['fingerprint'][name].items()}
    return state


def test_a_stored_state_of_version_1_goes_on_as_its_run_did():
    """Every release must pass this on the stored file as it is."""
    stored = json.loads(Path(__file__).with_name('loader-v1.json').read_text())
    (loader := make()).load_state_dict(with_whole_epochs(stored['state']))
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


def test_passes_that_are_left_early_move_on():
    loader, expected = make(), [step[0] for step in epochs(make(), 4)]
    kept = iter(loader)
    next(kept)
    assert [[labels.tolist() for _, labels in islice(loader, 2)] for _ in range(2)] == [
        expected[6:8],
        expected[12:14],
    ]


def test_a_loop_that_takes_every_batch_by_a_look_goes_through_the_plan():
    loader, expected = make(), [step[0] for step in epochs(make())]
    taken = [next(iter(loader))[1].tolist() for _ in range(21)]
    assert taken == [expected[0]] * 9 + expected


def manuals_loop(loader, after_step=lambda: None, after_epoch=lambda: None, last=3):
    steps = []
    for epoch in range(loader.position[0], last):
        loader.set_epoch(epoch)
        for step in trained(loader):
            steps.append(step)
            after_step()
        after_epoch()
    return steps


@pytest.mark.parametrize('taken', [0, 3])
def test_five_looks_cost_nothing_with_or_without_set_epoch(taken):
    def looked_at():
        loader = make()
        loader.seek(0, taken)
        state = loader.state_dict()
        for _ in range(5):
            next(iter(loader))
        assert loader.state_dict() == state
        return loader

    expected = epochs(make(), 3)[taken:]
    assert manuals_loop(looked_at()) == epochs(looked_at(), 3) == expected


@pytest.mark.parametrize('taken', [0, 3])
def test_a_whole_pass_before_the_loop_skips_no_epoch(taken):
    first, loader, expected = make(), make(), epochs(make(), 3)[taken:]
    first.seek(0, taken)
    loader.load_state_dict(first.state_dict())
    list(loader)
    with pytest.raises(ValueError, match=rf'seek\(0, {taken}\)'):
        manuals_loop(loader)
    loader.seek(0, taken)
    assert manuals_loop(loader) == expected

    # A loop that counts the epochs itself needs no seek.
    loader = make()
    loader.load_state_dict(first.state_dict())
    list(loader)
    loader.set_epoch(0)
    assert epochs(loader, 3) == expected


def test_a_loop_that_calls_set_epoch_after_each_pass_trains_every_epoch():
    loader, steps = make(), []
    for epoch in range(2):
        for step in trained(loader):
            steps.append(step)
            assert loader.position[0] == epoch
        loader.set_epoch(epoch + 1)
    assert steps == epochs(make())


@pytest.mark.parametrize('when', ['after_step', 'after_epoch'])
@pytest.mark.parametrize('length', [1, 2, None])
def test_an_extra_pass_between_steps_or_epochs_moves_neither_the_run_nor_its_state(when, length):
    def measure_and_save():
        position = loader.position
        list(islice(loader, length))
        assert loader.position == position
        states.append(loader.state_dict())

    loader, states, expected = make(), [], epochs(make())
    assert manuals_loop(loader, **{when: measure_and_save}, last=2) == expected
    for state in states[::5]:
        (resumed := make()).load_state_dict(state)
        assert manuals_loop(resumed, last=2) == expected[6 * state['epoch'] + state['step'] :]


def test_a_run_that_calls_set_epoch_only_once_resumes_where_it_stopped():
    loader, resumed = make(), make()
    loader.set_epoch(0)
    epochs(loader)
    list(islice(loader, 2))
    resumed.load_state_dict(loader.state_dict())
    assert epochs(resumed, 1) == epochs(make(), 3)[14:]


@pytest.mark.parametrize('begin', [list, lambda loader: loader.set_epoch(1)])
def test_a_loop_that_stops_after_one_step_saves_that_step(begin):
    begin(loader := make())
    next(iter(loader))
    assert loader.position == (1, 1)


def test_many_looks_between_epochs_cost_nothing():
    loader = make()
    looking = dict(after_epoch=lambda: [next(iter(loader)) for _ in range(16)])
    assert manuals_loop(loader, **looking) == epochs(make(), 3)


def test_validation_on_the_same_loader_may_call_set_epoch_too():
    def validate():
        position = loader.position
        loader.set_epoch(position[0])
        list(loader)
        assert loader.position == position

    loader = make()
    assert manuals_loop(loader, validate, last=2) == epochs(make())


def test_a_loop_that_waits_for_the_position_after_one_set_epoch_gets_an_error_and_no_hang():
    loader = make()
    loader.set_epoch(0)
    with pytest.raises(ValueError, match='Call set_epoch before every epoch, or never'):
        while loader.position[0] < 3:
            list(loader)


def test_set_epoch_of_an_epoch_before_the_loaded_one_gives_that_whole_epoch():
    first, loader = make(), make()
    list(first)
    loader.load_state_dict(first.state_dict())
    loader.set_epoch(0)
    assert epochs(loader) == epochs(make())


def test_a_stored_state_of_a_repeated_loader_goes_on_as_its_run_did():
    """Every release must pass this on the stored file as it is."""
    stored = json.loads(Path(__file__).with_name('loader-v1-latest-pass.json').read_text())
    for epoch, batches in stored['batches'].items():
        (loader := make()).load_state_dict(with_whole_epochs(stored['state']))
        loader.set_epoch(int(epoch))
        assert [labels.tolist() for _, labels in loader] == batches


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


def test_a_kept_iterator_does_not_freeze_the_mixing_of_another_loaders_batches():
    kept = iter(make())
    next(kept)
    mixup = TokenLabelMixup(num_classes=24)
    weights = {mixup(*batch)[1].max().item() for batch in DataLoader(DATASET, 4)}
    assert len(weights) == 6


def test_two_views_of_one_batch_get_one_size_and_one_mix():
    resize, mixup = BatchSyncRandomResize((8, 64), 1, 8), TokenLabelMixup(num_classes=24)
    for images, labels in make():
        assert resize(images)[0].shape == resize(images)[0].shape
        assert mixup(images.clone(), labels)[1].equal(mixup(images, labels)[1])


def scaled(side):
    sampler = MultiScaleSampler(MultiSourceSampler(DATASET, 4, seed=0), scales=[side])
    return PlannedLoader(DATASET, sampler)


def test_each_of_two_loaders_keeps_its_own_scale_or_the_error_says_to_name_it():
    loaders = scaled(32), scaled(48)
    # A copy of a model, such as a moving average, belongs to the same loader.
    resizes = [copy.deepcopy(BatchSyncRandomResize(loader=loader)) for loader in loaders]
    for batches in zip(*loaders, strict=True):
        pairs = zip(resizes, batches, strict=True)
        assert [resize(images)[0].shape[-1] for resize, (images, _) in pairs] == [32, 48]
    for augment in (BatchSyncRandomResize(), TokenLabelMixup(num_classes=24)):
        with pytest.raises(ValueError, match='Give .* loader='):
            for first, _ in zip(*loaders, strict=True):
                augment(*first)
    with pytest.raises(TypeError, match='must be an mmbatch.PlannedLoader'):
        TokenLabelMixup(loader=DataLoader(DATASET))


def test_mixing_follows_its_own_loader_beside_another():
    loader, other = make(), make(seed=1)
    mixup, alone = TokenLabelMixup(num_classes=24, loader=loader), TokenLabelMixup(num_classes=24)
    beside = [mixup(*batch)[1].tolist() for batch, _ in zip(loader, other, strict=True)]
    assert beside == [alone(*batch)[1].tolist() for batch in make()]


def test_a_look_at_a_second_loader_with_scales_is_not_resized_to_the_first_ones():
    for _ in scaled(32):
        images, _ = next(iter(scaled(48)))
        with pytest.raises(ValueError, match='Give .* loader='):
            BatchSyncRandomResize()(images)
        break


def test_a_loader_that_was_left_open_earlier_does_not_take_over_the_scale():
    kept, resize = iter(scaled(16)), BatchSyncRandomResize()
    next(kept)
    assert [resize(images)[0].shape[-1] for images, _ in scaled(32)] == [32] * 6


def test_an_open_evaluation_loader_does_not_take_over_the_scale():
    sampler = MultiScaleSampler(range(24), 4, [16], is_training=False)
    others, resize = iter(PlannedLoader(DATASET, sampler)), BatchSyncRandomResize()
    for images, _ in islice(scaled(32), 1):
        next(others)
        assert resize(images)[0].shape[-1] == 32


class Transformed(Noisy):
    cache = 'of the user'
    transform = staticmethod(int)

    def __getitem__(self, index):
        return self.transform(index)


@pytest.mark.parametrize('workers', [0, 1])
def test_the_loaders_dataset_is_the_users(workers):
    dataset = Subset(Transformed(range(8)), range(4))
    loader = PlannedLoader(dataset, MultiSourceSampler(dataset, 4), num_workers=workers)
    assert loader.dataset is dataset and loader.dataset.dataset.cache == 'of the user'
    assert next(iter(loader)).sum() == 6
    loader.dataset.dataset.transform = operator.neg
    assert next(iter(loader)).sum() == -6


def test_image_folders_whose_class_ids_differ_are_refused(tmp_path):
    for source, classes in dict(day='ant bee cat dog', night='bee dog').items():
        for name in classes.split():
            (tmp_path / source / name).mkdir(parents=True)
            Image.new('RGB', (4, 4)).save(tmp_path / source / name / '0.png')
    dataset = ConcatDataset([ImageFolder(tmp_path / source) for source in ('day', 'night')])
    with pytest.raises(ValueError, match="'bee' is class 1 in .*day, but class 0 in .*night"):
        PlannedLoader(dataset, MultiSourceSampler(dataset, 2))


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


@pytest.mark.parametrize('scales', [None, [32]])
@pytest.mark.parametrize('where', ['mid-epoch', 'last item', 'after the epoch'])
def test_a_sampler_inside_torchdatas_wrapper_resumes_with_the_following_epochs(where, scales):
    nodes = pytest.importorskip('torchdata.nodes')

    def build():
        sampler = MultiSourceSampler(DATASET, 4, seed=0)
        sampler = MultiScaleSampler(sampler, scales=scales) if scales else sampler
        return nodes.Loader(nodes.SamplerWrapper(sampler)), len(sampler)

    (whole, length), (first, _), (second, _) = build(), build(), build()
    expected = [item for _ in range(4) for item in whole]
    taken = [*first, *islice(first, {'mid-epoch': 3, 'last item': length}.get(where))]
    second.load_state_dict(first.state_dict())
    taken += [item for _ in range(4 - len(taken) // length) for item in second]
    assert taken == expected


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
