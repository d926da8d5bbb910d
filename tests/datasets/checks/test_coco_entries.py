import json

import pytest

from mmbatch import compat
from mmbatch.datasets.checks.annotations import check_datasets
from mmbatch.datasets.checks.coco_entries import check_coco_file
from mmbatch.engine.launch.pose_checks import check_pose_evaluation, check_pose_training
from mmbatch.errors import InputError

NAN = float('nan')
POSE = {'image_id': 1, 'category_id': 1, 'bbox': [1, 2, 30, 40], 'area': 9, 'iscrowd': 0}


def check(folder, part, change):
    coco = {
        'images': [{'id': i, 'file_name': f'{i}.jpg', 'width': 64, 'height': 48} for i in (1, 2)],
        'annotations': [{**POSE, 'id': i, 'keypoints': [i, 6, 2, 0, 0, 0]} for i in (1, 2)],
    }
    coco[part][1].update(change)
    (folder / 'a.JSON').write_text(json.dumps(coco), 'utf-8-sig')
    check_coco_file(str(folder / 'a.JSON'))


@pytest.mark.parametrize(
    'change',
    [
        *({'area': area} for area in (None, NAN, float('inf'), -4, 1e60)),
        *({'bbox': box} for box in (None, [], [1, 2, NAN, 4], ['1', '2', '3', '4'])),
        *({'keypoints': [5, 6, 2, x, x, 0]} for x in (None, NAN, 1e60, '')),
        *({'keypoints': points} for points in (None, [], [5, 6, 2], [5, 6, 7, 8])),
        *({name: id_} for name in ('image_id', 'category_id') for id_ in (1.0, '1', None)),
        {'iscrowd': '0'},
    ],
    ids=str,
)
def test_a_wrong_annotation_is_named_with_its_field(tmp_path, change):
    with pytest.raises(InputError, match=f'a.JSON, annotation 2 .*"{next(iter(change))}"'):
        check(tmp_path, 'annotations', change)


@pytest.mark.parametrize('change', [{'id': 2.0}, {'id': '2'}, {'width': None}, {'height': 0}])
def test_a_wrong_image_is_named_with_its_field(tmp_path, change):
    with pytest.raises(InputError, match=f'image 2.*"{next(iter(change))}"'):
        check(tmp_path, 'images', change)


@pytest.mark.parametrize('part', ['images', 'annotations'])
def test_an_id_that_two_entries_share_is_refused(tmp_path, part):
    with pytest.raises(InputError, match=f'two {part} have the id 1'):
        check(tmp_path, part, {'id': 1})


@pytest.mark.parametrize(
    ('kind', 'file'),
    [
        ('CocoDataset', 'coco/test_coco.json'),
        ('CocoWholeBodyDataset', 'coco/test_coco_wholebody.json'),
        ('CrowdPoseDataset', 'crowdpose/test_crowdpose.json'),
        ('AicDataset', 'aic/test_aic.json'),
        ('MpiiDataset', 'mpii/test_mpii.json'),
        ('MpiiTrbDataset', 'mpii/test_mpii_trb.json'),
    ],
)
def test_published_files_are_not_refused(real_data, kind, file):
    compat.apply()
    datasets = pytest.importorskip('mmpose.datasets.datasets')
    dataset = getattr(datasets, kind)(str(real_data / 'pose-samples' / file), serialize_data=False)
    assert len(dataset) > 0
    for one in check_datasets({'training': dataset, 'validation': dataset}):
        assert one.labels.used.any()
        assert {f.kind for f in one.labels.findings if f.level == 'fault'} <= {'missing_file'}
    check_pose_training(dataset, model=None)
    check_pose_evaluation(dataset, metrics=())
