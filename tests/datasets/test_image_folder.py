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


WORDS = ['cat', 'cat', 'chèvre', 'dog']


@pytest.mark.parametrize(
    'text',
    [
        'file,label,split\n' + lines('"{}",{},train\n'),
        'Split;Class ID;File name;Notes\n' + lines('val;{1};{0};\n'),
        'label,file\n' + lines('{1},"{0}"\n', WORDS),
        'Klasse\tBild\n' + lines('{1}\t{0}\n'),
        'Bild;Klasse\n' + lines('{};{}\n'),
        ',image_path,target\n' + lines('7,"{}",{}\n'),
        'id|photo|label|class_name\n' + lines('7|{}|{}|x\n'),
        'file label split\n' + lines('"{}"  {}  train\n'),
        '# file,label,w\n' + lines('"{}",{},9\n'),
        'My pets,,\n,,\nfile,label,w\n' + lines('"{}",{},9\nfile,label,w\n') + ',,\n',
        'sep=;\nfile;text;w\n' + lines('{};{};9\n', ['7', '7', 'The', 'the']),
        '0,1\n' + lines('"{}",{}\n'),
        'file label\n' + lines('{} big {}\n', WORDS),
        lines('{};{}\n', ['Hund, groß', 'Hund, groß', 'Katze, klein', 'Maus']),
        lines('{}\t{}\n', ['a, b', 'a, b', 'c', 'd']),
        lines('{},{}\n', ['big cat', 'big\xa0cat', 'chèvre', 'dog']),
        lines('{},{}\n', ['big  cat', '\u200bbig cat\xa0', 'chèvre', 'dog']),
        lines('\ufeff{}\xa0{}\n'),
    ],
)
def test_headers_choose_the_columns_and_labels_are_read_as_meant(folder, text):
    assert contents(listed(folder, text)) == list(zip(NAMES, LABELS, strict=True))


def test_a_header_may_begin_with_the_name_of_an_image(folder):
    write_image(folder / 'image.png')
    assert contents(listed(folder, 'image,label\nimage.png,0\n')) == [('image.png', 0)]


def test_a_published_table_of_words_is_read_by_its_header(real_data):
    root = real_data / 'iiit5k-words'
    rows = [line.split('\t') for line in (root / 'labels.tsv').read_text().splitlines()[1:]]
    dataset = ImageFolder(root, ann_file='labels.tsv', data_prefix='images')
    names = dataset.metainfo['classes']
    assert [[name, names[label]] for name, label in contents(dataset)] == [row[:2] for row in rows]


@pytest.mark.parametrize(
    ('text', 'message'),
    [
        ('file,breed,owner\n' + lines('"{}",{},me\n'), "Line 1 .*column 'label'"),
        ('file,class_id,class_name\n' + lines('"{}",{},x\n'), "Line 1 .*column 'label'"),
        ('file,split\n' + lines('"{}",train\n'), "Line 1 .*column 'label'"),
        ('left,right,label\n' + lines('"{0}","{0}",{1}\n'), "Line 1 .*column 'file'"),
        ('file,label,split\n' + lines('"{}",{},train\n', [0, 0, '', 2]), 'Line 4 '),
        ('file,label,split\n' + lines('"{}",{},train\n', [0, 0, 'a,b', 2]), 'Line 4 '),
        ('file label split\n' + lines('"{}" {} train\n', [0, 0, '', 2]), 'Line 4 '),
        (lines('{},,train\n'), 'Line 1 '),
        (lines('{}\t\ttrain\n'), 'Line 1 '),
        (lines('{},"",train\n'), 'Line 1 '),
        (lines('{} {} train\n', WORDS), 'Line 1 .*several columns'),
        (lines('{} {} me\n', WORDS), 'Line 1 .*several columns'),
        (lines('{} {}\n', ['a', 'a', 'b test', 'c']), 'Line 3 .*several columns'),
        (lines('{},{}\n', ['1,', '1,', ',1', ',1']), 'Line 3 '),
        (lines('{};{}\n', ['a', 'b', 'a, b', 'c']), 'Line 3 .*several labels'),
        (lines('{},{}\n', ['a', 'b', '"[1, 2]"', 'c']), 'Line 3 .*several labels'),
        *(
            (lines('{},{}\n', ['a', 'a', missing, 'b']), 'Line 3 .*missing')
            for missing in ('#N/A', '#REF!', '#NV', 'NA', 'nan', 'NULL', 'None', '?', '-')
        ),
        (lines('{} {}\n', [0, 0, 'l', 2]), 'Line 3 '),
        ('cat/a 1 0\n' + lines('{} {}\n'), 'Line 1 .*suffix'),
        ('gone,1\n' + lines('{},{}\n'), 'Line 1 .*suffix'),
        ('file,label\ngone,dog\n' + lines('{},{}\n', WORDS), 'Line 2 .*suffix'),
        ('file,label,w\ngone,dog,9\n' + lines('"{}",{},9\n', WORDS), 'Line 2 '),
    ],
)
def test_what_would_become_a_wrong_class_or_a_lost_row_names_its_line(folder, text, message):
    with pytest.raises(InputError, match=message):
        listed(folder, text)


def test_a_doubtful_label_is_a_class_if_classes_lists_it(folder):
    names = ['NA', 'bullet train', 'dog']
    text = lines('{} {}\n', [names[label] for label in LABELS])
    assert listed(folder, text, classes=names).get_labels().tolist() == LABELS


def with_class_file(folder, text, labels):
    (folder / 'names.txt').write_text(text, 'utf-8')
    return listed(folder, lines('{},{}\n', labels), classes=folder / 'names.txt')


@pytest.mark.parametrize('labels', [LABELS, WORDS])
@pytest.mark.parametrize(
    'text',
    [
        *(f'{title}\ncat\nchèvre\ndog\n' for title in ('name', 'Class name', '"label"', '0')),
        'Classes:\n\ncat\nchèvre\ndog\n',
        '# pets\ncat,\nchèvre,\ndog,\n,\n',
        'id,name\n2,dog\n0,cat\n1,chèvre\n',
        'sep=;\nName;ID;Notes\ndog;2.0;x\ncat;0.0;\nchèvre;1.0;y\n',
        'label,class\n0,cat\n1,chèvre\n2,dog\n',
        '0: cat\n1: chèvre\n2: dog\n',
        'cat\t0\nchèvre\t1\ndog\t2\n',
    ],
)
def test_a_class_files_header_and_numbers_are_no_names(folder, text, labels):
    dataset = with_class_file(folder, text, labels)
    assert dataset.metainfo['classes'] == ('cat', 'chèvre', 'dog')
    assert dataset.get_labels().tolist() == LABELS


@pytest.mark.parametrize(
    ('names', 'labels'),
    [
        (('label', 'b', 'c'), LABELS),
        (('name', 'b', 'c'), ['name', 'name', 'b', 'c']),
        (('background', 'b', 'c', 'd'), LABELS),
        (('#', ',', 'x'), LABELS),
    ],
)
def test_a_class_that_looks_like_a_header_keeps_its_id(folder, names, labels):
    assert with_class_file(folder, '\n'.join(names), labels).metainfo['classes'] == names


@pytest.mark.parametrize(
    ('text', 'message'),
    [
        ('name\ncat\nchèvre\ndog\nemu\n', 'Line 1 .*title'),
        ('My pets\n\ncat\nchèvre\ndog\n', 'Line 1 .*title'),
        ('Pet names 2024\ncat\nchèvre\ndog\n', 'Line 1 .*title'),
        ('id,name\n0,cat\n1,\n2,dog\n', 'Line 3 '),
        ('1 cat\n2 chèvre\n3 dog\n', 'from 1 to 3'),
        ('[\n"cat",\n"chèvre",\n"dog"\n]', 'JSON'),
    ],
)
def test_a_class_file_that_could_shift_the_ids_is_an_error(folder, text, message):
    with pytest.raises(InputError, match=message):
        with_class_file(folder, text, LABELS)


def test_classes_without_an_order_are_refused(folder):
    with pytest.raises(InputError, match='order of their ids'):
        ImageFolder(folder, classes=set(WORDS))


@pytest.mark.parametrize(
    'litter',
    ['@eaDir', '#recycle', '$RECYCLE.BIN', 'System Volume Information', 'lost+found', '@Recycle'],
)
def test_what_systems_leave_behind_is_no_sample_and_no_class(folder, litter):
    for name in (f'{litter}/a.jpg', f'cat/{litter}/a 1.jpg/THUMB.jpg', 'cat/AlbumArtSmall.jpg'):
        write_image(folder / name)
    assert contents(ImageFolder(folder, classes=folder)) == list(zip(NAMES, LABELS, strict=True))


def test_a_folder_around_the_class_folders_is_no_class(tmp_path):
    for name in ('pets/cat/a.png', 'pets/dog/b.png'):
        write_image(tmp_path / name)
    with pytest.raises(InputError, match="'pets'.*data_prefix"):
        ImageFolder(tmp_path)


def test_a_list_a_class_file_and_a_prefix_may_begin_at_the_home_folder(folder, monkeypatch):
    monkeypatch.setenv('HOME', str(folder))
    (folder / 'list.txt').write_text(lines('{} {}\n'))
    (folder / 'names.txt').write_text('one\ntwo\nthree')
    dataset = ImageFolder(
        'elsewhere', ann_file='~/list.txt', data_prefix='~', classes='~/names.txt'
    )
    assert contents(dataset) == list(zip(NAMES, LABELS, strict=True))
    assert dataset.metainfo['classes'] == ('one', 'two', 'three')
