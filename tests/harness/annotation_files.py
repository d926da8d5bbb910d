"""The datasets that the index serves, and a small annotation file for each of them."""

import json
import random
from pkgutil import resolve_name

import numpy as np
from scipy.io import savemat

#: Each class here reads nothing but its annotation files, and draws no random number. Check that
#: before adding one. Classes that only inherit their parsing code need no row.
_CLASSES = {
    'mmengine.dataset': 'BaseDataset',
    'mmdet.datasets': 'BaseDetDataset CityscapesDataset CocoDataset CocoPanopticDataset '
    'Objects365V1Dataset Objects365V2Dataset',
    'mmpose.datasets': 'AFLWDataset CocoDataset CocoWholeBodyDataset CocoWholeBodyFaceDataset '
    'CocoWholeBodyHandDataset Face300VWDataset Face300WDataset FreiHandDataset HumanArt21Dataset '
    'JhmdbDataset LocustDataset MpiiDataset MpiiTrbDataset PanopticHand2DDataset WFLWDataset '
    'ZebraDataset',
    'mmpretrain.datasets': 'BaseDataset CustomDataset MultiLabelDataset',
}
INDEXED_DATASETS = [f'{home}.{name}' for home, names in _CLASSES.items() for name in names.split()]
CLASSES = ('cat', 'dog')
_SKELETON = dict(
    dataset_name='pairs',
    keypoint_info={0: dict(name='left', swap='right'), 1: dict(name='right', swap='left')},
    skeleton_info={},
    joint_weights=[1, 1],
    sigmas=[0.1, 0.1],
)


def coco_content(seed=0):
    """Seven images, with the fields of every COCO-style reader, crowds and unusable boxes."""
    draw = random.Random(seed)
    images = [
        dict(id=i, file_name=f'{i}.jpg', width=draw.randint(20, 90), height=draw.randint(20, 90))
        for i in (5, 3, 8, 1, 2, 13, 21)
    ]
    annotations = []
    for number in range(1, 25):
        box = [draw.randint(0, 15), draw.uniform(0, 15), draw.choice([0, 5, 9.5]), 8]
        points = [value for _ in range(2) for value in (draw.uniform(1, 20), 7, draw.randint(1, 2))]
        one = dict(id=number, image_id=draw.choice(images[1:])['id'], bbox=box, area=box[2] * 8)
        one |= dict(category_id=draw.randint(1, 2), iscrowd=int(number % 7 == 0), num_keypoints=2)
        one |= dict(segmentation=[[1, 2, draw.uniform(3, 9), 2, 5, 8]], center=[9, 9], scale=0.1)
        one |= dict(keypoints=points, keypoints_21=points, foot_kpts=points, box_size=9)
        one |= dict(head_size=3, num_joints=2)
        for part in ('face', 'lefthand', 'righthand'):
            one |= {f'{part}_kpts': points, f'{part}_box': box, f'{part}_valid': True}
        annotations.append(one)
    categories = [dict(id=i, name=name, isthing=1) for i, name in enumerate(CLASSES, 1)]
    return dict(images=images, annotations=annotations, categories=categories)


def dataset_options(name, folder, **more):
    """Write an annotation file into ``folder``, and return the options that read it."""
    package, cls = name.partition('.')[0], name.rpartition('.')[2]
    options = dict(data_root=str(folder), ann_file='labels.json', data_prefix=dict(img='images'))
    options['metainfo'] = _SKELETON if package == 'mmpose' else dict(classes=CLASSES)
    content = coco_content()
    if cls == 'CustomDataset':
        (folder / 'labels.txt').write_text(''.join(f'{i} b.jpg {i % 2}\n' for i in range(9)))
        return options | dict(ann_file='labels.txt', data_prefix='images') | more
    if cls in ('BaseDataset', 'BaseDetDataset', 'MultiLabelDataset'):
        rows = [dict(img_path=f'{i}.jpg', gt_label=i % 2) for i in range(9)]
        categories = [dict(id=i, category_name=name) for i, name in enumerate(CLASSES)]
        content = dict(metainfo=dict(categories=categories), data_list=rows)
        options |= dict(metainfo=None, data_prefix=dict(img_path='images'))
    elif cls == 'CocoPanopticDataset':
        parts = content['annotations']
        content['annotations'] = [
            dict(image_id=id_, segments_info=[one for one in parts if one['image_id'] == id_])
            for id_ in (image['id'] for image in content['images'])
        ]
    elif cls == 'MpiiDataset':
        person = dict(center=[9, 9], scale=0.1, joints=[[1, 2], [3, 4]], joints_vis=[1, 1])
        content = [dict(image=f'{i}.jpg', **person) for i in range(9)]
        if more.get('test_mode'):
            savemat(folder / 'heads.mat', dict(headboxes_src=np.arange(36.0).reshape(2, 2, 9)))
            options['headbox_file'] = str(folder / 'heads.mat')
    (folder / 'labels.json').write_text(json.dumps(content))
    return options | more


def installed_class(name):
    """Return the class, or None if this release of its host lacks it."""
    try:
        return resolve_name(name)
    except (AttributeError, AssertionError):  # A host may refuse the installed mmcv.
        return None
