"""Draws images with their targets."""

import math
from collections.abc import Sequence
from pathlib import Path

import cv2
import numpy as np
from matplotlib.axes import Axes
from matplotlib.collections import LineCollection
from matplotlib.lines import Line2D

from mmbatch.report.display.canvas import canvas, shortened
from mmbatch.report.display.legend import SIDE_COLOURS, Colour, ink_on
from mmbatch.report.display.tiles import Tile
from mmbatch.report.wording import Values, step_headline

PAGE = 64
_PLAIN = (0.3, 0.9, 0.3)
_SIDE, _CAPTION, _GAP, _TITLE = 2.5, 0.42, 0.1, 0.45  # inches
_NAMED_BOXES, _NAMED_CLASSES = 12, 6


def draw_step(
    description: Values, tiles: Sequence[Tile], path: Path, missing: set[str]
) -> list[Path]:
    """Save pages of up to ``PAGE`` images, the first at ``path``, and return their paths."""
    paths = []
    for first in range(0, len(tiles), PAGE):
        paths.append(path.with_stem(f'{path.stem}_{first // PAGE + 1}') if first else path)
        draw_page(step_headline(description), tiles[first : first + PAGE], paths[-1], missing)
    return paths


def draw_page(title: str, tiles: Sequence[Tile], path: Path, missing: set[str]) -> None:
    tall = min(float(np.quantile([t.shape[0] / t.shape[1] for t in tiles], 0.75)), 1.5) * _SIDE
    columns = min(max(math.ceil(math.sqrt(len(tiles) * (tall + _CAPTION) / _SIDE)), 4), 8)
    width = columns * (_SIDE + _GAP) + _GAP
    height = -(-len(tiles) // columns) * (tall + _CAPTION) + _TITLE
    with canvas(path, (width, height), missing) as figure:
        figure.text(_GAP / width, 1 - 0.12 / height, title, va='top', size=11, weight='bold')
        if any(t.targets.keypoints is not None and any(t.legend.sides) for t in tiles):
            sides = [Line2D([], [], c=SIDE_COLOURS[side], lw=3) for side in ('left', 'right')]
            figure.legend(sides, ['Left', 'Right'], loc='upper right', ncols=2)
        for number, tile in enumerate(tiles):
            row, column = divmod(number, columns)
            left = (_GAP + column * (_SIDE + _GAP)) / width
            bottom = 1 - (_TITLE + row * (tall + _CAPTION) + tall) / height
            axes = figure.add_axes((left, bottom, _SIDE / width, tall / height), anchor='SW')
            _draw_tile(axes, tile)
            figure.text(left, bottom - 0.04 / height, tile.caption, va='top', size=7.5)


def _draw_tile(axes: Axes, tile: Tile) -> None:
    (height, width), targets = tile.shape, tile.targets
    extent = (0, width, height, 0)
    axes.set_axis_off()
    axes.imshow(tile.image, extent=extent)
    if targets.heat is not None:
        glow = np.stack(np.broadcast_arrays(1, 0.9, 0, targets.heat.clip(0, 1)), -1)
        axes.imshow(glow, extent=extent)
    if targets.classes is not None:
        labels, places = np.unique(targets.classes, return_inverse=True)
        tints = np.array([(*tile.legend.colour_of(k), 0.5 * (k >= 0)) for k in labels.tolist()])
        axes.imshow(
            tints[places.reshape(targets.classes.shape)], extent=extent, interpolation='none'
        )
        _name_commonest(axes, tile, targets.classes, _NAMED_CLASSES)
    if targets.tokens is not None and targets.certainty is not None:
        _draw_tokens(axes, tile, targets.tokens, targets.certainty)
    _draw_instances(axes, tile)
    for points in () if targets.keypoints is None else targets.keypoints:
        _draw_pose(axes, points, tile)
    left, top, right, bottom = _view(tile)
    axes.set(xlim=(left, right), ylim=(bottom, top))


def _view(tile: Tile) -> list[float]:
    """The image and, if the tile shows them, the targets up to an image's length beyond it."""
    size, targets = np.array(tile.shape[::-1]), tile.targets
    drawn = [np.reshape(t, (-1, 2)) for t in (targets.boxes, targets.keypoints) if t is not None]
    points = np.concatenate([[(0, 0), size], *drawn * tile.shows_outside])
    points = points[np.isfinite(points).all(1)].clip(-size, 2 * size)
    margin = 0.02 * size * tile.shows_outside
    return [*(points.min(0) - margin), *(points.max(0) + margin)]


def _draw_instances(axes: Axes, tile: Tile) -> None:
    """Instances have the colour of their class, or all one colour if they have none."""
    targets = tile.targets

    def colour(number: int) -> Colour:
        labels = targets.box_labels
        return _PLAIN if labels is None else tile.legend.colour_of(int(labels[number]))

    for number, mask in enumerate(targets.masks or ()):
        outlines = cv2.findContours(mask, cv2.RETR_LIST, cv2.CHAIN_APPROX_SIMPLE)[0]
        scale = tile.shape[1] / mask.shape[1]
        closed = [(np.vstack([one[:, 0], one[0]]) + 0.5) * scale for one in outlines]
        axes.add_collection(LineCollection(closed, colors=[colour(number)], linewidths=1.1), False)
    boxes = () if targets.boxes is None else targets.boxes
    for number, box in enumerate(boxes):
        corners = box[[[0, 1], [2, 1], [2, 3], [0, 3], [0, 1]],]
        # A box of under a pixel would not show as a line.
        marker = 's' if (np.abs(box[2:] - box[:2]) <= 1.01).all() else ''
        axes.plot(*corners.T, c=colour(number), lw=1.1, marker=marker, ms=4)
        if targets.box_labels is not None and len(boxes) <= _NAMED_BOXES and np.isfinite(box).all():
            _tag(axes, tile, int(targets.box_labels[number]), (box[0], box[1]))


def _draw_pose(axes: Axes, points: np.ndarray, tile: Tile) -> None:
    sides = tile.legend.sides if len(tile.legend.sides) == len(points) else [None] * len(points)
    links = [ends for ends in tile.legend.skeleton if max(ends) < len(points)]
    # A bone from the middle belongs to the side of its other end.
    owners = [{sides[start], sides[end]} - {None} for start, end in links]
    colours = [SIDE_COLOURS[own.pop() if len(own) == 1 else None] for own in owners]
    limbs = [points[list(ends)] for ends in links]
    axes.add_collection(LineCollection(limbs, colors='black', linewidths=1.9), False)
    axes.add_collection(LineCollection(limbs, colors=colours, linewidths=1.2), False)
    dots = [SIDE_COLOURS[side] for side in sides]
    axes.scatter(points[:, 0], points[:, 1], 8, dots, edgecolors='black', linewidths=0.4, zorder=3)


def _draw_tokens(axes: Axes, tile: Tile, tokens: np.ndarray, certainty: np.ndarray) -> None:
    """A dot for each token: its colour is the class, and its area the probability."""
    height, width = tile.shape
    rows, columns = np.indices(tokens.shape)
    x, y = (columns + 0.5) * width / tokens.shape[1], (rows + 0.5) * height / tokens.shape[0]
    colours = np.full((*tokens.shape, 3), 0.6)
    for label in _name_commonest(axes, tile, tokens, 3):
        colours[tokens == label] = tile.legend.colour_of(label)
    largest = min(0.6 * 72 * _SIDE / max(tokens.shape), 14) ** 2
    areas = largest * certainty.clip(0.1)
    axes.scatter(x, y, areas, colours.reshape(-1, 3), edgecolors='white', linewidths=0.5)


def _name_commonest(axes: Axes, tile: Tile, classes: np.ndarray, most: int) -> list[int]:
    labels, counts = np.unique(classes[classes >= 0], return_counts=True)
    commonest = labels[np.argsort(-counts, kind='stable')[:most]].tolist()
    for number, label in enumerate(commonest):
        _tag(axes, tile, label, (0, tile.shape[0]), lines_up=len(commonest) - number)
    return commonest


def _tag(axes: Axes, tile: Tile, label: int, at: tuple[float, float], lines_up: int = 0) -> None:
    colour, name = tile.legend.colour_of(label), shortened(tile.legend.name_of(label), 24)
    ground = {'facecolor': colour, 'edgecolor': 'none', 'pad': 1}
    tag = axes.annotate(name, at, (1, 10 * lines_up - 1), textcoords='offset points')
    tag.set(va='top', size=7, c=ink_on(colour), bbox=ground, clip_on=True, annotation_clip=False)
