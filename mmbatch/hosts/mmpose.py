"""The table and the workarounds for mmpose, and for xtcocotools, which reads its annotations."""

import os
from collections.abc import Callable, Mapping
from contextlib import ExitStack
from functools import wraps
from importlib.util import find_spec
from types import ModuleType
from typing import Any

from mmbatch.errors import InputError
from mmbatch.hosts.host import Host, Scripts
from mmbatch.patching import replaced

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
    scripts=Scripts(
        preprocessor_key='preprocess_cfg',
        out_item='metrics',
        draw_switch='enable',
        interval=1,
        wait_time=1,
    ),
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


def allow_batches_without_people(heads: ModuleType) -> None:
    """Let the heads of YOLOX-Pose and RTMO train on a batch of background images.

    On such a batch, their auxiliary targets fail, and RTMO logs a number where a tensor is needed.
    They also leave their keypoint branches without a gradient, which stops a run on several ranks.
    """
    for name in ('YOLOXPoseHead', 'RTMOHead'):
        if (head := getattr(heads, name, None)) and not hasattr(head.loss, 'takes_backgrounds'):
            head.loss = _with_backgrounds(head.loss)
            if name == 'RTMOHead':
                classifier = heads.rtmo_head.DCC
                classifier.forward_train = _with_one_positive(classifier.forward_train)


def _with_one_positive(forward_train: Callable[..., Any]) -> Callable[..., Any]:
    """Use the running statistics if a batch has one positive location. BatchNorm needs two."""

    @wraps(forward_train)
    def patched(classifier: Any, pose_feats: Any, *args: Any, **kwargs: Any) -> Any:
        with ExitStack() as stack:
            for layer in classifier.pose_to_kpts.modules() if len(pose_feats) == 1 else ():
                stack.enter_context(replaced(layer, 'training', False))
            return forward_train(classifier, pose_feats, *args, **kwargs)

    return patched


def _with_backgrounds(loss: Callable[..., dict[str, Any]]) -> Callable[..., dict[str, Any]]:
    import torch

    @wraps(loss)
    def patched(head: Any, feats: Any, batch_data_samples: Any, *args: Any, **kwargs: Any) -> Any:
        if any(len(sample.gt_instance_labels) for sample in batch_data_samples):
            losses = loss(head, feats, batch_data_samples, *args, **kwargs)
        else:
            outputs: list[Any] = []
            with (
                replaced(head, 'use_aux_loss', False),
                head.head_module.register_forward_hook(lambda *call: outputs.extend(call[2])),
            ):
                losses = loss(head, feats, batch_data_samples, *args, **kwargs)
            used = [*head.parameters(), *(level for levels in outputs for level in levels)]
            losses['loss_bbox'] = sum(tensor.flatten()[0].float() * 0 for tensor in used)
        if isinstance(count := losses.get('num_samples'), float):
            losses['num_samples'] = feats[0].new_full((), count, dtype=torch.float32)
        return losses

    vars(patched)['takes_backgrounds'] = True
    return patched
