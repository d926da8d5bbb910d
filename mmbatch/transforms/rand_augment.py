"""RandAugment (Cubuk et al. 2020), with the operations and strengths of timm's ``inc1`` policy."""

import math
import random
from collections.abc import Callable, Sequence

import cv2
import numpy as np

from mmbatch.context import current_sample
from mmbatch.errors import InputError, check_choice, check_int, check_number
from mmbatch.hosts.mmengine.structures import Results
from mmbatch.ops.lazy.geometry import Warped
from mmbatch.registry import TRANSFORMS
from mmbatch.transforms.geometry import ImageTransform, apply_move

_LEVELS = np.arange(256)
_SMOOTH = np.array([[1, 1, 1], [1, 5, 1], [1, 1, 1]], np.float32) / 13
_IDENTITY = np.array([[0, 0, 0], [0, 1, 0], [0, 0, 0]], np.float32)
#: ImageNet's mean colour, in BGR.
FILL = (104, 116, 124)


def _lookup(img: np.ndarray, table: np.ndarray) -> np.ndarray:
    return cv2.LUT(img, table.clip(0, 255).astype(np.uint8))


def _autocontrast(plane: np.ndarray) -> np.ndarray:
    low, high = cv2.minMaxLoc(plane)[:2]
    return _lookup(plane, (_LEVELS - low) * (255 / (high - low))) if high > low else plane


def _equalize(plane: np.ndarray) -> np.ndarray:
    counts = cv2.calcHist([plane], [0], None, [256], [0, 256]).ravel().astype(np.int64)
    step = (plane.size - counts[np.flatnonzero(counts)[-1]]) // 255
    return _lookup(plane, (counts.cumsum() - counts + step // 2) // step) if step else plane


def _gain(strength: float) -> float:
    return 1 + 0.9 * strength


def _color(img: np.ndarray, strength: float) -> np.ndarray:
    gray = cv2.cvtColor(cv2.cvtColor(img, cv2.COLOR_BGR2GRAY), cv2.COLOR_GRAY2BGR)
    return cv2.addWeighted(img, _gain(strength), gray, 1 - _gain(strength), 0)


def _contrast(img: np.ndarray, strength: float) -> np.ndarray:
    blue, green, red, _ = cv2.mean(img)
    mean = round(0.114 * blue + 0.587 * green + 0.299 * red)
    return _lookup(img, mean + (_LEVELS - mean) * _gain(strength))


def _solarize(img: np.ndarray, strength: float) -> np.ndarray:
    return _lookup(img, np.where(256 - int(256 * abs(strength)) > _LEVELS, _LEVELS, 255 - _LEVELS))


def _rotation(strength: float, width: int, height: int) -> list[list[float]]:
    cos, sin = math.cos(math.pi / 6 * strength), math.sin(math.pi / 6 * strength)
    x, y = width / 2, height / 2
    return [[cos, sin, x - cos * x - sin * y], [-sin, cos, y + sin * x - cos * y]]


#: (image, strength from -1 to 1) -> image.
COLOR_OPS: dict[str, Callable[[np.ndarray, float], np.ndarray]] = {
    'AutoContrast': lambda img, _: cv2.merge([_autocontrast(plane) for plane in cv2.split(img)]),
    'Equalize': lambda img, _: cv2.merge([_equalize(plane) for plane in cv2.split(img)]),
    'Invert': lambda img, _: ~img,
    'Posterize': lambda img, s: img & np.uint8(0xFF00 >> max(1, 4 - int(4 * abs(s))) & 0xFF),
    'Solarize': _solarize,
    'SolarizeAdd': lambda img, s: _lookup(img, _LEVELS + (_LEVELS < 128) * int(110 * abs(s))),
    'Color': _color,
    'Contrast': _contrast,
    'Brightness': lambda img, s: cv2.convertScaleAbs(img, alpha=_gain(s)),
    'Sharpness': lambda img, s: cv2.filter2D(img, -1, _SMOOTH + (_IDENTITY - _SMOOTH) * _gain(s)),
}
#: (strength, width, height) -> the top two rows of the matrix from the old image to the new.
GEOMETRIC_OPS: dict[str, Callable[[float, int, int], list[list[float]]]] = {
    'Rotate': _rotation,
    'ShearX': lambda s, w, h: [[1, -0.3 * s, 0], [0, 1, 0]],
    'ShearY': lambda s, w, h: [[1, 0, 0], [-0.3 * s, 1, 0]],
    'TranslateX': lambda s, w, h: [[1, 0, -round(0.45 * s * w)], [0, 1, 0]],
    'TranslateY': lambda s, w, h: [[1, 0, 0], [0, 1, -round(0.45 * s * h)]],
}


@TRANSFORMS.register_module()
class RandAugment(ImageTransform):
    """Applies randomly chosen colour and geometric operations (Cubuk et al. 2020).

    The defaults are timm's ``rand-m9-mstd0.5-inc1``. It takes a uint8 BGR ``img`` of shape
    (H, W, 3), and keeps that shape. Label maps follow the geometric operations.

    Args:
        num_ops: How many operations to draw for each image. Default: ``2``.
        magnitude: The strength of the operations, from 0 to 10. Default: ``9``.
        magnitude_std: The standard deviation of each operation's strength. Default: ``0.5``.
        prob: The probability that a drawn operation is applied. Default: ``0.5``.
        ops: The names of the operations to draw from. None means all 15. Default: ``None``.
        full_size: The image side at which the whole ``magnitude`` is used. At a smaller planned
            scale, the magnitude falls in proportion to the side. Default: ``None``.

    Example:
        >>> import numpy as np
        >>> from mmbatch import RandAugment
        >>> results = dict(img=np.zeros((60, 80, 3), np.uint8))
        >>> RandAugment(ops=['Rotate', 'Color'])(results)['img'].shape
        (60, 80, 3)
    """

    def __init__(
        self,
        num_ops: int = 2,
        magnitude: float = 9,
        magnitude_std: float = 0.5,
        prob: float = 0.5,
        ops: Sequence[str] | None = None,
        full_size: int | None = None,
    ) -> None:
        self.num_ops = check_int('num_ops', num_ops, 0, 100)
        self.magnitude = check_number('magnitude', magnitude, 0, 10)
        self.magnitude_std = check_number('magnitude_std', magnitude_std)
        self.prob = check_number('prob', prob, 0, 1)
        self.full_size = None if full_size is None else check_int('full_size', full_size)
        known = [*COLOR_OPS, *GEOMETRIC_OPS]
        names = known if ops is None else [ops] if isinstance(ops, str) else ops
        self.ops = [check_choice('Each of ops', name, known) for name in names]
        if not self.ops:
            raise InputError(f'ops is empty. Choose from {", ".join(known)}.')

    def __call__(self, results: Results) -> Results:
        img = self.image(results)
        if img.dtype != np.uint8 or img.shape[2:] != (3,):
            raise InputError(
                f'RandAugment takes uint8 images of 3 channels, but got {img.dtype} of shape '
                f'{img.shape}. Put it before any transform that normalises.'
            )
        mean, sample = self.magnitude, current_sample.get()
        if self.full_size and sample and sample.scale:
            mean *= min(math.sqrt(math.prod(sample.scale)) / self.full_size, 1)
        for name in random.choices(self.ops, k=self.num_ops):
            if random.random() >= self.prob:
                continue
            # Unlike gauss(), normalvariate() caches no value that would leak into the next sample.
            magnitude = min(max(random.normalvariate(mean, self.magnitude_std), 0), 10)
            strength = random.choice((-1, 1)) * magnitude / 10
            if name in COLOR_OPS:
                results['img'] = COLOR_OPS[name](self.image(results), strength)
            else:
                layer = self.layer(results)
                matrix = np.array([*GEOMETRIC_OPS[name](strength, *layer.size), [0, 0, 1]], float)
                apply_move(results, Warped(layer, layer.size, matrix, FILL))
        return results
