import pickle
import unicodedata

import numpy as np
import pytest
from mmengine.dataset import ConcatDataset

import mmbatch
from mmbatch import ImageFolder
from mmbatch.errors import InputError
from tests.harness.token_runs import write_image

NAMES = ['cat/a 1.jpg', "cat/it's, v1.2.png", 'chèvre/b.JPEG', 'dog/deep/c.png']
LABELS = [0, 0, 1, 2]


@pytest.fixture
def folder(tmp_path):
    for name in NAMES:
        write_image(tmp_path / name, np.zeros((6, 9, 3), np.uint8))
    (tmp_path / 'empty').mkdir()
    return tmp_path


def listed(folder, text, **options):
    (folder / 'list.txt').write_bytes(text if isinstance(text, bytes) else text.encode())
    return ImageFolder(folder, ann_file='list.txt', **options)


def lines(form, labels=LABELS, spell=str):
    return ''.join(form.format(spell(n), label) for n, label in zip(NAMES, labels, strict=True))


def contents(dataset):
    return [
        (sample['img_name'], sample['gt_label'])
        for sample in map(dataset.get_data_info, range(len(dataset)))
    ]


def test_class_folders_are_numbered_in_sorted_order(folder):
    dataset = pickle.loads(pickle.dumps(ImageFolder(folder, with_sizes=True)))
    assert contents(dataset) == list(zip(NAMES, LABELS, strict=True))
    assert dataset.metainfo['classes'] == ('cat', 'chèvre', 'dog')
    assert (dataset[0]['width'], dataset[0]['height']) == (9, 6)


@pytest.mark.parametrize(
    'text',
    [
        lines('{} {}\n'),
        lines('{} {}\n').rstrip(),
        '\ufeff' + lines('{}\t{}\r\n') + '\r\n\r\n',
        lines('{} {}\r'),
        lines('  {}    {}  \n\n'),
        '# my list\n' + lines('{} {}\n') + '# gone.jpg 1\n',
        'file,label\n' + lines('"{}",{}\n'),
        'My pets\n\nFile;Label;\n' + lines('{};{};\n') + ';;\n',
        '"file","label"\n' + lines('"{}","{}"\n'),
        lines('{}, {}.0\n'),
        lines('{} {:e}\n'),
        lines('./{} {}\n'),
        lines('{} {}\n', spell=lambda name: name.replace('/', '\\')),
        lines('{} {}\n', spell=str.upper),
        lines('{} {}\n', spell=lambda name: unicodedata.normalize('NFD', name)),
        lines('{} {}\n', ['big cat', 'big cat', 'chèvre', 'dog']),
        lines('{},{}\n', ['"cat, big"', '"cat, big"', 'chèvre', '"dog"']),
    ],
)
def test_a_list_is_read_as_people_save_it(folder, text):
    assert contents(listed(folder, text)) == list(zip(NAMES, LABELS, strict=True))


def test_a_list_may_hold_absolute_paths(folder):
    text = lines('{} {}\n', spell=lambda name: folder / name)
    assert contents(listed(folder, text)) == list(zip(NAMES, LABELS, strict=True))


@pytest.mark.parametrize(
    ('text', 'message'),
    [
        ('', 'lists no image'),
        ('cat/a 1.jpg\n', 'Line 1 of .*list.txt'),
        ('cat/a.txt 1\n' + lines('{} {}\n'), 'Line 1 '),
        (lines('{} {}\n') + 'cat/gone.jpg 0\n', "Line 5 .*'cat/gone.jpg'"),
        (lines('{} {}\n') + 'total 4\n', 'Line 5 '),
        (lines('{} {}\n') + 'cat/a 1.jpg 2\n', 'earlier line'),
        (lines('{} {} 7\n'), 'one label'),
        (lines('{},{},train\n'), 'one label'),
        (lines('{} {}\n', [0, 0, -1, 2]), "'-1'"),
        (lines('{} {}.5\n'), "'0.5'"),
        (lines('{} {}\n', [0, 0, 'l', 2]), "'l'"),
        (lines('{} {}\n', ['cat', 'Cat', 'a', 'b']), "'Cat' and 'cat'"),
        (lines('{} {}\n').encode('utf-16'), 'UTF-8'),
        (lines('{} {}\n').encode('cp1252'), 'UTF-8'),
    ],
)
def test_a_list_that_could_be_misread_is_an_error(folder, text, message):
    with pytest.raises(InputError, match=message):
        listed(folder, text)


def test_given_classes_set_the_ids(folder, tmp_path_factory):
    names = ['dog', 'ant', 'Cat', 'chèvre']
    other = tmp_path_factory.mktemp('other')
    (other / 'names.txt').write_bytes(('\ufeff' + '\r\n'.join(names) + '\r\n\r\n').encode())
    (other / 'names.csv').write_text(''.join(f'"{name}"\n' for name in names), 'utf-8')
    for classes in (names, other / 'names.txt', other / 'names.csv'):
        assert ImageFolder(folder, classes=classes).get_labels().tolist() == [2, 2, 3, 0]
    write_image(other / 'val' / 'dog' / 'a.png')
    assert ImageFolder(other / 'val', classes=folder).get_labels().tolist() == [2]


@pytest.mark.parametrize(
    ('options', 'message'),
    [
        ({'data_prefix': 'nowhere'}, 'nowhere does not exist'),
        ({'data_prefix': 'cat'}, 'no class folder'),
        ({'ann_file': 'none.txt'}, 'none.txt'),
        ({'classes': ['cat', 'dog']}, 'chèvre'),
        ({'classes': ['cat', 'cat']}, '2 times'),
        ({'indices': [9]}, 'indices'),
    ],
)
def test_wrong_arguments_are_named(folder, options, message):
    with pytest.raises(InputError, match=message):
        ImageFolder(folder, **options)


def test_ids_beyond_the_given_classes_are_an_error(folder):
    with pytest.raises(InputError, match='label 2'):
        listed(folder, lines('{} {}\n'), classes=['a', 'b'])


def test_splits_are_not_taken_for_classes(tmp_path):
    for name in ('train/cat/a.png', 'val/cat/b.png'):
        write_image(tmp_path / name)
    with pytest.raises(InputError, match='data_prefix'):
        ImageFolder(tmp_path)


def test_an_image_of_another_kind_is_not_lost_silently(folder):
    (folder / 'dog' / 'phone.HEIC').touch()
    with pytest.raises(InputError, match='phone.HEIC'):
        ImageFolder(folder)


def test_labels_follow_every_kind_of_subset(folder):
    assert ImageFolder(folder, indices=-2, lazy_init=True).get_labels().tolist() == [1, 2]
    dataset = ImageFolder(folder)
    assert dataset.get_subset([3, 0]).get_labels().tolist() == [2, 0]
    dataset.get_subset_(3)
    assert dataset.get_labels().tolist() == [label for _, label in contents(dataset)] == [0, 0, 1]


def test_the_balanced_sampler_reads_its_labels_through_a_concatenation(folder):
    both = ConcatDataset([ImageFolder(folder), ImageFolder(folder)])
    sampler = mmbatch.DistributedBalancedSampler(both, seed=0, epoch_size=30)
    assert np.bincount([both[index]['gt_label'] for index in sampler]).tolist() == [10, 10, 10]
