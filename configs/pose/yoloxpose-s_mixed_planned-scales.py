# One plan for everything: sources by ratio, balance inside each, like shapes together, constant
# pixels per batch, and small images first.
#
# Mosaic is left out, as it makes every image square. Each is resized once, in the workers.

_base_ = 'yoloxpose-s_mixed.py'

train_pipeline = [
    dict(type='LoadImage'),
    dict(type='RandomFlip'),
    dict(type='mmbatch.ResizeToPlan', keep_ratio=True, pad_val=114),
    dict(type='YOLOXHSVRandomAug'),
    dict(type='FilterAnnotations', by_kpt=True, by_box=True, keep_empty=False),
    dict(type='GenerateTarget', encoder=_base_.codec),
    dict(type='mmbatch.KeepVisibilityWeights'),
    dict(type='PackPoseInputs'),
]

train_dataloader = dict(
    dataset=dict(pipeline=train_pipeline),
    # People are all of one class, so balance how many of their keypoints are in view.
    sampler=dict(balance=0.5, labels='num_keypoints'),
    batch_sampler=dict(
        type='mmbatch.MultiScaleSampler',
        scales=[640, 480, 544, 736, 800],
        fix_bs=False,
        divided_factor=32,
        group_by_aspect=True,
        progressive={0: (480, 544), 100: (480, 640), 200: (480, 800)},
    ),
)
model = dict(data_preprocessor=dict(batch_augments=None))

# The last epochs still add the L1 loss, on the same pipeline.
custom_hooks = _base_.custom_hooks
custom_hooks[0].update(new_train_pipeline=train_pipeline)
