"""Counts what a stage gives the model from each source and each class."""

from contextlib import suppress
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np

from mmbatch.datasets.labels import find_labels
from mmbatch.datasets.wrappers import (
    find_layout,
    iter_datasets,
    leaf_datasets,
    metainfo_of,
    source_name,
    sources_of,
)
from mmbatch.errors import InputError
from mmbatch.loading.planned_dataset import PlannedDataset
from mmbatch.plan.classes import REPEAT_FACTOR, Balance, Classes
from mmbatch.report.stages import Stage
from mmbatch.report.walking import walk
from mmbatch.samplers.batch_plan import BatchPlan
from mmbatch.samplers.indices import classes_by_source

_SAMPLED_STEPS = 1000


@dataclass(frozen=True)
class Tally:
    """The samples from each source and, in ``SampleCounts.labels``' order, that hold each class."""

    sources: np.ndarray
    classes: np.ndarray
    exact: bool


class SampleCounts:
    """Counts for the stages that share one loader.

    Attributes:
        sources: The name, the length and the number of distinct samples of each.
        labels: The labels that occur, and last None for the samples that have none.
        class_sizes: The samples in the dataset that hold each of ``labels``.
    """

    def __init__(self, plan: BatchPlan, dataset: PlannedDataset) -> None:
        self.layout = find_layout(dataset)
        joined = sources_of(dataset)
        self.sources = [
            (
                source_name(dataset, source),
                size,
                min(size, sum(map(len, leaf_datasets(joined[source])))),
            )
            for source, size in enumerate(self.layout.sizes.tolist())
        ]
        self._plan, self._shares = plan, plan.shares
        # What the sampler takes for sources. Some take the whole dataset for one.
        self._pools = self._shares.layout if self._shares else self.layout
        self._sees_sources = len(self._pools.sizes) == len(self.sources)
        self._classes = self._shares.classes if self._shares else {}
        # Other datasets have their labels read sample by sample, which can take minutes.
        if not self._classes and all(hasattr(one, 'get_labels') for one in leaf_datasets(dataset)):
            with suppress(InputError):  # The run doesn't need them, and they may be no classes.
                self._classes = classes_by_source(self._pools, find_labels(dataset, None))
        self.labels, self._rows = _merge_labels(self._classes)
        self.class_sizes = self._merged({s: own.sizes for s, own in self._classes.items()})
        self._expected: dict[tuple[int, Balance], tuple[np.ndarray, np.ndarray]] = {}

    def asked(self, epoch: int) -> np.ndarray | None:
        """The shares that the config asks for, if it asks for any."""
        if self._shares:
            return self._shares.at(epoch) if self._sees_sources else None
        ratio: Any = getattr(self._plan.picker, 'source_ratio', None)
        return None if np.shape(ratio) != (len(self.sources),) else np.divide(ratio, np.sum(ratio))

    def count(self, indices: np.ndarray) -> Tally:
        """From all of a stage's samples."""
        sources = np.bincount(self.layout.source_of(indices), minlength=len(self.sources))
        draws = np.bincount(indices, minlength=self.layout.total if self._classes else 0)
        by_source = {
            source: _class_totals(own, draws[self._pools.indices_of(source)])
            for source, own in self._classes.items()
        }
        return Tally(sources, self._merged(by_source), exact=True)

    def compute(self, stage: Stage) -> Tally:
        """From the plan's totals and its classes' shares, however long the stage is."""
        total, exact = stage.totals.samples, False
        if self._shares and (draws := stage.totals.draws) is not None:
            exact = self._sees_sources and self._shares.num_repeats == 1
        elif self._plan.is_pure:
            draws = self.layout.sizes
        else:
            indices = walk(stage, min(stage.length, _SAMPLED_STEPS), [0]).indices
            draws = np.bincount(self.layout.source_of(indices), minlength=len(self.sources))
        draws = draws * (total / draws.sum())
        sources = draws if self._sees_sources else self.layout.sizes * (total / self.layout.total)
        by_source = {}
        for source in self._classes:
            balance = self._shares.balance.at(stage.epoch) if self._shares else 0
            if (source, balance) not in self._expected:
                self._expected[source, balance] = self._expected_shares(source, balance)
            class_shares, source_shares = self._expected[source, balance]
            by_source[source] = draws[source] * class_shares
            if len(source_shares):
                sources = total * source_shares
        return Tally(sources, self._merged(by_source), exact or len(self.sources) == 1)

    def _expected_shares(self, source: int, balance: Balance) -> tuple[np.ndarray, np.ndarray]:
        """Of a pool's draws: the shares that hold each class and, if it joins sources, of those."""
        own, joins = self._classes[source], not self._sees_sources
        if not (self._shares and self._shares.classes):
            return own.sizes / own.num_items, np.zeros(0)
        shares = self._shares.pool_weights(source, balance)
        shares = shares / shares.sum()
        by_source: np.ndarray = np.zeros(0)
        if balance == REPEAT_FACTOR:
            if joins:
                where = self.layout.source_of(np.arange(own.num_items))
                by_source = np.bincount(where, shares, len(self.sources))
            return _class_totals(own, shares), by_source
        if joins:
            classes, sources, members = self._members_by_source
            by_source = np.bincount(
                sources, (shares / own.sizes)[classes] * members, len(self.sources)
            )
        if own.overlap:  # A sample drawn for one class counts for its others.
            by_item = np.bincount(own.members, np.repeat(shares / own.sizes, own.sizes))
            shares = _class_totals(own, by_item)
        return shares, by_source

    @cached_property
    def _members_by_source(self) -> tuple[np.ndarray, ...]:
        """Where one pool joins all sources: each class, source and number of shared samples."""
        own, count = self._classes[0], len(self.sources)
        pairs = np.repeat(np.arange(len(own.sizes)) * count, own.sizes)
        pairs, members = np.unique(pairs + self.layout.source_of(own.members), return_counts=True)
        return *np.divmod(pairs, count), members

    def _merged(self, by_source: dict[int, np.ndarray]) -> np.ndarray:
        merged = np.zeros(len(self.labels))
        for source, values in by_source.items():
            merged[self._rows[source]] += values
        return merged


def class_names(dataset: object) -> list[str]:
    """The names of the class ids, as the first dataset that has any gives them."""
    for one in iter_datasets(dataset):
        names = metainfo_of(one).get('classes', getattr(one, 'classes', None))
        if isinstance(names, (list, tuple)) and names:
            return [str(name) for name in names]
    return []


def _class_totals(classes: Classes, by_item: np.ndarray) -> np.ndarray:
    return np.add.reduceat(by_item.take(classes.members), classes.starts)


def _merge_labels(
    classes: dict[int, Classes],
) -> tuple[list[int | str | None], dict[int, np.ndarray]]:
    """All sources' labels, and where each source's classes lie among them."""
    if not classes:
        return [], {}
    labels = np.unique(np.concatenate([own.names for own in classes.values()]))
    rows = {
        source: np.append(np.searchsorted(labels, own.names), len(labels))[: len(own.sizes)]
        for source, own in classes.items()
    }
    return [*labels.tolist(), None], rows
