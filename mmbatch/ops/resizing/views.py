"""Makes the test-time views of an image, which ``MultiCropViews`` describes."""

import cv2
import numpy as np

from mmbatch.ops.resizing.image import resize_image

#: For the centre crop and the ten-crop, the image's short side is resized to this × the view's.
CENTER_ZOOM, TEN_CROP_ZOOM = 1.3, 1.14
#: The margin on each side of a box, as a fraction of its long side.
MARGIN = 0.1


def make_views(
    image: np.ndarray, boxes: np.ndarray, size: int, multi_crop: bool, interpolation: str
) -> np.ndarray:
    """Return the (views, size, size, C) views of an (H, W, C) image with (N, 4) boxes in pixels."""
    center = _five_crops(_resize_short_side(image, CENTER_ZOOM * size, interpolation), size)[-1]
    views = [center]
    for box in boxes:
        square = resize_image(_square_around(image, box), (size, size), interpolation)
        views += [square, _mirror(square)]
    if multi_crop:
        zoomed = _resize_short_side(image, TEN_CROP_ZOOM * size, interpolation)
        views += [_mirror(center)]
        views += [*_five_crops(zoomed, size), *_five_crops(_mirror(zoomed), size)]
    return np.stack(views)


def _resize_short_side(image: np.ndarray, side: float, interpolation: str) -> np.ndarray:
    height, width = image.shape[:2]
    new, old = round(side), min(height, width)
    return resize_image(image, (new * width // old, new * height // old), interpolation)


def _mirror(image: np.ndarray) -> np.ndarray:
    return cv2.flip(image, 1).reshape(image.shape)


def _five_crops(image: np.ndarray, size: int) -> list[np.ndarray]:
    """Return the four corner crops, row by row, and then the centre crop."""
    bottom, right = image.shape[0] - size, image.shape[1] - size
    corners = [(y, x) for y in (0, bottom) for x in (0, right)]
    corners.append((round(bottom / 2), round(right / 2)))
    return [image[y : y + size, x : x + size] for y, x in corners]


def _square_around(image: np.ndarray, box: np.ndarray) -> np.ndarray:
    """Crop a square around the box, with a margin. Any part outside the image is black."""
    x1, y1, x2, y2 = box.tolist()
    side = max(1, round(max(x2 - x1, y2 - y1) * (1 + 2 * MARGIN)))
    left, top = round((x1 + x2 - side) / 2), round((y1 + y2 - side) / 2)
    inside = image[max(top, 0) : max(top + side, 0), max(left, 0) : max(left + side, 0)]
    square = np.zeros((side, side, image.shape[2]), image.dtype)
    square[max(-top, 0) :, max(-left, 0) :][: inside.shape[0], : inside.shape[1]] = inside
    return square
