"""The one position in a plan: its epoch, and how far the current pass has come."""

from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, field
from itertools import chain
from operator import length_hint
from typing import TypeVar

from mmbatch.errors import check_int

MAX_EPOCH = 10**7
T = TypeVar('T')
#: An epoch, a step in it, and a number of items into that step.
Position = tuple[int, int, int]


@dataclass
class Pass:
    """``handed_over`` counts items from the epoch's start, those left in ``chunk`` included."""

    start: Position
    step_size: int
    epoch: int
    handed_over: int
    chunk: Iterator[object] = field(default_factory=lambda: iter(()))
    finished: bool = False


class Cursor:
    """A pass begins at its first item, since a loader with workers calls ``iter()`` twice.

    Attributes:
        current: The pass that gave the latest item. None if the cursor has been moved since.
        next: Where the next pass begins.
    """

    def __init__(self) -> None:
        self.current: Pass | None = None
        self.next: Position = (0, 0, 0)

    @property
    def epoch(self) -> int:
        return self.next[0] if self.current is None else self.current.epoch

    def move(self, epoch: int, step: int = 0, offset: int = 0) -> None:
        self.current, self.next = None, (check_int('epoch', epoch, 0, MAX_EPOCH), step, offset)

    def set_epoch(self, epoch: int) -> None:
        if epoch != self.next[0]:
            self.move(epoch)
        self.current = None

    def position(self) -> Position:
        """The position of the next item."""
        if (current := self.current) is None:
            return self.next
        if current.finished:
            return current.epoch + 1, 0, 0
        # The list's iterator knows how many items it has left, so no item need be counted.
        yielded = current.handed_over - length_hint(current.chunk)
        return (current.epoch, *divmod(yielded, current.step_size))

    def begin(self, step_size: int = 1) -> Pass:
        epoch, step, _ = self.next
        begun = Pass(self.next, step_size, epoch, 0)
        self.reach(begun, epoch, step)
        return begun

    def reach(self, own: Pass, epoch: int, step: int) -> None:
        """Note that the pass ``own`` has given all that comes before ``step`` of ``epoch``."""
        own.epoch, own.handed_over = epoch, step * own.step_size
        self.current, self.next = own, (epoch + 1, 0, 0)

    def walk(self, chunks: Callable[[int, int], Iterable[list[T]]], step_size: int) -> Iterator[T]:
        """A pass over the lists of ``chunks(epoch, step)``, with ``step_size`` items to a step."""
        return chain.from_iterable(self._chunks(chunks, step_size))

    def _chunks(
        self, chunks: Callable[[int, int], Iterable[list[T]]], step_size: int
    ) -> Iterator[Iterator[T]]:
        own = self.begin(step_size)
        epoch, step, offset = own.start
        for items in chunks(epoch, step):
            own.handed_over += len(items)
            own.chunk = chunk = iter(items[offset:] if offset else items)
            offset = 0
            yield chunk
        own.finished = True
