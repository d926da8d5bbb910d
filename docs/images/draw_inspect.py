"""Draws three long-tailed sources and inspects a run on them: python draw_inspect.py FIGURE.png"""

import sys
import tempfile
from pathlib import Path

from mmbatch.cli.main import main
from mmbatch.demo.shapes import draw_shapes

SOURCES = {'web': ('day', 2400), 'studio': ('day', 600), 'night': ('night', 48)}
CONFIG = """
train_dataloader = dict(
    batch_size=32,
    dataset=dict(type='ConcatDataset', datasets=[
        dict(type='mmbatch.ImageFolder', data_root=root) for root in {roots}]),
    sampler=dict(type='mmbatch.MultiSourceSampler', batch_size=32, balance=0.5,
                 source_ratio={{'0': [6, 3, 1], '40': [2, 2, 1]}}),
    batch_sampler=dict(type='mmbatch.MultiScaleSampler', scales=[64, 32, 48, 80], fix_bs=False))
train_cfg = dict(by_epoch=True, max_epochs=60)
optim_wrapper = dict(optimizer=dict(type='AdamW', lr=0.001))
auto_scale_lr = dict(enable=True, base_batch_size=64)
randomness = dict(seed=0)
"""

with tempfile.TemporaryDirectory() as folder:
    for name, (style, count) in SOURCES.items():
        draw_shapes(Path(folder, name), style, count)
        for place, shape in enumerate(sorted(Path(folder, name).iterdir())):
            images = sorted(shape.iterdir())
            for image in images[max(len(images) // 2**place, 2) :]:
                image.unlink()
    config = Path(folder, 'three_sources.py')
    config.write_text(CONFIG.format(roots=[str(Path(folder, name)) for name in SOURCES]), 'utf-8')
    sys.exit(main(['inspect', str(config), '--world-size', '2', '--output', sys.argv[1]]))
