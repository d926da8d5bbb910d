"""Pipelines.

CPU time for a sample, from the file to the batch, with no workers: the host's config under its own
loader, and under `mmbatch train`. The configs are as shipped. The images are COCO's,
linked under many names. The cache is capped at 1 GB, which holds the 530 files of *small* data but
not the 5,300 of *large* data.

The second table splits mmbatch's ms into decoding, OpenCV's other calls, and the rest. The first
two are the floor. The rest is copying, and the host's own code for draws and annotations, which
keeps the samples the same.
"""

import contextlib
import cProfile
import io
import os
import pstats
import tempfile
import time
import warnings
from contextlib import contextmanager
from itertools import islice
from pathlib import Path

import cv2
from torch.nn.functional import avg_pool2d
from torch.utils.data import DataLoader

from benchmarks.harness import DATA, Case, Figure
from benchmarks.stock_pipelines import endless, laid_out, stock_config
from mmbatch import PlannedLoader
from mmbatch.report.dry_run import dry_run

SMALL, LARGE = 10, 100
IN_PROCESS = dict(num_workers=0, persistent_workers=False, pin_memory=False)
MOSAICS = ('YOLOX-Pose', 'RTMO', 'YOLOX')


@contextmanager
def launched(cfg, **loader):
    """The loader of ``mmbatch train``, and the dataset as the host built it."""
    cfg.train_dataloader.update({**IN_PROCESS, **loader})
    cfg.train_cfg.setdefault('image_cache_gb', 1)
    with contextlib.ExitStack() as stack:
        with contextlib.redirect_stdout(io.StringIO()):
            run = stack.enter_context(dry_run(cfg))
            next(run.spans())
        ours = run.loop.dataloader
        ours.in_train_loop = False
        yield ours, ours.dataset


def same_samples(ours, exactly):
    """Before any timing, as the two timed loaders draw different samples."""
    own = dict(collate_fn=ours.collate_fn, swap=False, image_cache_gb=0)
    stock = PlannedLoader(ours.dataset, ours.sampler.on_rank(0), **own)
    ours.in_train_loop = True
    first = [next(iter(loader))['inputs'] for loader in (stock, ours)]
    ours.in_train_loop = False
    for theirs, mine in zip(*first, strict=True):
        gap = avg_pool2d(theirs.float(), 4) - avg_pool2d(mine.float(), 4)
        assert not exactly or gap.abs().mean() < 2


def same_counts(peer, mine):
    assert peer == mine


def taking(batches, count):
    return lambda: sum(len(batch['inputs']) for batch in islice(batches, count))


def floor(case):
    """How much of mmbatch's time in ``case`` goes to decoding, and to OpenCV's other calls."""

    def ms(call):
        start = time.process_time()
        call()
        return (time.process_time() - start) * 1000 / case.count

    profile, peer, ours, rounds = cProfile.Profile(time.process_time), 0, 0, 5
    for _ in range(rounds):
        peer, ours = peer + ms(case.peer) / rounds, ours + ms(case.ours) / rounds
        profile.runcall(case.ours)
    own = {
        name.strip('<>'): seconds * 1000 / rounds / case.count
        for (_, _, name), (_, _, seconds, *_) in pstats.Stats(profile).stats.items()
    }
    least, decoding = sum(own[name] for name in own.keys() & dir(cv2)), own.get('imdecode', 0)
    split = f'{decoding:.1f} + {least - decoding:.1f} + {ours - least:.1f}'
    return Figure(case.work, '', f'{peer:.1f}', split)


def stock_case(name, data, target, samples=64, warm=0, recent=False, **loader):
    cfg = stock_config(name)
    cfg.train_cfg.recent_partners = recent
    with launched(cfg, **loader) as (ours, dataset):
        size = ours.batch_size
        same_samples(ours, exactly=not recent and not name.startswith('RTMDet'))
        peer = DataLoader(dataset, size, True, collate_fn=ours.collate_fn, drop_last=True)
        peer, mine, count = endless(peer), endless(ours), -(-samples // size)
        taking(mine, len(ours) if warm is None else warm // size)()
        case = Case(
            f'{name}, {data}' + ', recent partners' * recent,
            'The host',
            taking(peer, count),
            taking(mine, count),
            same_counts,
            target,
            threaded=False,
            count=count * size,
            clock=time.process_time,
        )
        yield case
        if name in ('RTMO', 'RTMDet', 'Mask R-CNN') and data.endswith('data'):
            yield floor(case)


@contextmanager
def redrawn(size=None, suffix='.jpg'):
    """The photos under their own names, at another size or in another format."""
    with tempfile.TemporaryDirectory() as folder:
        for path in (DATA / 'coco-pose-mini/train2017').iterdir():
            image = cv2.imread(str(path))
            image = cv2.resize(image, size) if size else image
            cv2.imencode(suffix, image)[1].tofile(os.path.join(folder, path.name))
        yield Path(folder)


def cases():
    if DATA is None:
        return
    warnings.simplefilter('ignore')
    with laid_out(DATA, LARGE):
        for name in MOSAICS:
            yield from stock_case(name, 'large data', 2)
            yield from stock_case(name, 'large data', 4.2, warm=768, recent=True)
        yield from stock_case('RTMDet', 'large data', 3, warm=768)
        yield from stock_case('RTMO-m', 'large data, batches of 8', 2, batch_size=8)
        yield from stock_case('RTMDet-m', 'large data, batches of 8', 3, warm=768, batch_size=8)
        for name in ('RTMPose', 'HRNet'):
            yield from stock_case(name, 'large data', 1.2, 128)
    with laid_out(DATA, SMALL):
        for name in MOSAICS:
            yield from stock_case(name, 'small data', 5.8, warm=None)
        yield from stock_case('RTMPose', 'small data', 2.5, 128, None)
        for name in ('HRNet', 'Mask R-CNN', 'ResNet-50'):
            yield from stock_case(name, 'small data', 3, 128, None)
        yield from stock_case('RTMO', 'small data, batches of 2', 2, warm=None, batch_size=2)
    with laid_out(DATA, 2, crowd=10):
        yield from stock_case('RTMO', 'small data, ten times the people', 2, warm=None)
    with redrawn(suffix='.png') as photos, laid_out(DATA, LARGE, photos):
        yield from stock_case('ResNet-50', 'large data, PNGs', 1)
    with redrawn((4000, 3000)) as photos, laid_out(DATA, LARGE, photos):
        yield from stock_case('YOLOX', 'large data, 12 megapixels', 1, 4, batch_size=4)
