# The demo's small YOLOX-Pose, with mmpose's own loader, preprocessor and Mosaic pipeline.

_base_ = 'mmpose::body_2d_keypoint/yoloxpose/coco/yoloxpose_s_8xb32-300e_coco-640.py'

data_root = '{{$EXPERIMENT_ROOT:data/stick-figures}}'
input_size = (96, 96)
# Mosaic shrinks the figures, about as much as this size does without it.
plain_size = (64, 64)

train_pipeline = _base_.train_pipeline_stage1
train_pipeline[1].update(img_scale=input_size)
train_pipeline[2].update(input_size=input_size)
train_pipeline[3].update(img_scale=plain_size)
train_pipeline[-2].encoder.update(input_size=input_size)
loader = dict(num_workers=0, persistent_workers=False, pin_memory=False)
train_dataloader = dict(
    **loader,
    batch_size=8,
    dataset=dict(
        data_root=data_root,
        ann_file='train.json',
        data_prefix=dict(img='train/'),
        pipeline=train_pipeline,
    ),
)

val_pipeline = _base_.val_pipeline
val_pipeline[1].update(input_size=plain_size)
val_dataloader = dict(
    **loader,
    batch_size=50,
    dataset=dict(
        data_root=data_root,
        ann_file='unseen.json',
        data_prefix=dict(img='unseen/'),
        pipeline=val_pipeline,
    ),
)
val_evaluator = dict(ann_file=data_root + '/unseen.json')
test_cfg = test_dataloader = test_evaluator = None

model = dict(
    # A random resize would draw other sizes once swapped, which only adds noise.
    data_preprocessor=dict(mean=[114] * 3, std=[64] * 3, batch_augments=None),
    # Three stages of one block each. Figures this small need no stride of 32.
    backbone=dict(
        widen_factor=0.125,
        arch_ovewrite=[
            [64, 128, 3, True, False],
            [128, 256, 3, True, False],
            [256, 512, 3, False, True],
        ],
        out_indices=(2, 3),
        spp_kernal_sizes=(3, 5),
        init_cfg=None,
    ),
    neck=dict(in_channels=[32, 64], out_channels=32),
    head=dict(
        featmap_strides=(8, 16),
        prior_generator=dict(strides=[8, 16]),
        head_module_cfg=dict(widen_factor=0.125, stacked_convs=1),
        use_aux_loss=True,
        loss_kpt_aux=dict(type='MSELoss', loss_weight=20.0),
        loss_oks=dict(loss_weight=10.0),
    ),
    test_cfg=dict(score_thr=0.05),
)

train_cfg = dict(max_epochs=8, val_interval=7, dynamic_intervals=None)
optim_wrapper = dict(optimizer=dict(lr=0.008))
param_scheduler = [
    dict(type='LinearLR', start_factor=0.05, by_epoch=False, end=30),
    dict(type='CosineAnnealingLR', eta_min=0.0001, begin=3, end=8, convert_to_iter_based=True),
]
default_hooks = dict(logger=dict(interval=50), checkpoint=None)

last_pipeline = _base_.train_pipeline_stage2
last_pipeline[1].update(input_size=plain_size)
# The hook switches one epoch earlier than it says, so this is the last epoch.
custom_hooks = [
    dict(type='YOLOXPoseModeSwitchHook', num_last_epochs=0, new_train_pipeline=last_pipeline)
]
