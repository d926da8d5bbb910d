"""What mmbatch knows about mmpose."""

from mmbatch.hosts.host import Host

HOST = Host(
    'mmpose',
    stateful_attributes={
        'BatchSyncRandomResize': '_input_size',
        'SemiSupervisionLoss': 'num_iterations',
    },
    concat_datasets='CombinedDataset',
    replaceable_modules='PoseDataPreprocessor BatchSyncRandomResize',
    labels='bbox category_id keypoints keypoints_visible',
    mixing_transforms='MixImageTransform',
    color_transforms='PhotometricDistortion YOLOXHSVRandomAug',
    augmentations='Albumentation Mosaic RandomBBoxTransform RandomHalfBody YOLOXMixUp',
    deterministic_options={
        'BottomupRandomAffine': {'shift_prob': 0, 'scale_prob': 0, 'rotate_prob': 0}
    },
    no_repeat_options={'sample_ratio_factor': None},
    switch_hooks='YOLOXPoseModeSwitchHook',
    trace_modes={
        'loading': 'LoadImage',
        'traced': 'RandomFlip RandomBBoxTransform TopdownAffine Mosaic BottomupRandomAffine '
        'YOLOXMixUp',
        'ignores_image': 'GetBBoxCenterScale RandomHalfBody KeypointConverter FilterAnnotations '
        'GenerateTarget BottomupGetHeatmapMask',
        'hsv': 'YOLOXHSVRandomAug',
        'packing': 'PackPoseInputs',
    },
    batch_resizers='BatchSyncRandomResize',
    fields={
        'boxes': 'bbox bboxes',
        'points': 'keypoints bbox_center bbox_scale',
        'areas': 'area areas',
        'masks': 'heatmap_mask img_mask',
        'heatmaps': 'heatmaps',
        'encoded': 'displacements instance_coords keypoint_indices keypoint_x_labels '
        'keypoint_y_labels',
        'cropped': 'transformed_keypoints keypoint_labels',
        'unread': 'segmentation invalid_segs',
    },
)
