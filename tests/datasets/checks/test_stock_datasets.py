"""Mistakes in the hosts' own datasets: `check` calls each a fault, and a run stops for it."""

import json
from pathlib import Path

import pytest
import torch
from mmengine.config import Config
from mmengine.registry import DATASETS

from mmbatch import MultiSourceSampler, compat
from mmbatch.cli.main import main
from mmbatch.demo.stick_figures import draw_sets
from mmbatch.errors import InputError
from mmbatch.report.check.result import check
from tests.datasets.formats.exports import coco, write
from tests.harness.configs import write_config
from tests.hosts import recipes

PETS = ((1, 'cat'), (2, 'dog'))
WHOLE = {'area': 384, 'iscrowd': 0, 'segmentation': [[8, 12, 24, 12, 24, 36]]}
RUN_LENGTHS = {'size': [48, 64], 'counts': [3000, 72]}
LOAD = dict(type='LoadAnnotations', with_mask=True)


@pytest.fixture(autouse=True)
def project(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    compat.apply()


def faults(scope, *training, validation=None, hooks=(), **joining):
    """Return each fault's file and text, and whether it stops a run."""
    pytest.importorskip(scope)
    kind = 'ConcatDataset' if scope == 'mmdet' else 'CombinedDataset'
    joined = dict(type=kind, datasets=list(training), **joining) if training[1:] else training[0]
    loaders = {'train_dataloader': dict(dataset=joined)}
    loaders |= {'val_dataloader': dict(dataset=validation)} if validation else {}
    checked = check(
        Config(dict(default_scope=scope, custom_hooks=hooks, **loaders), format_python_code=False),
        None,
        1,
    )
    json.dumps(checked.describe())
    found = [(one.labels.origin, f) for one, f in checked.findings() if f.level == 'fault']
    return [(f'{origin}: {finding.text}', finding.stops) for origin, finding in found]


def detection(name, classes=('cat', 'dog'), categories=PETS, changes=({},), edit=None, **options):
    """Write a file whose annotations are of the category 2, and return its dataset's config."""
    content = coco(f'{name}.jpg', [WHOLE | each for each in changes], categories)
    for annotation in content['annotations']:
        for key in [key for key, value in annotation.items() if value is ...]:
            del annotation[key]
    if edit:
        edit(content)
    write(Path(), {f'{name}.json': content, f'{name}.jpg': None})
    files = dict(ann_file=f'{name}.json', data_prefix=dict(img=''), serialize_data=False)
    return dict(type='CocoDataset', metainfo=dict(classes=classes), **files | options)


def assert_one_stop(found, *words):
    ((text, stops),) = found
    assert stops and all(word in text for word in words), text


@pytest.mark.parametrize(
    ('classes', 'categories', 'words'),
    [
        (('cat', 'dog'), [(2, 'dog')], "'dog' gets the label 0, which is 'cat'"),
        (('cat', 'dog'), [(2, 'dog'), (1, 'cat')], "'dog' gets the label 0, which is 'cat'"),
        (('crack',), [(0, 'crack'), (2, 'crack')], "lists 'crack' twice"),
        (('cat', 'dog'), [(1, 'cat'), (2, 'Dog')], "'Dog' is spelled 'dog'"),
    ],
)
def test_a_category_that_would_get_another_label_stops_a_run(classes, categories, words):
    wrong = detection('a', classes, categories)
    assert_one_stop(faults('mmdet', wrong), 'a.json', words)
    assert_one_stop(faults('mmdet', detection('b', ('dog',)), validation=wrong)[:1], 'a.json')


@pytest.mark.parametrize(
    ('classes', 'categories'),
    [
        (('dog', 'cat'), [(2, 'dog')]),
        (('dog',), [(0, 'pets'), *PETS]),
        ('dog', [(2, 'dog')]),
        (('crack', 'crack'), [(0, 'crack'), (2, 'crack')]),
    ],
)
def test_categories_that_get_their_own_labels_pass(classes, categories):
    assert not faults('mmdet', detection('a', classes, categories))


def test_datasets_with_their_own_classes_cant_share_a_label():
    cats, dogs = detection('a', ('cat',), [(2, 'cat')]), detection('b', ('dog',))
    found = faults('mmdet', cats, dogs, ignore_keys=['classes'])
    assert_one_stop(found, "b.json: 'dog' has the label 0, but in a.json, 'cat' has the label 0")
    assert_one_stop(faults('mmdet', detection('c'), validation=dogs), "'dog' has the label 1")
    # A test set may have its own name for a class, and a model may be told the names.
    assert not faults('mmdet', cats, validation=dogs)
    told = [dict(each, return_classes=True) for each in (cats, dogs)]
    assert not faults('mmdet', *told, ignore_keys=['classes'])


@pytest.mark.parametrize(
    ('change', 'words'),
    [
        ({'area': ...}, 'annotation 1 has no "area"'),
        ({'area': '384'}, 'annotation 1 has "area": "384"'),
        ({'bbox': [8, None, 16, 24]}, 'annotation 1 has "bbox": [8, null'),
        ({'bbox': ['8', 12, 16, 24]}, 'annotation 1 has "bbox": ["8"'),
        ({'bbox': ...}, 'annotation 1 has no "bbox"'),
        ({'category_id': ...}, 'annotation 1 has no "category_id"'),
        ({'id': 0}, 'two annotations have the id 0'),
        ({'iscrowd': '0'}, 'annotation 1 has "iscrowd": "0"'),
        *(
            ({'segmentation': mask}, 'annotation 1 has no valid "segmentation"')
            for mask in (..., [], None, WHOLE['segmentation'][0], {'counts': [1], 'size': [1, 1]})
        ),
    ],
    ids=str,
)
def test_an_annotation_that_mmdet_would_crash_on_is_named(change, words):
    dataset = detection('a', changes=[{}, change], pipeline=[LOAD])
    assert_one_stop(faults('mmdet', dataset), 'a.json', words)


@pytest.mark.parametrize(
    ('edit', 'words'),
    [
        (lambda content: content['categories'][0].pop('name'), 'category 1 has no "name"'),
        (lambda content: content['categories'][1].update(name=None), 'category 2 has "name": null'),
        (lambda content: content['images'][0].pop('width'), 'image 1 has no "width"'),
        (
            lambda content: content['images'].insert(0, coco()['images'][0]),
            'two images have the id',
        ),
    ],
)
def test_a_malformed_category_or_image_is_named(edit, words):
    write(Path(), {'a.jpg': None})
    assert_one_stop(faults('mmdet', detection('b', edit=edit)), 'b.json', words)


def test_only_what_is_loaded_or_scored_must_be_there():
    bare = detection('a', changes=[{'segmentation': [], 'iscrowd': ...}])
    short = detection(
        'b', changes=[{'segmentation': [[1, 2]]}, {'segmentation': RUN_LENGTHS}], pipeline=[LOAD]
    )
    assert not faults('mmdet', bare, short)
    ((text, stops),) = faults('mmdet', short, validation=bare)
    assert 'a.json: annotation 0 has no "iscrowd"' in text and not stops


def test_a_source_of_backgrounds_is_named_with_the_option_that_rejects_it():
    crop = dict(type='RandomCrop', crop_size=(32, 32))
    rooms = detection('rooms', changes=[], pipeline=[crop], serialize_data=True)
    assert_one_stop(faults('mmdet', detection('a'), rooms), 'rooms', 'allow_negative_crop=True')
    assert not faults('mmdet', dict(rooms, pipeline=[dict(crop, allow_negative_crop=True)]))
    hooks = [dict(type='PipelineSwitchHook', switch_pipeline=[crop])]
    assert_one_stop(faults('mmdet', dict(rooms, pipeline=[]), hooks=hooks), 'PipelineSwitchHook')
    with pytest.raises(InputError, match='rooms.json .* set filter_empty_gt=False'):
        faults('mmdet', dict(rooms, filter_cfg=dict(filter_empty_gt=True)))


def test_a_source_of_backgrounds_keeps_its_share_under_repeat_factors():
    pytest.importorskip('mmdet')
    parts = [detection('a'), detection('rooms', changes=[])]
    dataset = DATASETS.build(dict(type='mmdet.ConcatDataset', datasets=parts))
    sampler = MultiSourceSampler(dataset, 4, [1, 3], balance='repeat_factor', epoch_size=4, seed=0)
    assert sorted(sampler) == [0, 1, 1, 1]


def test_train_and_test_stop_before_the_first_step(tmp_path, capsys):
    pytest.importorskip('mmdet')
    cfg = recipes.yolox(tmp_path)
    blue = json.loads(Path('blue.json').read_text())
    Path('blue.json').write_text(json.dumps({**blue, 'categories': blue['categories'][1:]}))
    assert main(['train', str(write_config(cfg, tmp_path))]) == 1
    assert "blue.json, the category 'blue' gets the label 0" in capsys.readouterr().err

    dataset = dict(
        cfg.train_dataloader.dataset.dataset.datasets[1], metainfo=dict(classes=['blue'])
    )
    cfg.test_dataloader = dict(dataset=dataset, sampler=dict(type='DefaultSampler'))
    cfg.test_cfg, cfg.test_evaluator, cfg.custom_hooks = {}, dict(type='CocoMetric'), []
    torch.save({'state_dict': {}, 'meta': {'dataset_meta': {'classes': ['red', 'blue']}}}, 'a.pth')
    assert main(['test', str(write_config(cfg, tmp_path)), 'a.pth', '--allow-missing-weights']) == 1
    assert "'blue' is class 1 in the checkpoint, but class 0" in capsys.readouterr().err


COCO_SKELETON = dict(metainfo=dict(from_file='configs/_base_/datasets/coco.py'))
SAME = [(index, index) for index in range(17)]


def people(name, mapping=None, count=17, names=None, **options):
    draw_sets(Path(), {name: (1, 0)})
    content = json.loads(Path(f'{name}.json').read_text())
    for each in content['annotations']:
        each['keypoints'] = each['keypoints'][: 3 * count]
    content['categories'][0]['keypoints'] = names
    Path(f'{name}.json').write_text(json.dumps(content))
    converter = [dict(type='KeypointConverter', num_keypoints=17, mapping=mapping)] * bool(mapping)
    files = dict(ann_file=f'{name}.json', data_prefix=dict(img=name), serialize_data=False)
    return {'type': 'CocoDataset', 'pipeline': converter, **files, **options}


@pytest.mark.parametrize(
    ('options', 'words'),
    [
        (dict(count=3, names=['nose', 'R_Eye', 'L_Eye'], mapping=SAME[:3]), "'R_Eye' would be"),
        (dict(count=14, type='CrowdPoseDataset', mapping=[(0, 6), (1, 5)]), 'the pair (0, 6)'),
        (dict(names=['nose', 'right eye', *'abcdefghijklmno']), "the skeleton's 'left_eye'"),
        (dict(count=14, type='CrowdPoseDataset'), 'give 14 keypoints'),
        (dict(count=14, mapping=SAME), 'has the pair (14, 14)'),
    ],
)
def test_keypoints_that_dont_fit_the_skeleton_stop_a_run(options, words):
    found = faults('mmpose', people('a'), people('b', **options), **COCO_SKELETON)
    assert_one_stop(found, 'b.json', words)


def test_a_files_stale_names_dont_stop_a_converter_that_fits_its_metainfo():
    stale = ['right_shoulder', 'left_shoulder', *'abcdefghijkl']
    source = people('b', [(0, 5), (1, 6)], 14, stale, type='CrowdPoseDataset')
    assert not faults('mmpose', people('a'), source, **COCO_SKELETON)


def test_a_lone_dataset_cant_flip_keypoints_that_its_skeleton_lacks():
    lone = people('a', count=14, pipeline=[dict(type='RandomFlip')])
    assert_one_stop(faults('mmpose', lone), 'give 14 keypoints')
