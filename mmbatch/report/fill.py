"""Counts the boxes that ``mmbatch fill`` added, and draws the least certain ones."""

from collections import defaultdict
from collections.abc import Sequence
from itertools import chain, islice, zip_longest
from pathlib import Path

import numpy as np

from mmbatch.datasets.filled import Filled, FoundBox
from mmbatch.report.display.image_grid import draw_page
from mmbatch.report.display.legend import Legend
from mmbatch.report.display.panels import Panel, Targets, shrink
from mmbatch.report.formatting import Values, shorten
from mmbatch.storage.images import read_bgr

_MAX_BOXES = 24
#: The side of the square that is shown around a box, as a multiple of the box's longer side.
_CONTEXT = 3


def count_boxes(found: Sequence[Filled], classes: Sequence[str]) -> list[Values]:
    """Return a row for each class that a source doesn't label."""
    rows: list[Values] = []
    for filled in found:
        by_class = _by_class(filled)
        for label in np.flatnonzero(~filled.source.labelled).tolist():
            boxes = by_class[label]
            rows.append(
                {
                    'source': filled.source.source_name,
                    'class': classes[label],
                    'boxes': len(boxes),
                    'images': len({box.image for box in boxes}),
                    'median_score': boxes[len(boxes) // 2].score if boxes else None,
                    'already_labelled': filled.already_labelled[label],
                }
            )
    return rows


def draw_least_certain(
    found: Sequence[Filled], classes: Sequence[str], path: Path, missing_chars: set[str]
) -> bool:
    """Save the picture, if any box was added. Return whether one was."""
    groups = [
        [(filled, box) for box in boxes[:_MAX_BOXES]]
        for filled in found
        for boxes in _by_class(filled).values()
    ]
    # The sources and classes take turns, so that a common one can't fill the picture.
    groups.sort(key=lambda group: group[0][1].score)
    chosen = islice(filter(None, chain.from_iterable(zip_longest(*groups))), _MAX_BOXES)
    panels = [_panel(filled, box, Legend(classes, (), ())) for filled, box in chosen]
    if panels:
        title = 'The least certain model-labelled boxes of each source and class'
        draw_page(title, panels, path, missing_chars)
    return bool(panels)


def _by_class(filled: Filled) -> dict[int, list[FoundBox]]:
    """Return each class's boxes, from the lowest score to the highest."""
    groups = defaultdict(list)
    for box in sorted(filled.boxes, key=lambda box: box.score):
        groups[box.label].append(box)
    return groups


def _panel(filled: Filled, found: FoundBox, legend: Legend) -> Panel:
    path, box = filled.source.annotations.path(found.image), np.reshape(found.box, (2, 2))
    pixels = read_bgr(path)
    scale = np.array(pixels.shape[1::-1])
    size = np.minimum(_CONTEXT * (box[1] - box[0]).max(), scale).astype(int)
    left, top = corner = (box.mean(0) - size / 2).clip(0, scale - size).astype(int)
    crop = pixels[top : top + size[1], left : left + size[0]]
    targets = Targets(boxes=(box - corner).reshape(1, 4), box_labels=np.array([found.label]))
    caption = f'{shorten(Path(path).name, 32)}\n'
    caption += f'{shorten(filled.source.source_name, 30)}, score {found.score:.2f}'
    return Panel(caption, shrink(crop)[..., ::-1], (size[1], size[0]), targets, legend)
