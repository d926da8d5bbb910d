"""A config that joins two COCO-format datasets of one's own with mmpose's dataset classes."""

import json
import shutil
from importlib.util import find_spec
from pathlib import Path

import pytest

from mmbatch.cli.main import main
from mmbatch.demo.stick_figures import draw_sets
from tests.harness import ROOT
from tests.harness.processes import launch, output
from tests.harness.recorder import records

pytestmark = pytest.mark.skipif(find_spec('mmpose') is None, reason='needs mmpose')
SMALL = [
    'custom_imports.imports=[tests.harness]',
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


@pytest.fixture(autouse=True)
def project(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for name in ('skeleton', 'mice'):
        shutil.copy(ROOT / 'tests/configs/mice' / f'{name}.txt', f'{name}.py')
    write_dataset(tmp_path / 'data/lab', 3, keypoints=(0, 3, 4))
    write_dataset(tmp_path / 'data/field', 2, keypoints=(4, 3))


def test_the_config_trains_and_tests_a_skeleton_of_ones_own(tmp_path):
    for file in tmp_path.rglob('*.json'):  # As Windows saves them.
        text = json.dumps(json.loads(file.read_text()), indent=1)
        file.write_text(text, 'utf-8-sig', newline='\r\n')
    assert main(['train', 'mice.py', '--cfg-options', *SMALL]) == 0
    (step,) = records('work_dirs/mice')
    assert sorted(file.split('/')[1] for file in step['items']) == ['field'] * 2 + ['lab'] * 6
    assert {tuple(pose['keypoints_shape'][1:]) for pose in step['poses']} == {(3, 2)}

    test = ['test', 'mice.py', 'work_dirs/mice/epoch_1.pth', '--out', 'metrics.json']
    assert main([*test, '--cfg-options', *SMALL]) == 0
    metrics = json.loads((tmp_path / 'metrics.json').read_text())
    assert {'coco/AP', 'lab/coco/AP', 'field/coco/AP'} <= metrics.keys()


def edit(file, part, **values):
    """Change every entry of a part. None removes a key."""
    coco = json.loads(Path(file).read_text())
    entries = ({**entry, **values} for entry in coco[part])
    coco[part] = [{k: v for k, v in entry.items() if v is not None} for entry in entries]
    Path(file).write_text(json.dumps(coco))


def edit_one(file, part, **values):
    """Change the second entry of a part."""
    coco = json.loads(Path(file).read_text())
    coco[part][1].update(values)
    Path(file).write_text(json.dumps(coco))


FIELD, VAL = 'data/field/train.json', 'data/lab/val.json'
SECOND = 'train_dataloader.dataset.datasets.1'


@pytest.mark.parametrize(
    ('change', 'option', 'words'),
    [
        (lambda: edit(FIELD, 'annotations', category_id=0), None, [FIELD, 'category_id 0']),
        (lambda: edit(VAL, 'annotations', category_id=2), None, [VAL, 'AP would be 0']),
        (lambda: edit(VAL, 'annotations', area=None), None, [VAL, 'use_area=False']),
        (lambda: edit(FIELD, 'annotations', bbox=None), None, [FIELD, '"bbox"']),
        (lambda: edit(FIELD, 'images', width=None), None, [FIELD, "lacks 'width'"]),
        (lambda: Path(VAL).write_text('{"images": ['), None, [VAL, 'line 1']),
        (
            lambda: edit('data/lab/train.json', 'images', file_name='other.jpg'),
            'val_evaluator.ann_file=data/lab/train.json',
            [VAL, 'same ann_file'],
        ),
        (None, f'{SECOND}.pipeline.0.mapping=[(1,2),(2,1)]', [FIELD, '(2, 1)', 'from 0']),
        (None, f'{SECOND}.pipeline=[]', [FIELD, '2 keypoints', 'KeypointConverter']),
        (lambda: edit_one(FIELD, 'annotations', area=None), None, [FIELD, 'annotation 2', 'null']),
        (lambda: edit_one(VAL, 'annotations', area=None), None, [VAL, 'annotation 2', 'null']),
        (lambda: edit(FIELD, 'annotations', bbox=[0.1, 0.2, 0.3, 0.4]), None, [FIELD, 'in pixels']),
        (lambda: edit_one(FIELD, 'annotations', bbox=None), None, [FIELD, 'annotation 2']),
        (lambda: edit_one(FIELD, 'annotations', image_id='1'), None, [FIELD, 'annotation 2']),
        (lambda: edit_one(FIELD, 'images', id='7'), None, [FIELD, 'image 7', 'whole']),
        (lambda: edit_one(VAL, 'images', id=7.0), None, [VAL, 'image 7.0', 'whole']),
        (
            lambda: shutil.copy(VAL, 'val.JSON'),
            'val_evaluator.ann_file=val.JSON',
            ['Rename val.JSON'],
        ),
        (None, 'train_dataloader.dataset.datasets.0.pipeline=[]', ['lab/train.json', 'to itself']),
    ],
)
def test_a_mistake_in_the_data_is_named_before_the_first_step(capsys, change, option, words):
    if change:
        change()
    assert main(['train', 'mice.py', '--cfg-options', *SMALL, *filter(None, [option])]) == 1
    message = capsys.readouterr().err
    assert all(word in message for word in words), message
    assert not records('work_dirs/mice')


def test_faults_that_reach_no_loss_are_counted_and_the_run_goes_on_but_a_test_does_not(capsys):
    edit_one(VAL, 'annotations', area=float('nan'))
    edit_one('data/lab/train.json', 'annotations', bbox=[200, 5, 20, 20])
    edit_one(FIELD, 'annotations', image_id=9, area=float('nan'))
    assert main(['train', 'mice.py', '--cfg-options', *SMALL]) == 0
    log = capsys.readouterr().out
    assert '1 × box off the image (fault), as in data/lab/images/0001.png' in log
    assert log.count("1 × value that isn't finite (fault)") == 2
    assert '1 × image dropped: it has no annotation' in log
    assert main(['test', 'mice.py', 'work_dirs/mice/epoch_1.pth', '--cfg-options', *SMALL]) == 1
    assert f'In {VAL}, annotation 2 has "area": NaN' in capsys.readouterr().err


def test_every_rank_stops_for_what_the_first_has_found(tmp_path):
    edit_one(FIELD, 'annotations', keypoints=[5, float('inf'), 2, 0, 0, 0])
    run = tmp_path / 'run'
    assert launch('train', tmp_path / 'mice.py', run, '--cfg-options', *SMALL, ranks=2) == [1, 1]
    assert output(run).count('for data/field/images/0001.png. That would make the loss NaN') == 2


def test_a_mapping_that_swaps_left_and_right_is_refused(capsys):
    edit(FIELD, 'categories', keypoints=['Left-Ear', 'Right-Ear'])
    assert main(['train', 'mice.py', '--cfg-options', *SMALL]) == 1
    assert "'Left-Ear' would be trained as the skeleton's 'right_ear'" in capsys.readouterr().err


def test_a_converter_that_the_mode_switch_would_drop_is_refused(capsys):
    with open('mice.py', 'a') as file:
        file.write("train_dataloader['dataset']['pipeline'] = sources['train'][0]['pipeline']\n")
    assert main(['train', 'mice.py', '--cfg-options', *SMALL]) == 1
    assert 'drops its KeypointConverter' in capsys.readouterr().err
