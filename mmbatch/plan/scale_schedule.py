"""Decides each step's scale, and counts how often each scale was used before any step."""

import numpy as np

from mmbatch.plan.hashing import extend_keys, make_key
from mmbatch.plan.permutation import shuffled_rows
from mmbatch.plan.schedule import Schedule


class ScaleSchedule:
    """Orders the scales in an epoch of ``steps`` steps, as shuffled rounds of the scales in use.

    The steps after the last whole round go to different scales in each epoch, by rotation. All
    scales are therefore used equally often, both within an epoch and over the run.

    Args:
        count: The number of scales.
        in_use: The positions of the scales that each epoch uses. None means all of them.
    """

    def __init__(
        self,
        steps: int,
        count: int = 1,
        in_use: Schedule[tuple[int, ...]] | None = None,
        seed: int = 0,
    ) -> None:
        self.steps = steps
        self.count = count
        self.seed = seed
        in_use = in_use or Schedule((0,), (tuple(range(count)),))
        rotations = (
            np.array(sorted(scales, key=lambda scale: make_key(seed, 'rotation', scale)))
            for scales in in_use.values
        )
        self._rotations = Schedule(in_use.epochs, tuple(rotations))

    def scales(self, epoch: int, first: int, stop: int) -> np.ndarray:
        """Return the scale of each step from ``first`` up to ``stop``."""
        rotation = self._rotations.at(epoch)
        size = len(rotation)
        if size == 1:
            return np.full(stop - first, rotation[0])
        whole_rounds, spare = divmod(self.steps, size)
        rounds = np.arange(first // size, -(-stop // size))
        order = shuffled_rows(extend_keys(make_key(self.seed, 'scales', epoch), rounds), size)
        if len(rounds) and rounds[-1] == whole_rounds:
            last = order[-1]
            begin = self._rotations.epochs[self._rotations.stage(epoch)]
            last[:spare] = (last[last < spare] + (epoch - begin) * spare) % size
        return rotation[order.ravel()[first % size :][: stop - first]]

    def before_epochs(self, epochs: np.ndarray) -> np.ndarray:
        """Count each scale's steps before each of ``epochs``, as (len(epochs), count)."""
        counts = np.zeros((len(epochs), self.count), np.int64)
        begins, rotations = self._rotations.epochs, self._rotations.values
        for begin, end, rotation in zip(begins, (*begins[1:], None), rotations, strict=True):
            steps = (np.clip(epochs, begin, end) - begin)[:, None] * self.steps
            size = len(rotation)
            counts[:, rotation] += (steps + np.arange(size - 1, -1, -1)) // size
        return counts

    def before_step(self, epoch: int, step: int) -> np.ndarray:
        """Count each scale's steps before a step, earlier epochs included, as (count,)."""
        counts = self.before_epochs(np.array([epoch]))[0]
        rotation = self._rotations.at(epoch)
        rounds, rest = divmod(step, len(rotation))
        counts[rotation] += rounds
        return counts + np.bincount(self.scales(epoch, step - rest, step), minlength=self.count)
