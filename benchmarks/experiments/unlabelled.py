"""Trains RTMDet on partly labelled sources: merged naively, masked, filled, and fully labelled."""

import argparse
import json
import os
import secrets
import shutil
import statistics
import sys
from collections.abc import Mapping, Sequence
from functools import partial
from pathlib import Path
from typing import Any
from unittest.mock import patch

import torch
from mmengine.hooks import Hook
from mmengine.registry import HOOKS
from mmengine.runner import Runner

from benchmarks.experiments import partial_labels
from benchmarks.experiments.__main__ import PAGE, keep_freed_memory
from benchmarks.experiments.report import rewrite
from benchmarks.experiments.runs import RESULT, Run, command
from benchmarks.run import machine, set_threads
from mmbatch.engine.launcher import load_config
from mmbatch.errors import InputError

CONFIG = Path(__file__).parent / 'configs' / 'unlabelled.py'
SEEDS = (1, 2, 3)
ARMS = {
    'naive': 'Naive',
    'masked': 'Masked',
    'filled': 'Masked, then `fill`',
    'full': 'All labelled',
}
#: For each study, the function that writes its data and the size of its images.
STUDIES = {
    'scenes': (partial_labels.write_scenes, partial_labels.SCENE_SIDE),
    'lacking': (partial(partial_labels.write_scenes, lacking=True), partial_labels.SCENE_SIDE),
    'chess': (partial_labels.write_chess, partial_labels.CHESS_SIDE),
}
#: On the scenes, the part of the gap from naive to full labels that an arm is to recover.
RECOVERY_TARGETS = {'masked': 0.5, 'filled': 0.75}
#: Where the sources really lack the classes, the AP that an arm may cost.
COST_TARGET = 0.02


@HOOKS.register_module()
class RecordAP(Hook):
    def before_run(self, runner: Runner) -> None:
        runner.model.to(memory_format=torch.channels_last)  # Quicker on the CPU.

    def after_val_epoch(self, runner: Runner, metrics: Mapping[str, Any]) -> None:
        Path(runner.work_dir, RESULT).write_text(json.dumps({'AP': metrics['coco/bbox_mAP']}))


class Study:
    """The runs of one study, scored on ``split``. Finished runs in ``folder`` are reused."""

    def __init__(self, name: str, data: Path, folder: Path, split: str) -> None:
        self.name, self.root, self.split = name, folder.absolute() / name, split
        write, side = STUDIES[name]
        if not (self.root / 'full-test.yaml').exists():  # It is written last.
            partial_labels.write_data_files(self.root, write(data, self.root))
        with patch.dict(os.environ, {'EXPERIMENT_SIDE': str(side)}):
            self.cfg = load_config(CONFIG)
        self.cfg.custom_hooks.append({'type': 'RecordAP'})

    def run(self, arm: str, seed: int) -> Run:
        if (self.name, arm) == ('lacking', 'full'):  # No label is missing, so it is the same run.
            arm = 'naive'
        folder = self._folder(arm, seed)
        if not (kept := folder / 'result.json').exists():
            shutil.rmtree(folder, ignore_errors=True)  # What a stopped run left.
            folder.mkdir()
            data, seconds = self.root / f'{arm}-{self.split}.yaml', 0.0
            # MMEngine hands a run the visualizer of one with the same name in the same second.
            self.cfg.update(randomness={'seed': seed}, experiment_name=secrets.token_hex(4))
            self.cfg.dump(config := folder / 'experiment.py')
            if arm == 'filled':
                self.run('masked', seed)
                trained = (self._folder('masked', seed) / 'last_checkpoint').read_text()
                masked, data = (
                    self.root / f'masked-{self.split}.yaml',
                    folder / 'data' / 'data.yaml',
                )
                seconds = command('fill', config, trained, '--data', masked, '--out', data.parent)
            seconds += command('train', config, '--data', data, '--work-dir', folder)
            result = {**json.loads((folder / RESULT).read_text()), 'seconds': round(seconds)}
            kept.write_text(json.dumps(result))
            print(f'{self.name}, {arm}, seed {seed}, {self.split}: {result}', flush=True)
        return json.loads(kept.read_text())

    def _folder(self, arm: str, seed: int) -> Path:
        return self.root / f'{arm}-{self.split}-seed{seed}'


def table(name: str, aps: Mapping[str, Sequence[float]]) -> str:
    """Each arm's AP, and how it compares with the target."""
    means = {arm: statistics.mean(own) for arm, own in aps.items()}
    last = 'Cost in AP' if name == 'lacking' else 'Part of the gap recovered'
    rows = [['Training', 'Box AP by seed', 'Mean', last], ['---', '--:', '--:', '--:']]
    for arm, own in aps.items():
        spread = f' ± {statistics.stdev(own):.3f}' if len(own) > 1 else ''
        each, mean = ', '.join(f'{ap:.3f}' for ap in own), f'{means[arm]:.3f}{spread}'
        rows.append([ARMS[arm], each, mean, _verdict(name, arm, means)])
    return '\n'.join(f'| {" | ".join(row)} |' for row in rows)


def _verdict(name: str, arm: str, means: Mapping[str, float]) -> str:
    if arm not in RECOVERY_TARGETS or not {'naive', 'full'} <= means.keys():
        return ''
    if name == 'lacking':
        cost = means['full'] - means[arm]
        return f'{cost:.3f}' + f', **over** {COST_TARGET}' * (cost > COST_TARGET)
    if (gap := means['full'] - means['naive']) <= 0:
        return 'no gap'
    part, target = (means[arm] - means['naive']) / gap, RECOVERY_TARGETS[arm]
    return f'{part:.0%}' + f', **short** of {target:.0%}' * (name == 'scenes' and part < target)


def main(argv: list[str] | None = None) -> int:
    parser = argparse.ArgumentParser(
        'python -m benchmarks.experiments.unlabelled', description=__doc__
    )
    add = parser.add_argument
    add('name', choices=STUDIES)
    add('data', type=Path, help="Fashion-MNIST's four .gz files, or the export of the chess photos")
    add('--work-dir', type=Path, required=True, help='finished runs here are reused')
    add('--split', choices=['val', 'test'], default='test', help='only test rewrites the page')
    add('--arms', nargs='+', choices=ARMS, default=list(ARMS))
    add('--seeds', type=int, nargs='+', default=SEEDS, help='default: 1 2 3')
    add('--page', type=Path, default=PAGE, help='default: docs/experiments.md')
    args = parser.parse_args(argv)

    set_threads(1)
    keep_freed_memory()
    try:
        study = Study(args.name, args.data, args.work_dir, args.split)
        runs = [{arm: study.run(arm, seed) for arm in args.arms} for seed in args.seeds]
    except InputError as error:
        print(f'error: {error}', file=sys.stderr)
        return 1
    aps = {arm: [of_seed[arm]['AP'] for of_seed in runs] for arm in args.arms}
    print(body := f'{table(args.name, aps)}\n\n{machine()}')
    if args.split == 'test':
        rewrite(args.page, f'unlabelled_{args.name}', body)
    return 0


if __name__ == '__main__':
    sys.exit(main())
