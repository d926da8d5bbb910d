"""The protocol of every experiment: tune each arm on validation images, then test on new seeds."""

import hashlib
import json
import os
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any
from unittest.mock import patch

from mmengine.config import Config

from benchmarks.experiments.data import write_splits
from benchmarks.experiments.runs import measure
from mmbatch.engine.launcher import load_config
from mmbatch.errors import InputError

CONFIGS = Path(__file__).parent / 'configs'
TUNING_SEED = 0
EPOCH_SIZE = 'train_dataloader.sampler.epoch_size'
Run = dict[str, Any]


class Study:
    """Runs the config ``name``, whose ``experiment`` holds the data, the arms and the grid.

    Finished runs stay in ``folder``, and a later study there reuses those with the same config.
    """

    def __init__(self, name: str, folder: Path, options: Mapping[str, Any] | None = None) -> None:
        self.path, self.options = CONFIGS / f'{name}.py', options or {}
        self.root = folder.absolute() / name
        self.plan = self.config({}).experiment

    def config(self, options: Mapping[str, Any]) -> Config:
        with patch.dict(os.environ, EXPERIMENT_ROOT=self.root.as_posix()):
            return load_config(self.path, {**self.options, **options})

    def run_all(self, idx: Path) -> list[Run]:
        self.write_data(idx)
        # A process's first step also pays for torch's lazy imports, so it is left untimed.
        measure(self.config({**next(iter(self.plan.arms.values())), EPOCH_SIZE: 1}))
        runs = []
        rates = {}
        for arm in self.plan.arms:
            tried = [self.run(arm, 'val', rate, TUNING_SEED) for rate in self.plan.rates]
            rates[arm] = max(tried, key=lambda run: run['accuracy'])['rate']
            runs += tried
        # Arms take turns, so that a change in the machine's load falls on all of them.
        for seed in self.plan.seeds:
            for size in self.plan.get('epoch_sizes', [None]):
                runs += [self.run(arm, 'test', rate, seed, size) for arm, rate in rates.items()]
        return runs

    def write_data(self, idx: Path) -> None:
        stamp, wanted = self.root / 'data.json', json.dumps(self.plan.data)
        if not stamp.exists():
            write_splits(idx, self.root, self.plan.data)
            stamp.write_text(wanted)
        elif stamp.read_text() != wanted:
            raise InputError(f'{self.root} holds other data than {wanted}. Use a new folder.')

    def run(self, arm: str, split: str, rate: float, seed: int, size: int | None = None) -> Run:
        options = {'optim_wrapper.optimizer.lr': rate, 'randomness.seed': seed}
        if size:
            options[EPOCH_SIZE] = size
        result = self._measured({**self.plan.arms[arm], **options, **_scored_on(split)})
        return _shown({'arm': arm, 'split': split, 'rate': rate, 'seed': seed, **result})

    def _measured(self, options: Mapping[str, Any]) -> Run:
        cfg = self.config(options)
        cfg.pop('experiment')
        return self._kept(json.dumps(cfg.to_dict(), sort_keys=True), lambda: measure(cfg))

    def _kept(self, key: str, work: Callable[[], Run]) -> Run:
        path = self.root / f'{hashlib.sha256(key.encode()).hexdigest()[:16]}.json'
        if not path.exists():
            path.write_text(json.dumps(work()))
        return json.loads(path.read_text())


def _scored_on(split: str) -> dict[str, str]:
    return {'val_dataloader.dataset.data_prefix': split}


def _shown(run: Run) -> Run:
    names = ('arm', 'split', 'rate', 'seed', 'images', 'accuracy', 'seconds')
    print(', '.join(f'{name} {run[name]}' for name in names if name in run), flush=True)
    return run
