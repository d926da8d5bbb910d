"""Slow storage.

Samples a second with two workers and no model, when each request takes 20 ms: the host's config
under its own loader, and under `mmbatch train`. The images come through a registered file back end
that sleeps. They are the *large* data of the pipelines' rows, which the cache can't hold. Each
side is timed on 256 samples in the middle of a pass, after 128 that are not timed. Mask R-CNN
then keeps both cores busy, and is as fast as from a local disk.
"""

import multiprocessing
import statistics
import time
import warnings
from itertools import islice

from mmengine.fileio import LocalBackend, register_backend
from torch.utils.data import DataLoader

from benchmarks.bench_pipelines import LARGE, launched, same_samples, taking
from benchmarks.harness import DATA, Figure
from benchmarks.stock_pipelines import laid_out, stock_config

UNTIMED, TIMED, REPEATS, TARGET = 128, 256, 3, 4


class SlowBackend(LocalBackend):
    requests = multiprocessing.Value('q', 0)

    def get(self, filepath):
        with self.requests.get_lock():
            self.requests.value += 1
        time.sleep(0.02)
        return super().get(filepath)


def measure(loader):
    """The samples a second, and the requests for a sample, once a pass is under way."""
    batches = iter(loader)
    taking(batches, UNTIMED // loader.batch_size)()
    start, before = time.perf_counter(), SlowBackend.requests.value
    count = sum(len(batch['inputs']) for batch in islice(batches, TIMED // loader.batch_size))
    return count / (time.perf_counter() - start), (SlowBackend.requests.value - before) / count


def figures(name):
    cfg = stock_config(name)
    cfg.train_dataloader.dataset.pipeline[0].backend_args = dict(backend='slow')
    with launched(cfg, num_workers=2, multiprocessing_context='fork') as (ours, dataset):
        same_samples(ours, exactly=name != 'RTMDet')
        options = dict(num_workers=2, collate_fn=ours.collate_fn, multiprocessing_context='fork')
        peer, rounds = DataLoader(dataset, ours.batch_size, True, **options), []
        for epoch in range(1, REPEATS + 1):
            ours.set_epoch(epoch)
            rounds.append((*measure(peer), *measure(ours)))
    theirs, their_requests, mine, my_requests = map(statistics.median, zip(*rounds, strict=True))
    speeds = f'{theirs:.0f}', f'{mine:.0f} ({mine / theirs:.1f}×)'
    yield Figure(
        f'{name}, samples a second', 'The host', *speeds, f'{TARGET}×', mine >= TARGET * theirs
    )
    requests = f'{their_requests:.1f}', f'{my_requests:.1f}'
    is_met = round(my_requests, 1) <= round(their_requests, 1)
    yield Figure(f'{name}, requests for a sample', 'The host', *requests, 'No more', is_met)


def cases():
    if DATA is None:
        return
    warnings.simplefilter('ignore')
    register_backend('slow', SlowBackend, force=True)
    with laid_out(DATA, LARGE):
        for name in ('HRNet', 'Mask R-CNN', 'RTMDet'):
            yield from figures(name)
