# A classifier from scratch on <DATA_ROOT>/train/<class>/, with growing sizes.
#
#   DATA_ROOT=data/images NUM_CLASSES=10 mmbatch train mmbatch::classification/resnet18_growing.py
#
# Only the last epochs have IMAGE_SIZE, at which it validates, so earlier scores are low.

_base_ = '../_base_/image_folder.py'

size = _base_.size
# A third, a half and two thirds of it, in steps of 8 and no less than 32, and then all of it.
scales = sorted({min(max(size * sixths // 48 * 8, 32), size) for sixths in (2, 3, 4)} | {size})

model = dict(backbone='resnet18', pretrained=False)
train_dataloader = dict(
    batch_sampler=dict(
        type='mmbatch.MultiScaleSampler', scales=scales, divided_factor=1, grow=True
    ),
    dataset=dict(
        pipeline=[
            dict(type='mmbatch.LoadImage', min_side=2 * size),
            dict(type='mmbatch.RandomResizedCrop', scale=size, crop_ratio_range=(0.25, 1)),
            dict(type='mmbatch.RandomFlip'),
            dict(type='mmbatch.PackClsInputs'),
        ]
    ),
)

train_cfg = dict(max_epochs=200, val_interval=5)
optim_wrapper = dict(optimizer=dict(lr=3e-3))
