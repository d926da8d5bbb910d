"""Sources that number their classes differently are refused, and those that agree are not."""

import numpy as np
import pytest
import torchvision
from mmengine import dataset as mmengine_datasets
from PIL import Image
from torch.utils.data import ConcatDataset, Dataset, Subset

from mmbatch import ImageFolder
from mmbatch.datasets.class_ids import check_class_names
from mmbatch.errors import InputError

TorchFolder = torchvision.datasets.ImageFolder
ALL = {'ant': 0, 'bee': 1, 'cat': 2, 'dog': 3}
both_folders = pytest.mark.parametrize('cls', [TorchFolder, ImageFolder])


@pytest.fixture
def folder(tmp_path):
    def make(name, classes):
        for class_name in classes:
            (tmp_path / name / class_name).mkdir(parents=True)
            Image.new('RGB', (4, 4)).save(tmp_path / name / class_name / '0.png')
        return str(tmp_path / name)

    return make


class Listed(Dataset):
    def __init__(self, classes):
        self.classes = classes

    def __len__(self):
        return 10**9

    def __getitem__(self, index):
        raise AssertionError('The check must load no sample.')


class Declared(mmengine_datasets.BaseDataset):
    def load_data_list(self):
        return [{'gt_label': 0}]


@both_folders
def test_a_class_with_two_ids_is_refused_by_source_and_name(folder, cls):
    sources = [cls(folder('lab', ALL)), cls(folder('field', ['bee', 'dog']))]
    with pytest.raises(InputError, match=r"'bee' is class 1 in \S+lab, but class 0 in \S+field\."):
        check_class_names(ConcatDataset(sources))


@both_folders
def test_an_id_with_two_classes_is_refused(folder, cls):
    sources = [cls(folder('lab', ['ant', 'bee'])), cls(folder('field', ['ant', 'cat']))]
    with pytest.raises(InputError, match=r"Class 1 is 'bee' in \S+lab, but 'cat' in \S+field\."):
        check_class_names(ConcatDataset(sources))


def test_sources_are_found_inside_wrappers_and_nested_concatenations(folder):
    repeated = mmengine_datasets.RepeatDataset(ImageFolder(folder('lab', ALL)), 2)
    inner = ConcatDataset([Subset(TorchFolder(folder('field', ['cat'])), [0])])
    with pytest.raises(InputError, match=r"'cat' is class 2 .* override find_classes"):
        check_class_names(Subset(ConcatDataset([repeated, inner]), [0, 8]))


def test_any_dataset_that_lists_its_classes_is_checked_without_loading_a_sample():
    with pytest.raises(InputError, match="'b' is class 1 in Listed, but class 0 in Listed #1"):
        check_class_names(ConcatDataset([Listed(['a', 'b']), Listed(['b'])]))


def test_metainfo_is_checked_unless_the_users_transform_may_relabel():
    def concatenate(pipeline):
        sources = [
            Declared(metainfo={'classes': ('a', 'b')}),
            Declared(metainfo={'classes': ('b',)}, pipeline=pipeline),
        ]
        return mmengine_datasets.ConcatDataset(sources, ignore_keys=['classes'])

    with pytest.raises(InputError, match="'b' is class 1"):
        check_class_names(concatenate([]))
    check_class_names(concatenate([lambda sample: {'gt_label': 1}]))


@both_folders
@pytest.mark.parametrize('classes', [list(ALL), ['ant', 'bee'], ['unlabelled'], ['car', 'van']])
def test_equal_classes_a_prefix_and_unrelated_classes_pass(folder, cls, classes):
    check_class_names(ConcatDataset([cls(folder('lab', ALL)), cls(folder('field', classes))]))


def test_the_users_own_numbering_passes(folder):
    class Renumbered(TorchFolder):
        def find_classes(self, directory):
            return ['bee', 'puppy'], {'bee': 1, 'puppy': 3}

    class Shifted(TorchFolder):
        def __getitem__(self, index):
            image, label = super().__getitem__(index)
            return image, 2 * label + 1

    lab, field = TorchFolder(folder('lab', ALL)), folder('field', ['bee', 'puppy'])
    rewritten = TorchFolder(field)
    rewritten.samples = [(path, 2 * label + 1) for path, label in rewritten.samples]
    for source in (
        Renumbered(field),
        Shifted(field),
        rewritten,
        TorchFolder(field, target_transform=[1, 3].__getitem__),
        ImageFolder(field, classes=['ant', 'bee', 'cat', 'puppy']),
    ):
        check_class_names(ConcatDataset([lab, source]))


def test_a_wrong_numbering_by_find_classes_is_refused(folder):
    class Renumbered(TorchFolder):
        def find_classes(self, directory):
            return ['dog'], {'dog': 2}

    sources = [TorchFolder(folder('lab', ALL)), Renumbered(folder('field', ['dog']))]
    with pytest.raises(InputError, match=r"'dog' is class 3 .* but class 2"):
        check_class_names(ConcatDataset(sources))


def test_a_users_own_use_of_the_usual_attributes_does_not_break_the_check(folder):
    table, weighted = Listed(list(ALL)), TorchFolder(folder('lab', ALL))
    table.metainfo = np.zeros((4, 2))
    weighted.samples = [(*sample, 0.5) for sample in weighted.samples]
    with pytest.raises(InputError, match="'dog' is class 3 in Listed, but class 0 in Listed #2"):
        check_class_names(ConcatDataset([table, weighted, Listed(['dog'])]))
