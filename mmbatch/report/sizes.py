"""Counts the sizes of a run's batches, and measures how much of them is padding."""

from collections import Counter
from collections.abc import Sequence
from contextlib import suppress
from typing import Any

import numpy as np

from mmbatch.datasets.aspect_ratios import find_aspect_ratios
from mmbatch.datasets.wrappers import per_sample
from mmbatch.errors import InputError
from mmbatch.hosts import has_class_name
from mmbatch.plan.ragged import Ragged
from mmbatch.report.stages import Stage, StageSamples, collect_samples

#: In a run of more steps, drawn heights are counted on the first steps of each stage.
COUNTED_HEIGHTS = 4_000_000
# In a run that is too long to count, padding is measured on about this many samples.
_PADDED_SAMPLES = 64_000
_READ_SIZES = 1000
_COLUMNS = 'width', 'height', 'batch_size', 'steps', 'pixel_share'


def count_scales(stages: Sequence[Stage], seed: int) -> list[dict[str, float | None]]:
    """Return a row for each size. A random height has no width, which depends on the images."""
    steps: Counter[tuple[int | None, int, int]] = Counter()
    is_short = sum(stage.steps for stage in stages) <= COUNTED_HEIGHTS
    limit = COUNTED_HEIGHTS // (1 if is_short else len(stages))
    for stage in stages:
        plan, resizer = stage.plan, stage.resizer
        if plan.scales:
            rows = zip(plan.scales, plan.batch_sizes, stage.totals.steps.tolist(), strict=True)
            for (width, height), size, count in rows:
                steps[width, height, size] += count
        elif resizer is not None:
            iterations = stage.first + np.arange(min(stage.steps, limit))
            resizer_seed = seed if resizer.seed is None else resizer.seed
            counts = np.bincount(
                resizer.drawn_heights(resizer_seed, stage.epoch, iterations),
                minlength=max(resizer.heights) + 1,
            )
            size = plan.batch_size
            for height in set(resizer.heights):
                steps[None, height, size] += round(counts[height] * stage.steps / len(iterations))
    pixels = {(w, h, size): (w or h) * h * size * count for (w, h, size), count in steps.items()}
    total = sum(pixels.values())
    return [
        dict(zip(_COLUMNS, (*key, steps[key], pixels[key] / total), strict=True))
        for key in sorted(steps, key=lambda key: (key[1], key[0] or 0, key[2]))
    ]


def measure_padding(
    stages: Sequence[Stage], collected: Sequence[StageSamples | None]
) -> dict[str, float] | None:
    """Return the share of all pixels that are padding, and the least and greatest batch width.

    The result is None unless the plan has scales, the images keep their aspect ratio and the
    dataset knows it. ``collected`` has each stage's samples, or None where they must be sampled.
    """
    area = filled = 0.0
    widths: list[int] = []
    ratios_of: dict[int, np.ndarray | None] = {}
    for stage, samples in zip(stages, collected, strict=True):
        plan = stage.plan
        if not plan.scales:
            continue
        if id(plan) not in ratios_of:
            ratios_of[id(plan)] = _ratios(stage)
        if (ratios := ratios_of[id(plan)]) is None:
            continue
        if samples is None:
            steps = _PADDED_SAMPLES // (plan.batch_size * plan.world_size * len(stages))
            steps = min(max(steps, 64), stage.steps, 3 * stage.length)
            samples = collect_samples(stage, steps)
        (w, h), weight = samples.shapes.T, stage.totals.samples / len(samples.indices)
        misfit = ratios.take(samples.indices) * h / w
        area += weight * float(w @ h)
        filled += weight * float((w * h) @ np.minimum(misfit, 1 / misfit))
        widths += [int(w.min()), int(w.max())]
    if not area:
        return None
    return {'share': max(1 - filled / area, 0), 'min_width': min(widths), 'max_width': max(widths)}


def _ratios(stage: Stage) -> np.ndarray | None:
    pads = any(
        has_class_name(transform, 'ResizeToPlan') and transform.keep_ratio
        for transform in stage.transforms
    )
    if stage.plan.aspect_ratios is None and pads:
        with suppress(InputError):  # The dataset has no sizes.
            return per_sample(stage.dataset, _typical_ratios, 'Padding').values
    return stage.plan.aspect_ratios


def _typical_ratios(dataset: Any) -> Ragged:
    """Return a ratio for each sample, by repeating those of a few.

    That is enough without grouping, where a sample's shape is unrelated to its batch's.
    """
    size = len(dataset)
    if size > _READ_SIZES and hasattr(dataset, 'get_subset'):
        dataset = dataset.get_subset(list(range(0, size, size // _READ_SIZES)))
    return Ragged(np.resize(find_aspect_ratios(dataset, None), size))
