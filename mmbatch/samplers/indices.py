"""The sampler of indices behind ``MultiSourceSampler`` and ``DistributedBalancedSampler``."""

from collections.abc import Iterator
from typing import Any

from mmengine.dist import get_dist_info

from mmbatch.context import resolve_seed
from mmbatch.errors import InputError, check_int
from mmbatch.hosts.wrappers import find_layout, source_name
from mmbatch.loading.planned_dataset import PlannedDataset
from mmbatch.plan.batches import Planner
from mmbatch.plan.blocks import Block
from mmbatch.plan.classes import Classes
from mmbatch.plan.layout import Layout
from mmbatch.plan.permutation import MAX_SIZE
from mmbatch.plan.ragged import Ragged
from mmbatch.plan.shares import Shares
from mmbatch.plan.turns import Turns
from mmbatch.samplers.batch_plan import MAX_GLOBAL_BATCH, PlanSampler
from mmbatch.samplers.cursor import Cursor

MAX_SOURCES = 10_000


class IndexSampler(PlanSampler):
    """Yields one rank's indices, a batch after a batch."""

    #: False while the batch size is only a default, which a loader's own may replace.
    batch_size_given = True

    def __init__(
        self,
        dataset: Any,
        shares: Shares,
        batch_size: int,
        round_up: bool,
        epoch_size: int | None,
        seed: int | None,
        num_replicas: int | None,
        rank: int | None,
    ) -> None:
        own_rank, world_size = get_dist_info()
        if num_replicas is not None:
            world_size = check_int('num_replicas', num_replicas, 1, MAX_GLOBAL_BATCH)
        if rank is None and world_size not in (1, get_dist_info()[1]):
            raise InputError(
                f'num_replicas={world_size} is not the size of the process group, so the rank '
                'is unknown. Pass rank= as well.'
            )
        rank = own_rank % world_size if rank is None else rank
        self.rank, self.world_size = check_int('rank', rank, 0, world_size - 1), world_size
        self.dataset = dataset
        self.shares = shares
        self.round_up = round_up
        self.epoch_size = check_int(
            'epoch_size', shares.layout.total if epoch_size is None else epoch_size, 1, MAX_SIZE
        )
        self.set_batch_size(batch_size)
        self.seed = resolve_seed(seed, world_size)
        self.cursor = Cursor()
        if isinstance(dataset, PlannedDataset):
            dataset.follow(shares)

    @property
    def shuffle(self) -> bool:
        return self.shares.shuffle

    def set_batch_size(self, batch_size: int) -> None:
        """Planner for batches of this size."""
        self.batch_size = check_int(
            'batch_size', batch_size, 1, MAX_GLOBAL_BATCH // self.world_size
        )
        global_size = self.batch_size * self.world_size
        self.steps = (self.epoch_size + (global_size - 1) * self.round_up) // global_size
        if not self.steps:
            raise InputError(
                f'An epoch of {self.epoch_size} samples holds no whole batch of {self.world_size} '
                f'× {self.batch_size}. Set round_up=True, or lower batch_size.'
            )
        self.num_samples = self.steps * self.batch_size
        self.total_size = self.num_samples * self.world_size
        self._plans: dict[int, Planner] = {}

    def __len__(self) -> int:
        return self.num_samples

    def __iter__(self) -> Iterator[int]:
        return self.cursor.walk(self._index_chunks, self.batch_size)

    def fingerprint(self) -> dict[str, Any]:
        return {
            **self.shares.fingerprint,
            'global batch size': self.batch_size * self.world_size,
            'steps in an epoch': self.steps,
        }

    @property
    def plan(self) -> Planner:
        if self.seed not in self._plans:
            plan = Planner(
                self.shares, self.seed, Turns(self.steps), [self.batch_size], self.world_size
            )
            self._plans = {self.seed: plan}
        return self._plans[self.seed]

    def blocks(self, epoch: int, start: int = 0) -> Iterator[Block]:
        return self.plan.blocks(epoch, start, self.rank)

    def _index_chunks(self, epoch: int, start: int) -> Iterator[list[int]]:
        return (block.indices.tolist() for block in self.blocks(epoch, start))


def checked_layout(dataset: Any) -> Layout:
    """The dataset's sources, if there is something in them to draw."""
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


def classes_by_source(layout: Layout, labels: Ragged) -> dict[int, Classes]:
    if len(layout.sizes) == 1:
        return {0: Classes(labels)}
    filled = layout.sizes.nonzero()[0].tolist()
    return {source: Classes(labels.take(layout.indices_of(source))) for source in filled}
