"""Carries the plan into the workers: the scale, and a seed for each sample."""

from collections.abc import Mapping, Sequence
from contextlib import nullcontext
from typing import Any

import numpy as np
from mmengine.registry import DATASETS as ALL_DATASETS
from mmengine.structures import BaseDataElement
from torch.utils.data import Dataset, get_worker_info

from mmbatch.context import PLANNED_SCALE
from mmbatch.errors import InputError
from mmbatch.hosts.wrappers import pipeline_owners, pipeline_steps
from mmbatch.loading.seeding import host_state_kept, own_generators, seed_sample
from mmbatch.plan.hashing import extend_keys, make_key
from mmbatch.plan.partners import Partners
from mmbatch.plan.shares import Shares
from mmbatch.registry import DATASETS
from mmbatch.samplers.partners import name_wrapped_transforms, refetch_in_source
from mmbatch.samplers.planned_batch import PlannedBatch
from mmbatch.step import SampleContext, current_sample

_OWN = ('dataset', 'partners', 'model_resizes', 'keep_random_state')


@DATASETS.register_module()
class PlannedDataset(Dataset[Any]):
    """Loads a planned batch. All other attributes are the wrapped dataset's, to read and to set.

    Args:
        dataset: A dataset or its config.
        model_resizes: Whether something after the loader, such as ``BatchSyncRandomResize``,
            resizes to the planned scale. If not, a transform must. mmbatch's loops set this.
    """

    def __init__(self, dataset: Any, model_resizes: bool = False) -> None:
        self.dataset = ALL_DATASETS.build(dataset) if isinstance(dataset, dict) else dataset
        self.model_resizes = model_resizes
        self.keep_random_state = True
        self.partners: Partners | None = None
        name_wrapped_transforms(self.dataset)

    def follow(self, shares: Shares) -> None:
        """Draw partners and replacements by ``mix``. A sampler calls this on its dataset."""
        self.partners = Partners(shares)
        refetch_in_source(self.dataset)

    def __len__(self) -> int:
        return len(self.dataset)

    def __getitem__(self, index: int) -> Any:
        return self._load(index, None, 0)

    def __getitems__(self, batch: Sequence[int]) -> list[Any]:
        if not isinstance(batch, PlannedBatch):
            return [self[index] for index in batch]
        samples = PlannedBatch()
        for name in PlannedBatch.__slots__:
            setattr(samples, name, getattr(batch, name))
        seeds = extend_keys(make_key(batch.step_key, 'sample'), np.asarray(batch.places))
        pipelines = own_generators(pipeline_steps(self.dataset))
        shared = self.keep_random_state and get_worker_info() is None
        with host_state_kept() if shared else nullcontext():
            for index, seed in zip(batch, seeds.tolist(), strict=True):
                seed_sample(seed, pipelines)
                samples.append(self._load(index, batch.scale, batch.epoch))
        return samples

    def __getattr__(self, name: str) -> Any:
        if name in _OWN or name.startswith('__'):
            raise AttributeError(name)
        return getattr(self.dataset, name)

    def __setattr__(self, name: str, value: Any) -> None:
        # Hooks switch pipelines by assigning to the loader's dataset.
        if name in _OWN:
            super().__setattr__(name, value)
        else:
            for owner in pipeline_owners(self.dataset) if name == 'pipeline' else [self.dataset]:
                setattr(owner, name, value)

    def _load(self, index: int, scale: tuple[int, int] | None, epoch: int) -> Any:
        context = SampleContext(scale, epoch, index, self)
        token = current_sample.set(context)
        try:
            sample = self.dataset[index]
        finally:
            current_sample.reset(token)
        if scale is not None:
            data_sample = sample.get('data_samples') if isinstance(sample, Mapping) else None
            stamped = isinstance(data_sample, BaseDataElement)
            if isinstance(data_sample, BaseDataElement):
                data_sample.set_field(scale, PLANNED_SCALE, field_type='metainfo')
            if not (context.scale_taken or (stamped and self.model_resizes)):
                raise InputError(
                    f'MultiScaleSampler planned the scale {scale}, but nothing resized to it. Add '
                    "dict(type='mmbatch.ResizeToPlan') to the pipeline, or "
                    "dict(type='mmbatch.BatchSyncRandomResize') to batch_augments."
                )
        return sample
