"""Turns a step's batches into a table of samples, and a panel to draw for each image.

A panel shows the targets that the model receives, whichever host packed them.
"""

import os
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from itertools import zip_longest
from typing import Any

import cv2
import numpy as np
import torch
from mmengine.structures import BaseDataElement

from mmbatch.datasets.masks import IGNORED
from mmbatch.datasets.source_names import find_source, shown_names
from mmbatch.datasets.wrappers import find_layout
from mmbatch.errors import InputError
from mmbatch.hosts.mmengine.preprocessors import swaps_channels
from mmbatch.models.token_label_mixup import TokenLabelMixup
from mmbatch.ops.tokens.label_maps import stack_targets
from mmbatch.ops.tokens.targets import TokenTargets
from mmbatch.report.display.legend import Legend, legend_of
from mmbatch.report.findings import as_findings
from mmbatch.report.formatting import Values, shorten
from mmbatch.report.step import RankBatch, inputs_of
from mmbatch.report.summary import VERSION

_MAX_SIDE = 400
#: The side of a token in pixels, which is assumed where only the model knows the real grid.
_TOKEN_SIDE = 16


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


@dataclass(frozen=True)
class Panel:
    """A sample to draw. ``image`` is RGB, and may be smaller than the ``shape`` of its targets.

    Attributes:
        shows_outside: Whether to make room for targets that lie outside the image.
    """

    caption: str
    image: np.ndarray
    shape: tuple[int, int]
    targets: Targets
    legend: Legend
    shows_outside: bool = False


def describe_step(
    step: int | None, batches: Iterable[RankBatch], source: str | None = None
) -> tuple[dict[str, Any], list[Panel]]:
    """Return the plain values that ``--json`` prints, and a panel for each input image.

    ``step`` is None for a batch that the run doesn't have. With ``source``, only the samples of
    that source are described.
    """
    rows: list[dict[str, Any]] = []
    panels: list[Panel] = []
    for batch in batches:
        names = shown_names(batch.dataset)
        wanted = None if source is None else names[find_source(batch.dataset, source)]
        for arguments, branch_rows in _branches(batch, _rows(batch, names)):
            for row, panel in zip_longest(branch_rows, _panels(batch, arguments, branch_rows)):
                if wanted in (None, row['source']):
                    row['number'] = len(rows)
                    rows.append(row)
                    panels += [replace(panel, caption=_caption(row, panel))] if panel else []
    if not rows:
        raise InputError(f'Step {step} has no sample of {wanted}. Leave out --step to see some.')
    broken = [str(number) for number, row in enumerate(rows) if row.pop('broken', False)]
    warning = f'These samples hold NaN or infinity, or a box with no area: {", ".join(broken)}.'
    description = {
        'version': VERSION,
        'config': batch.run.cfg.filename,
        'world_size': batch.run.world_size,
        'step': step,
        'source': wanted,
        'epoch': batch.place[0],
        'step_in_epoch': batch.place[1],
        'samples': rows,
        'findings': as_findings('warning', [warning] * bool(broken))
        + as_findings('note', batch.notes),
    }
    return description, panels


def _caption(row: Mapping[str, Any], panel: Panel) -> str:
    name = os.path.basename(row['file']) if row['file'] else f'index {row["index"]}'
    more = f' +{len(row["also_read"])}' if row['also_read'] else ''
    mixed = ' + '.join(
        f'{weight:.0%} ' * (round(weight, 3) < 1) + panel.legend.name_of(label)
        for label, weight in panel.targets.labels.items()
    )
    below = f'{row["branch"]}: ' if 'branch' in row else ''
    below += mixed or row['source']
    return f'{row["number"]}  {shorten(name, 32)}{more}\n{shorten(below, 42)}'


def _branches(
    batch: RankBatch, rows: list[dict[str, Any]]
) -> Iterator[tuple[Any, list[dict[str, Any]]]]:
    """Yield the model's arguments with their rows, once for each branch of the batch.

    mmdet's ``MultiBranch`` gives some of the samples to each branch, and some to several.
    """
    if not isinstance(inputs := inputs_of(batch.arguments), Mapping):
        yield batch.arguments, rows
        return
    for branch, images in inputs.items():
        arguments = {'inputs': images, 'data_samples': batch.arguments['data_samples'][branch]}
        unmatched, branch_rows = list(rows), []
        for sample in _data_samples(arguments):
            file = sample.get('img_path')
            row = next((row for row in unmatched if row['file'] == file), unmatched[0])
            unmatched.remove(row)
            branch_rows.append({**row, 'branch': branch})
        yield arguments, branch_rows


def _rows(batch: RankBatch, names: Sequence[str]) -> list[dict[str, Any]]:
    sources = find_layout(batch.dataset).source_of(np.array(batch.indices)).tolist()
    samples, rows = _data_samples(batch.arguments), []
    for position, (index, source) in enumerate(zip(batch.indices, sources, strict=True)):
        files = batch.files[position]
        # Where the pipeline rejected a sample, the first file is not the one that was kept.
        kept = samples[position].get('img_path') if position < len(samples) else None
        file = str(kept) if kept else next(iter(files), None)
        rows.append(
            {
                'rank': batch.rank,
                'index': int(index),
                'source': names[source],
                'file': file,
                'also_read': [name for name in files if name != file],
            }
        )
    return rows


def _panels(batch: RankBatch, arguments: Any, rows: list[dict[str, Any]]) -> list[Panel]:
    images, preprocessor = inputs_of(arguments), batch.run.model.data_preprocessor
    preprocessor = getattr(preprocessor, 'data_preprocessor', preprocessor)  # mmdet's wraps one.
    if not all(torch.is_tensor(x) and x.ndim == 3 and len(x) in (1, 3) for x in images):
        return []
    shapes = [(image.shape[1], image.shape[2]) for image in images]
    legend = legend_of(batch.dataset)
    names = dict(enumerate(legend.names))
    panels = []
    # Mixing in the workers may return the first half of a batch only.
    for row, image, targets in zip(rows, images, _read_targets(arguments, shapes), strict=False):
        shape = image.shape[1], image.shape[2]
        instances = targets.keypoints if targets.boxes is None else targets.boxes
        has_bad_box = targets.boxes is not None and not _are_valid(targets.boxes)
        row.update(
            width=shape[1],
            height=shape[0],
            instances=None if instances is None else len(instances),
            labels={names.get(k, str(k)): round(weight, 3) for k, weight in targets.labels.items()},
            broken=not image.isfinite().all() or has_bad_box,
        )
        if targets.masks is not None:
            targets.masks = [shrink(mask.astype(np.uint8)) for mask in targets.masks]
        if targets.classes is not None:
            targets.classes = shrink(targets.classes, exact=True)
            targets.classes[np.isin(targets.classes, [IGNORED, legend.ignored])] = -1
        panels.append(Panel('', shrink(_as_rgb(image, preprocessor)), shape, targets, legend))
    return panels


def _are_valid(boxes: np.ndarray) -> bool:
    return bool(np.isfinite(boxes).all() and (boxes[:, 2:] > boxes[:, :2]).all())


def _as_rgb(image: torch.Tensor, preprocessor: Any) -> np.ndarray:
    """Undo the preprocessor's normalisation. Pipelines load BGR."""
    pixels = image.float().nan_to_num()
    if getattr(preprocessor, 'mean', None) is not None:
        pixels = pixels * preprocessor.std + preprocessor.mean
    elif image.is_floating_point() and pixels.abs().max() < 16:  # The pipeline has normalised.
        pixels = (pixels - pixels.min()) * (255 / (pixels.max() - pixels.min()).clamp(min=1e-6))
    if not swaps_channels(preprocessor):
        pixels = pixels.flip(0)
    pixels = pixels.round().clamp(0, 255).byte()
    return pixels.expand(3, -1, -1).permute(1, 2, 0).contiguous().numpy()


def shrink(image: np.ndarray, exact: bool = False) -> np.ndarray:
    """Shrink a large image for drawing. ``exact`` doesn't blend values, as class ids need."""
    if (longest := max(image.shape[:2])) <= _MAX_SIDE:
        return image
    size = [max(side * _MAX_SIDE // longest, 1) for side in image.shape[1::-1]]
    return cv2.resize(image, size, interpolation=cv2.INTER_NEAREST if exact else cv2.INTER_AREA)


def _read_targets(arguments: Values, shapes: Sequence[tuple[int, int]]) -> list[Targets]:
    """Return each image's targets from the model's arguments. ``shapes`` are (height, width)."""
    samples = _data_samples(arguments)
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


def _data_samples(arguments: object) -> list[BaseDataElement]:
    samples = arguments.get('data_samples') if isinstance(arguments, Mapping) else None
    listed = list(samples) if isinstance(samples, (list, tuple)) else []
    return listed if listed and isinstance(listed[0], BaseDataElement) else []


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
    grid = max(shape[0] // _TOKEN_SIDE, 8), max(shape[1] // _TOKEN_SIDE, 8)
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
