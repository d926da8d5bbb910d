"""Rows of different lengths, kept in flat arrays."""

from dataclasses import dataclass

import numpy as np


def starts_of(lengths: np.ndarray) -> np.ndarray:
    """Return the offset of each row, when rows of these lengths are concatenated."""
    return np.cumsum(lengths) - lengths


def runs(firsts: np.ndarray, lengths: np.ndarray, stride: int = 1) -> np.ndarray:
    """Concatenate ranges: row i counts ``lengths[i]`` numbers up from ``firsts[i]``."""
    result = np.repeat(firsts - starts_of(lengths) * stride, lengths)
    result += np.arange(0, len(result) * stride, stride)
    return result


@dataclass(frozen=True)
class Ragged:
    """Rows of values. Row i has ``lengths[i]`` values, or one value if ``lengths`` is None."""

    values: np.ndarray
    lengths: np.ndarray | None = None

    def __len__(self) -> int:
        return len(self.values if self.lengths is None else self.lengths)

    def take(self, rows: np.ndarray) -> 'Ragged':
        if self.lengths is None:
            return Ragged(self.values.take(rows))
        lengths = self.lengths.take(rows)
        return Ragged(self.values.take(runs(starts_of(self.lengths).take(rows), lengths)), lengths)

    @staticmethod
    def join(parts: list['Ragged']) -> 'Ragged':
        filled = [part.values for part in parts if len(part.values)]
        values = np.concatenate(filled or [np.zeros(0, np.int64)])
        if all(part.lengths is None for part in parts):
            return Ragged(values)
        lengths = [np.ones(len(p), np.int64) if p.lengths is None else p.lengths for p in parts]
        return Ragged(values, np.concatenate(lengths))
