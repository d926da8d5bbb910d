"""Turns a step's batches into a table of samples, and a panel to draw for each image."""

import os
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from itertools import zip_longest
from typing import Any

import cv2
import numpy as np
import torch

from mmbatch.datasets.masks import IGNORED
from mmbatch.datasets.source_names import find_source, shown_names
from mmbatch.datasets.wrappers import find_layout
from mmbatch.errors import InputError
from mmbatch.hosts.mmengine.preprocessors import swaps_channels
from mmbatch.report.display.canvas import shorten
from mmbatch.report.display.legend import Legend, legend_of
from mmbatch.report.display.targets import Targets, data_samples, read_targets
from mmbatch.report.findings import as_findings
from mmbatch.report.step import RankBatch, inputs_of
from mmbatch.report.summary import VERSION

_MAX_SIDE = 400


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
        for sample in data_samples(arguments):
            file = sample.get('img_path')
            row = next((row for row in unmatched if row['file'] == file), unmatched[0])
            unmatched.remove(row)
            branch_rows.append({**row, 'branch': branch})
        yield arguments, branch_rows


def _rows(batch: RankBatch, names: Sequence[str]) -> list[dict[str, Any]]:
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
            targets.masks = [shrink(mask.astype(np.uint8)) for mask in targets.masks]
        if targets.classes is not None:
            targets.classes = shrink(targets.classes, exact=True)
            targets.classes[np.isin(targets.classes, [IGNORED, legend.ignored])] = -1
        panels.append(Panel('', shrink(_as_rgb(image, preprocessor)), shape, targets, legend))
    return panels


def _has_bad_box(boxes: np.ndarray | None) -> bool:
    if boxes is None:
        return False
    return not (np.isfinite(boxes).all() and (boxes[:, 2:] > boxes[:, :2]).all())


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
