# Small images first, against one size throughout. Both are evaluated at 28 pixels.

_base_ = '_base_.py'

model = dict(backbone=dict(widths=(32, 64, 128)))
train_dataloader = dict(
    sampler=dict(epoch_size=4000),
    batch_sampler=dict(
        type='mmbatch.MultiScaleSampler',
        scales=[16, 24, 28],
        divided_factor=4,
        progressive={'0': (16, 16), '3': (24, 24), '5': (28, 28)},
    ),
    dataset=dict(
        pipeline=[_base_.load, dict(type='mmbatch.ResizeToPlan'), _base_.flip, _base_.pack]
    ),
)

experiment = dict(
    data=dict(train=5000, val=500, test=1000),
    epoch_sizes=[2000, 4000, 8000],
    arms={
        'fixed 28': {
            'train_dataloader.batch_sampler': None,
            'train_dataloader.dataset.pipeline': [_base_.load, _base_.flip, _base_.pack],
        },
        'progressive': {},
    },
)
