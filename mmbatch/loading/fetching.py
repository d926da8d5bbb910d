"""Has torch's ``DataLoader`` load a run of planned batches."""

from collections import deque
from collections.abc import Callable, Iterator
from contextlib import nullcontext
from dataclasses import replace
from functools import partial
from itertools import chain, count
from typing import Any

import torch
from torch.utils.data import DataLoader

from mmbatch.context import BatchInfo, Step
from mmbatch.errors import InputError
from mmbatch.loading.fetched_dataset import FetchedDataset, Report
from mmbatch.loading.seeding import preserve_rng_state
from mmbatch.loading.workers import shield_workers
from mmbatch.plan.hashing import make_key
from mmbatch.samplers.batch_plan import BatchPlan
from mmbatch.samplers.planned_batch import PlannedBatch
from mmbatch.samplers.recent import recent_steps

#: A batch, and the indices of the steps before it if the pipeline takes partners from them.
Request = tuple[PlannedBatch, list[int] | None]
NO_BATCH = (
    'The train loader yields no batch. Check that the dataset is not empty, and with '
    'drop_last=True that it holds a whole batch.'
)


class Fetcher:
    """One set of workers, for one pass at a time. It is the batch sampler of its ``DataLoader``."""

    def __init__(self, dataset: FetchedDataset, collate_fn: Callable[..., object], **options: Any):
        self._dataset = dataset
        self._source = _Source()
        # With none, each pass would draw from torch's global generator.
        self._generator = torch.Generator()
        options['generator'] = options.get('generator') or self._generator
        collate = partial(_collate, collate_fn)
        self._loader = DataLoader(
            dataset, batch_sampler=self._source, collate_fn=collate, **options
        )
        shield_workers(self._loader)

    def fetch(
        self, plan: BatchPlan, epoch: int, start: int, endless: bool = False
    ) -> Iterator[tuple[BatchInfo, Any]]:
        """The batches from a step to the end of its epoch, or on through all later epochs."""
        sent: deque[BatchInfo] = deque()
        self._source.batches = _requests(
            plan, epoch, start, endless, sent, self._dataset.reads_recent
        )
        self._generator.manual_seed(make_key(plan.seed, 'workers', plan.rank, epoch))
        loaded = iter(self._loader)
        while True:
            with nullcontext() if self._loader.num_workers else preserve_rng_state():
                result = next(loaded, None)
            if result is None:
                return
            yield replace(sent.popleft(), **result[0]), result[1]


class _Source:
    """Gives the same iterator at each ``iter()``, which a loader with workers calls twice."""

    batches: Iterator[Request]

    def __iter__(self) -> Iterator[Any]:
        return self.batches


def _requests(
    plan: BatchPlan,
    first: int,
    start: int,
    endless: bool,
    sent: deque[BatchInfo],
    reads_recent: bool,
) -> Iterator[Request]:
    seed, rank, steps = plan.seed, plan.rank, plan.steps
    recent: deque[PlannedBatch] = deque(maxlen=reads_recent and recent_steps(plan.batch_size))
    for epoch in count(first) if endless else [first]:
        step, earliest = None, max(start - (recent.maxlen or 0), 0)
        for step, batch in enumerate(plan.batches(epoch, earliest), earliest):
            if step >= start:
                own = Step(seed, epoch, step, epoch * steps + step, rank, batch.scale)
                sent.append(BatchInfo(own, batch))
                yield batch, list(chain(*recent)) if reads_recent else None
            recent.append(batch)
        if step is None and not start:
            raise InputError(NO_BATCH)
        start = 0
        recent.clear()


def _collate(collate_fn: Callable[..., object], loaded: tuple[Report, PlannedBatch]) -> object:
    return loaded[0], collate_fn(loaded[1])
