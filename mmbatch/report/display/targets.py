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
from mmbatch.report.formatting import Values

#: The side of a token in pixels, which is assumed where only the model knows the real grid.
TOKEN_SIDE = 16


@dataclass
class Targets:
    """One image's targets, in its pixels.

    Attributes:
        labels: Class ids of the whole image, with their weights after mixing.
        boxes: (N, 4), with a class id each in ``box_labels`` if there are any.
        keypoints: (N, K, 2), NaN where a keypoint isn't trained on.
        masks: (N, H, W).
        classes: (H, W), each pixel's class. In a panel, it is -1 where the loss ignores the pixel.
        heat: (h, w), the maximum over the heatmaps.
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
    """Return each image's targets from the model's arguments. ``shapes`` are (height, width)."""
    samples = data_samples(arguments)
    if not samples:
        return [Targets() for _ in shapes]
    found = [_read_sample(sample, shape) for sample, shape in zip(samples, shapes, strict=True)]
    mixed = _mixed_targets(arguments, samples, shapes[0])
    for number, targets in enumerate(found):
        if isinstance(mixed, TokenTargets):
            rows = (part if part is None else part[number, None] for part in mixed)
            _read_tokens(targets, TokenTargets._make(rows))
        elif mixed is not None:
            targets.labels = _top_classes(mixed[number])
    return found


def data_samples(arguments: object) -> list[BaseDataElement]:
    samples = arguments.get('data_samples') if isinstance(arguments, Mapping) else None
    is_packed = isinstance(samples, (list, tuple)) and any(
        isinstance(one, BaseDataElement) for one in samples[:1]
    )
    return list(samples) if is_packed else []  # type: ignore[arg-type]


def _read_sample(sample: BaseDataElement, shape: tuple[int, int]) -> Targets:
    targets = Targets()
    if 'gt_score' in sample:
        targets.labels = _top_classes(sample.get('gt_score'))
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
    """Return the maximum over (K, H, W) heatmaps, from 0 to 1."""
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


def _mixed_targets(
    arguments: Values, samples: Sequence[BaseDataElement], shape: tuple[int, int]
) -> TokenTargets | torch.Tensor | None:
    """Return the mixed targets that ``TokenLabelClassifier`` gives its loss, on an assumed grid."""
    grid = max(shape[0] // TOKEN_SIDE, 8), max(shape[1] // TOKEN_SIDE, 8)
    targets = arguments.get('targets')
    if targets is None and 'label_maps' in samples[0]:
        maps: Any = stack_targets(samples)
        count = samples[0].get('num_classes', int(max(maps.classes.max(), maps.labels.max())) + 1)
        unmixed = TokenLabelMixup(num_classes=count).eval()
        return unmixed(arguments['inputs'], maps, label_size=grid)[1]
    return targets(label_size=grid) if callable(targets) else targets


def _read_tokens(targets: Targets, token_targets: TokenTargets) -> None:
    targets.labels = _top_classes(token_targets.labels[0])
    if token_targets.values is not None:
        cells = token_targets.dense()[0, :, 2:].unflatten(1, token_targets.grid)
        certainty, tokens = cells.max(0)
        targets.certainty = certainty.numpy()
        targets.tokens = tokens.masked_fill(certainty - cells.amin(0) < 1e-6, -1).numpy()


def _top_classes(scores: torch.Tensor) -> dict[int, float]:
    """Return up to three classes with their weights, after taking away label smoothing."""
    scores = scores - scores.min()
    top = (scores / scores.sum().clamp(min=1e-12)).topk(min(3, len(scores)))
    pairs = zip(top.indices.tolist(), top.values.tolist(), strict=True)
    return {label: weight for label, weight in pairs if weight >= 0.005}
