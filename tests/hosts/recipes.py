"""Hosts' stock configs, narrowed and given mmbatch's parts, and drawn data for them."""

import json

import cv2
import numpy as np

from mmbatch.engine.launcher import load_config

#: BGR. All of a source's images show one block of its class.
BLOCKS = {'red': (0, 0, 255), 'blue': (255, 0, 0)}
# Serialising a data list runs the garbage collector, which takes longer than a step.
_QUICK = {'serialize_data': False}
_NO_EVALUATION = {
    f'{split}_{part}': None
    for split in ('val', 'test')
    for part in ('cfg', 'dataloader', 'evaluator')
}


def stock(name, folder, options):
    """A host's config with no evaluation, no scheduler and a checkpoint each epoch."""
    common = {
        'work_dir': str(folder / 'work'),
        'randomness': {'seed': 3},
        'param_scheduler': None,
        'train_dataloader.num_workers': 0,
        'train_dataloader.batch_size': 4,
        'default_hooks.checkpoint': {'_delete_': True, 'type': 'CheckpointHook', 'interval': 1},
    }
    return load_config(name, _NO_EVALUATION | common | options)


def draw_blocks(folder, sizes, pipeline):
    """Write two COCO-style sources, of wide and tall images. Returns their dataset's config."""
    rng, datasets = np.random.default_rng(0), []
    categories = [{'id': number, 'name': name} for number, name in enumerate(BLOCKS)]
    for label, (name, size) in enumerate(zip(BLOCKS, sizes, strict=True)):
        (folder / name).mkdir()
        images, annotations = [], []
        for number in range(size):
            width, height = (96, 64) if number % 2 else (64, 96)
            x, y, w, h = *rng.integers(4, 20, 2).tolist(), *rng.integers(24, 40, 2).tolist()
            image = np.full((height, width, 3), 114, np.uint8)
            image[y : y + h, x : x + w] = BLOCKS[name]
            cv2.imwrite(str(folder / name / f'{number}.png'), image)
            images.append(dict(id=number, file_name=f'{number}.png', width=width, height=height))
            outline = [x, y, x + w, y, x + w, y + h, x, y + h]
            place = dict(bbox=[x, y, w, h], area=w * h, segmentation=[outline], iscrowd=0)
            annotations.append(dict(id=number + 1, image_id=number, category_id=label, **place))
        coco = dict(images=images, annotations=annotations, categories=categories)
        (folder / f'{name}.json').write_text(json.dumps(coco))
        files = dict(
            data_root=str(folder), ann_file=f'{name}.json', data_prefix=dict(img=name), **_QUICK
        )
        datasets.append(
            dict(
                type='CocoDataset', metainfo=dict(classes=list(BLOCKS)), pipeline=pipeline, **files
            )
        )
    return dict(_delete_=True, type='ConcatDataset', datasets=datasets)


def sampler(ratio, steps):
    sizes = dict(batch_size=4, epoch_size=4 * steps)
    return dict(_delete_=True, type='mmbatch.MultiSourceSampler', source_ratio=ratio, **sizes)


def yolox(folder):
    """24 red and 4 blue images at 1:3, in 4 epochs of 2 steps. The last two have no Mosaic."""
    loading = [dict(type='LoadImageFromFile'), dict(type='LoadAnnotations', with_bbox=True)]
    size = (96, 96)
    pipeline = [
        dict(type='mmbatch.PlannedPartners', transform=dict(type='Mosaic', img_scale=size)),
        dict(type='RandomAffine', scaling_ratio_range=(0.5, 0.6), border=(-48, -48)),
        dict(type='mmbatch.PlannedPartners', transform=dict(type='MixUp', img_scale=size)),
        dict(type='RandomFlip', prob=0.5),
        dict(type='Resize', scale=size, keep_ratio=True),
        dict(type='Pad', pad_to_square=True, pad_val=dict(img=(114.0,) * 3)),
        dict(type='FilterAnnotations', min_gt_bbox_wh=(1, 1), keep_empty=False),
        dict(type='PackDetInputs'),
    ]
    resize = dict(type='mmbatch.BatchSyncRandomResize', random_size_range=(64, 128), interval=1)
    options = {
        'model.data_preprocessor.batch_augments': [resize],
        'model.backbone.widen_factor': 0.125,
        'model.neck': dict(in_channels=[32, 64, 128], out_channels=16),
        'model.bbox_head': dict(num_classes=2, in_channels=16, feat_channels=16, stacked_convs=1),
        'train_dataloader.num_workers': 1,
        'train_dataloader.sampler': sampler([1, 3], steps=2),
        'train_dataloader.dataset.dataset': draw_blocks(folder, (24, 4), loading),
        'train_dataloader.dataset.pipeline': pipeline,
        'train_cfg.max_epochs': 4,
        'custom_hooks.0.num_last_epochs': 1,
        'optim_wrapper.optimizer.lr': 1e-4,
    }
    return stock('mmdet::yolox/yolox_s_8xb8-300e_coco.py', folder, options)


def _mask_options(folder):
    pipeline = [
        dict(type='LoadImageFromFile'),
        dict(type='LoadAnnotations', with_bbox=True, with_mask=True),
        dict(type='RandomFlip', prob=0.5),
        dict(type='mmbatch.ResizeToPlan', keep_ratio=True),
        dict(type='PackDetInputs'),
    ]
    grouped = dict(scales=[128, 192], divided_factor=32, group_by_aspect=True, fix_bs=False)
    return {
        'model.backbone': dict(depth=18, base_channels=8, init_cfg=None, frozen_stages=-1),
        'model.neck': dict(in_channels=[8, 16, 32, 64], out_channels=8),
        'train_dataloader.sampler': sampler([1, 1], steps=4),
        'train_dataloader.batch_size': 8,
        'train_dataloader.batch_sampler': dict(type='mmbatch.MultiScaleSampler', **grouped),
        'train_dataloader.dataset': draw_blocks(folder, (12, 4), pipeline),
        'train_cfg.max_epochs': 1,
        'optim_wrapper.optimizer.lr': 1e-4,
    }


def mask_rcnn(folder):
    """Two sources at 1:1, grouped by shape, in batches of 8 of 128² pixels and of 3 of 192²."""
    few = dict(num_classes=2, in_channels=8)
    options = {
        'model.rpn_head': dict(in_channels=8, feat_channels=8),
        'model.roi_head.bbox_roi_extractor.out_channels': 8,
        'model.roi_head.mask_roi_extractor.out_channels': 8,
        'model.roi_head.bbox_head': dict(fc_out_channels=16, **few),
        'model.roi_head.mask_head': dict(num_convs=1, conv_out_channels=8, **few),
        'model.train_cfg.rpn_proposal': dict(nms_pre=20, max_per_img=10),
    }
    name = 'mmdet::mask_rcnn/mask-rcnn_r50_fpn_1x_coco.py'
    return stock(name, folder, _mask_options(folder) | options)


def resnet(folder, augments):
    """Classes of 18, 5 and 1 images, each of one colour, balanced. 2 epochs of 4 steps of 6."""
    for label, size in enumerate((18, 5, 1)):
        (folder / 'images' / f'class{label}').mkdir(parents=True)
        for number in range(size):
            image = np.full((40, 40, 3), 255 * np.eye(3)[label], np.uint8)
            cv2.imwrite(str(folder / 'images' / f'class{label}' / f'{number}.png'), image)
    pipeline = [
        dict(type='LoadImageFromFile'),
        dict(type='RandomResizedCrop', scale=32),
        dict(type='PackInputs'),
    ]
    images = dict(
        type='CustomDataset', data_root=str(folder / 'images'), pipeline=pipeline, **_QUICK
    )
    options = {
        'model.backbone.base_channels': 4,
        'model.backbone.stem_channels': 4,
        'model.head': dict(num_classes=3, in_channels=32),
        'model.train_cfg': dict(augments=augments),
        'data_preprocessor': dict(num_classes=3, mean=[0] * 3, std=[255] * 3),
        'train_dataloader.batch_size': 6,
        'train_dataloader.sampler': dict(type='mmbatch.DistributedBalancedSampler'),
        'train_dataloader.dataset': dict(_delete_=True, **images),
        'train_cfg.max_epochs': 2,
    }
    return stock('mmpretrain::resnet/resnet18_8xb16_cifar10.py', folder, options)


def rtmpose(folder, real_data):
    """COCO, three times over, and AI Challenger at 1:3. 3 epochs of 2 steps; the last is plain."""
    name = 'mmpose::body_2d_keypoint/rtmpose/coco/rtmpose-t_8xb256-420e_aic-coco-256x192.py'
    size, samples = (64, 96), real_data / 'pose-samples'
    codec = dict(type='SimCCLabel', input_size=size, sigma=2.0, normalize=False)
    plain = [
        dict(type='LoadImage'),
        dict(type='GetBBoxCenterScale'),
        dict(type='TopdownAffine', input_size=size),
        dict(type='GenerateTarget', encoder=codec),
        dict(type='PackPoseInputs', pack_transformed=True),
    ]
    moves = [dict(type='RandomFlip', prob=0.5), dict(type='RandomBBoxTransform')]

    def files(source):
        root = str(samples / source)
        return dict(
            data_root=root, ann_file=f'test_{source}.json', data_prefix=dict(img=''), **_QUICK
        )

    options = {
        'model.backbone': dict(widen_factor=0.125, init_cfg=None),
        'model.head': dict(in_channels=128, input_size=size, in_featuremap_size=(2, 3)),
        'model.head.gau_cfg': dict(hidden_dims=16, s=8),
        'train_dataloader.num_workers': 1,
        'train_dataloader.sampler': sampler([1, 3], steps=2),
        'train_dataloader.dataset.datasets.0.dataset': files('coco'),
        'train_dataloader.dataset.datasets.1': files('aic'),
        'train_dataloader.dataset.pipeline': plain[:2] + moves + plain[2:],
        'train_cfg.max_epochs': 3,
        'custom_hooks.0': dict(switch_epoch=2, switch_pipeline=plain),
    }
    return stock(name, folder, options)


def solo(folder):
    """The data of ``mask_rcnn``, for a mask model that trains without compiled operators."""
    head = dict(num_classes=2, in_channels=8, feat_channels=32, stacked_convs=1, num_grids=[4] * 5)
    options = _mask_options(folder) | {'model.mask_head': head}
    return stock('mmdet::solo/solo_r50_fpn_1x_coco.py', folder, options)
