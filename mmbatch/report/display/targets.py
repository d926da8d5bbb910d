"""Reads the targets that a model receives, whichever host packed them."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import torch
from mmengine.structures import BaseDataElement

from mmbatch.models.token_label_mixup import TokenLabelMixup
from mmbatch.ops.tokens.label_maps import stack_targets
from mmbatch.ops.tokens.targets import TokenTargets
from mmbatch.report.wording import Values

#: Pixels to a token, where only the model knows its grid.
TOKEN_SIDE = 16


@dataclass
class Targets:
    """One image's targets, in its pixels.

    Attributes:
        labels: Class ids of the whole image, with their weights after mixing.
        boxes: (N, 4), with a class id each in ``box_labels`` if there are any.
        keypoints: (N, K, 2), NaN where a keypoint isn't trained on.
        masks: (N, H, W).
        classes: (H, W), each pixel's class, which a tile has as -1 where the loss ignores it.
        heat: (h, w), the greatest of the heatmaps.
        tokens: (rows, columns), each token's likeliest class, or -1 if all are alike.
        certainty: (rows, columns), that class's probability.
    """

    labels: dict[int, float] = field(default_factory=dict)
    boxes: np.ndarray | None = None
    box_labels: np.ndarray | None = None
    keypoints: np.ndarray | None = None
    masks: np.ndarray | list[np.ndarray] | None = None
    classes: np.ndarray | None = None
    heat: np.ndarray | None = None
    tokens: np.ndarray | None = None
    certainty: np.ndarray | None = None


def read_targets(arguments: Values, shapes: Sequence[tuple[int, int]]) -> list[Targets]:
    """``shapes`` holds each image's (height, width)."""
    samples = data_samples(arguments)
    if not samples:
        return [Targets() for _ in shapes]
    found = [_of_sample(sample, shape) for sample, shape in zip(samples, shapes, strict=True)]
    mixed = _finished_targets(arguments, samples, shapes[0])
    for number, targets in enumerate(found):
        if isinstance(mixed, TokenTargets):
            own = (part if part is None else part[number, None] for part in mixed)
            _read_tokens(targets, TokenTargets._make(own))
        elif mixed is not None:
            targets.labels = _main_classes(mixed[number])
    return found


def data_samples(arguments: object) -> list[BaseDataElement]:
    samples = arguments.get('data_samples') if isinstance(arguments, Mapping) else None
    is_packed = isinstance(samples, (list, tuple)) and any(
        isinstance(one, BaseDataElement) for one in samples[:1]
    )
    return list(samples) if is_packed else []  # type: ignore[arg-type]


def _of_sample(sample: BaseDataElement, shape: tuple[int, int]) -> Targets:
    targets = Targets()
    if 'gt_score' in sample:
        targets.labels = _main_classes(sample.get('gt_score'))
    elif 'gt_label' in sample:
        targets.labels = dict.fromkeys(np.ravel(sample.get('gt_label')).tolist(), 1.0)
    if (pixels := sample.get('gt_sem_seg')) is not None and len(maps := pixels.values()):
        targets.classes = np.asarray(maps[0])[0].astype(np.int16)
    # mmpose's gt_instances are not what it trains on, and may lie in the original image.
    if (instances := sample.get('gt_instance_labels', sample.get('gt_instances'))) is None:
        return targets
    if (boxes := instances.get('bboxes')) is not None:
        targets.boxes = np.asarray(getattr(boxes, 'tensor', boxes))[:, :4]
    if 'labels' in instances and 'gt_instance_labels' not in sample:
        targets.box_labels = np.asarray(instances.labels)
    if (masks := instances.get('masks')) is not None:
        targets.masks = np.asarray(masks.to_ndarray() if hasattr(masks, 'to_ndarray') else masks)
    targets.keypoints = _keypoints(instances, shape)
    if (heatmaps := getattr(sample.get('gt_fields'), 'heatmaps', None)) is not None:
        targets.heat = _heat(np.asarray(heatmaps[-1] if isinstance(heatmaps, list) else heatmaps))
    return targets


def _heat(heatmaps: np.ndarray) -> np.ndarray:
    """The largest value over (K, H, W) heatmaps, from 0 to 1."""
    if heatmaps.min() < 0 and len(heatmaps) % 3 == 0:
        heatmaps = heatmaps[::3]  # The UDP codec puts x and y offsets after each heatmap.
    return heatmaps.max(0) / max(heatmaps.max(), 1)


def _keypoints(instances: BaseDataElement, shape: tuple[int, int]) -> np.ndarray | None:
    size = np.array(shape[::-1])
    if 'keypoints' in instances:
        points = np.array(instances.keypoints, float)[..., :2]
    elif 'keypoint_x_labels' in instances:  # SimCC
        axes = [np.asarray(instances.get(f'keypoint_{axis}_labels')) for axis in 'xy']
        points = np.stack([axis.argmax(-1) / axis.shape[-1] for axis in axes], -1) * size
    elif 'keypoint_labels' in instances:  # Regression
        points = np.asarray(instances.keypoint_labels)[..., :2] * size
    else:
        return None
    weights = instances.get('keypoint_weights', instances.get('keypoints_visible'))
    if weights is not None and np.shape(weights) == points.shape[:2]:
        points[np.asarray(weights) <= 0] = np.nan
    return points


def _finished_targets(
    arguments: Values, samples: Sequence[BaseDataElement], shape: tuple[int, int]
) -> TokenTargets | torch.Tensor | None:
    """What ``TokenLabelClassifier`` would give its loss, on a grid of our own."""
    grid = max(shape[0] // TOKEN_SIDE, 8), max(shape[1] // TOKEN_SIDE, 8)
    targets = arguments.get('targets')
    if targets is None and 'label_maps' in samples[0]:
        maps: Any = stack_targets(samples)
        count = samples[0].get('num_classes', int(max(maps.classes.max(), maps.labels.max())) + 1)
        unmixed = TokenLabelMixup(num_classes=count).eval()
        return unmixed(arguments['inputs'], maps, label_size=grid)[1]
    return targets(label_size=grid) if callable(targets) else targets


def _read_tokens(targets: Targets, own: TokenTargets) -> None:
    targets.labels = _main_classes(own.labels[0])
    if own.values is not None:
        cells = own.dense()[0, :, 2:].unflatten(1, own.grid)
        certainty, tokens = cells.max(0)
        targets.certainty = certainty.numpy()
        targets.tokens = tokens.masked_fill(certainty - cells.amin(0) < 1e-6, -1).numpy()


def _main_classes(scores: torch.Tensor) -> dict[int, float]:
    """Without the floor that label smoothing gives every class."""
    scores = scores - scores.min()
    top = (scores / scores.sum().clamp(min=1e-12)).topk(min(3, len(scores)))
    pairs = zip(top.indices.tolist(), top.values.tolist(), strict=True)
    return {label: weight for label, weight in pairs if weight >= 0.005}
