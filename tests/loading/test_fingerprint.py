import copy
import json
import shutil

import numpy as np
import pytest
import torch
from mmengine.dataset import BaseDataset
from torch.utils.data import Subset, TensorDataset
from torchvision.datasets import ImageFolder as TorchvisionFolder

from mmbatch import ImageFolder, compat
from mmbatch.loading.fingerprint import dataset_fingerprint
from tests.engine.loops.test_train import DEFAULT_SAMPLER, LOADER
from tests.harness.configs import toy_config
from tests.harness.in_process import train
from tests.harness.token_runs import write_image
from tests.harness.toys import items

NAMES, LABELS = [f'{number}.jpg' for number in range(240)], [0, 1] * 120
SWAPPED = [NAMES[0], NAMES[3], NAMES[2], NAMES[1], *NAMES[4:]]
CHANGES = {'labels': dict(gt_label=LABELS[::-1]), 'two files': dict(img_path=SWAPPED)}


@pytest.mark.parametrize('change', CHANGES)
def test_a_resume_on_other_labels_or_swapped_files_is_refused(tmp_path, change):
    def config(**fields):
        dataset = dict(_delete_=True, **items(240, fields={'gt_label': LABELS, **fields}))
        options = {LOADER + 'dataset': dataset, LOADER + 'batch_size': 120}
        return toy_config(tmp_path, **DEFAULT_SAMPLER, **options)

    train(config())
    with pytest.raises(ValueError, match='plan has changed.*\n  samples and labels: was'):
        train(config(**CHANGES[change]), tmp_path / 'iter_3.pth')


def test_the_way_that_a_list_is_stored_does_not_count():
    class Listed(BaseDataset):
        def load_data_list(self):
            return [dict(img_path=f'{self.data_root}/{i}.jpg', gt_label=i % 7) for i in range(1234)]

    first, second = Listed(data_root='/a'), Listed(data_root='/b/c', serialize_data=False)
    assert dataset_fingerprint(first) == dataset_fingerprint(second)
    assert dataset_fingerprint(Subset(first, [1, 2])) != dataset_fingerprint(Subset(first, [2, 1]))


@pytest.mark.parametrize('order', 'CF')
@pytest.mark.parametrize('dtype', [object, str])
def test_a_tables_column_of_labels_counts_by_its_values(dtype, order):
    def with_labels(*numbers):
        dataset = TensorDataset(torch.zeros(len(numbers)))
        table = np.array([['a.png', f'class {n}'] for n in numbers], dtype, order=order)
        dataset.targets = table[:, 1]
        return dataset

    datasets = with_labels(0, 1), with_labels(0, 1), with_labels(1, 0)
    first, same, other = map(dataset_fingerprint, datasets)
    assert first == same != other


@pytest.mark.parametrize('kind', [ImageFolder, TorchvisionFolder])
def test_a_folder_may_move_but_an_image_may_not_change_its_class(tmp_path, kind):
    for number in range(200):
        write_image(tmp_path / 'first' / 'ab'[number > 100] / f'{number:03}.png')
    before = dataset_fingerprint(kind(tmp_path / 'first'))
    moved = shutil.move(tmp_path / 'first', tmp_path / 'moved away')
    assert dataset_fingerprint(kind(moved)) == before
    (moved / 'b/101.png').rename(moved / 'a/101.png')
    assert dataset_fingerprint(kind(moved)) != before


@pytest.mark.parametrize(
    ('host', 'options', 'field'),
    [
        ('mmpose', dict(data_mode='topdown'), 'keypoints'),
        ('mmpose', dict(data_mode='bottomup'), 'keypoints'),
        ('mmdet', {}, 'bbox'),
    ],
)
def test_one_moved_point_in_coco_shows(tmp_path, real_data, host, options, field):
    def fingerprint(content, root):
        (tmp_path / 'coco.json').write_text(json.dumps(content))
        own = dict(ann_file=str(tmp_path / 'coco.json'), data_prefix=dict(img=root))
        return dataset_fingerprint(datasets.CocoDataset(**own, **options))

    compat.apply()
    datasets = pytest.importorskip(f'{host}.datasets')
    (file,) = (real_data / 'coco-pose-mini/annotations').glob('person_keypoints_train*')
    content = json.loads(file.read_text())
    changed = copy.deepcopy(content)
    [label for label in changed['annotations'] if label['num_keypoints']][5][field][0] += 1
    assert fingerprint(content, '/a') == fingerprint(content, '/b/c') != fingerprint(changed, '/a')
