"""Runs a host's image loader through the image cache. Before a mosaic, it may decode late.

mmbatch reads the file, and the host's own code decodes the bytes, so the pixels are the host's.
"""

from functools import partial
from pathlib import PurePath
from types import FunctionType, SimpleNamespace
from typing import Any

import numpy as np

from mmbatch.context import current_sample
from mmbatch.errors import DamagedFileError, InputError, ReadError
from mmbatch.ops.lazy.image import LazyImage
from mmbatch.ops.lazy.layers import Deferred, Pixels
from mmbatch.storage.cached_images import ImageFile, ImageLoader, open_image
from mmbatch.storage.file_reading import Backend
from mmbatch.storage.image_cache import Select
from mmbatch.storage.images import is_cut_short_jpeg, is_damaged, upright_jpeg_size
from mmbatch.tracing.sample import Results, has_aliases, make_real

#: With these options, a JPEG's header tells the shape of the array that the transform will give.
_DEFAULT_OPTIONS = {
    'to_float32': False,
    'color_type': 'color',
    'imdecode_backend': 'cv2',
    'ignore_empty': False,
}


def image_loader_of(transform: Any) -> ImageLoader:
    """Return how a ``LoadImageFromFile``, or mmpose's subclass, reads and decodes its files."""
    client_args = transform.file_client_args
    backend = Backend(transform.backend_args) if client_args is None else Backend(client_args, True)
    return ImageLoader(partial(_decode, transform), repr(vars(transform)), backend)


def load_image(transform: Any, results: Results, defer: bool) -> Results | None:
    """Do what ``transform(results)`` does, but give the sample a lazy image.

    Args:
        defer: Whether to decode the file only when a part of it is rendered.
    """
    path = results.get('img_path')
    if 'img' in results or not isinstance(path, (str, PurePath)) or has_aliases(results):
        return transform(make_real(results))
    file = open_image(str(path), image_loader_of(transform))
    can_defer = defer and _DEFAULT_OPTIONS.items() <= vars(transform).items()
    try:
        image = _deferred_image(file) if can_defer else None
        if image is None:
            image = file.pixels()
    except ReadError as error:
        if transform.ignore_empty:
            return None
        if isinstance(missing := error.__cause__, FileNotFoundError) and missing.filename:
            raise missing from None  # A dataset may catch the host's error.
        raise
    if image is None:
        return None
    results['img'] = LazyImage(Pixels(image)) if LazyImage.accepts(image) else image
    results['img_shape'] = results['ori_shape'] = image.shape[:2]
    return results


def _decode(transform: Any, data: bytes, path: str) -> np.ndarray | None:
    """Run mmcv's ``LoadImageFromFile.transform`` with a ``fileio`` that returns ``data``."""
    if is_cut_short_jpeg(data):
        raise DamagedFileError.of_image(path)
    files = SimpleNamespace(get=lambda *args, **kwargs: data)
    fileio = SimpleNamespace(
        get=files.get, FileClient=SimpleNamespace(infer_client=lambda *_: files)
    )
    base: Any = next(cls for cls in type(transform).__mro__ if cls.__name__ == 'LoadImageFromFile')
    load = FunctionType(base.transform.__code__, {**base.transform.__globals__, 'fileio': fileio})
    try:
        return (load(transform, {'img_path': path}) or {}).get('img')
    except Exception as error:
        if is_damaged(data):
            raise DamagedFileError.of_image(path) from error
        raise


def _deferred_image(file: ImageFile) -> LazyImage | None:
    """Return a lazy image of the file, or None if it should be decoded now."""
    pixels, in_ring = file.peek() or (None, True)
    if pixels is not None and not in_ring:
        return LazyImage(Pixels(pixels))
    if pixels is not None:
        size: tuple[int, int] | None = pixels.shape[1], pixels.shape[0]
    elif (sample := current_sample.get()) and sample.recent:
        return None  # Later samples will look for it in the cache, as their partner.
    else:
        try:
            size = upright_jpeg_size(file.read())
        except ReadError:
            return None  # Decoding it now tries again.

    def checked(select: Select, decoded: np.ndarray | None) -> np.ndarray:
        if decoded is None or decoded.shape[1::-1] != size:
            raise InputError(
                f'{file.path} changed while it was read, or its header has the wrong size.'
            )
        return select(decoded)

    def read(select: Select) -> np.ndarray:
        return file.pixels(partial(checked, select))

    return LazyImage(Deferred(size, read)) if size else None
