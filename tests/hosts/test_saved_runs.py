"""A run of a config that names nothing of mmbatch's loads where mmbatch is not installed."""

import json
import subprocess
import sys
from importlib.util import find_spec
from pathlib import Path

import pytest

from mmbatch.cli.main import main
from tests.harness.configs import write_config
from tests.hosts import recipes

# The child gets the two workarounds that a user of this environment needs with or without mmbatch.
LOAD = """
import json, os, sys
from unittest.mock import MagicMock
sys.modules['mmbatch'] = None
os.environ['TORCH_FORCE_NO_WEIGHTS_ONLY_LOAD'] = '1'
try:
    import mmcv._ext
except ImportError:
    from importlib.machinery import ModuleSpec
    sys.modules['mmcv._ext'] = MagicMock(__spec__=ModuleSpec('mmcv._ext', None))

import torch
from importlib import import_module
from mmengine import DefaultScope

for host, function, inferencer, config, checkpoint in json.loads(sys.argv[1]):
    apis = import_module(f'{host}.apis')
    stored = torch.load(checkpoint)
    assert 'mmbatch.' not in stored['meta']['cfg'] + stored['message_hub']['runtime_info']['cfg']
    DefaultScope.get_instance(host, scope_name=host)
    models = [getattr(apis, function)(config, checkpoint, device='cpu')]
    name, options = inferencer
    models.append(eval(name, vars(apis))(**options, device='cpu').model)
    for model in models:
        assert type(model.data_preprocessor).__module__.startswith(host)
        weights = model.state_dict()
        assert all(torch.equal(weights[key], stored['state_dict'][key]) for key in weights)
    print('loaded', host)
"""


def detector(folder, real_data):
    cfg = recipes.yolox(folder)
    pipeline = cfg.train_dataloader.dataset.pipeline
    pipeline[:] = [transform.get('transform', transform) for transform in pipeline]
    cfg.model.data_preprocessor.batch_augments[0].type = 'BatchSyncRandomResize'
    cfg.custom_hooks = [hook for hook in cfg.custom_hooks if hook.type == 'EMAHook']
    return cfg


def pose_estimator(folder, real_data):
    return recipes.rtmpose(folder, real_data)


def classifier(folder, real_data):
    return recipes.resnet(folder, None)


def segmentor(folder, real_data):
    from tests.hosts.test_mmseg import segformer

    cfg = segformer(folder, 'preprocessor')
    cfg.model.data_preprocessor.pop('batch_augments')
    cfg.train_dataloader.pop('batch_sampler', None)
    for source in cfg.train_dataloader.dataset.datasets:
        source.type = source.pop('dataset_type')
        del source['source_name']
    return cfg


HOSTS = {
    'mmdet': (detector, 'init_detector', 'DetInferencer'),
    'mmpose': (pose_estimator, 'init_model', 'inferencers.Pose2DInferencer'),
    'mmpretrain': (classifier, 'init_model', 'ImageClassificationInferencer'),
    'mmseg': (segmentor, 'init_model', 'MMSegInferencer'),
}


def train_briefly(host, folder, real_data):
    """Return the paths of the config and the checkpoint that ``mmbatch train`` saves."""
    cfg = HOSTS[host][0](folder, real_data)
    cfg.experiment_name, cfg.train_dataloader.num_workers = host, 1
    cfg.train_dataloader.sampler = dict(type='DefaultSampler')
    cfg.train_cfg = dict(by_epoch=False, max_iters=1)
    cfg.default_hooks.checkpoint = dict(type='CheckpointHook', by_epoch=False, interval=1)
    # The inferencers read the test pipeline. The test data is never opened.
    for key in ('test_dataloader', 'test_cfg', 'test_evaluator'):
        cfg[key] = recipes.load_config(cfg.filename)[key]
    assert main(['train', str(write_config(cfg, folder))]) == 0
    return str(Path(cfg.work_dir, 'config.py')), str(Path(cfg.work_dir, 'iter_1.pth'))


def test_each_hosts_inferencer_loads_the_run_without_mmbatch(tmp_path, real_data):
    runs = []
    for host in filter(find_spec, HOSTS):
        (folder := tmp_path / host).mkdir()
        config, checkpoint = train_briefly(host, folder, real_data)
        for saved in Path(config).parent.rglob('config.py'):
            assert 'mmbatch.' not in saved.read_text()
        options = {
            'mmpose': dict(model=config, weights=checkpoint, det_model='whole_image'),
            'mmpretrain': dict(model=config, pretrained=checkpoint),
            'mmseg': dict(model=config, weights=checkpoint),
        }.get(host, dict(weights=checkpoint))
        _, function, inferencer = HOSTS[host]
        runs.append([host, function, [inferencer, options], config, checkpoint])
    if not runs:
        pytest.skip('needs a host')
    command = [sys.executable, '-c', LOAD, json.dumps(runs)]
    done = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True, timeout=300)
    assert done.returncode == 0, done.stderr[-3000:]
    assert done.stdout.count('loaded mm') == len(runs)
