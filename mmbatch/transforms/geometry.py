"""The record of how a pipeline has moved a sample's pixels, and the guard that keeps it whole.

Coordinates are continuous (x, y): an image of width w spans 0 to w, so a resize is a pure scaling
and a mirror is x -> w - x.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

from mmbatch.errors import InputError

#: The key of a sample's list of moves.
MOVES = 'moves'
#: The key of a sample's (2, k, H, W) label map, which covers the original image.
LABEL_MAP = 'label_map'
#: mmdet's key for the 3×3 matrix from the original image to the present one.
HOMOGRAPHY = 'homography_matrix'

#: Hosts' transforms that change only colours, or paint over pixels where they lie.
_STILL = frozenset({
    'AutoContrast', 'Brightness', 'Color', 'ColorJitter', 'ColorTransform', 'Contrast', 'CutOut',
    'Cutout', 'Equalize', 'GaussianBlur', 'Invert', 'Lighting', 'Normalize',
    'PhotoMetricDistortion', 'PhotometricDistortion', 'Posterize', 'RandomErasing',
    'RandomGrayscale', 'Sharpness', 'Solarize', 'SolarizeAdd', 'YOLOXHSVRandomAug',
})  # fmt: skip
_HOSTS = ('mmcv.', 'mmdet.', 'mmpose.', 'mmpretrain.')
#: Wrappers that only choose which of their ``transforms`` run.
_CONTAINERS = frozenset({'Compose', 'RandomApply', 'RandomChoice'})


class Move(NamedTuple):
    """One step: the 3×3 matrix from its input to its output, and its input's (height, width)."""

    matrix: np.ndarray
    shape: tuple[int, ...]


def record_move(results: dict[str, Any], img: np.ndarray, matrix: Any) -> None:
    """Replace the sample's image by ``img``, into which the 3×3 ``matrix`` takes the old one."""
    matrix = np.asarray(matrix, np.float64)
    results[MOVES] = [*results.get(MOVES, ()), Move(matrix, results['img'].shape[:2])]
    results[HOMOGRAPHY] = matrix @ results[HOMOGRAPHY] if HOMOGRAPHY in results else matrix
    results['img'] = img
    results['img_shape'] = img.shape[:2]


def guard_steps(pipeline: Any) -> None:
    """Put a watch on each step of a ``Compose`` that isn't known to keep the record."""
    steps = pipeline.transforms
    if not isinstance(steps, list):
        guard_steps(steps)
        return
    for place, step in enumerate(steps):
        name, module = type(step).__name__, type(step).__module__
        if name in _CONTAINERS:
            guard_steps(step)
        elif not (
            getattr(step, 'records_moves', False)
            or (module.startswith(_HOSTS) and name in _STILL)
            or getattr(step, 'moves_pixels', True) is False
        ):
            steps[place] = _Watched(step)


class _Watched:
    """A step that must leave the image as it is, or say how it moved it."""

    records_moves = True

    def __init__(self, step: Callable[..., Any]) -> None:
        self.step = step

    def __call__(self, results: dict[str, Any]) -> Any:
        if 'img' not in results:
            return self.step(results)
        img, moves = np.array(results['img']), results.get(MOVES, [])
        before = np.array(results.get(HOMOGRAPHY, np.eye(3)))
        had_map = LABEL_MAP in results
        results = self.step(results)
        if results is None:
            return None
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
