"""Finds boxes and keypoints whose positions are impossible or unlikely, and left-right swaps."""

import re
from collections.abc import Iterator, Sequence

import numpy as np

from mmbatch.datasets.checks.labels import Finding, Level, indices_of
from mmbatch.datasets.formats.annotations import Annotations

#: How far outside its box a keypoint is a doubt, and a fault, in units of the box's longest side.
_FAR, _TOO_FAR = 0.5, 1.0
#: The share of an image's side by which annotators overshoot its edge.
_OVERSHOOT = 0.05
_SIDES = {'left': 'left', 'l': 'left', 'right': 'right', 'r': 'right'}
#: Pairs whose left-to-right lines point the same way in any pose.
_RIGID = (('eye', 'ear'), ('shoulder', 'hip'), ('eye', 'shoulder'), ('ear', 'shoulder'))
#: Each limb bone, with its parent bone.
_LIMBS = (
    (('shoulder', 'elbow'), ('shoulder', 'hip')),
    (('elbow', 'wrist'), ('shoulder', 'elbow')),
    (('hip', 'knee'), ('shoulder', 'hip')),
    (('knee', 'ankle'), ('hip', 'knee')),
)


def geometry_findings(annotations: Annotations, keypoint_names: Sequence[str]) -> list[Finding]:
    """Return at most one finding for each annotation. Those that aren't finite get none."""
    unreported = np.isfinite(annotations.boxes).all(1) & np.isfinite(annotations.keypoints).all(
        (1, 2)
    )
    unreported &= annotations.image >= 0
    found = []
    with np.errstate(invalid='ignore', divide='ignore', over='ignore'):
        for kind, level, matches, text in _rules(annotations, keypoint_names):
            for index in indices_of(matches & unreported):
                message = _format_message(text, annotations, index)
                found.append(Finding.about(annotations, index, kind, level, message))
            unreported &= ~matches
    return found


def are_all_fractions(annotations: Annotations) -> bool:
    boxes = annotations.boxes[annotations.has_box]
    return bool(len(boxes)) and bool(_are_fractions(boxes).all())


def _are_fractions(boxes: np.ndarray) -> np.ndarray:
    sides = boxes[:, 2:] - boxes[:, :2]
    return (np.abs(boxes[:, :2]) <= 1).all(1) & (sides <= 1.001).all(1) & (sides > 0).all(1)


def _format_message(text: str, annotations: Annotations, index: int) -> str:
    box = annotations.boxes[index]
    given = [*box[:2], *(box[2:] - box[:2])] if annotations.format == 'coco' else box
    return text.format(
        box=f'[{", ".join(f"{value:g}" for value in given)}]',
        image='{:g}×{:g}'.format(*annotations.scales[annotations.image[index]]),
    )


def _rules(
    annotations: Annotations, names: Sequence[str]
) -> Iterator[tuple[str, Level, np.ndarray, str]]:
    low, high, has_box = annotations.boxes[:, :2], annotations.boxes[:, 2:], annotations.has_box
    sides, frame = high - low, annotations.image_scales
    visibility, is_coco = annotations.keypoints[..., 2], annotations.format == 'coco'
    labelled = visibility > 0
    count = labelled.sum(1)
    if is_coco:
        yield 'no_box', 'fault', ~has_box & (count > 0), 'has keypoints but no "bbox"'
    yield 'empty_box', 'fault', has_box & (sides <= 0).any(1), 'has the box {box}, with no area'
    message = 'has the box {box}, which must be in pixels'
    yield 'box_as_fractions', 'fault', has_box & _are_fractions(annotations.boxes), message
    inside = (np.minimum(high, frame) - np.maximum(low, 0)).clip(0).prod(1) / sides.prod(1)
    message = 'has the box {box}, outside the image of {image}'
    yield 'box_off_image', 'fault', inside == 0, message
    if is_coco:
        sure, likely = _as_corners(annotations, frame, labelled)
        message = 'has the box {box}, which fits as x1, y1, x2, y2 but must be x, y, width, height'
        yield 'box_as_corners', 'fault', sure, message
        yield 'box_as_corners', 'doubt', likely, message
    beyond = _distance_outside(annotations.keypoints, low, high) / sides.max(1, keepdims=True)
    far = labelled & (beyond > _FAR) & has_box[:, None]
    # A box holds what is visible, so a hidden keypoint may lie well outside it.
    is_wrong = (far & (beyond > _TOO_FAR) & (visibility > 1)).any(1)
    is_wrong |= (2 * far.sum(1) > count) & (count > 2)
    # Keypoints that run from 0 to 1 lie in the image's corner, which may be near the box.
    is_tiny = (count > 1) & (np.abs(annotations.keypoints[..., :2]).max((1, 2), initial=0) <= 1)
    message = 'has keypoints from 0 to 1, which must be in pixels'
    is_tiny &= has_box & annotations.keypoints[..., :2].any((1, 2))
    yield 'far_keypoints', 'fault', is_tiny, message
    message = 'has keypoints far outside its box {box}'
    # Other datasets may derive a box from a centre and a scale, and not draw it round the body.
    yield 'far_keypoints', 'fault', is_wrong & is_coco, message
    yield 'far_keypoints', 'doubt', far.any(1), message
    message = 'has the box {box}, most of which is outside the image of {image}'
    yield 'box_off_image', 'doubt', inside < 0.5, message
    for message, matches in _swapped_sides(annotations.keypoints, names):
        yield 'left_right', 'doubt', matches, message


def _distance_outside(keypoints: np.ndarray, low: np.ndarray, high: np.ndarray) -> np.ndarray:
    """Return (M, K) distances in pixels of keypoints outside their box, negative inside it."""
    x, y = keypoints[..., 0], keypoints[..., 1]
    low, high = low.astype(np.float32), high.astype(np.float32)
    across = np.maximum(low[:, :1] - x, x - high[:, :1])
    return np.maximum(across, np.maximum(low[:, 1:] - y, y - high[:, 1:]))


def _as_corners(
    annotations: Annotations, frame: np.ndarray, labelled: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    """Return masks of the boxes that are surely, and likely, x1, y1, x2, y2 and not x, y, w, h."""
    low, high = annotations.boxes[:, :2], annotations.boxes[:, 2:]
    corner = high - low
    fits = (corner > low).all(1) & (corner <= frame + 1).all(1) & annotations.has_box
    slack = 0.1 * (corner - low).max(1, keepdims=True)
    fits &= ~(labelled & (_distance_outside(annotations.keypoints, low, corner) > slack)).any(1)
    sure = fits & (high > frame * (1 + _OVERSHOOT)).any(1)
    # If many boxes are surely corners, the tool that wrote them did the same for all boxes.
    num_boxes = annotations.has_box.sum()
    if sure.sum() >= max(3, 0.1 * num_boxes) and fits.sum() >= 0.9 * num_boxes:
        return fits, fits
    likely, rows = np.zeros_like(sure), np.flatnonzero(fits & (labelled.sum(1) >= 8))
    if len(rows):
        points = np.where(labelled[rows, :, None], annotations.keypoints[rows, :, :2], np.nan)
        spanned = (np.nanmax(points, 1) - np.nanmin(points, 1)).prod(1)
        tight = (corner - low)[rows].prod(1)
        likely[rows] = (spanned > 0.4 * tight) & (corner[rows].prod(1) > 2 * tight)
    return sure, likely


def side_and_part(name: str) -> tuple[str | None, str]:
    """Split a name such as left_eye, L_Eye or leftEye into its side (or None) and the rest."""
    words = [word.lower() for word in re.findall(r'[A-Z]+(?![a-z])|[A-Z]?[a-z]+|\d+', name)]
    side = next((_SIDES[word] for word in words if word in _SIDES), None)
    return side, ' '.join(word for word in words if word not in _SIDES)


def _swapped_sides(keypoints: np.ndarray, names: Sequence[str]) -> Iterator[tuple[str, np.ndarray]]:
    """Yield each sign of a swap, with a mask of the (M, K, 3) ``keypoints`` that show it.

    Where all of a body is swapped, only a face shows it: the rest looks as it would from behind.
    """
    indices = {side_and_part(name): index for index, name in enumerate(names)}

    def point(side: str | None, part: str) -> np.ndarray:
        """Return the keypoint of each annotation as x + iy, or NaN where it has no label."""
        if (side, part) not in indices:
            return np.full(len(keypoints), np.nan, np.complex64)
        x, y, visibility = keypoints[:, indices[side, part]].T
        return np.where(visibility > 0, x + 1j * y, np.nan)

    parts = {part for pair in (*_RIGID, *(bone for bone, _ in _LIMBS)) for part in pair}
    left, right = ({part: point(side, part) for part in parts} for side in ('left', 'right'))
    across = {part: left[part] - right[part] for part in parts}
    # With the eyes level and the left one on our right, the nose is below them.
    nose = (point(None, 'nose') - (left['eye'] + right['eye']) / 2) / across['eye']
    is_clear = (abs(across['eye']) >= 4) & (abs(nose.real) < 0.75)
    yield (
        'has a mirrored face: its left eye is where the right one belongs',
        is_clear & (nose.imag < -0.2),
    )

    def length(upper: str, lower: str) -> np.ndarray:
        return (abs(left[upper] - left[lower]) + abs(right[upper] - right[lower])) / 2

    for upper, lower in _RIGID:
        rotation = across[upper] / across[lower]
        # Seen from the side, a pair is narrow and may point either way.
        least = np.maximum((0.2 if upper == 'shoulder' else 0.1) * length(upper, lower), 4)
        is_wide = np.minimum(abs(across[upper]), abs(across[lower])) > least
        yield _crossed(upper, lower), is_wide & (rotation.real < -0.7 * abs(rotation))
    for (upper, lower), other in _LIMBS:
        crosswise = (abs(left[upper] - right[lower]) + abs(right[upper] - left[lower])) / 2
        # Folded arms and crossed legs cross too, but their bones are no longer than usual.
        is_long = length(upper, lower) > (1.0 if 'hip' in other[1] else 1.3) * length(*other)
        yield _crossed(upper, lower), is_long & (crosswise < 0.7 * length(upper, lower))


def _crossed(upper: str, lower: str) -> str:
    return f'has left and right one way round at its {upper}s, and the other at its {lower}s'
