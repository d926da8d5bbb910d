# A run that needs no host: sources of 12 and 4, mixed 3 to 1. Its parts are in tests/runs.py.

custom_imports = dict(imports=['tests.runs'])

model = dict(type='Toy')
optim_wrapper = dict(optimizer=dict(type='SGD', lr=0.1, momentum=0.9))
train_cfg = dict(by_epoch=True, max_epochs=2, val_interval=1)
train_dataloader = dict(
    batch_size=4,
    dataset=dict(type='Sources', sizes=[12, 4]),
    sampler=dict(type='mmbatch.MultiSourceSampler', batch_size=4, source_ratio=[3, 1]),
    collate_fn=dict(type='default_collate'),
)
val_dataloader = test_dataloader = dict(
    batch_size=2,
    dataset=dict(type='Numbers', size=5),
    sampler=dict(type='DefaultSampler', shuffle=False),
    collate_fn=dict(type='default_collate'),
)
val_cfg = test_cfg = dict()
val_evaluator = test_evaluator = dict(type='ToyMetric')
custom_hooks = [dict(type='Recorder')]
