# A narrow RTMDet with a mosaic, for `python -m benchmarks.experiments.unlabelled`.

_base_ = 'mmdet::rtmdet/rtmdet_l_8xb32-300e_coco.py'

# An image is fitted into this square, and the model trains on crops of 96 pixels.
side = int('{{$EXPERIMENT_SIDE:96}}')
crop = (96, 96)

norm = dict(type='BN')
model = dict(
    # Three stages of one block each. Objects this small need no stride of 32.
    backbone=dict(
        widen_factor=0.125,
        deepen_factor=0.167,
        arch_ovewrite=[
            [64, 128, 3, True, False],
            [128, 256, 3, True, False],
            [256, 512, 3, False, False],
        ],
        out_indices=(2, 3),
        channel_attention=False,
        norm_cfg=norm,
    ),
    neck=dict(in_channels=[32, 64], out_channels=32, num_csp_blocks=1, norm_cfg=norm),
    bbox_head=dict(
        in_channels=32,
        feat_channels=32,
        stacked_convs=1,
        anchor_generator=dict(strides=[8, 16]),
        norm_cfg=norm,
    ),
    test_cfg=dict(nms_pre=300, score_thr=0.01, max_per_img=100),
)

load = [dict(type='LoadImageFromFile'), dict(type='LoadAnnotations', with_bbox=True)]
finish = [
    dict(type='RandomCrop', crop_size=crop),
    dict(type='RandomFlip', prob=0.5),
    dict(type='Pad', size=crop, pad_val=dict(img=(114, 114, 114))),
    dict(type='PackDetInputs'),
]
resize = dict(type='RandomResize', ratio_range=(0.8, 1.2), keep_ratio=True)
mosaic = dict(type='CachedMosaic', img_scale=(side, side), max_cached_images=20, random_pop=False)
loader = dict(num_workers=0, persistent_workers=False, pin_memory=False)
train_dataloader = dict(
    **loader,
    batch_size=8,
    sampler=dict(type='mmbatch.MultiSourceSampler', epoch_size=1280),
    dataset=dict(pipeline=[*load, mosaic, dict(**resize, scale=(2 * side, 2 * side)), *finish]),
)
test_pipeline = [
    dict(type='LoadImageFromFile'),
    dict(type='Resize', scale=(side, side), keep_ratio=True),
    dict(type='PackDetInputs'),
]
val_dataloader = dict(**loader, batch_size=20, dataset=dict(pipeline=test_pipeline))
test_dataloader = val_dataloader
model['data_preprocessor'] = dict(pad_size_divisor=16)

# The one validation and the one checkpoint come after the last epoch.
train_cfg = dict(max_epochs=6, val_interval=1000, dynamic_intervals=None)
optim_wrapper = dict(optimizer=dict(lr=0.01, foreach=True), paramwise_cfg=None)
param_scheduler = [
    dict(type='LinearLR', start_factor=0.05, by_epoch=False, end=50),
    dict(type='CosineAnnealingLR', eta_min=0.0002, begin=3, end=6, convert_to_iter_based=True),
]
default_hooks = dict(checkpoint=dict(interval=1000))
# The last epoch has no mosaic, as in RTMDet's own recipe.
plain = [*load, dict(**resize, scale=(side, side)), *finish]
custom_hooks = [dict(type='PipelineSwitchHook', switch_epoch=5, switch_pipeline=plain)]
log_level = 'ERROR'
