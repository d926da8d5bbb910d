"""Where a sampler is: its epoch, and how far the current pass has come."""

from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, field
from itertools import chain
from operator import length_hint
from typing import Any

from mmbatch.errors import check_int

MAX_EPOCH = 10**7


@dataclass
class _Pass:
    step_size: int
    handed_over: int
    chunk: Iterator[Any] = field(default_factory=lambda: iter(()))
    finished: bool = False


class Cursor:
    """A pass begins at its first item, since a loader with workers calls ``iter()`` twice."""

    def __init__(self) -> None:
        self.move(0)

    def move(self, epoch: int, step: int = 0, offset: int = 0) -> None:
        """Make the next pass begin ``offset`` items into a step."""
        self.epoch = check_int('epoch', epoch, 0, MAX_EPOCH)
        self._start = (step, offset)
        self._pass: _Pass | None = None

    def set_epoch(self, epoch: int) -> None:
        if self._pass is not None or epoch != self.epoch:
            self.move(epoch)

    def position(self) -> tuple[int, int, int]:
        """The arguments of ``move`` that lead to the next item."""
        if (current := self._pass) is None:
            return (self.epoch, *self._start)
        if current.finished:
            return self.epoch + 1, 0, 0
        # Asking the list iterator what it has left costs nothing for each item.
        yielded = current.handed_over - length_hint(current.chunk)
        return (self.epoch, *divmod(yielded, current.step_size))

    def walk(
        self, chunks: Callable[[int, int], Iterable[list[Any]]], step_size: int
    ) -> Iterator[Any]:
        """A pass over the lists of ``chunks(epoch, step)``, with ``step_size`` items to a step."""
        return chain.from_iterable(self._chunks(chunks, step_size))

    def _chunks(
        self, chunks: Callable[[int, int], Iterable[list[Any]]], step_size: int
    ) -> Iterator[Iterator[Any]]:
        if self._pass is not None:
            self.move(self.epoch + 1)
        step, offset = self._start
        current = self._pass = _Pass(step_size, step * step_size)
        for items in chunks(self.epoch, step):
            current.handed_over += len(items)
            current.chunk = iter(items[offset:] if offset else items)
            offset = 0
            yield current.chunk
        current.finished = True
