"""``MultiSourceSampler``, which draws from several datasets in a given ratio."""

from collections.abc import Mapping, Sequence, Sized
from functools import partial

import numpy as np
from mmengine.dataset import InfiniteSampler
from mmengine.logging import print_log

from mmbatch.context import current_runner
from mmbatch.datasets.labels import find_labels
from mmbatch.datasets.source_names import given_names
from mmbatch.datasets.sources.dataset import find_sources
from mmbatch.datasets.wrappers import concat_parts, source_name, wrapper_chain
from mmbatch.errors import check_flag, check_int, check_number
from mmbatch.hosts.mmengine.runner import has_train_loop
from mmbatch.plan.classes import parse_balance
from mmbatch.plan.schedule import parse_schedule
from mmbatch.plan.shares import Shares
from mmbatch.plan.weights import source_weights
from mmbatch.registry import DATA_SAMPLERS
from mmbatch.samplers.batch_plan import MAX_GLOBAL_BATCH
from mmbatch.samplers.index_sampler import (
    AspectRatios,
    Balance,
    IndexSampler,
    Labels,
    Scheduled,
    checked_layout,
    classes_by_source,
    quantized_ratios,
)

Ratio = Sequence[float] | Mapping[str, float] | np.ndarray


@DATA_SAMPLERS.register_module()
class MultiSourceSampler(IndexSampler):
    """Sampler that fills each batch from several datasets (the sources) in a given ratio.

    Every rank's batch gets its share of each source. If a share is not a whole number of samples,
    it is rounded down in some batches and up in others, so that the ratio holds over time. Every
    rank computes the same plan from the seed, so no communication is needed.

    ``source_ratio``, ``temperature`` and ``balance`` also take a schedule, ``{epoch: value}``.

    Args:
        dataset: ``Sources``, a ``ConcatDataset`` or mmpose's ``CombinedDataset``, whose parts are
            the sources. It may be inside wrappers such as ``RepeatDataset``. Any other dataset is
            one source.
        batch_size: One rank's batch size. None takes it from the loader's config, or from
            ``PlannedLoader``. Default: ``None``.
        source_ratio: The share of each source, as a list or as a dict by ``source_name``. None
            takes the shares in the data file of ``Sources``, or else draws in proportion to the
            sources' sizes. Default: ``None``.
        shuffle: If False, each source is read in order, and a batch is sorted by source.
            Default: ``True``.
        round_up: Whether the number of steps in an epoch is rounded up or down. Every batch is
            full either way. Default: ``True``.
        seed: The seed of the order. None takes the Runner's seed or that of Lightning's
            ``seed_everything``, or else a random one that all ranks share. Default: ``None``.
        temperature: In place of ``source_ratio``, draws each source in proportion to
            size ** (1 / temperature). Default: ``None``.
        balance: The class balance inside each source, as in ``DistributedBalancedSampler``. None
            takes the one in the data file of ``Sources``, or else 0. Default: ``None``.
        labels: A label or a list of labels for each sample, or the name of the data list's field
            that holds them. None reads the dataset's own labels. Default: ``None``.
        repeat_threshold: With ``balance='repeat_factor'``, a class is repeated if it is in less
            than this fraction of the images. Default: ``0.001``.
        single_source: Whether all ranks take a step's samples from one source. The ratio then
            applies to the steps. Default: ``False``.
        num_repeats: For repeated augmentation, the number of copies of each sample in its global
            batch. Default: ``1``.
        group_by_aspect: Whether to put images of similar shape into one batch, which then needs
            less padding. Default: ``False``.
        aspect_ratios: Each sample's width / height, for ``group_by_aspect``. None reads the
            dataset's annotations. Default: ``None``.
        epoch_size: The number of samples in an epoch, over all ranks. None is the dataset's
            length. Default: ``None``.
        num_replicas: The number of ranks. None takes the process group's. Default: ``None``.
        rank: This process's rank. None takes the process group's. Default: ``None``.

    Example:
        >>> import mmbatch
        >>> from torch.utils.data import ConcatDataset
        >>> dataset = ConcatDataset([['large'] * 90, ['small'] * 10])
        >>> sampler = mmbatch.MultiSourceSampler(dataset, 4, source_ratio=[3, 1], seed=0)
        >>> sorted(next(iter(mmbatch.PlannedLoader(dataset, sampler))))
        ['large', 'large', 'large', 'small']
    """

    def __init__(
        self,
        dataset: Sized,
        batch_size: int | None = None,
        source_ratio: Scheduled[Ratio] | None = None,
        shuffle: bool = True,
        round_up: bool = True,
        seed: int | None = None,
        *,
        temperature: Scheduled[float] | None = None,
        balance: Scheduled[Balance] | None = None,
        labels: Labels | None = None,
        repeat_threshold: float = 0.001,
        single_source: bool = False,
        num_repeats: int = 1,
        group_by_aspect: bool = False,
        aspect_ratios: AspectRatios | None = None,
        epoch_size: int | None = None,
        num_replicas: int | None = None,
        rank: int | None = None,
    ) -> None:
        layout = checked_layout(dataset)
        name_of = partial(source_name, dataset)
        default_balance: object = 0.0
        if (sources := find_sources(dataset)) is not None:
            default_balance = sources.catalog.data.balance or 0.0
            if source_ratio is None and temperature is None:
                source_ratio = sources.source_ratio
        if (
            source_ratio is not None
            and not concat_parts(wrapper_chain(dataset)[-1])
            and _is_mid_run()
        ):
            print_log(
                f'{name_of(0)} is now the only source, so the ratio {source_ratio} is set aside.',
                'current',
            )
            source_ratio = None
        sizes, names = layout.sizes.tolist(), given_names(dataset)
        weights = source_weights(sizes, source_ratio, temperature, name_of, names)
        balances = parse_schedule(
            'balance', default_balance if balance is None else balance, parse_balance
        )
        balanced = any(balances.values)
        shares = Shares(
            layout,
            weights,
            balances,
            classes_by_source(layout, find_labels(dataset, labels)) if balanced else {},
            check_number('repeat_threshold', repeat_threshold, 0, 1),
            check_flag('shuffle', shuffle),
            check_flag('single_source', single_source),
            check_int('num_repeats', num_repeats, 1, MAX_GLOBAL_BATCH),
        )
        round_up = check_flag('round_up', round_up)
        ratios = quantized_ratios(dataset, group_by_aspect, aspect_ratios)
        super().__init__(
            dataset, shares, batch_size, round_up, epoch_size, seed, num_replicas, rank, ratios
        )
        self.source_ratio = source_ratio


def _is_mid_run() -> bool:
    """Return whether a hook is building this sampler during training."""
    return (runner := current_runner()) is not None and has_train_loop(runner)


def replace_infinite_sampler(sampler: InfiniteSampler, batch_size: int) -> MultiSourceSampler:
    """Return a replacement for MMEngine's ``InfiniteSampler`` that can jump to any step."""
    print_log(
        "InfiniteSampler can't jump to a step, so mmbatch.MultiSourceSampler takes its place: "
        'the same endless passes over the dataset, shuffled in another way.',
        'current',
    )
    # As a plain range, the dataset is one source whatever its parts.
    ranks = {'num_replicas': sampler.world_size, 'rank': sampler.rank}
    planned = MultiSourceSampler(
        range(sampler.size), batch_size, shuffle=sampler.shuffle, seed=sampler.seed, **ranks
    )
    planned.dataset = sampler.dataset
    return planned
