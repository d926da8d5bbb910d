"""Counts the samples of each source and class, and the batches' sizes."""

from collections import Counter
from collections.abc import Sequence, Sized
from contextlib import suppress
from dataclasses import dataclass
from functools import cache, cached_property
from typing import Any

import numpy as np

from mmbatch.datasets.aspect_ratios import find_aspect_ratios
from mmbatch.datasets.labels import find_labels
from mmbatch.datasets.wrappers import (
    find_layout,
    leaf_datasets,
    per_sample,
    source_name,
    sources_of,
)
from mmbatch.errors import InputError
from mmbatch.hosts import has_class_name
from mmbatch.plan.classes import REPEAT_FACTOR, Balance, Classes
from mmbatch.plan.ragged import Ragged
from mmbatch.report.stages import Stage, StageSamples, collect_samples
from mmbatch.samplers.batch_plan import BatchPlan
from mmbatch.samplers.index_sampler import classes_by_source

# A host's sampler has its shares estimated from this many steps of each stage.
_SAMPLED_STEPS = 1000
#: The most steps whose random heights are counted. A longer run is estimated from the first steps
#: of each stage.
COUNTED_HEIGHTS = 4_000_000
# In a run that is too long to count, padding is measured on about this many samples.
_PADDED_SAMPLES = 64_000
# Without grouping by aspect, the sizes of about this many images are read to measure padding.
_READ_SIZES = 1000
_COLUMNS = 'width', 'height', 'batch_size', 'steps', 'pixel_share'


@dataclass(frozen=True)
class StageCounts:
    """One stage's numbers of samples.

    Attributes:
        sources: The number from each source.
        classes: The number that have each class, in the order of ``SampleCounts.labels``.
        exact: Whether ``sources`` holds counts, and not expected values.
    """

    sources: np.ndarray
    classes: np.ndarray
    exact: bool


class SampleCounts:
    """Counts the samples of the stages that share one loader.

    Attributes:
        sources: Each source's name, length and number of distinct samples.
        labels: The labels that occur, followed by None for the samples that have none.
        class_sizes: The number of samples in the dataset that have each of ``labels``.
    """

    def __init__(self, plan: BatchPlan, dataset: Sized) -> None:
        self.layout = find_layout(dataset)
        joined = sources_of(dataset)
        self.sources = []
        for source, size in enumerate(self.layout.sizes.tolist()):
            distinct = min(size, sum(map(len, leaf_datasets(joined[source]))))
            self.sources.append((source_name(dataset, source), size, distinct))
        self._plan, self._shares = plan, plan.shares
        # A pool is what the sampler draws from: a source or, for some samplers, the whole dataset.
        self._pools = self._shares.layout if self._shares else self.layout
        self._pools_are_sources = len(self._pools.sizes) == len(self.sources)
        self._classes = self._shares.classes if self._shares else {}
        # Other datasets have their labels read sample by sample, which can take minutes.
        if not self._classes and all(hasattr(one, 'get_labels') for one in leaf_datasets(dataset)):
            with suppress(InputError):  # The run doesn't need them, and they may be no classes.
                self._classes = classes_by_source(self._pools, find_labels(dataset, None))
        self.labels, self._rows = _merge_labels(self._classes)
        self.class_sizes = self._merged({s: pool.sizes for s, pool in self._classes.items()})
        self._expected = cache(self._expected_shares)

    def requested_shares(self, epoch: int) -> np.ndarray | None:
        """Return the sources' shares that the config asks for, or None if it asks for none."""
        if self._shares:
            return self._shares.at(epoch) if self._pools_are_sources else None
        ratio: Any = getattr(self._plan.index_sampler, 'source_ratio', None)
        return None if np.shape(ratio) != (len(self.sources),) else np.divide(ratio, np.sum(ratio))

    def count(self, indices: np.ndarray) -> StageCounts:
        """Count exactly, from the indices of all of a stage's samples."""
        sources = np.bincount(self.layout.source_of(indices), minlength=len(self.sources))
        draws = np.bincount(indices, minlength=self.layout.total if self._classes else 0)
        by_source = {
            source: _class_totals(pool, draws[self._pools.indices_of(source)])
            for source, pool in self._classes.items()
        }
        return StageCounts(sources, self._merged(by_source), exact=True)

    def estimate(self, stage: Stage) -> StageCounts:
        """Compute the expected counts from the plan, in a time that doesn't grow with the stage."""
        total, exact = stage.totals.samples, False
        if self._shares and (draws := stage.totals.draws) is not None:
            exact = self._pools_are_sources and self._shares.num_repeats == 1
        elif self._plan.is_pure:
            draws = self.layout.sizes
        else:
            indices = collect_samples(stage, min(stage.length, _SAMPLED_STEPS)).indices
            draws = np.bincount(self.layout.source_of(indices), minlength=len(self.sources))
        draws = draws * (total / draws.sum())
        by_size = self.layout.sizes * (total / self.layout.total)
        sources = draws if self._pools_are_sources else by_size
        by_source = {}
        for source in self._classes:
            balance = self._shares.balance.at(stage.epoch) if self._shares else 0
            class_shares, source_shares = self._expected(source, balance)
            by_source[source] = draws[source] * class_shares
            if len(source_shares):
                sources = total * source_shares
        return StageCounts(sources, self._merged(by_source), exact or len(self.sources) == 1)

    def _expected_shares(self, source: int, balance: Balance) -> tuple[np.ndarray, np.ndarray]:
        """Return the share of a pool's draws that has each class, and that comes from each source.

        The second array is empty unless the pool joins several sources.
        """
        pool, joins = self._classes[source], not self._pools_are_sources
        if not (self._shares and self._shares.classes):
            return pool.sizes / pool.num_items, np.zeros(0)
        shares = self._shares.pool_weights(source, balance)
        shares = shares / shares.sum()
        by_source: np.ndarray = np.zeros(0)
        if balance == REPEAT_FACTOR:
            if joins:
                where = self.layout.source_of(np.arange(pool.num_items))
                by_source = np.bincount(where, shares, len(self.sources))
            return _class_totals(pool, shares), by_source
        if joins:
            classes, sources, members = self._members_by_source
            weights = (shares / pool.sizes)[classes] * members
            by_source = np.bincount(sources, weights, len(self.sources))
        if pool.overlap:  # A sample drawn for one class counts for its others.
            by_item = np.bincount(pool.members, np.repeat(shares / pool.sizes, pool.sizes))
            shares = _class_totals(pool, by_item)
        return shares, by_source

    @cached_property
    def _members_by_source(self) -> tuple[np.ndarray, ...]:
        """For a pool of all sources: each pair of class and source, and its number of samples."""
        pool, count = self._classes[0], len(self.sources)
        pairs = np.repeat(np.arange(len(pool.sizes)) * count, pool.sizes)
        pairs, members = np.unique(pairs + self.layout.source_of(pool.members), return_counts=True)
        return *np.divmod(pairs, count), members

    def _merged(self, by_source: dict[int, np.ndarray]) -> np.ndarray:
        merged = np.zeros(len(self.labels))
        for source, values in by_source.items():
            merged[self._rows[source]] += values
        return merged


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


def _class_totals(classes: Classes, by_item: np.ndarray) -> np.ndarray:
    return np.add.reduceat(by_item.take(classes.members), classes.starts)


def _merge_labels(
    classes: dict[int, Classes],
) -> tuple[list[int | str | None], dict[int, np.ndarray]]:
    """Return all sources' labels, and the positions of each source's classes among them."""
    if not classes:
        return [], {}
    labels = np.unique(np.concatenate([pool.names for pool in classes.values()]))
    rows = {
        source: np.append(np.searchsorted(labels, pool.names), len(labels))[: len(pool.sizes)]
        for source, pool in classes.items()
    }
    return [*labels.tolist(), None], rows
