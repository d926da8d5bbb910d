"""The definition of ``MultiCropViews``, rendered plainly with Pillow and torchvision."""

import numpy as np
from PIL import Image
from torchvision.transforms import functional as F


def plain_views(image: Image.Image, size: int, boxes: list, multi_crop: bool) -> np.ndarray:
    views = [F.center_crop(F.resize(image, round(1.3 * size)), size)]
    for x1, y1, x2, y2 in boxes:
        side = max(1, round(1.2 * max(x2 - x1, y2 - y1)))
        left, top = round((x1 + x2 - side) / 2), round((y1 + y2 - side) / 2)
        square = F.resized_crop(image, top, left, side, side, [size, size])
        views += [square, F.hflip(square)]
    if multi_crop:
        views += [F.hflip(views[0]), *F.ten_crop(F.resize(image, round(1.14 * size)), size)]
    return np.stack([np.asarray(view) for view in views])
