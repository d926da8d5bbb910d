"""Progressive sizes: which heights are in use at an epoch."""

from collections.abc import Sequence

from mmbatch.errors import InputError, InputTypeError, check_number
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
