"""Reading ahead changes no sample, adds no request and leaves nothing behind."""

import gc
import multiprocessing
import os
import threading
import time
from collections import Counter
from itertools import count, islice

import numpy as np
import pytest
from mmengine import DefaultScope
from mmengine.dataset import DefaultSampler
from mmengine.fileio.backends import prefix_to_backends
from mmengine.registry import DATASETS
from torch.utils.data import DataLoader, Sampler
from torchvision.datasets import ImageFolder as TorchvisionFolder

import mmbatch
from mmbatch import MultiSourceSampler, PlannedLoader, compat
from mmbatch.engine.loops.loader import plan_training
from mmbatch.storage import cached_images, read_ahead
from tests.harness.storage import PREFIX, ToyStorage, image_items, take_requests, write_images

SLOW = dict(type='LoadImageFromFile', backend_args=dict(seconds=0.002))
LOADERS = {
    'by prefix': (SLOW, PREFIX),
    'by name': (dict(SLOW, backend_args=dict(backend='toy', seconds=0.002)), ''),
    'file client': (
        dict(type='LoadImageFromFile', file_client_args=dict(backend='toy', seconds=0.002)),
        '',
    ),
}
MOSAIC = [
    dict(type='LoadAnnotations'),
    dict(type='CachedMosaic', img_scale=(40, 40)),
    dict(type='CachedMixUp', img_scale=(40, 40), max_iters=1),
]


def pixels_of(samples):
    return [np.asarray(sample['img']).tobytes() for sample in samples]


def build(config):
    compat.apply()
    pytest.importorskip('mmdet.datasets')
    with DefaultScope.overwrite_default_scope('mmdet'):
        return DATASETS.build(config)


def loader_of(dataset, size=4, **options):
    sampler = MultiSourceSampler(dataset, size, seed=0)
    return PlannedLoader(dataset, sampler, collate_fn=pixels_of, **options)


def with_boxes(config):
    box = dict(bbox=[2, 2, 30, 30], bbox_label=0, ignore_flag=0)
    config['fields']['instances'] = [[box]] * config['size']
    return config


def threads():
    return [thread for thread in threading.enumerate() if thread.name == 'read-ahead']


def assert_threads_end():
    for thread in threads():
        thread.join(30)
    assert not threads() and not read_ahead._running


@pytest.fixture
def slow_mount(monkeypatch):
    """Makes each local request slow, and lists it as (kind, file name, thread name)."""
    requests = []

    def slowed(kind, function):
        def call(path, *args, **kwargs):
            if str(path).endswith('.jpg'):
                requests.append((kind, os.path.basename(path), threading.current_thread().name))
                time.sleep(0.002)
            return function(path, *args, **kwargs)

        return call

    monkeypatch.setattr(os, 'stat', slowed('stat', os.stat))
    monkeypatch.setattr('mmbatch.storage.file_reading.open', slowed('read', open), raising=False)
    return requests


@pytest.mark.filterwarnings('ignore::DeprecationWarning')
@pytest.mark.parametrize(
    ('kind', 'workers', 'size'),
    [('by prefix', 0, 1), ('by prefix', 2, 2), ('by name', 0, 12), ('file client', 0, 4)],
)
def test_each_file_is_read_once_and_ahead_and_the_samples_are_the_hosts(
    tmp_path, kind, workers, size
):
    step, prefix = LOADERS[kind]
    dataset = build(image_items(write_images(tmp_path, 48), [step], prefix))
    hosts = list(loader_of(dataset, size, swap=False))
    assert len(take_requests(tmp_path)) == 48
    loader = loader_of(dataset, size, num_workers=workers, image_cache_gb=0.01)
    assert list(loader) == hosts
    names, readers = zip(*take_requests(tmp_path), strict=True)
    assert len(names) == len(set(names)) == 48 and readers.count('read-ahead') >= 24
    list(loader)
    assert not take_requests(tmp_path)
    assert_threads_end()


def test_it_reads_ahead_under_the_default_sampler_through_wrappers_and_across_batches(tmp_path):
    paths = write_images(tmp_path, 32)
    parts = [image_items(paths[:20], [SLOW]), image_items(paths[20:], [SLOW])]
    joined = dict(type='mmengine.ConcatDataset', datasets=parts)
    dataset = build(dict(type='RepeatDataset', times=1, dataset=joined))
    stock = DataLoader(dataset, 1, sampler=DefaultSampler(dataset, seed=0), collate_fn=pixels_of)
    assert [data for _, data in plan_training(stock, 0).take()] == list(stock)
    readers = [reader for _, reader in take_requests(tmp_path)]
    assert len(readers) == 2 * 32 and readers.count('read-ahead') >= 16


def test_a_back_end_that_replaces_the_local_one_is_used(tmp_path, monkeypatch):
    monkeypatch.setitem(prefix_to_backends, '', ToyStorage)
    monkeypatch.setattr('mmengine.fileio.io.backend_instances', {})
    dataset = build(image_items(write_images(tmp_path, 4), [dict(type='LoadImageFromFile')], ''))
    assert len(list(loader_of(dataset))) == 1 and len(take_requests(tmp_path)) == 4


def test_an_unknown_sampler_is_not_asked_for_its_indices_any_earlier(tmp_path):
    class Curriculum(Sampler):
        given = 0

        def __len__(self):
            return 16

        def __iter__(self):
            for index in range(16):
                Curriculum.given += 1
                yield index

    dataset = build(image_items(write_images(tmp_path, 16), [SLOW]))
    loader = plan_training(DataLoader(dataset, 2, sampler=Curriculum(), collate_fn=len), 0)
    given = [Curriculum.given for _ in loader.take()]
    assert np.diff(given).tolist() == [2] * 7


@pytest.mark.parametrize('workers', [0, 2])
def test_recent_partners_are_the_same_with_and_without_and_after_a_resume(
    tmp_path, monkeypatch, workers
):
    dataset = build(with_boxes(image_items(write_images(tmp_path, 64), [SLOW, *MOSAIC])))
    loader = loader_of(dataset, num_workers=workers)
    batches = list(loader)
    # Two workers may both read a file at the start, before either knows that the storage is slow.
    assert 64 <= len(take_requests(tmp_path)) <= 64 + 16 * workers
    loader.seek(0, 9)
    assert list(loader) == batches[9:]
    monkeypatch.setattr(read_ahead, 'THREADS', 0)
    take_requests(tmp_path)
    assert list(loader_of(dataset, image_cache_gb=0)) == batches
    assert {reader for _, reader in take_requests(tmp_path)} == {'MainThread'}


@pytest.mark.parametrize('kind', ['host', 'mosaic', 'ours', 'reduced'])
def test_on_a_slow_mount_an_image_takes_one_stat_and_one_read(tmp_path, slow_mount, kind):
    pipeline = {
        'host': [dict(type='LoadImageFromFile')],
        'mosaic': [dict(type='LoadImageFromFile'), *MOSAIC],
        'ours': [dict(type='mmbatch.LoadImage')],
        'reduced': [dict(type='mmbatch.LoadImage', min_side=8)],
    }[kind]
    config = image_items(write_images(tmp_path, 64), pipeline, '')
    loader = loader_of(build(with_boxes(config) if kind == 'mosaic' else config))
    batches = iter(loader)
    next(batches)  # The first step has no recent samples, so its partners are any.
    first = {name for _, name, _ in slow_mount}
    assert len(list(batches)) == 15
    later = [request for request in slow_mount if request[1] not in first]
    counts = Counter(request[:2] for request in later)
    assert set(counts.values()) == {1} and len(counts) == 2 * (64 - len(first))
    assert [reader for *_, reader in later].count('read-ahead') > len(later) / 2


def test_a_file_that_changes_between_epochs_is_read_again_also_as_a_partner(tmp_path, slow_mount):
    paths = write_images(tmp_path, 16)
    config = with_boxes(image_items(paths, [dict(type='LoadImageFromFile'), *MOSAIC], ''))
    list(loader := loader_of(build(config)))
    for path, data in zip(paths, [path.read_bytes() for path in paths[::-1]], strict=True):
        path.write_bytes(data + b'\xff\xd9')
    loader.seek(0, 0)
    assert list(loader) == list(loader_of(build(config)))


def test_torchvisions_folder_is_read_ahead_through_read_image(tmp_path, slow_mount):
    write_images(tmp_path, 32)
    dataset = TorchvisionFolder(tmp_path, loader=mmbatch.read_image)
    list(PlannedLoader(dataset, MultiSourceSampler(dataset, 4, seed=0), collate_fn=len))
    readers = [reader for kind, _, reader in slow_mount if kind == 'read']
    assert len(readers) == 32 and readers.count('read-ahead') >= 16


def test_a_fast_disk_starts_no_thread_and_looks_up_no_file(tmp_path, monkeypatch):
    monkeypatch.setattr(cached_images, 'perf_counter', lambda: 0.0)
    monkeypatch.setattr('mmbatch.loading.planned_dataset.UpcomingFiles', None)
    dataset = build(image_items(write_images(tmp_path, 16), [dict(type='LoadImageFromFile')], ''))
    assert_threads_end()
    assert [threads() for _ in loader_of(dataset)] == [[]] * 4


def test_a_request_that_waited_for_a_core_does_not_count_as_slow(tmp_path, monkeypatch):
    monkeypatch.setattr(cached_images, '_preemptions', count().__next__)
    list(loader_of(build(image_items(write_images(tmp_path, 16), [SLOW]))))
    assert [reader for _, reader in take_requests(tmp_path)] == ['MainThread'] * 16


def test_storage_is_timed_again_and_no_read_is_wasted_then(tmp_path, monkeypatch):
    monkeypatch.setattr(read_ahead, '_SLOW_IMAGES', 8)
    list(loader_of(build(image_items(write_images(tmp_path, 64), [SLOW]))))
    readers = [reader for _, reader in take_requests(tmp_path)]
    assert len(readers) == 64 and readers.count('MainThread') >= 6
    assert 'read-ahead' in readers[32:]


def test_a_file_that_an_earlier_transform_writes_is_not_read_ahead(tmp_path):
    paths = write_images(tmp_path, 16)
    real = [path.read_bytes() for path in paths]

    def download(results):
        paths[results['id']].write_bytes(real[results['id']])
        return results

    expected = list(loader_of(build(image_items(paths, [SLOW]))))
    for path in paths:
        path.write_bytes(real[0])
    assert list(loader_of(build(image_items(paths, [download, SLOW])))) == expected


def test_the_bytes_are_bounded_and_an_abandoned_pass_leaves_none_and_no_thread(
    tmp_path, monkeypatch
):
    paths = write_images(tmp_path, 96)
    monkeypatch.setattr(read_ahead, 'MAX_BYTES', 2 * paths[0].stat().st_size)
    batches = iter(loader_of(build(image_items(paths, [SLOW])), 32))
    next(batches)
    time.sleep(0.2)
    assert threads() and len(take_requests(tmp_path)) <= 32 + 3 + read_ahead.THREADS
    del batches
    assert_threads_end()
    assert not [one for one in gc.get_objects() if type(one) is cached_images.ImageFile]


def test_no_thread_is_at_work_when_python_exits_in_a_pass(tmp_path):
    step = dict(SLOW, backend_args=dict(seconds=0.05))
    batches = iter(loader_of(build(image_items(write_images(tmp_path, 64), [step])), 12))
    next(batches)
    (reader,) = read_ahead._running
    read_ahead._at_exit()
    assert not reader._busy_threads
    assert_threads_end()


def test_a_child_that_is_forked_in_a_pass_inherits_no_held_lock_and_can_load(tmp_path, monkeypatch):
    lock, read = threading.Lock(), cached_images.read_image_bytes

    def read_under_lock(*args):
        with lock:
            return read(*args)

    monkeypatch.setattr(cached_images, 'read_image_bytes', read_under_lock)
    dataset = build(image_items(write_images(tmp_path, 64), [SLOW]))
    expected = list(loader_of(dataset, 16, image_cache_gb=0))
    batches = iter(loader_of(dataset, 16, image_cache_gb=0))
    next(batches)

    def go_on():
        os._exit(list(islice(batches, 2)) != expected[1:3])

    (child := multiprocessing.get_context('fork').Process(target=go_on, daemon=True)).start()
    assert list(batches) == expected[1:]
    child.join(60)
    assert child.exitcode == 0
