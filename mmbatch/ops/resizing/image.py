"""Resizes and pads pixels: a batch, a single image, and the masks that belong to an image."""

from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor

import cv2
import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from mmbatch.errors import InputError
from mmbatch.ops.buffer_pool import empty, empty_array

Array = Tensor | np.ndarray
#: The modes of ``F.interpolate`` for images.
MODES = ('bilinear', 'bicubic', 'area', 'nearest', 'nearest-exact')
#: The modes in which OpenCV gives torch's result, and is several times as fast on the CPU.
OPENCV_MODES = {'bilinear': cv2.INTER_LINEAR, 'bicubic': cv2.INTER_CUBIC}
#: The longest side of a resized image, in pixels.
MAX_SIDE = 32_768
# Below this many values, starting threads costs more than they save.
_THREADED_VALUES = 2**20
INTERPOLATIONS = ('bilinear', 'bicubic')
Shape = tuple[int, int]
#: One value, or one for each channel.
Padding = tuple[float, ...]


def is_tv_tensor(value: object, *names: str) -> bool:
    """Return whether ``value`` is one of torchvision's tv_tensors, of the named classes if any."""
    if type(value) is Tensor or not isinstance(value, Tensor):
        return False
    from torchvision import tv_tensors  # Importing torchvision takes seconds.

    return any(isinstance(value, getattr(tv_tensors, name, ())) for name in names or ['TVTensor'])


def resize_images(images: Tensor, shape: tuple[int, int], mode: str = 'bilinear') -> Tensor:
    """Resize (B, C, H, W) images to ``shape`` (height, width), as ``F.interpolate`` does.

    The result keeps the dtype, the device, a channels-last layout and a ``tv_tensors`` class.
    Integers are rounded. A ``tv_tensors.Mask`` is never blended.
    """
    if images.shape[-2:] == shape:
        return images
    if is_tv_tensor(images):
        plain, is_mask = images.as_subclass(Tensor), is_tv_tensor(images, 'Mask')
        resized = resize_nearest(plain, shape) if is_mask else resize_images(plain, shape, mode)
        return torch.as_tensor(resized).as_subclass(type(images))
    if not images.numel():
        return images.new_empty((*images.shape[:2], *shape))
    on_cpu = images.device.type == 'cpu'
    if on_cpu and mode in OPENCV_MODES and not images.requires_grad and images.element_size() <= 4:
        return _resize_with_opencv(images, shape, OPENCV_MODES[mode])
    # Older torch has no CPU kernels for 16-bit floats, and an NPU has none for integers.
    native = images.is_floating_point() and (images.element_size() > 2 or not on_cpu)
    corners = False if mode in OPENCV_MODES else None
    source = images if native else images.float()
    return cast_pixels(F.interpolate(source, shape, mode=mode, align_corners=corners), images.dtype)


def resize_nearest(maps: Array, shape: tuple[int, int]) -> Array:
    """Resize a (..., H, W) tensor or array of any dtype, as the mode ``'nearest-exact'`` does."""
    if isinstance(maps, Tensor):
        for axis, new in zip((-1, -2), shape[::-1], strict=True):
            old = maps.shape[axis]
            centers = torch.arange(old, 2 * new * old, 2 * old, device=maps.device)
            maps = maps.index_select(axis, centers // (2 * new))
        return maps
    rows, columns = (
        np.arange(old, 2 * new * old, 2 * old) // (2 * new)
        for old, new in zip(maps.shape[-2:], shape, strict=True)
    )
    if maps.itemsize > 1:
        return maps.take(columns, -1).take(rows, -2)
    # NumPy copies columns byte by byte but rows in one piece, so two transposes are faster.
    result = empty_array((*maps.shape[:-2], *shape), maps.dtype)
    for index in np.ndindex(maps.shape[:-2]):
        plane = cv2.transpose(cv2.transpose(maps[index].view(np.uint8))[columns])
        plane.take(rows, 0, result[index].view(np.uint8), 'clip')
    return result


def for_each_image(work: Callable[[range], None], count: int, num_values: int) -> None:
    """Call ``work`` on parts of ``range(count)``, in up to torch's number of threads.

    ``num_values`` is the size of the whole job. OpenCV's own threads don't help here, because
    OpenMMLab's configs turn them off.
    """
    threads = min(torch.get_num_threads(), count, num_values // _THREADED_VALUES)
    if threads <= 1:
        return work(range(count))
    with ThreadPoolExecutor(threads) as pool:
        list(pool.map(work, [range(first, count, threads) for first in range(threads)]))


def _resize_with_opencv(images: Tensor, shape: tuple[int, int], flag: int) -> Tensor:
    count, channels = images.shape[:2]
    interleaved = channels in (3, 4) and images.stride(1) == 1 and not images.is_contiguous()
    if interleaved:
        result = empty((count, *shape, channels), images.dtype)
        sources, targets = images.permute(0, 2, 3, 1)[:, None], result[:, None]
    else:
        result = empty((count, channels, *shape), images.dtype)
        sources, targets = images, result

    def work(indices: range) -> None:
        is_float32 = images.dtype == torch.float32
        scratch = torch.empty_like(targets[0], dtype=torch.float32)
        for i in indices:
            floats = targets[i] if is_float32 else scratch
            for source, target in zip(sources[i].float().numpy(), floats.numpy(), strict=True):
                cv2.resize(source, shape[::-1], target, interpolation=flag)
            if not is_float32:
                targets.data[i] = cast_pixels(floats, images.dtype)

    for_each_image(work, count, result.numel())
    return result.permute(0, 3, 1, 2) if interleaved else result


def cast_pixels(floats: Tensor, dtype: torch.dtype) -> Tensor:
    """Convert to ``dtype``, rounding and saturating if it is an integer one."""
    if not dtype.is_floating_point:
        limits = torch.iinfo(dtype)
        floats = floats.round().clamp_(limits.min, limits.max)
    return floats.to(dtype)


def fill_margins(padded: Array, height: int, width: int, value: float) -> None:
    """Fill a (..., H, W) array with ``value``, except for its top left ``height`` × ``width``."""
    if height < padded.shape[-2]:
        padded[..., height:, :] = value
    if width < padded.shape[-1]:
        padded[..., :height, width:] = value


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
