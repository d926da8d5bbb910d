"""Trains and validates one COCO config of each model family of mmdet and mmpose under ``--data``.

python -m benchmarks.survey_configs [RESULTS.json] [WORD ...]

Each config takes one step on two drawn images, and is validated on two. They come from two sources,
which label the same classes or keypoints in different orders. The models keep their width, but get
small inputs, few proposals and no pretrained weights. With RESULTS.json, a second run skips the
families that passed. A WORD keeps only the configs whose names contain it.
"""

import gc
import json
import multiprocessing
import os
import re
import sys
import tempfile
import traceback
from collections import Counter
from functools import partial
from importlib import import_module
from pathlib import Path
from unittest.mock import patch

from mmengine.registry import MODELS, DefaultScope
from mmengine.runner import Runner

from mmbatch import compat
from mmbatch.engine.launch.config import nested_dicts, require_package
from mmbatch.engine.launcher import load_config, train
from mmbatch.errors import InputError
from tests.harness.drawn_sources import PLACES, draw_mice, draw_objects
from tests.harness.small_configs import make_small

PASSED, REFUSED, ABSENT, FAULT = 'trains and validates', 'refused', "can't run here", 'FAULT'
#: The folders of each host's families.
FAMILIES = {'mmdet': '[!_]*', 'mmpose': '*_2d_keypoint/*'}
#: Parts of a config's name that show a small model, the smallest first.
SMALL = ('r18', 'res18', 'tiny', '-t_', 'nano', '-s_', '_s_', 'mobilenet', 'r50', 'res50', 'w18')
#: These stand for their family only if it has nothing else: one half of a two-stage detector, a
#: pooling that has no CPU version, and a config whose pipeline mmpose itself can't build.
LAST_CHOICES = re.compile(r'rpn_[rx]\d|fast-rcnn|dpool|yoloxpose_tiny')
#: A missing package, a config that the host can't read, or an operator with no CPU version.
NOT_HERE = re.compile(
    r"ImportError|ModuleNotFoundError|not installed|[Pp]lease (run|install)|Can't read the config"
    r'|implementation for device cpu not found|needs mmcv.s compiled'
)


def one_config_of_each_family(host):
    def order(file):
        size = min((i for i, word in enumerate(SMALL) if word in file.name), default=len(SMALL))
        return bool(LAST_CHOICES.search(file.name)), size, len(file.name), file.name

    root = require_package(host, 'The survey') / '.mim/configs'
    for family in sorted(root.glob(FAMILIES[host])):
        names = [file.relative_to(root) for file in family.rglob('*.py')]
        if family.name != 'common' and (coco := [name for name in names if 'coco' in str(name)]):
            yield f'{host}::{min(coco, key=order)}'


def shrink(cfg):
    """Make the run one short step and a validation, which download and save nothing."""
    model = str(cfg.model)
    # DINO picks 900 positions, and a deformable convolution needs 3 x 3 at a stride of 128.
    make_small(cfg, 256 if 'num_queries' in model else 384 if 'DDODHead' in model else 128)
    for _, node in nested_dicts(cfg.model, ''):
        if node.get('type') == 'MMSyncBN':  # It needs CUDA and a process group.
            node['type'] = 'BN'
        if 'clip_border' in node:  # On the CPU, mmdet can't paste a mask that is off the image.
            node['clip_border'] = True
    by_epoch = 'max_iters' not in cfg.train_cfg
    cfg.train_cfg = {'by_epoch': by_epoch, 'max_epochs' if by_epoch else 'max_iters': 1}
    cfg.train_cfg.val_interval = 1
    cfg.train_dataloader.batch_size, cfg.val_dataloader.batch_size = 2, 1
    cfg.optim_wrapper.type = 'OptimWrapper'  # Not mixed precision.
    cfg.optim_wrapper.pop('loss_scale', None)
    cfg.optim_wrapper.optimizer.lr = 1e-6
    cfg.load_from = cfg.default_hooks.checkpoint = None


def refuse_download(host, *arguments, **options):
    raise AssertionError(f'The config still names a file at {host}.')


def outcome(name, folder):
    """Run one config, and return what happened and why."""
    os.chdir(folder)
    os.dup2(os.open('log', os.O_WRONLY | os.O_CREAT), 1)
    os.dup2(1, 2)
    mice = partial(draw_mice, second=list(reversed(PLACES)))
    draw = mice if name.startswith('mmpose') else draw_objects
    try:
        cfg = load_config(name, data=draw(Path(folder), count=1))
        shrink(cfg)
        try:
            with patch.object(Runner, '_log_env'), patch('socket.getaddrinfo', refuse_download):
                runner = train(cfg)
        except InputError as error:
            if not str(error).startswith("--data can't adapt"):
                raise
            if 'text prompt' in str(error):  # These models need a package to be built at all.
                with DefaultScope.overwrite_default_scope(cfg.default_scope):
                    MODELS.build(cfg.model)
            return REFUSED, str(error)
        scored = {key.split('/')[1] for key in runner.message_hub.log_scalars if 'val/' in key}
        assert runner.iter == 1 and {'coco', 'lab', 'field'} <= scored, scored
    except Exception as error:
        if NOT_HERE.search(reason := f'{type(error).__name__}: {error}'):
            return ABSENT, reason.splitlines()[0]
        return FAULT, traceback.format_exc(limit=-4)
    return PASSED, ''


def main(arguments):
    file = Path(arguments.pop(0)) if arguments and arguments[0].endswith('.json') else None
    results = json.loads(file.read_text()) if file and file.exists() else {}
    compat.apply()
    for module in ('mmdet.apis', 'mmdet.engine', 'mmpose.apis', 'mmpose.engine', 'mmpose.models'):
        import_module(module)
    import_module('mmbatch.engine.launch.swaps')
    gc.freeze()
    names = [name for host in FAMILIES for name in one_config_of_each_family(host)]
    for name in names:
        is_wanted = not arguments or any(word in name for word in arguments)
        if is_wanted and results.get(name, [None])[0] != PASSED:
            forking = multiprocessing.get_context('fork')
            with tempfile.TemporaryDirectory() as folder, forking.Pool(1) as pool:
                results[name] = pool.apply_async(outcome, (name, folder)).get(timeout=900)
            print(f'{name}:', '. '.join(filter(None, results[name])), flush=True)
            if file:
                file.write_text(json.dumps(results, indent=1))
    counts = Counter(results[name][0] for name in names if name in results)
    print(*(f'{count:5} {what}' for what, count in counts.most_common()), sep='\n')
    return bool(counts[FAULT])


if __name__ == '__main__':
    sys.exit(main(sys.argv[1:]))
