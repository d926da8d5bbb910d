"""Draws a grid of images with their targets."""

import math
import textwrap
from collections.abc import Sequence
from pathlib import Path

import cv2
import numpy as np
from matplotlib import patheffects
from matplotlib.axes import Axes
from matplotlib.collections import LineCollection
from matplotlib.lines import Line2D

from mmbatch.report.display.canvas import canvas
from mmbatch.report.display.legend import SIDE_COLORS, Color, text_color
from mmbatch.report.display.panels import Panel, Targets
from mmbatch.report.formatting import Values, shorten, step_headline

PAGE = 64
_DEFAULT_COLOR = (0.3, 0.9, 0.3)
_SIDE, _CAPTION, _GAP, _TITLE = 2.5, 0.42, 0.1, 0.45  # inches
_MAX_TAGGED_BOXES, _MAX_TAGGED_CLASSES = 12, 6
_MAX_NUMBERED_KEYPOINTS = 32
_KEY_LINE, _KEY_CHAR = 0.15, 0.066  # inches


def draw_step(
    description: Values, panels: Sequence[Panel], path: Path, missing_chars: set[str]
) -> list[Path]:
    """Save pages of up to ``PAGE`` images, the first at ``path``, and return their paths."""
    title, paths = step_headline(description), []
    for first in range(0, len(panels), PAGE):
        paths.append(path.with_stem(f'{path.stem}_{first // PAGE + 1}') if first else path)
        draw_page(title, panels[first : first + PAGE], paths[-1], missing_chars)
    return paths


def draw_page(title: str, panels: Sequence[Panel], path: Path, missing_chars: set[str]) -> None:
    ratios = [panel.shape[0] / panel.shape[1] for panel in panels]
    row_height = min(float(np.quantile(ratios, 0.75)), 1.5) * _SIDE
    columns = min(max(math.ceil(math.sqrt(len(panels) * (row_height + _CAPTION) / _SIDE)), 4), 8)
    width = columns * (_SIDE + _GAP) + _GAP
    key = _keypoint_key(panels, int(width / _KEY_CHAR))
    height = -(-len(panels) // columns) * (row_height + _CAPTION) + _TITLE + len(key) * _KEY_LINE
    with canvas(path, (width, height), missing_chars) as figure:
        if key:
            figure.text(_GAP / width, 0.04 / height, '\n'.join(key), va='bottom', size=7.5)
        figure.text(_GAP / width, 1 - 0.12 / height, title, va='top', size=11, weight='bold')
        if any(t.targets.keypoints is not None and any(t.legend.sides) for t in panels):
            sides = [Line2D([], [], c=SIDE_COLORS[side], lw=3) for side in ('left', 'right')]
            figure.legend(sides, ['Left', 'Right'], loc='upper right', ncols=2)
        for number, panel in enumerate(panels):
            row, column = divmod(number, columns)
            left = (_GAP + column * (_SIDE + _GAP)) / width
            bottom = 1 - (_TITLE + row * (row_height + _CAPTION) + row_height) / height
            axes = figure.add_axes((left, bottom, _SIDE / width, row_height / height), anchor='SW')
            _draw_panel(axes, panel)
            figure.text(left, bottom - 0.04 / height, panel.caption, va='top', size=7.5)


def _keypoint_key(panels: Sequence[Panel], length: int) -> list[str]:
    """Return lines of up to ``length`` characters that name the keypoints' numbers.

    There are none if the panels have different skeletons, as those of ``check`` may.
    """
    names = {tuple(one.legend.keypoint_names) for one in panels if _numbers_keypoints(one)}
    if len(names) != 1:
        return []
    entries = (f'{number} {shorten(name, 24)}' for number, name in enumerate(names.pop()))
    return textwrap.wrap('   '.join(entry.replace(' ', '\xa0') for entry in entries), length)


def _numbers_keypoints(panel: Panel) -> bool:
    keypoints, count = panel.targets.keypoints, len(panel.legend.keypoint_names)
    return keypoints is not None and keypoints.shape[1] == count <= _MAX_NUMBERED_KEYPOINTS


def _number_keypoints(axes: Axes, poses: np.ndarray) -> None:
    """Write its number beside each keypoint of the largest pose."""
    shown = [pose[np.isfinite(pose).all(1)] for pose in poses]
    sizes = [np.ptp(points, axis=0).sum() if len(points) else -1 for points in shown]
    outline = [patheffects.withStroke(linewidth=1.6, foreground='black')]
    for number, point in enumerate(poses[np.argmax(sizes)] if sizes else ()):
        if np.isfinite(point).all():
            text = axes.annotate(str(number), point, (2, 1), textcoords='offset points')
            text.set(size=6.5, c='white', path_effects=outline, clip_on=True)


def _draw_panel(axes: Axes, panel: Panel) -> None:
    (height, width), targets = panel.shape, panel.targets
    extent = (0, width, height, 0)
    axes.set_axis_off()
    axes.imshow(panel.image, extent=extent)
    if targets.heat is not None:
        glow = np.stack(np.broadcast_arrays(1, 0.9, 0, targets.heat.clip(0, 1)), -1)
        axes.imshow(glow, extent=extent)
    if targets.classes is not None:
        labels, inverse = np.unique(targets.classes, return_inverse=True)
        tints = np.array([(*panel.legend.color_of(k), 0.5 * (k >= 0)) for k in labels.tolist()])
        axes.imshow(
            tints[inverse.reshape(targets.classes.shape)], extent=extent, interpolation='none'
        )
        _tag_top_classes(axes, panel, targets.classes, _MAX_TAGGED_CLASSES)
    if targets.tokens is not None and targets.certainty is not None:
        _draw_tokens(axes, panel, targets.tokens, targets.certainty)
    _draw_instances(axes, panel)
    for points in () if targets.keypoints is None else targets.keypoints:
        _draw_pose(axes, points, panel)
    if targets.keypoints is not None and _numbers_keypoints(panel):
        _number_keypoints(axes, targets.keypoints)
    left, top, right, bottom = _view(panel)
    axes.set(xlim=(left, right), ylim=(bottom, top))


def _view(panel: Panel) -> list[float]:
    """Return the area to show, as x1, y1, x2, y2.

    It is the image and, with ``shows_outside``, the targets up to one image's length beyond it.
    """
    size, targets = np.array(panel.shape[::-1]), panel.targets
    drawn = [np.reshape(t, (-1, 2)) for t in (targets.boxes, targets.keypoints) if t is not None]
    points = np.concatenate([[(0, 0), size], *drawn * panel.shows_outside])
    points = points[np.isfinite(points).all(1)].clip(-size, 2 * size)
    margin = 0.02 * size * panel.shows_outside
    return [*(points.min(0) - margin), *(points.max(0) + margin)]


def _draw_instances(axes: Axes, panel: Panel) -> None:
    """Draw masks and boxes in the colour of their class, or all in one colour if they have none."""
    targets = panel.targets

    def color(number: int) -> Color:
        labels = targets.box_labels
        return _DEFAULT_COLOR if labels is None else panel.legend.color_of(int(labels[number]))

    for number, mask in enumerate(targets.masks or ()):
        outlines = cv2.findContours(mask, cv2.RETR_LIST, cv2.CHAIN_APPROX_SIMPLE)[0]
        scale = panel.shape[1] / mask.shape[1]
        closed = [(np.vstack([one[:, 0], one[0]]) + 0.5) * scale for one in outlines]
        axes.add_collection(LineCollection(closed, colors=[color(number)], linewidths=1.1), False)
    boxes = () if targets.boxes is None else targets.boxes
    tagged = _tagged_boxes(targets)
    for number, box in enumerate(boxes):
        corners = box[[[0, 1], [2, 1], [2, 3], [0, 3], [0, 1]],]
        # A box of under a pixel would not show as a line.
        marker = 's' if (np.abs(box[2:] - box[:2]) <= 1.01).all() else ''
        axes.plot(*corners.T, c=color(number), lw=1.1, marker=marker, ms=4)
        if targets.box_labels is not None and number in tagged and np.isfinite(box).all():
            # Inside its box, a tag would hide a small object.
            has_room = box[1] > 0.06 * max(panel.shape)
            _tag(axes, panel, int(targets.box_labels[number]), (box[0], box[1]), int(has_room))


def _tagged_boxes(targets: Targets) -> list[int]:
    """Return the boxes to name: all of a few, or else the largest of each class."""
    if targets.boxes is None or targets.box_labels is None:
        return []
    if len(targets.boxes) <= _MAX_TAGGED_BOXES:
        return list(range(len(targets.boxes)))
    by_area = np.argsort(-(targets.boxes[:, 2:] - targets.boxes[:, :2]).prod(1), kind='stable')
    firsts = np.sort(np.unique(targets.box_labels[by_area], return_index=True)[1])
    return by_area[firsts[:_MAX_TAGGED_BOXES]].tolist()


def _draw_pose(axes: Axes, points: np.ndarray, panel: Panel) -> None:
    sides = panel.legend.sides if len(panel.legend.sides) == len(points) else [None] * len(points)
    links = [ends for ends in panel.legend.skeleton if max(ends) < len(points)]
    # A bone from the middle belongs to the side of its other end.
    link_sides = [{sides[start], sides[end]} - {None} for start, end in links]
    colors = [SIDE_COLORS[found.pop() if len(found) == 1 else None] for found in link_sides]
    limbs = [points[list(ends)] for ends in links]
    axes.add_collection(LineCollection(limbs, colors='black', linewidths=1.9), False)
    axes.add_collection(LineCollection(limbs, colors=colors, linewidths=1.2), False)
    dots = [SIDE_COLORS[side] for side in sides]
    axes.scatter(points[:, 0], points[:, 1], 8, dots, edgecolors='black', linewidths=0.4, zorder=3)


def _draw_tokens(axes: Axes, panel: Panel, tokens: np.ndarray, certainty: np.ndarray) -> None:
    """Draw a dot for each token. Its colour shows the class, and its area the probability."""
    height, width = panel.shape
    rows, columns = np.indices(tokens.shape)
    x, y = (columns + 0.5) * width / tokens.shape[1], (rows + 0.5) * height / tokens.shape[0]
    colors = np.full((*tokens.shape, 3), 0.6)
    for label in _tag_top_classes(axes, panel, tokens, 3):
        colors[tokens == label] = panel.legend.color_of(label)
    largest = min(0.6 * 72 * _SIDE / max(tokens.shape), 14) ** 2
    areas = largest * certainty.clip(0.1)
    axes.scatter(x, y, areas, colors.reshape(-1, 3), edgecolors='white', linewidths=0.5)


def _tag_top_classes(axes: Axes, panel: Panel, classes: np.ndarray, limit: int) -> list[int]:
    labels, counts = np.unique(classes[classes >= 0], return_counts=True)
    top = labels[np.argsort(-counts, kind='stable')[:limit]].tolist()
    for number, label in enumerate(top):
        _tag(axes, panel, label, (0, panel.shape[0]), lines_up=len(top) - number)
    return top


def _tag(axes: Axes, panel: Panel, label: int, at: tuple[float, float], lines_up: int = 0) -> None:
    color, name = panel.legend.color_of(label), shorten(panel.legend.name_of(label), 24)
    bbox = {'facecolor': color, 'edgecolor': 'none', 'pad': 1}
    # A character is about a fiftieth of the panel wide. A tag must not reach into the next panel.
    at = max(min(at[0], panel.shape[1] * (1 - len(name) / 46)), min(at[0], 0)), at[1]
    tag = axes.annotate(name, at, (1, 10 * lines_up - 1), textcoords='offset points')
    tag.set(va='top', size=7, c=text_color(color), bbox=bbox, clip_on=True, annotation_clip=False)
