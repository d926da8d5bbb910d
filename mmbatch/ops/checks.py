"""Argument checks that the operators share."""

from typing import Any

from mmbatch.errors import InputError, check_int

_MAX_SIDE = 4096


def check_grid(name: str, value: Any) -> tuple[int, int]:
    """Return an int or a (height, width) pair as a pair."""
    sides = value if isinstance(value, (tuple, list)) else (value, value)
    if len(sides) != 2:
        raise InputError(f'{name} must be a whole number or (height, width), but got {value!r}.')
    return check_int(name, sides[0], 1, _MAX_SIDE), check_int(name, sides[1], 1, _MAX_SIDE)


def describe(value: Any) -> str:
    """A value's dtype and shape, or its type, for an error message."""
    if hasattr(value, 'shape') and hasattr(value, 'dtype'):
        return f'{value.dtype} of shape {tuple(value.shape)}'
    return f'a {type(value).__name__}'
