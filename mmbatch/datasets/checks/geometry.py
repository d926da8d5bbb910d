"""Finds boxes and keypoints whose positions are impossible or unlikely."""

from collections.abc import Iterator

import numpy as np

from mmbatch.datasets.checks.labels import Finding, Labels, Level, indices_of
from mmbatch.datasets.checks.sides import swapped_sides

#: How far outside its box a keypoint is a doubt, and a fault, in units of the box's longest side.
_FAR, _TOO_FAR = 0.5, 1.0
#: The share of an image's side by which annotators overshoot its edge.
_OVERSHOOT = 0.05


def geometry_findings(labels: Labels) -> list[Finding]:
    """Return at most one finding for each annotation. The readers report non-finite values."""
    unreported = np.isfinite(labels.boxes).all(1) & np.isfinite(labels.keypoints).all((1, 2))
    unreported &= labels.image >= 0
    found = []
    with np.errstate(invalid='ignore', divide='ignore', over='ignore'):
        for kind, level, matches, text in _rules(labels):
            for index in indices_of(matches & unreported):
                message = _format_message(text, labels, index)
                found.append(labels.finding_for(index, kind, level, message))
            unreported &= ~matches
    return found


def are_all_fractions(labels: Labels) -> bool:
    boxes = labels.boxes[labels.has_box]
    return bool(len(boxes)) and bool(_are_fractions(boxes).all())


def _are_fractions(boxes: np.ndarray) -> np.ndarray:
    sides = boxes[:, 2:] - boxes[:, :2]
    return (np.abs(boxes[:, :2]) <= 1).all(1) & (sides <= 1.001).all(1) & (sides > 0).all(1)


def _format_message(text: str, labels: Labels, index: int) -> str:
    box = labels.boxes[index]
    given = [*box[:2], *(box[2:] - box[:2])] if labels.is_coco else box
    return text.format(
        box=f'[{", ".join(f"{value:g}" for value in given)}]',
        image='{:g}×{:g}'.format(*labels.scales[labels.image[index]]),
    )


def _rules(labels: Labels) -> Iterator[tuple[str, Level, np.ndarray, str]]:
    low, high, has_box = labels.boxes[:, :2], labels.boxes[:, 2:], labels.has_box
    sides, frame = high - low, labels.image_scales
    visibility = labels.keypoints[..., 2]
    labelled = visibility > 0
    count = labelled.sum(1)
    if labels.is_coco:
        yield 'no_box', 'fault', ~has_box & (count > 0), 'has keypoints but no "bbox"'
    yield 'empty_box', 'fault', has_box & (sides <= 0).any(1), 'has the box {box}, with no area'
    message = 'has the box {box}, which must be in pixels'
    yield 'box_as_fractions', 'fault', has_box & _are_fractions(labels.boxes), message
    inside = (np.minimum(high, frame) - np.maximum(low, 0)).clip(0).prod(1) / sides.prod(1)
    message = 'has the box {box}, outside the image of {image}'
    yield 'box_off_image', 'fault', inside == 0, message
    if labels.is_coco:
        sure, likely = _as_corners(labels, frame, labelled)
        message = 'has the box {box}, which fits as x1, y1, x2, y2 but must be x, y, width, height'
        yield 'box_as_corners', 'fault', sure, message
        yield 'box_as_corners', 'doubt', likely, message
    beyond = _distance_outside(labels.keypoints, low, high) / sides.max(1, keepdims=True)
    far = labelled & (beyond > _FAR) & has_box[:, None]
    # A box holds what is visible, so a hidden keypoint may lie well outside it.
    is_wrong = (far & (beyond > _TOO_FAR) & (visibility > 1)).any(1)
    is_wrong |= (2 * far.sum(1) > count) & (count > 2)
    # Keypoints that run from 0 to 1 lie in the image's corner, which may be near the box.
    is_tiny = (count > 1) & (np.abs(labels.keypoints[..., :2]).max((1, 2), initial=0) <= 1)
    message = 'has keypoints from 0 to 1, which must be in pixels'
    is_tiny &= has_box & labels.keypoints[..., :2].any((1, 2))
    yield 'far_keypoints', 'fault', is_tiny, message
    message = 'has keypoints far outside its box {box}'
    # Other datasets may derive a box from a centre and a scale, and not draw it round the body.
    yield 'far_keypoints', 'fault', is_wrong & labels.is_coco, message
    yield 'far_keypoints', 'doubt', far.any(1), message
    message = 'has the box {box}, most of which is outside the image of {image}'
    yield 'box_off_image', 'doubt', inside < 0.5, message
    for message, matches in swapped_sides(labels.keypoints, labels.keypoint_names):
        yield 'left_right', 'doubt', matches, message


def _distance_outside(keypoints: np.ndarray, low: np.ndarray, high: np.ndarray) -> np.ndarray:
    """Return (M, K) distances in pixels of keypoints outside their box, negative inside it."""
    x, y = keypoints[..., 0], keypoints[..., 1]
    low, high = low.astype(np.float32), high.astype(np.float32)
    across = np.maximum(low[:, :1] - x, x - high[:, :1])
    return np.maximum(across, np.maximum(low[:, 1:] - y, y - high[:, 1:]))


def _as_corners(
    labels: Labels, frame: np.ndarray, labelled: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    """Return masks of the boxes that are surely, and likely, x1, y1, x2, y2 and not x, y, w, h."""
    low, high = labels.boxes[:, :2], labels.boxes[:, 2:]
    corner = high - low
    fits = (corner > low).all(1) & (corner <= frame + 1).all(1) & labels.has_box
    slack = 0.1 * (corner - low).max(1, keepdims=True)
    fits &= ~(labelled & (_distance_outside(labels.keypoints, low, corner) > slack)).any(1)
    sure = fits & (high > frame * (1 + _OVERSHOOT)).any(1)
    # If many boxes are surely corners, the tool that wrote them did the same for all boxes.
    num_boxes = labels.has_box.sum()
    if sure.sum() >= max(3, 0.1 * num_boxes) and fits.sum() >= 0.9 * num_boxes:
        return fits, fits
    likely, rows = np.zeros_like(sure), np.flatnonzero(fits & (labelled.sum(1) >= 8))
    if len(rows):
        points = np.where(labelled[rows, :, None], labels.keypoints[rows, :, :2], np.nan)
        spanned = (np.nanmax(points, 1) - np.nanmin(points, 1)).prod(1)
        tight = (corner - low)[rows].prod(1)
        likely[rows] = (spanned > 0.4 * tight) & (corner[rows].prod(1) > 2 * tight)
    return sure, likely
