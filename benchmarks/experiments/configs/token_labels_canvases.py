# Token labels against plain labels. Each image lies somewhere on a larger canvas, among scraps.

_base_ = '_base_.py'

crop = dict(
    type='mmbatch.RandomResizedCrop', scale=48, crop_ratio_range=(0.6, 1), interpolation='bilinear'
)
plain = [_base_.load, crop, _base_.flip, _base_.pack]
maps = dict(type='mmbatch.LoadLabelMap', root='{{$LABEL_MAPS:label_maps}}')

train_dataloader = dict(sampler=dict(epoch_size=5000), dataset=dict(pipeline=plain))
custom_hooks = [dict(type='benchmarks.experiments.tokens.study.ChannelsLast')]

rate, weight = 'optim_wrapper.optimizer.lr', 'model.loss.dense_weight'
experiment = dict(
    data=dict(train=500, val=500, test=1000, canvas=48, scraps=4),
    teacher={'model.backbone.widths': (32, 64, 128), 'train_dataloader.sampler.epoch_size': 10000},
    label_size=48,
    # Each arm tries as many settings as the other.
    trials={
        'plain labels': [{rate: 0.003}, {rate: 0.01}],
        'token labels': [{rate: 0.003, weight: 0.5}, {rate: 0.003, weight: 3}],
    },
    arms={
        'plain labels': {},
        'token labels': {
            'model.token_head': True,
            'model.mix_token': False,
            'train_dataloader.dataset.pipeline': [maps, *plain],
        },
    },
)
