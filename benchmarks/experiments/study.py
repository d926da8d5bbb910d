"""The protocol of every experiment: tune each arm on validation images, then test on new seeds."""

import hashlib
import json
import os
from collections.abc import Callable, Mapping
from itertools import product
from pathlib import Path
from typing import Any
from unittest.mock import patch

from mmengine.config import Config

from benchmarks.experiments.data import write_splits
from benchmarks.experiments.runs import SIDE, Run, command, measure, score
from mmbatch.engine.launcher import load_config
from mmbatch.errors import InputError

CONFIGS = Path(__file__).parent / 'configs'
TUNING_SEED = 0
EPOCH_SIZE = 'train_dataloader.sampler.epoch_size'
#: The endings of the config's keys that a run depends on.
_READ = ('_dataloader', '_evaluator', '_cfg', 'model', '_wrapper', '_scheduler', 'randomness')


class Study:
    """Runs the config ``name``, whose ``experiment`` holds the data, the arms and the grid.

    Without ``data``, ``source`` holds the images of the three splits. With a ``teacher``, that
    is trained first and makes the label maps. Finished runs stay in ``folder``, and a later study
    there reuses those with the same config.
    """

    def __init__(
        self, name: str, source: Path, folder: Path, options: Mapping[str, Any] | None
    ) -> None:
        self.path, self.options = CONFIGS / f'{name}.py', options or {}
        self.root = self.images = self.maps = folder.absolute() / name
        self.plan = self.config({}).experiment
        self.root.mkdir(parents=True, exist_ok=True)
        if 'data' in self.plan:
            self.write_data(source)
        else:
            self.images = source.absolute()

    def config(self, options: Mapping[str, Any]) -> Config:
        folders = {'EXPERIMENT_ROOT': self.images.as_posix(), 'LABEL_MAPS': self.maps.as_posix()}
        with patch.dict(os.environ, folders):
            return load_config(self.path, {**self.options, **options})

    def run_all(self) -> list[Run]:
        # A process's first step also pays for torch's lazy imports, so it is left untimed.
        brief = {EPOCH_SIZE: 1, 'train_cfg.max_epochs': 1, 'param_scheduler': None}
        first = next(iter(self.plan.arms.values()))
        measure(self.config({**first, **brief, 'work_dir': str(self.root / 'warm-up')}))
        runs = [self.teach()] if 'teacher' in self.plan else []
        groups = self.plan.get('groups') or {arm: {'arms': [arm]} for arm in self.plan.arms}
        tests = []
        for name, group in groups.items():
            grid = product(group['arms'], self.plan.rates)
            tried = [self.run(arm, 'val', rate, TUNING_SEED) for arm, rate in grid]
            best = max(tried, key=lambda run: run['accuracy'])
            best['chosen'] = True
            if 'enlargements' in self.plan:
                sides = [self.plan.arms[best['arm']][SIDE] + by for by in self.plan.enlargements]
                scores = [self.rescored(best, side) for side in sides]
                best.update(max(scores, key=lambda one: one['rescored']))
            tests += [(name, best, length) for length in group.get('lengths', [1])]
            runs += tried
        # Arms take turns, so that a change in the machine's load falls on all of them.
        for seed, (name, best, length) in product(self.plan.seeds, tests):
            run = self.run(best['arm'], 'test', best['rate'], seed, length)
            if 'side' in best:
                run.update(self.rescored(run, best['side']))
            runs.append({**run, 'group': name, 'target': groups[name].get('target')})
        return runs

    def write_data(self, idx: Path) -> None:
        stamp, wanted = self.root / 'data.json', json.dumps(self.plan.data)
        if not stamp.exists():
            write_splits(idx, self.root, self.plan.data)
            stamp.write_text(wanted)
        elif stamp.read_text() != wanted:
            raise InputError(f'{self.root} holds other data than {wanted}. Use a new folder.')

    def teach(self) -> Run:
        """Train the teacher on the students' images, and label those with it."""
        run = self._measured({**self.plan.teacher, **_scored_on('test')})
        self.maps = Path(run['folder'], 'maps')
        self.plan = self.config({}).experiment  # Its pipelines now name these maps.
        teacher = Path(run['folder'], 'last_checkpoint').read_text()
        options = '--teacher', teacher, '--size', self.plan.label_size, '--workers', 0
        label = 'label', self.images / 'train', self.maps, *options
        labelling = self._kept(teacher, lambda: {'labelling': command(*label)})
        return _shown({'arm': 'teacher', 'split': 'test', **run, **labelling})

    def run(self, arm: str, split: str, rate: float, seed: int, length: int = 1) -> Run:
        options = {'optim_wrapper.optimizer.lr': rate, 'randomness.seed': seed}
        if length != 1:
            options[EPOCH_SIZE] = length * self.plan.arms[arm][EPOCH_SIZE]
        result = self._measured({**self.plan.arms[arm], **options, **_scored_on(split)})
        return _shown({'arm': arm, 'split': split, 'rate': rate, 'seed': seed, **result})

    def rescored(self, run: Run, side: int) -> Run:
        return self._kept(f'{run["folder"]} {side}', lambda: score(Path(run['folder']), side))

    def _measured(self, options: Mapping[str, Any]) -> Run:
        cfg = self.config(options)
        cfg.pop('experiment')
        read = {name: value for name, value in cfg.to_dict().items() if name.endswith(_READ)}
        key = json.dumps(read, sort_keys=True)
        cfg.work_dir = str(self._place(key))
        return {**self._kept(key, lambda: measure(cfg)), 'folder': cfg.work_dir}

    def _place(self, key: str) -> Path:
        return self.root / hashlib.sha256(key.encode()).hexdigest()[:16]

    def _kept(self, key: str, work: Callable[[], Run]) -> Run:
        path = self._place(key).with_suffix('.json')
        if not path.exists():
            path.write_text(json.dumps(work()))
        return json.loads(path.read_text())


def _scored_on(split: str) -> dict[str, str]:
    return {'val_dataloader.dataset.data_prefix': split}


def _shown(run: Run) -> Run:
    names = ('arm', 'split', 'rate', 'seed', 'images', 'accuracy', 'seconds')
    print(', '.join(f'{name} {run[name]!s:.18}' for name in names if name in run), flush=True)
    return run
