"""Finds boxes and keypoints that can't be where their annotations put them."""

from collections.abc import Iterator

import numpy as np

from mmbatch.datasets.checks.labels import Finding, Labels, Level, places_of
from mmbatch.datasets.checks.sides import swapped_sides

#: In longest sides of its box, how far outside it a keypoint is doubted, and can't be right.
_FAR, _TOO_FAR = 0.5, 1.0
#: The share of an image's side by which annotators overshoot its edge.
_OVERSHOOT = 0.05


def geometry_findings(labels: Labels) -> list[Finding]:
    """At most one for each annotation. Values that aren't finite are the reader's to report."""
    is_open = np.isfinite(labels.boxes).all(1) & np.isfinite(labels.keypoints).all((1, 2))
    is_open &= labels.image >= 0
    found = []
    with np.errstate(invalid='ignore', divide='ignore', over='ignore'):
        for kind, level, holds, text in _rules(labels):
            for place in places_of(holds & is_open):
                found.append(labels.about(place, kind, level, _filled(text, labels, place)))
            is_open &= ~holds
        for pair, holds in swapped_sides(labels.keypoints, labels.keypoint_names):
            for place in places_of(holds & is_open):
                found.append(labels.about(place, 'left_right', 'doubt', pair))
            is_open &= ~holds
    return found


def are_all_fractions(labels: Labels) -> bool:
    boxes = labels.boxes[labels.has_box]
    return bool(len(boxes)) and bool(_are_fractions(boxes).all())


def _are_fractions(boxes: np.ndarray) -> np.ndarray:
    sides = boxes[:, 2:] - boxes[:, :2]
    return (np.abs(boxes[:, :2]) <= 1).all(1) & (sides <= 1.001).all(1) & (sides > 0).all(1)


def _filled(text: str, labels: Labels, place: int) -> str:
    box = labels.boxes[place]
    given = [*box[:2], *(box[2:] - box[:2])] if labels.is_coco else box
    return text.format(
        box=f'[{", ".join(f"{value:g}" for value in given)}]',
        image='{:g}×{:g}'.format(*labels.scales[labels.image[place]]),
    )


def _rules(labels: Labels) -> Iterator[tuple[str, Level, np.ndarray, str]]:
    low, high, has_box = labels.boxes[:, :2], labels.boxes[:, 2:], labels.has_box
    sides, frame = high - low, labels.frames
    visibility = labels.keypoints[..., 2]
    labelled = visibility > 0
    count = labelled.sum(1)
    if labels.is_coco:
        yield 'no_box', 'fault', ~has_box & (count > 0), 'has keypoints but no "bbox"'
    yield 'empty_box', 'fault', has_box & (sides <= 0).any(1), 'has the box {box}, with no area'
    told = 'has the box {box}, which must be in pixels'
    yield 'box_as_fractions', 'fault', has_box & _are_fractions(labels.boxes), told
    inside = (np.minimum(high, frame) - np.maximum(low, 0)).clip(0).prod(1) / sides.prod(1)
    told = 'has the box {box}, outside the image of {image}'
    yield 'box_off_image', 'fault', inside == 0, told
    if labels.is_coco:
        sure, likely = _as_corners(labels, frame, labelled)
        told = 'has the box {box}, which fits as x1, y1, x2, y2 but must be x, y, width, height'
        yield 'box_as_corners', 'fault', sure, told
        yield 'box_as_corners', 'doubt', likely, told
    beyond = _beyond(labels.keypoints, low, high) / sides.max(1, keepdims=True)
    far = labelled & (beyond > _FAR) & has_box[:, None]
    # A box holds what is visible, so a hidden keypoint may lie well outside it.
    is_wrong = (far & (beyond > _TOO_FAR) & (visibility > 1)).any(1)
    is_wrong |= (2 * far.sum(1) > count) & (count > 2)
    # Keypoints that run from 0 to 1 lie in the image's corner, which may be near the box.
    is_tiny = (count > 1) & (np.abs(labels.keypoints[..., :2]).max((1, 2), initial=0) <= 1)
    told = 'has keypoints from 0 to 1, which must be in pixels'
    yield 'far_keypoints', 'fault', is_tiny & has_box & labels.keypoints[..., :2].any((1, 2)), told
    told = 'has keypoints far outside its box {box}'
    # Other datasets may derive a box from a centre and a scale, and not draw it round the body.
    yield 'far_keypoints', 'fault', is_wrong & labels.is_coco, told
    yield 'far_keypoints', 'doubt', far.any(1), told
    told = 'has the box {box}, most of which is outside the image of {image}'
    yield 'box_off_image', 'doubt', inside < 0.5, told


def _beyond(keypoints: np.ndarray, low: np.ndarray, high: np.ndarray) -> np.ndarray:
    """(M, K), the pixels by which each keypoint is outside its box, or negative inside it."""
    x, y = keypoints[..., 0], keypoints[..., 1]
    low, high = low.astype(np.float32), high.astype(np.float32)
    across = np.maximum(low[:, :1] - x, x - high[:, :1])
    return np.maximum(across, np.maximum(low[:, 1:] - y, y - high[:, 1:]))


def _as_corners(
    labels: Labels, frame: np.ndarray, labelled: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    """Where the width and height are surely the far corner, and where they are likely to be."""
    low, high = labels.boxes[:, :2], labels.boxes[:, 2:]
    corner = high - low
    fits = (corner > low).all(1) & (corner <= frame + 1).all(1) & labels.has_box
    slack = 0.1 * (corner - low).max(1, keepdims=True)
    fits &= ~(labelled & (_beyond(labels.keypoints, low, corner) > slack)).any(1)
    sure = fits & (high > frame * (1 + _OVERSHOOT)).any(1)
    # A tool that writes corners writes them for every box, also where nothing shows it.
    if (
        sure.sum() >= max(3, 0.1 * labels.has_box.sum())
        and fits.sum() >= 0.9 * labels.has_box.sum()
    ):
        return fits, fits
    likely, places = np.zeros_like(sure), np.flatnonzero(fits & (labelled.sum(1) >= 8))
    if len(places):
        points = np.where(labelled[places, :, None], labels.keypoints[places, :, :2], np.nan)
        spanned = (np.nanmax(points, 1) - np.nanmin(points, 1)).prod(1)
        tight = (corner - low)[places].prod(1)
        likely[places] = (spanned > 0.4 * tight) & (corner[places].prod(1) > 2 * tight)
    return sure, likely
