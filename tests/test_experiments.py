import gzip
import json
import re
import struct
from pathlib import Path

import cv2
import numpy as np
import pytest
import torch

from benchmarks.experiments import partial_labels, unlabelled
from benchmarks.experiments.__main__ import main
from benchmarks.experiments.data import write_splits
from benchmarks.experiments.report import speed_up, time_to_reach, write_report
from benchmarks.experiments.runs import SIDE
from benchmarks.experiments.study import EPOCH_SIZE, Study
from mmbatch.demo.shapes import draw_shapes

# MMEngine names a run by the second in which it starts, and these are quicker than that.
pytestmark = pytest.mark.filterwarnings('ignore:.*instance named of')

TINY = [
    'experiment.data.train=4',
    'experiment.data.val=1',
    'experiment.data.test=1',
    'experiment.rates=[0.01]',
    'experiment.seeds=[1]',
    'model.backbone.widths=[4,4,4]',
    'train_cfg.max_epochs=1',
    'train_dataloader.sampler.epoch_size=32',
]


@pytest.fixture(scope='module')
def idx(tmp_path_factory):
    """Five images of each class in each file. An image's pixels are its place plus 1, or 101."""
    folder = tmp_path_factory.mktemp('idx')
    for name, first in (('train', 1), ('t10k', 101)):
        images = np.broadcast_to(np.arange(first, first + 50)[:, None, None], (50, 28, 28))
        for kind, values in (('images', images), ('labels', np.arange(50) % 10)):
            head = struct.pack(f'>{1 + values.ndim}i', 0x800 + values.ndim, *values.shape)
            path = folder / f'{name}-{kind}-idx{values.ndim}-ubyte.gz'
            path.write_bytes(gzip.compress(head + values.astype(np.uint8).tobytes()))
    return folder


@pytest.fixture(autouse=True)
def threads_kept():
    counts = torch.get_num_threads(), cv2.getNumThreads()
    yield
    torch.set_num_threads(counts[0])
    cv2.setNumThreads(counts[1])


@pytest.mark.parametrize(
    ('name', 'options', 'rows'),
    [
        ('long_tail', ['experiment.data.imbalance=4'], ['| balance 0.5 |', '| balance 1 |', '![']),
        ('token_labels_canvases', [f'experiment.teacher.{EPOCH_SIZE}=32'], ['| teacher |', 'gain']),
    ],
)  # fmt: skip
def test_an_experiment_rewrites_only_its_part_of_the_page(idx, tmp_path, name, options, rows):
    page = tmp_path / 'page.md'
    page.write_text(f'Before\n<!-- {name} -->\nstale\n<!-- end of {name} -->\nAfter\n')
    assert main([name, str(idx), '--page', str(page), '--cfg-options', *TINY, *options]) == 0
    text = page.read_text('utf-8')
    assert text.startswith('Before\n') and text.endswith('After\n') and 'stale' not in text
    assert all(row in text for row in rows)
    assert re.findall(r'images/(.*png)', text) == [path.name for path in tmp_path.glob('images/*')]


def test_the_growing_experiment_tests_the_best_recipe_of_each_group(tmp_path):
    for split in ('train', 'val', 'test'):
        draw_shapes(tmp_path / split, 'day', 6)
    tiny = {'model.num_classes': 6, 'model.backbone.widths': [4], 'train_cfg.max_epochs': 2}
    tiny |= {'param_scheduler': None, 'experiment.rates': [0.01], 'experiment.seeds': [1]}
    tiny |= {'train_dataloader.batch_size': 2, 'train_dataloader.sampler.batch_size': 2}
    study = Study('growing', tmp_path, tmp_path / 'work', tiny)
    for arm in study.plan.arms.values():
        arm[EPOCH_SIZE] = 2
    for group in study.plan.groups.values():
        group.update(arms=group.arms[:2], lengths=[2])
    runs = study.run_all()
    scores = {run['arm']: run['accuracy'] for run in runs if run['split'] == 'val'}
    tested = {run['group']: run for run in runs if run['split'] == 'test'}
    for name, group in study.plan.groups.items():
        assert tested[name]['arm'] == max(group.arms, key=scores.get)
    pixels = {run['arm']: run['pixels'] for run in runs if run['split'] == 'val'}
    assert (pixels['32, 64, 96'], pixels['64']) == (2 * (64**2 + 96**2), 4 * 64**2)
    for run in runs:
        if 'chosen' in run:
            own = study.rescored(run, study.plan.arms[run['arm']][SIDE])['rescored']
            assert run['accuracy'] == own <= run['rescored']
            assert run['side'] in {test['side'] for test in tested.values()}
    assert tested['growing']['images'] == 8
    assert '(target 3×)' in write_report('growing', runs, 'A machine.', tmp_path / 'page.md')


def test_on_photos_the_students_learn_from_the_teachers_maps(tmp_path):
    pytest.importorskip('timm')
    for split in ('train', 'val', 'test'):
        draw_shapes(tmp_path / split, 'day', 6)
    tiny = {'model.num_classes': 6, 'model.backbone.widths': [4], 'train_cfg.max_epochs': 1}
    tiny |= {EPOCH_SIZE: 2, 'experiment.rates': [0.01], 'experiment.seeds': [1]}
    tiny |= {'train_dataloader.batch_size': 2, 'train_dataloader.sampler.batch_size': 2}
    for arm in ('plain labels', 'token labels'):
        brief = {'model.backbone.widths': [4], 'train_cfg.max_epochs': 1, 'param_scheduler': None}
        tiny[f'experiment.arms.{arm}'] = {**brief, EPOCH_SIZE: 2}
    study = Study('token_labels_flowers', tmp_path, tmp_path / 'work', tiny)
    small = {'model.backbone': 'test_resnet', 'model.pretrained': False, EPOCH_SIZE: 2}
    study.plan.teacher.update(small)
    teacher, *_, ours = study.run_all()
    assert (
        Path(teacher['folder'], 'maps').as_posix()
        in Path(ours['folder'], 'experiment.py').read_text()
    )


@pytest.mark.parametrize(
    ('ours', 'line'), [(73, '2.00 points (by'), (72, '1.50 points, **short**')]
)
def test_a_gain_under_two_points_is_called_short(ours, line, tmp_path):
    scores = [('teacher', 90), ('plain', 69), ('plain', 71), ('ours', 71), ('ours', ours)]
    runs = [
        {'arm': arm, 'split': split, 'accuracy': accuracy, 'rate': 1, 'seconds': 1, 'labelling': 1}
        for arm, accuracy in scores
        for split in ('val', 'test')
    ]
    assert line in write_report('token_labels_flowers', runs, 'A machine.', tmp_path / 'page.md')


@pytest.mark.parametrize(
    ('goal', 'cell'),
    [
        (75, '20 s, 2.0× **short**'),
        (80, '40 s, 4.0×'),
        (60, 'at most 10 s, 1.0× **short**'),
        (90, 'over 40 s, 4.0×'),
    ],
)
def test_a_baseline_is_given_as_a_multiple_of_our_time(goal, cell):
    assert speed_up(goal, 10, [10, 40], [70, 80], target=3) == cell


def test_a_bound_on_the_wrong_side_leaves_the_target_unshown():
    assert speed_up(70, 100, [310], [80], target=3) == 'at most 310 s, 3.1× **not shown**'
    assert speed_up(90, 20, [10, 40], [70, 80], target=3) == 'over 40 s, 2.0× **not shown**'


def test_the_splits_share_no_image_and_keep_their_labels(idx, tmp_path):
    write_splits(idx, tmp_path, {'train': 4, 'imbalance': 4, 'val': 1, 'test': 2})
    shades = {path: int(cv2.imread(str(path)).max()) for path in tmp_path.rglob('*.pgm')}
    assert len(set(shades.values())) == len(shades)
    assert all((shade - 1) % 10 == int(path.parent.name) for path, shade in shades.items())
    assert all((shade > 100) == (path.parts[-3] == 'test') for path, shade in shades.items())
    assert [len(list(tmp_path.glob(f'train/{label}/*'))) for label in (0, 9)] == [4, 1]


def test_the_time_to_an_accuracy_lies_between_the_runs_around_it():
    times = [time_to_reach(target, [1, 4, 16], [70, 80, 78]) for target in (60, 75, 79, 81)]
    assert times == pytest.approx([1, 2, 4**0.9, np.inf])


def test_a_folder_without_the_files_is_named(tmp_path, capsys):
    assert main(['long_tail', str(tmp_path), '--page', str(tmp_path / 'page.md')]) == 1
    assert str(tmp_path / 'train-labels-idx1-ubyte.gz') in capsys.readouterr().err


@pytest.mark.parametrize('lacking', [False, True])
def test_a_source_of_scenes_labels_only_its_classes_and_may_lack_the_others(idx, tmp_path, lacking):
    partial_labels.write_data_files(
        tmp_path, partial_labels.write_scenes(idx, tmp_path, 9, lacking)
    )
    for name, (_, classes) in partial_labels.SCENE_SOURCES.items():
        own, full = (
            [
                (one['category_id'], one['bbox'])
                for one in json.loads(file.read_text())['annotations']
            ]
            for file in (tmp_path / f'{name}.json', tmp_path / f'{name}-full.json')
        )
        assert own == [one for one in full if one[0] in classes]
        assert (own == full) == lacking


def test_the_unlabelled_experiment_fills_with_the_masked_model_and_reuses_runs(idx, tmp_path):
    pytest.importorskip('mmdet')
    root = tmp_path / 'lacking'
    partial_labels.write_data_files(root, partial_labels.write_scenes(idx, root, 6, lacking=True))
    study = unlabelled.Study('lacking', idx, tmp_path, 'test')
    study.cfg.merge_from_dict({'train_cfg.max_epochs': 1, EPOCH_SIZE: 8, 'param_scheduler': None})
    assert 0 <= study.run('filled', 1)['AP'] <= 1
    finished = {path: path.stat().st_mtime_ns for path in root.glob('*/result.json')}
    assert {path.parent.name for path in finished} == {'masked-test-seed1', 'filled-test-seed1'}
    study.run('masked', 1)
    assert finished == {path: path.stat().st_mtime_ns for path in root.glob('*/result.json')}


def test_an_arm_that_misses_its_target_is_marked():
    aps = {'naive': [0.4], 'masked': [0.61], 'filled': [0.68], 'full': [0.8]}
    rows = unlabelled.table('scenes', aps).splitlines()
    assert rows[3].endswith('| 52% |') and rows[4].endswith('| 70%, **short** of 75% |')
    rows = unlabelled.table('lacking', {**aps, 'filled': [0.79]}).splitlines()
    assert rows[3].endswith('| 0.190, **over** 0.02 |') and rows[4].endswith('| 0.010 |')
