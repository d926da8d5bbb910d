"""Turns the loaders that MMEngine builds into planned ones."""

from mmengine.dataset import InfiniteSampler
from mmengine.runner import BaseLoop
from torch.utils.data import DataLoader, IterableDataset

from mmbatch.datasets.pipelines import bind_transforms
from mmbatch.errors import InputError
from mmbatch.evaluation.by_source import evaluate_by_source
from mmbatch.loading.loader import PlannedLoader, options_of
from mmbatch.loading.speed_settings import SpeedSettings
from mmbatch.loading.workers import shield_workers
from mmbatch.samplers.batch_plan import BatchPlan
from mmbatch.samplers.foreign import ForeignPlan, keeps_order
from mmbatch.samplers.multi_source import in_place_of_infinite


def can_be_planned(loader: object) -> bool:
    """Whether it batches a dataset's indices."""
    is_indexed = not isinstance(getattr(loader, 'dataset', None), IterableDataset)
    return is_indexed and getattr(loader, 'batch_sampler', None) is not None


def plan_training(
    loader: DataLoader | PlannedLoader, seed: int, options: SpeedSettings | None = None
) -> PlannedLoader:
    """A loader with the same dataset, samplers and options. ``seed`` is for a sampler with none."""
    if isinstance(loader, PlannedLoader):
        planned = loader
    elif can_be_planned(loader):
        planned = _with_plan(
            loader, _find_plan(loader.batch_sampler, seed), **vars(options or SpeedSettings())
        )
    else:
        raise InputError(
            "A hook gave the train loop a loader that doesn't batch a dataset's indices. Only a "
            'run that begins with such a loader can use one.'
        )
    if not planned.sampler.is_training:
        raise InputError(
            'The train loader has a MultiScaleSampler with is_training=False, which neither '
            'shuffles nor keeps the ratio. Set is_training=True.'
        )
    planned.reserved = True
    return planned


def plan_evaluation(loop: BaseLoop | None) -> None:
    """Bind a validation or test loop's pipeline to planned scales, and score it by source."""
    if loop is None or not isinstance(loader := getattr(loop, 'dataloader', None), DataLoader):
        return
    if not isinstance(plan := loader.batch_sampler, BatchPlan):
        bind_transforms(loader.dataset)
        shield_workers(loader)
    elif plan.is_training:
        raise InputError(
            'An evaluation loader has a MultiScaleSampler with is_training=True, which would '
            'repeat some samples and skip others. Set is_training=False.'
        )
    else:
        loop.dataloader = _with_plan(loader, plan)
    evaluate_by_source(loop)


def _with_plan(loader: DataLoader, plan: BatchPlan, **options: object) -> PlannedLoader:
    planned = PlannedLoader(loader.dataset, plan, **options_of(loader), **options)  # type: ignore[arg-type]
    planned.batch_sampler = loader.batch_sampler  # Hooks may look for their own.
    return planned


def _find_plan(batches: object, seed: int) -> BatchPlan:
    if isinstance(batches, BatchPlan):
        return batches
    sampler, size = getattr(batches, 'sampler', None), getattr(batches, 'batch_size', 0)
    if type(sampler) is InfiniteSampler and size:
        sampler = vars(batches)['sampler'] = in_place_of_infinite(sampler, size)
        return sampler if keeps_order(batches) else ForeignPlan(batches, seed)
    if not isinstance(sampler, BatchPlan):
        return ForeignPlan(batches, seed)
    if not keeps_order(batches):
        raise InputError(
            f'The batch_sampler, {type(batches).__name__}, regroups the indices of '
            f'{type(sampler).__name__}, which breaks its quotas. Set batch_sampler=None. To keep '
            'like shapes together, give the sampler group_by_aspect=True.'
        )
    sampler.take_batch_size(size)
    return sampler
