# Class balance on a 100:1 long tail, with 5,000 images of the first class and 50 of the last.

_base_ = '_base_.py'

train_dataloader = dict(sampler=dict(type='mmbatch.DistributedBalancedSampler', epoch_size=6000))

experiment = dict(
    data=dict(train=5000, imbalance=100, val=500, test=1000),
    arms={
        'balance 0': {'train_dataloader.sampler.balance': 0},
        'balance 0.5': {'train_dataloader.sampler.balance': 0.5},
        'balance 1': {'train_dataloader.sampler.balance': 1},
        'balance 0, then 1': {'train_dataloader.sampler.balance': {'0': 0, '6': 1}},
    },
)
