"""Sources by ratio."""

from collections.abc import Sized
from functools import partial

from mmengine.dataset import InfiniteSampler
from mmengine.logging import print_log

from mmbatch.datasets.labels import find_labels
from mmbatch.datasets.source_names import given_names
from mmbatch.datasets.wrappers import concat_parts, source_name, wrapper_chain
from mmbatch.errors import check_flag, check_int, check_number
from mmbatch.hosts.call_stack import calling_runner
from mmbatch.hosts.mmengine.runner import has_train_loop
from mmbatch.plan.classes import parse_balance
from mmbatch.plan.schedule import parse_schedule
from mmbatch.plan.shares import Shares
from mmbatch.plan.weights import source_weights
from mmbatch.registry import DATA_SAMPLERS
from mmbatch.samplers.batch_plan import MAX_GLOBAL_BATCH
from mmbatch.samplers.indices import IndexSampler, banded_ratios, checked_layout, classes_by_source


@DATA_SAMPLERS.register_module()
class MultiSourceSampler(IndexSampler):
    """Gives every rank's batch its share of each source, rounded down or up without bias.

    ``source_ratio``, ``temperature`` and ``balance`` also take a schedule, ``{epoch: value}``.

    Args:
        dataset: A ``CombinedDataset`` or ``ConcatDataset``, bare or wrapped, whose parts are the
            sources. Any other dataset is one source.
        batch_size: One rank's batch size. None takes the loader's, if that is a config's or ours.
        source_ratio: The sources' shares, in their order or by their ``source_name``. None draws
            in proportion to size.
        shuffle: If False, each source is walked in order and a batch is sorted by source.
        round_up: Whether an epoch's steps are rounded up or down.
        seed: None takes the Runner's, or else fresh entropy shared by the ranks.
        temperature: Draws in proportion to size ** (1 / temperature).
        balance: Class balance inside each source, as in ``DistributedBalancedSampler``.
        labels: A label or a list of labels for each sample, or the data list's field that has them.
        repeat_threshold: The threshold of ``balance='repeat_factor'``.
        single_source: Takes each global batch from one source, and shares out the steps.
        num_repeats: Repeated augmentation: the copies of each draw in its global batch.
        group_by_aspect: Puts like shapes into a batch, which then needs less padding.
        aspect_ratios: Each sample's width / height, in place of the dataset's fields.
        epoch_size: The samples in an epoch, over all ranks. None is the dataset's length.
        num_replicas: The number of ranks. None takes the process group's.
        rank: This rank. None takes the process group's.
    """

    def __init__(
        self,
        dataset: Sized,
        batch_size: int | None = None,
        source_ratio: object = None,
        shuffle: bool = True,
        round_up: bool = True,
        seed: int | None = None,
        *,
        temperature: object = None,
        balance: object = 0.0,
        labels: object = None,
        repeat_threshold: float = 0.001,
        single_source: bool = False,
        num_repeats: int = 1,
        group_by_aspect: bool = False,
        aspect_ratios: object = None,
        epoch_size: int | None = None,
        num_replicas: int | None = None,
        rank: int | None = None,
    ) -> None:
        layout = checked_layout(dataset)
        name_of = partial(source_name, dataset)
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
        balances = parse_schedule('balance', balance, parse_balance)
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
        ratios = banded_ratios(dataset, group_by_aspect, aspect_ratios)
        super().__init__(
            dataset, shares, batch_size, round_up, epoch_size, seed, num_replicas, rank, ratios
        )
        self.source_ratio = source_ratio


def _is_mid_run() -> bool:
    """Whether a hook is building this sampler."""
    return (runner := calling_runner()) is not None and has_train_loop(runner)


def in_place_of_infinite(sampler: InfiniteSampler, batch_size: int) -> MultiSourceSampler:
    """The same endless passes over the dataset, from a sampler that can jump to any step."""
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
