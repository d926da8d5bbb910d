"""Train a teacher, label with it, tune both arms on validation images, and test on new seeds."""

import contextlib
import hashlib
import io
import json
import os
import time
from collections.abc import Mapping
from pathlib import Path
from typing import Any
from unittest.mock import patch

import torch
from mmengine.config import Config
from mmengine.hooks import Hook
from mmengine.runner import Runner

from benchmarks.experiments.data import write_splits
from mmbatch.cli.main import main as mmbatch
from mmbatch.engine.launcher import load_config
from mmbatch.errors import InputError

CONFIGS = Path(__file__).parents[1] / 'configs'
TUNING_SEED = 0
Options = Mapping[str, object]
Run = dict[str, Any]


class ChannelsLast(Hook):
    """Convolutions are quicker on the CPU in this layout."""

    def before_run(self, runner: Runner) -> None:
        runner.model.to(memory_format=torch.channels_last)


class TokenStudy:
    """Runs ``configs/token_labels_<name>.py`` on ``source``, in a folder that keeps its runs."""

    def __init__(self, name: str, source: Path, folder: Path, options: Options | None = None):
        self.path, self.options = CONFIGS / f'token_labels_{name}.py', options or {}
        self.root = self.images = folder.absolute() / name
        self.root.mkdir(parents=True, exist_ok=True)
        self.maps = self.root
        self.plan = self.config({}).experiment
        if 'data' not in self.plan:
            self.images = source.absolute()
            return
        self.images = self._place(self.plan.data)
        if not (done := self.images / 'done').exists():
            write_splits(source, self.images, self.plan.data)
            done.touch()

    def config(self, options: Options) -> Config:
        with patch.dict(os.environ, EXPERIMENT_ROOT=str(self.images), LABEL_MAPS=str(self.maps)):
            return load_config(self.path, {**self.options, **options})

    def run_all(self) -> list[Run]:
        runs, chosen = [self.teach()], {}
        for arm, trials in self.plan.trials.items():
            tried = [self.run(arm, 'val', trial, TUNING_SEED) for trial in trials]
            chosen[arm] = max(tried, key=lambda run: run['accuracy'])['trial']
            runs += tried
        for seed in self.plan.seeds:
            runs += [self.run(arm, 'test', trial, seed) for arm, trial in chosen.items()]
        return runs

    def teach(self) -> Run:
        """Train the teacher on plain labels, and label the training images with it."""
        folder, run = self.train({**self.plan.arms['plain labels'], **self.plan.teacher}, 'test')
        self.maps = folder / f'maps-{self.plan.label_size}'
        self.plan = self.config({}).experiment  # Its pipelines now name these maps.
        timing = folder / f'{self.maps.name}.json'
        if not timing.exists():
            teacher = (folder / 'last_checkpoint').read_text()
            options = ['--teacher', teacher, '--size', self.plan.label_size, '--workers', 0]
            timing.write_text(str(_command('label', self.images / 'train', self.maps, *options)))
        return {'arm': 'teacher', 'split': 'test', **run, 'labelling': float(timing.read_text())}

    def run(self, arm: str, split: str, trial: Options, seed: int) -> Run:
        _, run = self.train({**self.plan.arms[arm], **trial, 'randomness.seed': seed}, split)
        print(f'{arm}, {split}, seed {seed}, {dict(trial)}: {run}', flush=True)
        return {'arm': arm, 'split': split, 'trial': trial, **run}

    def train(self, options: Options, split: str) -> tuple[Path, Run]:
        """The folder of a run of ``mmbatch train``, and its last accuracy on ``split``."""
        values = self.config({**options, 'val_dataloader.dataset.data_prefix': split}).to_dict()
        kept = ('_dataloader', '_evaluator', '_cfg', '_hooks')
        kept += ('model', 'optim_wrapper', 'param_scheduler', 'randomness', 'log_level')
        values = {name: value for name, value in values.items() if name.endswith(kept)}
        folder = self._place(values)
        if not (result := folder / 'result.json').exists():
            folder.mkdir(exist_ok=True)
            config = folder / f'{folder.name}.py'  # MMEngine tells runs apart by this name.
            config.write_text(''.join(f'{name} = {value!r}\n' for name, value in values.items()))
            seconds = _command('train', config, '--work-dir', folder)
            last = max(folder.rglob('scalars.json')).read_text().splitlines()[-1]
            accuracy = json.loads(last)['accuracy/top1']
            result.write_text(json.dumps({'accuracy': accuracy, 'seconds': seconds}))
        return folder, json.loads(result.read_text())

    def _place(self, values: Options) -> Path:
        text = json.dumps(values, sort_keys=True)
        return self.root / hashlib.sha256(text.encode()).hexdigest()[:16]


def _command(*arguments: object) -> float:
    """Run one of mmbatch's commands in this process. Returns its CPU seconds."""
    start = time.process_time()
    with contextlib.redirect_stdout(io.StringIO()):
        if mmbatch(list(map(str, arguments))):
            raise InputError(f'`mmbatch {arguments[0]} {arguments[1]}` failed.')
    return time.process_time() - start
