"""`mmbatch check --data`, in each format."""

import json
from pathlib import Path

import cv2
import pytest
from mmengine.logging import MMLogger

from mmbatch import Sources
from mmbatch.cli.main import main
from mmbatch.engine.launch.run_checks import _check_labels
from mmbatch.errors import InputError
from tests.datasets.formats.exports import YOLO_LINE, coco, jpeg, voc, write

POLYGON = {'segmentation': [[8, 12, 24, 12, 24, 36]]}
POSE = {'keypoints': [10, 14, 2, 12, 20, 2, 14, 30, 2]}
PEOPLE = coco(annotations=[POSE, {**POSE, 'bbox': [60, 40, 3, 3]}, {'keypoints': [None] * 9}])
PEOPLE['categories'][1]['keypoints'] = ['nose', 'belly', 'tail']
EXPORTS = {
    'COCO': (
        {'a.json': coco(annotations=[{}, {'bbox': [70, 2, 5, 5]}, {'image_id': 7}]), 'a.jpg': None},
        {('box_off_image', 'a.jpg', 1), ('no_image', 'a.json', 2)},
        2,
    ),
    'COCO keypoints': (
        {'a.json': PEOPLE, 'a.jpg': None},
        {('far_keypoints', 'a.jpg', 1), ('malformed', 'a.jpg', 2)},
        1,
    ),
    'COCO masks': (
        {'a.json': coco(annotations=[POLYGON, {**POLYGON, 'bbox': [8, 9, 0, 4]}]), 'a.jpg': None},
        {('empty_box', 'a.jpg', 1)},
        1,
    ),
    'YOLO': (
        {
            'classes.txt': 'cat\ndog',
            'images/a.jpg': None,
            'images/b.jpg': b'',
            'labels/a.txt': f'{YOLO_LINE}0 0.5 0.5 0 0.1',
            'labels/c.txt': YOLO_LINE,
        },
        {('empty_box', 'a.jpg', 2), ('damaged_file', 'b.jpg', None), ('no_image', 'c.txt', None)},
        1,
    ),
    'VOC': (
        {
            'a.xml': voc(scale=(640, 480)),
            'b.xml': voc(box=(9, 9, 9, 20)),
            'a.jpg': None,
            'b.jpg': None,
        },
        {('wrong_size', 'a.jpg', None), ('empty_box', 'b.jpg', 1)},
        1,
    ),
}


@pytest.fixture(autouse=True)
def project(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def report(path, capsys):
    status = main(['check', '--data', str(path), '--json', '--workers', '1'])
    result = json.loads(capsys.readouterr().out)
    assert status == bool(result['faults'])
    found = {(f['kind'], Path(f['file']).name, f['annotation']) for f in result['findings']}
    assert len(found) == len(result['findings'])
    return result, found


@pytest.mark.parametrize('format', EXPORTS)
def test_wrong_labels_are_named_counted_and_drawn(tmp_path, capsys, format):
    files, findings, dropped = EXPORTS[format]
    result, found = report(write(tmp_path / 'pets', files), capsys)
    assert found == findings and 'dog' in str(result['name_tables'][0]['rows'])
    rows = result['sources'][0]['dropped']
    assert sum(row['count'] for row in rows if row['what'] == 'annotation') == dropped
    assert cv2.imread(result['figures'][0]).std() > 10


def test_class_folders_and_backgrounds_have_their_images_read(tmp_path, capsys):
    write(tmp_path, {'pets/cat/a.jpg': None, 'pets/dog/b.jpg': b'', 'rooms/c.jpg': None})
    assert report('pets', capsys)[1] == {('damaged_file', 'b.jpg', None)}
    sources = dict(shop=dict(train='shop/a.json'), rooms=dict(train='rooms', background=True))
    write(tmp_path, {'shop/a.json': coco(), 'shop/a.jpg': None, 'data.yaml': dict(sources=sources)})
    result, found = report('data.yaml', capsys)
    assert not found and [source['images'] for source in result['sources']] == [1, 1]


def test_a_missing_image_stops_a_run_but_a_dropped_annotation_does_not(tmp_path, capsys):
    content = coco(annotations=[{}, {'bbox': [None] * 4}])
    content['images'].append(coco('b.jpg', id=2)['images'][0])
    write(tmp_path, {'pets/a.json': content, 'pets/a.jpg': None, 'pets/b.jpg': None})
    logger = MMLogger.get_instance('checks')
    _check_labels({'test': Sources('pets')}, logger)
    assert '1 × annotation dropped: its box is not four finite numbers' in capsys.readouterr().out
    Path('pets/b.jpg').unlink()
    with pytest.raises(InputError, match='a.json names .*b.jpg, which does not exist'):
        _check_labels({'training': Sources('pets')}, logger)
    capsys.readouterr()
    assert ('missing_file', 'b.jpg', None) in report('pets', capsys)[1]


PAINTED = {'segmentation': {'size': [48, 64], 'counts': [3000, 72]}, 'iscrowd': 1}


@pytest.mark.parametrize(
    ('content', 'image', 'message'),
    [
        (coco(), jpeg(orientation=6), 'a.jpg is 48×64, .* An EXIF tag may turn it'),
        (coco(width=128, height=96), None, 'a.jpg is 64×48, but its annotation says 128×96'),
        (coco(annotations=[PAINTED, PAINTED, {}]), None, "2 of the 3 annotations of 'dog' have"),
        (coco(annotations=[{'bbox': [30, 20, 60, 40]}] * 3), None, 'most boxes fit only as x1'),
    ],
    ids=['turned', 'resized', 'crowds', 'corners'],
)
def test_labels_that_would_be_misplaced_or_ignored_stop_a_run(tmp_path, content, image, message):
    dataset = Sources(write(tmp_path / 'pets', {'a.json': content, 'a.jpg': image}))
    with pytest.raises(InputError, match=message):
        _check_labels({'training': dataset}, MMLogger.get_instance('checks'))


def test_a_rounded_size_and_a_crowd_are_only_counted(tmp_path, capsys):
    content = coco(annotations=[{}, {'iscrowd': 1}], width=65)
    dataset = Sources(write(tmp_path / 'pets', {'a.json': content, 'a.jpg': None}))
    _check_labels({'training': dataset}, MMLogger.get_instance('counts'))
    assert '1 × annotation dropped: it is a crowd' in capsys.readouterr().out
    assert report('pets', capsys)[1] == {('wrong_size', 'a.jpg', None)}
