import multiprocessing
import os
import signal
from pathlib import Path

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from mmbatch import ImageFolder, MultiSourceSampler, PlannedLoader
from mmbatch.storage.cached_images import image_key
from mmbatch.storage.image_cache import ImageCache, default_cap, is_supported
from tests.harness.token_runs import write_image

pytestmark = pytest.mark.skipif(not is_supported(), reason='the cache needs Linux')
FORK = multiprocessing.get_context('fork')


def used(cache):
    """The bytes of memory that it takes."""
    return os.fstat(cache._file).st_blocks * 512


def image(number):
    return np.random.default_rng(number).integers(0, 256, (20 + number % 30, 40, 3), np.uint8)


def read(cache, number, decoded=None):

    def decode():
        if decoded is not None:
            decoded.append(number)
        return image(number)

    return cache.get(image_key(__file__, number), decode)


@given(st.integers(1, 200_000), st.integers(1, 400), st.integers(0, 20), st.integers(0, 99))
def test_it_gives_the_right_pixels_and_stays_under_its_cap(cap, samples, recent, seed):
    cache, kept = ImageCache(cap, samples, recent), []
    for number in np.random.default_rng(seed).integers(0, samples, 300).tolist():
        kept.append((number, read(cache, number)))
    assert all(np.array_equal(pixels, image(number)) for number, pixels in kept)
    assert used(cache) <= cap + 4096


def test_data_that_fits_is_decoded_once_by_all_processes():
    cache, decoded = ImageCache(10**6, 100, 0), []
    worker = FORK.Process(target=lambda: [read(cache, number) for number in range(100)])
    worker.start()
    worker.join()
    assert not any(read(cache, number, decoded).flags.writeable for number in range(100))
    assert len(decoded) <= 1  # All of a key's places may be taken.


def test_of_ten_times_too_much_data_only_the_recent_images_are_kept():
    without, decoded = ImageCache(400_000, 1000, 0), []
    cache = ImageCache(400_000, 1000, 20)
    for number in range(1000):
        read(without, number), read(cache, number), read(cache, max(number - 15, 0), decoded)
    assert len(decoded) < 10 and used(without) < 30_000 and used(cache) <= 400_000 + 4096


@pytest.mark.parametrize('writes', range(4))
@pytest.mark.parametrize('samples', [10, 10**6], ids=['kept', 'ring'])
def test_a_worker_killed_in_mid_write_leaves_no_wrong_image_and_no_lock(writes, samples):
    def die_at_a_write():
        def write(file, data, at):
            if not next(left):
                real(
                    file, bytes(data)[: len(bytes(data)) // 2] if len(bytes(data)) > 99 else b'', at
                )
                os.kill(os.getpid(), signal.SIGKILL)
            return real(file, data, at)

        real, left, os.pwrite = os.pwrite, iter(range(writes, -1, -1)), write
        read(cache, 29)

    cache = ImageCache(20_000, samples, 2)
    for number in range(6):
        read(cache, number)
    (worker := FORK.Process(target=die_at_a_write)).start()
    worker.join(30)
    assert worker.exitcode == -signal.SIGKILL or samples == 10
    for number in (29, *range(6), 29):
        assert np.array_equal(read(cache, number), image(number))


def test_workers_that_overwrite_each_other_never_read_a_wrong_image():
    def work(seed):
        for number in np.random.default_rng(seed).integers(0, 12, 1500).tolist():
            assert np.array_equal(read(cache, number), images[number])

    cache, images = ImageCache(20_000, 10**6, 2), [image(number) for number in range(12)]
    workers = [FORK.Process(target=work, args=(seed,)) for seed in range(3)]
    for worker in workers:
        worker.start()
    for worker in workers:
        worker.join(60)
    assert [worker.exitcode for worker in workers] == [0, 0, 0]


def first_pixel(results):
    results['img'][0, 1] = 0  # A transform may write to its image.
    return int(results['img'][0, 0, 0])


@pytest.mark.parametrize('start', ['fork', 'spawn'])
def test_a_loaders_workers_share_it_and_notice_a_changed_file(tmp_path, start):
    for number in range(2):
        write_image(tmp_path / 'a' / f'{number}.png', np.full((200, 200, 3), 7, np.uint8))
    dataset = ImageFolder(tmp_path, [dict(type='mmbatch.LoadImage'), first_pixel])
    options = dict(num_workers=1, multiprocessing_context=start, persistent_workers=True)
    loader = PlannedLoader(dataset, MultiSourceSampler(dataset, 2), collate_fn=sorted, **options)
    assert list(loader) == [[7, 7]] and used(loader.planned_dataset._cache) >= 2 * 200 * 200 * 3
    write_image(tmp_path / 'a/1.png', np.full((200, 200, 3), 9, np.uint8))
    assert list(loader) == [[7, 9]]
    assert 'memfd:mmbatch-images' in Path('/proc/self/maps').read_text()


def test_a_cap_of_0_turns_it_off():
    loader = PlannedLoader(range(4), MultiSourceSampler(range(4), 2), image_cache_gb=0)
    assert len(list(loader)) == 2 and loader.planned_dataset._cache is None


@pytest.mark.parametrize(
    ('groups', 'files', 'free'),
    [
        ('0::/', {'memory.max': 'max', 'memory.current': '5'}, 8000 * 1024),
        (
            '0::/job/step',
            {
                'job/memory.max': '5000',
                'job/memory.current': '3000',
                'job/memory.stat': 'anon 1\ninactive_file 2000',
                'job/step/memory.max': 'max',
            },
            4000,
        ),
        (
            '4:memory:/docker/x',
            {'memory/memory.limit_in_bytes': '9000', 'memory/memory.usage_in_bytes': '1000'},
            8000,
        ),
    ],
    ids=['no limit', 'a job', 'a container'],
)
def test_two_ranks_share_a_quarter_of_what_is_free_under_any_limit(
    tmp_path, monkeypatch, groups, files, free
):
    written = {f'sys/fs/cgroup/{name}': text for name, text in files.items()}
    written |= {'proc/self/cgroup': groups, 'proc/meminfo': 'MemTotal: 9 kB\nMemAvailable: 8000 kB'}
    for name, text in written.items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(text + '\n')
    monkeypatch.setenv('LOCAL_WORLD_SIZE', '2')
    assert default_cap(tmp_path) == free // 8


@pytest.mark.parametrize('name', ['RLIMIT_AS', 'RLIMIT_FSIZE'])
def test_the_default_cap_fits_under_a_ulimit(name):
    def use_it():
        import resource

        mapped = int(Path('/proc/self/statm').read_text().split()[0]) * os.sysconf('SC_PAGESIZE')
        limit = 10**8 + mapped * (name == 'RLIMIT_AS')
        resource.setrlimit(getattr(resource, name), (limit, limit))
        cache, decoded = ImageCache(default_cap(), 1, 0), []
        read(cache, 0), read(cache, 1), read(cache, 0, decoded)
        assert not decoded

    process = FORK.Process(target=use_it)
    process.start()
    process.join()
    assert process.exitcode == 0
