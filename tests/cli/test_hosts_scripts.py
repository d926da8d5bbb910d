"""``train`` and ``test`` take the command lines of the hosts' own scripts."""

import argparse
import ast
import json
import pickle
import runpy
import subprocess
import sys
from importlib import import_module
from importlib.util import find_spec
from pathlib import Path

import cv2
import numpy as np
import pytest
import torch
from mmengine.runner import Runner

from mmbatch import compat
from mmbatch.cli.main import main
from mmbatch.engine import launcher
from mmbatch.engine.launch.script_options import apply_script_defaults
from tests.harness import ROOT
from tests.harness.configs import TOY_CONFIG
from tests.harness.drawn_sources import draw_mice, draw_objects
from tests.harness.processes import environment
from tests.hosts import recipes
from tests.hosts.test_own_data import MASK_RCNN, RESNET, RTMPOSE, short_run

CONFIGS = dict(
    mmdet='mmdet::retinanet/retinanet_r50_fpn_1x_coco.py',
    mmpose='mmpose::body_2d_keypoint/topdown_heatmap/coco/td-hm_res50_8xb64-210e_coco-256x192.py',
    mmpretrain=RESNET,
    mmseg='mmseg::segformer/segformer_mit-b0_8xb2-160k_ade20k-512x512.py',
)


@pytest.fixture(autouse=True)
def elsewhere(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv('LOCAL_RANK', '0')  # The hosts' scripts would leave it set.
    monkeypatch.setattr(Runner, '_log_env', lambda *_: None)


def script_of(host, command):
    if (spec := find_spec(host)) is None:
        pytest.skip(f'needs {host}')
    return Path(spec.origin).parent / '.mim' / 'tools' / f'{command}.py'


@pytest.mark.parametrize('command', ['train', 'test'])
@pytest.mark.parametrize('host', CONFIGS)
def test_every_option_of_the_hosts_script_exists_and_takes_the_same_values(host, command):
    import_module(f'mmbatch.cli.{command}').add_arguments(parser := argparse.ArgumentParser())
    ours = {name: one for one in parser._actions for name in one.option_strings or [one.dest]}
    nodes = ast.walk(ast.parse(script_of(host, command).read_text()))
    calls = [n for n in nodes if getattr(getattr(n, 'func', 0), 'attr', '') == 'add_argument']
    assert len(calls) > 5
    for call in calls:
        theirs = {keyword.arg: ast.unparse(keyword.value) for keyword in call.keywords}
        for action in (ours[name.value] for name in call.args):
            is_flag = theirs.get('action') == "'store_true'"
            assert action.nargs in ((0, '?') if is_flag else (None, '?', '+'))
            assert str(action.choices) == theirs.get('choices', 'None')


class Launched(Exception):  # noqa: N818
    """Carries the config with which a Runner would have been built."""


def stop(cfg, *args, **kwargs):
    raise Launched(cfg)


LINES = [
    ('mmpretrain', 'train', '--no-validate'),
    ('mmpretrain', 'train', '--no-pin-memory --no-persistent-workers --auto-scale-lr'),
    ('mmpretrain', 'test', '--amp a.pth --show-dir pictures --show'),
    ('mmpose', 'train', '--show-dir pictures --interval 3 --cfg-options preprocess_cfg.mean=1'),
    ('mmpose', 'test', 'a.pth --show --cfg-options default_hooks.visualization.interval=7'),
    ('mmpose', 'test', 'a.pth --badcase --show --wait-time 4'),
    ('mmdet', 'test', '--work-dir run a.pth --show --show-dir pictures'),
    ('mmseg', 'test', 'a.pth --show --show-dir pictures --out masks'),
    ('mmseg', 'train', '--resume --cfg-options load_from=iter_8.pth'),
]


@pytest.mark.parametrize(('host', 'command', 'line'), LINES)
def test_a_command_line_gives_the_config_that_the_hosts_script_makes(
    host, command, line, monkeypatch
):
    script, cfg = script_of(host, command), launcher.load_config(CONFIGS[host])
    if 'preprocess_cfg' in line:
        del cfg.model.data_preprocessor
    cfg.dump('config.py')
    words = ['config.py', *line.split()]
    monkeypatch.setattr(sys, 'argv', [str(script), *words])
    monkeypatch.setattr(Runner, 'from_cfg', stop)
    monkeypatch.setattr(launcher, dict(train='train', test='evaluate')[command], stop)
    with pytest.raises(Launched) as theirs:
        runpy.run_path(str(script), run_name='__main__')
    with pytest.raises(Launched) as ours:
        main([command, *words])
    (theirs,), (ours,) = theirs.value.args, ours.value.args
    apply_script_defaults(ours)
    for cfg in (theirs, ours):
        cfg.work_dir = str(launcher.work_dir_of(cfg))
        cfg.default_hooks.visualization.setdefault('out_dir', None)
        if command == 'test':  # It reads only the test loader, and only once.
            cfg.train_dataloader = cfg.val_dataloader = cfg.test_dataloader.persistent_workers = 0
    assert ours.to_dict() == theirs.to_dict()


def untrained(cfg):
    """Save a config and random weights for it. Return the start of a command that tests them."""
    # MMEngine reuses a process's visualizer of the same name, with the folder that it had.
    cfg.visualizer.name = f'{Path.cwd().name}_command'
    cfg.dump('config.py')
    cfg.visualizer.name = f'{Path.cwd().name}_weights'
    runner = launcher.build_runner(cfg, trains=False)
    runner.model.init_weights()
    names = cfg.get('mmbatch_data', {})
    meta = dict(
        classes=names.get('classes'), keypoint_id2name=dict(enumerate(names.get('keypoints', ())))
    )
    torch.save(dict(state_dict=runner.model.state_dict(), meta=dict(dataset_meta=meta)), 'a.pth')
    return ['test', 'config.py', 'a.pth', '--work-dir', 'run']


def unpickled(path):
    return pickle.loads(Path(path).read_bytes())


def test_a_detector_on_sources_dumps_and_draws_each_image_and_takes_tta(tmp_path):
    script_of('mmdet', 'test')
    few = {'test_dataloader.dataset.indices': 2}
    command = untrained(short_run(MASK_RCNN, draw_objects(tmp_path), tmp_path, **few))
    assert main([*command, '--out', 'new/res.pkl', '--show-dir', 'pictures']) == 0
    plain = unpickled('new/res.pkl')
    assert 'counts' in plain[0]['pred_instances']['masks'][0] and 'gt_instances' not in plain[0]
    drawn = {path.name for path in Path('run').glob('*/pictures/*')}
    assert drawn == {Path(sample['img_path']).name for sample in plain}

    cfg = short_run(MASK_RCNN, draw_objects(tmp_path / 'boxes'), tmp_path, **few)
    cfg.model.roi_head.mask_head = cfg.model.roi_head.mask_roi_extractor = None
    cfg.test_evaluator.metric = 'bbox'  # mmdet's TTA merges no masks.
    assert main([*untrained(cfg), '--tta', '--out', 'tta.pkl']) == 0
    assert [len(sample['pred_instances']['bboxes']) > 20 for sample in unpickled('tta.pkl')] == [
        True
    ] * len(plain)


def test_mmposes_out_gets_the_metrics_and_its_dump_the_predictions(tmp_path):
    script_of('mmpose', 'test')
    few = {'test_dataloader.dataset.indices': 1}
    command = untrained(short_run(RTMPOSE, draw_mice(tmp_path), tmp_path, **few))
    assert main([*command, '--out', 'm.pkl', '--dump', 'p.pkl', '--show-dir', 'pictures']) == 0
    assert (
        'coco/AP' in unpickled('m.pkl') and 'keypoints' in unpickled('p.pkl')[0]['pred_instances']
    )
    assert len(list(Path('run').glob('*/pictures/*'))) == len(unpickled('p.pkl'))


def test_a_classifiers_tta_gives_the_predictions_of_mmpretrains_script(tmp_path, monkeypatch):
    script, cfg = script_of('mmpretrain', 'test'), recipes.resnet(tmp_path, None)
    for number, path in enumerate(sorted(tmp_path.rglob('*.png'))):
        cv2.imwrite(
            str(path), np.random.default_rng(number).integers(0, 255, (32, 32, 3), np.uint8)
        )
    cfg.test_dataloader = {
        **cfg.train_dataloader,
        'sampler': dict(type='DefaultSampler', shuffle=False),
    }
    cfg.test_dataloader.persistent_workers = False
    del cfg.test_dataloader.dataset.pipeline[1]
    cfg.test_cfg, cfg.test_evaluator = {}, dict(type='Accuracy')
    command = untrained(cfg)
    monkeypatch.setattr(sys, 'argv', [str(script), *command[1:], '--tta', '--out', 'theirs.pkl'])
    runpy.run_path(str(script), run_name='__main__')
    assert main([*command, '--tta', '--dump', 'ours.pkl', '--out', 'm.json']) == 0
    assert main([*command, '--out', 'plain.pkl']) == 0
    theirs, ours, plain = (
        torch.stack([sample['pred_score'] for sample in unpickled(f'{name}.pkl')])
        for name in ('theirs', 'ours', 'plain')
    )
    assert torch.equal(ours, theirs) and not torch.equal(ours, plain)
    assert 'accuracy/top1' in json.loads(Path('m.json').read_text())


def test_mmsegs_out_is_a_folder_of_masks_also_with_its_tta_pipeline(tmp_path):
    script_of('mmseg', 'test')
    from tests.hosts.test_mmseg import LOADING, PACKING, segformer

    cfg = segformer(tmp_path, 'batch')
    dataset = {
        **cfg.train_dataloader.dataset.datasets[0],
        'pipeline': [*LOADING, PACKING],
        'indices': 2,
    }
    cfg.test_dataloader = dict(dataset=dataset, sampler=dict(type='DefaultSampler', shuffle=False))
    cfg.test_cfg, cfg.test_evaluator = {}, dict(type='IoUMetric')
    cfg.model.backbone.sr_ratios = [1] * 4  # The smallest view is too small to reduce by 8.
    command = [*untrained(cfg), '--tta', '--show-dir', 'pictures', '--interval', '1']
    assert main([*command, '--out', 'masks']) == 0
    assert [cv2.imread(str(path)).shape[:2] for path in Path('masks').iterdir()] == [(56, 80)] * 2
    assert len(list(Path('pictures').rglob('*.png'))) == 2


@pytest.mark.parametrize(
    'line',
    [
        '--tta',
        '--show-dir x',
        '--badcase',
        '--out-item pred',
        '--dump x.json',
        '--out .',
        '--interval 0',
    ],
)
def test_an_option_that_cannot_work_is_refused_by_name(line, capsys):
    assert main(['test', str(TOY_CONFIG), 'a.pth', *line.split()]) == 1
    assert f'{line.split()[0]} ' in capsys.readouterr().err


def test_a_flexible_runner_trains_with_no_swap_and_a_test_keeps_its_saved_config():
    compat.apply()
    options = ['runner_type=FlexibleRunner', 'env_cfg.dist_cfg.backend=gloo', 'env_cfg.mp_cfg.x=0']
    common = [str(TOY_CONFIG), '--work-dir', 'run', '--no-swap']
    assert main(['train', *common, '--cfg-options', *options[:2]]) == 0
    saved = Path('run', TOY_CONFIG.name).read_text()
    assert main(['test', *common, 'run/epoch_2.pth', '--out', 'm.txt']) == 0
    assert (
        json.loads(Path('m.txt').read_text()) and Path('run', TOY_CONFIG.name).read_text() == saved
    )


@pytest.mark.parametrize(
    ('line', 'end'),
    [
        ('dist_test.sh c.py a.pth 2 --tta', 'test.py c.py --launcher pytorch a.pth --tta'),
        ('slurm_test.sh short job c.py a.pth --tta', 'test.py c.py --launcher slurm a.pth --tta'),
        ('slurm_train.sh short job c.py --amp', 'train.py c.py --launcher slurm --amp'),
        ('slurm_train.sh short job c.py', 'train.py c.py --launcher slurm'),
        ('slurm_train.sh short job c.py w', 'train.py c.py --launcher slurm --work-dir w'),
    ],
)
def test_the_shell_scripts_take_the_hosts_arguments(line, end, tmp_path):
    (tmp_path / 'srun').write_text('#!/bin/sh\necho "$@"')
    (tmp_path / 'srun').chmod(0o755)
    env = environment(PYTHON='echo')
    env['PATH'] = f'{tmp_path}:{env["PATH"]}'
    script, *words = line.split()
    assert subprocess.check_output([ROOT / 'tools' / script, *words], env=env, text=True).endswith(
        f'/{end}\n'
    )
