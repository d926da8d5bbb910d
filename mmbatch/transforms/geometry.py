"""How a step moves a sample's pixels, the record of that, and the guard that keeps it whole."""

from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

from mmbatch.errors import InputError
from mmbatch.hosts import find_host, names_with_role
from mmbatch.hosts.mmengine.structures import Results
from mmbatch.ops.lazy.geometry import Moving
from mmbatch.ops.lazy.image import LazyImage
from mmbatch.ops.lazy.layers import Layer, Pixels, whole
from mmbatch.transforms.orientation import find_turn

#: The key of a sample's list of moves.
MOVES = 'moves'
#: The key of a sample's (2, k, H, W) label map, which covers the original image.
LABEL_MAP = 'label_map'
#: The key of the number of the file's pixels to one of ``LoadImage``'s, along a side.
REDUCTION = 'decode_reduction'
#: mmdet's key for the 3×3 matrix from the original image to the present one.
HOMOGRAPHY = 'homography_matrix'


class ImageTransform:
    """A transform that label maps can follow."""

    records_moves = True

    def image(self, results: Results) -> np.ndarray:
        image = self._found(results)
        return image.view() if isinstance(image, LazyImage) else image

    def layer(self, results: Results) -> Layer:
        """The image, on which to put a layer for ``move``."""
        image = self._found(results)
        return image.layer if isinstance(image, LazyImage) else Pixels(image)

    def _found(self, results: Results) -> np.ndarray | LazyImage:
        if 'img' not in results:
            raise InputError(
                f"{type(self).__name__} found no 'img' among {sorted(map(str, results))}. Put it "
                'after a step that loads the image, such as mmbatch.LoadImage, and before packing.'
            )
        return results['img']

    def __repr__(self) -> str:
        options = ', '.join(f'{name}={value!r}' for name, value in vars(self).items())
        return f'{type(self).__name__}({options})'


class Move(NamedTuple):
    """One step: the 3×3 matrix from its input to its output, and its input's (height, width)."""

    matrix: np.ndarray
    shape: tuple[int, ...]


def apply_move(results: Results, layer: Moving) -> None:
    """Make ``layer`` the sample's image. It is rendered now, unless the image is a picture."""
    matrix = layer.matrix
    results[MOVES] = [*results.get(MOVES, ()), Move(matrix, layer.layer.size[::-1])]
    results[HOMOGRAPHY] = matrix @ results[HOMOGRAPHY] if HOMOGRAPHY in results else matrix
    is_picture = isinstance(results['img'], LazyImage)
    results['img'] = LazyImage(layer) if is_picture else layer.render(whole(layer))
    results['img_shape'] = layer.size[::-1]


def begin_record(results: Results) -> None:
    """Record the turn from the upright image, on which maps lie, to the one that was loaded."""
    if MOVES in results or 'img' not in results:
        return
    results[MOVES] = []
    img, path = np.asarray(results['img']), results.get('img_path')
    if path and (turn := find_turn(img, path)) is not None:
        results[MOVES].append(Move(turn, img.shape[:2] if turn[0, 0] else img.shape[1::-1]))


def guard_transforms(pipeline: Any) -> None:
    """Put a watch on each step of a ``Compose`` that isn't known to keep the record."""
    steps = pipeline.transforms
    if not isinstance(steps, list):
        guard_transforms(steps)
        return
    for place, step in enumerate(steps):
        name, host = type(step).__name__, find_host(type(step).__module__)
        if name in names_with_role('containers'):
            guard_transforms(step)
        elif not (
            getattr(step, 'records_moves', False)
            or (host and name in host.color_transforms.split())
            or getattr(step, 'moves_pixels', True) is False
        ):
            steps[place] = _Watched(step)


class _Watched:
    """A step that must leave the image as it is, or say how it moved it."""

    records_moves = True

    def __init__(self, step: Callable[[Results], Results | None]) -> None:
        self.step = step

    def __call__(self, results: Results) -> Results | None:
        if 'img' not in results:
            if (loaded := self.step(results)) is not None:
                begin_record(loaded)
            return loaded
        img, moves = np.array(results['img']), results.get(MOVES, [])
        before = np.array(results.get(HOMOGRAPHY, np.eye(3)))
        had_map = LABEL_MAP in results
        if (changed := self.step(results)) is None:
            return None
        results = changed
        name = getattr(self.step, '__name__', type(self.step).__name__)
        if had_map and LABEL_MAP not in results:
            raise InputError(
                f'The pipeline step {name} dropped the label map. Each step must pass on the keys '
                'that it was given, and the last must be mmbatch.PackClsInputs.'
            )
        if 'img' not in results or len(results.get(MOVES, ())) > len(moves):
            return results
        after = results.get(HOMOGRAPHY, before)
        if not np.array_equal(before, after):
            results[MOVES] = [*moves, Move(after @ np.linalg.inv(before), img.shape[:2])]
        elif not np.array_equal(img, results['img']):
            raise InputError(
                f'The pipeline step {name} changed the image without recording how, so the label '
                "map can't follow it. Use mmbatch.RandomResizedCrop, CenterCrop, RandomFlip, "
                f"RandAugment or ResizeToPlan, or have it update results['{HOMOGRAPHY}']. If it "
                'changes only colours, give it the attribute moves_pixels = False.'
            )
        return results

    def __repr__(self) -> str:
        return repr(self.step)
