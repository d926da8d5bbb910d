import os

import numpy as np
import pytest

from mmbatch.datasets.formats.annotations import Annotations
from mmbatch.datasets.formats.exports import find_split, find_splits
from mmbatch.datasets.formats.reading import files_read, read_split, task_of
from mmbatch.errors import InputError
from tests.datasets.formats.exports import BOX, YOLO_LINE, coco, objects, read, voc, write

NAMES = 'names: [cat, dog]\n'


def both(files, train='train', val='val'):
    """Return the files for two splits, in which SPLIT and NAME stand for the split and an image."""
    found = {}
    for split, name in ((train, 'a'), (val, 'b')):
        for path, content in files.items():
            path = path.replace('SPLIT', split).replace('NAME', name)
            found[path] = content(split, name) if callable(content) else content
    return found


def coco_in(folder=''):
    return lambda split, name: coco(f'{folder}{name}.jpg')


YOLO = both({'images/SPLIT/NAME.jpg': None, 'labels/SPLIT/NAME.txt': YOLO_LINE})
YOLO_BY_SPLIT = both({'SPLIT/images/NAME.jpg': None, 'SPLIT/labels/NAME.txt': YOLO_LINE})
LAYOUTS = {
    'COCO': both(
        {
            'annotations/instances_SPLIT2017.json': coco_in(),
            'annotations/person_keypoints_SPLIT2017.json': coco('other.jpg'),
            'annotations/captions_SPLIT2017.json': coco('other.jpg'),
            'SPLIT2017/NAME.jpg': None,
        }
    ),
    'COCO from Roboflow': both(
        {'SPLIT/_annotations.coco.json': coco_in(), 'SPLIT/NAME.jpg': None}, val='valid'
    ),
    'COCO from CVAT': both(
        {'annotations/instances_SPLIT.json': coco_in(), 'images/SPLIT/NAME.jpg': None},
        'Train',
        'Validation',
    ),
    'COCO from Label Studio': both(
        {'SPLIT/result.json': coco_in('..\\..\\media\\upload\\4\\'), 'SPLIT/images/NAME.jpg': None}
    ),
    'COCO with backslashes': both({'SPLIT.json': coco_in('Images\\'), 'images/NAME.jpg': None}),
    'CrowdPose': both(
        {
            'json/crowdpose_SPLIT.json': coco_in(),
            'json/crowdpose_trainval.json': coco('other.jpg'),
            'images/NAME.jpg': None,
        }
    ),
    'AI Challenger': both(
        {
            'annotations/aic_SPLIT.json': coco_in(),
            'ai_challenger_keypoint_SPLIT_2017/keypoint_SPLIT_images_2017/NAME.jpg': None,
        }
    ),
    'YOLO': {
        **YOLO,
        'data.yaml': f'path: .\ntrain: images/train\nval: [images/val]\ntest:\n{NAMES}',
    },
    'YOLO from another machine': {
        **YOLO,
        'pets.yml': f'path: /content/pets\ntrain: images/train\nval: D:\\p\\images\\val\n{NAMES}',
    },
    'YOLO from Roboflow': {
        **YOLO_BY_SPLIT,
        'data.yaml': f'train: ../train/images\nval: ../val/images\nnc: 2\n{NAMES}',
    },
    'YOLO from CVAT': {
        **YOLO,
        **both({'SPLIT.txt': lambda split, name: f'data/images/{split}/{name}.jpg\n'}),
        'data.yaml': 'train: train.txt\nValidation: val.txt\nnames:\n  0: cat\n  1: dog\n',
    },
    'YOLO with a class file': {**YOLO, 'classes.txt': 'cat\ndog\n'},
    'YOLO with a class file above its splits': {**YOLO_BY_SPLIT, 'classes.txt': 'cat\ndog\n'},
    'Darknet': both(
        {
            'obj.names': 'cat\ndog\n',
            'obj_SPLIT_data/NAME.jpg': None,
            'obj_SPLIT_data/NAME.txt': YOLO_LINE,
            'SPLIT.txt': lambda split, name: f'data/obj_{split}_data/{name}.jpg\n',
        },
        val='valid',
    ),
    'VOC': both(
        {
            'VOC2012/Annotations/NAME.xml': voc(),
            'VOC2012/JPEGImages/NAME.jpg': None,
            'VOC2012/ImageSets/Main/SPLIT.txt': lambda split, name: f'{name}\n',
            'VOC2012/ImageSets/Main/dog_SPLIT.txt': 'a 1\nb -1\n',
        }
    ),
    'VOC from Roboflow': both({'SPLIT/NAME.xml': voc(), 'SPLIT/NAME.jpg': None}),
    'VOC from FiftyOne': both({'SPLIT/labels/NAME.xml': voc(), 'SPLIT/data/NAME.jpg': None}),
    'Darknet from FiftyOne': both(
        {
            'SPLIT/obj.names': 'cat\ndog\n',
            'SPLIT/images.txt': lambda split, name: f'data/{name}.jpg\n',
            'SPLIT/data/NAME.jpg': None,
            'SPLIT/data/NAME.txt': YOLO_LINE,
        }
    ),
    'YOLO from CVAT, an export for each split': both(
        {
            'SPLIT/data.yaml': f'train: train.txt\n{NAMES}',
            'SPLIT/train.txt': lambda split, name: f'data/images/train/{name}.jpg\n',
            'SPLIT/images/train/NAME.jpg': None,
            'SPLIT/labels/train/NAME.txt': YOLO_LINE,
        }
    ),
    'COCO from CVAT, with images in no subset': both(
        {'annotations/instances_SPLIT.json': coco_in(), 'images/SPLIT/NAME.jpg': None}, 'default'
    ),
    'VOC by split': both({'annotations/SPLIT/NAME.xml': voc(), 'images/SPLIT/NAME.jpg': None}),
}


@pytest.mark.parametrize('layout', LAYOUTS)
def test_each_tools_layout_gives_the_same_labels(tmp_path, layout):
    splits = find_splits(write(tmp_path, LAYOUTS[layout]))
    assert list(splits) == ['train', 'val']
    for (name, split), image in zip(splits.items(), ('a.jpg', 'b.jpg'), strict=True):
        found = read_split(split)
        assert objects(found) == [(image, 'dog', BOX)] and not found.notes
        assert os.path.isfile(found.path(0)) and found.scales.tolist() == [[64, 48]]
        assert split == find_split(tmp_path, name)
        assert {found.label_files[0] or split.path} <= set(files_read(split))


@pytest.mark.parametrize(
    ('layout', 'path'),
    [
        ('COCO', 'annotations/instances_val2017.json'),
        ('COCO from Roboflow', 'valid'),
        ('YOLO', 'data.yaml'),
        ('YOLO', 'images/val'),
        ('YOLO', 'labels/val'),
        ('YOLO from Roboflow', 'val'),
        ('Darknet', 'valid.txt'),
        ('VOC', 'VOC2012/ImageSets/Main/val.txt'),
    ],
)
def test_a_split_may_be_given_by_its_own_file_or_folder(tmp_path, layout, path):
    split = find_split(write(tmp_path, LAYOUTS[layout]) / path, 'val')
    assert objects(read_split(split)) == [('b.jpg', 'dog', BOX)]


def test_the_task_chooses_among_cocos_files(tmp_path):
    splits = find_splits(write(tmp_path, LAYOUTS['COCO']), task='keypoints')
    assert splits['val'].path.endswith('person_keypoints_val2017.json')


def test_trainval_is_never_validated_on_its_own_part(tmp_path):
    files = {name.replace('/train.', '/trainval.'): text for name, text in LAYOUTS['VOC'].items()}
    assert list(find_splits(write(tmp_path, files))) == ['train']


@pytest.mark.parametrize('layout', ['YOLO from CVAT', 'Darknet'])
def test_an_export_without_its_images_takes_them_from_the_given_folder(tmp_path, layout):
    files = {name: text for name, text in LAYOUTS[layout].items() if not name.endswith('.jpg')}
    photos = write(tmp_path / 'photos', dict.fromkeys(['a.jpg', 'b.jpg']))
    found = read(write(tmp_path / 'export', files), 'val', images=photos)
    assert objects(found) == [('b.jpg', 'dog', BOX)]


def test_a_split_that_an_export_lacks_is_an_error_only_when_it_is_used(tmp_path):
    yaml = f'train: ../train/images\ntest: ../test/images\n{NAMES}'
    write(tmp_path / 'export', {**YOLO_BY_SPLIT, 'data.yaml': yaml})
    write(tmp_path, {'test/images/c.jpg': None, 'test/labels/c.txt': YOLO_LINE})
    splits = find_splits(tmp_path / 'export')
    with pytest.raises(InputError, match='data.yaml names test/images, which does not exist'):
        read_split(splits['test'])
    with pytest.raises(InputError, match='has no val split'):
        read_split(find_split(tmp_path / 'export', 'val'))


@pytest.mark.parametrize(
    ('files', 'message'),
    [
        ({'a.jpg': None}, 'background: true'),
        ({'rooms/a.jpg': None}, 'background: true'),
        ({'a.json': coco(), 'b.json': coco()}, 'Either .*a.json or .*b.json'),
        ({'a_train.json': coco(), 'a_default.json': coco()}, 'Either .*train.json or .*default'),
        ({'a.json': coco(), 'pictures/a.jpg': None}, "Can't find the images .* `images`"),
        ({'a.json': coco(), 'images/a.jpg': None, 'a.jpg': None}, 'Both .* hold the images'),
        ({'images/a.jpg': None, 'labels/a.txt': YOLO_LINE}, 'no class names'),
        ({'annotations.xml': '<annotations/>'}, 'begins with <annotations>'),
    ],
)
def test_an_export_that_cant_be_told_is_refused_with_the_fix(tmp_path, files, message):
    with pytest.raises(InputError, match=message):
        read(write(tmp_path, files), task='boxes')


def test_the_given_folder_of_images_counts(tmp_path):
    write(tmp_path, {'a.json': coco(), 'a.jpg': None, 'pictures/a.jpg': None})
    found = read(tmp_path / 'a.json', images=tmp_path / 'pictures')
    assert found.paths() == [str(tmp_path / 'pictures' / 'a.jpg')]


def test_a_background_has_images_and_no_rows(tmp_path):
    write(tmp_path, {'rooms/a.jpg': None, 'b.jpg': b'damaged'})
    found = read_split(find_split(tmp_path, 'train', background=True))
    assert list(found.files) == ['rooms/a.jpg'] and found.scales.tolist() == [[64, 48]]
    assert not found.rows(0) and not found.dropped('boxes')
    assert [note[:2] for note in found.notes] == [('damaged_file', str(tmp_path / 'b.jpg'))]


def test_a_folder_of_exports_is_not_taken_for_class_folders(tmp_path):
    write(tmp_path / 'shop', YOLO_BY_SPLIT)
    write(tmp_path / 'street', LAYOUTS['COCO'])
    with pytest.raises(InputError, match='holds several exports'):
        find_splits(tmp_path)


def test_class_folders_and_label_lists_give_a_row_for_each_image(tmp_path):
    files = dict.fromkeys(['train/bus/a.jpg', 'train/train/b.jpg', 'val/bus/c.jpg'])
    rows = 'file,label,set\ntrain/bus/a.jpg,bus,Train\nval/bus/c.jpg,bus,valid\n'
    write(tmp_path, {**files, 'list.csv': rows, 'ids.txt': 'train/bus/a.jpg 7\n'})
    for path in (tmp_path, tmp_path / 'list.csv'):
        found = read(path, 'val')
        assert task_of(found) == 'classification'
        assert [row[:2] for row in objects(found, 'classification')] == [('c.jpg', 'bus')]
    assert read(tmp_path / 'train').class_names == ['bus', 'train']
    ids = read(tmp_path / 'ids.txt')
    assert (ids.class_ids, ids.classes.tolist(), ids.has_class_names) == ([7], [0], False)


def test_the_arrays_can_be_stored_and_mapped(tmp_path):
    mask = {'segmentation': [[1, 2, 30, 4, 5, 26]], 'id': 'é'}
    found = read(write(tmp_path, {'a.json': coco('é.jpg', [mask]), 'é.jpg': None}))
    arrays, plain = found.to_arrays()
    for name, array in arrays.items():
        np.save(tmp_path / name, array, allow_pickle=False)
    mapped = {name: np.load(tmp_path / f'{name}.npy', mmap_mode='r') for name in arrays}
    again = Annotations.from_arrays(mapped, plain)
    assert objects(again, 'masks') == [('é.jpg', 'dog', BOX)]
    assert again.segmentation(0) == mask['segmentation'] and again.name_of(0) == 'annotation é'


@pytest.mark.parametrize(
    ('name', 'format', 'images', 'rows', 'dropped'),
    [
        ('chess', 'coco', 260, 2494, 0),
        ('cones-and-cubes', 'yolo', 225, 530, 0),
        ('blood-cells', 'voc', 292, 3943, 2),
    ],
)
def test_real_exports_are_read_whole(real_data, name, format, images, rows, dropped):
    found = [read(real_data / name, split) for split in ('train', 'val')]
    assert {each.format for each in found} == {format} and not any(each.notes for each in found)
    assert sum(os.path.isfile(path) for each in found for path in each.paths()) == images
    assert sum(len(each.ids) for each in found) == rows
    assert sum((~each.usable('boxes')).sum() for each in found) == dropped
