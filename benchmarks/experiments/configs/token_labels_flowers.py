# Token labels against plain labels on photos. The teacher is a fine-tuned ImageNet model, which
# the settings at the top train. The students have the best recipe of growing.py.

_base_ = '_base_.py'

crop = dict(type='mmbatch.RandomResizedCrop', crop_ratio_range=(0.25, 1), interpolation='bilinear')
view = dict(type='mmbatch.CenterCrop', scale=128, interpolation='bilinear')
maps = dict(type='mmbatch.LoadLabelMap', root='{{$LABEL_MAPS:label_maps}}')
steps = [_base_.load, crop, _base_.flip, _base_.pack]

model = dict(num_classes=5, data_preprocessor=dict(_delete_=True))
train_dataloader = dict(sampler=dict(epoch_size=960), dataset=dict(pipeline=steps))
val_dataloader = dict(dataset=dict(pipeline=[_base_.load, view, _base_.pack]))

student = {
    'model.backbone.widths': (16, 32, 64, 128),
    'train_cfg.max_epochs': 20,
    'train_dataloader.sampler.epoch_size': 8000,
    'train_dataloader.collate_fn': dict(type='mmbatch.fast_collate'),
    'train_dataloader.batch_sampler': dict(
        type='mmbatch.MultiScaleSampler', scales=[32, 48, 64, 96], divided_factor=8, grow=True
    ),
    'val_dataloader.dataset.pipeline.1.scale': 96,
    'param_scheduler': [
        _base_.param_scheduler[0],
        dict(type='LinearLR', start_factor=1, end_factor=0, begin=10, convert_to_iter_based=True),
    ],
}
tokens = {'model.token_head': True, 'train_dataloader.dataset.pipeline': [maps, *steps]}
experiment = dict(
    teacher={
        'model.backbone': 'resnet18.a1_in1k',
        'model.pretrained': True,
        'train_dataloader.dataset.pipeline.1.scale': 128,
        'optim_wrapper.optimizer.lr': 0.002,
    },
    label_size=160,
    rates=[0.003],
    arms={'plain labels': student, 'token labels': {**student, **tokens}},
)
