"""The configs of the manual's page on hosts build their loaders, given data."""

import re

import pytest

from mmbatch.engine.launcher import load_config
from mmbatch.report.step import batches_at
from tests.harness import ROOT
from tests.hosts import recipes

PAGE = (ROOT / 'docs' / 'hosts.md').read_text('utf-8')


def example(folder, heading):
    text = re.search(rf'## {heading}\n.*?```python\n(.*?)```', PAGE, re.DOTALL)[1]
    pytest.importorskip(heading.partition(':')[0])
    (folder / 'example.py').write_text(text, 'utf-8')
    return load_config(folder / 'example.py', {'randomness.seed': 0})


def on_blocks(source, drawn):
    source.update({key: value for key, value in drawn.items() if key != 'pipeline'})


def test_the_yolox_example_mixes_three_to_one(tmp_path):
    cfg = example(tmp_path, 'mmdet: YOLOX')
    drawn = recipes.draw_blocks(tmp_path, (4, 4), [])['datasets']
    for pair in zip(cfg.train_dataloader.dataset.dataset.datasets, drawn, strict=True):
        on_blocks(*pair)
    (batch,) = batches_at(cfg, 1)
    assert sum(index >= 4 for index in batch.indices) == 2
    assert batch.arguments['inputs'].shape[2] in range(480, 801, 32)


def test_the_mask_example_gives_masks_at_a_planned_height(tmp_path):
    cfg = example(tmp_path, 'mmdet: mask models')
    on_blocks(
        cfg.train_dataloader.dataset, recipes.draw_blocks(tmp_path, (4, 1), [])['datasets'][0]
    )
    (batch,) = batches_at(cfg, 1)
    masks = batch.arguments['data_samples'][0].gt_instances.masks
    assert batch.indices.scale[1] in (640, 704, 800)
    assert (masks.height, masks.width) == batch.arguments['inputs'].shape[2:]
