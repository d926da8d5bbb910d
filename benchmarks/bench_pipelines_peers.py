"""Pipelines beside other libraries.

Timed and split as above. Ultralytics runs its pose recipe at 640 pixels: mosaic, affine, HSV and
flip, with a second mosaic for MixUp. mmbatch runs mmpose's steps in that order, with the same mean
zoom and with recent partners. DALI, on the CPU, decodes only the part of an ImageNet photo that it
crops. Draws differ, so only shapes are compared. The crop's resize is torch's, and counts among the
rest.
"""

import json
import os
import shutil
import sys
import tempfile
import time
import warnings
from collections import defaultdict
from pathlib import Path

import numpy as np
from mmengine.dataset import pseudo_collate
from torch.utils.data import DataLoader

import mmbatch
from benchmarks.bench_pipelines import LARGE, SMALL, floor, launched, taking
from benchmarks.harness import DATA, PEERS, Case
from benchmarks.stock_pipelines import endless, laid_out, stock_config

TIMING = dict(threaded=False, clock=time.process_time)
FLIPPED = [0, 2, 1, 4, 3, 6, 5, 8, 7, 10, 9, 12, 11, 14, 13, 16, 15]


def lay_out_for_ultralytics(copies):
    """On copies of the photos, as it rewrites those that it takes for damaged."""
    coco = DATA / 'coco-pose-mini'
    content = json.loads((coco / 'annotations/person_keypoints_train2017.json').read_text())
    shutil.copytree(coco / 'train2017', 'photos')
    os.mkdir('images')
    os.mkdir('labels')
    people = defaultdict(list)
    for label in content['annotations']:
        people[label['image_id']] += [] if label['iscrowd'] else [label]
    for image in content['images']:
        size, rows = np.array([image['width'], image['height']]), []
        for label in people[image['id']]:
            corner, sides = np.reshape(label['bbox'], (2, 2)) / size
            points = np.reshape(label['keypoints'], (-1, 3)) / [*size, 1]
            rows.append([0, *(corner + sides / 2), *sides, *points.ravel()])
        for copy in range(copies):
            os.link(f'photos/{image["file_name"]}', f'images/{copy}_{image["id"]}.jpg')
            np.savetxt(f'labels/{copy}_{image["id"]}.txt', rows, '%.6g')


def ultralytics_loader(mixup, cache):
    os.environ.update(YOLO_OFFLINE='1', YOLO_AUTOINSTALL='false', YOLO_VERBOSE='false')
    os.environ['YOLO_CONFIG_DIR'] = os.getcwd()
    from ultralytics.cfg import get_cfg
    from ultralytics.data import build_yolo_dataset

    settings = get_cfg(overrides=dict(task='pose', mixup=float(mixup), cache=cache))
    data = dict(names={0: 'person'}, nc=1, channels=3, kpt_shape=[17, 3], flip_idx=FLIPPED)
    dataset = build_yolo_dataset(settings, os.path.abspath('images'), 32, data)
    return DataLoader(dataset, 32, True, collate_fn=dataset.collate_fn, drop_last=True)


def step_for_step(mixup):
    cfg = stock_config('YOLOX-Pose')
    load, mosaic, affine, blend, *rest = cfg.train_dataloader.dataset.pipeline
    # Ultralytics zooms by 0.5 to 1.5, so on average it shows 0.55 of the mosaic's side.
    affine.update(scale_factor=(0.35, 0.75), shift_factor=0.05)
    affine.update(rotate_factor=0, shear_factor=0, transform_mode='affine')
    blend.update(ratio_range=(1.0, 1.0), pre_transform=[load, mosaic, affine])
    cfg.train_dataloader.dataset.pipeline = [load, mosaic, affine, *[blend] * mixup, *rest]
    cfg.train_cfg.recent_partners = True
    return cfg


def ultralytics_case(data, mixup, cache, target):
    def shapes(batches, key):
        return lambda: [tuple(image.shape) for _ in range(3) for image in next(batches)[key]]

    with launched(step_for_step(mixup)) as (ours, _):
        peer, mine = endless(ultralytics_loader(mixup, cache)), endless(ours)
        taking(mine, 24)()
        peer, mine = shapes(peer, 'img'), shapes(mine, 'inputs')
        peer(), peer()
        work = f'Pose recipe {"with" if mixup else "without"} MixUp, {data}'
        name = 'Ultralytics 8.4' + ", `cache='ram'`" * bool(cache)
        case = Case(work, name, peer, mine, np.testing.assert_equal, target, count=96, **TIMING)
        yield from (case, floor(case))


def dali_case(data, copies, target):
    from nvidia.dali import fn, pipeline_def

    @pipeline_def(batch_size=32, num_threads=1, device_id=None, seed=0, exec_dynamic=False)
    def crops(folder):
        files, labels = fn.readers.file(file_root=folder, shuffle_after_epoch=True)
        images = fn.resize(fn.decoders.image_random_crop(files), size=(224, 224))
        return fn.flip(images, horizontal=fn.random.coin_flip()), labels

    with tempfile.TemporaryDirectory() as folder:
        os.mkdir(f'{folder}/a')
        for photo in (DATA / 'imagenet-samples').glob('*/*'):
            for copy in range(copies):
                Path(folder, 'a', f'{copy}_{photo.name}').symlink_to(photo)
        theirs = crops(folder, exec_async=False, exec_pipelined=False)
        steps = [mmbatch.RandomResizedCrop(224), mmbatch.RandomFlip(), mmbatch.PackClsInputs()]
        dataset = mmbatch.ImageFolder(folder, [mmbatch.LoadImage(4 * 224), *steps])
        sampler = mmbatch.MultiSourceSampler(dataset, 32, seed=0)
        ours = endless(
            mmbatch.PlannedLoader(dataset, sampler, collate_fn=pseudo_collate, image_cache_gb=1)
        )
        taking(ours, 20)()
        case = Case(
            f'Random resized crop and flip, {data}',
            'DALI 2.4',
            lambda: sum(len(theirs.run()[0]) for _ in range(8)),
            taking(ours, 8),
            np.testing.assert_equal,
            target,
            count=256,
            **TIMING,
        )
        yield case
        if data == 'large data':
            yield floor(case)


def cases():
    if DATA is None or not (PEERS / 'bench').exists():
        return
    sys.path.append(str(PEERS / 'bench'))
    warnings.simplefilter('ignore')
    with laid_out(DATA, LARGE):
        lay_out_for_ultralytics(LARGE)
        yield from ultralytics_case('large data', True, False, 1.6)
        yield from ultralytics_case('large data', False, False, 1.2)
    with laid_out(DATA, SMALL):
        lay_out_for_ultralytics(SMALL)
        yield from ultralytics_case('small data', False, 'ram', 1.2)
    yield from dali_case('large data', 100, 2)
    yield from dali_case('small data', 4, 4)
