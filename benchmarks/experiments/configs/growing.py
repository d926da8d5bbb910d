# Growing sizes against the full size and the best fixed size, on photos of flowers.

_base_ = '_base_.py'

model = dict(
    backbone=dict(widths=(16, 32, 64, 128)),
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

# The recipes of a group take about the same time. A baseline's get as many times the growing
# run's as the target says, except that those of the full size are tuned in a third of that.
sizes, grow = 'train_dataloader.batch_sampler.scales', 'train_dataloader.batch_sampler.grow'
length, side = 'train_dataloader.sampler.epoch_size', 'val_dataloader.dataset.pipeline.1.scale'
batch, drawn = 'train_dataloader.batch_size', 'train_dataloader.sampler.batch_size'
experiment = dict(
    rates=[0.003],
    arms={
        '32, 64, 96': {sizes: [32, 64, 96], grow: [16, 8, 18], side: 96, length: 8000},
        '32, 48, 64, 96': {sizes: [32, 48, 64, 96], grow: True, side: 96, length: 8000},
        '32, 48, 64': {sizes: [32, 48, 64], grow: True, side: 64, length: 9280},
        '128': {side: 128, length: 1760},
        '128, batches of 16': {side: 128, length: 1760, batch: 16, drawn: 16},
        '128, batches of 8': {side: 128, length: 1600, batch: 8, drawn: 8},
        '96': {sizes: [96], side: 96, length: 5920},
        '64': {sizes: [64], side: 64, length: 11200},
        '48': {sizes: [48], side: 48, length: 16000},
    },
    # The chosen recipes are also scored at the best of these many pixels above their last size.
    enlargements=[0, 16, 32],
    # The best recipe of each group is tested, at these multiples of its epoch_size.
    groups={
        'growing': dict(arms=['32, 64, 96', '32, 48, 64, 96', '32, 48, 64']),
        'full size': dict(
            arms=['128', '128, batches of 16', '128, batches of 8'], lengths=[3], target=3
        ),
        'fixed size': dict(arms=['96', '64', '48'], target=2),
    },
)
