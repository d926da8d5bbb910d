import json
import shutil
from pathlib import Path

import cv2
import numpy as np
import pytest
import torch
from mmengine.config import Config
from mmengine.registry import MODELS, DefaultScope

from mmbatch import compat
from mmbatch.cli.main import main
from mmbatch.demo.shapes import SHAPES, draw_shapes
from mmbatch.demo.stick_figures import draw_sets
from mmbatch.engine.launcher import load_config
from mmbatch.models.token_label_classifier import TokenLabelClassifier
from mmbatch.report.check import files
from mmbatch.report.check.result import check
from tests.harness.configs import write_config
from tests.harness.masks import draw_masks
from tests.harness.pose_runs import pose_config
from tests.hosts.recipes import draw_blocks

NAN = float('nan')


@pytest.fixture(autouse=True)
def project(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    compat.apply()


def config(scope, training, validation=None, **more):
    pytest.importorskip(scope)
    held_out = {'val_dataloader': dict(dataset=validation)} if validation else {}
    values = dict(default_scope=scope, train_dataloader=dict(dataset=training), **held_out, **more)
    return Config(values, format_python_code=False)


def found(cfg):
    return {(row['kind'], Path(row['file']).name) for row in check(cfg).describe()['findings']}


def coco(root, split, **options):
    files = dict(
        ann_file=f'annotations/person_keypoints_{split}2017.json',
        data_prefix=dict(img=f'{split}2017'),
    )
    return dict(type='CocoDataset', data_root=str(root), **files, **options)


def figures(name, **options):
    return dict(type='CocoDataset', ann_file=f'{name}.json', data_prefix=dict(img=name), **options)


def mirror(annotation, lefts=range(1, 17, 2)):
    points = np.reshape(annotation['keypoints'], (17, 3))
    for left in lefts:
        points[[left, left + 1]] = points[[left + 1, left]]
    annotation['keypoints'] = points.ravel().tolist()


def as_corners(annotation, image, path):
    x, y, width, height = annotation['bbox']
    annotation['bbox'] = [x, y, x + width, y + height]


def move_keypoints(annotation, image, path):
    shift = [2.5 * max(annotation['bbox'][2:]), 0, 0]
    annotation['keypoints'] = (
        (np.reshape(annotation['keypoints'], (17, 3)) + shift).ravel().tolist()
    )


def copy_held_out(annotation, image, path):
    held_out = cv2.imread(str(min(path.parents[1].glob('val2017/*'))))
    cv2.imwrite(str(path), cv2.resize(held_out, (image['width'], image['height'])))


PLANTS = {
    'missing_file': lambda a, i, path: path.unlink(),
    'damaged_file': lambda a, i, path: path.write_bytes(path.read_bytes()[:2000]),
    'wrong_size': lambda a, image, path: image.update(width=2 * image['width']),
    'not_finite': lambda a, i, path: a.update(keypoints=[NAN, *a['keypoints'][1:]]),
    'empty_box': lambda a, i, path: a.update(bbox=[*a['bbox'][:3], 0]),
    'box_off_image': lambda a, i, path: a.update(bbox=[700, *a['bbox'][1:]]),
    'box_as_corners': as_corners,
    'box_as_fractions': lambda a, i, path: a.update(bbox=[value / 640 for value in a['bbox']]),
    'no_box': lambda a, i, path: a.pop('bbox'),
    'far_keypoints': move_keypoints,
    'left_right': lambda a, i, path: mirror(a, [5, 7, 9]),
    'in_both_splits': copy_held_out,
}


@pytest.mark.parametrize('mode', ['topdown', 'bottomup'])
def test_correct_data_has_no_fault_and_few_doubts_and_its_drops_are_the_datasets(real_data, mode):
    splits = [
        coco(real_data / 'coco-pose-mini', split, data_mode=mode) for split in ('train', 'val')
    ]
    result = check(config('mmpose', *splits)).describe()
    assert result['faults'] == 0
    assert 16 * result['doubts'] <= sum(source['images'] for source in result['sources'])
    for source, usable in zip(result['sources'], (143, 112), strict=True):
        dropped = [row['count'] for row in source['dropped'] if row['what'] == 'annotation']
        assert source['annotations'] - sum(dropped) == usable
        assert source['samples'] == (usable if mode == 'topdown' else source['images'])


def test_each_planted_fault_is_named_with_its_file(real_data, tmp_path, capsys):
    root = tmp_path / 'coco'
    shutil.copytree(real_data / 'coco-pose-mini', root, copy_function=shutil.copyfile)
    (root / 'train2017').chmod(0o700)
    cfg = config('mmpose', coco(root, 'train', data_mode='bottomup'), coco(root, 'val'))
    before = found(cfg)
    file = root / cfg.train_dataloader.dataset.ann_file
    data = json.loads(file.read_text())
    images = {image['id']: image for image in data['images']}
    whole = {a['image_id']: a for a in data['annotations'][::-1] if a['num_keypoints'] >= 15}
    planted, people = set(), iter(whole.values())
    for (kind, plant), person in zip(PLANTS.items(), people, strict=False):
        image = images[person['image_id']]
        plant(person, image, root / 'train2017' / image['file_name'])
        planted.add((kind, image['file_name']))
    bare = images[next(people)['image_id']]
    data['annotations'] = [a for a in data['annotations'] if a['image_id'] != bare['id']]
    file.write_text(json.dumps(data))

    assert len(planted) == len(PLANTS) and found(cfg) - before == planted
    assert main(['check', str(write_config(cfg, tmp_path))]) == 1
    printed = capsys.readouterr().out
    assert all(name in printed for name in [bare['file_name'], *dict(planted).values()])
    assert cv2.imread(printed.rpartition('Saved ')[2].strip()).std() > 10


@pytest.mark.parametrize('lefts', [range(1, 17, 2), [1], [5, 7, 9], [11, 13, 15]], ids=str)
def test_a_swap_is_a_doubt_that_leaves_the_status_at_0(tmp_path, capsys, lefts):
    draw_sets(tmp_path, {'day': (12, 0)})
    data = json.loads(Path('day.json').read_text())
    largest = max(data['annotations'], key=lambda each: each['keypoints'][3] - each['keypoints'][6])
    mirror(largest, lefts)
    Path('day.json').write_text(json.dumps(data))
    assert (
        main(['check', str(write_config(config('mmpose', figures('day')), tmp_path)), '--json'])
        == 0
    )
    (doubt,) = json.loads(capsys.readouterr().out)['findings']
    assert (doubt['kind'], doubt['annotation']) == ('left_right', largest['id'])


def test_only_what_the_dataset_gives_is_read_and_can_stop_a_run(tmp_path):
    draw_sets(tmp_path, {'day': (4, 0)})
    data = json.loads(Path('day.json').read_text())
    data['annotations'][1]['iscrowd'] = 1
    for each in data['annotations']:
        each['keypoints'][0] = NAN
    Path('day.json').write_text(json.dumps(data))
    Path('day/0003.png').unlink()
    checked = check(config('mmpose', figures('day', indices=2)))
    assert [(f.kind, f.stops) for _, f in checked.findings()] == [
        ('not_finite', stops) for stops in (True, False, True, False)
    ]


def test_a_detectors_drops_are_those_of_mmdet(tmp_path):
    source = draw_blocks(tmp_path, (8, 1), [])['datasets'][0]
    data = json.loads(Path('red.json').read_text())
    changes = [{'bbox': [NAN, 1, 5, 5]}, {'bbox': [5, 5, 0, 9]}, {'category_id': 7}, {'area': 0}]
    changes += [{'bbox': [20, 20, 60, 60]}, {'segmentation': [[1, 2, NAN, 4, 5, 6]]}]
    for each, change in zip(data['annotations'], changes, strict=False):
        each.update(change)
    data['categories'].reverse()
    Path('red.json').write_text(json.dumps(data))
    checked = check(config('mmdet', dict(source, filter_cfg=dict(filter_empty_gt=True))))
    (one,), result = checked.checks, checked.describe()
    assert [(row['kind'], Path(row['file']).name) for row in result['findings']] == [
        ('not_finite', '0.png'),
        ('not_finite', '5.png'),
        ('empty_box', '1.png'),
        ('box_as_corners', '4.png'),
        ('unknown_class', '2.png'),
        ('class_order', 'red.json'),
    ]
    kept = sum(len(one.dataset.get_data_info(i)['instances']) for i in range(len(one.dataset)))
    assert sum(map(len, one.labels.dropped.values())) == 8 - kept == 4
    assert one.labels.used.sum() == len(one.dataset) == 7


def test_a_segmenters_masks_are_checked(tmp_path):
    source = draw_masks(tmp_path, 7)
    Path('masks/0.png').unlink()
    Path('masks/1.png').write_bytes(b'junk')
    wrong = np.zeros((8, 8)), np.full((48, 64), 3), np.ones((48, 64, 3)), np.full((48, 64), 255)
    for number, mask in enumerate(wrong, 2):
        cv2.imwrite(f'masks/{number}.png', mask.astype(np.uint8))
    kinds = [
        'missing_file',
        'damaged_file',
        'wrong_size',
        'unknown_class',
        'unknown_class',
        'empty_mask',
    ]
    expected = {(kind, f'{number}.png') for number, kind in enumerate(kinds)}
    assert found(config('mmseg', source)) == expected
    # Without class 0, the value 3 is the last class.
    reduced = found(config('mmseg', dict(source, reduce_zero_label=True)))
    assert reduced == expected - {('unknown_class', '3.png')}


def shapes(root, *steps):
    pipeline = [dict(type='mmbatch.LoadImage'), *steps, dict(type='mmbatch.PackClsInputs')]
    return dict(type='mmbatch.ImageFolder', data_root=root, pipeline=pipeline)


def test_every_file_is_read_once_whatever_repeats_it(monkeypatch):
    draw_shapes(Path('day'), 'day', 12)
    read, reader = [], files.read_bgr
    monkeypatch.setattr(files, 'read_bgr', lambda path: read.append(path) or reader(path))
    repeated = dict(type='RepeatDataset', times=3, dataset=shapes('day'))
    result = check(
        config('mmengine', repeated, dict(shapes('day'), indices=2)), workers=3
    ).describe()
    assert sorted(read) == sorted(map(str, Path('day').rglob('*.*')))
    assert [row['kind'] for row in result['findings']] == ['in_both_splits'] * 2


def test_a_classifiers_files_are_all_named_and_blank_images_are_no_duplicates():
    for split in ('train', 'val'):
        Path(split, 'a').mkdir(parents=True)
        cv2.imwrite(f'{split}/a/blank.png', np.zeros((9, 9), np.uint8))
    Path('train/a/empty.jpg').touch()
    Path('train/a/text.png').write_text('no image')
    cv2.imwrite('val/a/deep.png', np.arange(81, dtype=np.uint16).reshape(9, 9))
    assert found(config('mmengine', dict(shapes('train'), with_sizes=True), shapes('val'))) == {
        ('damaged_file', 'empty.jpg'),
        ('damaged_file', 'text.png'),
        ('unread_file', 'deep.png'),
    }


def test_a_recipe_that_mixes_images_gives_each_sample_a_loss_of_its_own(real_data, tmp_path):
    pytest.importorskip('mmpose')
    few = {'train_dataloader.dataset.datasets.0.indices': 2, 'val_dataloader': None}
    cfg = load_config(pose_config(tmp_path, 'rtmo-s', real_data, few))
    with DefaultScope.overwrite_default_scope('mmpose'):
        torch.save(MODELS.build(cfg.model).state_dict(), 'weights.pth')
    before = [one.values for one in check(cfg, 'weights.pth').losses]
    cfg.train_dataloader.dataset.datasets[0].indices = 1
    after = [one.values for one in check(cfg, 'weights.pth').losses]
    assert list(map(len, before)) == [2, 2, 3] and np.isfinite(np.concatenate(before)).all()
    assert np.concatenate(after[1:]) == pytest.approx(np.concatenate(before[1:]))


def test_swapped_labels_have_the_highest_losses(tmp_path, capsys):
    rng, names, swapped = np.random.default_rng(0), ['$a$', '[b]', 'c'], set()
    for number in range(60):
        label = (number + (number < 4)) % 3
        path = Path('colours', names[label], f'{number}.png')
        path.parent.mkdir(parents=True, exist_ok=True)
        cv2.imwrite(
            str(path),
            (rng.integers(0, 99, (16, 16, 3)) + 150 * np.eye(3)[number % 3]).astype(np.uint8),
        )
        swapped |= {str(path)} if number < 4 else set()
    backbone = dict(type='mmbatch.SmallCNN', widths=(4, 4, 4), depth=1)
    model = dict(type='mmbatch.TokenLabelClassifier', backbone=backbone, num_classes=3)
    cfg = config('mmengine', shapes('colours', dict(type='mmbatch.RandomFlip')), model=model)
    cfg.train_dataloader.update(batch_size=20, sampler=dict(type='DefaultSampler'))
    cfg.train_cfg, cfg.randomness = dict(by_epoch=False, max_iters=30), dict(seed=0)
    cfg.optim_wrapper, cfg.work_dir = dict(optimizer=dict(type='AdamW', lr=0.03)), 'run'
    cfg.default_hooks = dict(checkpoint=dict(type='CheckpointHook', by_epoch=False, interval=30))
    path = str(write_config(cfg, tmp_path))
    assert main(['train', path]) == 0
    capsys.readouterr()

    command = ['check', path, '--checkpoint', 'run/iter_30.pth']
    assert main([*command, '--json']) == 0
    result = json.loads(capsys.readouterr().out)
    ranking = result['sources'][0]['ranking']
    assert {row['file'] for row in ranking[:4]} == swapped and len(ranking) == 60
    assert result['sources'][0]['loss'] == pytest.approx(np.mean([row['loss'] for row in ranking]))
    assert result['figures'] == ['run/check_loss.png']
    assert main([*command, '--cfg-options', 'model.backbone.depth=2']) == 1
    assert "doesn't fit the config's model" in capsys.readouterr().err


@pytest.mark.parametrize(
    ('scales', 'shape'), [([32, (24, 16)], (32, 32)), ([(45, 39), 16], (32, 40))]
)
def test_losses_are_measured_at_the_largest_scale_that_training_uses(monkeypatch, scales, shape):
    draw_shapes(Path('day'), 'day', 6)
    model = dict(type='mmbatch.TokenLabelClassifier', backbone=dict(type='mmbatch.SmallCNN'))
    cfg = config('mmengine', shapes('day', dict(type='mmbatch.ResizeToPlan')), model=model)
    cfg.model.num_classes = len(SHAPES)
    cfg.train_dataloader.batch_sampler = dict(type='mmbatch.MultiScaleSampler', scales=scales)
    torch.save(MODELS.build(cfg.model).state_dict(), 'weights.pth')
    seen, forward = set(), TokenLabelClassifier.forward

    def watched(model, inputs, *args, **options):
        seen.add(inputs.shape[2:])
        return forward(model, inputs, *args, **options)

    monkeypatch.setattr(TokenLabelClassifier, 'forward', watched)
    check(cfg, 'weights.pth')
    assert seen == {shape}
