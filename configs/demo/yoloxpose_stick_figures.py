# A small YOLOX-Pose on two drawn sources of 2,000 and 100 images, mixed 3 to 1.
# Draw them first: python -m mmbatch.demo.stick_figures data/stick-figures

_base_ = 'mmpose::body_2d_keypoint/yoloxpose/coco/yoloxpose_s_8xb32-300e_coco-640.py'

custom_imports = dict(imports=['mmbatch.demo.pose_report'])

data_root = 'data/stick-figures/'
input_size = (96, 96)
max_epochs = 7
steps = 200

train_dataloader = dict(
    batch_size=8,
    num_workers=1,
    collate_fn=dict(type='mmbatch.fast_collate'),
    pin_memory=False,
    sampler=dict(
        type='mmbatch.MultiSourceSampler',
        batch_size=8,
        source_ratio=dict(day=3, night=1),
        epoch_size=8 * steps,
    ),
    dataset=dict(
        _delete_=True,
        type='CombinedDataset',
        metainfo=dict(from_file='configs/_base_/datasets/coco.py'),
        datasets=[
            dict(
                type='CocoDataset',
                source_name=name,
                data_root=data_root,
                data_mode='bottomup',
                ann_file=f'{name}.json',
                data_prefix=dict(img=f'{name}/'),
            )
            for name in ('day', 'night')
        ],
        pipeline=[
            dict(type='LoadImage'),
            dict(
                type='BottomupRandomAffine',
                input_size=input_size,
                shift_factor=0.08,
                rotate_factor=10,
                scale_factor=(0.9, 1.15),
                distribution='uniform',
                pad_val=114,
                bbox_keep_corner=False,
                clip_border=True,
            ),
            dict(type='GenerateTarget', encoder=dict(type='YOLOXPoseAnnotationProcessor')),
            dict(type='PackPoseInputs'),
        ],
    ),
)

val_pipeline = _base_.val_pipeline
val_pipeline[1].update(input_size=input_size)
val_dataloader = dict(
    batch_size=20,
    num_workers=0,
    persistent_workers=False,
    pin_memory=False,
    dataset=dict(
        _delete_=True,
        type='CombinedDataset',
        metainfo=dict(from_file='configs/_base_/datasets/coco.py'),
        datasets=[
            dict(
                type='CocoDataset',
                source_name=name,
                data_root=data_root,
                data_mode='bottomup',
                ann_file=f'unseen_{name}.json',
                data_prefix=dict(img=f'unseen_{name}/'),
                test_mode=True,
            )
            for name in ('day', 'night')
        ],
        pipeline=val_pipeline,
        test_mode=True,
    ),
)
# Each source is scored against its own annotations, and both against all of them.
val_evaluator = dict(ann_file=None)
test_dataloader = val_dataloader
test_evaluator = val_evaluator

model = dict(
    data_preprocessor=dict(
        type='mmbatch.PoseDataPreprocessor',
        mean=[114] * 3,
        std=[64] * 3,
        batch_augments=[
            dict(type='mmbatch.BatchSyncRandomResize', random_size_range=(64, 128), interval=1)
        ],
    ),
    backbone=dict(widen_factor=0.125, init_cfg=None),
    neck=dict(in_channels=[32, 64, 128], out_channels=32),
    head=dict(
        head_module_cfg=dict(widen_factor=0.125),
        # The OKS loss is flat far from a keypoint, so a short run would never find the hands.
        use_aux_loss=True,
        loss_kpt_aux=dict(type='MSELoss', loss_weight=100.0),
        loss_oks=dict(loss_weight=3.0),
    ),
    test_cfg=dict(score_thr=0.05),
)

train_cfg = dict(max_epochs=max_epochs, val_interval=3, dynamic_intervals=None)
param_scheduler = [
    dict(type='LinearLR', start_factor=0.05, by_epoch=False, end=30),
    dict(type='CosineAnnealingLR', eta_min=0.0001, by_epoch=False, begin=3 * steps),
]
auto_scale_lr = dict(base_batch_size=8)
randomness = dict(seed=0)
default_hooks = dict(logger=dict(interval=50), checkpoint=dict(interval=1, max_keep_ckpts=1))
custom_hooks = [dict(type='PoseDemoReport')]
