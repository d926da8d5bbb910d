"""Tracks a sampler's position in its plan.

A pass is one ``for`` loop over a sampler or a loader. Not every pass is training: users also run
one to compute the mean of the data or to measure accuracy. The cursor tells them apart by
``set_epoch``. Once that is in use, only the first pass after each call moves the saved position.
"""

from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import dataclass, field
from itertools import chain
from operator import length_hint
from typing import TypeVar

from mmbatch.errors import InputError, check_int

MAX_EPOCH = 10**7
T = TypeVar('T')
#: An epoch, a step in that epoch, and a number of items into that step.
Position = tuple[int, int, int]


@dataclass(eq=False)
class Pass:
    """One pass over the plan.

    Attributes:
        step_size: The number of items in a step: the batch size for indices, and 1 for batches.
        produced: The number of items from the epoch's start to the end of ``chunk``.
        chunk: The items that are ready but have not been yielded yet.
    """

    start: Position
    step_size: int
    epoch: int
    produced: int
    chunk: Iterator[object] = field(default_factory=lambda: iter(()))
    finished: bool = False

    def position(self) -> Position:
        if self.finished:
            return self.epoch + 1, 0, 0
        # A list's iterator knows how many items it has left, so no item has to be counted.
        return (self.epoch, *divmod(self.produced - length_hint(self.chunk), self.step_size))


class Cursor:
    """The position in a plan.

    A pass begins at its first item and not at ``iter()``, which a loader with workers calls twice.

    Attributes:
        current: The pass that gave the latest item, or None if the cursor has been moved since.
        next: Where the next pass begins.
        training_pass: The first pass since ``set_epoch``. The saved position follows it.
    """

    def __init__(self) -> None:
        self.current: Pass | None = None
        self.next: Position = (0, 0, 0)
        self.training_pass: Pass | None = None
        self._uses_set_epoch = False
        # After a state is loaded: for each epoch that set_epoch may be given, where to go on.
        self._restored: Mapping[int, Position] = {}
        # Where the passes before the first set_epoch began, and whether the user has since read
        # the position that they left.
        self._start: Position | None = None
        self._position_was_read = False

    @property
    def epoch(self) -> int:
        return self.next[0] if self.current is None else self.current.epoch

    def position(self) -> Position:
        """Return the position of the next item."""
        return self.next if self.current is None else self.current.position()

    def saved_position(self) -> Position:
        """Return the position from which training goes on."""
        return (self.training_pass or self).position()

    def read_position(self) -> Position:
        """Return ``saved_position`` to a user, who may choose the first epoch to train by it."""
        self._position_was_read = self._start is not None
        return self.saved_position()

    def move(self, epoch: int, step: int = 0, offset: int = 0) -> None:
        self.next = check_int('epoch', epoch, 0, MAX_EPOCH), step, offset
        self.current = self.training_pass = self._start = None
        self._restored = {}

    def restore(self, saved: Position, steps: int, latest: Position | None = None) -> None:
        """Go on from a stored position.

        Args:
            steps: The number of steps in an epoch.
            latest: Where the latest pass stood, if that was not the training pass.
        """
        self.move(*(latest or saved))
        epoch, step, offset = saved
        self._restored = {epoch: saved}
        if not (step or offset):
            # A trainer with a longer, second loader is still in the previous epoch. It has either
            # begun to repeat this loader, or it expects no more batches from it.
            self._restored = {epoch: saved, epoch - 1: latest or (epoch - 1, steps, 0)}
        if latest:
            self.training_pass = Pass(saved, 1, epoch, step)

    def set_epoch(self, epoch: int) -> None:
        if self._start is not None:
            first, step, _ = self._start
            if self._position_was_read and first < epoch <= self.position()[0]:
                raise InputError(
                    f'Training would begin at epoch {epoch} and skip the epochs from {first}, '
                    'because an earlier pass over the loader moved its position. Call '
                    f'loader.seek({first}, {step}) after that pass. If that pass was training, '
                    f'call set_epoch({first}) before it.'
                )
            self.next, self._start = self._start, None
        if epoch in self._restored:
            self.next = self._restored[epoch]
        elif epoch != self.next[0]:
            self.move(epoch)
        if epoch == self.next[0]:
            self.training_pass = None
        self.current, self._uses_set_epoch = None, True

    def begin(self, step_size: int = 1) -> Pass:
        """Begin a pass at ``next``."""
        epoch, step, _ = self.next
        begun = Pass(self.next, step_size, epoch, 0)
        if self._uses_set_epoch:
            self.training_pass, self._restored = self.training_pass or begun, {}
        else:
            self._start = self._start or self.next
        self.advance(begun, epoch, step)
        return begun

    def advance(self, active: Pass, epoch: int, step: int) -> None:
        """Record that a pass has yielded everything before ``step`` of ``epoch``."""
        active.epoch, active.produced = epoch, step * active.step_size
        self.current, self.next = active, (epoch + 1, 0, 0)

    def iterate(
        self, chunks: Callable[[int, int], Iterable[list[T]]], step_size: int
    ) -> Iterator[T]:
        """Return a pass over the items in the lists that ``chunks(epoch, step)`` yields."""

        def iterators() -> Iterator[Iterator[T]]:
            active = self.begin(step_size)
            epoch, step, offset = active.start
            for items in chunks(epoch, step):
                active.produced += len(items)
                active.chunk = chunk = iter(items[offset:] if offset else items)
                offset = 0
                yield chunk
            active.finished = True

        return chain.from_iterable(iterators())
