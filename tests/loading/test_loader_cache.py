"""The cache as a user's loaders open, share and free it."""

import gc
import json
import multiprocessing
import os
import re
import signal
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pytest
import torch
from mmengine.hooks import Hook
from mmengine.model import BaseModel
from mmengine.runner import Runner
from torch import distributed
from torch.utils.data import DataLoader

import mmbatch
from mmbatch import ImageFolder, MultiSourceSampler, PlannedLoader
from mmbatch.storage.memory_file import MemoryFile, is_supported
from tests.harness.caches import cache_files, fake_system
from tests.harness.in_process import log_of
from tests.harness.processes import environment
from tests.harness.token_runs import write_image
from tests.harness.toys import Items

pytestmark = pytest.mark.skipif(not is_supported(), reason='the cache needs Linux')
FORK = multiprocessing.get_context('fork')
GB, SIDE, IMAGES = 10**9, 200, 24
IMAGE_BYTES = SIDE * SIDE * 3


class Greys:
    """Gives the value of each file's pixels, which is the file's number."""

    def __init__(self, folder, length=IMAGES):
        self.folder, self.length = folder, length

    def __len__(self):
        return self.length

    def __getitem__(self, index):
        pixels = np.asarray(mmbatch.read_image(self.folder / f'{index}.png'))
        assert (pixels == index).all()
        return index


@pytest.fixture(scope='module')
def greys(tmp_path_factory):
    folder = tmp_path_factory.mktemp('greys')
    for number in range(IMAGES):
        write_image(folder / f'{number}.png', np.full((SIDE, SIDE, 3), number, np.uint8))
    return Greys(folder)


@pytest.fixture
def held():
    """Returns the number of images in the caches that processes have opened during the test."""

    def images(*pids):
        files = {name: size for pid in ('self', *pids) for name, size in cache_files(pid).items()}
        return sum(size // (IMAGE_BYTES + 64) for name, size in files.items() if name not in before)

    before = cache_files()
    return images


def loader_of(dataset, **options):
    return PlannedLoader(dataset, MultiSourceSampler(dataset, 2, seed=0), **options)


def hit_rate(loader, epoch):
    loader.image_cache.take_hit_rate()
    loader.set_epoch(epoch)
    assert len(list(loader)) == len(loader)
    return loader.image_cache.take_hit_rate()


def first_pixel(results):
    results['img'][0, 1] = 0  # A transform may write to its image.
    return int(results['img'][0, 0, 0])


@pytest.mark.parametrize('start', ['fork', 'spawn'])
def test_a_loaders_workers_share_it_and_notice_a_changed_file(tmp_path, start, held):
    for number in range(2):
        write_image(tmp_path / 'a' / f'{number}.png', np.full((SIDE, SIDE, 3), 7, np.uint8))
    dataset = ImageFolder(tmp_path, [dict(type='mmbatch.LoadImage'), first_pixel])
    options = dict(num_workers=1, multiprocessing_context=start, persistent_workers=True)
    loader = loader_of(dataset, collate_fn=sorted, **options)
    assert list(loader) == [[7, 7]] and held() == 2
    write_image(tmp_path / 'a/1.png', np.full((SIDE, SIDE, 3), 9, np.uint8))
    assert list(loader) == [[7, 9]] and loader.image_cache.take_hit_rate() == 1 / 4


def test_a_cap_of_0_turns_it_off(greys, held):
    loader = loader_of(greys, image_cache_gb=0)
    assert hit_rate(loader, 0) is None and not held()


def test_images_that_fit_are_kept_although_each_has_many_samples(greys, held):
    paths = [str(greys.folder / f'{number // 20}.png') for number in range(200)]
    pipeline = [mmbatch.LoadImage(), first_pixel]
    people = Items(len(paths), fields=dict(img_path=paths), pipeline=pipeline)
    loader = loader_of(people, image_cache_gb=12 * IMAGE_BYTES / GB)
    assert hit_rate(loader, 0) > 0.9 and held() == 10


def test_two_threads_read_one_loader_that_has_no_workers(greys):
    loader = loader_of(greys)
    loader.in_train_loop = True  # Each pass is then a whole epoch.
    with ThreadPoolExecutor(2) as pool:
        assert list(pool.map(lambda _: len(list(loader)), range(2))) == [IMAGES // 2] * 2
    loader.in_train_loop = False
    assert hit_rate(loader, 1) == 1


def test_it_is_freed_with_its_loader_beside_another_loaders_persistent_workers(greys, held):
    gc.disable()
    try:
        loader = loader_of(greys)
        assert hit_rate(loader, 0) == 0 and held() == IMAGES
        validation = DataLoader(greys, 8, num_workers=1, persistent_workers=True)
        assert len(list(validation)) == 3
        wrapper = loader.planned_dataset
        del loader
        assert held(*(child.pid for child in multiprocessing.active_children())) == 0
        assert wrapper[3] == 3
    finally:
        gc.enable()


SLURM = dict(SLURM_STEP_TASKS_PER_NODE='8(x2),4', SLURM_NODEID='1')
CONTAINER_V2 = {
    'memory.max': 200 * GB,
    'memory.current': 195 * GB,
    'memory.stat': f'anon 1\nshmem {GB}\ninactive_file {GB}\nactive_file {184 * GB}',
}
CONTAINER_V1 = {
    'memory/memory.limit_in_bytes': 200 * GB,
    'memory/memory.usage_in_bytes': 195 * GB,
    'memory/memory.stat': f'active_file 5\ntotal_active_file {185 * GB}',
}
JOB = {'job/memory.max': 90 * GB, 'job/memory.current': 10 * GB, 'job/step/memory.max': 'max'}


@pytest.mark.parametrize(
    ('groups', 'files', 'variables', 'share_gb'),
    [
        ('0::/', {'memory.max': 'max'}, {}, 256),
        ('4:memory:/', {'memory/memory.limit_in_bytes': 2**63 - 4096}, {}, 256),
        ('0::/', CONTAINER_V2, dict(LOCAL_WORLD_SIZE='8'), 95 / 8),
        ('4:memory:/docker/x', CONTAINER_V1, dict(OMPI_COMM_WORLD_LOCAL_SIZE='8'), 95 / 8),
        ('0::/', {'memory.max': 'max', 'memory.high': 8 * GB}, {}, 4),
        ('0::/job/step', JOB, SLURM, 5),
        ('0::/job/step', JOB, SLURM | dict(SLURM_NODEID='2'), 10),
        ('0::/job/step', JOB, dict(SLURM_STEP_TASKS_PER_NODE='1(x2)', LOCAL_WORLD_SIZE='8'), 5),
        ('0::/', {}, SLURM | dict(SLURM_MEM_PER_NODE='16384'), 2**30 / GB),
        ('0::/', {}, dict(SLURM_MEM_PER_CPU='512', SLURM_CPUS_ON_NODE='4'), 2**30 / GB),
        ('0::/', {}, dict(SLURM_MEM_PER_NODE='0'), 256),
    ],
)
def test_a_machines_ranks_share_half_of_what_is_free_under_any_limit(
    tmp_path, monkeypatch, greys, groups, files, variables, share_gb
):
    fake_system(monkeypatch, tmp_path, 500 * 10**6, 10**9, groups, files)
    monkeypatch.setattr(os, 'environ', variables)
    loader = loader_of(greys)
    next(iter(loader))
    assert loader.image_cache.share == pytest.approx(share_gb * GB)


def test_a_cap_above_the_containers_limit_is_lowered_with_a_warning(tmp_path, monkeypatch, greys):
    fake_system(monkeypatch, tmp_path, 10**8, 10**8, files={'memory.max': 8 * GB})
    loader = loader_of(greys, image_cache_gb=100)
    with pytest.warns(UserWarning, match=r'image_cache_gb=100 is more than the 8\.00 GB'):
        assert [hit_rate(loader, epoch) for epoch in range(2)] == [0, 1]


@pytest.mark.filterwarnings('ignore:image_cache_gb=100')
@pytest.mark.parametrize('gigabytes', [None, 100])
@pytest.mark.parametrize('name', ['RLIMIT_AS', 'RLIMIT_FSIZE'])
def test_it_fits_under_a_ulimit(greys, name, gigabytes):
    def use_it():
        import resource

        loader = loader_of(greys, image_cache_gb=gigabytes)
        mapped = int(Path('/proc/self/statm').read_text().split()[0]) * os.sysconf('SC_PAGESIZE')
        limit = 4 * 10**8 + mapped * (name == 'RLIMIT_AS')
        resource.setrlimit(getattr(resource, name), (limit, limit))
        assert [hit_rate(loader, epoch) for epoch in range(2)] == [0, 1]

    (process := FORK.Process(target=use_it)).start()
    process.join()
    assert process.exitcode == 0


def on_ranks(work, ranks=2, statuses=None):
    """Run ``work(rank, join)`` in each rank's process. ``join()`` opens the process group."""

    def run(rank):
        def join():
            distributed.init_process_group('gloo', rank=rank, world_size=ranks)

        os.environ.update(variables)
        work(rank, join)

    variables = environment()
    processes = [FORK.Process(target=run, args=(rank,)) for rank in range(ranks)]
    for process in processes:
        process.start()
    for process in processes:
        process.join(60)
        process.kill()
    assert [process.exitcode for process in processes] == (statuses or [0] * ranks)


@pytest.mark.parametrize('workers', [0, 1])
def test_ranks_pool_their_shares_although_one_looked_before_the_group_existed(greys, workers):
    def work(rank, join):
        options = dict(num_workers=workers, persistent_workers=bool(workers))
        loader = loader_of(greys, image_cache_gb=0.4 * IMAGES * IMAGE_BYTES / GB, **options)
        if rank == 1:
            next(iter(loader))
        join()
        hit_rate(loader, 0)
        distributed.barrier()
        assert hit_rate(loader, 1) == hit_rate(loader, 2) == 1
        assert 'shared by 3 ranks' in loader.image_cache.describe()
        distributed.barrier()

    on_ranks(work, 3)


def test_ranks_that_cannot_reach_each_other_use_their_own_shares(greys, held):
    def work(rank, join):
        MemoryFile.open = lambda *address: None  # As between two containers.
        join()
        loader = loader_of(greys, image_cache_gb=10.5 * IMAGE_BYTES / GB)
        assert hit_rate(loader, 0) == 0
        distributed.barrier()
        assert 0 < hit_rate(loader, 1) < 1 and held() <= 11
        assert 'shared' not in loader.image_cache.describe()
        distributed.barrier()

    on_ranks(work)


def test_one_rank_may_load_alone_and_rebuild_its_loader(greys):
    def work(rank, join):
        join()
        loader = loader_of(greys)
        if rank == 0:
            assert hit_rate(loader, 0) == 0
            assert hit_rate(loader_of(Greys(greys.folder, 8)), 0) == 0  # Other data.
        distributed.barrier()
        if rank == 1:
            assert hit_rate(loader, 0) == 0
        distributed.barrier()
        if rank == 0:  # The rank that made the cache lets go of it, and finds it at the other rank.
            del loader
            assert hit_rate(loader_of(greys), 1) == 1
        distributed.barrier()

    on_ranks(work)


@pytest.mark.parametrize('has_joined', [True, False])
def test_a_rank_goes_on_when_the_other_is_killed_while_it_holds_the_lock(greys, has_joined):
    def work(rank, join):
        join()
        loader = loader_of(greys)
        if rank == 0 or has_joined:
            next(iter(loader))
        distributed.barrier()
        if rank == 0:  # It also serves the process group's store.
            with loader.image_cache.cache.kept.file.locked():
                distributed.barrier()
                os.kill(os.getpid(), signal.SIGKILL)
        with pytest.raises(RuntimeError):
            distributed.barrier(), distributed.barrier()
        hit_rate(loader, 0)
        assert hit_rate(loader, 0) == 1
        os._exit(0)

    on_ranks(work, statuses=[-signal.SIGKILL, 0])


@pytest.mark.parametrize('victim', ['rank', 'worker'])
def test_no_process_holds_the_cache_after_a_rank_or_a_worker_is_killed(greys, victim):
    def rank():
        # A batch overfills the pipe, so that each worker is in the middle of sending one.
        loader = loader_of(greys, num_workers=2, collate_fn=lambda _: bytes(10**6))
        batches = iter(loader)
        next(batches)
        workers[:] = [child.pid for child in multiprocessing.active_children()]
        assert all(map(cache_files, workers))
        os.kill(os.getpid() if victim == 'rank' else workers[0], signal.SIGKILL)
        list(batches)

    workers = FORK.Array('i', 2, lock=False)
    (process := FORK.Process(target=rank)).start()
    deadline = time.monotonic() + 30
    while (process.is_alive() or any(map(cache_files, workers))) and time.monotonic() < deadline:
        time.sleep(0.1)
    left = [pid for pid in (process.pid, *workers) if cache_files(pid)]
    for pid in left:
        os.kill(pid, signal.SIGKILL)
    assert not left and process.exitcode == (-signal.SIGKILL if victim == 'rank' else 1)


class Mean(BaseModel):
    def __init__(self):
        super().__init__()
        self.weight = torch.nn.Parameter(torch.ones(()))

    def forward(self, *inputs, mode):
        return {'loss': self.weight * sum(inputs)}


@pytest.mark.parametrize(('length', 'rates'), [(IMAGES, [0, 1, 1]), (12, [0, 0, 1])])
def test_a_hook_that_replaces_the_loader_leaves_one_cache(tmp_path, greys, held, length, rates):
    class Switch(Hook):
        def before_train_epoch(self, runner):
            if runner.epoch == 1:
                replaced.append(runner.train_dataloader)
                runner.train_loop.dataloader = Runner.build_dataloader(config(length))

        def after_train_epoch(self, runner):
            list(validation)
            images.append(held(*(child.pid for child in multiprocessing.active_children())))

    def config(length):
        options = dict(num_workers=1, persistent_workers=True, sampler=dict(type='DefaultSampler'))
        return dict(dataset=Greys(greys.folder, length), batch_size=4, **options)

    replaced, images = [], []
    validation = DataLoader(greys, 8, num_workers=1, persistent_workers=True)
    runner = Runner(
        Mean(),
        str(tmp_path),
        config(IMAGES),
        train_cfg=dict(type=mmbatch.EpochBasedTrainLoop, max_epochs=3, image_cache_gb=2),
        optim_wrapper=dict(optimizer=dict(type='SGD', lr=0.1)),
        default_hooks=dict(checkpoint=None),
        custom_hooks=[Switch()],
        visualizer=dict(
            type='Visualizer', name=tmp_path.name, vis_backends=[dict(type='LocalVisBackend')]
        ),
    )
    runner.train()
    assert images == [IMAGES, length, length]
    assert re.findall('The image cache holds up to (.*) GB', log_of(runner)) == ['2.00']
    lines = Path(runner.log_dir, 'vis_data', 'scalars.json').read_text().splitlines()
    assert [json.loads(line)['cache_hit_rate'] for line in lines] == rates
