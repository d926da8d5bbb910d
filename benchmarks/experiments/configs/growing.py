# Growing sizes against the full size and the best fixed size, on photos of flowers.

_base_ = '_base_.py'

model = dict(
    backbone=dict(widths=(16, 32, 64, 128, 256), depth=1),
    num_classes=5,
    data_preprocessor=dict(_delete_=True),
)
crop = dict(type='mmbatch.RandomResizedCrop', crop_ratio_range=(0.25, 1), interpolation='bilinear')
train_dataloader = dict(
    collate_fn=dict(type='mmbatch.fast_collate'),
    batch_sampler=dict(type='mmbatch.MultiScaleSampler', scales=[128], divided_factor=8),
    dataset=dict(pipeline=[_base_.load, crop, _base_.flip, _base_.pack]),
)
view = dict(type='mmbatch.CenterCrop', scale=128, interpolation='bilinear')
val_dataloader = dict(dataset=dict(pipeline=[_base_.load, view, _base_.pack]))
train_cfg = dict(max_epochs=20)
param_scheduler = [
    dict(type='LinearLR', start_factor=0.1, by_epoch=False, end=30),
    dict(type='LinearLR', start_factor=1, end_factor=0, begin=10, convert_to_iter_based=True),
]

# Each recipe's epoch_size gives it about the same time, for which it is tuned.
sizes, grow = 'train_dataloader.batch_sampler.scales', 'train_dataloader.batch_sampler.grow'
length, side = 'train_dataloader.sampler.epoch_size', 'val_dataloader.dataset.pipeline.1.scale'
experiment = dict(
    rates=[0.001, 0.003],
    arms={
        '128': {length: 352},
        '128, batches of 16': {
            length: 336,
            'train_dataloader.batch_size': 16,
            'train_dataloader.sampler.batch_size': 16,
        },
        '128, batches of 64': {
            length: 384,
            'train_dataloader.batch_size': 64,
            'train_dataloader.sampler.batch_size': 64,
        },
        '96': {sizes: [96], side: 96, length: 576},
        '64': {sizes: [64], side: 64, length: 992},
        '48': {sizes: [48], side: 48, length: 1344},
        '48 to 128': {sizes: [48, 64, 96, 128], grow: [3, 3, 2, 2], length: 928},
        '48 to 96': {sizes: [48, 64, 96], grow: [3, 4, 2], side: 96, length: 1024},
        '32 to 96': {sizes: [32, 48, 64, 96], grow: True, side: 96, length: 1312},
    },
    # The best recipe of each group is tested, at these multiples of its epoch_size.
    groups={
        'growing': dict(arms=['48 to 128', '48 to 96', '32 to 96'], lengths=[3]),
        'full size': dict(
            arms=['128', '128, batches of 16', '128, batches of 64'], lengths=[4], target=3
        ),
        'fixed size': dict(arms=['96', '64', '48'], lengths=[3], target=2),
    },
)
