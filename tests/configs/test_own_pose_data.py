"""The manual's way from two COCO-format datasets of one's own to a tested model."""

import json
import re
from importlib.util import find_spec

import pytest

from mmbatch.cli.main import main
from mmbatch.demo.stick_figures import draw_sets
from tests import runs

SMALL = [
    'custom_imports.imports=[tests.runs]',
    'default_hooks.recorder.type=Recorder',
    'model.backbone.init_cfg=None',
    'model.backbone.widen_factor=0.125',
    'model.neck.in_channels=32,64,128',
    'model.neck.out_channels=32',
    'model.head.head_module_cfg.widen_factor=0.125',
    'model.data_preprocessor.batch_augments.0.random_size_range=96,96',
    'model.test_cfg.score_thr=0.0',
    'model.test_cfg.nms_pre=3',
    'train_cfg.max_epochs=1',
    'param_scheduler=None',
    'randomness.seed=0',
    *(f'{stage}_dataloader.num_workers=0' for stage in ('train', 'val', 'test')),
]


def write_dataset(folder, count, keypoints):
    draw_sets(folder, {'images': (count, 0.0)})
    coco = json.loads((folder / 'images.json').read_text())
    for each in coco['annotations']:
        each['keypoints'] = [
            each['keypoints'][3 * k + axis] for k in keypoints for axis in range(3)
        ]
        del each['num_keypoints']
    for name in ('train.json', 'val.json'):
        (folder / name).write_text(json.dumps(coco))


@pytest.mark.skipif(find_spec('mmpose') is None, reason='needs mmpose')
def test_the_manuals_config_trains_and_tests_a_skeleton_of_ones_own(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    page = (runs.ROOT / 'docs/pose.md').read_text('utf-8')
    blocks = re.findall(r'```python\n(.*?)```', page, flags=re.DOTALL)
    for name, text in zip(('skeleton.py', 'mice.py'), blocks, strict=True):
        (tmp_path / name).write_text(text)
    write_dataset(tmp_path / 'data/lab', 3, keypoints=(0, 3, 4))
    write_dataset(tmp_path / 'data/field', 2, keypoints=(4, 3))

    assert main(['train', 'mice.py', '--cfg-options', *SMALL]) == 0
    (step,) = runs.records('work_dirs/mice')
    assert sorted(file.split('/')[1] for file in step['items']) == ['field'] * 2 + ['lab'] * 6
    assert {tuple(pose['keypoints_shape'][1:]) for pose in step['poses']} == {(3, 2)}

    test = ['test', 'mice.py', 'work_dirs/mice/epoch_1.pth', '--out', 'metrics.json']
    assert main([*test, '--cfg-options', *SMALL]) == 0
    assert 'coco/AP' in json.loads((tmp_path / 'metrics.json').read_text())
