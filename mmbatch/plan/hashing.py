"""Hashes a seed and a position into a 64-bit *key*, which serves as a random number.

Only integer arithmetic is used, so keys are the same under every version of NumPy.
"""

from functools import lru_cache

import numpy as np

_MASK = 2**64 - 1
# The increment and the finaliser of SplitMix64 (Steele, Lea and Flood 2014).
_INCREMENT = 0x9E3779B97F4A7C15
_FIRST, _SECOND = 0xBF58476D1CE4E5B9, 0x94D049BB133111EB


def make_key(*parts: int | str) -> int:
    """Hash a seed, a purpose and positions, as in ``make_key(seed, 'scale', step)``, to 64 bits."""
    key = 0
    for part in parts:
        number = _name_key(part) if isinstance(part, str) else int(part)
        key = (key + (number + 1) * _INCREMENT) & _MASK
        key = (key ^ key >> 30) * _FIRST & _MASK
        key = (key ^ key >> 27) * _SECOND & _MASK
        key ^= key >> 31
    return key


def extend_keys(keys: int | np.ndarray, numbers: np.ndarray) -> np.ndarray:
    """Compute ``make_key(*parts, n)`` from ``make_key(*parts)``, for an array of numbers ``n``."""
    result = numbers.astype(np.uint64)
    result += np.uint64(1)
    result *= np.uint64(_INCREMENT)
    result = result + np.asarray(keys, np.uint64)
    result ^= result >> np.uint64(30)
    result *= np.uint64(_FIRST)
    result ^= result >> np.uint64(27)
    result *= np.uint64(_SECOND)
    result ^= result >> np.uint64(31)
    return result


def uniform_ints(keys: np.ndarray, limit: int) -> np.ndarray:
    """Turn keys into int64 numbers that are uniform on [0, limit)."""
    return (keys % np.uint64(limit)).view(np.int64)


@lru_cache
def _name_key(name: str) -> int:
    return make_key(*name.encode())
