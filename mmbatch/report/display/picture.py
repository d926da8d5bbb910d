"""Draws a step's images with their targets."""

import math
import os
from collections.abc import Sequence
from pathlib import Path

import cv2
import numpy as np
from matplotlib import colormaps
from matplotlib.axes import Axes
from matplotlib.collections import LineCollection

from mmbatch.report.display.canvas import canvas, shortened
from mmbatch.report.display.tiles import Tile
from mmbatch.report.wording import Values, step_headline

PAGE = 64
_COLOURS = np.array(colormaps['tab10'].colors)[[1, 2, 0, 3, 4, 8, 9, 6]]  # type: ignore[attr-defined]
_SIDE, _CAPTION, _GAP, _TITLE = 2.5, 0.42, 0.1, 0.45  # inches
_NAMED_BOXES = 12


def draw_step(
    description: Values, tiles: Sequence[Tile], path: Path, missing: set[str]
) -> list[Path]:
    """Save pages of up to ``PAGE`` images, the first at ``path``, and return their paths."""
    paths = []
    for first in range(0, len(tiles), PAGE):
        paths.append(path.with_stem(f'{path.stem}_{first // PAGE + 1}') if first else path)
        _draw_page(step_headline(description), tiles[first : first + PAGE], paths[-1], missing)
    return paths


def _draw_page(title: str, tiles: Sequence[Tile], path: Path, missing: set[str]) -> None:
    tall = min(max(tile.shape[0] / tile.shape[1] for tile in tiles), 1.5) * _SIDE
    columns = min(max(math.ceil(math.sqrt(len(tiles) * (tall + _CAPTION) / _SIDE)), 4), 8)
    width = columns * (_SIDE + _GAP) + _GAP
    height = -(-len(tiles) // columns) * (tall + _CAPTION) + _TITLE
    with canvas(path, (width, height), missing) as figure:
        figure.text(_GAP / width, 1 - 0.12 / height, title, va='top', size=11, weight='bold')
        for number, tile in enumerate(tiles):
            row, column = divmod(number, columns)
            left = (_GAP + column * (_SIDE + _GAP)) / width
            bottom = 1 - (_TITLE + row * (tall + _CAPTION) + tall) / height
            axes = figure.add_axes((left, bottom, _SIDE / width, tall / height), anchor='SW')
            _draw_tile(axes, tile)
            figure.text(left, bottom - 0.04 / height, _caption(tile.row), va='top', size=7.5)


def _caption(row: Values) -> str:
    name = os.path.basename(row['file']) if row['file'] else f'index {row["index"]}'
    more = f' +{len(row["also_read"])}' if row['also_read'] else ''
    labels = row['labels']
    mixed = ' + '.join(f'{w:.0%} {name}' if w < 1 else name for name, w in labels.items())
    return f'{row["number"]}  {shortened(name, 32)}{more}\n{shortened(mixed or row["source"], 42)}'


def _draw_tile(axes: Axes, tile: Tile) -> None:
    (height, width), targets = tile.shape, tile.targets
    extent = (0, width, height, 0)
    axes.set_axis_off()
    axes.imshow(tile.image, extent=extent)
    if targets.heat is not None:
        glow = np.stack(np.broadcast_arrays(1, 0.9, 0, targets.heat.clip(0, 1)), -1)
        axes.imshow(glow, extent=extent)
    if targets.tokens is not None and targets.certainty is not None:
        _draw_tokens(axes, tile, targets.tokens, targets.certainty)
    for number, mask in enumerate(targets.masks or ()):
        outlines = cv2.findContours(mask, cv2.RETR_LIST, cv2.CHAIN_APPROX_SIMPLE)[0]
        scale = width / mask.shape[1]
        _lines(axes, [(np.vstack([one[:, 0], one[0]]) + 0.5) * scale for one in outlines], number)
    boxes = () if targets.boxes is None else targets.boxes
    for number, box in enumerate(boxes):
        _lines(axes, [box[[[0, 1], [2, 1], [2, 3], [0, 3], [0, 1]],]], number)
        if targets.box_labels is not None and len(boxes) <= _NAMED_BOXES:
            label = int(targets.box_labels[number])
            _tag(axes, box[0], box[1], tile.names.get(label, str(label)), number)
    for number, points in enumerate(() if targets.keypoints is None else targets.keypoints):
        limbs = [points[list(ends)] for ends in tile.skeleton if max(ends) < len(points)]
        _lines(axes, limbs, number)
        axes.plot(*points.T, 'o', ms=2.5, mfc='white', mew=0.6, mec=_colour(number))
    axes.set(xlim=(0, width), ylim=(height, 0))


def _draw_tokens(axes: Axes, tile: Tile, tokens: np.ndarray, certainty: np.ndarray) -> None:
    """A dot for each token: its colour is the class, and its area the probability."""
    height, width = tile.shape
    rows, columns = np.indices(tokens.shape)
    x, y = (columns + 0.5) * width / tokens.shape[1], (rows + 0.5) * height / tokens.shape[0]
    labels, counts = np.unique(tokens[tokens >= 0], return_counts=True)
    colours = np.full((*tokens.shape, 3), 0.6)
    for number, label in enumerate(labels[np.argsort(-counts, kind='stable')[:3]].tolist()):
        colours[tokens == label] = _colour(number)
        top = height * (1 - 0.055 * (min(len(labels), 3) - number) * max(width / height, 1))
        _tag(axes, 0, top, tile.names.get(label, str(label)), number)
    largest = min(0.6 * 72 * _SIDE / max(tokens.shape), 14) ** 2
    areas = largest * certainty.clip(0.1)
    axes.scatter(x, y, areas, colours.reshape(-1, 3), edgecolors='white', linewidths=0.5)


def _colour(number: int) -> tuple[float, float, float]:
    return tuple(_COLOURS[number % len(_COLOURS)])


def _lines(axes: Axes, lines: Sequence[np.ndarray], number: int) -> None:
    axes.add_collection(LineCollection(lines, colors=[_colour(number)], linewidths=1.1), False)


def _tag(axes: Axes, x: float, y: float, name: str, number: int) -> None:
    ground = {'facecolor': _colour(number), 'edgecolor': 'none', 'pad': 1}
    axes.text(x, y, shortened(name, 24), va='top', size=6.5, c='white', bbox=ground, clip_on=True)
