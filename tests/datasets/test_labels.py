"""Labels are found where other libraries keep them, without loading a sample."""

import numpy as np
import pytest

import mmbatch
from mmbatch.datasets.labels import find_labels
from mmbatch.errors import InputError
from tests.harness.token_runs import write_image

NAMES = ['cat', 'cat', 'cat', 'dog']


def never_load(batch):
    raise AssertionError('A sample was loaded.')


@pytest.mark.parametrize('labels', [None, 'label', 'animal'])
def test_a_hugging_face_dataset_gives_a_column(labels):
    datasets = pytest.importorskip('datasets')
    table = datasets.Dataset.from_dict({'animal': NAMES, 'label': NAMES})
    table = table.class_encode_column('label').select([3, 0, 1])
    expected = ['dog', 'cat', 'cat'] if labels == 'animal' else [1, 0, 0]
    for dataset in (table, table.with_format('torch'), table.with_transform(never_load)):
        assert find_labels(dataset, labels).values.tolist() == expected
    assert find_labels(table, table[labels or 'label']).values.tolist() == expected
    with pytest.raises(InputError, match="'animal', 'label'"):
        find_labels(table, 'lable')


@pytest.mark.parametrize('dtype', ['category', 'object', 'string'])
def test_a_pandas_column_is_read_by_position(dtype):
    pandas = pytest.importorskip('pandas')
    column = pandas.Series(NAMES, index=[9, 7, 0, 1], dtype=dtype)
    for labels in (column, column.array, column.to_frame(), column.to_numpy()):
        sampler = mmbatch.DistributedBalancedSampler(range(4), labels=labels, epoch_size=6, seed=0)
        assert sorted(NAMES[index] for index in sampler) == ['cat'] * 3 + ['dog'] * 3


@pytest.mark.parametrize('dtype', ['category', 'string'])
def test_a_gap_in_a_pandas_column_is_no_class(dtype):
    pandas = pytest.importorskip('pandas')
    with pytest.raises(InputError, match='nan|<NA>'):
        find_labels(range(5), pandas.Series([*NAMES, np.nan], dtype=dtype))


def test_timms_image_dataset_gives_its_folders_ids(tmp_path):
    data = pytest.importorskip('timm.data')
    for place, name in enumerate(NAMES):
        write_image(tmp_path / name / f'{place}.png')
    dataset = data.ImageDataset(str(tmp_path), transform=never_load)
    assert find_labels(dataset, None).values.tolist() == [0, 0, 0, 1]
