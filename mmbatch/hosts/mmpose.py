"""The table and the workarounds for mmpose, and for xtcocotools, which reads its annotations."""

import os
from collections.abc import Mapping
from importlib.util import find_spec
from typing import Any

from mmbatch.errors import InputError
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
    keep_empty_options={'FilterAnnotations': {'keep_empty': False}},
    keypoint_flips='RandomFlip YOLOXMixUp',
    pose_modes={
        'topdown': 'GetBBoxCenterScale TopdownAffine',
        'bottomup': 'BottomupRandomAffine BottomupRandomChoiceResize BottomupRandomCrop '
        'BottomupResize MixImageTransform',
    },
    switch_hooks='YOLOXPoseModeSwitchHook',
    trace_modes={
        'loading': 'LoadImage',
        'traced': 'RandomFlip RandomBBoxTransform TopdownAffine Mosaic BottomupRandomAffine '
        'YOLOXMixUp',
        'accepts_lazy': 'GetBBoxCenterScale RandomHalfBody KeypointConverter FilterAnnotations '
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


def read_dataset_info(metainfo: Mapping[str, Any]) -> Mapping[str, Any]:
    """Return a skeleton's ``dataset_info``. Like mmpose, look for ``from_file`` in its configs."""
    if 'from_file' not in metainfo:
        return metainfo
    from mmengine.config import Config

    paths = [path := metainfo['from_file']]
    if (spec := find_spec('mmpose')) and spec.origin:
        folder = os.path.join(os.path.dirname(spec.origin), '.mim', 'configs', '_base_', 'datasets')
        paths.append(os.path.join(folder, os.path.basename(path)))
    if (found := next(filter(os.path.isfile, paths), None)) is None:
        raise InputError(f"The skeleton file {path} does not exist, nor is it one of mmpose's.")
    return Config.fromfile(found).dataset_info.to_dict()


def fix_xtcocotools_masks() -> None:
    """Define a flag that NumPy 2 has removed, and that xtcocotools 1.14.3 needs to decode a mask.

    RTMO first decodes a mask at its mode switch, so it would fail near the end of the run.
    """
    import numpy as np

    if find_spec('xtcocotools') is not None and not np.__version__.startswith('1.'):
        vars(np).setdefault('NPY_OWNDATA', 0x0004)  # NPY_ARRAY_OWNDATA in NumPy's C interface
