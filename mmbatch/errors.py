"""Errors for a user's mistakes, and the argument checks that raise them.

Commands print these errors as a short message. Any other exception keeps its traceback.
"""

import math
import re
from collections.abc import Collection
from numbers import Integral, Real
from typing import Literal


class InputError(ValueError):
    """A wrong value. The message says what is wrong, shows the value and gives the fix."""


class InputTypeError(InputError, TypeError):
    """A value of the wrong type."""


class ReadError(InputError, OSError):
    """A file that can't be read, because it is missing or because the storage has failed."""


class DamagedFileError(InputError):
    """A file that was read, but can't be decoded because it is empty, cut short or corrupt.

    A file that can't be read, or that is intact but unsupported, raises another ``InputError``.
    """

    def __init__(self, message: str) -> None:
        super().__init__(message)
        # torch re-raises a worker's error from its message alone, so the path is read from there.
        named = re.findall(r"Can't read the (?:image|label map) (.+): it is damaged", message)
        self.path: str = named[-1] if named else ''

    @classmethod
    def of(cls, kind: Literal['image', 'label map'], path: str, advice: str) -> 'DamagedFileError':
        return cls(f"Can't read the {kind} {path}: it is damaged, {advice}")

    @classmethod
    def of_image(cls, path: str) -> 'DamagedFileError':
        advice = 'or not a JPEG, PNG, BMP, WebP, TIFF or PPM file. Replace or remove it.'
        return cls.of('image', path, advice)


def check_int(name: str, value: object, low: int = 1, high: float = math.inf) -> int:
    """Return ``value`` as an int if it is a whole number from ``low`` to ``high``."""
    if isinstance(value, bool) or not isinstance(value, Integral):
        raise InputTypeError(f'{name} must be a whole number, but got {value!r}.')
    _check_range(name, int(value), low, high)
    return int(value)


def check_number(name: str, value: object, low: float = 0, high: float = math.inf) -> float:
    """Return ``value`` as a float if it is a finite number from ``low`` to ``high``."""
    if isinstance(value, bool) or not isinstance(value, Real):
        raise InputTypeError(f'{name} must be a number, but got {value!r}.')
    if not math.isfinite(value):
        raise InputError(f'{name} must be finite, but got {value!r}.')
    _check_range(name, float(value), low, high)
    return float(value)


def check_sides(
    name: str, value: object, high: int, order: str = 'width, height'
) -> tuple[int, int]:
    """Return one side, or two in the given ``order``, as a pair of ints from 1 to ``high``."""
    if isinstance(value, (list, tuple)) and len(value) == 2:
        return check_int(name, value[0], 1, high), check_int(name, value[1], 1, high)
    if not isinstance(value, Integral):
        raise InputTypeError(
            f'{name} must be a whole number or a ({order}) pair, but got {value!r}.'
        )
    side = check_int(name, value, 1, high)
    return side, side


def check_seed(seed: object) -> int:
    """Return ``seed`` as an int if it fits 64 bits."""
    return check_int('seed', seed, 0, 2**64 - 1)


def check_flag(name: str, value: object) -> bool:
    """Return ``value`` as a bool. A string such as ``'no'`` would otherwise count as true."""
    if value not in (True, False):
        raise InputTypeError(f'{name} must be True or False, but got {value!r}.')
    return bool(value)


def check_choice(name: str, value: object, choices: Collection[str]) -> str:
    """Return ``value`` if it is one of ``choices``."""
    if not isinstance(value, str) or value not in choices:
        listed = ', '.join(map(repr, choices))
        raise InputError(f'{name} must be one of {listed}, but got {value!r}.')
    return value


def _check_range(name: str, value: float, low: float, high: float) -> None:
    if not low <= value <= high:
        wanted = f'at least {low:,}' if high == math.inf else f'from {low:,} to {high:,}'
        raise InputError(f'{name} must be {wanted}, but got {value!r}.')
