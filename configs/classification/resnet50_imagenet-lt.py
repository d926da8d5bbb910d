# ResNet-50 on ImageNet-LT (Liu et al. 2019), whose classes have 5 to 1,280 images.
#
# <DATA_ROOT> holds ImageNet's train/ and val/, and the lists ImageNet_LT_{train,val,test}.txt.
# Any other long-tailed list of "path label" lines works too. The learning rate is for 8 devices;
# on another number, add --auto-scale-lr.

_base_ = '../_base_/image_folder.py'

data_root = '{{$DATA_ROOT:data/imagenet}}'
num_classes = 1000

model = dict(backbone='resnet50', pretrained=False, num_classes=num_classes)

train_dataloader = dict(
    batch_size=64,
    # The natural mix learns the features. Square-root and then equal classes free the head from
    # its bias towards the common ones (Kang et al. 2020).
    sampler=dict(
        _delete_=True,
        type='mmbatch.DistributedBalancedSampler',
        batch_size=64,
        balance={'0': 0, '60': 0.5, '80': 1},
    ),
    dataset=dict(data_root=data_root, data_prefix='', ann_file='ImageNet_LT_train.txt'),
)
val_dataloader = dict(
    dataset=dict(data_root=data_root, data_prefix='', ann_file='ImageNet_LT_val.txt', classes=None)
)
test_dataloader = dict(
    dataset=dict(data_root=data_root, data_prefix='', ann_file='ImageNet_LT_test.txt', classes=None)
)

train_cfg = dict(max_epochs=90, val_interval=5)
optim_wrapper = dict(optimizer=dict(type='SGD', lr=0.2, momentum=0.9, weight_decay=5e-4))
auto_scale_lr = dict(base_batch_size=512)
