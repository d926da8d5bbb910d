"""Tries the swap on every distinct training pipeline that the hosts ship.

MMBATCH_DATA=... python -m benchmarks.survey_pipelines mmpose mmdet mmpretrain
"""

import copy
import os
import sys
import tempfile
from collections import Counter
from pathlib import Path

import cv2
from mmengine.registry import DATASETS, DefaultScope

from benchmarks.stock_pipelines import lay_out
from mmbatch.engine.launch.config import load_config, nested_dicts, require_package
from mmbatch.errors import InputError
from mmbatch.tracing.dataset import planned_cache_transforms, swap_table, swapped_dataset
from tests.tracing.test_same_samples import assert_alike, samples

SAMPLES = 3
COCO = dict(type='CocoDataset', data_root='data/coco', indices=12)
COCO |= dict(data_prefix=dict(img='train2017'), ann_file='annotations/instances_train2017.json')
FEEDS = {
    'mmpose': COCO,
    'mmdet': COCO | dict(data_prefix=dict(img='train2017', seg='maps')),
    'mmpretrain': dict(type='ImageNet', data_root='data/imagenet', split='train'),
}
#: The transforms that are left alone, but touch only annotations or keys.
NO_PIXELS = {
    'BEiTMaskGenerator', 'CleanCaption', 'GTBoxSubOne_GLIP', 'LoadEmptyAnnotations',
    'LoadProposals', 'SimMIMMaskGenerator',
}  # fmt: skip


def on_sample_data(host, dataset):
    """Return each pipeline in a dataset's config, in a dataset that reads the sample data."""
    if isinstance(dataset, (list, tuple)):
        return [fed for part in dataset for fed in on_sample_data(host, part)]
    if not dataset.get('pipeline'):
        return on_sample_data(host, dataset.get('dataset') or dataset.get('datasets') or [])
    if dataset['type'] == 'MultiImageMixDataset':
        inner = on_sample_data(host, dataset['dataset'])
        return [dict(type=dataset['type'], dataset=d, pipeline=dataset['pipeline']) for d in inner]
    nodes = (node for _, node in nested_dicts(dataset, '') if 'data_mode' in node)
    mode = next((dict(data_mode=node['data_mode']) for node in nodes), {})
    return [FEEDS[host] | mode | dict(pipeline=dataset['pipeline'])]


def distinct_pipelines(host):
    """Return (config's name, dataset) for each pipeline, also those that a hook switches to."""
    folder, found, counts = require_package(host, 'The survey') / '.mim/configs', {}, Counter()
    for file in sorted(folder.glob('[!_]*/**/*.py')):
        try:
            cfg = load_config(file)
        except InputError as error:
            print(f'{error!s:.300}')
            continue
        counts['configs'] += 1
        plain = cfg.to_dict()
        fed = on_sample_data(host, (plain.get('train_dataloader') or {}).get('dataset') or [])
        for hook in plain.get('custom_hooks') or ():
            if later := hook.get('switch_pipeline') or hook.get('new_train_pipeline'):
                fed += [first | dict(pipeline=later) for first in fed[:1]]
        for dataset in fed:
            found.setdefault(repr(dataset), (str(file.relative_to(folder)), dataset))
    print(host, dict(counts), flush=True)
    return list(found.values())


def extent(table):
    if not any(swapped and name.startswith('LoadImage') for name, swapped in table.items()):
        return 'left alone'
    return 'whole' if all(table[name] for name in table.keys() - NO_PIXELS) else 'partly'


def findings(config):
    """Yield how much of one pipeline is swapped, and the result. Any error is the swap's fault."""
    for _, node in nested_dicts(config, ''):
        if node.get('backend_args'):  # A few configs name their authors' file server.
            node['backend_args'] = None
    try:
        dataset = DATASETS.build(copy.deepcopy(config))
    except Exception as error:
        yield f'does not build without the swap: {error!r:.60}'
        return
    swapped_dataset(dataset)
    yield extent(swap_table(dataset))
    try:
        hosts = samples(dataset, 0, SAMPLES, swap=False, image_cache_gb=0)
    except Exception as error:
        yield f'does not run without the swap: {error!r:.60}'
        return
    ours = samples(DATASETS.build(copy.deepcopy(config)), 0, SAMPLES)
    if planned_cache_transforms(dataset):
        yield 'runs, with recent partners'
    else:
        assert_alike(ours, hosts)
        yield 'gives the same samples'


def survey(host, pipelines):
    counts = Counter(pipelines=len(pipelines))
    for name, config in pipelines:
        try:
            with DefaultScope.overwrite_default_scope(host):
                counts.update(findings(config))
        except Exception as error:
            counts['FAULTS'] += 1
            print(f'FAULT in {host}::{name}: {error!r:.300}', flush=True)
    print(host, *(f'{count:5} {what}' for what, count in sorted(counts.items())), sep='\n')
    return counts['FAULTS']


def lay_out_with_maps(folder):
    lay_out(folder, Path(os.environ['MMBATCH_DATA']).resolve())
    os.chdir(folder)
    os.mkdir('data/coco/maps')
    for file in Path('data/coco/train2017').iterdir():
        cv2.imwrite(f'data/coco/maps/{file.stem}.png', cv2.imread(str(file))[..., 0] // 32)


if __name__ == '__main__':
    with tempfile.TemporaryDirectory() as scratch:
        lay_out_with_maps(scratch)
        sys.exit(any([survey(host, distinct_pipelines(host)) for host in sys.argv[1:]]))
