"""Turns the DataLoaders that MMEngine builds into ``PlannedLoader``s."""

from functools import partial
from typing import Any

from mmengine.dataset import InfiniteSampler, pseudo_collate
from mmengine.logging import print_log
from mmengine.runner import BaseLoop
from torch.utils.data import BatchSampler, DataLoader, IterableDataset

from mmbatch.context import current_runner
from mmbatch.datasets.pipelines import bind_transforms
from mmbatch.datasets.wrappers import iter_datasets
from mmbatch.errors import InputError
from mmbatch.evaluation.by_source import evaluate_by_source
from mmbatch.evaluation.host_metrics import prepare_host_metrics
from mmbatch.hosts import find_host, names_with_role
from mmbatch.hosts.private_names import require_private_names
from mmbatch.loading.fast_collate import fast_collate
from mmbatch.loading.loader import PlannedLoader, options_of
from mmbatch.loading.speed_settings import SpeedSettings
from mmbatch.loading.workers import shield_workers
from mmbatch.samplers.balanced import DistributedBalancedSampler
from mmbatch.samplers.batch_plan import BatchPlan
from mmbatch.samplers.foreign import ForeignPlan, keeps_order
from mmbatch.samplers.index_sampler import quantized_ratios
from mmbatch.samplers.multi_source import MultiSourceSampler, replace_infinite_sampler
from mmbatch.tracing.tested import why_untested

#: The methods whose code must be on the tested list for a batch sampler to be swapped.
BATCH_SAMPLER_METHODS = ('__iter__', '__len__')
_SWITCH = 'update_skip_type_keys'


def can_be_planned(loader: object) -> bool:
    """Return whether the loader makes batches of indices, which an iterable dataset has none of."""
    is_indexed = not isinstance(getattr(loader, 'dataset', None), IterableDataset)
    return is_indexed and getattr(loader, 'batch_sampler', None) is not None


def can_group_instead(sampler_cls: type, batch_sampler_cls: type) -> bool:
    """Return whether the sampler's ``group_by_aspect`` can replace the host's batch sampler."""
    return (
        sampler_cls in (MultiSourceSampler, DistributedBalancedSampler)
        and batch_sampler_cls.__name__ in names_with_role('aspect_ratio_samplers')
        and find_host(batch_sampler_cls.__module__) is not None
        and not why_untested(batch_sampler_cls, *BATCH_SAMPLER_METHODS)
    )


def plan_training(
    loader: DataLoader | PlannedLoader, seed: int, settings: SpeedSettings | None = None
) -> PlannedLoader:
    """Return a ``PlannedLoader`` with the dataset, samplers and options of ``loader``.

    The train loops call this for their first loader, and for each one that a hook assigns. A hook
    builds its loader from ``runner.cfg``, which holds no swap, so the batch sampler and the collate
    function are swapped here too.

    Args:
        seed: The seed for a sampler that has none.
    """
    require_private_names('planned training')
    if isinstance(loader, PlannedLoader):
        planned = loader
    elif can_be_planned(loader):
        settings = settings or SpeedSettings()
        _swap_batch_sampler(loader)
        if settings.swap:
            _swap_collate(loader)
        planned = _with_plan(loader, _find_plan(loader.batch_sampler, seed), **vars(settings))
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
    planned.in_train_loop = True
    # mmdet's YOLOXModeSwitchHook calls this on the outermost dataset, near the end of the run.
    wrappers = [one for one in iter_datasets(planned.dataset) if hasattr(one, _SWITCH)]
    if wrappers and not hasattr(planned.dataset, _SWITCH):
        setattr(planned.dataset, _SWITCH, partial(_switch_all, wrappers))
    return planned


def plan_evaluation(loop: BaseLoop | None) -> None:
    """Give a validation or test loop its planned scales, if any, and metrics for each source."""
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
    prepare_host_metrics(loop)


def _switch_all(wrappers: list[Any], skip_type_keys: list[str]) -> None:
    for wrapper in wrappers:
        wrapper.update_skip_type_keys(skip_type_keys)


def _swap_batch_sampler(loader: DataLoader) -> None:
    stock: Any = loader.batch_sampler
    sampler: Any = getattr(stock, 'sampler', None)
    if not can_group_instead(type(sampler), type(stock)):
        return
    if sampler.aspect_ratios is None:
        # The sampler doesn't remember whether its config turned the grouping off, or gave ratios.
        runner = current_runner()
        loader_cfg = runner.cfg.get('train_dataloader') if runner else None
        options = (loader_cfg or {}).get('sampler') or {}
        groups, ratios = options.get('group_by_aspect', True), options.get('aspect_ratios')
        sampler.aspect_ratios = quantized_ratios(sampler.dataset, groups, ratios)
    # DataLoader refuses a plain assignment to this attribute.
    vars(loader)['batch_sampler'] = BatchSampler(sampler, stock.batch_size, drop_last=False)
    print_log(f'{type(sampler).__name__} takes the place of {type(stock).__name__}.', 'current')


def _swap_collate(loader: DataLoader) -> None:
    stock = loader.collate_fn  # MMEngine wraps each collate function in a partial.
    if loader.num_workers and isinstance(stock, partial) and stock.func is pseudo_collate:
        loader.collate_fn = partial(fast_collate, **stock.keywords)
        print_log('mmbatch.fast_collate replaces pseudo_collate in the train loader.', 'current')


def _with_plan(loader: DataLoader, plan: BatchPlan, **options: object) -> PlannedLoader:
    planned = PlannedLoader(loader.dataset, plan, **options_of(loader), **options)  # type: ignore[arg-type]
    planned.batch_sampler = loader.batch_sampler  # Hooks may look for the config's batch sampler.
    return planned


def _find_plan(batch_sampler: object, seed: int) -> BatchPlan:
    if isinstance(batch_sampler, BatchPlan):
        return batch_sampler
    sampler, size = getattr(batch_sampler, 'sampler', None), getattr(batch_sampler, 'batch_size', 0)
    if type(sampler) is InfiniteSampler and size:
        sampler = vars(batch_sampler)['sampler'] = replace_infinite_sampler(sampler, size)
        return sampler if keeps_order(batch_sampler) else ForeignPlan(batch_sampler, seed)
    if not isinstance(sampler, BatchPlan):
        return ForeignPlan(batch_sampler, seed)
    if not keeps_order(batch_sampler):
        raise InputError(
            f'The batch_sampler, {type(batch_sampler).__name__}, regroups the indices of '
            f'{type(sampler).__name__}, which breaks its quotas. Set batch_sampler=None. To keep '
            'similar shapes together, give the sampler group_by_aspect=True.'
        )
    sampler.take_batch_size(size)
    return sampler
