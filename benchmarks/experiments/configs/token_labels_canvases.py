# Token labels against plain labels. Each image lies somewhere on a larger canvas, among scraps.

_base_ = '_base_.py'

crop = dict(
    type='mmbatch.RandomResizedCrop', scale=48, crop_ratio_range=(0.6, 1), interpolation='bilinear'
)
plain = [_base_.load, crop, _base_.flip, _base_.pack]
maps = dict(type='mmbatch.LoadLabelMap', root='{{$LABEL_MAPS:label_maps}}')

train_dataloader = dict(sampler=dict(epoch_size=5000), dataset=dict(pipeline=plain))

tokens = {'model.token_head': True, 'train_dataloader.dataset.pipeline': [maps, *plain]}
experiment = dict(
    data=dict(train=500, val=500, test=1000, canvas=48, scraps=4),
    teacher={'model.backbone.widths': (32, 64, 128), 'train_dataloader.sampler.epoch_size': 20000},
    label_size=48,
    rates=[0.003, 0.01],
    seeds=[1, 2, 3, 4, 5],
    arms={'plain labels': {}, 'token labels': tokens},
)
