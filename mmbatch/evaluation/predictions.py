"""Takes the predictions out of the hosts' data samples, and ranks poses as mmpose does."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from importlib import import_module
from typing import Any

import numpy as np
import torch

from mmbatch.evaluation.coco_eval import Predictions

SCORE_MODES = ('bbox', 'bbox_keypoint', 'bbox_rle', 'keypoint')
NMS_MODES = ('oks_nms', 'soft_oks_nms', 'none')


def detections_of(sample: Mapping[str, Any], with_masks: bool) -> Predictions:
    """Return a detector's boxes or, with ``with_masks``, its masks and their scores."""
    found = sample['pred_instances']
    labels = _array(found['labels']).astype(np.int64)
    img_ids, boxes = np.full(len(labels), sample['img_id']), _array(found['bboxes'])
    if not with_masks:
        return Predictions(img_ids, labels, _array(found['scores']), boxes)
    scores = _array(found.get('mask_scores', found['scores']))
    return Predictions(
        img_ids, labels, scores, boxes, np.array(_run_lengths(found['masks']), object)
    )


def _run_lengths(masks: torch.Tensor | list[dict[str, Any]]) -> list[dict[str, Any]]:
    from hotcoco.mask import encode

    if isinstance(masks, list):  # The model has encoded them.
        return masks
    # COCO's runs go down the columns. Transposing is quickest where the masks are.
    columns = masks.detach().transpose(1, 2).to(torch.uint8).contiguous().cpu().numpy()
    return [encode(mask.T) for mask in columns]


@dataclass(frozen=True)
class Poses:
    """The poses of one sample, with the (M,) areas by which NMS compares them."""

    predictions: Predictions
    areas: np.ndarray


def poses_of(sample: Mapping[str, Any], score_mode: str, keypoint_score_thr: float) -> Poses:
    found, given = sample['pred_instances'], sample.get('gt_instances', {})
    points, point_scores = _array(found['keypoints']), _array(found['keypoint_scores'])
    count = len(points)
    # One-stage models give a score. A top-down model has that of the box which it was given.
    box_scores = _array(found.get('bbox_scores', given.get('bbox_scores', ())))
    if len(box_scores) != count:
        box_scores = np.ones(count)
    extents = np.hstack([points.min(1), points.max(1)])
    if len(scales := _array(given.get('bbox_scales', ()))) != count or not count:
        scales = extents[:, 2:] - extents[:, :2]
    category = np.ravel(sample.get('category_id', 1))
    labels = found.get('labels', np.full(count, category[0] - 1 if len(category) else 0))
    predictions = Predictions(
        np.full(count, sample['img_id']),
        _array(labels).astype(np.int64),
        _pose_scores(box_scores, point_scores, score_mode, keypoint_score_thr),
        _array(found.get('bboxes', extents)),
        keypoints=np.dstack([points, point_scores]),
    )
    return Poses(predictions, scales.prod(1))


def _pose_scores(box: np.ndarray, points: np.ndarray, mode: str, threshold: float) -> np.ndarray:
    if mode == 'bbox':
        return box
    if mode == 'keypoint':
        return points.mean(1)
    if mode == 'bbox_rle':
        return box + points.mean(1) + points.max(1)
    is_sure = points > threshold
    return box * (points * is_sure).sum(1) / is_sure.sum(1).clip(1)


def kept_poses(
    samples: Sequence[Poses], nms_mode: str, nms_thr: float, sigmas: np.ndarray
) -> Predictions:
    """Join the poses of all samples, and drop those that repeat another pose in their image."""
    poses = Predictions.join([sample.predictions for sample in samples])
    points = poses.keypoints
    assert points is not None
    areas = np.concatenate([sample.areas for sample in samples])
    rows = np.argsort(poses.img_ids, kind='stable')
    if nms_mode != 'none' and len(rows):
        nms = getattr(import_module('mmpose.evaluation.functional'), nms_mode)
        kept = []
        for image in np.split(rows, np.flatnonzero(np.diff(poses.img_ids[rows])) + 1):
            instances = [
                {'keypoints': points[row], 'score': poses.scores[row], 'area': areas[row]}
                for row in image
            ]
            kept.append(image[nms(instances, nms_thr, sigmas=sigmas)])
        rows = np.concatenate(kept)
    # As in xtcocotools, a pose none of whose keypoints has a score is no prediction.
    is_pose = (points[..., 2] > 0).any(1) & np.isfinite(points).all((1, 2))
    return poses.take(rows[is_pose[rows]])


def _array(values: object) -> np.ndarray:
    if not isinstance(values, torch.Tensor):
        return np.asarray(values)
    values = values.detach().cpu()
    return (values.float() if values.dtype in (torch.half, torch.bfloat16) else values).numpy()
