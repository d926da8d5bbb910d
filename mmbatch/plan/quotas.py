"""Computes how many samples each source gives to each global batch."""

from collections.abc import Sequence

import numpy as np

from mmbatch.plan.hashing import make_key
from mmbatch.plan.rounding import Rounding
from mmbatch.plan.scale_schedule import ScaleSchedule
from mmbatch.plan.schedule import Schedule


class Quotas:
    """Divides each step's draws among the sources.

    Each batch size has its own ``Rounding``. A source's total so far then depends only on how often
    each size has been used, and not on their order. In the methods, ``scale_counts`` is the number
    of steps that each scale has had so far.

    Args:
        weights: The sources' weights, by epoch.
        draws: The number of distinct draws in a global batch, for each scale.
        single_source: Give each step to one source, instead of dividing its samples.
    """

    def __init__(
        self,
        weights: Schedule[tuple[float, ...]],
        draws: Sequence[int],
        single_source: bool,
        schedule: ScaleSchedule,
        seed: int,
    ) -> None:
        self._weights = weights
        self._single_source = single_source
        self._schedule = schedule
        self._seed = seed
        self._sizes = sorted(set(draws))
        self._has_size = np.equal.outer(draws, self._sizes)
        self._roundings: dict[tuple[int, int], Rounding] = {}
        self._carried = [np.zeros(len(weights.values[0]), np.int64)]

    def counts(self, epoch: int, scales: np.ndarray, scale_counts: np.ndarray) -> np.ndarray:
        """Return the quotas, (steps, sources), of consecutive steps that have these ``scales``."""
        stage = self._weights.stage(epoch)
        counts = np.empty((len(scales), len(self._carried[0])), np.int64)
        for size, has_size in zip(self._sizes, self._has_size.T, strict=True):
            steps = np.flatnonzero(has_size[scales])
            rounds = np.arange(len(steps)) + scale_counts[has_size].sum()
            counts[steps] = self._rounding(stage, size).counts(rounds) * self._unit(size)
        return counts

    def drawn(self, epoch: int, scale_counts: np.ndarray) -> np.ndarray:
        """Return each source's number of draws before a step of ``epoch``."""
        return self._drawn(self._weights.stage(epoch), scale_counts[None])[0]

    def drawn_before_epochs(self, epochs: np.ndarray) -> np.ndarray:
        """Return the number of draws before each of ``epochs``, as (len(epochs), sources)."""
        stages = self._weights.stages(epochs)
        scale_counts = self._schedule.before_epochs(epochs)
        drawn = np.empty((len(epochs), len(self._carried[0])), np.int64)
        for stage in np.unique(stages).tolist():
            drawn[stages == stage] = self._drawn(stage, scale_counts[stages == stage])
        return drawn

    def _drawn(self, stage: int, scale_counts: np.ndarray) -> np.ndarray:
        # A stage's totals count from step 0, as if its weights had always applied. ``_carried``
        # corrects them by the difference from what the earlier stages really drew.
        while (new := len(self._carried)) <= stage:
            start = self._schedule.before_epochs(np.array([self._weights.epochs[new]]))
            change = self._totals(new - 1, start) - self._totals(new, start)
            self._carried.append(self._carried[-1] + change[0])
        return self._carried[stage] + self._totals(stage, scale_counts)

    def _totals(self, stage: int, scale_counts: np.ndarray) -> np.ndarray:
        totals = [
            self._rounding(stage, size).totals(rounds) * self._unit(size)
            for size, rounds in zip(self._sizes, (scale_counts @ self._has_size).T, strict=True)
        ]
        return np.sum(totals, axis=0)

    def _unit(self, size: int) -> int:
        return size if self._single_source else 1

    def _rounding(self, stage: int, size: int) -> Rounding:
        if (stage, size) not in self._roundings:
            key = make_key(self._seed, 'quotas', size)
            total = size // self._unit(size)
            self._roundings[stage, size] = Rounding(self._weights.values[stage], total, key)
        return self._roundings[stage, size]
