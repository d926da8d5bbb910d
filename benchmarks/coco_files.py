"""Writes made-up COCO files of any size, with outlines about as long as COCO's."""

import json
from pathlib import Path

import cv2
import numpy as np

#: The numbers of images and of annotations in a file of the size of COCO's training boxes.
IMAGES, BOXES = 120_000, 860_000
#: The number of people in COCO's training keypoints.
PEOPLE = 262_000
CLASSES = tuple(f'class {number}' for number in range(80))
_SHAPES = 5000


def write_coco(
    path: Path, images: int = IMAGES, boxes: int = BOXES, keypoints: bool = False, seed: int = 0
) -> Path:
    """Write a file whose annotations each have a box and a polygon, and maybe 17 keypoints."""
    rng = np.random.default_rng(seed)
    # Formatting numbers is slow, so shapes are reused. A parser still makes each number anew.
    shapes = [json.dumps(_shape(rng, keypoints), separators=',:')[1:-1] for _ in range(_SHAPES)]
    names = ('person',) if keypoints else CLASSES
    owners, labels = rng.integers(images, size=boxes), rng.integers(len(names), size=boxes) + 1
    annotations = ','.join(
        f'{{{shapes[row % _SHAPES]},"image_id":{image},"category_id":{label},"id":{row + 1}}}'
        for row, (image, label) in enumerate(zip(owners.tolist(), labels.tolist(), strict=True))
    )
    listed = [dict(id=n, file_name=f'{n:012}.jpg', width=640, height=480) for n in range(images)]
    categories = [dict(id=number, name=name) for number, name in enumerate(names, 1)]
    path.write_text(
        f'{{"images":{json.dumps(listed)},"annotations":[{annotations}],'
        f'"categories":{json.dumps(categories)}}}'
    )
    return path


def link_images(folder: Path, images: int = IMAGES) -> None:
    """Give each image of such a file a link to one drawn photo."""
    folder.mkdir(parents=True)
    pixels = np.random.default_rng(0).integers(256, size=(12, 16, 3), dtype=np.uint8)
    cv2.imwrite(str(folder / 'photo.jpg'), cv2.resize(pixels, (640, 480)))
    for number in range(images):
        (folder / f'{number:012}.jpg').symlink_to('photo.jpg')


def _shape(rng: np.random.Generator, keypoints: bool) -> dict[str, object]:
    size = rng.uniform(16, 200, 2).round(2)
    corner = rng.uniform(0, [640, 480] - size).round(2)
    outline = corner + size * rng.random((rng.integers(6, 40), 2))
    shape = dict(segmentation=[outline.round(2).ravel().tolist()], iscrowd=0)
    shape |= dict(area=round(size.prod() / 2, 4), bbox=[*corner.tolist(), *size.tolist()])
    if keypoints:
        points = np.c_[corner + size * rng.random((17, 2)), np.full(17, 2)].astype(int)
        shape |= dict(keypoints=points.ravel().tolist(), num_keypoints=17)
    return shape
