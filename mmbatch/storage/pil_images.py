"""``read_image``, which brings the loader's image cache to any dataset."""

import os

import cv2
import numpy as np
from PIL import Image

from mmbatch.storage.cached_images import ImageLoader, open_image
from mmbatch.storage.images import decode_bgr


def _decode_rgb(data: bytes, path: str) -> np.ndarray:
    return cv2.cvtColor(decode_bgr(data, path), cv2.COLOR_BGR2RGB)


#: Pillow copies RGB nearly twice as fast as BGR, so the cache holds RGB.
RGB_LOADER = ImageLoader(_decode_rgb, 'RGB')


def read_image(path: str | os.PathLike[str]) -> Image.Image:
    """Read an image file as an upright RGB ``PIL.Image``, through the loader's image cache.

    Give it to a torchvision dataset as ``loader=``, or call it in your own ``__getitem__``. While a
    ``PlannedLoader`` loads a training sample, the decoded image is cached for all workers and ranks
    of the machine. Anywhere else, the file is simply decoded.

    Unlike torchvision's default loader, it turns the image as its EXIF tag says, and puts a
    background behind transparent pixels. The result is your own copy, which you may change.

    Args:
        path: A JPEG, PNG, BMP, WebP, TIFF or PPM file.

    Returns:
        An image of mode ``'RGB'``.

    Example:
        >>> import os
        >>> from PIL import Image
        >>> from torchvision.datasets import ImageFolder
        >>> import mmbatch
        >>> os.makedirs('photos/cat')
        >>> Image.new('L', (80, 60)).save('photos/cat/1.png')
        >>> image, label = ImageFolder('photos', loader=mmbatch.read_image)[0]
        >>> image.mode, image.size
        ('RGB', (80, 60))
    """
    return Image.fromarray(open_image(os.fspath(path), RGB_LOADER).pixels())
