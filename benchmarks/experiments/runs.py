"""One timed training run."""

import time
from typing import Any

import numpy as np
import torch
from mmengine.config import Config
from mmengine.hooks import Hook
from mmengine.runner import Runner

from benchmarks.experiments.data import CLASSES
from mmbatch.engine.launcher import build_runner


class Measure(Hook):
    """Times the training epochs, and counts the evaluation's hits in each class."""

    def __init__(self) -> None:
        self.seconds = self.step_seconds = 0.0
        self.images = self.pixels = 0
        self.outcomes = np.zeros((CLASSES, 2))

    def before_train_epoch(self, runner: Runner) -> None:
        self.seconds -= time.process_time()

    def after_train_epoch(self, runner: Runner) -> None:
        self.seconds += time.process_time()

    def before_train_iter(self, runner: Runner, batch_idx: int, data_batch: Any = None) -> None:
        inputs = data_batch['inputs']
        self.images += len(inputs)
        self.pixels += len(inputs) * inputs[0][0].numel()
        self.step_seconds -= time.process_time()

    def after_train_iter(self, runner: Runner, batch_idx: int, **unused: Any) -> None:
        self.step_seconds += time.process_time()

    def after_val_iter(
        self, runner: Runner, batch_idx: int, data_batch: Any = None, outputs: Any = None
    ) -> None:
        for sample in outputs:
            label = int(sample.gt_label)
            self.outcomes[label, int(int(sample.pred_label) == label)] += 1


def measure(cfg: Config) -> dict[str, Any]:
    """Train as ``cfg`` says. Accuracies are in percent, from the one evaluation at the end."""
    runner, hook = build_runner(cfg), Measure()
    runner.model.to(memory_format=torch.channels_last)  # Quicker on the CPU.
    runner.register_hook(hook)
    runner.train()
    by_class = 100 * hook.outcomes[:, 1] / hook.outcomes.sum(1)
    return {
        'accuracy': round(runner.message_hub.get_scalar('val/accuracy/top1').current(), 2),
        'by_class': by_class.round(2).tolist(),
        'seconds': round(hook.seconds, 3),
        'step_seconds': round(hook.step_seconds, 3),
        'images': hook.images,
        'pixels': hook.pixels,
    }
