"""The batch sampler that the train loops put into their loader."""

from collections import deque
from collections.abc import Iterator, Sequence
from itertools import count, islice
from typing import Any

from torch.utils.data import BatchSampler

from mmbatch.errors import InputError
from mmbatch.plan.hashing import make_key
from mmbatch.samplers.batch_plan import PlanSampler
from mmbatch.samplers.planned_batch import PlannedBatch
from mmbatch.samplers.state import RANKS, deals_out

#: A batch that the loader has been given, and its step in its epoch.
Sent = deque[tuple[int, PlannedBatch]]
NO_BATCH = (
    'The train loader yields no batch. Check that the dataset is not empty, and with '
    'drop_last=True that it holds a whole batch.'
)


def keeps_order(batch_sampler: Any) -> bool:
    """Whether it is torch's or torchdata's, which only cut the sampler's order into batches."""
    kind = type(batch_sampler)
    return issubclass(kind, BatchSampler) and kind.__module__.startswith('torch')


class ForeignBatches:
    """Gives the batches of a sampler that isn't ours a place and a seed, keeping their order."""

    def __init__(self, batch_sampler: Any, seed: int, rank: int, world_size: int) -> None:
        self.batch_sampler = batch_sampler
        self.sampler = getattr(batch_sampler, 'sampler', batch_sampler)
        self.seed = getattr(self.sampler, 'seed', seed)
        self.rank = rank
        self.world_size = world_size

    @property
    def steps(self) -> int:
        return len(self.batch_sampler)

    @property
    def seeds(self) -> list[int]:
        return [self.seed]

    def set_seeds(self, seeds: Sequence[int]) -> None:
        self.seed = seeds[-1]
        if hasattr(self.sampler, 'seed'):
            self.sampler.seed = self.seed

    def fingerprint(self) -> dict[str, Any]:
        batch_size = getattr(self.batch_sampler, 'batch_size', None)
        splits_alike = deals_out(self.sampler) and keeps_order(self.batch_sampler)
        return {
            RANKS: None if splits_alike else self.world_size,
            'sampler': type(self.sampler).__name__,
            'batch sampler': type(self.batch_sampler).__name__,
            'shuffle': getattr(self.sampler, 'shuffle', None),
            'global batch size': batch_size and batch_size * self.world_size,
            'steps in an epoch': self.steps,
        }

    def batches(self, epoch: int, start: int = 0) -> Iterator[PlannedBatch]:
        for owner in (self.sampler, self.batch_sampler):
            if hasattr(owner, 'set_epoch'):
                owner.set_epoch(epoch)
        for step, indices in islice(enumerate(self.batch_sampler), start, None):
            batch = PlannedBatch(indices)
            batch.scale, batch.epoch = None, epoch
            batch.step_key = make_key(self.seed, 'step', epoch, step)
            batch.key = make_key(batch.step_key, self.rank)
            batch.places = range(self.rank, len(batch) * self.world_size, self.world_size)
            yield batch


class Feed:
    """Starts at any step. Other attributes are those of the batch sampler that it replaces."""

    def __init__(self, plan: PlanSampler | ForeignBatches, replaced: Any) -> None:
        self.plan = plan
        self.epoch = 0
        self._replaced = replaced
        self._request: tuple[int, bool, Sent] | None = None

    def request(self, epoch: int, start: int, endless: bool) -> Sent:
        """Set up the next pass. It adds each batch to the result, as the loader may run ahead.

        A pass that wasn't requested, such as a hook's, is the whole of the current epoch.
        """
        sent: Sent = deque()
        self.epoch, self._request = epoch, (start, endless, sent)
        return sent

    def __len__(self) -> int:
        return self.plan.steps

    def __iter__(self) -> Iterator[PlannedBatch]:
        start, endless, sent = self._request or (0, False, deque(maxlen=0))
        self._request = None
        for epoch in count(self.epoch) if endless else [self.epoch]:
            step = None
            for step, batch in enumerate(self.plan.batches(epoch, start), start):
                sent.append((step, batch))
                yield batch
            if step is None and not start:
                raise InputError(NO_BATCH)
            start = 0

    def __getattr__(self, name: str) -> Any:
        if name.startswith('_'):
            raise AttributeError(name)
        return getattr(self._replaced, name)
