# Tests timm's resnet18.a1_in1k on twelve views of each image. It trains nothing.
# <DATA_ROOT>/labels.txt has an image's path and its ImageNet class id on each line.

model = dict(
    type='mmbatch.TokenLabelClassifier',
    backbone='resnet18.a1_in1k',
    pretrained=True,
    token_head=False,
)

test_dataloader = dict(
    batch_size=8,
    num_workers=2,
    collate_fn=dict(type='mmbatch.fast_collate'),
    sampler=dict(type='DefaultSampler', shuffle=False),
    dataset=dict(
        type='mmbatch.ImageFolder',
        data_root='{{$DATA_ROOT:data/imagenet/val}}',
        ann_file='labels.txt',
        pipeline=[
            dict(type='mmbatch.LoadImage'),
            dict(type='mmbatch.MultiCropViews', size=224, multi_crop=True),
            dict(type='mmbatch.PackClsInputs'),
        ],
    ),
)
test_evaluator = dict(type='mmbatch.Accuracy', topk=(1, 5), by_class=True)
test_cfg = dict()
