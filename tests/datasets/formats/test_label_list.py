import pytest

from mmbatch import ImageFolder
from mmbatch.errors import InputError
from tests.datasets.formats.exports import read, write


@pytest.fixture
def listed(tmp_path):
    def make(title, *splits):
        rows = zip('abc', ('dog', 'cat', 'dog'), splits, strict=True)
        text = f'file,{title},label\n' + ''.join(f'{n}.jpg,{s},{label}\n' for n, label, s in rows)
        write(tmp_path, {'list.csv': text, **dict.fromkeys(('a.jpg', 'b.jpg', 'c.jpg'))})
        return lambda **options: ImageFolder(tmp_path, ann_file='list.csv', **options)

    return make


def samples(dataset):
    return [
        (each['img_name'], each['gt_label'])
        for each in map(dataset.get_data_info, range(len(dataset)))
    ]


@pytest.mark.parametrize(
    'column',
    [
        ('split', 'train', 'val', 'test'),
        ('data set', 'Training.', 'VALID', 'testing'),
        ('Usage', 'train', 'validation', ''),
        ('is_valid', 'False', 'True', 'True'),
        ('is_training_image', 1, 0, 0),
    ],
    ids=str,
)
def test_a_list_of_several_splits_gives_only_the_chosen_one(listed, column):
    dataset = listed(*column)
    with pytest.raises(InputError, match="list.csv has rows of the splits 'train', 'val'.* split="):
        dataset()
    # The ids are those of the whole list, although no cat is trained on.
    assert samples(dataset(split='train')) == [('a.jpg', 1)]
    assert samples(dataset(split='valid'))[0] == ('b.jpg', 0)


def test_splits_may_have_any_names_but_must_exist(listed, tmp_path):
    dataset = listed('split', 0, 1, 0)
    assert len(dataset(split='0')) == 2
    with pytest.raises(InputError, match="no row of the split 'train'. Its splits are '0', '1'"):
        read(tmp_path / 'list.csv')
    with pytest.raises(InputError, match="no column 'split'"):
        listed('camera', 1, 2, 3)(split='train')


@pytest.mark.parametrize(
    'column', [('split', *['train'] * 3), ('fold', 0, 1, 2), ('by', 'a', 'train', 'b')]
)
def test_a_list_of_one_split_is_read_whole(listed, column):
    assert len(listed(*column)()) == 3
