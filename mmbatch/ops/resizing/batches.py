"""Resizes batches of images, and the masks and maps that belong to an image."""

from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor

import cv2
import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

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


def is_tv_tensor(value: object, name: str = 'TVTensor') -> bool:
    """Return whether ``value`` is an instance of the class ``name`` of torchvision's tv_tensors."""
    if type(value) is Tensor or not isinstance(value, Tensor):
        return False
    from torchvision import tv_tensors  # Importing torchvision takes seconds.

    return isinstance(value, getattr(tv_tensors, name, ()))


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
