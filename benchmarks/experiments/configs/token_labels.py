# Token labels against plain labels. Each image lies somewhere on a larger canvas, among scraps.

_base_ = '_base_.py'

crop = dict(
    type='mmbatch.RandomResizedCrop', scale=48, crop_ratio_range=(0.6, 1), interpolation='bilinear'
)
plain = [_base_.load, crop, _base_.flip, _base_.pack]
maps = dict(type='mmbatch.LoadLabelMap', root=f'{_base_.root}/label_maps')

model = dict(token_head=True, mix_token=False, loss=dict(dense_weight=0.5, ground_truth=True))
train_dataloader = dict(sampler=dict(epoch_size=5000), dataset=dict(pipeline=[maps, *plain]))

no_maps = {'train_dataloader.dataset.pipeline': plain, 'model.loss.ground_truth': False}
experiment = dict(
    data=dict(train=500, val=500, test=1000, canvas=48, scraps=4),
    teacher={
        **no_maps,
        'model.token_head': False,
        'model.backbone.widths': (32, 64, 128),
        'train_dataloader.sampler.epoch_size': 10000,
        'work_dir': f'{_base_.root}/teacher',
    },
    arms={
        'plain labels': {**no_maps, 'model.token_head': False},
        'plain labels, token head': no_maps,
        'token labels': {},
    },
)
