"""The test-time views of an image, which ``MultiCropViews`` describes."""

import cv2
import numpy as np

from mmbatch.ops.resizing.image import resize_image

#: The short side, in views' sides, to which the image is resized for the centre and the ten-crop.
CENTRE_ZOOM, TEN_CROP_ZOOM = 1.3, 1.14
#: The margin on each side of a box, as a part of its long side.
MARGIN = 0.1


def make_views(
    image: np.ndarray, boxes: np.ndarray, size: int, multi_crop: bool, interpolation: str
) -> np.ndarray:
    """(views, size, size, C) from an (H, W, C) image and its (N, 4) boxes, in pixels."""
    centre = _five_crops(_zoomed(image, CENTRE_ZOOM * size, interpolation), size)[-1]
    views = [centre]
    for box in boxes:
        square = resize_image(_square_around(image, box), (size, size), interpolation)
        views += [square, _mirrored(square)]
    if multi_crop:
        zoomed = _zoomed(image, TEN_CROP_ZOOM * size, interpolation)
        views += [_mirrored(centre)]
        views += [*_five_crops(zoomed, size), *_five_crops(_mirrored(zoomed), size)]
    return np.stack(views)


def _zoomed(image: np.ndarray, side: float, interpolation: str) -> np.ndarray:
    """Resized so that its short side is ``side``."""
    height, width = image.shape[:2]
    new, old = round(side), min(height, width)
    return resize_image(image, (new * width // old, new * height // old), interpolation)


def _mirrored(image: np.ndarray) -> np.ndarray:
    return cv2.flip(image, 1).reshape(image.shape)


def _five_crops(image: np.ndarray, size: int) -> list[np.ndarray]:
    """The four corners, row by row, and then the centre."""
    bottom, right = image.shape[0] - size, image.shape[1] - size
    corners = [(y, x) for y in (0, bottom) for x in (0, right)]
    corners.append((round(bottom / 2), round(right / 2)))
    return [image[y : y + size, x : x + size] for y, x in corners]


def _square_around(image: np.ndarray, box: np.ndarray) -> np.ndarray:
    """The whole pixels of the square with the box's centre and a margin, black off the image."""
    x1, y1, x2, y2 = box.tolist()
    side = max(1, round(max(x2 - x1, y2 - y1) * (1 + 2 * MARGIN)))
    left, top = round((x1 + x2 - side) / 2), round((y1 + y2 - side) / 2)
    inside = image[max(top, 0) : max(top + side, 0), max(left, 0) : max(left + side, 0)]
    square = np.zeros((side, side, image.shape[2]), image.dtype)
    square[max(-top, 0) :, max(-left, 0) :][: inside.shape[0], : inside.shape[1]] = inside
    return square
