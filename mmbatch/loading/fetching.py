"""Loads planned batches through torch's ``DataLoader``."""

from collections import deque
from collections.abc import Callable, Iterator
from contextlib import nullcontext
from functools import cached_property
from itertools import chain, count, islice
from typing import Any

import torch
from mmengine.dataset import worker_init_fn
from torch.utils.data import DataLoader

from mmbatch.context import BatchInfo, Step
from mmbatch.errors import InputError
from mmbatch.loading.generators import find_generators
from mmbatch.loading.planned_dataset import Loaded, PlannedDataset, Request
from mmbatch.loading.seeding import preserve_rng_state, seeded
from mmbatch.loading.workers import shield_workers
from mmbatch.plan.hashing import make_key
from mmbatch.samplers.batch_plan import BatchPlan, PlannedBatch
from mmbatch.samplers.recent import may_hold_out, recent_steps
from mmbatch.storage import read_ahead
from mmbatch.storage.image_cache import inherited_by_workers

NO_BATCH = (
    'The train loader yields no batch. Check that the dataset is not empty, and with '
    'drop_last=True that it holds a whole batch.'
)
_pass_numbers = count()


class Fetcher:
    """A ``DataLoader`` with its workers, which serves one pass at a time."""

    def __init__(self, dataset: PlannedDataset, collate_fn: Callable[..., object], **options: Any):
        self._dataset = dataset
        self._batch_sampler = _Requests()
        # Without a generator, each pass would draw from torch's global one.
        self._generator = torch.Generator()
        options['generator'] = options.get('generator') or self._generator
        collate: Callable[..., object] = _Collate(collate_fn)
        self._loader = DataLoader(
            dataset, batch_sampler=self._batch_sampler, collate_fn=collate, **options
        )
        init = self._loader.worker_init_fn
        self._only_seeds_workers = getattr(init, 'func', init) in (None, worker_init_fn)
        shield_workers(self._loader)

    def fetch(
        self, plan: BatchPlan, epoch: int, start: int, endless: bool = False
    ) -> Iterator[tuple[BatchInfo, Any]]:
        """Yield the batches from step ``start`` to the end of the epoch, or of all later epochs."""
        sent: deque[BatchInfo] = deque()
        reads_recent, workers = self._dataset.reads_recent, self._loader.num_workers
        # An unknown sampler may depend on the steps before, so it is not asked any earlier.
        stride, number = 0 if may_hold_out(plan) else workers or 1, next(_pass_numbers)
        requests = _requests(plan, epoch, start, endless, sent, reads_recent, stride)
        self._batch_sampler.requests = (one._replace(pass_number=number) for one in requests)
        self._generator.manual_seed(make_key(plan.seed, 'workers', plan.rank, epoch))
        if workers and self._only_seeds_workers:  # Other code could change a worker's dataset.
            self._dataset.warm_up(epoch)
        with inherited_by_workers(self._dataset._cache):
            results = iter(self._loader)
        try:
            while True:
                with nullcontext() if workers else preserve_rng_state():
                    result = next(results, None)
                if result is None:
                    return
                info = sent.popleft()
                data, info.needs_resize, damaged = result
                info.damaged = tuple(damaged)  # Pinning memory turns a tuple into a list.
                yield info, data
        finally:
            self._dataset.end_pass(number)


class _Requests:
    """A batch sampler that returns one iterator, as a loader with workers calls ``iter`` twice."""

    requests: Iterator[Request]

    def __iter__(self) -> Iterator[Any]:
        return self.requests


def _requests(
    plan: BatchPlan,
    first_epoch: int,
    start: int,
    endless: bool,
    sent: deque[BatchInfo],
    reads_recent: bool,
    stride: int,
) -> Iterator[Request]:
    """Yield a request for each batch, and append the batch's ``BatchInfo`` to ``sent``.

    Args:
        stride: The number of steps from one of a worker's batches to its next. With 0, a request
            tells nothing of later batches.
    """
    seed, rank, steps = plan.seed, plan.rank, plan.steps
    recent: deque[PlannedBatch] = deque(maxlen=reads_recent and recent_steps(plan.batch_size))
    for epoch in count(first_epoch) if endless else [first_epoch]:
        step, earliest = None, max(start - (recent.maxlen or 0), 0)
        batches = _with_later_indices(plan.batches(epoch, earliest), stride)
        for step, (batch, ahead) in enumerate(batches, earliest):
            if step >= start:
                iteration = epoch * steps + step
                sent.append(BatchInfo(Step(seed, epoch, step, iteration, rank, batch.scale), batch))
                yield Request(batch, list(chain(*recent)) if reads_recent else None, ahead)
            recent.append(batch)
        if step is None and not start:
            raise InputError(NO_BATCH)
        start = 0
        recent.clear()


def _with_later_indices(
    batches: Iterator[PlannedBatch], stride: int
) -> Iterator[tuple[PlannedBatch, list[int]]]:
    """Yield each batch with its worker's next indices, enough to keep all its threads busy."""
    window = deque(islice(batches, 1))
    while window:
        batch = window.popleft()
        length = stride * -(-read_ahead.THREADS // max(len(batch), 1))
        window.extend(islice(batches, max(length - len(window), 0)))
        yield batch, list(chain(*islice(window, stride - 1, None, stride))) if stride else []
        window.extend(islice(batches, not window))


class _Collate:
    """Calls the user's ``collate_fn``, and seeds the generators that it holds for each batch."""

    def __init__(self, collate_fn: Callable[..., object]) -> None:
        self._collate_fn = collate_fn

    @cached_property
    def _generators(self) -> list[Any]:
        """They are found at the first batch, because a spawned worker has its own."""
        return find_generators(self._collate_fn)

    def __call__(self, loaded: Loaded) -> tuple[object, ...]:
        with seeded(self._generators, make_key(loaded.samples.key, 'collate')):
            return self._collate_fn(loaded.samples), loaded.needs_resize, loaded.damaged
