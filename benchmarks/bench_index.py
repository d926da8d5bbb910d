"""The annotation index

CPU time, without imports, on made-up files with polygons: 120,000 images and 860,000 boxes, or
262,000 people for mmpose. `MMBATCH_BENCH_SIZE=0.1` makes them a tenth of that. Each figure is from
one run. A launch trains a narrow RetinaNet on four gloo ranks with two workers each. It also builds
a validation set of 5,000 images, and its metric. Its time is that of all ranks and workers, up to
the first step. Its memory is their PSS once each rank has read every record, less that of a launch
on 64 images.
"""

import gc
import hashlib
import multiprocessing
import os
import socket
import tempfile
import time
import warnings
from importlib import import_module
from importlib.util import find_spec
from pathlib import Path
from pkgutil import resolve_name

from mmengine.hooks import Hook
from mmengine.registry import HOOKS, init_default_scope
from torch import distributed

from benchmarks.coco_files import BOXES, CLASSES, IMAGES, PEOPLE, link_images, write_coco
from benchmarks.harness import Figure
from mmbatch import Sources, compat
from mmbatch.engine.launch.cpu_runner import CpuRunner
from mmbatch.engine.launcher import load_config, train
from mmbatch.loading.indexed_datasets import use_index

SIZE = float(os.environ.get('MMBATCH_BENCH_SIZE', 1))
RANKS, WORKERS = 4, 2
FORK = multiprocessing.get_context('fork')
#: What a launch would otherwise import after it has begun.
MODULES = (
    'mmdet.datasets mmdet.engine mmdet.evaluation mmdet.models mmdet.visualization torch._dynamo '
    'mmbatch.engine.launch.run_checks mmbatch.engine.launch.swaps mmbatch.engine.checkpoint.hook '
    'setuptools matplotlib.backends.backend_agg mmbatch.datasets.formats.coco_schema'
)


def in_processes(count, work):
    """Return ``work(number)`` from each of ``count`` forked processes, which print nothing."""

    def run(number, sender):
        os.dup2(os.open(os.devnull, os.O_WRONLY), 1)
        warnings.simplefilter('ignore')
        sender.send(work(number))

    gc.collect()
    gc.freeze()  # Otherwise each process copies what it has inherited.
    started = []
    try:
        for number in range(count):
            receiver, sender = FORK.Pipe(duplex=False)
            (process := FORK.Process(target=run, args=(number, sender))).start()
            sender.close()
            started.append((process, receiver))
        return [receiver.recv() for _, receiver in started]
    finally:
        for process, _ in started:
            process.join(10)
            process.kill()


def ratio(work, peer_name, peer, ours, unit, target):
    digits = 0 if unit == 'MB' else 2
    told = f'{ours:,.{digits}f} {unit}, {peer / ours:.1f}× less'
    met = peer >= target * ours
    return Figure(work, peer_name, f'{peer:,.{digits}f} {unit}', told, f'{target}× less', met)


def second_build(name, options, is_stored):
    def build(indexed):
        if indexed:
            use_index()
        start = time.process_time()
        dataset = resolve_name(name)(**options)
        return time.process_time() - start, hashlib.sha256(dataset.data_bytes).digest()

    resolve_name(name)
    if not is_stored:
        in_processes(1, lambda _: build(True))
    (peer, wanted), (ours, got) = (in_processes(1, lambda _, i=i: build(i))[0] for i in (0, 1))
    assert got == wanted
    host = name.partition('.')[0]
    return ratio(f"Building {host}'s `CocoDataset` again", host, peer, ours, 's', 20)


def first_read(folder, options):
    """Time ``Sources`` on a file that the index has never seen. Both must give the same boxes."""

    def build(ours):
        os.environ['MMBATCH_CACHE_DIR'] = str(folder / 'unused cache')
        start = time.process_time()
        if ours:
            source = dict(train=folder / 'train.json', images=folder / 'train')
            data = dict(sources=dict(coco=source))
            dataset = Sources(data, task='masks', filter_cfg=options['filter_cfg'])
        else:
            dataset = resolve_name('mmdet.datasets.CocoDataset')(**options)
        seconds = time.process_time() - start
        return seconds, [dataset.get_data_info(i)['instances'] for i in range(0, len(dataset), 997)]

    (peer, wanted), (ours, got) = (in_processes(1, lambda _, i=i: build(i))[0] for i in (0, 1))
    assert got == wanted
    return ratio('`Sources` reading the file for the first time', 'mmdet', peer, ours, 's', 5)


class Measured(Exception):
    """Ends a launch. Its arguments are the seconds, the MB and a hash of the records."""


@HOOKS.register_module()
class MeasureFirstStep(Hook):
    def before_train_iter(self, runner, batch_idx, data_batch=None):
        seconds = time.process_time()
        workers = [Path(f'/proc/{child.pid}') for child in multiprocessing.active_children()]
        for worker in workers:
            ticks = (worker / 'stat').read_text().rpartition(')')[2].split()[11:13]
            seconds += sum(map(int, ticks)) / os.sysconf('SC_CLK_TCK')
        records = hashlib.sha256(runner.train_dataloader.dataset.data_bytes).digest()
        distributed.barrier()
        kilobytes = sum(
            int((process / 'smaps_rollup').read_text().partition('\nPss:')[2].split()[0])
            for process in (Path('/proc/self'), *workers)
        )
        distributed.barrier()
        raise Measured(seconds, kilobytes * 1024 / 1e6, records)


def detection_data(folder, split):
    files = dict(data_root=f'{folder}/', ann_file=f'{split}.json', data_prefix=dict(img=split))
    return dict(metainfo=dict(classes=CLASSES), **files)


def config(folder):
    options = {
        'model.backbone': dict(depth=18, base_channels=8, init_cfg=None),
        'model.neck': dict(in_channels=[8, 16, 32, 64], out_channels=8),
        'model.bbox_head': dict(in_channels=8, feat_channels=8),
        'val_evaluator.ann_file': str(folder / 'val.json'),
        'env_cfg.dist_cfg.backend': 'gloo',
        'launcher': 'pytorch',
        'work_dir': str(folder / 'work'),
        'randomness': dict(seed=0),
    }
    for split in ('train', 'val'):
        options[f'{split}_dataloader.dataset'] = detection_data(folder, split)
        options[f'{split}_dataloader.num_workers'] = WORKERS
    return load_config('mmdet::retinanet/retinanet_r50_fpn_1x_coco.py', options)


def launch(folder, ours):
    """Return the seconds, the MB and the hashes of the records, of all ranks together."""
    with socket.socket() as probe:
        probe.bind(('127.0.0.1', 0))
        address = dict(MASTER_ADDR='127.0.0.1', MASTER_PORT=str(probe.getsockname()[1]))

    def rank(number):
        os.environ.update(address, RANK=str(number), LOCAL_RANK=str(number))
        os.environ.update(WORLD_SIZE=str(RANKS), LOCAL_WORLD_SIZE=str(RANKS))
        multiprocessing.set_start_method('fork', force=True)
        distributed.init_process_group('gloo')  # MMEngine's own call needs an accelerator.
        cfg = config(folder)
        cfg.custom_hooks = [dict(type='MeasureFirstStep')]
        try:
            if ours:
                train(cfg)
            else:
                object.__setattr__(cfg, '_format_python_code', True)  # As the host reads it.
                CpuRunner.from_cfg(cfg).train()
        except Measured as result:
            return result.args

    seconds, megabytes, records = zip(*in_processes(RANKS, rank), strict=True)
    return sum(seconds), sum(megabytes), set(records)


def write_detection(folder, images):
    for split, count in (('train', images), ('val', max(images // 24, 8))):
        link_images(folder / split, count)
        write_coco(folder / f'{split}.json', count, count * BOXES // IMAGES)
    return folder


def launches(root):
    # The parent must not hold the memory of writing the files, or each launch would inherit it.
    small, large = (
        in_processes(1, lambda _, n=images: write_detection(root / str(n), n))[0]
        for images in (64, int(IMAGES * SIZE))
    )
    host_base, our_base = (launch(small, ours)[1] for ours in (False, True))
    host, first, later = (launch(large, ours) for ours in (False, True, True))
    assert host[2] == first[2] == later[2]
    work = f'From launch to the first step on {RANKS} ranks'
    yield ratio(f'{work}, in the first run', 'mmdet', host[0], first[0], 's', 3)
    yield ratio(f'{work}, in later runs', 'mmdet', host[0], later[0], 's', 20)
    for name, ours in (('the first run', first), ('later runs', later)):
        work = f'Memory for annotations on {RANKS} ranks, in {name}'
        yield ratio(work, 'mmdet', host[1] - host_base, ours[1] - our_base, 'MB', 10)
    options = dict(config(large).train_dataloader.dataset, pipeline=[])
    yield second_build(f'mmdet.datasets.{options.pop("type")}', options, is_stored=True)
    yield first_read(large, options)


def cases():
    compat.apply()
    with tempfile.TemporaryDirectory() as name:
        root = Path(name)
        os.environ.pop('MMBATCH_INDEX', None)
        if find_spec('mmdet'):
            for module in MODULES.split():
                import_module(module)
            init_default_scope('mmdet')
            yield from launches(root)
        if find_spec('mmpose'):
            file = write_coco(root / 'people.json', int(IMAGES * SIZE), int(PEOPLE * SIZE), True)
            yield second_build('mmpose.datasets.CocoDataset', dict(ann_file=str(file)), False)
