"""Small real runs for tests: configs, a hook that records what the model received."""

import hashlib
import json
import os
import socket
import sys
from pathlib import Path

import torch
from mmengine.config import Config
from mmengine.evaluator import BaseMetric
from mmengine.hooks import Hook
from mmengine.model import BaseModel, is_model_wrapper
from mmengine.registry import DATASETS, HOOKS, METRICS, MODELS

from mmbatch.engine.launcher import load_config
from mmbatch.errors import InputError

ROOT = Path(__file__).resolve().parent.parent
TOY_CONFIG = ROOT / 'tests' / 'toy_config.py'
POSE_SIDE = 128


@HOOKS.register_module()
class Recorder(Hook):
    """Appends a line to ``<work_dir>/rank<r>.jsonl`` for each step and each validation.

    A step's line describes the arguments of the model's ``forward``, after the preprocessor.
    """

    def before_train(self, runner):
        model = runner.model.module if is_model_wrapper(runner.model) else runner.model
        model.register_forward_pre_hook(self._look, with_kwargs=True)

    def _look(self, model, args, batch):
        if batch['mode'] != 'loss':
            return
        inputs, samples = batch['inputs'], batch['data_samples']
        self.seen = {'shape': list(inputs.shape), 'pixels': [digest(image) for image in inputs]}
        if torch.is_tensor(samples):
            self.seen['items'] = samples.tolist()
        else:
            self.seen['items'] = [sample.get('img_path') for sample in samples]
            self.seen['poses'] = [_pose_facts(s) for s in samples if 'gt_instance_labels' in s]

    def after_train_iter(self, runner, batch_idx, data_batch=None, outputs=None):
        losses = {name: float(value.detach()) for name, value in outputs.items()}
        self._write(runner, kind='step', losses=losses, **self.seen)

    def after_val_epoch(self, runner, metrics=None):
        self._write(runner, kind='val', metrics={k: float(v) for k, v in metrics.items()})

    def _write(self, runner, **line):
        with Path(runner.work_dir, f'rank{runner.rank}.jsonl').open('a') as file:
            print(json.dumps({'iter': runner.iter, 'epoch': runner.epoch, **line}), file=file)


def digest(tensor):
    return hashlib.sha1(tensor.detach().cpu().contiguous().numpy().tobytes()).hexdigest()[:12]


def _pose_facts(sample):
    labels = sample.gt_instance_labels
    weights = labels.get('keypoints_visible_weights')
    return {
        'annotated': len(sample.id),
        'boxes': labels.bboxes.tolist(),
        'areas': labels.areas.tolist(),
        'keypoints_shape': list(labels.keypoints.shape),
        'nose_weights': None if weights is None else weights[:, 0].tolist(),
    }


def records(work_dir, rank=0, kind='step'):
    """What ``Recorder`` wrote. ``iter`` and ``epoch`` count from 0. A resumed run appends."""
    file = Path(work_dir, f'rank{rank}.jsonl')
    # The last piece is empty, or a line that is still being written.
    lines = file.read_text().split('\n')[:-1] if file.exists() else []
    return [line for line in map(json.loads, lines) if line['kind'] == kind]


@DATASETS.register_module()
class Numbers(torch.utils.data.Dataset):
    """``size`` tiny images, labelled from ``start`` on, with noise from torch's generator."""

    metainfo = {}

    def __init__(self, size, start=0, refuse=None):
        self.size, self.start, self.refuse = size, start, refuse

    def __len__(self):
        return self.size

    def __getitem__(self, index):
        number = self.start + index
        if number == self.refuse:
            raise InputError(f'Number {number} is refused.')
        return {'inputs': number % 7 + torch.rand(3, 4, 4), 'data_samples': number}


@DATASETS.register_module()
class Sources(torch.utils.data.ConcatDataset):
    """``Numbers`` of the given sizes. Source s is labelled from 100 * s on."""

    def __init__(self, sizes, refuse=None):
        super().__init__([Numbers(size, 100 * s, refuse) for s, size in enumerate(sizes)])


@MODELS.register_module()
class Toy(BaseModel):
    def __init__(self, data_preprocessor=None):
        super().__init__(data_preprocessor)
        self.layers = torch.nn.Sequential(torch.nn.Conv2d(3, 2, 1), torch.nn.SyncBatchNorm(2))

    def forward(self, inputs, data_samples, mode):
        guesses = self.layers(inputs).mean((1, 2, 3))
        errors = (guesses - data_samples % 7).square()
        return (
            {'loss': errors.mean()} if mode == 'loss' else [{'error': e} for e in errors.tolist()]
        )


@METRICS.register_module()
class ToyMetric(BaseMetric):
    default_prefix = 'toy'

    def process(self, data_batch, data_samples):
        self.results += [sample['error'] for sample in data_samples]

    def compute_metrics(self, results):
        return {'count': len(results), 'error': sum(results) / len(results)}


def toy_config(folder, options=None):
    """Write ``TOY_CONFIG``, which needs no host, with dotted ``options``. Return its path."""
    return _write(load_config(TOY_CONFIG, options), folder)


def pose_config(folder, recipe, real_data, options=None, variant=''):
    """Write a narrowed shipped recipe, 'yoloxpose-s' or 'rtmo-s', and return its path.

    It has 3 epochs of 2 steps of 4 images (of 1 step on two ranks), from the sources 2:1:1, at
    heights of 96 to 160. The mode switch comes at epoch 1, and a validation after the last. The
    data is linked into ``folder`` where the recipe expects it, so run it from there.
    ``variant`` is what follows '_mixed' in the recipe's name.
    """
    _link_pose_data(Path(folder, 'data'), real_data)
    cfg = load_config(f'mmbatch::pose/{recipe}_mixed{variant}.py')
    cfg = Config(_shrunk(cfg.to_dict()), format_python_code=False)
    cfg.custom_hooks.append({'type': 'Recorder'})
    cfg.merge_from_dict(_NARROW | _NARROW_MODELS[recipe])
    if augments := cfg.model.data_preprocessor.batch_augments:
        augments[0].random_size_range = (96, 160)
    cfg.merge_from_dict(options or {})
    return _write(cfg, folder)


_NARROW = {
    'custom_imports.imports': ['tests.runs'],
    'randomness.seed': 0,
    'model.backbone.init_cfg': None,
    'model.backbone.widen_factor': 0.125,
    'model.neck.in_channels': [32, 64, 128],
    'model.head.head_module_cfg.widen_factor': 0.125,
    'model.test_cfg.score_thr': 0.0,
    'model.test_cfg.nms_pre': 5,
    'train_dataloader.batch_size': 4,
    'train_dataloader.sampler.batch_size': 4,
    'train_dataloader.sampler.source_ratio': [2, 1, 1],
    'train_dataloader.sampler.epoch_size': 8,
    'train_dataloader.num_workers': 2,
    'train_dataloader.pin_memory': False,
    'val_dataloader.num_workers': 0,
    'val_dataloader.pin_memory': False,
    'val_dataloader.dataset.indices': 4,
    'train_cfg.max_epochs': 3,
    'train_cfg.val_interval': 3,
    'train_cfg.dynamic_intervals': None,
    'param_scheduler': [{'type': 'LinearLR', 'start_factor': 0.1, 'by_epoch': False}],
    'custom_hooks.0.num_last_epochs': 1,
    'default_hooks.checkpoint.interval': 1,
}
_NARROW_MODELS = {
    'yoloxpose-s': {'model.neck.out_channels': 32},
    'rtmo-s': {
        'model.neck.hidden_dim': 32,
        'model.neck.encoder_cfg.self_attn_cfg.embed_dims': 32,
        'model.neck.encoder_cfg.ffn_cfg.embed_dims': 32,
        'model.neck.encoder_cfg.ffn_cfg.feedforward_channels': 32,
        'model.neck.projector.in_channels': [32, 32],
        'model.neck.projector.out_channels': 64,
        'model.head.head_module_cfg.pose_vec_channels': 32,
        'model.head.dcc_cfg.in_channels': 32,
        'model.head.dcc_cfg.feat_channels': 32,
        'model.head.dcc_cfg.spe_channels': 32,
        'model.head.dcc_cfg.gau_cfg.s': 32,
    },
}


def _shrunk(value):
    if value == (640, 640):
        return POSE_SIDE, POSE_SIDE
    if isinstance(value, dict):
        # RTMO's head switches its losses at epoch 280.
        return {2 if key == 280 else key: _shrunk(item) for key, item in value.items()}
    return [_shrunk(item) for item in value] if isinstance(value, list) else value


def _link_pose_data(data, real_data):
    samples = real_data / 'pose-samples'
    links = {
        'coco': real_data / 'coco-pose-mini',
        'crowdpose/images': samples / 'crowdpose',
        'crowdpose/annotations/mmpose_crowdpose_trainval.json': samples
        / 'crowdpose/test_crowdpose.json',
        'aic/ai_challenger_keypoint_train_20170902/keypoint_train_images_20170902': samples / 'aic',
        'aic/annotations/aic_train.json': samples / 'aic/test_aic.json',
    }
    for name, target in links.items():
        (data / name).parent.mkdir(parents=True, exist_ok=True)
        if not (data / name).exists():
            (data / name).symlink_to(target)


def _write(cfg, folder):
    path = Path(folder, 'config.py')
    cfg.dump(path)
    return path


def environment(**more):
    """The environment of a process that can import ``tests.runs``, with a free MASTER_PORT."""
    with socket.socket() as probe:
        probe.bind(('127.0.0.1', 0))
        port = str(probe.getsockname()[1])
    path = os.pathsep.join(filter(None, [str(ROOT), os.environ.get('PYTHONPATH')]))
    own = {'PYTHONPATH': path, 'PYTHON': sys.executable, 'CUDA_VISIBLE_DEVICES': ''}
    return {
        **os.environ,
        **own,
        'MASTER_ADDR': '127.0.0.1',
        'MASTER_PORT': port,
        'PORT': port,
        **more,
    }
