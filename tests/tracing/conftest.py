import json

import cv2
import numpy as np
import pytest
from PIL import Image

from mmbatch import compat

SIZES = [(160, 120), (90, 150), (128, 128), (300, 110), (57, 43), (140, 100)]


@pytest.fixture(scope='module')
def folder(tmp_path_factory):
    """Smooth images with edges, in COCO's format. One is a PNG, and one has an EXIF turn."""
    compat.apply()
    path, draws = tmp_path_factory.mktemp('swapping'), np.random.default_rng(0)
    images, labels = [], []
    for number, (width, height) in enumerate(SIZES):
        pixels = cv2.resize(draws.integers(0, 256, (6, 6, 3), np.uint8), (width, height))
        for _ in range(1 + number % 3):
            (x, y), (w, h) = draws.integers(0, 20, 2).tolist(), (width // 2, height // 2)
            cv2.rectangle(pixels, (x, y), (x + w, y + h), draws.integers(0, 256, 3).tolist(), -1)
            points = np.c_[draws.uniform((x, y), (x + w, y + h), (17, 2)), np.full(17, 2)]
            labels.append(
                dict(id=len(labels), image_id=number, category_id=1, iscrowd=0, num_keypoints=17)
                | dict(bbox=[x, y, w, h], area=w * h, keypoints=points.ravel().tolist())
                | dict(segmentation=[[x, y, x + w, y + 3, x + w // 2, y + h]])
            )
        name, image, exif = (
            f'{number}.{"png" if number == 1 else "jpg"}',
            Image.fromarray(pixels),
            Image.Exif(),
        )
        if number == 5:
            exif[274], image = 6, image.transpose(Image.Transpose.ROTATE_90)
        image.save(path / name, exif=exif)
        images.append(dict(id=number, file_name=name, width=width, height=height))
    content = dict(
        info={}, images=images, annotations=labels, categories=[dict(id=1, name='person')]
    )
    (path / 'coco.json').write_text(json.dumps(content))
    (path / 'list.txt').write_text(''.join(f'{image["file_name"]} 0\n' for image in images))
    return path
