"""Carries the plan into the workers: the scale, and a seed for each sample."""

from collections.abc import Mapping, Sequence
from contextlib import nullcontext
from typing import Any

import numpy as np
from mmengine.registry import DATASETS as ALL_DATASETS
from mmengine.structures import BaseDataElement
from torch.utils.data import Dataset, get_worker_info

from mmbatch.context import PLANNED_SCALE, SampleContext, current_sample, scale_not_taken
from mmbatch.datasets.pipelines import bind_transforms, pipeline_owners, pipeline_transforms
from mmbatch.datasets.source_marker import SourceMarker
from mmbatch.errors import InputError
from mmbatch.loading.seeding import OwnGenerators, own_generators, preserve_rng_state, seed_sample
from mmbatch.plan.hashing import extend_keys, make_key
from mmbatch.plan.partners import Partners
from mmbatch.registry import DATASETS
from mmbatch.samplers.planned_batch import FirstIndex, PlannedBatch

_OWN = ('dataset', 'partners', 'model_resizes', 'marker')


@DATASETS.register_module()
class PlannedDataset(Dataset[object]):
    """Loads a planned batch. All other attributes are the wrapped dataset's, to read and to set.

    Args:
        dataset: A dataset or its config.
        model_resizes: Whether your own code resizes to the planned scale after the loader.
    """

    def __init__(self, dataset: Any, model_resizes: bool = False) -> None:
        self.dataset = ALL_DATASETS.build(dataset) if isinstance(dataset, dict) else dataset
        self.model_resizes = model_resizes
        self.partners: Partners | None = None
        self.marker = SourceMarker(self.dataset)
        bind_transforms(self.dataset)

    def __len__(self) -> int:
        return len(self.dataset)

    def __getitem__(self, index: int) -> object:
        return self._load(SampleContext(None, 0, index, self, self.partners))

    def __getitems__(self, indices: Sequence[int]) -> object:
        batch = indices[0].batch if isinstance(indices[0], FirstIndex) else indices
        if not isinstance(batch, PlannedBatch) or batch != indices:
            raise InputError(
                "PlannedDataset got a batch that is not one of a plan's, so it can't seed the "
                'samples. Use mmbatch.PlannedLoader on the plain dataset, or build one of '
                "mmbatch's samplers on the PlannedDataset with the loader's batch size."
            )
        with preserve_rng_state() if get_worker_info() is None else nullcontext():
            samples, scale_owed = self.load(batch)
        if scale_owed:
            raise scale_not_taken(batch.scale)
        return samples

    def load(self, batch: PlannedBatch) -> tuple[PlannedBatch, bool]:
        """The samples, and whether they have yet to be resized. It seeds the global generators."""
        samples, scale_owed = PlannedBatch(), False
        for name in PlannedBatch.__slots__:
            setattr(samples, name, getattr(batch, name))
        seeds = extend_keys(make_key(batch.step_key, 'sample'), np.asarray(batch.places))
        pipelines = own_generators(pipeline_transforms(self.dataset))
        samples += [None] * len(batch)
        for place in self._order(seeds):
            context = SampleContext(batch.scale, batch.epoch, batch[place], self, self.partners)
            samples[place] = self._load_seeded(context, int(seeds[place]), pipelines)
            scale_owed |= not (batch.scale is None or context.scale_taken or self.model_resizes)
        return samples, scale_owed

    def __getattr__(self, name: str) -> Any:
        if name in _OWN or name.startswith('__'):
            raise AttributeError(name)
        return getattr(self.dataset, name)

    def __setattr__(self, name: str, value: object) -> None:
        # Hooks switch pipelines by assigning to the loader's dataset.
        if name in _OWN:
            super().__setattr__(name, value)
        else:
            for owner in pipeline_owners(self.dataset) if name == 'pipeline' else [self.dataset]:
                setattr(owner, name, value)

    def _order(self, seeds: np.ndarray) -> Sequence[int]:
        return range(len(seeds))

    def _load_seeded(self, context: SampleContext, key: int, own: list[OwnGenerators]) -> object:
        seed_sample(key, own)
        return self._load(context)

    @property
    def _source(self) -> Any:
        return self.dataset

    def _load(self, context: SampleContext) -> object:
        token = current_sample.set(context)
        try:
            sample = self._source[context.index]
        finally:
            current_sample.reset(token)
        self.marker.mark(sample, context.index)
        if context.scale and isinstance(sample, Mapping):
            data_sample = sample.get('data_samples')
            if isinstance(data_sample, BaseDataElement):
                data_sample.set_field(context.scale, PLANNED_SCALE, field_type='metainfo')
        return sample
