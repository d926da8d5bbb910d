"""Prints the pose demo's results: what the model received, its AP and its predictions."""

import sys
from collections import Counter
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import cv2
import numpy as np
from mmengine.hooks import Hook
from mmengine.registry import HOOKS
from mmengine.runner import Runner
from mmengine.structures import BaseDataElement

from mmbatch.demo.stick_figures import draw_skeleton

_COLUMNS, _ZOOM = 6, 2


@HOOKS.register_module()
class PoseDemoReport(Hook):
    """Hook that counts the model's real inputs, to report what happened and not the plan."""

    def __init__(self) -> None:
        self.sources: Counter[str] = Counter()
        self.sizes: Counter[tuple[int, int]] = Counter()
        self.predictions: dict[str, list[BaseDataElement]] = {}
        self.metrics: dict[str, float] = {}

    def before_train(self, runner: Runner) -> None:
        runner.model.register_forward_pre_hook(self._count, with_kwargs=True)

    def _count(self, model: object, args: object, batch: dict[str, Any]) -> None:
        if batch['mode'] == 'loss':
            self.sources.update(each.get('source_name') for each in batch['data_samples'])
            self.sizes[tuple(batch['inputs'].shape[2:])] += 1

    def after_train_epoch(self, runner: Runner) -> None:
        if runner.rank == 0:
            loss = runner.message_hub.get_scalar('train/loss').mean(50)
            # Not on stdout, which `make demo` sends to a file.
            message = f'Epoch {runner.epoch + 1} of {runner.max_epochs}, loss {loss:.2f}'
            print(message, file=sys.stderr)

    def after_val_iter(
        self, runner: Runner, batch_idx: int, data_batch: object, outputs: Sequence[BaseDataElement]
    ) -> None:
        if batch_idx == 0:
            self.predictions = {}
        for sample in outputs:
            row = self.predictions.setdefault(sample.get('source_name'), [])
            row += [sample] * (len(row) < _COLUMNS)

    def after_val_epoch(self, runner: Runner, metrics: dict[str, float] | None = None) -> None:
        self.metrics = metrics or {}

    def after_run(self, runner: Runner) -> None:
        if runner.rank != 0:
            return
        if self.sources:
            print('\nThe model received')
            for name, count in self.sources.most_common():
                print(f'  {count:6,} images from {name!s:<6} {count / self.sources.total():.1%}')
            for (height, width), count in sorted(self.sizes.items()):
                print(f'  {count:6,} batches of {width} x {height}')
        if self.metrics:
            path = Path(runner.work_dir, 'predictions.png')
            columns = min(map(len, self.predictions.values()))
            rows = [np.hstack(list(map(_draw, row[:columns]))) for row in self.predictions.values()]
            cv2.imencode('.png', np.vstack(rows))[1].tofile(path)
            print(f'COCO AP on unseen images: {self.metrics["coco/AP"]:.3f}')
            for name in self.predictions:
                if (ap := self.metrics.get(f'{name}/coco/AP')) is not None:
                    print(f'  on those of {name:<6} {ap:.3f}')
            print(f'Predictions, as thin lines over the figures: {path}')


def _draw(sample: BaseDataElement) -> np.ndarray:
    import mmcv

    image = mmcv.imrescale(mmcv.imread(sample.img_path), _ZOOM)
    ink = (0, 0, 0) if image.mean() > 128 else (255, 255, 255)
    instances = sample.pred_instances
    for keypoints in instances.keypoints[instances.bbox_scores > 0.3]:
        draw_skeleton(image, (keypoints + 0.5) * _ZOOM - 0.5, thickness=1, color=ink)
    return image
