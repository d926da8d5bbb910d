# mmpose's RTMO-s, trained on COCO, CrowdPose and AI Challenger together, and then on COCO alone.

_base_ = [
    'mmpose::body_2d_keypoint/rtmo/coco/rtmo-s_8xb32-600e_coco-640x640.py',
    '../_base_/pose_sources.py',
]

# CrowdPose and AI Challenger annotate no faces, which must not be learnt as hidden faces.
train_pipeline_stage1 = _base_.train_pipeline_stage1
train_pipeline_stage1.insert(-1, dict(type='mmbatch.KeepVisibilityWeights'))

train_cfg = dict(recent_partners=True)
train_dataloader = dict(
    # 16, 4 and 12 images of each batch. An epoch is about one pass over COCO.
    sampler=dict(type='mmbatch.MultiSourceSampler', source_ratio=[4, 1, 3], epoch_size=128_000),
    dataset=dict(
        _delete_=True,
        type='CombinedDataset',
        metainfo=dict(from_file='configs/_base_/datasets/coco.py'),
        datasets=_base_.pose_sources,
        pipeline=train_pipeline_stage1,
    ),
)
model = dict(data_preprocessor=dict(non_blocking=True))

# As in mmpose's own mixed RTMO configs, the mode switch keeps only the first source.
custom_hooks = _base_.custom_hooks
custom_hooks[0].update(new_train_dataset=_base_.pose_sources[0])
