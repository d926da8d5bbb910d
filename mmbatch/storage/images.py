"""Decodes images, the same for training and for labelling."""

import io
import os
import re
from typing import BinaryIO

import cv2
import numpy as np
import torch
from PIL import Image
from PIL.JpegImagePlugin import JpegImageFile

from mmbatch.errors import DamagedFileError, InputError, check_sides
from mmbatch.patching import replaced
from mmbatch.storage.decoding import decode_as_shown, is_plain_png, orientation

MAX_SIDE = 16_384
_REDUCED = {
    8: cv2.IMREAD_REDUCED_COLOR_8,
    4: cv2.IMREAD_REDUCED_COLOR_4,
    2: cv2.IMREAD_REDUCED_COLOR_2,
}
_SMALL_FILE = 100_000  # Bytes. Below this, reading the header first costs more than it saves.
#: How GIF, HEIC, AVIF and JPEG XL files begin, whatever their suffix.
_OTHER_KIND = re.compile(rb'GIF8|....ftyp|....JXL |\xff\x0a', re.DOTALL)


def read_image(path: str | os.PathLike[str], min_side: int | None = None) -> np.ndarray:
    """Decode a file to (height, width, 3) uint8 BGR, upright as its EXIF tag says.

    What is transparent lies over white or, if white would hide all, over black.

    With ``min_side``, a large JPEG is decoded at a half, a quarter or an eighth of its size, which
    is far quicker, as long as its short side keeps that many pixels.
    """
    try:
        with open(path, 'rb', buffering=0) as file:
            data = file.read()
    except OSError as error:
        raise InputError(f"Can't read the image {path}: {error.strerror}.") from error
    try:
        img = _decode(data, min_side, os.fspath(path)) if data else None
    except (OSError, SyntaxError):  # Pillow's, for bytes that it can't follow.
        img = None
    except (
        cv2.error,
        Image.DecompressionBombError,
    ) as error:  # Too many pixels, or too little memory.
        raise InputError(f"Can't read the image {path}: {str(error).strip()}.") from error
    if img is not None:
        return img
    if _is_of_another_kind(data):
        raise InputError(
            f"Can't read the image {path}: OpenCV doesn't decode its format, whatever its suffix "
            'says. Convert it to JPEG or PNG.'
        )
    raise DamagedFileError.of(
        'image',
        os.fspath(path),
        'or not a JPEG, PNG, BMP, WebP, TIFF or PPM file. Replace or remove it.',
    )


def _decode(data: bytes, min_side: int | None, path: str) -> np.ndarray | None:
    flags, is_jpeg = cv2.IMREAD_COLOR, data.startswith(b'\xff\xd8')
    if not is_jpeg and not is_plain_png(data):
        return decode_as_shown(data, path)
    if is_jpeg and min_side and len(data) > _SMALL_FILE:
        spare = min(open_jpeg(io.BytesIO(data)).size) // min_side
        flags = next((flag for factor, flag in _REDUCED.items() if factor <= spare), flags)
    if is_jpeg and not data.endswith(b'\xff\xd9'):
        # OpenCV 4 paints the missing part of a cut-off JPEG grey, without a word.
        whole = open_jpeg(stream := io.BytesIO(data))
        # A download that stopped leaves zeros, which decode, in the space that it reserved.
        if data.endswith(bytes(16)) and data.find(b'\xff\xd9', stream.tell()) < 0:
            return None
        whole.draft(None, (1, 1))
        whole.load()
    return cv2.imdecode(np.frombuffer(data, np.uint8), flags)


def open_jpeg(file: BinaryIO) -> JpegImageFile:
    """Read a JPEG's header, also with the 200 megapixels of some phones, which Pillow refuses."""
    try:
        return JpegImageFile(file)
    except Image.DecompressionBombError:
        file.seek(0)
        with replaced(Image, 'MAX_IMAGE_PIXELS', 2**30):  # OpenCV's limit.
            return JpegImageFile(file)


def _is_of_another_kind(data: bytes) -> bool:
    """Whether bytes that OpenCV doesn't decode are a sound image all the same."""
    try:
        Image.open(io.BytesIO(data), formats=('TIFF', 'BMP', 'JPEG2000', 'ICO', 'PSD')).load()
    except Exception:  # Damaged bytes fail in many ways.
        return bool(_OTHER_KIND.match(data))
    return True


def read_image_scale(path: str) -> tuple[int, int]:
    """The (width, height) that ``read_image`` gives, from the file's header."""
    try:
        with open(path, 'rb') as file:
            is_jpeg = file.peek(2).startswith(b'\xff\xd8')
            img = open_jpeg(file) if is_jpeg else Image.open(file)
            # From 5 up, the orientation turns the image on its side.
            return img.size[::-1] if orientation(img) >= 5 else img.size
    except (OSError, SyntaxError, Image.DecompressionBombError) as error:
        raise InputError(f"Can't read the image {path}: {error}.") from error


def channels_first(img: np.ndarray) -> torch.Tensor:
    """A dense (channels, height, width) copy of an image."""
    if img.ndim == 2:
        img = img[..., None]
    planes = np.empty((img.shape[2], *img.shape[:2]), img.dtype)
    cv2.split(img, list(planes))
    return torch.from_numpy(planes)


def check_scale(name: str, scale: object) -> tuple[int, int]:
    """Return one side, or (width, height), as (width, height)."""
    return check_sides(name, scale, MAX_SIDE)
