import pytest

from mmbatch.errors import InputError
from tests.datasets.formats.exports import BOX, YOLO_LINE, jpeg, objects, read, write

EXPORT = {
    'data.yaml': 'train: images\nnames: [cat, dog]\n',
    'images/a.jpg': None,
    'labels/a.txt': YOLO_LINE,
}


@pytest.fixture
def load(tmp_path):
    return lambda changes: read(write(tmp_path, EXPORT | changes))


@pytest.mark.parametrize(
    'text',
    [
        '\ufeff\r\n 1\t0.25  0.5 .25 5e-1 \r\n\r\n',
        '1.0 0,25 0,5 0,25 0,5',
        '1,0.25,0.5,0.25,0.5',
        '1, 0.25, 0.5, 0.25, 0.5',
        '1;0,25;0,5;0,25;0,5',
        f'# A comment.\n{YOLO_LINE}',
        '1 0.125 0.25 0.375 0.25 0.375 0.75',
    ],
)
def test_a_line_is_read_however_it_is_typed(load, text):
    assert objects(load({'labels/a.txt': text})) == [('a.jpg', 'dog', BOX)]


def test_boxes_and_polygons_may_share_a_file(load):
    found = load({'labels/a.txt': f'{YOLO_LINE}\n0 0 0 0.5 0 0.5 0.5\n0 nan 0 0 0'})
    assert found.segmentation(1) == [[0, 0, 32, 0, 32, 24]] and found.areas[1] == 32 * 12
    assert found.usable('boxes').tolist() == [True, True, False]
    assert found.usable('masks').tolist() == [False, True, False]
    assert found.name_of(2).startswith('line 4 of ') and found.name_of(2).endswith('labels/a.txt')


def test_fractions_refer_to_the_upright_image(load):
    found = load({'images/a.jpg': jpeg(orientation=6)})
    assert found.scales.tolist() == [[48, 64]] and found.boxes.tolist() == [[6, 16, 18, 48]]


def test_an_image_without_labels_is_a_background_and_what_is_left_out_is_named(load):
    others = {'images/b.jpg': None, 'images/c.jpg': b'', 'labels/c.txt': YOLO_LINE}
    found = load({**others, 'labels/d.txt': YOLO_LINE, 'labels/classes.txt': 'cat\ndog'})
    assert list(found.files) == ['a.jpg', 'b.jpg'] and len(found.ids) == 1
    assert [(kind, file[-5:]) for kind, file, _ in found.notes] == [
        ('damaged_file', 'c.jpg'),
        ('no_image', 'd.txt'),
    ]


def test_class_names_stay_as_they_are_written(load):
    found = load({'data.yaml': 'train: images\nnames: {7: 007, 1: no}'})
    assert (found.class_names, found.class_ids) == (['no', '007'], [1, 7])


def test_keypoints_are_not_taken_for_a_polygon(load):
    yaml = EXPORT['data.yaml'] + 'kpt_shape: [2, 2]'
    found = load({'data.yaml': yaml, 'labels/a.txt': YOLO_LINE.strip() + ' 0.2 0.3 0.3 0.7'})
    assert objects(found) == [('a.jpg', 'dog', BOX)]


@pytest.mark.parametrize(
    ('changes', 'message'),
    [
        ({'labels/a.txt': '\n2 0.5 0.5 0.1 0.1'}, 'Line 2 of .*a.txt has the class 2'),
        ({'labels/a.txt': '1 8 12 24 36'}, 'Line 1 of .*a.txt must give fractions'),
        ({'labels/a.txt': '1 0.5 0.5 0.1 0.1 0.9'}, 'Line 1 of .*a.txt must be a class id'),
        ({'labels/a.txt': 'dog 0.5 0.5 0.1 0.1'}, 'Line 1 of .*a.txt must be a class id'),
        ({'images/a.png': None}, 'a.txt could belong to'),
        ({'data.yaml': 'train: images\nnc: 3\nnames: [cat, dog]'}, '`nc` is 3'),
        ({'data.yaml': 'train: images\nnames:\n 1: cat\n 1: dog'}, "Line 4 .*'1' is set twice"),
        ({'data.yaml': 'train: rooms\nnames: [a]', 'rooms/b.jpg': None}, 'background: true'),
    ],
)
def test_what_is_ambiguous_is_refused_by_name(load, changes, message):
    with pytest.raises(InputError, match=message):
        load(changes)
