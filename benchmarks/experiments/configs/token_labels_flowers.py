# Token labels against plain labels on photos. The teacher is a fine-tuned ImageNet model.

_base_ = '_base_.py'

crop = dict(
    type='mmbatch.RandomResizedCrop', scale=32, crop_ratio_range=(0.25, 1), interpolation='bilinear'
)
view = dict(type='mmbatch.CenterCrop', scale=32, interpolation='bilinear')
plain = [_base_.load, crop, _base_.flip, _base_.pack]
maps = dict(type='mmbatch.LoadLabelMap', root='{{$LABEL_MAPS:label_maps}}')

model = dict(num_classes=5, data_preprocessor=dict(_delete_=True))
train_dataloader = dict(sampler=dict(epoch_size=15000), dataset=dict(pipeline=plain))
val_dataloader = dict(dataset=dict(pipeline=[_base_.load, view, _base_.pack]))

tokens = {'model.token_head': True, 'train_dataloader.dataset.pipeline': [maps, *plain]}
experiment = dict(
    teacher={
        'model.backbone': 'resnet18.a1_in1k',
        'model.pretrained': True,
        'train_dataloader.sampler.epoch_size': 960,
        'train_dataloader.dataset.pipeline.1.scale': 128,
        'val_dataloader.dataset.pipeline.1.scale': 128,
        'optim_wrapper.optimizer.lr': 0.002,
    },
    label_size=160,
    rates=[0.001, 0.003],
    seeds=[1, 2, 3, 4, 5],
    arms={'plain labels': {}, 'token labels': tokens},
)
