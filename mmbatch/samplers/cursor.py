"""Tracks a sampler's position in its plan.

A pass is one ``for`` loop over a sampler or a loader. Not every pass is training: users also run
one to compute the mean of the data or to measure accuracy. The cursor tells them apart by
``set_epoch``. Once that is in use, only the first pass after each call moves the saved position.
A peek, ``next(iter(loader))``, is a pass that is dropped after one batch. It moves nothing.
"""

from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, field
from itertools import chain
from operator import length_hint
from typing import TypeVar

from mmbatch.errors import InputError, check_int

MAX_EPOCH = 10**7
#: How many peeks in a row return the same batch.
_MAX_PEEKS = 10
#: After this many passes without ``set_epoch``, they are probably training after all.
_MAX_EXTRA_PASSES = 3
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
        is_training: Whether this is the first pass after a call of ``set_epoch``.
    """

    start: Position
    step_size: int
    epoch: int
    produced: int
    chunk: Iterator[object] = field(default_factory=lambda: iter(()))
    finished: bool = False
    is_training: bool = False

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
        #: After a seek or a load, where ``set_epoch`` goes on. Other epochs begin at step 0.
        self._resume_points: dict[int, Position] = {0: self.next}
        #: Whether the user has read a position that passes moved before the first ``set_epoch``.
        self._moved_position_was_read = False
        self._peeks = 0

    @property
    def epoch(self) -> int:
        return self.next[0] if self.current is None else self.current.epoch

    def position(self) -> Position:
        """Return the position of the next item."""
        return self.next if self.current is None else self.current.position()

    def saved_position(self) -> Position:
        """Return the position from which training goes on."""
        return self.position() if self.training_pass is None else self.training_pass.position()

    def position_for_user(self) -> Position:
        """Return ``saved_position`` to a user, who may choose the epochs to train by it."""
        saved = self.saved_position()
        if (passes := self.position()[0] - saved[0]) >= _MAX_EXTRA_PASSES and not saved[1]:
            raise InputError(
                f"The loader's position doesn't count its last {passes} passes, because set_epoch "
                'was not called before them. Call set_epoch before every epoch, or never.'
            )
        if not self._uses_set_epoch and saved[0] > min(self._resume_points):
            self._moved_position_was_read = True
        return saved

    def move(self, epoch: int, step: int = 0, offset: int = 0) -> None:
        self.next = check_int('epoch', epoch, 0, MAX_EPOCH), step, offset
        self.current = self.training_pass = None
        self._resume_points = {epoch: self.next}
        self._moved_position_was_read, self._peeks = False, 0

    def restore(self, saved: Position, latest: Position | None) -> None:
        """Go on from a stored position. ``latest`` is that of an extra pass, if there was one."""
        self.move(*saved)
        self._uses_set_epoch = False
        if latest is None:
            return
        self.next, self.training_pass = latest, Pass(saved, 1, saved[0], saved[1])
        if saved[1] == 0:
            # A trainer that repeats this loader beside a longer one is still in the epoch before.
            self._resume_points[saved[0] - 1] = latest

    def set_epoch(self, epoch: int) -> None:
        if self._moved_position_was_read and self.training_pass is None:
            first, step, _ = self._resume_points[min(self._resume_points)]
            if first < epoch <= self.position()[0]:
                raise InputError(
                    f'Training would begin at epoch {epoch} and skip the epochs from {first}, '
                    'because an earlier pass over the loader moved its position. Call '
                    f'loader.seek({first}, {step}) after that pass. If that pass was training, '
                    f'call set_epoch({first}) before it.'
                )
        if epoch not in self._resume_points:
            self.move(epoch)
        self.next, self.current = self._resume_points[epoch], None
        if self.next[0] == epoch:
            self.training_pass = None
        self._uses_set_epoch, self._moved_position_was_read, self._peeks = True, False, 0

    def begin(self, step_size: int = 1) -> Pass:
        """Begin a pass at ``next``."""
        epoch, step, _ = self.next
        begun = Pass(self.next, step_size, epoch, 0)
        begun.is_training = self._uses_set_epoch and self.training_pass is None
        self.advance(begun, epoch, step)
        return begun

    def end(self, ended: Pass, outer: Pass | None, steps: int) -> None:
        """End a loader's pass, whether it is finished or was dropped.

        Args:
            outer: An earlier pass that is still open.
            steps: The number of steps in an epoch.
        """
        if self.current is not ended:
            return
        epoch, step, _ = ended.start
        if outer is not None and outer.is_training and outer.epoch == epoch:
            self.training_pass = outer  # Validation on the same loader has called set_epoch.
        if ended.finished:
            self.current, self._moved_position_was_read = None, False
            if step >= steps and self.training_pass is None:
                self.move(epoch + 1)  # The pass was empty, so set_epoch has no skip to report.
        elif outer is not None:
            self.current = outer
        if ended.finished or ended.produced > step + 1:
            self._peeks = 0
            return
        self.next, self._peeks = ended.start, self._peeks + (outer is None)
        if self.training_pass is ended:
            self.training_pass, self._resume_points = None, {epoch: ended.start}
        # A single peek may also be a loop that stopped after one step, and is about to save. So
        # the position counts its batch until another pass begins.
        if outer is None and self._peeks > 1:
            self.current = None
        if self._peeks >= _MAX_PEEKS:
            # The caller takes every batch by a peek, and must not get the same one for ever.
            self.next = (epoch, step + 1, 0) if step + 1 < steps else (epoch + 1, 0, 0)

    def advance(self, active: Pass, epoch: int, step: int) -> None:
        """Record that a pass has yielded everything before ``step`` of ``epoch``."""
        active.epoch, active.produced = epoch, step * active.step_size
        self.current, self.next = active, (epoch + 1, 0, 0)
        if active.is_training:
            self.training_pass, self._resume_points = active, {epoch: (epoch, 0, 0)}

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
