"""Start-up.

The CPU time of a fresh process. A run is one step of a small model, so nearly all its time goes to
imports.
"""

import resource
import subprocess
import sys
import tempfile
from collections.abc import Iterator
from pathlib import Path

from benchmarks.harness import Figure
from mmbatch.demo.shapes import draw_shapes

CONFIG = """
model = dict(
    type='mmbatch.TokenLabelClassifier',
    backbone=dict(type='mmbatch.SmallCNN', widths=(8, 8, 8), depth=1),
    num_classes=6)
train_dataloader = test_dataloader = dict(
    batch_size=6,
    sampler=dict(type='DefaultSampler'),
    dataset=dict(type='mmbatch.ImageFolder', data_root='images', pipeline=[
        dict(type='mmbatch.LoadImage'),
        dict(type='mmbatch.CenterCrop', scale=32),
        dict(type='mmbatch.PackClsInputs')]))
train_cfg = dict(by_epoch=True, max_epochs=1)
test_cfg, test_evaluator = dict(), dict(type='mmbatch.Accuracy')
optim_wrapper = dict(optimizer=dict(type='SGD', lr=0.01))
work_dir = 'work'
"""
COMMANDS = ('train', 'test', 'inspect', 'label', 'doctor', 'demo')
RUNNER = 'from mmengine import Config; from mmengine.runner import Runner'
STOCK = RUNNER + "; Runner.from_cfg(Config.fromfile('config.py')).{}()"
FIRST_BATCH = 'from {} import {} as S; next(iter(S(range(1000), {}seed=0)))'


def seconds(folder: str, *arguments: str, runs: int, status: int = 0) -> float:
    def spent() -> float:
        return sum(resource.getrusage(resource.RUSAGE_CHILDREN)[:2])

    times = []
    for _ in range(runs):
        before = spent()
        done = subprocess.run([sys.executable, *arguments], cwd=folder, capture_output=True)
        if done.returncode != status:
            raise RuntimeError(f'{arguments} failed: {done.stderr.decode()[-2000:]}')
        times.append(spent() - before)
    return min(times)


def figure(work: str, peer_name: str, peer: float, ours: float, most: float = 0) -> Figure:
    target = f'{most:g} of it or less' if most else ''
    met = not most or ours <= most * peer
    return Figure(work, peer_name, f'{peer:.2f} s', f'{ours:.2f} s', target, met)


def cases() -> Iterator[Figure]:
    with tempfile.TemporaryDirectory() as folder:
        draw_shapes(Path(folder, 'images'), 'day', 6)
        Path(folder, 'config.py').write_text(CONFIG)

        def script(text: str, runs: int = 1) -> float:
            return seconds(folder, '-c', text, runs=runs)

        def command(line: str, runs: int = 1, status: int = 0) -> float:
            return seconds(folder, '-m', 'mmbatch', *line.split(), runs=runs, status=status)

        times = script('import mmengine'), script('import mmbatch')
        yield figure('`import mmbatch`', '`import mmengine`', *times, 0.5)
        stock = script(FIRST_BATCH.format('mmengine.dataset', 'DefaultSampler', ''), 2)
        ours = script(FIRST_BATCH.format('mmbatch', 'MultiSourceSampler', '8, '), 2)
        yield figure("A sampler's first index", "MMEngine's `DefaultSampler`", stock, ours, 1.25)
        runner = 'importing `Runner`', script(RUNNER)
        slowest = max(command(f'{name} --help') for name in COMMANDS)
        yield figure("The slowest command's `--help`", *runner, slowest, 0.5)
        refusal = command('train none.py', status=1)
        yield figure('`train` refuses a missing config', *runner, refusal, 0.5)
        for name, line in (('train', 'config.py'), ('test', 'config.py work/epoch_1.pth')):
            times = script(STOCK.format(name), 2), command(f'{name} {line}', 2)
            yield figure(f'`{name}`', f'`Runner.{name}`', *times, 1.25)
