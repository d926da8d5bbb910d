# mmpose's YOLOX-Pose-s, trained on COCO, CrowdPose and AI Challenger together.

_base_ = [
    'mmpose::body_2d_keypoint/yoloxpose/coco/yoloxpose_s_8xb32-300e_coco-640.py',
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

# The mode switch replaces the pipeline, and all three sources stay.
train_pipeline_stage2 = _base_.train_pipeline_stage2
train_pipeline_stage2.insert(-1, dict(type='mmbatch.KeepVisibilityWeights'))
custom_hooks = _base_.custom_hooks
custom_hooks[0].update(new_train_pipeline=train_pipeline_stage2)
