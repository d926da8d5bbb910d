"""Runs a host's image loader through the image cache. Before a mosaic, it may decode late.

The host's transform still does the decoding, so the pixels and the errors are its own.
"""

import re
from contextlib import suppress
from functools import partial
from typing import Any

import numpy as np
from PIL.JpegImagePlugin import JpegImageFile

from mmbatch.errors import InputError
from mmbatch.ops.lazy.image import LazyImage
from mmbatch.ops.lazy.layers import Deferred, Pixels, Window
from mmbatch.storage.cached_images import cached_image, current_cache, image_key
from mmbatch.tracing.sample import Results, has_aliases, make_real

#: With these options, a JPEG's header tells the shape of the array that the transform will give.
_DEFAULT_OPTIONS = {
    'to_float32': False,
    'color_type': 'color',
    'imdecode_backend': 'cv2',
    'ignore_empty': False,
}
_LOCAL_BACKENDS = (None, {'backend': 'local'}, {'backend': 'disk'})
#: An EXIF orientation tag that swaps width and height, in either byte order.
_SIDEWAYS = re.compile(rb'\x01\x12.{6}\x00[\x05-\x08]|\x12\x01.{6}[\x05-\x08]\x00', re.DOTALL)


def load_image(transform: Any, results: Results, defer: bool) -> Results | None:
    """Do what ``transform(results)`` does, but give the sample a lazy image.

    Args:
        defer: Whether to decode the file only when a part of it is rendered.
    """
    path = results.get('img_path')
    is_local = (transform.backend_args or transform.file_client_args or None) in _LOCAL_BACKENDS
    if 'img' in results or not (is_local and isinstance(path, str)) or has_aliases(results):
        return transform(make_real(results))
    options = vars(transform)
    cache_key, can_defer = repr(options), defer and _DEFAULT_OPTIONS.items() <= options.items()
    image = _deferred_image(transform, path, cache_key) if can_defer else None
    if image is None:
        image = cached_image(path, cache_key, partial(_decode, transform, path))
    if image is None:
        return None
    results['img'] = LazyImage(Pixels(image)) if LazyImage.accepts(image) else image
    results['img_shape'] = results['ori_shape'] = image.shape[:2]
    return results


def _decode(transform: Any, path: str) -> np.ndarray | None:
    return (transform({'img_path': path}) or {}).get('img')


def _deferred_image(transform: Any, path: str, cache_key: str) -> Any:
    """Return a lazy image of the file, or None if its size is unknown until it is decoded."""
    cache = current_cache()
    key = cache and image_key(path, cache_key)
    pixels, in_ring = (cache.peek(key) if cache and key else None) or (None, True)
    if pixels is not None and not in_ring:
        return LazyImage(Pixels(pixels))
    size = _upright_jpeg_size(path) if pixels is None else (pixels.shape[1], pixels.shape[0])

    def crop(window: Window, decoded: np.ndarray | None) -> np.ndarray:
        if decoded is None or decoded.shape[1::-1] != size:
            raise InputError(f'{path} changed while it was read, or its header has the wrong size.')
        return window.of(decoded)

    def read(window: Window) -> np.ndarray:
        decode = partial(_decode, transform, path)
        return cached_image(path, cache_key, decode, partial(crop, window))

    return LazyImage(Deferred(size, read)) if size else None


def _upright_jpeg_size(path: str) -> tuple[int, int] | None:
    """Return (width, height) from the header of a JPEG that is not rotated, and otherwise None."""
    with suppress(Exception), JpegImageFile(path) as image:  # Damaged bytes fail in many ways.
        # getexif() gives up on damaged tags, in which OpenCV may still find a rotation.
        if not any(name == 'APP1' and _SIDEWAYS.search(tags) for name, tags in image.applist):
            return image.size
    return None
