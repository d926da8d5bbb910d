"""Which scale each step uses, and how often each has been used before any step."""

import numpy as np

from mmbatch.plan.hashing import extend_keys, make_key
from mmbatch.plan.permutation import shuffled_rows
from mmbatch.plan.schedule import Schedule


class ScaleSchedule:
    """An epoch of ``steps`` steps is shuffled rounds of the scales in use.

    Steps left over after the last whole round go to the scales by rotation from epoch to epoch,
    so that the turns are even both in an epoch and over the run.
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
        """The scale of each step from ``first`` up to ``stop``."""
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
        """Each scale's steps before each of ``epochs``: (len(epochs), count)."""
        taken = np.zeros((len(epochs), self.count), np.int64)
        begins, rotations = self._rotations.epochs, self._rotations.values
        for begin, end, rotation in zip(begins, (*begins[1:], None), rotations, strict=True):
            steps = (np.clip(epochs, begin, end) - begin)[:, None] * self.steps
            size = len(rotation)
            taken[:, rotation] += (steps + np.arange(size - 1, -1, -1)) // size
        return taken

    def before_step(self, epoch: int, step: int) -> np.ndarray:
        """Each scale's steps before a step, earlier epochs included: (count,)."""
        taken = self.before_epochs(np.array([epoch]))[0]
        rotation = self._rotations.at(epoch)
        rounds, rest = divmod(step, len(rotation))
        taken[rotation] += rounds
        return taken + np.bincount(self.scales(epoch, step - rest, step), minlength=self.count)
