"""The parts that ``check_resume.py`` adds to its run."""

import json
import os
import signal
from pathlib import Path
from types import SimpleNamespace

import torch
from mmengine.hooks import Hook
from mmengine.registry import HOOKS, VISUALIZERS
from mmengine.visualization import Visualizer

from tests.harness.recorder import digest


@HOOKS.register_module()
class Watcher(Hook):
    """Writes each step to ``steps.jsonl``, and kills a run that has not been resumed."""

    def __init__(self, kill_after):
        self.kill_after = kill_after

    def before_train(self, runner):
        self.is_resumed = runner.iter > 0
        runner.model.register_forward_pre_hook(self._look, with_kwargs=True)

    def _look(self, model, args, batch):
        images = batch['inputs']
        draw = torch.rand(8, device=images.device)  # As dropout would.
        self.seen = dict(device=images.device.type, pixels=digest(images), draw=digest(draw))

    def after_train_iter(self, runner, batch_idx, data_batch=None, outputs=None):
        step = dict(self.seen, number=runner.iter + 1, loss=outputs['loss'].item())
        with Path(runner.work_dir, 'steps.jsonl').open('a') as file:
            print(json.dumps(step), file=file)
        if step['number'] == self.kill_after and not self.is_resumed:
            os.kill(os.getpid(), signal.SIGKILL)


@VISUALIZERS.register_module()
class BlindVisualizer(Visualizer):
    """It makes no figure, and so needs no matplotlib."""

    def _initialize_fig(self, fig_cfg):
        return None, SimpleNamespace(get_dpi=lambda: 100), None
