"""What all our samplers share: ranks, the position, its saving, and batches for the loops."""

from abc import ABC, abstractmethod
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import numpy as np
from torch.utils.data import Sampler

from mmbatch.errors import InputError
from mmbatch.plan.batches import PLAN_VERSION
from mmbatch.plan.blocks import Block, step_keys
from mmbatch.plan.hashing import extend_keys
from mmbatch.samplers.cursor import Cursor
from mmbatch.samplers.planned_batch import PlannedBatch
from mmbatch.samplers.state import check_version, plan_changes

MAX_GLOBAL_BATCH = 2**24


class PlanSampler(Sampler[Any], ABC):
    """A front on the plan.

    Attributes:
        steps: The batches in an epoch.
    """

    dataset: Any
    rank: int
    world_size: int
    seed: int
    steps: int
    cursor: Cursor

    @property
    def epoch(self) -> int:
        return self.cursor.epoch

    def set_epoch(self, epoch: int) -> None:
        """Make the next pass ``epoch``. A position just loaded for that epoch is kept."""
        self.cursor.set_epoch(epoch)

    @property
    def seeds(self) -> list[int]:
        """Every seed on which the batches depend."""
        return [self.seed]

    def set_seeds(self, seeds: Sequence[int]) -> None:
        self.seed = seeds[0]

    def state_dict(self) -> dict[str, Any]:
        """The position of the next item, as plain values. It is the same on all ranks."""
        epoch, step, offset = self.cursor.position()
        return {
            'version': PLAN_VERSION,
            'seeds': self.seeds,
            'epoch': epoch,
            'step': step,
            'offset': offset,
            'fingerprint': self.fingerprint(),
        }

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        """Take the stored seed, and make the next pass go on from the stored position."""
        check_version(state)
        if changes := plan_changes(state['fingerprint'], self.fingerprint()):
            raise InputError(
                f'The sampler differs from the one whose state this is:\n{changes}\n'
                f'To start the new plan from the next epoch, call set_epoch({state["epoch"] + 1}) '
                'in place of load_state_dict.'
            )
        self.set_seeds(state['seeds'])
        self.cursor.move(state['epoch'], state['step'], state['offset'])

    def batches(self, epoch: int, start: int = 0) -> Iterator[PlannedBatch]:
        """This rank's batches from step ``start`` of ``epoch``. The position doesn't move."""
        for chunk in self._batch_chunks(epoch, start):
            yield from chunk

    @abstractmethod
    def fingerprint(self) -> dict[str, Any]:
        """Plain values, one of which changes whenever the global batches of a seed would."""

    @abstractmethod
    def blocks(self, epoch: int, start: int = 0) -> Iterator[Block]:
        """As ``batches``, in arrays of many steps."""

    def shapes(self, block: Block) -> Sequence[tuple[int, int] | None]:
        """The planned (width, height) of each of the block's batches."""
        return [None] * len(block.sizes)

    def _batch_chunks(self, epoch: int, start: int) -> Iterator[list[PlannedBatch]]:
        for block in self.blocks(epoch, start):
            shared = step_keys(self.seed, epoch, block.first + np.arange(len(block.sizes)))
            own = extend_keys(shared, np.array([-2 - self.rank]))
            indices, chunk, begin = block.indices.tolist(), [], 0
            columns = np.cumsum(block.sizes).tolist(), shared.tolist(), own.tolist()
            for scale, end, step_key, key in zip(self.shapes(block), *columns, strict=True):
                batch = PlannedBatch(indices[begin:end])
                batch.scale, batch.epoch, batch.places = scale, epoch, block.places[begin:end]
                batch.step_key, batch.key, begin = step_key, key, end
                chunk.append(batch)
            yield chunk
