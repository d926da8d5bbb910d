"""Turns a step's batches into a list of samples, and a small image of each."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from typing import Any

import cv2
import numpy as np
import torch

from mmbatch.hosts.preprocessors import swaps_channels
from mmbatch.hosts.wrappers import find_layout, source_name
from mmbatch.report.census import class_names
from mmbatch.report.display.targets import Targets, data_samples, read_targets
from mmbatch.report.findings import findings
from mmbatch.report.step import RankBatch, inputs_of
from mmbatch.report.summary import VERSION

_SIDE = 400


@dataclass(frozen=True)
class Tile:
    """A sample to draw. ``image`` is RGB, and may be smaller than the ``shape`` of its targets."""

    row: dict[str, Any]
    image: np.ndarray
    shape: tuple[int, int]
    targets: Targets
    names: Mapping[int, str]
    skeleton: list[tuple[int, int]]


def describe_step(step: int, batches: Iterable[RankBatch]) -> tuple[dict[str, Any], list[Tile]]:
    """The plain values that ``--json`` prints, and a tile for each input that is an image."""
    rows: list[dict[str, Any]] = []
    tiles: list[Tile] = []
    for batch in batches:
        own = _rows(batch)
        tiles += _tiles(batch, own)
        rows += own
    broken = [str(number) for number, row in enumerate(rows) if row.pop('broken', False)]
    warning = f'These samples hold NaN or infinity, or a box with no area: {", ".join(broken)}.'
    description = {
        'version': VERSION,
        'config': batch.run.cfg.filename,
        'world_size': batch.run.world_size,
        'step': step,
        'epoch': batch.place[0],
        'step_in_epoch': batch.place[1],
        'samples': rows,
        'findings': findings('warning', [warning] * bool(broken)) + findings('note', batch.notes),
    }
    for number, row in enumerate(rows):
        row['number'] = number
    return description, tiles


def _rows(batch: RankBatch) -> list[dict[str, Any]]:
    sources = find_layout(batch.dataset).source_of(np.array(batch.indices)).tolist()
    samples, rows = data_samples(batch.arguments), []
    for position, (index, source) in enumerate(zip(batch.indices, sources, strict=True)):
        files = batch.files[position]
        # Where the pipeline rejected a sample, the first file is not the one that was kept.
        kept = samples[position].get('img_path') if position < len(samples) else None
        file = str(kept) if kept else next(iter(files), None)
        rows.append(
            {
                'rank': batch.rank,
                'index': int(index),
                'source': source_name(batch.dataset, source),
                'file': file,
                'also_read': [name for name in files if name != file],
            }
        )
    return rows


def _tiles(batch: RankBatch, rows: list[dict[str, Any]]) -> list[Tile]:
    arguments, images = batch.arguments, inputs_of(batch.arguments)
    if not all(torch.is_tensor(x) and x.ndim == 3 and len(x) in (1, 3) for x in images):
        return []
    shapes = [(image.shape[1], image.shape[2]) for image in images]
    names = dict(enumerate(class_names(batch.dataset)))
    skeleton = (getattr(batch.dataset, 'metainfo', None) or {}).get('skeleton_links', [])
    tiles = []
    # Mixing in the workers may return the first half of a batch only.
    for row, image, targets in zip(rows, images, read_targets(arguments, shapes), strict=False):
        shape = image.shape[1], image.shape[2]
        instances = targets.keypoints if targets.boxes is None else targets.boxes
        row.update(
            width=shape[1],
            height=shape[0],
            instances=None if instances is None else len(instances),
            labels={names.get(k, str(k)): round(weight, 3) for k, weight in targets.labels.items()},
            broken=not image.isfinite().all() or _has_bad_box(targets.boxes),
        )
        if targets.masks is not None:
            targets.masks = [_shrunk(mask.astype(np.uint8)) for mask in targets.masks]
        rgb = _shrunk(_as_rgb(image, batch.run.model.data_preprocessor))
        tiles.append(Tile(row, rgb, shape, targets, names, skeleton))
    return tiles


def _has_bad_box(boxes: np.ndarray | None) -> bool:
    return boxes is not None and not (
        np.isfinite(boxes).all() and (boxes[:, 2:] > boxes[:, :2]).all()
    )


def _as_rgb(image: torch.Tensor, preprocessor: Any) -> np.ndarray:
    """Undo the preprocessor's normalisation. Pipelines load BGR."""
    pixels = image.float().nan_to_num()
    if getattr(preprocessor, 'mean', None) is not None:
        pixels = pixels * preprocessor.std + preprocessor.mean
    elif image.is_floating_point() and pixels.abs().max() < 16:  # The pipeline has normalised.
        pixels = (pixels - pixels.min()) * (255 / (pixels.max() - pixels.min()).clamp(min=1e-6))
    if not swaps_channels(preprocessor):
        pixels = pixels.flip(0)
    return (
        pixels.round().clamp(0, 255).byte().expand(3, -1, -1).permute(1, 2, 0).contiguous().numpy()
    )


def _shrunk(image: np.ndarray) -> np.ndarray:
    if (longest := max(image.shape[:2])) <= _SIDE:
        return image
    size = [max(side * _SIDE // longest, 1) for side in image.shape[1::-1]]
    return cv2.resize(image, size, interpolation=cv2.INTER_AREA)
