"""Records how transforms move a sample's pixels, so that its label map can follow them.

A *move* is any geometric change: a crop, resize, flip or warp. mmbatch's transforms record their
moves. ``guard_transforms`` checks that no other transform moves pixels without a record.
"""

from collections.abc import Callable
from itertools import product
from typing import Any, NamedTuple

import cv2
import numpy as np
from PIL import Image

from mmbatch.errors import InputError
from mmbatch.hosts import find_host, names_with_role
from mmbatch.hosts.mmengine.structures import Results
from mmbatch.ops.lazy.geometry import Moving
from mmbatch.ops.lazy.image import LazyImage
from mmbatch.ops.lazy.layers import Layer, Pixels, whole
from mmbatch.storage.images import read_bgr

#: The key of a sample's list of ``Move`` records.
MOVES = 'moves'
#: The key of a sample's (2, k, H, W) label map, which covers the original image.
LABEL_MAP = 'label_map'
#: The key of the factor by which ``LoadImage`` reduced each side while it decoded the file.
REDUCTION = 'decode_reduction'
#: mmdet's key for the 3×3 matrix from the original image to the current one.
HOMOGRAPHY = 'homography_matrix'
_ORIENTATION_TAG = 274
_THUMBNAIL_SIDE = 64


class ImageTransform:
    """Base class of mmbatch's image transforms, which record their moves."""

    records_moves = True

    def image(self, results: Results) -> np.ndarray:
        """Return the sample's image as an array."""
        image = self._require_image(results)
        return image.render() if isinstance(image, LazyImage) else image

    def layer(self, results: Results) -> Layer:
        """Return the sample's image as a lazy layer, to be wrapped for ``apply_move``."""
        image = self._require_image(results)
        return image.layer if isinstance(image, LazyImage) else Pixels(image)

    def _require_image(self, results: Results) -> np.ndarray | LazyImage:
        if 'img' not in results:
            raise InputError(
                f"{type(self).__name__} found no 'img' among {sorted(map(str, results))}. Put it "
                'after a transform that loads the image, such as mmbatch.LoadImage, and before '
                'packing.'
            )
        return results['img']

    def __repr__(self) -> str:
        options = ', '.join(f'{name}={value!r}' for name, value in vars(self).items())
        return f'{type(self).__name__}({options})'


class Move(NamedTuple):
    """One move: the 3×3 matrix from its input to its output, and its input's (height, width)."""

    matrix: np.ndarray
    shape: tuple[int, ...]


def apply_move(results: Results, layer: Moving) -> None:
    """Make ``layer`` the sample's image and record its move. A lazy image stays lazy."""
    matrix = layer.matrix
    results[MOVES] = [*results.get(MOVES, ()), Move(matrix, layer.layer.size[::-1])]
    results[HOMOGRAPHY] = matrix @ results[HOMOGRAPHY] if HOMOGRAPHY in results else matrix
    is_lazy = isinstance(results['img'], LazyImage)
    results['img'] = LazyImage(layer) if is_lazy else layer.render(whole(layer))
    results['img_shape'] = layer.size[::-1]


def start_recording_moves(results: Results) -> None:
    """Start the list of moves for an image that another package's transform loaded.

    Label maps cover the upright image. If the loader ignored the file's EXIF orientation, the first
    move leads from the upright image to the loaded one.
    """
    if MOVES in results or 'img' not in results:
        return
    results[MOVES] = []
    img, path = np.asarray(results['img']), results.get('img_path')
    if path and (orientation := _find_orientation(img, path)) is not None:
        results[MOVES].append(
            Move(orientation, img.shape[:2] if orientation[0, 0] else img.shape[1::-1])
        )


def guard_transforms(pipeline: Any) -> None:
    """Wrap each transform of a ``Compose`` that may move pixels without recording it."""
    transforms = pipeline.transforms
    if not isinstance(transforms, list):
        guard_transforms(transforms)
        return
    for index, transform in enumerate(transforms):
        name, host = type(transform).__name__, find_host(type(transform).__module__)
        if name in names_with_role('containers'):
            guard_transforms(transform)
        elif not (
            getattr(transform, 'records_moves', False)
            or (host and name in host.color_transforms.split())
            or getattr(transform, 'moves_pixels', True) is False
        ):
            transforms[index] = _GuardedTransform(transform)


class _GuardedTransform:
    """Runs a transform, and raises if it changes the image without recording a move."""

    records_moves = True

    def __init__(self, transform: Callable[[Results], Results | None]) -> None:
        self.transform = transform

    def __call__(self, results: Results) -> Results | None:
        if 'img' not in results:
            if (loaded := self.transform(results)) is not None:
                start_recording_moves(loaded)
            return loaded
        img, moves = np.array(results['img']), results.get(MOVES, [])
        before = np.array(results.get(HOMOGRAPHY, np.eye(3)))
        had_map = LABEL_MAP in results
        if (changed := self.transform(results)) is None:
            return None
        results = changed
        name = getattr(self.transform, '__name__', type(self.transform).__name__)
        if had_map and LABEL_MAP not in results:
            raise InputError(
                f'The transform {name} dropped the label map. Each transform must pass on the keys '
                'that it was given, and the last must be mmbatch.PackClsInputs.'
            )
        if 'img' not in results or len(results.get(MOVES, ())) > len(moves):
            return results
        after = results.get(HOMOGRAPHY, before)
        if not np.array_equal(before, after):
            results[MOVES] = [*moves, Move(after @ np.linalg.inv(before), img.shape[:2])]
        elif not np.array_equal(img, results['img']):
            raise InputError(
                f'The transform {name} changed the image without recording how, so the label '
                "map can't follow it. Use mmbatch.RandomResizedCrop, CenterCrop, RandomFlip, "
                f"RandAugment or ResizeToPlan, or have it update results['{HOMOGRAPHY}']. If it "
                'changes only colours, give it the attribute moves_pixels = False.'
            )
        return results

    def __repr__(self) -> str:
        return repr(self.transform)


def _find_orientation(img: np.ndarray, path: str) -> np.ndarray | None:
    """Return the 3×3 matrix from the upright image to ``img``, or None if ``img`` is upright.

    A loader doesn't report whether it applied the EXIF tag, so this compares its pixels with ours.
    """
    if not _has_orientation_tag(path):
        return None
    loaded, upright = _thumbnail(img), _thumbnail(read_bgr(path, _THUMBNAIL_SIDE))

    def similarity(orientation: tuple[int, ...]) -> float:
        x, y, transposed = orientation
        oriented = upright[::y, ::x]
        return float((loaded * (oriented.T if transposed else oriented)).sum())

    x, y, transposed = orientation = max(product((1, -1), (1, -1), (0, 1)), key=similarity)
    if orientation == (1, 1, 0):
        return None
    height, width = img.shape[1::-1] if transposed else img.shape[:2]
    matrix = np.array([[x, 0, width * (x < 0)], [0, y, height * (y < 0)], [0, 0, 1]], float)
    return matrix[[1, 0, 2]] if transposed else matrix


def _has_orientation_tag(path: str) -> bool:
    try:
        with Image.open(path) as file:
            # To look for a tag that isn't in its header, Pillow would decode a whole PNG.
            has_tags = 'exif' in file.info or file.format == 'TIFF'
            return has_tags and file.getexif().get(_ORIENTATION_TAG, 1) != 1
    except Image.DecompressionBombError:
        return True
    except OSError:  # The path may not be a local file.
        return False


def _thumbnail(img: np.ndarray) -> np.ndarray:
    small = cv2.resize(
        img.astype(np.float32), (_THUMBNAIL_SIDE, _THUMBNAIL_SIDE), interpolation=cv2.INTER_AREA
    )
    # Weight green more, so that equally bright colours differ. It is the middle of RGB and BGR.
    planes = small.reshape(_THUMBNAIL_SIDE, _THUMBNAIL_SIDE, -1)[..., :3].astype(np.float64)
    gray = planes.mean(2) + planes[..., planes.shape[2] // 2]
    return gray - gray.mean()
