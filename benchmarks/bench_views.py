"""Test-time views.

Each side starts from a decoded image of its own kind and ends with one array of 224-pixel views.
"""

from collections.abc import Iterator

import cv2
import numpy as np
from PIL import Image

from benchmarks.harness import Case
from benchmarks.plain_views import plain_views
from mmbatch import MultiCropViews


def views_case(height: int, width: int, box_count: int, multi_crop: bool) -> Case:
    rng = np.random.default_rng(0)
    array = cv2.resize(rng.integers(256, size=(40, 40, 3), dtype=np.uint8), (width, height))
    corners = rng.random((box_count, 2)) * 0.5
    boxes = (np.hstack([corners, corners + 0.45]) * (width, height, width, height)).tolist()
    image, step = Image.fromarray(array), MultiCropViews(224, multi_crop)
    return Case(
        f'{1 + 2 * box_count + 11 * multi_crop} view(s) of {height}×{width}, {box_count} boxes',
        'Pillow and torchvision',
        lambda: plain_views(image, 224, boxes, multi_crop),
        lambda: step(dict(img=array, bboxes=boxes))['img'],
        lambda peer, ours: np.testing.assert_allclose(ours, peer.astype(float), atol=1),
        threaded=False,
        repeats=21,
    )


def cases() -> Iterator[Case]:
    yield views_case(375, 500, 2, True)
    yield views_case(333, 1001, 20, False)
    yield views_case(3000, 4000, 2, True)
