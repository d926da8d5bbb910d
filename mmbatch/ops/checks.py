"""Argument checks that the operators share."""

from collections.abc import Sequence

from mmbatch.errors import InputError, InputTypeError, check_number, check_sides

#: One side, or (height, width).
Size = int | Sequence[int]
_MAX_SIDE = 4096


def check_grid(name: str, value: object) -> tuple[int, int]:
    """Return an int or a (height, width) pair as a pair."""
    return check_sides(name, value, _MAX_SIDE, 'height, width')


def check_range(name: str, given: object, least: float, most: float) -> tuple[float, float]:
    """Return (low, high) as floats if they lie in order from ``least`` to ``most``."""
    if not isinstance(given, (list, tuple)) or len(given) != 2:
        raise InputTypeError(f'{name} must be (low, high), but got {given!r}.')
    low, high = (check_number(name, end, least, most) for end in given)
    if low > high:
        raise InputError(f'{name} must be (low, high), but got {given!r}. Swap them.')
    return low, high


def describe(value: object) -> str:
    """Describe a value for an error message, by its dtype and shape or else by its type."""
    if hasattr(value, 'shape') and hasattr(value, 'dtype'):
        return f'{value.dtype} of shape {tuple(value.shape)}'
    return f'a {type(value).__name__}'
