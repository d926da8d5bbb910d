import json
import os

import numpy as np
import pytest

from mmbatch import compat
from mmbatch.datasets.formats import coco_file
from mmbatch.datasets.formats.coco import read_coco
from mmbatch.errors import InputError
from tests.datasets.formats.exports import BOX, coco, objects, read, write

NAN = float('nan')
POLYGON = [8, 12, 24, 12, 24, 36]
RUN_LENGTHS = {'size': [48, 64], 'counts': [3000, 72]}


@pytest.fixture
def load(tmp_path):
    return lambda content: read(write(tmp_path, {'a.json': content, 'a.jpg': None}) / 'a.json')


@pytest.mark.parametrize(
    'content',
    [
        coco(annotations=[{'image_id': 0, 'category_id': 0}], categories=[(0, 'dog')], id=0),
        coco(annotations=[{'image_id': 'f3-a', 'id': 'x'}], id='f3-a'),
        coco(annotations=[{'image_id': '1', 'category_id': 2.0, 'iscrowd': '0'}]),
        coco(annotations=[{'image_id': 2**70, 'id': None}], id=2**70),
        coco(annotations=[{'bbox': ['8', '12', '16.0', '24'], 'area': 0, 'segmentation': []}]),
        coco(annotations=[{'bbox': [], 'segmentation': [POLYGON], 'area': NAN}]),
        coco(categories=[(2, 'dog'), (2, 'dog'), (3, None), (0, 'dog')]),
        coco(categories=[(2, ' dog\u200b')]),
        coco('A.JPG', width=0, height=None),
        coco('/data/upload/1/a.jpg', width='64', height=48.0),
        {**coco(), 'images': coco()['images'] * 2},
        *(json.dumps(coco(), indent=2).encode(codec) for codec in ('utf-8-sig', 'utf-16')),
    ],
)
def test_what_is_unambiguous_is_read(load, content):
    found = load(content)
    assert objects(found) == [('a.jpg', 'dog', BOX)]
    assert found.scales.tolist() == [[64, 48]]
    assert np.isnan(found.areas).all() and not found.is_crowd.any()


@pytest.mark.parametrize(
    ('change', 'task', 'reason'),
    [
        ({'image_id': 9}, 'boxes', 'image is not listed'),
        ({'category_id': 9}, 'boxes', 'class is not listed'),
        ({'bbox': None, 'segmentation': []}, 'boxes', 'no box'),
        *(({'bbox': [1, 2, x, 4]}, 'boxes', 'finite') for x in (None, NAN, 'wide', 1e60, [1, 2])),
        ({'bbox': [70, 2, 3, 4]}, 'boxes', 'off the image'),
        ({'bbox': [1, 2, 0.5, 4]}, 'boxes', 'under a pixel'),
        ({'ignore': 1}, 'boxes', 'ignored'),
        *(
            ({'segmentation': mask}, 'masks', 'segmentation')
            for mask in ([], [[]], [[1, 2, 3, 4]], [[*POLYGON, None, 1]], [POLYGON + [1]], 'a')
        ),
        ({'segmentation': [[-(2**31), *POLYGON[1:]]]}, 'masks', 'segmentation'),
        ({'segmentation': {**RUN_LENGTHS, 'size': [64, 48]}}, 'masks', 'segmentation'),
        ({'segmentation': {**RUN_LENGTHS, 'counts': [5]}}, 'masks', 'segmentation'),
        ({'keypoints': [9, 9, 2]}, 'keypoints', 'malformed'),
        ({'keypoints': []}, 'keypoints', 'no labelled keypoint'),
    ],
    ids=str,
)
def test_an_unusable_annotation_is_dropped_and_named(load, change, task, reason):
    good = {'segmentation': [POLYGON], 'keypoints': [9, 9, 2, 0, 0, 0]}
    found = load(coco(annotations=[good, good, {**good, **change}]))
    ((why, rows),) = found.dropped(task).items()
    assert reason in why and list(map(found.name_of, rows)) == ['annotation 2']
    assert task == 'boxes' or found.usable('boxes').all()


@pytest.mark.parametrize(
    ('given', 'wanted'),
    [
        *(
            (mask, mask)
            for mask in ([POLYGON] * 2, RUN_LENGTHS, {**RUN_LENGTHS, 'counts': 'hm2X2'})
        ),
        ([[1e-9, *POLYGON[1:]]], [[1e-9, *POLYGON[1:]]]),
        (POLYGON, [POLYGON]),
        ([list(map(str, POLYGON))], [POLYGON]),
        ([[1, 2], POLYGON], [POLYGON]),
        ([RUN_LENGTHS], RUN_LENGTHS),
    ],
)
def test_a_segmentation_comes_in_the_form_that_mmdet_takes(load, given, wanted):
    found = load(coco(annotations=[{}, {'segmentation': given}]))
    assert [found.segmentation(row) for row in found.rows(0)] == [None, wanted]


@pytest.mark.parametrize(
    ('content', 'message'),
    [
        (coco(categories=[(2, 'cat'), (2, 'dog')]), "'cat' and 'dog' both have the id 2"),
        (coco(categories=[(2, '')]), 'category 2 has no "name"'),
        (coco(annotations=[{'category_id': 0}, {'category_id': 1}]), 'annotation 0 .* differently'),
        (coco(categories=[]), 'annotation 0 has the category_id 2'),
        (coco(None), 'image 1 has no "file_name"'),
        ({**coco(), 'images': coco('b.jpg')['images'] + coco()['images']}, 'both have the id 1'),
        ('{"images": [\n{"id": 1,}]}', 'line 2'),
        ([{'image_id': 1}], 'not a COCO file'),
    ],
)
def test_what_is_ambiguous_is_refused_by_name(load, content, message):
    with pytest.raises(InputError, match=f'a.json.*{message}'):
        load(content)


def test_categories_with_their_own_keypoints_share_their_union(load):
    poses = [{'keypoints': [1, 1, 2, 2, 2, 1]}, {'keypoints': [3, 3, 2], 'category_id': 1}]
    content = coco(annotations=poses)
    content['categories'][0]['keypoints'] = ['tail']
    content['categories'][1]['keypoints'] = ['nose', 'Tail']
    found = load(content)
    assert found.keypoint_names == ['tail', 'nose'] and found.num_keypoints.tolist() == [2, 1]
    assert found.keypoints.tolist() == [[[2, 2, 1], [1, 1, 2]], [[3, 3, 2], [0, 0, 0]]]


def test_a_models_labels_are_marked(load):
    found = load(coco(annotations=[{}, {'model_labelled': True}]))
    assert found.is_model_labelled.tolist() == [False, True]


def test_a_file_past_the_limit_and_a_pipe_are_refused_unread(tmp_path):
    with open(tmp_path / 'large.json', 'wb') as file:
        file.truncate(coco_file.MAX_COCO_BYTES + 1)
    os.mkfifo(tmp_path / 'pipe.json')
    for name, message in (('large.json', 'up to 16,384 MB'), ('pipe.json', 'not a file')):
        with pytest.raises(InputError, match=message):
            read(tmp_path / name)


def test_boxes_and_masks_are_those_of_mmdet(real_data):
    compat.apply()
    datasets = pytest.importorskip('mmdet.datasets')
    path = str(real_data / 'coco-pose-mini/annotations/person_keypoints_train2017.json')
    stock, found = (
        datasets.CocoDataset(ann_file=path, data_prefix={'img': ''}, serialize_data=False),
        read_coco(path),
    )
    usable = found.usable('masks')
    for image, info in enumerate(stock.data_list):
        assert info['img_id'] == found.image_ids[image] and os.path.isfile(found.path(image))
        rows = [row for row in found.rows(image) if usable[row]]
        assert [(i['bbox'], i['mask'], i['ignore_flag']) for i in info['instances']] == [
            (found.boxes[row].tolist(), found.segmentation(row), found.is_crowd[row])
            for row in rows
        ]


@pytest.mark.parametrize('file', ['coco/test_coco', 'aic/test_aic', 'crowdpose/test_crowdpose'])
def test_keypoints_are_those_of_mmpose(real_data, file):
    compat.apply()
    datasets = pytest.importorskip('mmpose.datasets')
    path = str(real_data / f'pose-samples/{file}.json')
    infos, found = datasets.CocoDataset(path, serialize_data=False).data_list, read_coco(path)
    usable = found.usable('keypoints')
    assert found.ids[usable].tolist() == [info['id'] for info in infos]
    assert np.array_equal(found.keypoints[usable, :, :2], [info['keypoints'][0] for info in infos])
    assert len(found.keypoint_names) == found.keypoints.shape[1]
    assert np.isfinite(found.crowd_index).all() == ('crowdpose' in file)
