"""Pipelines in workers.

Wall time for a sample, over epochs of 384 samples, with no model. Memory is what the workers own
after an epoch of load, flip and pack on annotated thumbnails, with the cache off and no batch sent
back.
"""

import re
import warnings
from pathlib import Path

import torch
from mmengine.dataset import pseudo_collate
from torch.utils.data import DataLoader, RandomSampler

from benchmarks.bench_pipelines import LARGE, SMALL, launched, redrawn, same_counts, taking
from benchmarks.harness import DATA, Case, Figure
from benchmarks.stock_pipelines import endless, laid_out, stock_config


def worker_case(data, recent):
    cfg, workers = stock_config('RTMO'), dict(num_workers=2, persistent_workers=True)
    cfg.train_cfg.recent_partners = recent
    sampler = dict(_delete_=True, type='mmbatch.MultiSourceSampler', epoch_size=384)
    cfg.merge_from_dict({'train_dataloader.sampler': sampler})
    with launched(cfg, **workers) as (ours, dataset):
        draws = RandomSampler(dataset, num_samples=384)
        peer = DataLoader(dataset, 32, sampler=draws, collate_fn=pseudo_collate, **workers)
        peer, mine = (taking(endless(loader), 12) for loader in (peer, ours))
        mine(), mine()
        work = f'RTMO, two workers, {data}' + ', recent partners' * recent
        yield Case(
            work, 'The host', peer, mine, same_counts, 4, threaded=False, repeats=3, count=384
        )


def memory_figure():
    def owned_mb(loader):
        before = set(torch.multiprocessing.active_children())
        assert sum(loader) >= 100_000
        workers = set(torch.multiprocessing.active_children()) - before
        maps = ''.join(Path(f'/proc/{one.pid}/smaps_rollup').read_text() for one in workers)
        loader._iterator = None
        return sum(map(int, re.findall(r'Private_\w+: +(\d+)', maps))) / 1024

    cfg, workers = stock_config('YOLOX'), dict(num_workers=8, persistent_workers=True)
    dataset = cfg.train_dataloader.dataset = cfg.train_dataloader.dataset.dataset
    dataset.pipeline += [dict(type='RandomFlip', prob=0.5), dict(type='PackDetInputs')]
    cfg.train_cfg.image_cache_gb, cfg.custom_hooks = 0, []
    with launched(cfg, batch_size=64, **workers) as (ours, dataset):
        options = dict(collate_fn=len, worker_init_fn=ours.worker_init_fn, **workers)
        peer = owned_mb(DataLoader(dataset, 64, True, **options))
        ours.collate_fn = len
        mine = owned_mb(ours)
    work = 'Memory of 8 workers, 100,000 images'
    return Figure(work, 'The host', f'{peer:,.0f} MB', f'{mine:,.0f} MB', 'No more', mine <= peer)


def cases():
    if DATA is None:
        return
    warnings.simplefilter('ignore')
    for data, copies, recent in (('small data', SMALL, False), ('large data', LARGE, True)):
        with laid_out(DATA, copies):
            yield from worker_case(data, recent)
    with redrawn((32, 32)) as photos, laid_out(DATA, 1900, photos):
        yield memory_figure()
