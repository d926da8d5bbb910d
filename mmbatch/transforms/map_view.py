"""Fits a label map to the region that an augmented image shows."""

from collections.abc import Sequence

import numpy as np

from mmbatch.transforms.geometry import Move

#: A resampled map has at least this many cells on each side, so that a coarse map isn't blurred.
MIN_CELLS = 16
_TOLERANCE = 1e-3  # In pixels. Hosts record their matrices in float32.


def view_map(
    label_map: np.ndarray, moves: Sequence[Move], shape: Sequence[int]
) -> tuple[np.ndarray, np.ndarray]:
    """Return a (2, k, H, W) map, and the box on it (from 0 to 1) that the current image shows.

    After crops, resizes and flips, the map is at most mirrored. After other moves it is resampled.

    Args:
        label_map: Scores and class ids, (2, k, H, W), over the original image.
        moves: The moves from the original image to the current one.
        shape: The current image's (height, width).
    """
    box = _upright_box(moves, shape)
    if box is None:
        return _resample(label_map, moves, shape), np.array([0, 0, 1, 1], np.float32)
    x1, y1, x2, y2 = box
    if x1 > x2:
        label_map, x1, x2 = label_map[..., ::-1], 1 - x1, 1 - x2
    if y1 > y2:
        label_map, y1, y2 = label_map[..., ::-1, :], 1 - y1, 1 - y2
    return np.ascontiguousarray(label_map), np.array([x1, y1, x2, y2], np.float32).clip(0, 1)


def _upright_box(moves: Sequence[Move], shape: Sequence[int]) -> tuple[float, ...] | None:
    """Return the image's corners on the original (0 to 1), or None after a warp or padding."""
    height, width = shape
    x1, y1, x2, y2 = 0.0, 0.0, float(width), float(height)
    for matrix, (height, width) in reversed(moves):
        (sx, xy, dx), (yx, sy, dy), last = matrix.tolist()
        if xy or yx or last != [0, 0, 1]:
            return None
        x1, x2, y1, y2 = (x1 - dx) / sx, (x2 - dx) / sx, (y1 - dy) / sy, (y2 - dy) / sy
        if min(x1, x2, y1, y2, width - max(x1, x2), height - max(y1, y2)) < -_TOLERANCE:
            return None
    return x1 / width, y1 / height, x2 / width, y2 / height


def _resample(label_map: np.ndarray, moves: Sequence[Move], shape: Sequence[int]) -> np.ndarray:
    """Interpolate the map at the cells of a grid over the current image."""
    _, k, map_rows, map_cols = label_map.shape
    rows, cols = max(map_rows, MIN_CELLS), max(map_cols, MIN_CELLS)
    height, width = shape
    points: np.ndarray = np.ones((3, rows, cols))
    points[0] = (np.arange(cols) + 0.5) * (width / cols)
    points[1] = (np.arange(rows)[:, None] + 0.5) * (height / rows)
    points = points.reshape(3, -1)
    # Test the bounds at every move, because padding may cover a region that a crop removed earlier.
    visible = np.ones(rows * cols, bool)
    for matrix, (height, width) in reversed(moves):
        points = np.linalg.inv(matrix) @ points
        points /= points[2]
        visible &= (points[:2] >= 0).all(0) & (points[0] <= width) & (points[1] <= height)
    xs, x_weights = _neighbors(points[0] / width, map_cols)
    ys, y_weights = _neighbors(points[1] / height, map_rows)
    cells = (ys[:, None] * map_cols + xs).reshape(4, -1).T
    weights = ((y_weights[:, None] * x_weights).reshape(4, -1) * visible).T
    planes, weights = label_map.reshape(2, k, -1), weights.astype(np.float32)
    # A plane that holds one class is interpolated directly. That keeps its low scores, which the
    # mean over a crop needs.
    uniform = (planes[1] == planes[1, :, :1]).all(1)
    result = np.empty((2, k, rows * cols), np.float32)
    result[0, uniform] = np.einsum('knc,nc->kn', planes[0, uniform].take(cells, axis=1), weights)
    result[1, uniform] = planes[1, uniform, :1]
    if rest := k - int(uniform.sum()):
        scores, classes = planes[:, ~uniform].transpose(0, 2, 1).take(cells, axis=1)
        scores *= weights[..., None]
        merged = _merge(scores.reshape(-1, 4 * rest), classes.reshape(-1, 4 * rest), rest)
        result[:, ~uniform] = merged.transpose(0, 2, 1)
    return result.reshape(2, k, rows, cols)


def _neighbors(positions: np.ndarray, count: int) -> tuple[np.ndarray, np.ndarray]:
    """Return the two cells around each position (0 to 1) and their weights, both (2, n)."""
    centers = (positions * count - 0.5).clip(0, count - 1)
    low = centers.astype(np.intp)
    fraction = centers - low
    return np.array([low, np.minimum(low + 1, count - 1)]), np.array([1 - fraction, fraction])


def _merge(scores: np.ndarray, classes: np.ndarray, k: int) -> np.ndarray:
    """Add up each row's scores by class, and keep the k that are furthest from 0: (2, n, k)."""
    count, width = scores.shape
    starts = np.arange(0, count * width, width)[:, None]
    order = (classes.argsort(axis=1) + starts).ravel()
    scores, classes = scores.take(order), classes.take(order)
    first = np.ones(count * width, bool)
    first[1:] = classes[1:] != classes[:-1]
    first[::width] = True
    runs = np.flatnonzero(first)
    totals = np.zeros(count * width, np.float32)
    totals[runs] = np.add.reduceat(scores, runs)
    kept = np.abs(totals).reshape(count, width).argsort(axis=1)[:, : -k - 1 : -1] + starts
    return np.array([totals.take(kept), classes.take(kept)])
