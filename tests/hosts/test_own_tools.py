"""Each host's own ``tools/train.py``, with a config that opts in by ``custom_imports``."""

import runpy
import subprocess
import sys
from collections import Counter
from pathlib import Path

import pytest
import torch

from tests.harness.configs import write_config
from tests.harness.in_process import inspected_pixels
from tests.harness.processes import environment
from tests.harness.recorder import Recorder, records
from tests.hosts import recipes


def opted_in(cfg, folder, whole=True):
    epochs = cfg.train_cfg.max_epochs
    cfg.custom_imports = dict(imports=['mmbatch.apply_compat', 'tests.harness'])
    cfg.train_cfg = dict(type='mmbatch.EpochBasedTrainLoop', max_epochs=epochs)
    cfg.custom_hooks = [*cfg.get('custom_hooks', []), dict(type='Recorder', whole=whole)]
    return str(write_config(cfg, folder))


def tool_of(host):
    return str(Path(pytest.importorskip(host).__file__).parent / '.mim' / 'tools' / 'train.py')


def folders_of(files):
    return Counter(Path(file).parent.name for file in files)


@pytest.fixture
def run_here(monkeypatch):
    """Runs a tool in this process, and returns the steps that its ``Recorder`` kept whole."""
    steps = {}
    monkeypatch.setattr(Recorder, 'after_run', lambda hook, _: steps.update(hook.steps))
    monkeypatch.setenv('LOCAL_RANK', '0')

    def run(*command):
        monkeypatch.setattr(sys, 'argv', list(command))
        runpy.run_path(command[0], run_name='__main__')
        return steps

    return run


def test_mmdet_resumes_in_a_process_that_imports_mmbatch_through_the_config(tmp_path, run_here):
    tool, cfg = tool_of('mmdet'), recipes.yolox(tmp_path)
    cfg.default_hooks.checkpoint.interval = 3
    cfg.train_dataloader.update(num_workers=0, persistent_workers=False)
    config = opted_in(cfg, tmp_path, whole=False)
    run_here(tool, config)
    resume = ['--resume', str(Path(cfg.work_dir, 'epoch_3.pth'))]
    done = subprocess.run(
        [sys.executable, tool, config, *resume],
        env=environment(),
        capture_output=True,
        text=True,
        timeout=300,
    )
    assert done.returncode == 0, done.stderr[-3000:]
    steps = records(cfg.work_dir)
    assert [folders_of(step['items']) for step in steps] == [{'red': 1, 'blue': 3}] * (8 + 2)
    assert steps[8:] == steps[6:8]


def test_mmpose_trains_on_the_batches_that_inspect_shows(tmp_path, real_data, run_here):
    tool, cfg = tool_of('mmpose'), recipes.rtmpose(tmp_path, real_data)
    steps = run_here(tool, opted_in(cfg, tmp_path))
    folders = [folders_of(one.img_path for one in step.samples) for step in steps.values()]
    assert folders == [{'coco': 1, 'aic': 3}] * 6
    assert torch.equal(inspected_pixels(cfg, 6), steps[6].inputs)


@pytest.mark.parametrize('loop', ['mmbatch.EpochBasedTrainLoop', 'EpochBasedTrainLoop'])
def test_mmpretrain_is_balanced_under_either_loop(tmp_path, run_here, loop):
    tool = tool_of('mmpretrain')
    cfg = recipes.resnet(tmp_path, [dict(type='mmbatch.TokenLabelMixup', num_classes=3)])
    cfg.train_dataloader.persistent_workers = False
    steps = run_here(tool, opted_in(cfg, tmp_path), '--cfg-options', f'train_cfg.type={loop}')
    folders = [folders_of(one.img_path for one in step.samples) for step in steps.values()]
    assert folders == [{'class0': 2, 'class1': 2, 'class2': 2}] * 8
