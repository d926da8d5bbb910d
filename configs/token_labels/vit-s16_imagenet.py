# ImageNet with the schedule and augmentation of LV-ViT-S (Jiang et al. 2021): 8 devices of 128.
#
#   export LABEL_MAPS=data/imagenet/label_maps
#   mmbatch label data/imagenet/train $LABEL_MAPS --teacher resnet50.a1_in1k
#   tools/dist_train.sh mmbatch::token_labels/vit-s16_imagenet.py 8 --amp
#
# It reads <DATA_ROOT>/{train,val}/<wnid>/. The class head learns the true label, and the tokens the
# maps. For the published maps, use vit-s16_imagenet_lv-vit.py.
# The model is timm's ViT at LV-ViT-S's depth and width. LV-ViT's convolutional stem and residual
# scaling are not in timm, so its 83.3% is not to be expected.

_base_ = '../_base_/image_folder.py'

data_root = '{{$DATA_ROOT:data/imagenet}}'
label_maps = '{{$LABEL_MAPS:data/imagenet/label_top5_train_nfnet}}'
num_classes = 1000
size = 224

model = dict(
    backbone='deit_small_patch16_224',
    pretrained=False,
    num_classes=num_classes,
    timm_args=dict(depth=16, mlp_ratio=3, drop_path_rate=0.1),
    token_head=True,
    mix_token=True,
    label_smoothing=0.1,
    loss=dict(dense_weight=0.5),
)

train_pipeline = [
    dict(type='mmbatch.LoadImage'),
    dict(type='mmbatch.LoadLabelMap', root=label_maps),
    dict(type='mmbatch.RandomResizedCrop', scale=size),
    dict(type='mmbatch.RandomFlip'),
    dict(type='mmbatch.RandAugment', num_ops=2, magnitude=9, magnitude_std=0.5),
    dict(type='mmbatch.RandomErasing', prob=0.25),
    dict(type='mmbatch.PackClsInputs'),
]
train_dataloader = dict(
    batch_size=128,
    num_workers=8,
    pin_memory=True,
    dataset=dict(data_root=data_root, pipeline=train_pipeline),
)
val_dataloader = dict(
    batch_size=128,
    dataset=dict(
        data_root=data_root,
        classes=None,
        pipeline=[
            dict(type='mmbatch.LoadImage'),
            dict(type='mmbatch.CenterCrop', scale=size, crop_pct=0.9),
            dict(type='mmbatch.PackClsInputs'),
        ],
    ),
)
test_dataloader = val_dataloader

# 300 epochs of the cosine, and 10 more at its floor.
train_cfg = dict(max_epochs=310)
optim_wrapper = dict(optimizer=dict(lr=1.6e-3, weight_decay=0.05))
param_scheduler = [
    dict(type='LinearLR', start_factor=1e-6 / 1.6e-3, end=5, convert_to_iter_based=True),
    dict(type='CosineAnnealingLR', eta_min=1e-5, begin=5, end=300),
]
auto_scale_lr = dict(base_batch_size=1024)
custom_hooks = [dict(type='EMAHook', momentum=1 - 0.99992, update_buffers=True)]
default_hooks = dict(logger=dict(interval=100))
