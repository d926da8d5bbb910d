"""Makes several views of a test image: crops, mirrored crops and squares around boxes."""

import os

import cv2
import numpy as np
from mmengine.dataset import BaseDataset

from mmbatch.context import call_stack_module
from mmbatch.datasets.detections import Detections
from mmbatch.errors import InputError, check_choice, check_flag, check_int, check_number
from mmbatch.hosts import FIELD_KINDS
from mmbatch.hosts.mmengine.structures import Results
from mmbatch.ops.resizing.image import INTERPOLATIONS, resize_image
from mmbatch.registry import TRANSFORMS
from mmbatch.transforms.geometry import MOVES, REDUCTION

MAX_ASPECT = 200
_BOX_KEYS = ('bboxes', 'gt_bboxes', 'bbox')
#: For the centre crop and the ten-crop, the image's short side is resized to this × the view's.
CENTER_ZOOM, TEN_CROP_ZOOM = 1.3, 1.14
#: The margin on each side of a box, as a fraction of its long side.
MARGIN = 0.1


@TRANSFORMS.register_module()
class MultiCropViews:
    """Turns a test image into several views, for a model that averages their scores.

    It replaces the (H, W, C) ``img`` by a (views, size, size, C) array. The views are the centre
    crop, then a square around each box and its mirror image. ``multi_crop`` adds the mirrored
    centre crop and the ten-crop (Krizhevsky et al. 2012).

    Args:
        size: The side of a view. Default: ``224``.
        multi_crop: Add the 11 further views. Default: ``False``.
        box_order: ``'xyxy'`` or ``'yxyx'``, the order in the sample's boxes. Default: ``'xyxy'``.
        normalized: Whether the sample's boxes run from 0 to 1 instead of being in pixels.
            Default: ``False``.
        box_key: The key of the sample's boxes. None takes ``bboxes``, ``gt_bboxes`` or ``bbox``.
            Default: ``None``.
        detections: A JSON file of a detector's results in COCO's format. Its boxes are used
            instead of the sample's. Default: ``None``.
        detection_images: The COCO annotation file that maps the image ids of ``detections`` to
            file names. Default: ``None``.
        score_thr: The lowest score of a detection that is used. Default: ``0.3``.
        max_boxes: Use only this many of the first boxes, or of the best detections. None means all.
            Default: ``None``.
        interpolation: ``'bilinear'`` or ``'bicubic'``, both antialiased. Default: ``'bilinear'``.

    Example:
        >>> import numpy as np
        >>> from mmbatch import MultiCropViews
        >>> results = dict(img=np.zeros((60, 80, 3), np.uint8), bboxes=[[10, 10, 40, 30]])
        >>> MultiCropViews(size=32, multi_crop=True)(results)['img'].shape
        (14, 32, 32, 3)
    """

    def __init__(
        self,
        size: int = 224,
        multi_crop: bool = False,
        box_order: str = 'xyxy',
        *,
        normalized: bool = False,
        box_key: str | None = None,
        detections: str | os.PathLike[str] | None = None,
        detection_images: str | os.PathLike[str] | None = None,
        score_thr: float = 0.3,
        max_boxes: int | None = None,
        interpolation: str = 'bilinear',
    ) -> None:
        self.size = check_int('size', size, 1, 4096)
        self.multi_crop = check_flag('multi_crop', multi_crop)
        self.box_order = check_choice('box_order', box_order, ('xyxy', 'yxyx'))
        self.normalized = check_flag('normalized', normalized)
        self.box_key = box_key
        self.max_boxes = None if max_boxes is None else check_int('max_boxes', max_boxes, 0)
        self.interpolation = check_choice('interpolation', interpolation, INTERPOLATIONS)
        score_thr = check_number('score_thr', score_thr)
        if detections is None and detection_images is not None:
            raise InputError('detection_images is only used with detections. Give detections too.')
        if detections is not None and (normalized or box_key or box_order != 'xyxy'):
            raise InputError(
                "box_order, normalized and box_key describe a sample's own boxes. Leave them out "
                "with detections, whose boxes are COCO's x, y, width and height in pixels."
            )
        self.detections = (
            None if detections is None else Detections(detections, detection_images, score_thr)
        )
        self._bound = False

    def bind_to(self, pipeline: object, dataset: object) -> None:
        """Check that the detections belong to this dataset's images."""
        if self.detections is not None and isinstance(dataset, BaseDataset) and not self._bound:
            self.detections.check_matches(map(dataset.get_data_info, range(len(dataset))))
        self._bound |= dataset is not None

    def __call__(self, results: Results) -> Results:
        image = results.get('img')
        if not isinstance(image, np.ndarray) or image.ndim not in (2, 3):
            raise InputError(
                "MultiCropViews needs one image in 'img', as an (H, W[, C]) array. Put it straight "
                'after the transform that loads the image.'
            )
        image = image.reshape(*image.shape[:2], -1)
        height, width = image.shape[:2]
        if max(height, width) > MAX_ASPECT * min(height, width):
            raise InputError(
                f'{_name(results)} is {width}×{height}, but for MultiCropViews one side may be at '
                f'most {MAX_ASPECT} times the other. Crop or remove it.'
            )
        boxes = self._boxes(results, width, height)
        results['img'] = _make_views(image, boxes, self.size, self.multi_crop, self.interpolation)
        results['img_shape'] = (self.size, self.size)
        return results

    def _boxes(self, results: Results, width: int, height: int) -> np.ndarray:
        if self.detections is not None:
            if not self._bound:
                self.bind_to(*call_stack_module().calling_pipeline())
            boxes = self.detections.of(results) / results.get(REDUCTION, 1)
            origin = self.detections.path
        else:
            boxes, origin = self._sample_boxes(results, width, height), 'box_order and normalized'
        boxes = boxes[: self.max_boxes]
        is_resized = tuple(results.get('ori_shape', (height, width))[:2]) != (height, width)
        if len(boxes) and (is_resized or results.get(MOVES) or results.get('flip')):
            raise InputError(
                f'{_name(results)} was resized, cropped or flipped, so its boxes may no longer fit '
                'it. Put MultiCropViews straight after the transform that loads the image.'
            )
        corners, sides = boxes[:, :2], boxes[:, 2:] - boxes[:, :2]
        touches = (corners <= (width, height)) & (boxes[:, 2:] >= 0)
        usable = (touches & (sides >= 0) & (sides <= 3 * max(width, height))).all(1)
        if not usable.all():
            raise InputError(
                f'{_name(results)} is {width}×{height}, but its box '
                f'{boxes[~usable][0].tolist()} (x1, y1, x2, y2) is inside out, outside it or far '
                f'larger. Check {origin}.'
            )
        return boxes

    def _sample_boxes(self, results: Results, width: int, height: int) -> np.ndarray:
        if self.box_key is not None and self.box_key not in results:
            raise InputError(f'box_key={self.box_key!r} is not among the keys {list(results)}.')
        key = self.box_key or next((key for key in _BOX_KEYS if key in results), '')
        given = results.get(key)
        boxes = np.atleast_2d(np.asarray(() if given is None else getattr(given, 'tensor', given)))
        if not boxes.size:
            return np.empty((0, 4))
        if boxes.ndim != 2 or boxes.shape[1] < 4 or boxes.dtype.kind not in 'iuf':
            raise InputError(f"{_name(results)}: '{key}' must be (N, 4) numbers: {given!s:.200}.")
        boxes = boxes[:, [0, 1, 2, 3] if self.box_order == 'xyxy' else [1, 0, 3, 2]].astype(float)
        reduction = results.get(REDUCTION, 1)
        if key in FIELD_KINDS:  # Undo LoadImage's scaling, which assumed pixel units.
            boxes *= reduction
        if not self.normalized and boxes.max() <= 1 < min(width, height):
            raise InputError(
                f'The boxes of {_name(results)} all lie within one pixel: {boxes[0].tolist()}. If '
                'they run from 0 to 1, set normalized=True.'
            )
        return boxes * (width, height, width, height) if self.normalized else boxes / reduction


def _name(results: Results) -> str:
    return str(results.get('img_path', 'The image'))


def _make_views(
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
