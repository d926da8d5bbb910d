"""Draws stick figures with COCO keypoint annotations: ``python -m mmbatch.demo.stick_figures DIR``.

The sets are a large one by day, a small one by night, and an unseen one of each kind.
"""

import argparse
import json
from pathlib import Path

import cv2
import numpy as np

SIDE = 96
#: Each set's number of images, and the share of them that is drawn by night.
SETS = {
    'day': (2000, 0.0),
    'night': (100, 1.0),
    'unseen_day': (100, 0.0),
    'unseen_night': (100, 1.0),
}
#: Pairs of COCO's keypoints to join, each with a BGR colour that tells it from the others.
LIMBS = {
    (5, 6): (150, 150, 150),
    (11, 12): (150, 110, 110),
    (5, 11): (110, 150, 110),
    (6, 12): (110, 110, 150),
    (5, 7): (40, 40, 230),
    (7, 9): (30, 150, 250),
    (6, 8): (230, 70, 40),
    (8, 10): (230, 210, 40),
    (11, 13): (50, 190, 50),
    (13, 15): (30, 220, 210),
    (12, 14): (200, 50, 160),
    (14, 16): (170, 110, 255),
}
_FACE = np.array([[0, 0], [0.03, -0.025], [-0.03, -0.025], [0.07, 0], [-0.07, 0]]) + [0, -0.42]
_PAIRED = ('eye', 'ear', 'shoulder', 'elbow', 'wrist', 'hip', 'knee', 'ankle')
_NAMES = ['nose', *(f'{side}_{part}' for part in _PAIRED for side in ('left', 'right'))]


def draw_sets(folder: Path, sets: dict[str, tuple[int, float]] = SETS) -> None:
    """Write ``<name>/`` and ``<name>.json`` into ``folder`` for each set."""
    for number, (name, (count, night_share)) in enumerate(sets.items()):
        rng = np.random.default_rng(number)
        (folder / name).mkdir(parents=True, exist_ok=True)
        images, annotations = [], []
        for index in range(count):
            keypoints = _place(_pose(rng), rng)
            night = int((index + 1) * night_share) > int(index * night_share)
            file_name = f'{index:04}.png'
            encoded = cv2.imencode('.png', _paint(keypoints, night, rng))[1]
            encoded.tofile(folder / name / file_name)
            images.append({'id': index + 1, 'file_name': file_name, 'width': SIDE, 'height': SIDE})
            annotations.append({'id': index + 1, 'image_id': index + 1, **_annotate(keypoints)})
        categories = [{'id': 1, 'name': 'person', 'supercategory': 'person', 'keypoints': _NAMES}]
        coco = {'images': images, 'annotations': annotations, 'categories': categories}
        (folder / f'{name}.json').write_text(json.dumps(coco))


def _pose(rng: np.random.Generator) -> np.ndarray:
    """Return (17, 2) keypoints of a figure about 1 high, which faces us and does star jumps."""
    points = np.zeros((17, 2))
    points[:5] = _FACE
    jump = rng.uniform(0.2, 2.1)
    arms, legs = (5, (0.12, -0.28), 0.17, jump), (11, (0.08, 0.04), 0.22, jump / 3)
    for left, (x, y), length, lift in arms, legs:
        for root, side in (left, 1), (left + 1, -1):
            angles = lift + rng.uniform(-0.12, 0.12, 2)
            bones = length * np.c_[side * np.sin(angles), np.cos(angles)]
            points[[root, root + 2, root + 4]] = np.cumsum([(side * x, y), *bones], axis=0)
    return points


def _place(points: np.ndarray, rng: np.random.Generator) -> np.ndarray:
    rotation = cv2.getRotationMatrix2D((0, 0), rng.uniform(-15, 15), SIDE * rng.uniform(0.55, 0.8))
    points = points @ rotation[:, :2].T
    return points + rng.uniform(7 - points.min(0), SIDE - 7 - points.max(0))


def _paint(keypoints: np.ndarray, night: bool, rng: np.random.Generator) -> np.ndarray:
    patches = rng.integers(*((10, 50) if night else (170, 210)), (4, 4, 3), dtype=np.uint8)
    image = cv2.resize(patches, (SIDE, SIDE))
    draw_skeleton(image, keypoints, thickness=5)
    return image


def draw_skeleton(
    image: np.ndarray,
    keypoints: np.ndarray,
    thickness: int,
    color: tuple[int, int, int] | None = None,
) -> None:
    """Draw (17, 2) keypoints into a BGR image, as a figure or an outline in ``color``."""
    # OpenCV takes ints, with `shift` bits of them after the point.
    points = [tuple(point) for point in np.round(keypoints * 16).astype(int).tolist()]
    for (start, end), limb_color in LIMBS.items():
        ink = color or limb_color
        cv2.line(image, points[start], points[end], ink, thickness, cv2.LINE_AA, shift=4)
    radius = round(8 * float(np.linalg.norm(keypoints[3] - keypoints[4])))
    fill = thickness if color else -1
    cv2.circle(image, points[0], radius, color or (90, 140, 200), fill, cv2.LINE_AA, shift=4)


def _annotate(keypoints: np.ndarray) -> dict[str, object]:
    corner = keypoints.min(0) - 4
    size = keypoints.max(0) + 4 - corner
    return {
        'category_id': 1,
        'iscrowd': 0,
        'num_keypoints': 17,
        'keypoints': np.c_[keypoints, np.full(17, 2)].round(2).ravel().tolist(),
        'bbox': np.r_[corner, size].round(2).tolist(),
        # mmpose's estimate of the part of a box that a person fills.
        'area': round(0.53 * float(size.prod()), 2),
    }


if __name__ == '__main__':
    parser = argparse.ArgumentParser(description="Draw the pose demo's data.")
    parser.add_argument('folder', type=Path)
    draw_sets(parser.parse_args().folder)
