"""The configs of the manual's page on hosts build their loaders, given data."""

import re

import pytest

from mmbatch.engine.launcher import load_config
from mmbatch.report.step import batches_at
from tests.harness import ROOT
from tests.harness.masks import draw_masks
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


def test_the_detector_example_groups_by_shape(tmp_path):
    cfg = example(tmp_path, 'mmdet: other detectors')
    on_blocks(
        cfg.train_dataloader.dataset, recipes.draw_blocks(tmp_path, (4, 1), [])['datasets'][0]
    )
    (batch,) = batches_at(cfg, 1)
    assert len({sample.img_shape for sample in batch.arguments['data_samples']}) == 1
    assert batch.run.loop.dataloader.sampler.aspect_ratios is not None


def test_the_mmseg_example_resizes_masks_with_the_batch(tmp_path):
    cfg = example(tmp_path, 'mmseg')
    drawn = draw_masks(tmp_path, 2)
    cfg.train_dataloader.dataset.update(
        {key: drawn[key] for key in ('data_root', 'data_prefix', 'img_suffix', 'serialize_data')}
    )
    (batch,) = batches_at(cfg, 1)
    shape = batch.arguments['inputs'].shape[2:]
    assert batch.arguments['data_samples'][0].gt_sem_seg.shape == shape != (512, 512)
