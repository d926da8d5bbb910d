"""Argument checks that the operators share."""

from typing import Any

from mmbatch.errors import check_sides

_MAX_SIDE = 4096


def check_grid(name: str, value: Any) -> tuple[int, int]:
    """Return an int or a (height, width) pair as a pair."""
    return check_sides(name, value, _MAX_SIDE, 'height, width')


def describe(value: Any) -> str:
    """A value's dtype and shape, or its type, for an error message."""
    if hasattr(value, 'shape') and hasattr(value, 'dtype'):
        return f'{value.dtype} of shape {tuple(value.shape)}'
    return f'a {type(value).__name__}'
