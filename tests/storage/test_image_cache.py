import copy
import hashlib
import multiprocessing
import os
import signal
import sys
import threading
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from mmbatch.storage import image_cache
from mmbatch.storage.free_memory import Limit
from mmbatch.storage.image_cache import ImageCache, inherited_by_workers
from mmbatch.storage.image_stores import KeptImages
from mmbatch.storage.memory_file import is_supported
from tests.harness.caches import cache_files, fake_system

pytestmark = pytest.mark.skipif(not is_supported(), reason='the cache needs Linux')
FORK = multiprocessing.get_context('fork')
PAGE = os.sysconf('SC_PAGESIZE') if is_supported() else 0


def used(*caches):
    """The bytes of memory that their images take."""
    stores = [store for cache in caches for store in (cache.kept, cache._recent) if store]
    descriptors = {store.file.descriptor for store in stores}
    return sum(os.fstat(descriptor).st_blocks * 512 for descriptor in descriptors)


def image(number):
    return np.random.default_rng(number).integers(0, 256, (20 + number % 30, 40, 3), np.uint8)


def key(number):
    return hashlib.blake2b(str(number).encode(), digest_size=16).digest()


def read(cache, number, decoded=None):
    def decode():
        if decoded is not None:
            decoded.append(number)
        return image(number)

    return cache.get(key(number), decode)


def run_workers(cache, *jobs):
    workers = [FORK.Process(target=job) for job in jobs]
    with inherited_by_workers(cache):
        for worker in workers:
            worker.start()
    for worker in workers:
        worker.join(60)
        worker.kill()
    return [worker.exitcode for worker in workers]


@given(
    st.lists(st.integers(1, 200_000), min_size=1, max_size=3),
    st.integers(1, 400),
    st.integers(0, 20),
    st.integers(0, 99),
)
def test_ranks_get_the_right_pixels_and_stay_under_their_shares(shares, samples, recent, seed):
    file, results = KeptImages.create_file(10**6, samples, len(shares)), []
    ranks = [ImageCache(share, samples, recent, file, rank) for rank, share in enumerate(shares)]
    for step, number in enumerate(np.random.default_rng(seed).integers(0, samples, 300).tolist()):
        results.append((number, read(ranks[step % len(ranks)], number)))
    assert all(np.array_equal(pixels, image(number)) for number, pixels in results)
    assert used(*ranks) <= sum(shares) + (len(ranks) + 2) * PAGE


def test_data_that_fits_is_decoded_once_by_all_processes():
    cache, decoded = ImageCache(10**6, 100, 0), []
    assert run_workers(cache, lambda: [read(cache, number) for number in range(100)]) == [0]
    assert cache.take_hit_rate() == 0 and cache.take_hit_rate() is None
    assert all(key(number) in cache for number in range(100)) and key(100) not in cache
    assert not any(read(cache, number, decoded).flags.writeable for number in range(125))
    assert decoded == list(range(100, 125)) and cache.take_hit_rate() == 0.8


def test_a_sample_may_read_many_files():
    cache, decoded = ImageCache(10**7, 2, 0), []
    for number in 2 * list(range(500)):
        read(cache, number, decoded)
    assert len(decoded) == 500


def test_of_ten_times_too_much_data_only_the_recent_images_are_kept():
    without, decoded = ImageCache(400_000, 1000, 0), []
    cache = ImageCache(400_000, 1000, 20)
    for number in range(1000):
        read(without, number), read(cache, number), read(cache, max(number - 15, 0), decoded)
    assert not decoded and used(without) < 10_000 and used(cache) <= 400_000
    assert key(990) in cache and key(900) not in cache


@pytest.mark.parametrize('writes', range(4))
@pytest.mark.parametrize('samples', [10, 10**6], ids=['kept', 'ring'])
def test_a_worker_killed_in_mid_write_leaves_no_wrong_image_and_no_lock(writes, samples):
    def die_at_a_write():
        def write(file, data, at):
            if not next(left):
                part = bytes(data)
                real(file, part[: len(part) // 2] if len(part) > 99 else b'', at)
                os.kill(os.getpid(), signal.SIGKILL)
            return real(file, data, at)

        cache._offered_images = 1  # So the first write is the image's, and not this rank's share.
        cache._offered_bytes = 3000
        real, left, os.pwrite = os.pwrite, iter(range(writes, -1, -1)), write
        read(cache, 29)

    cache = ImageCache(80_000 if samples == 10 else 40_000, samples, 2)
    for number in range(6):
        read(cache, number)
    assert run_workers(cache, die_at_a_write) == [-signal.SIGKILL]
    for number in (7, 29, *range(8), 29):
        assert np.array_equal(read(cache, number), image(number))


@pytest.mark.parametrize(('cap', 'samples'), [(2 * 10**6, 300), (40_000, 12)], ids=['kept', 'ring'])
def test_the_threads_of_several_workers_never_read_a_wrong_image(cap, samples):
    def work(seed):
        for number in np.random.default_rng([seed, os.getpid()]).integers(0, samples, 600).tolist():
            assert np.array_equal(cache.get(key(number), images[number].copy), images[number])

    def work_in_threads():
        sys.setswitchinterval(1e-6)
        with ThreadPoolExecutor(3) as pool:
            list(pool.map(work, range(3)))

    cache, images = ImageCache(cap, samples, 2), [image(number) for number in range(samples)]
    assert run_workers(cache, work_in_threads, work_in_threads) == [0, 0]
    work(0)


def test_a_worker_that_is_forked_while_a_thread_holds_the_lock_does_not_hang():
    def hold():
        with other.kept.file.locked():
            holding.set(), done.wait()

    cache, other = ImageCache(10**6, 10, 0), ImageCache(10**6, 10, 0)
    holding, done = threading.Event(), threading.Event()
    (thread := threading.Thread(target=hold)).start()
    holding.wait()
    statuses = run_workers(cache, lambda: read(cache, 0))
    done.set(), thread.join()
    assert statuses == [0] and key(0) in cache


def test_a_copy_or_a_process_that_is_no_worker_decodes_and_holds_no_image():
    def look():
        assert np.array_equal(read(cache, 1), image(1)) and key(1) not in cache
        assert max(cache_files().values()) <= PAGE

    cache = ImageCache(10**6, 100, 5)
    for number in range(100):
        read(cache, number)
    assert run_workers(None, look) == [0]
    assert key(1) in cache and key(1) not in copy.deepcopy(cache)


@pytest.mark.parametrize('samples', [2000, 10**6], ids=['kept', 'ring'])
def test_five_caches_that_fill_together_leave_memory_free(monkeypatch, samples):
    total = 5 * 10**6
    caches = [ImageCache(total, samples, 2000) for _ in range(5)]
    monkeypatch.setattr(image_cache, 'memory_limits', lambda: [Limit(total, total - used(*caches))])
    monkeypatch.setattr(image_cache, '_SECONDS_BETWEEN_MEMORY_CHECKS', 0)
    for number in range(400):
        for cache in caches:
            assert np.array_equal(read(cache, number), image(number))
    assert 0.8 * total < used(*caches) < 0.91 * total


def test_it_grows_again_once_a_container_has_memory_free(tmp_path, monkeypatch):
    cache = ImageCache(10**6, 100, 0)
    for number, (current, cached) in enumerate([(950, 0), (950, 400), (990, 0), (500, 0)]):
        files = {'memory.max': 10**9, 'memory.current': current * 10**6}
        files['memory.stat'] = f'active_file {cached * 10**6}'
        fake_system(monkeypatch, tmp_path, 10**8, 10**8, files=files)
        read(cache, number)
    assert [key(number) in cache for number in range(4)] == [False, True, False, True]


def test_an_image_that_the_system_has_no_memory_for_is_just_not_cached(monkeypatch):
    def refuse(*_):
        raise OSError(12, 'Cannot allocate memory')

    cache = ImageCache(10**6, 100, 5)
    monkeypatch.setattr(os, 'pwrite', refuse)
    assert np.array_equal(read(cache, 3), image(3)) and key(3) not in cache
