# mmpose's RTMO-s, trained on COCO, CrowdPose and AI Challenger together, and then on COCO alone.

_base_ = [
    'mmpose::body_2d_keypoint/rtmo/coco/rtmo-s_8xb32-600e_coco-640x640.py',
    '../_base_/pose_sources.py',
]

# Mosaic and MixUp would otherwise fetch their partner images without regard to the ratio.
train_pipeline_stage1 = [
    dict(type='mmbatch.PlannedPartners', transform=step)
    if step['type'] in ('Mosaic', 'YOLOXMixUp')
    else step
    for step in _base_.train_pipeline_stage1
]
# CrowdPose and AI Challenger annotate no faces, which must not be learnt as hidden faces.
train_pipeline_stage1.insert(-1, dict(type='mmbatch.KeepVisibilityWeights'))

train_dataloader = dict(
    batch_size=32,
    collate_fn=dict(type='mmbatch.fast_collate'),
    # 16, 4 and 12 images of each batch. An epoch is about one pass over COCO.
    sampler=dict(
        type='mmbatch.MultiSourceSampler', batch_size=32, source_ratio=[4, 1, 3], epoch_size=128_000
    ),
    dataset=dict(
        _delete_=True,
        type='CombinedDataset',
        metainfo=dict(from_file='configs/_base_/datasets/coco.py'),
        datasets=_base_.pose_sources,
        pipeline=train_pipeline_stage1,
    ),
)

model = dict(
    data_preprocessor=dict(
        type='mmbatch.PoseDataPreprocessor',
        non_blocking=True,
        batch_augments=[
            dict(type='mmbatch.BatchSyncRandomResize', random_size_range=(480, 800), interval=1)
        ],
    )
)

# As in mmpose's own mixed RTMO configs, the mode switch keeps only the first source.
custom_hooks = _base_.custom_hooks
custom_hooks[0].update(new_train_dataset=_base_.pose_sources[0])
