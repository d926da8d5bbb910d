"""Resolution by schedule: batches that carry their scale."""

from collections.abc import Iterator, Sequence
from itertools import islice
from typing import Any

import numpy as np
from mmengine.dataset import InfiniteSampler
from mmengine.logging import print_log

from mmbatch.context import calling_runner, resolve_seed
from mmbatch.datasets.aspect_ratios import find_aspect_ratios
from mmbatch.errors import InputError, InputTypeError, check_flag, check_int
from mmbatch.loading.planned_dataset import PlannedDataset
from mmbatch.plan.batches import Planner
from mmbatch.plan.blocks import Block
from mmbatch.plan.orders import evaluation_blocks, following_blocks
from mmbatch.plan.progressive import heights_in_use
from mmbatch.plan.scales import Scale, Scales
from mmbatch.plan.shares import digest
from mmbatch.plan.turns import Turns
from mmbatch.registry import DATA_SAMPLERS
from mmbatch.samplers.batch_plan import MAX_GLOBAL_BATCH, PlanSampler
from mmbatch.samplers.cursor import Cursor
from mmbatch.samplers.indices import IndexSampler
from mmbatch.samplers.multi_source import in_place_of_infinite
from mmbatch.samplers.planned_batch import PlannedBatch
from mmbatch.samplers.state import RANKS, deals_out, ranks_of


@DATA_SAMPLERS.register_module()
class MultiScaleSampler(PlanSampler):
    """A batch sampler whose batches are lists of indices with a ``scale``, (width, height).

    Args:
        sampler: One of mmbatch's, whose quotas and balance then hold at every batch size, or any
            other sampler, whose order is followed.
        batch_size: One rank's batch size at the first scale.
        scales: Sizes of squares, or (width, height) pairs.
        fix_bs: If False, the batch size changes so that the pixels in a batch don't.
        divided_factor: Training sizes are multiples of this: (for width, for height), or one int.
        is_training: If False, yields every sample once, at the first scale.
        max_w: The widest batch under ``group_by_aspect``. None is 1.5 times the scale's width.
        group_by_aspect: Puts like shapes together, and fits each batch's width to them.
        aspect_ratios: Each sample's width / height, in place of the dataset's fields.
        progressive: ``{epoch: (low, high)}``, the heights in use from each epoch on.
        seed: The seed of the scales' order and of grouping. None takes the sampler's.
        first_bs: OpenOCR's name for ``batch_size``.
    """

    def __init__(
        self,
        sampler: Any,
        batch_size: int | None = None,
        scales: Any = None,
        fix_bs: bool = True,
        divided_factor: Any = (8, 16),
        is_training: bool = True,
        max_w: int | None = None,
        *,
        group_by_aspect: bool = False,
        aspect_ratios: Any = None,
        progressive: Any = None,
        seed: int | None = None,
        first_bs: int | None = None,
    ) -> None:
        self.dataset = getattr(sampler, 'dataset', getattr(sampler, 'data_source', None))
        _check_sampler(sampler)
        self.rank, self.world_size = ranks_of(sampler)
        self.is_training = check_flag('is_training', is_training)
        self.batch_size = self._one_batch_size(batch_size, first_bs)
        fix_bs = check_flag('fix_bs', fix_bs)
        self._scales = Scales(scales, self.batch_size, fix_bs, divided_factor, max_w, is_training)
        self.scales, self.batch_sizes = self._scales.sizes, self._scales.batch_sizes
        check_int(
            'The largest global batch', max(self.batch_sizes) * self.world_size, 1, MAX_GLOBAL_BATCH
        )
        heights = [height for _, height in self.scales]
        self.in_use = heights_in_use(progressive if is_training else None, heights)
        self.aspect_ratios = None
        if check_flag('group_by_aspect', group_by_aspect):
            self.aspect_ratios = find_aspect_ratios(self.dataset, aspect_ratios)

        if type(sampler) is InfiniteSampler:
            sampler = in_place_of_infinite(sampler, self.batch_size)
        self.sampler = sampler
        self._planned = isinstance(sampler, IndexSampler)
        if self._planned and not sampler.batch_size_given:
            sampler.set_batch_size(self.batch_size)
        self.num_samples = self._samples_per_rank()
        self.steps = self._scales.steps(self.num_samples)
        self.seed = resolve_seed(
            getattr(sampler, 'seed', None) if seed is None else seed, self.world_size
        )
        # MMEngine's hook calls set_epoch on the wrapped sampler, never on this one.
        self.cursor = sampler.cursor if self._planned else Cursor()
        self._left_at = 0
        self._plans: dict[tuple[int, ...], Planner] = {}
        self._built_by_runner = calling_runner() is not None
        if self._built_by_runner and is_training:
            print_log(self._table(), 'current')

    @property
    def seeds(self) -> list[int]:
        return [self.seed, *([self.sampler.seed] if hasattr(self.sampler, 'seed') else [])]

    def set_seeds(self, seeds: Sequence[int]) -> None:
        self.seed = seeds[0]
        if hasattr(self.sampler, 'seed'):
            self.sampler.seed = seeds[-1]

    @property
    def turns(self) -> Turns:
        return Turns(self.steps, len(self.scales), self.in_use, self.seed)

    def mean_batch_size(self, epochs: int) -> float:
        """One rank's batch size, averaged over the steps of the first ``epochs``."""
        taken = self.turns.before_step(epochs, 0)
        return float(taken @ self.batch_sizes / taken.sum())

    def __len__(self) -> int:
        return self.steps

    def __iter__(self) -> Iterator[PlannedBatch]:
        self._check_runner()
        return self.cursor.walk(self._batch_chunks, 1) if self._planned else self._walk_foreign()

    def set_epoch(self, epoch: int) -> None:
        super().set_epoch(epoch)
        self._leave_sampler_at(epoch)

    def fingerprint(self) -> dict[str, Any]:
        inner = {'sampler': type(self.sampler).__name__}
        grouped = self.aspect_ratios is not None
        splits_alike = self._planned or (deals_out(self.sampler) and not grouped)
        return {
            RANKS: None if splits_alike else self.world_size,
            **(self.sampler.shares.fingerprint if self._planned else inner),
            'scales': [list(scale) for scale in self.scales],
            'global batch size': [size * self.world_size for size in self.batch_sizes],
            'steps in an epoch': self.steps,
            'progressive': {
                epoch: list(used)
                for epoch, used in zip(self.in_use.epochs, self.in_use.values, strict=True)
            },
            'aspect ratios': None if self.aspect_ratios is None else digest(self.aspect_ratios),
            'max_w and divided_factor': [self._scales.max_w, *self._scales.divisors]
            if grouped
            else None,
        }

    def blocks(self, epoch: int, start: int = 0) -> Iterator[Block]:
        ratios, where = self.aspect_ratios, (start, self.rank, self.world_size)
        if not self.is_training:
            return evaluation_blocks(self._dataset_size(), self.batch_size, ratios, *where)
        if not self._planned:
            order = self._foreign_order(epoch)
            return following_blocks(order, self.turns, self.batch_sizes, ratios, epoch, *where)
        return self.plan.blocks(epoch, start, self.rank)

    @property
    def plan(self) -> Planner:
        """The plan, when the wrapped sampler is one of ours."""
        if (seeds := tuple(self.seeds)) not in self._plans:
            shares, sizes, ratios = self.sampler.shares, self.batch_sizes, self.aspect_ratios
            self._plans = {
                seeds: Planner(shares, seeds[1], self.turns, sizes, self.world_size, ratios)
            }
        return self._plans[seeds]

    def shapes(self, block: Block) -> list[Scale]:
        # Ranks that group on their own would shrink to different heights.
        keep_height = not (self._planned and self.is_training)
        return self._scales.shapes(block.scales, block.widest, keep_height)

    def _one_batch_size(self, batch_size: int | None, first_bs: int | None) -> int:
        if None not in (batch_size, first_bs) and batch_size != first_bs:
            raise InputError(
                f'first_bs={first_bs} is another name for batch_size={batch_size}. Remove first_bs '
                "and set the loader's batch_size."
            )
        return check_int('batch_size', first_bs if batch_size is None else batch_size)

    def _dataset_size(self) -> int:
        if self.dataset is None and self.world_size > 1:
            raise InputError(
                f"Evaluation on several ranks needs the dataset's length, and "
                f'{type(self.sampler).__name__} has no dataset attribute. Use DefaultSampler.'
            )
        return len(self.sampler if self.dataset is None else self.dataset)

    def _samples_per_rank(self) -> int:
        # Ranks must take the same steps even where the sampler gives some a sample fewer.
        if not self.is_training:
            total = self._dataset_size()
        else:
            total = len(self.sampler) * self.world_size
            if abs(getattr(self.sampler, 'total_size', total) - total) < self.world_size:
                total = getattr(self.sampler, 'total_size', total)
        if not total:
            raise InputError('The sampler is empty. Check the annotation file and its filters.')
        return -(-total // self.world_size)

    def _walk_foreign(self) -> Iterator[PlannedBatch]:
        if (epoch := getattr(self.sampler, 'epoch', self._left_at)) != self._left_at:
            self.cursor.set_epoch(epoch)
        yield from self.cursor.walk(self._batch_chunks, 1)

    def _foreign_order(self, epoch: int) -> np.ndarray:
        self._leave_sampler_at(epoch)
        taken = self.turns.before_step(epoch + 1, 0) - self.turns.before_step(epoch, 0)
        order = np.fromiter(islice(self.sampler, int(taken @ self.batch_sizes)), np.int64)
        # Any later call of its set_epoch, even for this epoch again, now shows as a change.
        self._leave_sampler_at(epoch + 1)
        if not len(order):
            raise InputError(
                f'{type(self.sampler).__name__} gives rank {self.rank} no samples. Let it round up.'
            )
        return order

    def _leave_sampler_at(self, epoch: int) -> None:
        if not self._planned and hasattr(self.sampler, 'set_epoch'):
            self.sampler.set_epoch(epoch)
            self._left_at = getattr(self.sampler, 'epoch', epoch)

    def _check_runner(self) -> None:
        if self._built_by_runner and not isinstance(self.dataset, PlannedDataset):
            raise InputError(
                "Nothing hands MultiScaleSampler's scales to the pipeline, so every batch would "
                "have one size. Launch with `mmbatch train`, set train_cfg.type to mmbatch's loop, "
                "or wrap the dataset: dict(type='mmbatch.PlannedDataset', dataset=...)."
            )

    def _table(self) -> str:
        rows = [
            f'  {w:>5} × {h:<6} {size:>8} {size * self.world_size:>8}'
            for (w, h), size in zip(self.scales, self.batch_sizes, strict=True)
        ]
        head = f'MultiScaleSampler plans {self.steps} steps an epoch, with these batch sizes:'
        return '\n'.join([head, '  width × height per rank   global', *rows])


def _check_sampler(sampler: Any) -> None:
    if not (hasattr(sampler, '__len__') and hasattr(sampler, '__iter__')):
        raise InputTypeError(
            f'MultiScaleSampler wraps a sampler, but got {sampler!r:.80}. In a config it goes in '
            'batch_sampler=, beside sampler=.'
        )
