"""The dataset that a planned loader's workers read."""

from collections.abc import Sequence
from dataclasses import replace
from itertools import count
from numbers import Integral
from typing import Any

import numpy as np

from mmbatch.context import SampleContext
from mmbatch.datasets.pipelines import bind_transforms
from mmbatch.datasets.wrappers import leaf_datasets
from mmbatch.errors import InputError
from mmbatch.loading.damaged_files import damaged_file, replacement_indices
from mmbatch.loading.planned_dataset import PlannedDataset
from mmbatch.loading.seeding import OwnGenerators
from mmbatch.loading.speed_settings import SpeedSettings
from mmbatch.plan.hashing import make_key
from mmbatch.samplers.batch_plan import BatchPlan
from mmbatch.samplers.partners import follow_shares
from mmbatch.samplers.planned_batch import PlannedBatch
from mmbatch.samplers.recent import RecentDraws, recent_steps
from mmbatch.storage.image_cache import ImageCache
from mmbatch.tracing.dataset import replayed_transforms, swapped_dataset

#: What a worker tells of a batch, as the fields of its ``BatchInfo``.
Report = dict[str, Any]


class FetchedDataset(PlannedDataset):
    """Leaves the generators seeded for the collate function, and the scale to the caller.

    Args:
        is_training: If so, another sample takes the place of one whose file is damaged.
    """

    _skips: bool
    _damaged: list[str]
    _recent: RecentDraws | None
    _twin: object
    options: SpeedSettings
    cache: ImageCache | None

    def __init__(self, planned: PlannedDataset, is_training: bool, options: SpeedSettings) -> None:
        super().__init__(planned.dataset, planned.model_resizes)
        is_test = any(getattr(part, 'test_mode', False) for part in leaf_datasets(self.dataset))
        is_training &= not is_test
        options = options if is_training else replace(options, swap=False)
        own = {'_skips': is_training, '_damaged': [], '_recent': None, '_twin': None}
        vars(self).update(own, options=options, cache=None)

    def prepare(self, plan: BatchPlan, in_flight: int) -> None:
        """Call before workers start, as a hook may have changed the pipeline.

        Args:
            in_flight: The most batches that are being loaded at a time.
        """
        bind_transforms(self)
        follow_shares(self, plan.shares, self.options.recent_partners)
        vars(self)['_twin'] = None
        if self.cache is None and self._skips:
            recent = (
                (recent_steps(plan.batch_size) + in_flight) * max(plan.batch_sizes)
                if self.reads_recent
                else 0
            )
            vars(self)['cache'] = self.options.make_cache(
                sum(map(len, leaf_datasets(self))), 2 * recent
            )

    @property
    def reads_recent(self) -> bool:
        return self.options.recent_partners or (
            self.options.swap and bool(replayed_transforms(self))
        )

    def replays(self, step: object) -> bool:
        """Whether a step with a memory gets the plan's recent draws in place of that."""
        return self.options.swap and step in replayed_transforms(self)

    def __getstate__(self) -> dict[str, object]:
        return {**vars(self), '_twin': None, '_recent': None}

    def __getitems__(self, request: Any) -> tuple[Report, PlannedBatch]:
        batch, recent = request
        if recent is not None:
            shares = self.partners and self.partners.shares
            layout = shares.layout if shares and shares.single_source else None
            recent = RecentDraws(self, recent, layout, self.options.recent_partners)
        vars(self).update(_damaged=[], _recent=recent)
        samples, scale_owed = self.load(batch)
        return {'scale_owed': scale_owed, 'damaged': tuple(self._damaged)}, samples

    @property
    def _source(self) -> object:
        if self._twin is None:
            vars(self)['_twin'] = (
                swapped_dataset(self.dataset) if self.options.swap else self.dataset
            )
        return self._twin

    def _order(self, seeds: np.ndarray) -> Sequence[int]:
        """At random if a step mixes in the batch's earlier samples, which may lie by source."""
        return super()._order(seeds) if self._recent is None else seeds.argsort().tolist()

    def _load_seeded(self, context: SampleContext, key: int, own: list[OwnGenerators]) -> object:
        first, others = context.index, None
        context.recent, context.cache = self._recent, self.cache
        for attempt in count(1):
            try:
                return super()._load_seeded(context, key, own)
            except Exception as error:
                may_skip = self._skips and isinstance(first, Integral)
                if not may_skip or (path := damaged_file(error)) is None:
                    raise
            self._damaged.append(path)
            others = others or replacement_indices(self, self.partners, context.epoch, first, key)
            if (index := next(others, None)) is None:
                break
            context.index, key = index, make_key(key, attempt)
        raise InputError(
            f"{path} can't be decoded, and nor can any other file of its source that was tried. "
            'Check how the source was copied or unpacked.'
        )
