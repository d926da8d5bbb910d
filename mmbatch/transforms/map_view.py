"""Fitting a label map to what an augmented image shows."""

from collections.abc import Sequence

import numpy as np

from mmbatch.transforms.geometry import Move

#: A resampled map has at least this many cells a side, or resampling would blur a coarse one.
MIN_CELLS = 16
_SLACK = 1e-3  # Pixels. Hosts record their matrices in float32.


def view_map(
    label_map: np.ndarray, moves: Sequence[Move], shape: Sequence[int]
) -> tuple[np.ndarray, np.ndarray]:
    """Return a (2, k, H, W) map and the box on it, in 0..1, that the image shows upright.

    Args:
        label_map: Scores and class ids, (2, k, H, W), over the original image.
        moves: The steps from the original image to the present one.
        shape: The present (height, width).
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
    """Where the top left and bottom right corners came from, if no step turned or padded."""
    height, width = shape
    x1, y1, x2, y2 = 0.0, 0.0, float(width), float(height)
    for matrix, (height, width) in reversed(moves):
        (sx, xy, dx), (yx, sy, dy), last = matrix.tolist()
        if xy or yx or last != [0, 0, 1]:
            return None
        x1, x2, y1, y2 = (x1 - dx) / sx, (x2 - dx) / sx, (y1 - dy) / sy, (y2 - dy) / sy
        if min(x1, x2, y1, y2, width - max(x1, x2), height - max(y1, y2)) < -_SLACK:
            return None
    return x1 / width, y1 / height, x2 / width, y2 / height


def _resample(label_map: np.ndarray, moves: Sequence[Move], shape: Sequence[int]) -> np.ndarray:
    """Interpolate the map at the cells of a grid over the present image."""
    _, k, map_rows, map_cols = label_map.shape
    rows, cols = max(map_rows, MIN_CELLS), max(map_cols, MIN_CELLS)
    height, width = shape
    points: np.ndarray = np.ones((3, rows, cols))
    points[0] = (np.arange(cols) + 0.5) * (width / cols)
    points[1] = (np.arange(rows)[:, None] + 0.5) * (height / rows)
    points = points.reshape(3, -1)
    # Fill may lie over a part of the original that a crop had cut off, so every step counts.
    shown = np.ones(rows * cols, bool)
    for matrix, (height, width) in reversed(moves):
        points = np.linalg.inv(matrix) @ points
        points /= points[2]
        shown &= (points[:2] >= 0).all(0) & (points[0] <= width) & (points[1] <= height)
    xs, x_weights = _neighbours(points[0] / width, map_cols)
    ys, y_weights = _neighbours(points[1] / height, map_rows)
    cells = (ys[:, None] * map_cols + xs).reshape(4, -1).T
    weights = ((y_weights[:, None] * x_weights).reshape(4, -1) * shown).T
    planes, weights = label_map.reshape(2, k, -1), weights.astype(np.float32)
    # A plane of one class needs no merging, and stays whole: a crop's mean needs its low scores.
    whole = (planes[1] == planes[1, :, :1]).all(1)
    result = np.empty((2, k, rows * cols), np.float32)
    result[0, whole] = np.einsum('knc,nc->kn', planes[0, whole].take(cells, axis=1), weights)
    result[1, whole] = planes[1, whole, :1]
    if rest := k - int(whole.sum()):
        scores, classes = planes[:, ~whole].transpose(0, 2, 1).take(cells, axis=1)
        scores *= weights[..., None]
        merged = _merge(scores.reshape(-1, 4 * rest), classes.reshape(-1, 4 * rest), rest)
        result[:, ~whole] = merged.transpose(0, 2, 1)
    return result.reshape(2, k, rows, cols)


def _neighbours(places: np.ndarray, count: int) -> tuple[np.ndarray, np.ndarray]:
    """The two cells on either side of each place in 0..1, and their weights: both (2, n)."""
    centres = (places * count - 0.5).clip(0, count - 1)
    low = centres.astype(np.intp)
    part = centres - low
    return np.array([low, np.minimum(low + 1, count - 1)]), np.array([1 - part, part])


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
