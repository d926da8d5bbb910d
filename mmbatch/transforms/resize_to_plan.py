"""The transform that resizes a sample to its batch's planned scale."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from PIL import Image

from mmbatch.datasets.images import check_scale
from mmbatch.errors import (
    InputError,
    InputTypeError,
    check_choice,
    check_flag,
    check_int,
    check_number,
)
from mmbatch.ops.resizing.image import INTERPOLATIONS, fit_array, fit_tensor
from mmbatch.ops.resizing.targets import Stretch, keep_square, pad_maps
from mmbatch.registry import TRANSFORMS
from mmbatch.step import take_planned_scale
from mmbatch.transforms import resize_to_plan_pose as pose
from mmbatch.transforms.geometry import record_move

# Up to this side, converting a PIL image to an array and back costs more than it saves.
_SMALL_SIDE = 80
_COORDINATES = {
    **dict.fromkeys(('bbox', 'bboxes', 'boxes', 'gt_bboxes', 'proposals'), Stretch.boxes),
    **dict.fromkeys(('keypoints', 'gt_keypoints', 'bbox_center', 'bbox_scale'), Stretch.points),
    **dict.fromkeys(('area', 'areas'), Stretch.areas),
    'gt_polygons': Stretch.polygons,
}
_MAPS = {
    **dict.fromkeys(('gt_masks', 'masks', 'mask', 'gt_seg_map', 'heatmap_mask'), Stretch.masks),
    'heatmaps': Stretch.field,
}
_TARGETS = frozenset({*_COORDINATES, *_MAPS})


@TRANSFORMS.register_module()
class ResizeToPlan:
    """Resizes once, straight to the scale that ``MultiScaleSampler`` planned for the batch.

    It takes a pipeline's dict, whose targets follow, or a lone PIL image, (H, W[, C]) array or
    (..., H, W) tensor, and returns the same kind.

    Args:
        keep_ratio: Fit the image inside the scale and pad the bottom and the right. Else stretch.
        pad_val: The padding: one number, or one for each channel.
        interpolation: ``'bilinear'`` or ``'bicubic'``.
        antialias: None means as the kind's own library does: off for arrays (MMCV), and on for
            PIL images and tensors (torchvision).
        seg_pad_val: The padding of ``gt_seg_map`` where the sample has no ``ignore_index``.
        resize_targets: None means yes, except in an mmpose dataset with ``test_mode``.
        default_scale: One side or (width, height), for a loader that plans no scale.
    """

    records_moves = True

    def __init__(
        self,
        keep_ratio: bool = False,
        pad_val: float | Sequence[float] = 0,
        interpolation: str = 'bilinear',
        *,
        antialias: bool | None = None,
        seg_pad_val: int = 255,
        resize_targets: bool | None = None,
        default_scale: int | Sequence[int] | None = None,
    ) -> None:
        self.keep_ratio = check_flag('keep_ratio', keep_ratio)
        values = pad_val if isinstance(pad_val, (list, tuple)) else [pad_val]
        self.pad_val = tuple(check_number('pad_val', value, -np.inf) for value in values)
        self.interpolation = check_choice('interpolation', interpolation, INTERPOLATIONS)
        self.antialias = None if antialias is None else check_flag('antialias', antialias)
        self.seg_pad_val = check_int('seg_pad_val', seg_pad_val, -(2**31))
        self.resize_targets = (
            None if resize_targets is None else check_flag('resize_targets', resize_targets)
        )
        self.default_scale = (
            None if default_scale is None else check_scale('default_scale', default_scale)
        )

    def __call__(self, sample: Any) -> Any:
        planned = take_planned_scale(None if self.default_scale else 'ResizeToPlan')
        scale: Any = planned or self.default_scale
        width, height = scale
        if isinstance(sample, dict):
            return self._resize_results(sample, (height, width))
        return self._resize_image(
            sample, self._fit(_shape(sample), (height, width)), (height, width)
        )

    def __repr__(self) -> str:
        options = ', '.join(f'{name}={value!r}' for name, value in vars(self).items())
        return f'{type(self).__name__}({options})'

    def _fit(self, old: tuple[int, int], full: tuple[int, int]) -> tuple[int, int]:
        """The (height, width) that an image of shape ``old`` fills within ``full``."""
        if not self.keep_ratio:
            return full
        factor = min(full[0] / old[0], full[1] / old[1])
        return max(1, round(old[0] * factor)), max(1, round(old[1] * factor))

    def _resize_results(self, results: dict[str, Any], full: tuple[int, int]) -> dict[str, Any]:
        if 'img' not in results:
            raise InputError(
                f"ResizeToPlan found no 'img' among {sorted(map(str, results))}. Put it after the "
                'step that loads the image, and before the one that packs the inputs.'
            )
        old = _shape(results['img'])
        filled = self._fit(old, full)
        stretch = Stretch(old, filled)
        resize_targets = self.resize_targets
        if pose.is_pose(results):
            pose.check_pipeline(self, results, full)
            pose.record_input(results, stretch, old, full)
            resize_targets = pose.is_training() if resize_targets is None else resize_targets
        if resize_targets is not False and not _TARGETS.isdisjoint(results):
            self._resize_targets(results, stretch, old, full)

        image = self._resize_image(results['img'], filled, full)
        if isinstance(image, np.ndarray):
            record_move(results, image, stretch.homography())
        else:
            results.update(img=image, img_shape=full)
        earlier = results.get('scale_factor', (1, 1))
        results['scale_factor'] = (earlier[0] * stretch.x, earlier[1] * stretch.y)
        results['valid_ratio'] = results.get('valid_ratio', 1.0) * filled[1] / full[1]
        results.update(scale=full[::-1], keep_ratio=self.keep_ratio, pad_shape=full)
        return results

    def _resize_targets(
        self, results: dict[str, Any], stretch: Stretch, old: tuple[int, int], full: tuple[int, int]
    ) -> None:
        for key in _COORDINATES.keys() & results.keys():
            if results[key] is not None:
                results[key] = _COORDINATES[key](stretch, results[key])

        def resize_maps(key: str, maps: Any) -> Any:
            if isinstance(maps, list):
                return [resize_maps(key, each) for each in maps]
            # A map's padding ends where the image's does, whatever the map's stride.
            shape = Stretch(old, full).shape(_map_shape(key, maps))
            value = results.get('ignore_index', self.seg_pad_val) if key == 'gt_seg_map' else 0
            return pad_maps(_MAPS[key](stretch, maps), shape, value)

        for key in _MAPS.keys() & results.keys():
            if (given := results[key]) is not None:
                results[key] = resize_maps(key, given)
                if key == 'heatmap_mask' and 'heatmaps' not in results:
                    results[key] = keep_square(given, results[key])

    def _resize_image(self, image: Any, filled: tuple[int, int], full: tuple[int, int]) -> Any:
        mode, pad_val = self.interpolation, self.pad_val
        if isinstance(image, np.ndarray):
            return fit_array(image, filled, full, mode, bool(self.antialias), pad_val)
        antialias = self.antialias is not False
        if isinstance(image, torch.Tensor):
            return fit_tensor(image, filled, full, mode, antialias, pad_val)
        if image.mode not in ('RGB', 'L'):
            raise InputError(
                f'ResizeToPlan takes PIL images of mode RGB or L, but got {image.mode}. Call '
                "image.convert('RGB') first."
            )
        if antialias and filled == full and max(*image.size, *full) <= _SMALL_SIDE:
            return image.resize(full[::-1], Image.Resampling[mode.upper()])
        return Image.fromarray(fit_array(np.array(image), filled, full, mode, antialias, pad_val))


def _shape(image: Any) -> tuple[int, int]:
    shape: Any = ()
    if isinstance(image, Image.Image):
        shape = image.size[::-1]
    elif isinstance(image, torch.Tensor):
        shape = image.shape[-2:]
    elif isinstance(image, np.ndarray) and image.ndim <= 3:
        shape = image.shape[:2]
    if len(shape) != 2 or 0 in shape:
        raise InputTypeError(
            'ResizeToPlan takes a PIL image, an (H, W[, C]) array or a (..., H, W) tensor, not '
            f'empty, but got {type(image).__name__} {getattr(image, "shape", "")}.'
        )
    return shape[0], shape[1]


def _map_shape(key: str, maps: Any) -> tuple[int, int]:
    if isinstance(maps, (np.ndarray, torch.Tensor)):
        return maps.shape[-2], maps.shape[-1]
    if not hasattr(maps, 'masks'):
        raise InputTypeError(
            f"ResizeToPlan takes '{key}' as a (..., H, W) array or tensor, or as mmdet's masks, "
            f'but got {type(maps).__name__}. Convert it with numpy.array first.'
        )
    return maps.height, maps.width
