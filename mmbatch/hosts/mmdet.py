"""The tables and a workaround for mmdet."""

from typing import TYPE_CHECKING

from mmbatch.hosts.host import Host, Scripts

if TYPE_CHECKING:
    from torch import nn

HOST = Host(
    'mmdet',
    stateful_attributes={
        'BatchSyncRandomResize': '_input_size',
        'DropBlock': 'iter_cnt',
        'DynamicRoIHead': 'iou_history beta_history',
    },
    temporary_attributes='_raw_positive_infos cache_dict',
    dataset_wrappers='MultiImageMixDataset',
    mixing_wrappers='MultiImageMixDataset',
    partner_method='get_indexes',
    aspect_ratio_samplers='AspectRatioBatchSampler',
    labels='instances',
    replaceable_modules='DetDataPreprocessor BatchSyncRandomResize',
    color_transforms='AutoContrast Brightness Color ColorTransform Contrast CutOut Equalize Invert '
    'PhotoMetricDistortion Posterize RandomErasing Sharpness Solarize SolarizeAdd '
    'YOLOXHSVRandomAug',
    augmentations='Albu CachedMixUp CachedMosaic CopyPaste Expand MinIoURandomCrop MixUp '
    'Mosaic RandomAffine RandomShift',
    keep_empty_options={
        'Albu': {'skip_img_without_anno': False},
        'FilterAnnotations': {'keep_empty': False},  # In spite of its name, True rejects them.
        'RandomCrop': {'allow_negative_crop': True},
    },
    box_transforms='LoadAnnotations PackDetInputs',
    switch_hooks='YOLOXModeSwitchHook PipelineSwitchHook',
    trace_modes={
        'traced': 'LoadAnnotations Resize RandomCrop RandomFlip Pad Mosaic RandomAffine MixUp',
        'accepts_lazy': 'FilterAnnotations',
        'hsv': 'YOLOXHSVRandomAug',
        'cached': 'CachedMosaic CachedMixUp',
        'packing': 'PackDetInputs',
    },
    batch_resizers='BatchSyncRandomResize BatchResize',
    scripts=Scripts(
        setup='mmdet.utils:setup_cache_size_limit_of_dynamo',
        dump_metric='mmdet.DumpDetResults',
        draw_switch='draw',
        show_dir_key='default_hooks.visualization.test_out_dir',
        tta_model={
            'type': 'DetTTAModel',
            'tta_cfg': {'nms': {'type': 'nms', 'iou_threshold': 0.5}, 'max_per_img': 100},
        },
        tta_packing={
            'meta_keys': (
                'img_id', 'img_path', 'ori_shape', 'img_shape', 'scale_factor', 'flip',
                'flip_direction',
            )
        },
    ),
    fields={
        'boxes': 'gt_bboxes bboxes proposals',
        'points': 'gt_keypoints',
        'polygons': 'gt_polygons polygons',
        'masks': 'gt_masks masks',
        'classes': 'gt_seg_map',
        'unread': 'instances seg_map_path',
    },
)  # fmt: skip
#: The heads out of whose loss ``mmbatch.models.class_masking`` can keep a class, by where their
#: class logits are. Those of all but ``'rois'`` are the first thing that ``forward`` returns.
MASKED_HEADS = {
    # One map for each level.
    'maps': 'ATSSHead CenterNetUpdateHead DDODHead FCOSHead FoveaHead FSAFHead GFLHead RetinaHead '
    'RetinaSepBNHead RTMDetHead RTMDetInsHead RTMDetInsSepBNHead RTMDetSepBNHead SSDHead YOLOFHead',
    # Likewise, and the third result is the objectness.
    'objectness': 'YOLOXHead',
    # One row for each query of each decoder layer.
    'queries': 'ConditionalDETRHead DABDETRHead DeformableDETRHead DETRHead',
    # Likewise, and the last of ``cls_branches`` classifies the encoder's output.
    'encoder': 'DINOHead',
    # In the head ``bbox_head`` of each stage, which follows that stage's ``bbox_roi_extractor``.
    'rois': 'CascadeRoIHead DynamicRoIHead HybridTaskCascadeRoIHead MaskScoringRoIHead '
    'PointRendRoIHead StandardRoIHead',
    # One row for each RoI.
    'rows': 'BBoxHead ConvFCBBoxHead Shared2FCBBoxHead Shared4Conv1FCBBoxHead',
}


def fix_ssd_heads(model: 'nn.Module') -> None:
    """Give SSD's head the attribute without which it fails at its first prediction (mmdet 3.3)."""
    for module in model.modules():
        is_ssd = any(base.__name__ == 'SSDHead' for base in type(module).__mro__)
        if is_ssd and not hasattr(module, 'loss_cls'):
            vars(module)['loss_cls'] = None
