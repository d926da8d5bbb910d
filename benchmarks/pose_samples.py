"""Samples as a YOLOX-Pose pipeline packs them, with random pixels."""

import numpy as np
import torch

from mmbatch import compat

compat.apply()


def pose_sample(seed: int, shape: tuple[int, int] = (640, 640), people: int = 8) -> dict:
    from mmpose.codecs import YOLOXPoseAnnotationProcessor
    from mmpose.datasets.transforms import PackPoseInputs

    rng = np.random.default_rng(seed)
    results = dict(
        img=rng.integers(256, size=(*shape, 3), dtype=np.uint8),
        bbox=rng.random((people, 4), np.float32) * min(shape),
        bbox_score=np.ones(people, np.float32),
        bbox_labels=np.zeros(people, np.int8),
        keypoints=rng.random((people, 17, 2), np.float32) * min(shape),
        keypoints_visible=np.ones((people, 17), np.float32),
        area=rng.random(people, np.float32) * 900,
        label_mapping_table=YOLOXPoseAnnotationProcessor.label_mapping_table,
        instance_mapping_table=YOLOXPoseAnnotationProcessor.instance_mapping_table,
        id=list(range(people)),
        img_id=seed,
        img_path=f'train2017/{seed:012}.jpg',
        ori_shape=shape,
        img_shape=shape,
        input_size=shape[::-1],
        flip=False,
        flip_direction=None,
        flip_indices=list(range(17)),
    )
    return PackPoseInputs()(results)


def check_same_batch(peer: tuple, ours: tuple, value_range: float = 255) -> None:
    """Compare two (images, data samples)."""
    coarse = peer[0].element_size() < 4
    error = (peer[0].float() - ours[0].float()).abs().max().item()
    if peer[0].shape != ours[0].shape or error > value_range * (1e-2 if coarse else 1e-3):
        raise AssertionError(f'the pixels differ by {error}')
    for theirs, mine in zip(peer[1], ours[1], strict=True):
        torch.testing.assert_close(
            theirs.gt_instance_labels.to_dict(), mine.gt_instance_labels.to_dict()
        )
