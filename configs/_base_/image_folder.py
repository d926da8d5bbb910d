# A plain classifier on <DATA_ROOT>/train/<class>/ and <DATA_ROOT>/val/<class>/.
# Set the three variables below in the environment, or copy the file and edit them.

data_root = '{{$DATA_ROOT:data/images}}'
num_classes = int('{{$NUM_CLASSES:10}}')
size = int('{{$IMAGE_SIZE:224}}')

model = dict(
    type='mmbatch.TokenLabelClassifier',
    backbone='resnet50.a1_in1k',
    pretrained=True,
    num_classes=num_classes,
    token_head=False,
)

train_pipeline = [
    # The smallest crop is about a quarter of the short side.
    dict(type='mmbatch.LoadImage', min_side=4 * size),
    dict(type='mmbatch.RandomResizedCrop', scale=size),
    dict(type='mmbatch.RandomFlip'),
    dict(type='mmbatch.RandAugment'),
    dict(type='mmbatch.PackClsInputs'),
]
train_dataloader = dict(
    batch_size=64,
    num_workers=4,
    persistent_workers=True,
    collate_fn=dict(type='mmbatch.fast_collate'),
    sampler=dict(type='DefaultSampler', shuffle=True),
    dataset=dict(
        type='mmbatch.ImageFolder',
        data_root=data_root,
        data_prefix='train',
        pipeline=train_pipeline,
    ),
)
val_dataloader = dict(
    batch_size=64,
    num_workers=4,
    collate_fn=dict(type='mmbatch.fast_collate'),
    sampler=dict(type='DefaultSampler', shuffle=False),
    dataset=dict(
        type='mmbatch.ImageFolder',
        data_root=data_root,
        data_prefix='val',
        # The training folder's ids, even if a class has no validation image.
        classes=f'{data_root}/train',
        pipeline=[
            dict(type='mmbatch.LoadImage', min_side=2 * size),
            dict(type='mmbatch.CenterCrop', scale=size),
            dict(type='mmbatch.PackClsInputs'),
        ],
    ),
)
val_evaluator = dict(type='mmbatch.Accuracy', topk=(1, 5), by_class=True)
test_dataloader = val_dataloader
test_evaluator = val_evaluator

train_cfg = dict(by_epoch=True, max_epochs=30, val_interval=1)
val_cfg = dict()
test_cfg = dict()
optim_wrapper = dict(
    optimizer=dict(type='AdamW', lr=3e-4, weight_decay=0.05),
    paramwise_cfg=dict(
        flat_decay_mult=0,
        norm_decay_mult=0,
        bias_decay_mult=0,
        custom_keys=dict(cls_token=dict(decay_mult=0), pos_embed=dict(decay_mult=0)),
    ),
)
# An epoch of a small folder may be one step, and a warm-up of one step would never rise. The cosine
# ends with the run, whatever max_epochs is.
param_scheduler = [
    dict(type='LinearLR', start_factor=0.01, end=2, convert_to_iter_based=True),
    dict(type='CosineAnnealingLR', convert_to_iter_based=True),
]
auto_scale_lr = dict(base_batch_size=64)
default_hooks = dict(
    logger=dict(type='LoggerHook', interval=20),
    checkpoint=dict(type='CheckpointHook', interval=1, max_keep_ckpts=2, save_best='auto'),
)
