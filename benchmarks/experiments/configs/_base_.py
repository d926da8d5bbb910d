# What the experiments share. `python -m benchmarks.experiments` writes the images into root.

root = '{{$EXPERIMENT_ROOT:data/fashion}}'

model = dict(
    type='mmbatch.TokenLabelClassifier',
    backbone=dict(type='mmbatch.SmallCNN', widths=(16, 32, 64)),
    num_classes=10,
    token_head=False,
    data_preprocessor=dict(mean=(73, 73, 73), std=(90, 90, 90)),
)
load = dict(type='mmbatch.LoadImage')
flip = dict(type='mmbatch.RandomFlip')
pack = dict(type='mmbatch.PackClsInputs', meta_keys=())
train_dataloader = dict(
    batch_size=32,
    num_workers=0,
    sampler=dict(type='mmbatch.MultiSourceSampler', batch_size=32),
    dataset=dict(
        type='mmbatch.ImageFolder', data_root=root, data_prefix='train', pipeline=[load, flip, pack]
    ),
)
val_dataloader = dict(
    batch_size=100,
    num_workers=0,
    sampler=dict(type='DefaultSampler', shuffle=False),
    dataset=dict(
        type='mmbatch.ImageFolder', data_root=root, data_prefix='val', pipeline=[load, pack]
    ),
)
val_evaluator = dict(type='mmbatch.Accuracy', topk=1, by_class=True)
val_cfg = dict()
# A run's length is set by the sampler's epoch_size, so that schedules stretch with it.
# Validation and the checkpoint come after the last epoch, whatever their intervals.
train_cfg = dict(by_epoch=True, max_epochs=8, val_interval=1000)
optim_wrapper = dict(optimizer=dict(type='AdamW', lr=0.003, weight_decay=0.05, foreach=True))
param_scheduler = [
    dict(type='LinearLR', start_factor=0.1, by_epoch=False, end=30),
    dict(type='LinearLR', start_factor=1, end_factor=0, begin=6, end=8, convert_to_iter_based=True),
]
default_hooks = dict(checkpoint=dict(type='CheckpointHook', interval=1000))
randomness = dict(seed=0)
log_level = 'ERROR'

# data gives the images of each class in each split, and arms the options that each one sets.
experiment = dict(rates=[0.001, 0.003, 0.01], seeds=[1, 2, 3])
