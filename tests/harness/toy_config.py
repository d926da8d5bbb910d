# A run that needs no host: sources of 12 and 4, mixed 3 to 1. Its parts are in toys.py.

custom_imports = dict(imports=['tests.harness'])

model = dict(type='TinyNet')
optim_wrapper = dict(type='OptimWrapper', optimizer=dict(type='SGD', lr=0.02, momentum=0.9))
train_cfg = dict(by_epoch=True, max_epochs=2, val_interval=1)
train_dataloader = dict(
    batch_size=4,
    num_workers=0,
    dataset=dict(
        type='ConcatDataset',
        datasets=[
            dict(type='Items', size=12, pipeline=[dict(type='Noise')]),
            dict(type='Items', size=4, first=1000, pipeline=[dict(type='Noise')]),
        ],
    ),
    sampler=dict(type='mmbatch.MultiSourceSampler', batch_size=4, source_ratio=[3, 1]),
)
val_dataloader = test_dataloader = dict(
    batch_size=4,
    dataset=dict(type='Items', size=5, pipeline=[dict(type='Noise')]),
    sampler=dict(type='DefaultSampler', shuffle=False),
)
val_cfg = test_cfg = dict()
val_evaluator = test_evaluator = dict(type='Count')
custom_hooks = [dict(type='Recorder')]
