"""Tiny detection sources that label different classes, and a narrow RTMDet to train on them."""

import json

import cv2
import numpy as np

from mmbatch.engine.launcher import load_config

CLASSES = ('cat', 'dog', 'bird')
SIDE = 32
#: Each source's colour, which fills its images, and the classes that it labels.
SOURCES = {
    'cats': ((250, 0, 0), ['cat']),
    'kittens': ((0, 250, 0), ['cat']),
    'pets': ((0, 0, 250), ['dog', 'bird']),
    'empty': ((250, 250, 0), []),
}
BOX = [4, 4, 20, 20]


def write_sources(folder, count=8):
    """Write the sources, in which each image has one box. Returns the data file's content."""
    sources = {}
    for name, (color, classes) in SOURCES.items():
        (folder / name).mkdir(parents=True)
        for number in range(count):
            cv2.imwrite(str(folder / name / f'{number}.png'), np.full((SIDE, SIDE, 3), color, 'u1'))
        sources[name] = dict(train=str(folder / name), background=True)
        if classes:
            place = dict(bbox=BOX, segmentation=[[4, 4, 24, 4, 24, 24, 4, 24]])
            coco = dict(
                images=[
                    dict(id=n, file_name=f'{n}.png', width=SIDE, height=SIDE) for n in range(count)
                ],
                annotations=[
                    dict(id=n, image_id=n, category_id=n % len(classes), **place)
                    for n in range(count)
                ],
                categories=[dict(id=n, name=name) for n, name in enumerate(classes)],
            )
            (file := folder / f'{name}.json').write_text(json.dumps(coco))
            sources[name] = dict(train=str(file), images=str(folder / name))
    sources['pets']['val'] = sources['pets']['train']
    return dict(classes=list(CLASSES), sources=sources)


def rtmdet(folder, data=None, name='rtmdet_l'):
    """2 epochs of 2 steps, with a mosaic in the first and EMA in both."""
    size, with_masks = (SIDE, SIDE), 'ins' in name
    load = [dict(type='LoadImageFromFile'), dict(type='LoadAnnotations', with_mask=with_masks)]
    finish = [dict(type='Resize', scale=size), dict(type='PackDetInputs')]
    norm = dict(type='BN')
    options = {
        'work_dir': str(folder / 'work'),
        'randomness': dict(seed=3),
        'param_scheduler': None,
        'optim_wrapper.paramwise_cfg': None,
        'model.backbone': dict(widen_factor=0.0625, deepen_factor=0.1, norm_cfg=norm),
        'model.neck': dict(in_channels=[16, 32, 64], out_channels=8, num_csp_blocks=1),
        'model.neck.norm_cfg': norm,
        'model.bbox_head': dict(in_channels=8, feat_channels=8, stacked_convs=1, norm_cfg=norm),
        'train_dataloader': dict(num_workers=0, batch_size=4, pin_memory=False),
        'train_dataloader.sampler': dict(type='mmbatch.MultiSourceSampler', epoch_size=8),
        'train_dataloader.dataset.pipeline': [
            *load,
            dict(type='CachedMosaic', img_scale=size),
            *finish,
        ],
        'train_cfg': dict(max_epochs=2, val_interval=2, dynamic_intervals=None),
        'custom_hooks.1': dict(switch_epoch=1, switch_pipeline=[*load, *finish]),
        'default_hooks.checkpoint': dict(by_epoch=False, interval=1, max_keep_ckpts=-1),
    }
    for key in ('val_dataloader', 'test_dataloader'):
        options[key] = dict(num_workers=0, dataset=dict(pipeline=[load[0], *finish]))
    return load_config(f'mmdet::rtmdet/{name}_8xb32-300e_coco.py', options, data=data)
