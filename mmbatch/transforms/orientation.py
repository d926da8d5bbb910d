"""Finds how another package's loader has laid an image whose file says to turn it."""

from itertools import product

import cv2
import numpy as np
from PIL import Image

from mmbatch.storage.images import read_image

_ORIENTATION_TAG = 274
_SIDE = 64


def find_turn(img: np.ndarray, path: str) -> np.ndarray | None:
    """The 3×3 matrix from the upright image, at the size of ``img``, to ``img``. None if upright.

    Loaders don't say whether they read the EXIF tag, so their pixels are compared with ours.
    """
    if not _is_tagged(path):
        return None
    loaded, upright = _thumbnail(img), _thumbnail(read_image(path, _SIDE))

    def likeness(turn: tuple[int, ...]) -> float:
        x, y, transposed = turn
        turned = upright[::y, ::x]
        return float((loaded * (turned.T if transposed else turned)).sum())

    x, y, transposed = turn = max(product((1, -1), (1, -1), (0, 1)), key=likeness)
    if turn == (1, 1, 0):
        return None
    height, width = img.shape[1::-1] if transposed else img.shape[:2]
    matrix = np.array([[x, 0, width * (x < 0)], [0, y, height * (y < 0)], [0, 0, 1]], float)
    return matrix[[1, 0, 2]] if transposed else matrix


def _is_tagged(path: str) -> bool:
    try:
        with Image.open(path) as file:
            # To look for a tag that isn't in its header, Pillow would decode a whole PNG.
            has_tags = 'exif' in file.info or file.format == 'TIFF'
            return has_tags and file.getexif().get(_ORIENTATION_TAG, 1) != 1
    except Image.DecompressionBombError:
        return True
    except OSError:  # The loader's path need not be a file's.
        return False


def _thumbnail(img: np.ndarray) -> np.ndarray:
    small = cv2.resize(img.astype(np.float32), (_SIDE, _SIDE), interpolation=cv2.INTER_AREA)
    # Green keeps its place in either order of the channels, and colours of one brightness differ.
    planes = small.reshape(_SIDE, _SIDE, -1)[..., :3].astype(np.float64)
    grey = planes.mean(2) + planes[..., planes.shape[2] // 2]
    return grey - grey.mean()
