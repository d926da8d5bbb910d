"""``MultiScaleSampler``, which plans the resolution of each batch."""

import copy
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any

import numpy as np
from mmengine.dataset import InfiniteSampler
from mmengine.logging import print_log
from torch.utils.data import BatchSampler

from mmbatch.context import Scale, current_runner
from mmbatch.datasets.aspect_ratios import find_aspect_ratios
from mmbatch.errors import InputError, InputTypeError, check_flag, check_int, check_seed
from mmbatch.hosts import has_class_name
from mmbatch.plan.blocks import Block, blocks_from_order, evaluation_blocks
from mmbatch.plan.progressive import Growth, heights_in_use, shares_of_compute
from mmbatch.plan.scale_schedule import ScaleSchedule
from mmbatch.plan.scales import Scales
from mmbatch.plan.schedule import Schedule
from mmbatch.plan.shares import digest
from mmbatch.registry import DATA_SAMPLERS
from mmbatch.samplers.batch_plan import MAX_GLOBAL_BATCH, BatchPlan, PlannedBatch
from mmbatch.samplers.cursor import MAX_EPOCH
from mmbatch.samplers.foreign import ForeignPlan
from mmbatch.samplers.index_sampler import AspectRatios, IndexSampler
from mmbatch.samplers.multi_source import replace_infinite_sampler
from mmbatch.samplers.state import RANKS, Fingerprint


@DATA_SAMPLERS.register_module()
class MultiScaleSampler(BatchPlan):
    """Batch sampler that gives each batch a scale, (width, height), which all ranks share.

    Each batch is a list of indices with a ``scale`` attribute. ``ResizeToPlan`` in the pipeline,
    or ``BatchSyncRandomResize`` after the loader, resizes the images to that scale.

    Args:
        sampler: The sampler that picks the samples. If it is one of mmbatch's, its ratio and
            balance hold at every batch size. Any other sampler's order is followed as it is.
        batch_size: One rank's batch size at the first scale. None takes the sampler's.
            Default: ``None``.
        scales: The scales, each the side of a square or a (width, height) pair. This argument
            must be given. Default: ``None``.
        fix_bs: If False, the batch size changes with the scale, so that every batch has about the
            same number of pixels. Default: ``True``.
        divided_factor: In training, widths and heights are rounded down to multiples of these two
            numbers. One number serves for both. Default: ``(8, 16)``.
        is_training: If False, every sample is yielded once, at the first scale. Default: ``True``.
        max_w: The greatest width under ``group_by_aspect``. None is 1.5 times the scale's width.
            Default: ``None``.
        group_by_aspect: Whether to put images of similar shape into one batch, and to fit the
            batch's width to them. Default: ``False``.
        aspect_ratios: Each sample's width / height, for ``group_by_aspect``. None reads the
            dataset's annotations. Default: ``None``.
        progressive: ``{epoch: (low, high)}``, the range of heights in use from each epoch on.
            Default: ``None``.
        grow: Whether to use one scale after another. With True, each scale gets an equal share of
            the run's pixels. A list gives the shares. Default: ``False``.
        epochs: The number of epochs over which the sizes grow. mmbatch's train loops set it to the
            length of the run. Default: ``None``.
        seed: The seed for the order of the scales and for grouping. None takes the sampler's.
            Default: ``None``.
        first_bs: OpenOCR's name for ``batch_size``. Default: ``None``.

    Example:
        >>> import mmbatch
        >>> samples = mmbatch.MultiSourceSampler(range(10), 2, seed=0)
        >>> sampler = mmbatch.MultiScaleSampler(samples, scales=[64, 32], fix_bs=False)
        >>> sorted((batch.scale, len(batch)) for batch in sampler)
        [((32, 32), 8), ((64, 64), 2)]
    """

    def __init__(
        self,
        sampler: Iterable[int],
        batch_size: int | None = None,
        scales: Sequence[int | Sequence[int]] | np.ndarray | None = None,
        fix_bs: bool = True,
        divided_factor: int | Sequence[int] = (8, 16),
        is_training: bool = True,
        max_w: int | None = None,
        *,
        group_by_aspect: bool = False,
        aspect_ratios: AspectRatios | None = None,
        progressive: Mapping[int, Sequence[int]] | Mapping[str, Sequence[int]] | None = None,
        grow: bool | Sequence[float] = False,
        epochs: int | None = None,
        seed: int | None = None,
        first_bs: int | None = None,
    ) -> None:
        if not (hasattr(sampler, '__len__') and hasattr(sampler, '__iter__')):
            raise InputTypeError(
                f'MultiScaleSampler wraps a sampler, but got {sampler!r:.80}. In a config it goes '
                'in batch_sampler=, beside sampler=.'
            )
        if None not in (batch_size, first_bs) and batch_size != first_bs:
            raise InputError(
                f'first_bs={first_bs} is another name for batch_size={batch_size}. Remove first_bs '
                "and set the loader's batch_size."
            )
        if batch_size is None:
            batch_size = getattr(sampler, 'batch_size', None) if first_bs is None else first_bs
        size = check_int('batch_size', batch_size)
        self.is_training = check_flag('is_training', is_training)
        fix_bs = check_flag('fix_bs', fix_bs)
        self._scales = Scales(scales, size, fix_bs, divided_factor, max_w, is_training)
        self.scales = self._scales.sizes
        heights = [height for _, height in self.scales]
        self._in_use = heights_in_use(progressive if is_training else None, heights)
        grows = grow is not False and grow is not None
        self._grow = shares_of_compute(grow, self.scales) if grows and is_training else None
        self._growth: Growth | None = None
        if grows and progressive is not None:
            raise InputError('grow and progressive both say when each scale is used. Keep one.')
        if epochs is not None:
            if not grows:
                raise InputError('epochs is only for grow. Remove it, or set grow=True.')
            self.offer_epochs(check_int('epochs', epochs, 1, MAX_EPOCH))
        self._seed = None if seed is None else check_seed(seed)

        if type(sampler) is InfiniteSampler:
            sampler = replace_infinite_sampler(sampler, size)
        self.sampler: Any = sampler
        self._inner: IndexSampler | ForeignPlan
        if isinstance(sampler, IndexSampler):
            if sampler.aspect_ratios is not None:
                raise InputError(
                    f'MultiScaleSampler makes the batches, so {type(sampler).__name__} cannot '
                    'group them. Move group_by_aspect=True to MultiScaleSampler.'
                )
            sampler.offer_batch_size(size)
            self._inner = sampler
        else:
            self._inner = ForeignPlan(BatchSampler(sampler, size, False), seed)
        # MMEngine's hook calls set_epoch on the wrapped sampler, never on this one.
        self.cursor = self._inner.cursor
        self.dataset, self.shares = self._inner.dataset, self._inner.shares
        if check_flag('group_by_aspect', group_by_aspect):
            self.aspect_ratios = find_aspect_ratios(self.dataset, aspect_ratios)
        table = self._table()
        self._built_by_runner = current_runner() is not None
        if self._built_by_runner and is_training:
            print_log(table, 'current')

    @property
    def ranks(self) -> tuple[int, int]:
        return self._inner.ranks

    @property
    def batch_size(self) -> int:
        return self.batch_sizes[0]

    @property
    def batch_sizes(self) -> list[int]:
        return self._scales.batch_sizes

    @property
    def steps(self) -> int:
        world_size = self.world_size
        largest = max(self.batch_sizes) * world_size
        check_int('The largest global batch', largest, 1, MAX_GLOBAL_BATCH)
        if not (total := self._inner.total_size if self.is_training else self._dataset_size()):
            raise InputError('The sampler is empty. Check the annotation file and its filters.')
        # Ranks must take the same steps even where the sampler gives some a sample fewer.
        return self._scales.steps(-(-total // world_size))

    @property
    def seeds(self) -> list[int]:
        inner = self._inner.seed
        return [inner if self._seed is None else self._seed, inner]

    def set_seeds(self, seeds: Sequence[int]) -> None:
        self._seed = seeds[0]
        self._inner.set_seeds(seeds)

    def offer_epochs(self, epochs: int) -> None:
        if self._grow and self._growth is None:
            sizes = zip(self.scales, self.batch_sizes, strict=True)
            self._growth = Growth.over(epochs, self._grow, [w * h * n for (w, h), n in sizes])
            self._epochs = epochs

    @property
    def growth(self) -> Growth | None:
        if self._grow and self._growth is None:
            raise InputError(
                "grow needs the length of the run, which only mmbatch's loops tell it. Give "
                'MultiScaleSampler epochs=, or launch with `mmbatch train`.'
            )
        return self._growth

    def compute_spent(self, iteration: int) -> float:
        """Return the fraction of the run's pixels that lie in the first ``iteration`` batches."""
        if (growth := self.growth) is None:
            raise InputError('compute_spent is for growing sizes. Give the sampler grow=True.')
        steps = self.steps
        return min(growth.pixels(iteration, steps) / growth.pixels(self._epochs * steps, steps), 1)

    @property
    def in_use(self) -> Schedule[tuple[int, ...]]:
        """The positions in ``scales`` that each epoch uses."""
        return self.growth.in_use if self.growth else self._in_use

    @property
    def scale_schedule(self) -> ScaleSchedule:
        return ScaleSchedule(self.steps, len(self.scales), self.in_use, self.seed)

    @property
    def index_sampler(self) -> object:
        return self.sampler

    @property
    def is_pure(self) -> bool:
        return self._inner.is_pure

    @property
    def schedules(self) -> dict[str, Any]:
        return {**self._inner.schedules, 'grow' if self._grow else 'progressive': self.in_use}

    def __len__(self) -> int:
        return self.steps

    def __iter__(self) -> Iterator[PlannedBatch]:
        if self._built_by_runner and not has_class_name(self.dataset, 'PlannedDataset'):
            raise InputError(
                "Nothing hands MultiScaleSampler's scales to the pipeline, so every batch would "
                "have one size. Launch with `mmbatch train`, set train_cfg.type to mmbatch's loop, "
                "or wrap the dataset: dict(type='mmbatch.PlannedDataset', dataset=...)."
            )
        return self._iterate(self._batch_chunks, 1)

    def set_epoch(self, epoch: int) -> None:
        self._inner.set_epoch(epoch)

    def seek(self, epoch: int, step: int) -> None:
        self._inner.seek(epoch, step)

    def prepare_pass(self) -> None:
        self._inner.prepare_pass()

    def on_rank(self, rank: int) -> 'MultiScaleSampler':
        copied = copy.copy(self)
        copied._inner = self._inner.on_rank(rank)
        return copied

    def fingerprint(self) -> Fingerprint:
        inner, ratios, in_use = self._inner, self.aspect_ratios, self.in_use
        splits_alike = isinstance(inner, IndexSampler) or (inner.is_strided and ratios is None)
        stages = dict(zip(in_use.epochs, map(list, in_use.values), strict=True))
        limits = [self._scales.max_w, *self._scales.divisors]
        return {
            RANKS: None if splits_alike else self.world_size,
            **(
                self.shares.fingerprint if self.shares else {'sampler': type(self.sampler).__name__}
            ),
            'scales': [list(scale) for scale in self.scales],
            'global batch size': [size * self.world_size for size in self.batch_sizes],
            'steps in an epoch': self.steps,
            'grow' if self._grow else 'progressive': stages,
            'aspect ratios': None if ratios is None else digest(ratios),
            'max_w and divided_factor': None if ratios is None else limits,
        }

    def blocks(self, epoch: int, start: int = 0) -> Iterator[Block]:
        ratios, where = self.aspect_ratios, (start, *self.ranks)
        if not self.is_training:
            return evaluation_blocks(self._dataset_size(), self.batch_size, ratios, *where)
        if isinstance(self._inner, IndexSampler):
            return super().blocks(epoch, start)
        order = self._inner.order(epoch, self.totals(epoch, self.steps).samples // self.world_size)
        return blocks_from_order(
            order, self.scale_schedule, self.batch_sizes, ratios, epoch, *where
        )

    def shapes(self, block: Block) -> list[Scale]:
        # Ranks that group on their own would shrink to different heights.
        keep_height = not (self.shares and self.is_training)
        return self._scales.shapes(block.scales, block.widest, keep_height)

    def _dataset_size(self) -> int:
        if self.dataset is None and self.world_size > 1:
            raise InputError(
                f"Evaluation on several ranks needs the dataset's length, and "
                f'{type(self.sampler).__name__} has no dataset attribute. Use DefaultSampler.'
            )
        return len(self.sampler if self.dataset is None else self.dataset)

    def _table(self) -> str:
        head = f'MultiScaleSampler plans {self.steps} steps an epoch, with these batch sizes:'
        rows = [
            f'  {w:>5} × {h:<6} {size:>8} {size * self.world_size:>8}'
            for (w, h), size in zip(self.scales, self.batch_sizes, strict=True)
        ]
        return '\n'.join([head, '  width × height per rank   global', *rows])
