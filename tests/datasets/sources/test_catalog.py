import os
import time

import cv2
import numpy as np
import pytest

from mmbatch import Sources
from mmbatch.datasets.sources import indexed
from mmbatch.datasets.sources.catalog import Catalog
from mmbatch.datasets.sources.names import name_key
from mmbatch.errors import InputError
from tests.datasets.formats.exports import YOLO_LINE, write
from tests.datasets.sources.drawn import background, class_names, coco


@pytest.fixture
def data(tmp_path):
    shop = dict(
        train=coco(tmp_path / 'shop', [['dog'], ['cat', 'dog']], ['root', 'cat', 'dog', 'fox']),
        val=coco(tmp_path / 'shop_val', [['fox']]),
    )
    street = dict(
        train=coco(tmp_path / 'street', [['Blue Jay', 'Doggo'], ['shadow']]),
        rename={'doggo': 'Dog', 'shadow': None},
    )
    return dict(sources=dict(shop=shop, street=street))


def labelled(catalog, source, split):
    return list(np.compress(catalog.labelled(source, split), catalog.classes))


@pytest.mark.parametrize(
    'name', ['Right Shoulder', 'right-shoulder', 'RightShoulder\u200b', '\uff32ight shoulder']
)
def test_names_match_regardless_of_case_and_separators(name):
    assert name_key(name) == name_key('right_shoulder')


@pytest.mark.parametrize('names', [('1-2', '12'), ('A-', 'A'), ('-1', '1'), ('-', '_')])
def test_a_hyphen_that_changes_the_meaning_keeps_names_apart(names):
    assert name_key(names[0]) != name_key(names[1])


def test_the_default_classes_are_the_annotated_ones_by_source_and_in_the_files_order(data):
    assert Catalog(data).classes == ('cat', 'dog', 'fox', 'Blue Jay')
    assert class_names(Sources(data)) == [['dog'], ['cat', 'dog'], ['Blue Jay', 'dog'], []]
    assert Sources(data, 'test').metainfo == Sources(data).metainfo


def test_a_checkpoints_classes_replace_the_files(data):
    dataset = Sources({**data, 'classes': ['x']}, classes=['blue_jay', 'DOG', 'owl', 'cat'])
    assert [dataset.get_cat_ids(index) for index in range(3)] == [[1], [3, 1], [0, 1]]


def test_a_class_that_the_model_lacks_is_refused_only_in_a_split_that_is_used(data):
    with pytest.raises(InputError, match=r"'street' has the class 'Blue Jay'.*'bluejays'.*: null"):
        Sources(data, classes=['cat', 'dog', 'bluejays'])
    assert class_names(Sources(data, 'val', classes=['fox'])) == [['fox']]


def test_letters_of_both_cases_are_kept_apart_or_refused(tmp_path):
    data = dict(sources=dict(signs=coco(tmp_path, [['a', 'A']])))
    with pytest.raises(InputError, match="'A' and 'a'"):
        Sources(data)
    assert Sources({**data, 'classes': ['A', 'a']}).get_cat_ids(0) == [1, 0]
    renamed = dict(path=data['sources']['signs'], rename={'a': 'small a'})
    assert class_names(Sources(dict(sources=dict(signs=renamed)))) == [['small a', 'A']]


@pytest.mark.parametrize(
    ('keys', 'message'),
    [
        (dict(rename={'Dogo': 'dog'}), "renames 'Dogo'.*Did you mean 'Doggo'"),
        (dict(rename={'shadow': 'None'}), 'write null'),
        (dict(annotates=['cats']), "annotates 'cats'.*Did you mean 'cat'"),
        (dict(background=True), "is a background, but .* of 'dog'"),
        (dict(train='/no/such.json'), "Source 'street': /no/such.json does not exist"),
    ],
)
def test_a_mistake_in_a_source_is_named(data, keys, message):
    data['sources']['street'] |= keys
    data['sources']['street']['rename'] |= {'Blue Jay': None}
    with pytest.raises(InputError, match=message):
        Sources(data)


def test_shares_are_given_for_all_sources_or_for_none(data):
    assert Catalog(data).shares is None
    data['sources']['shop']['share'] = 2
    with pytest.raises(InputError, match="'street' has no share"):
        assert Catalog(data).shares


def test_a_split_labels_its_own_classes_and_those_of_training(data, tmp_path):
    data['sources']['empty'] = background(tmp_path / 'empty')
    catalog = Catalog(data)
    assert labelled(catalog, 'shop', 'train') == ['cat', 'dog']
    assert labelled(catalog, 'shop', 'val') == ['cat', 'dog', 'fox']
    assert labelled(catalog, 'empty', 'train') == list(catalog.classes)
    data['sources']['shop']['annotates'], data['sources']['street']['annotates'] = 'all', ['Doggo']
    assert Catalog(data).labelled('shop', 'train').all()
    assert labelled(Catalog(data), 'street', 'train') == ['dog']


@pytest.mark.parametrize('annotates', [None, ['fox']])
def test_boxes_that_a_model_added_count_for_training_only(data, tmp_path, annotates):
    filled = coco(tmp_path / 'filled', [['cat']], model_labelled=True)
    data['sources']['shop'] |= dict(train=filled, annotates=annotates)
    assert 'cat' in labelled(Catalog(data), 'shop', 'train')
    assert labelled(Catalog(data), 'shop', 'val') == ['fox']


def test_a_split_that_an_export_lacks_is_an_error_only_when_it_is_used(real_data):
    cones = dict(path=real_data / 'cones-and-cubes')
    assert len(Sources(cones['path'], 'val')) == 42
    with pytest.raises(InputError, match='test/images'):
        Sources(cones['path'], 'test')
    assert len(Sources(dict(sources=dict(cones=dict(cones, test=None))), 'test')) == 42


def test_evaluation_needs_no_training_files_if_the_labelled_classes_are_given(data):
    data['sources']['shop']['train'] = '/no/such.json'
    with pytest.raises(InputError, match='such.json does not exist.*annotates'):
        Sources(data, 'test', task='boxes', classes=['fox'])
    data['sources']['shop']['annotates'] = 'all'
    assert class_names(Sources(data, 'test', task='boxes', classes=['fox'])) == [['fox']]


def test_a_source_without_the_labels_of_the_task_is_refused(data):
    with pytest.raises(InputError, match="'shop' has no usable mask.*annotation 0"):
        Sources({**data, 'classes': ['cat']}, task='masks')


def test_class_ids_without_names_count_in_classes_and_are_never_merged(tmp_path):
    write(tmp_path, {'a.jpg': None, 'b.jpg': None, 'list.txt': 'a.jpg 1\nb.jpg 0\n'})
    sources = dict(one=tmp_path / 'list.txt', two=tmp_path / 'list.txt')
    with pytest.raises(InputError, match='does not name them'):
        Sources(dict(sources=sources))
    data = dict(sources=sources, classes=['cat', 'dog'])
    assert class_names(Sources(data, classes=['dog', 'cat']))[:2] == [['dog'], ['cat']]


def test_the_table_counts_each_class_and_marks_those_that_a_source_does_not_label(data):
    data['sources']['street'] |= dict(annotates=['dog'], rename={'Doggo': 'dog', 'shadow': None})
    data['sources']['shop']['rename'] = {'fox': 'f\x1b[2Jx'}
    (table,) = Catalog(data).tables()
    assert table.header == ['Class', 'shop', 'street (train)']
    assert table.rows == [
        ['(images)', '2 / 1', '2'],
        ['cat', '1 / 0', '-'],
        ['dog', '2 / 0', '1'],
        [r'f\x1b[2Jx', '- / 1', '-'],
        ['Blue Jay', '- / -', '1*'],
    ]
    assert table.notes[-2:] == ["street gives 'Doggo' as 'dog'.", "street drops 'shadow'."]
    assert '\x1b' not in str(table)


@pytest.mark.parametrize('settled_ns', [0, 10**12])
def test_a_split_is_parsed_once_and_again_after_an_edit(tmp_path, monkeypatch, settled_ns):
    parsed, read_split = [], indexed.read_split
    monkeypatch.setattr(indexed, 'SETTLED_NS', settled_ns)
    monkeypatch.setattr(indexed, 'read_split', lambda at: parsed.append(at) or read_split(at))
    files = {'images/a.jpg': None, 'labels/a.txt': YOLO_LINE}
    write(tmp_path, {**files, 'data.yaml': 'train: images\nnames: [cat, dog]'})
    assert class_names(Sources(tmp_path)) == class_names(Sources(tmp_path)) == [['dog']]
    assert len(parsed) == 1
    before = (label := tmp_path / 'labels/a.txt').stat()
    label.write_text('0' + YOLO_LINE[1:])
    os.utime(label, ns=(before.st_atime_ns, before.st_mtime_ns + (settled_ns == 0)))
    assert class_names(Sources(tmp_path)) == [['cat']]
    write(tmp_path, {'images/b.jpg': None})
    assert class_names(Sources(tmp_path)) == [['cat'], []]


@pytest.mark.parametrize('when', ['between reads', 'during a read'])
def test_a_coco_split_follows_changes_to_its_images(when, tmp_path, monkeypatch):
    content = dict(images=[dict(id=1, file_name='a.png')], categories=[dict(id=1, name='cat')])
    content['images'].append(dict(id=2, file_name='b.png', width=9, height=9))
    write(tmp_path, {'train.json': content})
    data = dict(sources=dict(pets=dict(train=tmp_path / 'train.json', images=tmp_path)))
    parsed, changes, read_split = [], [], indexed.read_split

    def draw(name, width):
        cv2.imwrite(str(tmp_path / name), np.zeros((9, width, 3), np.uint8))

    def read(split):
        parsed.append(read_split(split))
        while changes:
            time.sleep(0.02)  # A file's times advance only with the kernel's ticks.
            changes.pop()()
        return parsed[-1]

    def load():
        split = Catalog(data, task='boxes').indexed('pets', 'train')
        return split.annotations.scales[0, 0], split.annotations.files[1], split.key

    monkeypatch.setattr(indexed, 'read_split', read)
    draw('a.png', 20)
    if when == 'during a read':
        changes.append(lambda: draw('a.png', 30))
        assert load() == (20, 'b.png', None)
    else:
        assert (first := load()) == load() and first[0] == 20 and len(parsed) == 1
        draw('a.png', 30)
    assert (resized := load())[:2] == (30, 'b.png')
    draw('B.png', 9)
    assert (added := load())[:2] == (30, 'B.png') and added[2] not in (None, resized[2])
