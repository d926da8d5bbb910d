"""Decides which scales each epoch uses, for the options ``progressive`` and ``grow``."""

from collections.abc import Sequence
from dataclasses import dataclass
from itertools import accumulate, pairwise

from mmbatch.errors import InputError, InputTypeError, check_number
from mmbatch.plan.scales import Scale
from mmbatch.plan.schedule import Schedule, parse_schedule


def heights_in_use(progressive: object, heights: Sequence[int]) -> Schedule[tuple[int, ...]]:
    """Turn ``{epoch: (low, high)}``, or None for no limit, into positions in ``heights``."""
    if progressive is None:
        return Schedule((0,), (tuple(range(len(heights))),))

    def select(limits: object) -> tuple[int, ...]:
        if not isinstance(limits, (list, tuple)) or len(limits) != 2:
            raise InputTypeError(
                f'progressive must be {{epoch: (low, high)}}, but holds {limits!r}.'
            )
        low, high = (check_number('A height in progressive', limit) for limit in limits)
        chosen = tuple(i for i, height in enumerate(heights) if low <= height <= high)
        if not chosen:
            raise InputError(
                f'progressive allows heights from {low:g} to {high:g}, but the heights are '
                f'{sorted(set(heights))}. Widen the range so that it holds one.'
            )
        return chosen

    return parse_schedule('progressive', progressive, select)


@dataclass(frozen=True)
class Growth:
    """A schedule that trains at one scale after another, each for whole epochs.

    It follows EfficientTrain++ (Wang et al. 2024).

    Attributes:
        in_use: The position in the list of scales that each stage uses, as a 1-tuple.
        costs: The number of pixels in a batch, at each scale.
    """

    in_use: Schedule[tuple[int, ...]]
    costs: Sequence[int]

    @classmethod
    def over(cls, epochs: int, shares: Sequence[float], costs: Sequence[int]) -> 'Growth':
        """Give each scale about its share of all pixels, and at least an epoch.

        With too few epochs for that, the smallest scales are left out.
        """
        lengths = [share / cost for share, cost in zip(shares, costs, strict=True)]
        ideal = [epochs * before / sum(lengths) for before in accumulate(lengths, initial=0)]
        begins, end = {}, epochs
        for scale in reversed(range(len(costs))):
            if end:
                end = max(min(max(round(ideal[scale]), scale), end - 1), 0)
                begins[end] = (scale,)
        return cls(Schedule(tuple(begins)[::-1], tuple(begins.values())[::-1]), costs)

    def pixels(self, steps: int, epoch_length: int) -> int:
        """Return the number of pixels in one rank's first ``steps`` batches of the run."""
        edges = [min(epoch * epoch_length, steps) for epoch in self.in_use.epochs]
        stages = zip(pairwise([*edges, steps]), self.in_use.values, strict=True)
        return sum((stop - first) * self.costs[scale] for (first, stop), (scale,) in stages)


def shares_of_compute(grow: object, scales: Sequence[Scale]) -> list[float]:
    """Check ``grow``: True for equal shares, or one share for each scale."""
    if any(w * h >= next_w * next_h for (w, h), (next_w, next_h) in pairwise(scales)):
        raise InputError(
            f'grow needs scales from the smallest to the largest, but they are {list(scales)} once '
            'rounded to divided_factor.'
        )
    if grow is True:
        return [1.0] * len(scales)
    if not isinstance(grow, (list, tuple)) or len(grow) != len(scales):
        raise InputTypeError(
            f'grow must be True, or a share of the compute for each of the {len(scales)} scales, '
            f'but got {grow!r:.200}.'
        )
    return [check_number('A share in grow', share, 1e-6, 1e12) for share in grow]
