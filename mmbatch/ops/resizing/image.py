"""Resizes and pads a single image, for the transforms of a pipeline."""

import cv2
import numpy as np
import torch
import torch.nn.functional as F

from mmbatch.errors import InputError
from mmbatch.ops.buffer_pool import empty_array
from mmbatch.ops.resizing.batches import OPENCV_MODES, cast_pixels, resize_images

INTERPOLATIONS = ('bilinear', 'bicubic')
Shape = tuple[int, int]
#: One value, or one for each channel.
Padding = tuple[float, ...]


def resize_image(img: np.ndarray, scale: tuple[int, int], interpolation: str) -> np.ndarray:
    """Resize an (H, W, C) image to ``scale`` (width, height), with Pillow's antialiasing."""
    if img.shape[1::-1] == scale:
        return img
    # torch's vectorised uint8 kernel needs dense channels-last memory.
    batch = torch.from_numpy(np.require(img, requirements=['C', 'W']))[None].permute(0, 3, 1, 2)
    resized = F.interpolate(batch, scale[::-1], mode=interpolation, antialias=True)
    return resized.permute(0, 2, 3, 1)[0].contiguous().numpy()


def fit_array(
    image: np.ndarray, filled: Shape, full: Shape, mode: str, antialias: bool, pad_val: Padding
) -> np.ndarray:
    """Resize (H, W[, C]) to the shape ``filled``, and pad the bottom and the right to ``full``."""
    pixels = image if image.ndim == 3 else image[..., None]
    result = empty_array((*full, pixels.shape[2]), image.dtype)
    height, width = filled
    if antialias:
        result[:height, :width] = resize_image(pixels, (width, height), mode)
    else:
        flag = OPENCV_MODES[mode]
        cv2.resize(pixels, (width, height), result[:height, :width], interpolation=flag)
    if filled != full:
        padding = _check_padding(pad_val, pixels.shape[2], image.dtype == np.uint8)
        for margin in (result[height:], result[:height, width:]):
            margin[:1] = padding
            margin[1:] = margin[:1]  # Whole rows are copied many times faster than single pixels.
    return result if image.ndim == 3 else result[..., 0]


def fit_tensor(
    image: torch.Tensor, filled: Shape, full: Shape, mode: str, antialias: bool, pad_val: Padding
) -> torch.Tensor:
    """Resize (..., H, W) to the shape ``filled``, and pad the bottom and the right to ``full``."""
    batch = image.reshape(-1, image.shape[-3] if image.dim() > 2 else 1, *image.shape[-2:])
    shrinks = filled[0] < image.shape[-2] or filled[1] < image.shape[-1]
    # Antialiasing doesn't change a bilinear enlargement, and only makes it slower.
    if antialias and (shrinks or mode == 'bicubic'):
        source = batch if image.dtype == torch.uint8 and image.is_cpu else batch.float()
        batch = F.interpolate(source, filled, mode=mode, antialias=True)
        batch = batch if batch.dtype == image.dtype else cast_pixels(batch, image.dtype)
    else:
        batch = resize_images(batch, filled, mode)
    if filled != full:
        padding = _check_padding(pad_val, batch.shape[1], image.dtype == torch.uint8)
        result = batch.new_empty((*batch.shape[:2], *full))
        result[:] = batch.new_tensor(padding).view(-1, 1, 1)
        result[..., : filled[0], : filled[1]] = batch
        batch = result
    return batch.reshape(*image.shape[:-2], *full)


def _check_padding(pad_val: Padding, channels: int, is_uint8: bool) -> Padding:
    if len(pad_val) not in (1, channels):
        raise InputError(
            f'pad_val has {len(pad_val)} values, but the image has {channels} channel(s). '
            'Give one value, or one for each channel.'
        )
    if is_uint8 and not 0 <= min(pad_val) <= max(pad_val) <= 255:
        raise InputError(f'pad_val must be 0 to 255 for a uint8 image, but is {pad_val}.')
    return pad_val
