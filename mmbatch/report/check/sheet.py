"""Draws the worst images as their files hold them, with their labels."""

from collections.abc import Iterator, Sequence
from itertools import chain, islice, zip_longest
from pathlib import Path

import numpy as np

from mmbatch.datasets.checks.labels import KINDS
from mmbatch.datasets.checks.survey import Survey
from mmbatch.errors import InputError
from mmbatch.report.check.checked import Checked
from mmbatch.report.check.masks import MaskClasses
from mmbatch.report.display.canvas import shortened
from mmbatch.report.display.legend import Legend, legend_of
from mmbatch.report.display.picture import draw_page
from mmbatch.report.display.targets import Targets
from mmbatch.report.display.tiles import Tile, shrunk
from mmbatch.report.wording import number
from mmbatch.storage.images import read_image

_MOST = 24

#: An image, the annotations to draw on it (None for all), and what is said of it.
_Shown = tuple[Survey, int, Sequence[int] | None, str]


def draw_sheets(checked: Checked, path: Path, missing: set[str]) -> list[Path]:
    """Save the findings at ``path``, and the highest losses beside it, if there are any."""
    sheets = {
        path: ('Faults and doubts, with the labels concerned', _of_findings(checked)),
        path.with_stem(f'{path.stem}_loss'): (
            'The highest losses of each source',
            _of_losses(checked),
        ),
    }
    saved, legends = [], dict[int, Legend]()
    for file, (title, groups) in sheets.items():
        # By turns, so that one common kind or one large source doesn't fill the sheet.
        turns: Iterator[_Shown] = filter(None, chain.from_iterable(zip_longest(*groups)))
        drawn = filter(None, (_tile(shown, legends) for shown in turns))
        if tiles := list(islice(drawn, _MOST)):
            draw_page(title, tiles, file, missing)
            saved.append(file)
    return saved


def _of_findings(checked: Checked) -> list[list[_Shown]]:
    groups: dict[tuple[str, str], list[_Shown]] = {}
    for one, found in checked.findings():
        if found.image is not None and not found.kind.endswith('_file'):
            own = None if found.annotation is None else [found.annotation]
            shown = one, found.image, own, f'{found.level.title()}: {KINDS[found.kind]}'
            groups.setdefault((found.level, found.kind), []).append(shown)
    return list(groups.values())


def _of_losses(checked: Checked) -> Iterator[list[_Shown]]:
    for losses in checked.losses:
        one, group = losses.survey, list[_Shown]()
        for index in np.argsort(-losses.values, kind='stable')[:_MOST].tolist():
            if np.isfinite(loss := losses.values[index]) and losses.images[index] >= 0:
                id_ = losses.annotations.get(index)
                own = (
                    [one.labels.ids.index(id_)]
                    if id_ is not None and id_ in one.labels.ids
                    else None
                )
                group.append((one, int(losses.images[index]), own, f'Loss {number(loss)}'))
        yield group


def _tile(shown: _Shown, legends: dict[int, Legend]) -> Tile | None:
    one, image, places, said = shown
    labels = one.labels
    try:
        pixels = read_image(labels.files[image])
    except InputError:
        return None
    if id(one) not in legends:
        legends[id(one)] = legend_of(one.dataset, labels.keypoint_names)
    own = np.flatnonzero(labels.image == image) if places is None else np.array(places)
    boxed = own[labels.has_box[own]]
    targets = Targets(boxes=labels.boxes[boxed])
    if len(boxed) and (labels.box_classes[boxed] >= 0).all():
        targets.box_labels = labels.box_classes[boxed]
    if labels.keypoints.size:
        points = labels.keypoints[own]
        targets.keypoints = np.where(points[..., 2:] > 0, points[..., :2], np.nan)
    if labels.masks and (mask := labels.masks[image]):
        classes = MaskClasses(one.dataset).read(mask)
        targets.classes = None if classes is None else shrunk(classes.astype(np.int16), exact=True)
    if labels.image_classes and (given := labels.image_classes[image]) is not None:
        said += ', labelled ' + ', '.join(map(legends[id(one)].name_of, np.ravel(given).tolist()))  # type: ignore[call-overload]
    name = shortened('/'.join(Path(labels.files[image]).parts[-2:]), 42)
    caption, rgb = f'{name}\n{shortened(said, 44)}', shrunk(pixels)[..., ::-1]
    return Tile(caption, rgb, pixels.shape[:2], targets, legends[id(one)], shows_outside=True)  # type: ignore[arg-type]
