"""Random permutations of [0, n) that are evaluated at any position without being stored.

A position is split into a row and a column of a grid just large enough for n. The rounds of a
Feistel network mix the two, and a result past n is mixed again until it falls inside (cycle
walking; Black and Rogaway 2002).
"""

import numpy as np

from mmbatch.plan.hashing import extend_keys

#: The largest n for which the row and the column both fit the 32 bits that the rounds work in.
MAX_SIZE = 2**48

_U32 = np.uint32
_ROUNDS = 3
# A grid of a few cells mixes slowly: three rounds would favour some orders visibly.
_SMALL, _MORE_ROUNDS = 64, 5


class Permutations:
    """Keyed permutations for pools of the given ``sizes``."""

    def __init__(self, sizes: np.ndarray | list[int]) -> None:
        self.sizes = np.asarray(sizes, np.int64)
        last = np.maximum(self.sizes, 1) - 1
        column_bits = np.maximum(np.frexp(last.astype(np.float64))[1] // 2, 1)
        self._column_bits = column_bits.astype(_U32)
        rows = (last >> column_bits) + 1
        self._rows = rows.astype(_U32 if rows.max() < 2**16 else np.uint64)

    def apply(
        self, positions: np.ndarray, keys: int | np.ndarray, pools: np.ndarray | None = None
    ) -> np.ndarray:
        """Permute each position by its key, within its pool. The default pool is the first."""
        if pools is None or len(self.sizes) == 1:
            pools = np.zeros(1, np.int64)
        grid = [table.take(pools) for table in (self.sizes, self._column_bits, self._rows)]
        grid.append(np.atleast_1d(np.asarray(keys, np.uint64)))
        result = self._feistel(positions, *grid)
        outside = np.flatnonzero(result >= grid[0])
        while len(outside):
            walking = [_select(part, outside) for part in grid]
            moved = self._feistel(result[outside], *walking)
            result[outside] = moved
            outside = outside[moved >= walking[0]]
        return result

    def draw(self, pools: np.ndarray, numbers: np.ndarray, key: int | None) -> np.ndarray:
        """Return the item that each pool gives at each draw number.

        A pool is read in passes, and each pass is shuffled anew. With ``key=None``, none is
        shuffled.
        """
        passes, positions = np.divmod(numbers, self.sizes.take(pools))
        if key is None:
            return positions
        passes *= len(self.sizes)
        passes += pools
        return self.apply(positions, extend_keys(key, passes), pools)

    def _feistel(
        self,
        positions: np.ndarray,
        sizes: np.ndarray,
        bits: np.ndarray,
        rows: np.ndarray,
        keys: np.ndarray,
    ) -> np.ndarray:
        wide_bits = bits.astype(np.int64)
        row = (positions >> wide_bits).astype(_U32)
        column = positions.astype(_U32) & ((_U32(1) << bits) - _U32(1))
        key, stride = keys.astype(_U32), (keys >> np.uint64(32)).astype(_U32) | _U32(1)
        state = [row, column, key, stride, _U32(32) - bits, rows]
        _rounds(_ROUNDS, *state)
        if len(small := np.flatnonzero(np.broadcast_to(sizes <= _SMALL, row.shape))):
            state = [_select(part, small) for part in state]
            _rounds(_MORE_ROUNDS, *state)
            row[small], column[small] = state[:2]
        result = row.astype(np.int64)
        result <<= wide_bits
        result |= column
        return result


def shuffled_rows(keys: np.ndarray, size: int) -> np.ndarray:
    """Return a permutation of [0, size) for each key, as (len(keys), size). For small sizes."""
    numbers = np.arange(size, dtype=np.uint64)
    tag = np.uint64((1 << (size - 1).bit_length()) - 1)
    if size == 2:
        # NumPy's loops over rows this short take several times as long as the work in them.
        first, second = (extend_keys(keys, numbers[i : i + 1]) & ~tag for i in (0, 1))
        return np.stack([first > second, first <= second], axis=1).astype(np.int64)
    # With its number in the low bits no two keys tie, so any sort gives the same order.
    tagged = extend_keys(keys[:, None], numbers)
    tagged &= ~tag
    tagged |= numbers
    tagged.sort(axis=1)
    tagged &= tag
    return tagged.view(np.int64)


def _rounds(
    count: int,
    row: np.ndarray,
    column: np.ndarray,
    key: np.ndarray,
    stride: np.ndarray,
    column_shift: np.ndarray,
    rows: np.ndarray,
) -> None:
    """Advance ``row``, ``column`` and ``key`` in place."""
    narrow_rows = rows.astype(_U32, copy=False)
    for _ in range(count):
        noise = _scramble(row, key, stride)
        noise >>= column_shift
        column ^= noise
        noise = _scramble(column, key, stride)
        noise >>= _U32(16)
        noise = noise.astype(rows.dtype, copy=False)
        noise *= rows
        noise >>= rows.dtype.type(16)
        row += noise.astype(_U32, copy=False)
        # Unsigned subtraction wraps round, so the smaller of the two is the remainder.
        np.minimum(row, row - narrow_rows, out=row)


def _scramble(half: np.ndarray, key: np.ndarray, stride: np.ndarray) -> np.ndarray:
    key += stride
    noise = half ^ key
    noise *= _U32(0x9E3779B1)
    noise ^= noise >> _U32(15)
    noise *= _U32(0x85EBCA6B)
    return noise


def _select(values: np.ndarray, chosen: np.ndarray) -> np.ndarray:
    """Return ``values[chosen]``. An array of length 1 is left as it is, to be broadcast."""
    return values if len(values) == 1 else values[chosen]
