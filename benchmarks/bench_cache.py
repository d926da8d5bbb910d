"""The image cache.

CPU time for a sample, from the file to the batch, once the cache has filled. In the rows on four
gloo ranks, all ranks load at the same time and rank 0 is timed. Each rank gives 0.15 GB, so the
machine's cache holds the 530 COCO photos (0.44 GB decoded) once, but no rank's share does. The
`ImageFolder` rows run torchvision's `RandomResizedCrop`, `RandomHorizontalFlip` and `PILToTensor`.
Both sides run the same transforms, so the gain is only the decoding, and grows with the photo.
"""

import io
import multiprocessing
import tempfile
import time
import warnings
from contextlib import ExitStack, contextmanager, redirect_stdout
from itertools import islice
from pathlib import Path

import numpy as np
from torch import distributed
from torch.utils.data import DataLoader
from torchvision.datasets import ImageFolder
from torchvision.transforms import v2

from benchmarks.bench_pipelines import IN_PROCESS, SMALL, same_counts, same_samples, taking
from benchmarks.harness import DATA, Case
from benchmarks.stock_pipelines import endless, laid_out, stock_config
from mmbatch import MultiSourceSampler, PlannedLoader, read_image
from mmbatch.report.dry_run import dry_run

RANKS, SAMPLES = 4, 32
TIMING = dict(threaded=False, clock=time.process_time)


@contextmanager
def both_sides(name, rank, store):
    """Join the ranks and fill the cache. Yields the calls that load the host's samples and ours."""
    distributed.init_process_group('gloo', f'file://{store}', world_size=RANKS, rank=rank)
    cfg = stock_config(name)
    cfg.train_dataloader.update(IN_PROCESS)
    cfg.train_cfg.image_cache_gb = 0.15
    with ExitStack() as stack:
        stack.callback(distributed.destroy_process_group)
        with redirect_stdout(io.StringIO()):
            run = stack.enter_context(dry_run(cfg, RANKS, rank=rank))
            next(run.spans())
        ours = run.loop.dataloader
        if rank == 0:
            same_samples(ours, exactly=True)
        ours.in_train_loop, size = False, ours.batch_size
        peer = DataLoader(ours.dataset, size, True, collate_fn=ours.collate_fn, drop_last=True)
        mine = endless(ours)
        taking(mine, len(ours))()
        distributed.barrier()
        yield [taking(batches, SAMPLES // size) for batches in (endless(peer), mine)]


def follow_rank_0(name, rank, store):
    with both_sides(name, rank, store) as sides:
        while (side := agreed(None)) is not None:
            sides[side]()


def agreed(value):
    distributed.broadcast_object_list(shared := [value])
    return shared[0]


def ranks_case(name):
    with tempfile.TemporaryDirectory() as folder:
        fork, store = multiprocessing.get_context('fork'), f'{folder}/store'
        others = [
            fork.Process(target=follow_rank_0, args=(name, rank, store), daemon=True)
            for rank in range(1, RANKS)
        ]
        for process in others:
            process.start()
        with both_sides(name, 0, store) as sides:
            peer, ours = (lambda side=side: sides[agreed(side)]() for side in range(2))
            work = f'{name} on {RANKS} ranks, data that fits once'
            yield Case(work, 'The host', peer, ours, same_counts, 5, count=SAMPLES, **TIMING)
            agreed(None)
        for process in others:
            process.join()


def image_folder_case(work, folder, side):
    crop = v2.Compose([v2.RandomResizedCrop(side), v2.RandomHorizontalFlip(), v2.PILToTensor()])
    stock, cached = ImageFolder(folder, crop), ImageFolder(folder, crop, loader=read_image)
    path = stock.samples[0][0]
    assert np.abs(np.asarray(stock.loader(path), int) - np.asarray(read_image(path))).max() <= 2
    ours = PlannedLoader(cached, MultiSourceSampler(cached, 24, seed=0))
    sum(1 for _ in ours)
    peer, mine = (
        lambda batches=batches: sum(len(labels) for _, labels in islice(batches, 10))
        for batches in (endless(DataLoader(stock, 24, True, drop_last=True)), endless(ours))
    )
    return Case(work, '`DataLoader`', peer, mine, same_counts, 2, count=240, **TIMING)


def cases():
    if DATA is None:
        return
    warnings.simplefilter('ignore')
    work = "torchvision's `ImageFolder` with `read_image`: {}"
    yield image_folder_case(work.format('ImageNet photos to 224'), DATA / 'imagenet-samples', 224)
    with tempfile.TemporaryDirectory() as folder:
        Path(folder, 'person').symlink_to(DATA.resolve() / 'coco-pose-mini/train2017')
        yield image_folder_case(work.format('COCO photos to 224'), folder, 224)
    yield image_folder_case(work.format('144-pixel photos to 128'), DATA / 'flowers/val', 128)
    with laid_out(DATA, SMALL):
        for name in ('RTMO', 'YOLOX'):
            yield from ranks_case(name)
