# A classifier from scratch on <DATA_ROOT>/train/<class>/, with growing sizes.
#
#   DATA_ROOT=data/images NUM_CLASSES=10 mmbatch train mmbatch::classification/resnet18_growing.py
#
# It has a quarter of the pixels of as many epochs at IMAGE_SIZE, which should be 96 or more.

_base_ = '../_base_/image_folder.py'

size = _base_.size

model = dict(backbone='resnet18', pretrained=False)
train_dataloader = dict(
    batch_sampler=dict(
        type='mmbatch.MultiScaleSampler',
        scales=[size // 3, size // 2, size * 2 // 3, size],
        divided_factor=8,
        grow=True,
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
