"""Reading labels

CPU time to build a dataset from a made-up file as large as COCO's training instances, with an empty
index. `MMBATCH_BENCH_SHARE=0.1` takes a tenth of that size.
"""

import io
import json
import os
import tempfile
import time
from contextlib import redirect_stdout
from importlib.util import find_spec
from pathlib import Path
from unittest import mock

import numpy as np

from benchmarks.harness import Figure
from mmbatch import Sources, compat

IMAGES, BOXES, CLASSES, TARGET = 118_287, 860_001, 80, 5
SHARE = float(os.environ.get('MMBATCH_BENCH_SHARE', 1))


def write_instances(folder):
    """As in COCO, the annotations are in no order, and one in a hundred is a crowd with a mask."""
    rng, images, boxes = np.random.default_rng(0), int(IMAGES * SHARE), int(BOXES * SHARE)
    outlines = [[rng.uniform(0, 480, 2 * rng.integers(4, 36)).round(2).tolist()] for _ in range(99)]
    outlines.append({'counts': [1024] * 300, 'size': [480, 640]})
    outlines = [json.dumps(each, separators=(',', ':')) for each in outlines]
    places = np.c_[rng.uniform(0, 300, (boxes, 2)), rng.uniform(2, 180, (boxes, 2))].round(2)
    rows = zip(places.tolist(), rng.integers(images, size=boxes).tolist(), strict=True)
    annotations = ','.join(
        f'{{"segmentation":{outlines[id_ % 100]},"area":{box[2] * box[3]:.5f},'
        f'"iscrowd":{int(id_ % 100 == 99)},"image_id":{image},"bbox":{box},'
        f'"category_id":{id_ % CLASSES + 1},"id":{id_}}}'
        for id_, (box, image) in enumerate(rows, 1)
    )
    more = dict(width=640, height=480, license=1, coco_url='x' * 60, flickr_url='x' * 60)
    listed = json.dumps([dict(id=n, file_name=f'{n:012}.jpg', **more) for n in range(images)])
    categories = json.dumps([dict(id=n + 1, name=f'class{n}') for n in range(CLASSES)])
    (path := folder / 'train.json').write_text(
        f'{{"images":{listed},"annotations":[{annotations}],"categories":{categories}}}'
    )
    (folder / 'train').mkdir()
    for number in range(images):
        (folder / 'train' / f'{number:012}.jpg').touch()
    return path


def timed(work):
    start = time.process_time()
    with redirect_stdout(io.StringIO()):
        result = work()
    return time.process_time() - start, result


def cases():
    if find_spec('mmdet') is None:
        return
    compat.apply()
    from mmdet.datasets import CocoDataset

    with tempfile.TemporaryDirectory() as name:
        path = write_instances(folder := Path(name))
        with mock.patch.dict(os.environ, MMBATCH_CACHE_DIR=str(folder / 'cache')):
            ours, dataset = timed(lambda: Sources(path, task='masks'))
        metainfo, prefix = dict(classes=dataset.metainfo['classes']), dict(img=f'{name}/train')
        peer, stock = timed(
            lambda: CocoDataset(ann_file=str(path), metainfo=metainfo, data_prefix=prefix)
        )
        assert len(stock) == len(dataset)
        for index in range(0, len(stock), 97):
            wanted, found = stock.get_data_info(index), dataset.get_data_info(index)
            assert all(wanted[key] == found[key] for key in ('img_path', 'instances'))
        work = f'`Sources` on {path.stat().st_size / 1e6:.0f} MB, for the first time'
        told, is_met = f'{ours:.1f} s, {peer / ours:.1f}× as fast', peer >= TARGET * ours
        yield Figure(work, "mmdet's `CocoDataset`", f'{peer:.1f} s', told, f'{TARGET}×', is_met)
