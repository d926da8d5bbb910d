"""Records what a model received, in whichever process it trains."""

import copy
import hashlib
import json
from pathlib import Path
from types import SimpleNamespace

from mmengine.hooks import Hook
from mmengine.model import is_model_wrapper
from mmengine.registry import HOOKS

from tests.harness.toys import TinyNet


@HOOKS.register_module()
class Recorder(Hook):
    """Appends a line to ``<work_dir>/rank<r>.jsonl`` for each step, each validation and the end.

    A step's line describes the arguments of the model's ``forward``, after the preprocessor.
    With ``whole``, the arguments themselves go to ``steps`` instead, by step counted from 1.
    """

    def __init__(self, whole=False):
        self.whole, self.steps = whole, {}

    def before_train(self, runner):
        model = runner.model.module if is_model_wrapper(runner.model) else runner.model
        if isinstance(model, TinyNet):
            model.register_forward_hook(self._ask_toy, with_kwargs=True)
        else:
            model.register_forward_pre_hook(self._look, with_kwargs=True)

    def _ask_toy(self, model, args, batch, outputs):
        if batch['mode'] == 'loss':
            self.seen = model.seen[-1]

    def _look(self, model, args, batch):
        if batch['mode'] == 'loss':
            seen = {'inputs': batch['inputs'], 'samples': batch['data_samples']}
            self.seen = copy.deepcopy(seen) if self.whole else _describe(**seen)

    def after_train_iter(self, runner, batch_idx, data_batch=None, outputs=None):
        losses = {name: value.item() for name, value in outputs.items()}
        if self.whole:
            self.steps[runner.iter + 1] = SimpleNamespace(epoch=runner.epoch, **losses | self.seen)
        else:
            self._write(runner, kind='step', losses=losses, **self.seen)

    def after_val_epoch(self, runner, metrics=None):
        self._write(runner, kind='val', metrics={k: float(v) for k, v in metrics.items()})

    def after_train(self, runner):
        self._write(runner, kind='end', rates=runner.optim_wrapper.get_lr(), total=runner.max_iters)

    def _write(self, runner, **line):
        with Path(runner.work_dir, f'rank{runner.rank}.jsonl').open('a') as file:
            print(json.dumps({'iter': runner.iter, 'epoch': runner.epoch, **line}), file=file)


def digest(tensor):
    return hashlib.sha1(tensor.detach().cpu().contiguous().numpy().tobytes()).hexdigest()[:12]


def _describe(inputs, samples):
    return {
        'shape': list(inputs.shape),
        'pixels': [digest(image) for image in inputs],
        'items': [sample.get('img_path') for sample in samples],
        'poses': [_pose_facts(sample) for sample in samples if 'gt_instance_labels' in sample],
    }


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
