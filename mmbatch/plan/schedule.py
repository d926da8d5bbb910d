"""Values that change at given epochs."""

from bisect import bisect_right
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Generic, TypeVar

import numpy as np

from mmbatch.errors import InputError, check_int

T = TypeVar('T')


@dataclass(frozen=True)
class Schedule(Generic[T]):
    """A value for each epoch. ``values[i]`` applies from ``epochs[i]`` on. ``epochs[0]`` is 0."""

    epochs: tuple[int, ...]
    values: tuple[T, ...]

    def stage(self, epoch: int) -> int:
        """Return the position of the value that applies at ``epoch``."""
        return bisect_right(self.epochs, epoch) - 1

    def stages(self, epochs: np.ndarray) -> np.ndarray:
        """Return ``stage`` for each of ``epochs``."""
        return np.searchsorted(self.epochs, epochs, side='right') - 1

    def at(self, epoch: int) -> T:
        """Return the value that applies at ``epoch``."""
        return self.values[self.stage(epoch)]


def parse_schedule(name: str, given: object, parse: Callable[[object], T]) -> Schedule[T]:
    """Read one value or ``{epoch: value}``. ``parse`` checks and converts each value."""
    if not isinstance(given, Mapping):
        return Schedule((0,), (parse(given),))
    values: dict[int, T] = {}
    for key, value in given.items():
        number = int(key) if isinstance(key, str) and key.strip().isdecimal() else key
        epoch = check_int(f'An epoch in the schedule of {name}', number, 0, 2**31)
        if epoch in values:
            raise InputError(f'The schedule of {name} gives epoch {epoch} twice: {dict(given)}.')
        values[epoch] = parse(value)
    if 0 not in values:
        raise InputError(
            f'The schedule of {name} must start at epoch 0, but its epochs are {sorted(values)}. '
            'Add a value for 0.'
        )
    epochs = tuple(sorted(values))
    return Schedule(epochs, tuple(values[epoch] for epoch in epochs))
