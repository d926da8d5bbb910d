"""RTMO with mmpose's own preprocessor and batch resize, swapped on two ranks and with EMA."""

import json
from pathlib import Path

import pytest
import torch

from mmbatch.engine.checkpoint.reading import read_checkpoint
from tests.harness.pose_runs import pose_config
from tests.harness.processes import finish
from tests.harness.recorder import records

pytest.importorskip('mmpose')
pytest.importorskip('mmdet')
STOCK = {
    'model.data_preprocessor.type': 'PoseDataPreprocessor',
    'model.data_preprocessor.batch_augments.0.type': 'BatchSyncRandomResize',
    'train_dataloader.collate_fn.type': 'pseudo_collate',
    'train_dataloader.num_workers': 1,
    'train_dataloader.batch_size': 2,
    'train_dataloader.sampler.batch_size': 2,
    'train_cfg.type': 'EpochBasedTrainLoop',
}


@pytest.fixture(scope='module')
def run(tmp_path_factory, real_data):
    """Return the config that a finished run has saved, and its work folder."""
    folder = tmp_path_factory.mktemp('swapped')
    config = pose_config(folder, 'rtmo-s', real_data, STOCK)
    finish('train', config, folder / 'whole', ranks=2)
    saved = folder / 'saved.py'
    saved.write_text((folder / 'whole' / Path(config).name).read_text())
    return saved, folder / 'whole'


def test_both_ranks_keep_the_swaps_through_the_dataset_switch(run):
    saved, whole = run
    log = (whole / 'rank0.log').read_text()
    for name in ('PoseDataPreprocessor', 'BatchSyncRandomResize', 'fast_collate'):
        assert f'-> mmbatch.{name}' in log and f'mmbatch.{name}' not in saved.read_text()
    assert 'fast_collate replaces pseudo_collate' in log.partition('New Pipeline')[2]
    first, second = records(whole, 0), records(whole, 1)
    assert [step['shape'] for step in first] == [step['shape'] for step in second]
    assert len({step['shape'][2] for step in first}) > 1
    switched = [path for step in first + second if step['epoch'] for path in step['items']]
    assert switched and all('data/coco' in path for path in switched)


def test_the_saved_config_resumes_exactly_after_the_dataset_switch(run, tmp_path):
    saved, whole = run
    finish('train', saved, tmp_path, '--resume', whole / 'epoch_2.pth', ranks=2)
    for rank in range(2):
        assert records(tmp_path, rank) == [s for s in records(whole, rank) if s['epoch'] == 2]
    resumed, unbroken = (read_checkpoint(str(f / 'epoch_3.pth')) for f in (tmp_path, whole))
    for key in ('state_dict', 'ema_state_dict'):
        torch.testing.assert_close(resumed[key], unbroken[key], rtol=0, atol=0)


def test_the_test_command_makes_the_same_swaps_and_gives_the_metrics_of_validation(run, tmp_path):
    saved, whole = run
    options = ['test_dataloader.num_workers=0', 'test_dataloader.dataset.indices=4']
    out = ['--out', tmp_path / 'metrics.json', '--cfg-options', *options]
    finish('test', saved, tmp_path, whole / 'epoch_3.pth', *out)
    assert '-> mmbatch.PoseDataPreprocessor' in (tmp_path / 'rank0.log').read_text()
    (validation,) = records(whole, kind='val')
    metrics = json.loads((tmp_path / 'metrics.json').read_text())
    assert metrics['coco/AP'] == validation['metrics']['coco/AP']
