"""Timed runs of mmbatch's commands."""

import io
import json
import secrets
import time
from collections import Counter
from collections.abc import Mapping, Sequence
from contextlib import redirect_stdout
from pathlib import Path
from typing import Any

import torch
from mmengine.config import Config
from mmengine.hooks import Hook
from mmengine.registry import HOOKS
from mmengine.runner import Runner

from mmbatch.cli.main import main as mmbatch
from mmbatch.errors import InputError

RESULT = 'measured.json'
SIDE = 'val_dataloader.dataset.pipeline.1.scale'
Run = dict[str, Any]


@HOOKS.register_module()
class Measure(Hook):
    """Times the training epochs, and writes that down with the evaluation that follows them."""

    def __init__(self) -> None:
        self.sums: Counter[str] = Counter()

    def before_run(self, runner: Runner) -> None:
        if runner.train_dataloader.num_workers:
            raise InputError("Workers' time would not be counted. Keep num_workers=0.")
        runner.model.to(memory_format=torch.channels_last)  # Quicker on the CPU.

    def before_train_epoch(self, runner: Runner) -> None:
        self.sums['seconds'] -= time.process_time()

    def after_train_epoch(self, runner: Runner) -> None:
        self.sums['seconds'] += time.process_time()

    def before_train_iter(
        self, runner: Runner, batch_idx: int, data_batch: Mapping[str, Sequence[torch.Tensor]]
    ) -> None:
        inputs = data_batch['inputs']
        self.sums.update(images=len(inputs), pixels=len(inputs) * inputs[0][0].numel())

    def after_val_epoch(self, runner: Runner, metrics: Mapping[str, Any]) -> None:
        by_class = list(metrics['accuracy/by_class'].values())
        result = {'accuracy': metrics['accuracy/top1'], 'by_class': by_class, **self.sums}
        Path(runner.work_dir, RESULT).write_text(json.dumps(result))


def measure(cfg: Config) -> Run:
    """Train as ``cfg`` says. Accuracies are in percent, from the one evaluation at the end."""
    folder = Path(cfg.work_dir)
    folder.mkdir(parents=True, exist_ok=True)
    cfg.custom_hooks = [{'type': 'Measure'}]
    # MMEngine hands a run the visualizer of one with the same name in the same second.
    cfg.experiment_name = secrets.token_hex(4)
    cfg.dump(config := folder / 'experiment.py')
    command('train', config)
    return json.loads((folder / RESULT).read_text())


def score(folder: Path, side: int) -> Run:
    """The accuracy of the finished run in ``folder`` when its images are ``side`` pixels wide."""
    cfg = Config.fromfile(folder / 'experiment.py')
    cfg.merge_from_dict({SIDE: side})
    cfg.update(test_dataloader=cfg.val_dataloader, test_evaluator=cfg.val_evaluator, test_cfg={})
    cfg.update(custom_hooks=[], experiment_name=secrets.token_hex(4))
    cfg.dump(config := folder / 'scoring.py')
    out = folder / 'scored.json'
    command('test', config, (folder / 'last_checkpoint').read_text(), '--out', out)
    return {'side': side, 'rescored': json.loads(out.read_text())['accuracy/top1']}


def command(*arguments: object) -> float:
    """Run one of mmbatch's commands in this process. Returns its CPU seconds."""
    start = time.process_time()
    with redirect_stdout(io.StringIO()):
        if mmbatch(list(map(str, arguments))):
            raise InputError(f'`mmbatch {arguments[0]} {arguments[1]}` failed.')
    return time.process_time() - start
