"""Checks a loader against its sampler, and fits it with the plan."""

import copy
from typing import Any

from mmengine.dataset import InfiniteSampler
from torch.utils.data import DataLoader, IterableDataset

from mmbatch.engine.loops.feed import Feed, ForeignBatches, keeps_order
from mmbatch.errors import InputError
from mmbatch.loading.planned_dataset import PlannedDataset
from mmbatch.samplers.indices import IndexSampler
from mmbatch.samplers.multi_scale import MultiScaleSampler
from mmbatch.samplers.multi_source import in_place_of_infinite
from mmbatch.samplers.state import ranks_of


def plan_training(loader: DataLoader[Any], seed: int, model_resizes: bool) -> DataLoader[Any]:
    """A copy of ``loader`` that reads a ``PlannedDataset`` through a ``Feed``.

    Args:
        seed: Rank 0's seed, for a sampler that has none.
        model_resizes: Whether the model takes up a planned scale.
    """
    if isinstance(loader.batch_sampler, Feed):
        return loader
    feed = Feed(_find_plan(loader, seed), loader.batch_sampler)
    dataset = _planned_dataset(loader)
    dataset.model_resizes |= model_resizes
    # The loops seed every step, so what the samples leave in the generators does no harm.
    dataset.keep_random_state = False
    if (sampler := index_sampler(feed.plan)) is not None:
        dataset.follow(sampler.shares)
    return changed_loader(loader, dataset=dataset, batch_sampler=feed)


def plan_evaluation(loop: Any) -> None:
    """Let the scales of a validation or test loop's ``MultiScaleSampler`` reach its pipeline."""
    loader = getattr(loop, 'dataloader', None)
    if loader is None or not isinstance(getattr(loader, 'batch_sampler', None), MultiScaleSampler):
        return
    if loader.batch_sampler.is_training:
        raise InputError(
            'An evaluation loader has a MultiScaleSampler with is_training=True, which would '
            'repeat some samples and skip others. Set is_training=False.'
        )
    loop.dataloader = changed_loader(loader, dataset=_planned_dataset(loader))


def changed_loader(loader: DataLoader[Any], **changes: Any) -> DataLoader[Any]:
    """A copy with all other options kept. DataLoader refuses these changes by assignment."""
    changed = copy.copy(loader)
    vars(changed).update(changes, _iterator=None)
    return changed


def index_sampler(plan: Any) -> IndexSampler | None:
    """The sampler of ours that decides the plan's sources, if there is one."""
    sampler = plan.sampler if isinstance(plan, MultiScaleSampler) else plan
    return sampler if isinstance(sampler, IndexSampler) else None


def _planned_dataset(loader: DataLoader[Any]) -> PlannedDataset:
    dataset = loader.dataset
    planned = dataset if isinstance(dataset, PlannedDataset) else PlannedDataset(dataset)
    if isinstance(loader.batch_sampler, MultiScaleSampler):
        loader.batch_sampler.dataset = planned
    return planned


def _find_plan(
    loader: DataLoader[Any], seed: int
) -> IndexSampler | MultiScaleSampler | ForeignBatches:
    batches: Any = loader.batch_sampler
    if batches is None or isinstance(loader.dataset, IterableDataset):
        raise InputError(
            "mmbatch's loops need a loader that batches a dataset's indices, and this one has an "
            "IterableDataset or batch_size=None. Use MMEngine's own loop for it."
        )
    if not getattr(loader, 'in_order', True):
        raise InputError('in_order=False would train on the batches out of order. Remove it.')
    if isinstance(batches, MultiScaleSampler):
        if not batches.is_training:
            raise InputError(
                'The train loader has a MultiScaleSampler with is_training=False, which neither '
                'shuffles nor keeps the ratio. Set is_training=True.'
            )
        return batches
    sampler = getattr(batches, 'sampler', None)
    if isinstance(sampler, IndexSampler):
        _check_batches(sampler, batches)
        return sampler
    if type(sampler) is InfiniteSampler and hasattr(batches, 'batch_size'):
        batches.sampler = in_place_of_infinite(sampler, batches.batch_size)
        if keeps_order(batches):
            return batches.sampler
    return ForeignBatches(batches, seed, *ranks_of(sampler))


def _check_batches(sampler: IndexSampler, batches: Any) -> None:
    name = type(sampler).__name__
    if not keeps_order(batches):
        raise InputError(
            f'The batch_sampler, {type(batches).__name__}, regroups the indices of {name}, '
            'which breaks its quotas. Set batch_sampler=None or, to keep like shapes together, use '
            'mmbatch.MultiScaleSampler with group_by_aspect=True.'
        )
    if not sampler.batch_size_given:
        sampler.set_batch_size(batches.batch_size)
    if batches.batch_size != sampler.batch_size:
        raise InputError(
            f"The loader's batch_size is {batches.batch_size}, but {name} plans batches of "
            f'{sampler.batch_size}, which breaks its quotas. Set train_dataloader.batch_size and '
            'train_dataloader.sampler.batch_size to the same value.'
        )
