"""The base class of ``MultiSourceSampler`` and ``DistributedBalancedSampler``."""

import copy
from collections.abc import Iterator, Mapping, Sequence, Sized
from typing import Any, Literal, TypeAlias, TypeVar

import numpy as np
from mmengine.dist import get_dist_info
from torch import Tensor

from mmbatch.context import configured_batch_size
from mmbatch.datasets.aspect_ratios import find_aspect_ratios
from mmbatch.datasets.wrappers import find_layout, source_name
from mmbatch.errors import InputError, check_flag, check_int
from mmbatch.hosts import has_class_name
from mmbatch.plan.classes import Classes
from mmbatch.plan.grouping import quantize_ratios
from mmbatch.plan.layout import Layout
from mmbatch.plan.permutation import MAX_SIZE
from mmbatch.plan.ragged import Ragged
from mmbatch.plan.scale_schedule import ScaleSchedule
from mmbatch.plan.shares import Shares, digest
from mmbatch.samplers.batch_plan import MAX_GLOBAL_BATCH, BatchPlan, FirstIndex
from mmbatch.samplers.cursor import Cursor
from mmbatch.samplers.partners import follow_shares
from mmbatch.samplers.seed import Seed
from mmbatch.samplers.state import Fingerprint

MAX_SOURCES = 10_000
T = TypeVar('T')
#: A value, or a schedule of values: ``{first epoch: value}``.
Scheduled: TypeAlias = T | Mapping[int, T] | Mapping[str, T]
Balance = float | Literal['repeat_factor']
#: A label or a list of labels for each sample, or the name of the data list's field that has them.
Labels = str | Sequence[Any] | np.ndarray | Tensor
AspectRatios = Sequence[float] | np.ndarray | Tensor


class IndexSampler(BatchPlan):
    """Yields one rank's indices, batch by batch."""

    shares: Shares
    #: The batch size to use if neither the user nor the loader gives one.
    default_batch_size: int | None = None

    def __init__(
        self,
        dataset: Sized,
        shares: Shares,
        batch_size: int | None,
        round_up: bool,
        epoch_size: int | None,
        seed: int | None,
        num_replicas: int | None,
        rank: int | None,
        aspect_ratios: np.ndarray | None,
    ) -> None:
        self.dataset, self.shares, self.round_up = dataset, shares, round_up
        self.epoch_size = check_int(
            'epoch_size', shares.layout.total if epoch_size is None else epoch_size, 1, MAX_SIZE
        )
        self.cursor = Cursor()
        self._seed = Seed(seed)
        self._rank, self._replicas, self._batch_size = rank, num_replicas, batch_size
        if num_replicas is not None:
            self._replicas = check_int('num_replicas', num_replicas, 1, MAX_GLOBAL_BATCH)
        if self.world_size > 1 == get_dist_info()[1] and not self._seed.is_shared:
            raise InputError(
                f'num_replicas={num_replicas} needs a seed that all replicas share, and there is '
                'no process group to agree on one. Pass seed=, the same on every rank.'
            )
        if (given := configured_batch_size() if batch_size is None else batch_size) is not None:
            self.take_batch_size(given)
        self.aspect_ratios = aspect_ratios
        self._has_partners = follow_shares(dataset, shares)

    @property
    def ranks(self) -> tuple[int, int]:
        group_rank, group_size = get_dist_info()
        size = self._replicas or group_size
        if self._rank is not None:
            return check_int('rank', self._rank, 0, size - 1), size
        if size not in (1, group_size):
            raise InputError(
                f'num_replicas={size} is not the size of the process group, so the rank is '
                'unknown. Pass rank= as well.'
            )
        return group_rank % size, size

    @property
    def batch_size(self) -> int:
        size = self.default_batch_size if self._batch_size is None else self._batch_size
        if size is None:
            raise InputError(
                f"{type(self).__name__} can't see the loader's batch size. Give it batch_size=."
            )
        return check_int('batch_size', size, 1, MAX_GLOBAL_BATCH // self.world_size)

    def take_batch_size(self, batch_size: int) -> None:
        self.offer_batch_size(batch_size)
        super().take_batch_size(batch_size)

    def offer_batch_size(self, batch_size: int) -> None:
        """Plan for batches of this size, unless another has been given."""
        if self._batch_size is None:
            self._batch_size = batch_size
        len(self)  # Raises now if no epoch can be planned with this size.

    @property
    def steps(self) -> int:
        global_size = self.batch_size * self.world_size
        steps = (self.epoch_size + (global_size - 1) * self.round_up) // global_size
        if not steps:
            raise InputError(
                f'An epoch of {self.epoch_size} samples holds no whole batch of {self.world_size} '
                f'× {self.batch_size}. Set round_up=True, or lower batch_size.'
            )
        return steps

    @property
    def seeds(self) -> list[int]:
        return [int(self._seed)]

    def set_seeds(self, seeds: Sequence[int]) -> None:
        self._seed = Seed(seeds[-1])

    @property
    def scale_schedule(self) -> ScaleSchedule:
        # Grouping draws by this seed, and an unshuffled order is the same under every seed.
        return ScaleSchedule(self.steps, seed=self.seed if self.shuffle else 0)

    @property
    def is_unseeded(self) -> bool:
        """Whether the seed is random, so that the same program would get another one."""
        return self._seed.is_random

    @property
    def shuffle(self) -> bool:
        return self.shares.shuffle

    @property
    def num_samples(self) -> int:
        return self.steps * self.batch_size

    @property
    def total_size(self) -> int:
        return self.num_samples * self.world_size

    @property
    def schedules(self) -> dict[str, Any]:
        by_ratio = getattr(self, 'source_ratio', None) is not None
        weights = 'source_ratio' if by_ratio else 'temperature'
        return {weights: self.shares.weights, 'balance': self.shares.balance}

    def __len__(self) -> int:
        return self.num_samples

    def __iter__(self) -> Iterator[int]:
        if has_class_name(self.dataset, 'PlannedDataset'):
            return self._iterate(self._chunks_with_batch, self.batch_size)
        if self._has_partners and not self.shares.is_constant:
            raise InputError(
                "The pipeline's Mosaic or MixUp can't see the plan, so its partners would not "
                'follow single_source or a schedule. Launch with `mmbatch train`, set '
                "train_cfg.type to mmbatch's loop, or use mmbatch.PlannedLoader."
            )
        return self._iterate(self._index_chunks, self.batch_size)

    def fingerprint(self) -> Fingerprint:
        ratios = self.aspect_ratios
        return {
            **self.shares.fingerprint,
            'global batch size': self.batch_size * self.world_size,
            'steps in an epoch': self.steps,
            **({} if ratios is None else {'aspect ratios': digest(ratios)}),
        }

    def on_rank(self, rank: int) -> 'IndexSampler':
        copied = copy.copy(self)
        copied._rank = rank
        return copied

    def _index_chunks(self, epoch: int, start: int) -> Iterator[list[int]]:
        return (block.indices.tolist() for block in self.blocks(epoch, start))

    def _chunks_with_batch(self, epoch: int, start: int) -> Iterator[list[int]]:
        for batch in self.batches(epoch, start):
            first = FirstIndex(batch[0])
            first.batch = batch
            yield [first, *batch[1:]]


def checked_layout(dataset: Sized) -> Layout:
    """Return the layout of the dataset's sources, after checking that it has samples."""
    if not hasattr(dataset, '__len__'):
        raise InputError(f'The sampler needs a dataset with a length, but got {dataset!r:.80}.')
    check_int("The dataset's length", len(dataset), 0, MAX_SIZE)
    layout = find_layout(dataset)
    check_int('The number of sources', len(layout.sizes), 1, MAX_SOURCES)
    if not layout.total:
        raise InputError(
            f'The dataset, {source_name(dataset, 0)}, is empty. Check its annotation file and '
            'filters.'
        )
    return layout


def quantized_ratios(dataset: Sized, group_by_aspect: bool, given: object) -> np.ndarray | None:
    """Return the band that each sample's aspect ratio falls in, or None without grouping."""
    if not check_flag('group_by_aspect', group_by_aspect):
        return None
    return quantize_ratios(find_aspect_ratios(dataset, given))


def classes_by_source(layout: Layout, labels: Ragged) -> dict[int, Classes]:
    if len(layout.sizes) == 1:
        return {0: Classes(labels)}
    filled = layout.sizes.nonzero()[0].tolist()
    return {source: Classes(labels.take(layout.indices_of(source))) for source in filled}
