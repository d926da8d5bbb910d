"""A host's step that loads the image, through the cache and only if the image comes into sight."""

import re
from contextlib import suppress
from functools import partial
from typing import Any

import numpy as np
from PIL.JpegImagePlugin import JpegImageFile

from mmbatch.errors import InputError
from mmbatch.ops.lazy.image import LazyImage
from mmbatch.ops.lazy.layers import Deferred, Pixels, Window
from mmbatch.storage.image_cache import cached_image, current_cache
from mmbatch.tracing.sample import Results, with_pixels

_USUAL = {
    'to_float32': False,
    'color_type': 'color',
    'imdecode_backend': 'cv2',
    'ignore_empty': False,
}
#: EXIF's tag for a turn that swaps the sides, in either byte order.
_SIDEWAYS = re.compile(rb'\x01\x12.{6}\x00[\x05-\x08]|\x12\x01.{6}[\x05-\x08]\x00', re.DOTALL)


class Loading:
    """The step itself decodes, so the pixels and the errors are its own."""

    def __init__(self, step: Any, defers: bool) -> None:
        self._step, self._options = step, repr(vars(step))
        is_local = (step.backend_args or step.file_client_args) is None
        self._defers = defers and is_local and _USUAL.items() <= vars(step).items()

    def __call__(self, results: Results) -> Results | None:
        path = results.get('img_path')
        if 'img' in results or not isinstance(path, str):
            return self._step(with_pixels(results))
        image: Any = self._deferred(path) if self._defers else None
        if image is None:
            image = cached_image(path, self._options, partial(self._decode, path))
        if image is None:
            return None
        results['img'] = LazyImage(Pixels(image)) if LazyImage.fits(image) else image
        results['img_shape'] = results['ori_shape'] = image.shape[:2]
        return results

    def _deferred(self, path: str) -> LazyImage | None:
        cache = current_cache()
        pixels, in_ring = (cache and cache.peek(path, self._options)) or (None, True)
        if pixels is not None and not in_ring:
            return LazyImage(Pixels(pixels))
        size = _upright_jpeg_size(path) if pixels is None else (pixels.shape[1], pixels.shape[0])
        return LazyImage(Deferred(size, partial(self._read, path, size))) if size else None

    def _decode(self, path: str) -> np.ndarray | None:
        return (self._step({'img_path': path}) or {}).get('img')

    def _read(self, path: str, size: tuple[int, int], window: Window) -> np.ndarray:
        def look(pixels: np.ndarray | None) -> np.ndarray:
            if pixels is None or pixels.shape[1::-1] != size:
                raise InputError(
                    f"{path} changed as it was read, or its header's size is not its own."
                )
            return window.of(pixels)

        return cached_image(path, self._options, partial(self._decode, path), look)


def _upright_jpeg_size(path: str) -> tuple[int, int] | None:
    """(width, height), from the header. Any other file is left to the decoder."""
    with suppress(Exception), JpegImageFile(path) as image:  # Damaged bytes fail in many ways.
        # Not getexif(), which gives up on damaged tags in which OpenCV still finds a turn.
        if not any(name == 'APP1' and _SIDEWAYS.search(tags) for name, tags in image.applist):
            return image.size
    return None
