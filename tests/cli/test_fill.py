import json

import pytest
import torch
import yaml
from mmengine.registry import MODELS, init_default_scope
from mmengine.structures import InstanceData

from mmbatch import Sources, compat
from mmbatch.cli.main import main
from mmbatch.datasets.filled import Filled, FoundBox, write_filled
from mmbatch.engine.filling import add_boxes
from mmbatch.engine.launcher import load_config
from tests.harness.partial_sources import BOX, CLASSES, rtmdet, write_sources
from tests.harness.small_configs import make_small

compat.apply()
pytest.importorskip('mmdet')
#: The checkpoint has the classes in another order than the data file.
TRAINED = ('bird', 'cat', 'dog')


def save_detector(folder, sees, name='rtmdet_l'):
    """Save a config, and a model that sees one class all over any image."""
    cfg = rtmdet(folder, name=name)
    cfg.model.bbox_head.num_classes = len(TRAINED)
    cfg.model.test_cfg.max_per_img = 4
    cfg.dump(folder / 'config.py')
    init_default_scope('mmdet')
    torch.manual_seed(0)
    head = (model := MODELS.build(cfg.model)).bbox_head
    for layer in head.rtm_cls:
        layer.bias.data = torch.tensor([8.0 if name == sees else -8.0 for name in TRAINED])
    for layer in head.rtm_reg:
        layer.bias.data.fill_(0.7)
    for layer in getattr(head, 'rtm_kernel', ()):
        layer.bias.data[-1] = 50  # Each mask covers the image.
    meta = dict(dataset_meta=dict(classes=TRAINED))
    torch.save(dict(state_dict=model.state_dict(), meta=meta), folder / 'model.pth')


def fill(folder, data, *options):
    (folder / 'data.yaml').write_text(yaml.safe_dump(data, sort_keys=False))
    files = folder / 'config.py', folder / 'model.pth', '--data', folder / 'data.yaml'
    return main(['fill', *map(str, files), '--out', str(folder / 'out'), *options])


def labelled_by(dataset):
    classes = dataset.metainfo['classes']
    return {
        source.source_name: {n for n, is_so in zip(classes, source.labelled, strict=True) if is_so}
        for source in dataset.datasets
    }


def test_fill_adds_the_missing_class_by_name_to_copies_of_the_training_labels(tmp_path, capsys):
    data = write_sources(tmp_path / 'my data', count=3)
    data['sources']['cats'] |= dict(val=data['sources']['cats']['train'], annotates=['cat'])
    (tmp_path / 'my data' / 'kittens' / '1.png').write_bytes(b'no image')
    before = {path: path.read_bytes() for path in (tmp_path / 'my data').rglob('*.*')}
    save_detector(tmp_path, sees='dog')
    assert fill(tmp_path, data) == 0

    assert before == {path: path.read_bytes() for path in (tmp_path / 'my data').rglob('*.*')}
    written = {path.name for path in (tmp_path / 'out').iterdir()}
    assert written == {'cats.json', 'kittens.json', 'data.yaml', 'least-certain.png'}
    coco = json.loads((tmp_path / 'out' / 'cats.json').read_text())
    names = {category['id']: category['name'] for category in coco['categories']}
    added = [one for one in coco['annotations'] if one.get('model_labelled')]
    given = [(names[one['category_id']], one['bbox']) for one in coco['annotations'][:3]]
    assert given == [('cat', BOX)] * 3 and len(added) == len(coco['annotations']) - 3
    assert {(names[one['category_id']], one['score'] > 0.4) for one in added} == {('dog', True)}
    printed = capsys.readouterr().out
    assert ['cats', 'dog', str(len(added)), '3'] in [row.split()[:4] for row in printed.split('\n')]
    assert ['pets', 'cat', '0'] in [row.split()[:3] for row in printed.split('\n')]
    assert str(tmp_path / 'my data' / 'kittens' / '1.png') in printed

    (tmp_path / 'out').rename(tmp_path / 'moved')
    train, val = (Sources(tmp_path / 'moved' / 'data.yaml', split) for split in ('train', 'val'))
    assert train.metainfo['classes'] == TRAINED
    assert labelled_by(train)['cats'] == labelled_by(train)['kittens'] == {'cat', 'dog'}
    assert labelled_by(val) == {'cats': {'cat'}, 'pets': {'dog', 'bird'}}
    assert train[0]['img_path'] == str(tmp_path / 'my data' / 'cats' / '0.png')


def test_masks_are_filled_too_and_so_is_a_class_that_rename_drops(tmp_path):
    data = write_sources(tmp_path, count=2)
    data['sources']['pets']['rename'] = dict(dog=None)
    save_detector(tmp_path, sees='dog', name='rtmdet-ins_l')
    assert fill(tmp_path, data) == 0
    pets = Sources(tmp_path / 'out' / 'data.yaml', task='masks').datasets[2]
    objects = [one for index in range(2) for one in pets.get_data_info(index)['instances']]
    dogs = [one for one in objects if TRAINED[one['bbox_label']] == 'dog']
    assert len(objects) - 1 == len(dogs) == pets.annotations.is_model_labelled.sum() > 0
    assert all(one['mask'] for one in objects)


def test_a_yolo_image_without_labels_stays_a_background(tmp_path):
    data = write_sources(tmp_path, count=2)
    (tmp_path / 'yolo' / 'labels').mkdir(parents=True)
    (tmp_path / 'cats').rename(tmp_path / 'yolo' / 'images')
    (tmp_path / 'yolo' / 'labels' / '0.txt').write_text('0 0.5 0.5 0.5 0.5')
    (tmp_path / 'yolo' / 'data.yaml').write_text('train: images\nnames: [cat]')
    data['sources']['cats'] = dict(path=str(tmp_path / 'yolo' / 'data.yaml'))
    dataset = Sources(data, task='boxes')
    filled = Filled(dataset.datasets[0], [FoundBox(0, 1, 0.9, [1, 1, 6, 6], None)])
    file = write_filled(dataset, [filled], tmp_path)
    cats = Sources(file, filter_cfg=dict(filter_empty_gt=True), task='boxes').datasets[0]
    assert [cats.shows_background(index) for index in range(len(cats))] == [False, True]


def test_ssd_can_fill(tmp_path):
    cfg = load_config('mmdet::ssd/ssdlite_mobilenetv2-scratch_8xb24-600e_coco.py')
    cfg.model.bbox_head.num_classes = len(TRAINED)
    make_small(cfg, 64).dump(tmp_path / 'config.py')
    init_default_scope('mmdet')
    weights = MODELS.build(cfg.model).state_dict()
    torch.save(dict(state_dict=weights, meta=dict(CLASSES=TRAINED)), tmp_path / 'model.pth')
    assert fill(tmp_path, write_sources(tmp_path, count=1)) == 0


def test_an_object_never_gets_a_second_class(tmp_path):
    filled = Filled(Sources(write_sources(tmp_path, count=2)).datasets[0])
    cases = [
        ('dog', 0.9, [4, 4, 24, 14]),  # It overlaps the labelled cat by exactly 0.5.
        ('dog', 0.5, [4, 15, 24, 24]),
        ('bird', 0.8, [24, 24, 32, 32]),
        ('dog', 0.7, [24, 25, 32, 32]),  # The same object, and less certain.
        ('cat', 0.9, [0, 26, 6, 32]),  # The source labels its cats.
        ('bird', 0.39, [26, 0, 32, 6]),
    ]
    names, scores, boxes = zip(*cases, strict=True)
    predicted = InstanceData(
        labels=torch.tensor([CLASSES.index(name) for name in names]),
        scores=torch.tensor(scores),
        bboxes=torch.tensor(boxes).float(),
    )
    add_boxes(filled, 0, predicted, min_score=0.4)
    assert [box.box for box in filled.boxes] == [boxes[2], boxes[1]]
    assert filled.already_labelled == {CLASSES.index('dog'): 1}


def test_fill_refuses_what_it_cannot_do_and_replaces_nothing(tmp_path, capsys):
    data = write_sources(tmp_path, count=2)
    save_detector(tmp_path, sees='dog')
    complete = {'sources': {'cats': {**data['sources']['cats'], 'annotates': 'all'}}}
    for content, options, told in [
        (data, ['--min-score', '40'], '--min-score'),
        (data, ['--cfg-options', 'model.bbox_head.stacked_convs=2'], "doesn't fit"),
        (data, ['--cfg-options', 'model.bbox_head.feat_channels=4'], "doesn't fit"),
        (complete, [], 'None needs filling'),
        (data, ['--out', str(tmp_path)], 'is not empty'),
    ]:
        assert fill(tmp_path, content, *options) == 1
        assert told in capsys.readouterr().err
    assert not list(tmp_path.glob('out/*'))
