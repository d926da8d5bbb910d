"""Checking the data

CPU time over all threads, from the config to the result, without imports. Decoding is `cv2.imread`.
Each run starts with an empty annotation index. NumPy's BLAS threads spin between the searches for
copies, which can add half to the CPU time, but less to the wall time. The checks before the first
step read a made-up file as large as COCO's training keypoints.
"""

import io
import json
import os
import tempfile
import time
from contextlib import redirect_stderr, redirect_stdout
from importlib.util import find_spec
from pathlib import Path
from unittest.mock import patch

import cv2
import numpy as np
from mmengine.config import Config
from mmengine.registry import DATASETS, DefaultScope

from benchmarks.harness import DATA, Figure, peak_growth
from mmbatch import compat
from mmbatch.datasets.checks.annotations import check_datasets
from mmbatch.report.check.result import check

MOST_COST, PHOTOS = 1.3, 3000


def timed(work):
    """Return the CPU time and the result of a first run, which finds the cache folder empty."""
    with (
        tempfile.TemporaryDirectory() as cache,
        patch.dict(os.environ, MMBATCH_CACHE_DIR=cache),
        redirect_stdout(io.StringIO()),
        redirect_stderr(io.StringIO()),
    ):
        start = time.process_time()
        result = work()
        return time.process_time() - start, result


def linked_photos(folder, split, count):
    """A dataset of ``count`` links to the split's real photos, each with its annotations."""
    real = DATA / 'coco-pose-mini'
    coco = json.loads((real / f'annotations/person_keypoints_{split}2017.json').read_text())
    (folder / split).mkdir(parents=True)
    images, annotations = [], []
    for number in range(count):
        image = coco['images'][number % len(coco['images'])]
        (folder / split / f'{number}.jpg').symlink_to(real / f'{split}2017' / image['file_name'])
        images.append({**image, 'id': number, 'file_name': f'{number}.jpg'})
        own = [each for each in coco['annotations'] if each['image_id'] == image['id']]
        annotations += [
            {**each, 'image_id': number, 'id': 100 * number + n} for n, each in enumerate(own)
        ]
    (folder / f'{split}.json').write_text(
        json.dumps({**coco, 'images': images, 'annotations': annotations})
    )
    files = dict(data_root=str(folder), ann_file=f'{split}.json', data_prefix=dict(img=split))
    return dict(dataset=dict(type='CocoDataset', data_mode='bottomup', **files))


def pose_config(folder, count):
    loaders = {
        'train_dataloader': linked_photos(folder, 'train', count * 19 // 20),
        'val_dataloader': linked_photos(folder, 'val', count // 20),
    }
    return Config({'default_scope': 'mmpose', **loaders})


def folder_config(folder, count, photos):
    for number in range(count):
        link = folder / ('train' if number % 20 else 'val') / str(number % 7) / f'{number}.jpg'
        link.parent.mkdir(parents=True, exist_ok=True)
        link.symlink_to(photos[number % len(photos)])
    dataset = dict(type='mmbatch.ImageFolder', data_root=str(folder))
    return Config(
        {f'{s}_dataloader': dict(dataset=dict(data_prefix=s, **dataset)) for s in ('train', 'val')}
    )


def cost(work, cfg, folder):
    files = [str(path) for path in folder.rglob('*.jpg')]
    decoding, checking = [], []
    for _ in range(2):
        decoding.append(timed(lambda: all(cv2.imread(file) is not None for file in files))[0])
        seconds, result = timed(lambda: check(cfg).describe())
        assert sum(source['images'] for source in result['sources']) == len(files)
        checking.append(seconds)
    peer, ours = min(decoding), min(checking)
    told = f'{ours:.1f} s, {ours / peer:.2f}×'
    return Figure(
        work, 'Decoding', f'{peer:.1f} s', told, f'{MOST_COST}×', ours <= MOST_COST * peer
    )


def memory(work, configs):
    small, large = (
        peak_growth(lambda cfg=cfg: lambda: timed(lambda: check(cfg))) for cfg in configs
    )
    return Figure(
        work,
        'A tenth of them',
        f'{small:.0f} MB',
        f'{large:.0f} MB',
        'Within 1.25×',
        large <= 1.25 * small,
    )


def beside_the_host(work, cfg):
    def build():
        with DefaultScope.overwrite_default_scope(cfg.default_scope):
            return [DATASETS.build(cfg[f'{s}_dataloader'].dataset) for s in ('train', 'val')]

    peer, ours = (peak_growth(lambda w=w: lambda: timed(w)) for w in (build, lambda: check(cfg)))
    name = "mmpose's datasets, only built"
    return Figure(
        work, name, f'{peer:.0f} MB', f'{ours:.0f} MB', 'Within 1.25×', ours <= 1.25 * peer
    )


def before_the_first_step(folder):
    from mmpose.datasets import CocoDataset

    rng, images, people = np.random.default_rng(0), 118_287, 64_115
    outline = json.dumps([rng.uniform(0, 480, 64).round(2).tolist()])
    points = json.dumps(
        np.c_[np.full(17, 150), np.arange(17) + 150, np.full(17, 2)].ravel().tolist()
    )
    rest = '"num_keypoints":17,"area":9876.54321,"iscrowd":0,"bbox":[100.25,100.25,120.75,220.75]'
    annotations = ','.join(
        f'{{"segmentation":{outline},"keypoints":{points},{rest},"image_id":{number % people},'
        f'"category_id":1,"id":{number}}}'
        for number in range(262_465)
    )
    more = dict(
        width=640,
        height=480,
        license=1,
        date_captured='2013',
        coco_url='x' * 60,
        flickr_url='x' * 60,
    )
    listed = json.dumps([dict(id=n, file_name=f'{n:012}.jpg', **more) for n in range(images)])
    (path := folder / 'large.json').write_text(
        f'{{"images":{listed},"annotations":[{annotations}]}}'
    )
    for number in range(people):
        (folder / f'{number:012}.jpg').touch()

    class Built(CocoDataset):
        """As mmpose would have it, without the minutes that mmpose takes to load it."""

        def __len__(self):
            return people

    dataset = Built(
        str(path), data_mode='bottomup', data_prefix=dict(img=str(folder)), lazy_init=True
    )
    peer = timed(lambda: json.loads(path.read_bytes()))[0]
    ours, (one,) = timed(lambda: check_datasets({'training': dataset}))
    assert one.labels.used.sum() == people and not one.labels.findings
    work = f'The checks before the first step, on {path.stat().st_size / 1e6:.0f} MB'
    return Figure(work, '`json.loads` alone', f'{peer:.1f} s', f'{ours:.1f} s', '10 s', ours <= 10)


def cases():
    compat.apply()
    has_mmpose = find_spec('mmpose') is not None
    with tempfile.TemporaryDirectory() as name:
        root = Path(name)
        if DATA:
            photos = sorted((DATA / 'imagenet-samples').glob('*/*.JPEG'))
            configs = [folder_config(root / f'f{n}', n, photos) for n in (PHOTOS // 10, PHOTOS)]
            yield memory(f'Peak memory added by {PHOTOS:,} ImageNet photos', configs)
            yield cost(
                f'{PHOTOS:,} ImageNet photos in class folders', configs[1], root / f'f{PHOTOS}'
            )
            flowers = sorted((DATA / 'flowers').glob('*/*/*.jpg'))
            cfg = folder_config(root / 'small', len(flowers), flowers)
            yield cost(
                f'{len(flowers):,} photos of 144 pixels in class folders', cfg, root / 'small'
            )
        if DATA and has_mmpose:
            import mmpose.datasets  # noqa: F401

            configs = [pose_config(root / f'p{n}', n) for n in (PHOTOS // 10, PHOTOS)]
            yield memory(f'Peak memory added by {PHOTOS:,} COCO photos with keypoints', configs)
            yield beside_the_host('The same', configs[1])
            yield cost(f'{PHOTOS:,} COCO photos with keypoints', configs[1], root / f'p{PHOTOS}')
        if has_mmpose:
            yield before_the_first_step(root)
