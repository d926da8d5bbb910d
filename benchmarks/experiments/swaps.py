"""Trains a small YOLOX-Pose with the host's steps, with ours, and with recent partners."""

import argparse
import json
import os
import statistics
from collections import deque
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any
from unittest.mock import patch

import torch
from mmengine.hooks import Hook
from mmengine.runner import Runner

from benchmarks.run import machine, set_threads
from mmbatch.demo.stick_figures import draw_sets
from mmbatch.engine.launcher import build_runner, load_config

CONFIG = Path(__file__).parent / 'configs' / 'swaps.py'
SETS = {'train': (2000, 0.0), 'unseen': (500, 0.0)}
NUDGE = {'optim_wrapper.optimizer.lr': 0.008001}
ARMS = {
    "host's": {'train_cfg.swap': False},
    'swapped': {},
    'recent partners': {'train_cfg.recent_partners': True},
    "host's, nudged": {'train_cfg.swap': False, **NUDGE},
    'swapped, nudged': NUDGE,
}
Run = dict[str, float]


class Partners(Hook):
    """Notes, for each partner that is fetched, whether it is among the last 256 samples."""

    def __init__(self) -> None:
        self.fetched: list[int] = []
        self.drawn: deque[int] = deque(maxlen=256)
        self.are_recent: list[bool] = []

    def after_val(self, runner: Runner) -> None:
        self.fetched.clear()

    def before_train_iter(self, runner: Runner, batch_idx: int, data_batch: Any = None) -> None:
        own = [sample.img_id for sample in data_batch['data_samples']]
        self.are_recent += [image in self.drawn for image in self.fetched if image not in own]
        self.fetched.clear()
        self.drawn.extend(own)


def measure(options: dict[str, object]) -> Run:
    runner, partners = build_runner(load_config(CONFIG, options)), Partners()
    runner.model.to(memory_format=torch.channels_last)  # Quicker on the CPU.
    runner.register_hook(partners)
    from mmpose.datasets import CocoDataset  # Needs the fixes that building the runner applies.

    fetch = CocoDataset.get_data_info

    def noting(dataset: CocoDataset, index: int) -> dict[str, Any]:
        info = fetch(dataset, index)
        partners.fetched.append(info['img_id'])
        return info

    with patch.object(CocoDataset, 'get_data_info', noting):
        runner.train()
    mixed, final = 100 * runner.message_hub.get_scalar('val/coco/AP').data[0]
    return {'final': final, 'mixed': mixed, 'recent': 100 * statistics.mean(partners.are_recent)}


def run_all(folder: Path, seeds: list[int]) -> dict[str, list[Run]]:
    if not (folder / 'unseen.json').exists():
        draw_sets(folder, SETS)
    os.environ['EXPERIMENT_ROOT'] = folder.absolute().as_posix()
    runs: dict[str, list[Run]] = {arm: [] for arm in ARMS}
    for seed in seeds:
        for place, (arm, options) in enumerate(ARMS.items()):
            work_dir = folder / f'seed{seed}-arm{place}'
            if not (kept := work_dir / 'result.json').exists():
                run = measure({**options, 'randomness.seed': seed, 'work_dir': str(work_dir)})
                kept.write_text(json.dumps(run))
            runs[arm].append(json.loads(kept.read_text()))
    return runs


def table(runs: dict[str, list[Run]]) -> str:
    head = ['Steps', 'Final AP by seed, %', 'Mean', 'Before the last epoch', 'Recent, %']
    rows = [head, ['---', *['--:'] * (len(head) - 1)]]
    for arm, own in runs.items():
        row = [arm, ', '.join(f'{run["final"]:.1f}' for run in own)]
        for aps in [run['final'] for run in own], [run['mixed'] for run in own]:
            spread = f' ± {statistics.stdev(aps):.1f}' if len(aps) > 1 else ''
            row.append(f'{statistics.mean(aps):.1f}{spread}')
        rows.append([*row, f'{statistics.mean(run["recent"] for run in own):.1f}'])
    return '\n'.join(f'| {" | ".join(row)} |' for row in rows)


if __name__ == '__main__':
    parser = argparse.ArgumentParser('python -m benchmarks.experiments.swaps', description=__doc__)
    parser.add_argument('--seeds', type=int, nargs='+', default=range(1, 7), help='default: 1 to 6')
    parser.add_argument('--work-dir', type=Path, help='keep the runs here, and reuse finished ones')
    args = parser.parse_args()
    set_threads(1)
    with TemporaryDirectory() as scratch:
        print(table(run_all(args.work_dir or Path(scratch), args.seeds)), machine(), sep='\n\n')
