"""The hosts' unedited training pipelines, on a folder in COCO's layout."""

import json
import os
import tempfile
from contextlib import contextmanager
from itertools import chain, repeat
from pathlib import Path

from mmengine.registry import DATASETS, DefaultScope

from mmbatch.engine.launcher import load_config

CONFIGS = {
    'YOLOX-Pose': 'mmpose::body_2d_keypoint/yoloxpose/coco/yoloxpose_s_8xb32-300e_coco-640.py',
    'RTMO': 'mmpose::body_2d_keypoint/rtmo/coco/rtmo-s_8xb32-600e_coco-640x640.py',
    'RTMO-m': 'mmpose::body_2d_keypoint/rtmo/coco/rtmo-m_16xb16-600e_coco-640x640.py',
    'YOLOX': 'mmdet::yolox/yolox_s_8xb8-300e_coco.py',
    'RTMDet': 'mmdet::rtmdet/rtmdet_l_8xb32-300e_coco.py',
    'RTMDet-m': 'mmdet::rtmdet/rtmdet_m_8xb32-300e_coco.py',
    'RTMPose': 'mmpose::body_2d_keypoint/rtmpose/coco/rtmpose-m_8xb256-420e_coco-256x192.py',
    'HRNet': 'mmpose::body_2d_keypoint/topdown_heatmap/coco/'
    'td-hm_hrnet-w32_8xb64-210e_coco-256x192.py',
    'Mask R-CNN': 'mmdet::mask_rcnn/mask-rcnn_r50_fpn_1x_coco.py',
    'ResNet-50': 'mmpretrain::resnet/resnet50_8xb32_in1k.py',
}


def lay_out(folder, data, copies=1, photos=None, crowd=1):
    """Put the sample data under ``folder/data``, each training image under ``copies`` names.

    The names are links, which the cache takes for different files. They lead to the folder
    ``photos`` if it is given. Each person is annotated ``crowd`` times.
    """
    coco, own = data / 'coco-pose-mini', Path(folder, 'data', 'coco')
    (own / 'annotations').mkdir(parents=True)
    (own / 'train2017').mkdir()
    (own / 'val2017').symlink_to(coco / 'val2017')
    content = json.loads((coco / 'annotations/person_keypoints_train2017.json').read_text())
    images, labels = [], []
    for copy in range(copies):
        shift = copy * 10**13
        for image in content['images']:
            name = f'{copy}_{image["file_name"]}'
            os.symlink(
                (photos or coco / 'train2017') / image['file_name'], own / 'train2017' / name
            )
            images.append({**image, 'id': image['id'] + shift, 'file_name': name})
        for label in content['annotations'] * crowd:
            labels.append({**label, 'id': len(labels) + 1, 'image_id': label['image_id'] + shift})
    train = own / 'annotations/person_keypoints_train2017.json'
    train.write_text(json.dumps({**content, 'images': images, 'annotations': labels}))
    val = coco / 'annotations/person_keypoints_val2017.json'
    (own / 'annotations/instances_train2017.json').symlink_to(train.name)
    for name in ('person_keypoints', 'instances'):
        (own / f'annotations/{name}_val2017.json').symlink_to(val)
    (own.parent / 'imagenet/meta').mkdir(parents=True)
    (own.parent / 'imagenet/train').symlink_to('../coco/train2017')
    lines = [f'{image["file_name"]} {place % 1000}\n' for place, image in enumerate(images)]
    (own.parent / 'imagenet/meta/train.txt').write_text(''.join(lines))


def stock_config(name):
    return load_config(CONFIGS[name])


def stock_dataset(name):
    cfg = stock_config(name)
    with DefaultScope.overwrite_default_scope(cfg.default_scope):
        return DATASETS.build(cfg.train_dataloader.dataset)


@contextmanager
def laid_out(data, *options, **more):
    """Work in a folder with that layout."""
    before = os.getcwd()
    with tempfile.TemporaryDirectory() as folder:
        lay_out(folder, data.resolve(), *options, **more)
        os.chdir(folder)
        try:
            yield
        finally:
            os.chdir(before)


def endless(loader):
    return chain.from_iterable(repeat(loader))
