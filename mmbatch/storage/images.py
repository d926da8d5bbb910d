"""Decodes image files, in the same way for training and for labelling.

JPEGs and plain PNGs go straight to OpenCV. Other images may be transparent or deeper than 8 bits,
and are converted to what an image viewer would show.
"""

import io
import os
import re
from contextlib import suppress
from typing import BinaryIO

import cv2
import numpy as np
import torch
from PIL import Image
from PIL.JpegImagePlugin import JpegImageFile

from mmbatch.errors import DamagedFileError, InputError, check_sides
from mmbatch.patching import replaced

MAX_SIDE = 16_384
_REDUCED = {
    8: cv2.IMREAD_REDUCED_COLOR_8,
    4: cv2.IMREAD_REDUCED_COLOR_4,
    2: cv2.IMREAD_REDUCED_COLOR_2,
}
_SMALL_FILE = 100_000  # Bytes. Below this, reading the header first costs more than it saves.
#: How GIF, HEIC, AVIF and JPEG XL files begin, whatever their suffix.
_UNSUPPORTED_MAGIC = re.compile(rb'GIF8|....ftyp|....JXL |\xff\x0a', re.DOTALL)
_PNG = b'\x89PNG'
_ORIENTATION = 274
_NETPBM_WHITE = re.compile(rb'P([2356])(?:(?:\s|#.*\n)+(\d+)){3}')
#: For each EXIF orientation, the arguments of ``cv2.flip``. From 5 up, a transpose comes first.
_FLIPS = {2: 1, 3: -1, 4: 0, 6: 1, 7: -1, 8: 0}
_NEAR_WHITE = 240


def read_bgr(path: str | os.PathLike[str], min_side: int | None = None) -> np.ndarray:
    """Decode a file to (height, width, 3) uint8 BGR, upright as its EXIF tag says.

    Transparent pixels get a white background, or a black one if white would hide the whole image.

    With ``min_side``, a large JPEG is decoded at a half, a quarter or an eighth of its size, which
    is far quicker, as long as its short side keeps that many pixels.
    """
    data = read_image_bytes(path)
    try:
        img = _decode(data, min_side, os.fspath(path)) if data else None
    except (OSError, SyntaxError):  # Pillow raises these for bytes that it can't parse.
        img = None
    except (cv2.error, Image.DecompressionBombError) as error:
        # Too many pixels, or too little memory.
        raise InputError(f"Can't read the image {path}: {str(error).strip()}.") from error
    if img is not None:
        return img
    if _is_unsupported_format(data):
        raise InputError(
            f"Can't read the image {path}: OpenCV doesn't decode its format, whatever its suffix "
            'says. Convert it to JPEG or PNG.'
        )
    raise DamagedFileError.of(
        'image',
        os.fspath(path),
        'or not a JPEG, PNG, BMP, WebP, TIFF or PPM file. Replace or remove it.',
    )


def read_image_bytes(path: str | os.PathLike[str]) -> bytes:
    try:
        with open(path, 'rb', buffering=0) as file:
            return file.read()
    except OSError as error:
        raise InputError(f"Can't read the image {path}: {error.strerror}.") from error


def _decode(data: bytes, min_side: int | None, path: str) -> np.ndarray | None:
    flags, is_jpeg = cv2.IMREAD_COLOR, data.startswith(b'\xff\xd8')
    if not is_jpeg and not _is_plain_png(data):
        return _decode_as_shown(data, path)
    if is_jpeg and min_side and len(data) > _SMALL_FILE:
        max_factor = min(open_jpeg(io.BytesIO(data)).size) // min_side
        flags = next((flag for factor, flag in _REDUCED.items() if factor <= max_factor), flags)
    if is_jpeg and not data.endswith(b'\xff\xd9'):
        # OpenCV 4 paints the missing part of a cut-off JPEG grey, and reports no error.
        whole = open_jpeg(stream := io.BytesIO(data))
        # An interrupted download leaves zeros in the space that it reserved, and those decode.
        if data.endswith(bytes(16)) and data.find(b'\xff\xd9', stream.tell()) < 0:
            return None
        whole.draft(None, (1, 1))
        whole.load()
    return cv2.imdecode(np.frombuffer(data, np.uint8), flags)


def open_jpeg(file: BinaryIO) -> JpegImageFile:
    """Read a JPEG's header, even if it has more pixels than Pillow allows, as some phones' do."""
    try:
        return JpegImageFile(file)
    except Image.DecompressionBombError:
        file.seek(0)
        with replaced(Image, 'MAX_IMAGE_PIXELS', 2**30):  # OpenCV's limit.
            return JpegImageFile(file)


def _is_unsupported_format(data: bytes) -> bool:
    """Whether bytes that OpenCV can't decode are an intact image in another format."""
    try:
        Image.open(io.BytesIO(data), formats=('TIFF', 'BMP', 'JPEG2000', 'ICO', 'PSD')).load()
    except Exception:  # Damaged bytes fail in many ways.
        return bool(_UNSUPPORTED_MAGIC.match(data))
    return True


def read_image_scale(path: str) -> tuple[int, int]:
    """Return the (width, height) that ``read_bgr`` would give, from the file's header."""
    try:
        with open(path, 'rb') as file:
            is_jpeg = file.peek(2).startswith(b'\xff\xd8')
            img = open_jpeg(file) if is_jpeg else Image.open(file)
            # From 5 up, the orientation turns the image on its side.
            return img.size[::-1] if _orientation(img) >= 5 else img.size
    except (OSError, SyntaxError, Image.DecompressionBombError) as error:
        raise InputError(f"Can't read the image {path}: {error}.") from error


def channels_first(img: np.ndarray) -> torch.Tensor:
    """Return a contiguous (channels, height, width) copy of an image."""
    if img.ndim == 2:
        img = img[..., None]
    planes = np.empty((img.shape[2], *img.shape[:2]), img.dtype)
    cv2.split(img, list(planes))
    return torch.from_numpy(planes)


def check_scale(name: str, scale: object) -> tuple[int, int]:
    """Return one side, or (width, height), as (width, height)."""
    return check_sides(name, scale, MAX_SIDE)


def _is_plain_png(data: bytes) -> bool:
    """Whether the bytes are a PNG of up to 8 bits with no transparency."""
    if not data.startswith(_PNG) or len(data) < 26:
        return False
    depth, color_type = data[24:26]
    return depth <= 8 and color_type < 4 and not _has_color_key(data)


def _orientation(img: Image.Image) -> int:
    """Return the EXIF orientation that is still to be applied, from 1 (upright) to 8.

    For a TIFF this is 1, because both Pillow and OpenCV turn it upright by themselves.
    """
    if img.format == 'PNG' and 'exif' not in img.info:
        img.load()  # The tag may follow the pixels.
    # Not img.getexif(), which also reads XMP tags. OpenCV ignores those.
    exif = Image.Exif()
    with suppress(SyntaxError):
        exif.load(img.info.get('exif', b''))
    tag = exif.get(_ORIENTATION)
    return tag if isinstance(tag, int) and 1 <= tag <= 8 else 1


def _decode_as_shown(data: bytes, path: str) -> np.ndarray | None:
    """Decode to upright (height, width, 3) uint8 BGR. Return None if OpenCV can't."""
    img = cv2.imdecode(np.frombuffer(data, np.uint8), cv2.IMREAD_UNCHANGED)
    if img is None:
        return None
    png_or_webp = data.startswith((_PNG, b'RIFF'))
    if img.dtype == np.uint8 and (not png_or_webp or _has_color_key(data)):
        img = _with_pillows_alpha(img, data)
    img = _to_uint8(img, _declared_white(data), path)
    if img.ndim == 2:
        img = cv2.cvtColor(img, cv2.COLOR_GRAY2BGR)
    elif img.shape[2] == 4:
        img = _add_background(img)
    if png_or_webp and _has_exif(data):
        tag = _orientation(Image.open(io.BytesIO(data)))
        img = cv2.transpose(img) if tag >= 5 else img
        img = cv2.flip(img, _FLIPS[tag]) if tag in _FLIPS else img
    return img


def _has_color_key(data: bytes) -> bool:
    return data.startswith(_PNG) and data.find(b'tRNS', 0, data.find(b'IDAT')) >= 0


def _has_exif(data: bytes) -> bool:
    if not data.startswith(_PNG):
        return b'EXIF' in data
    offset = 8  # From chunk to chunk, which is quicker than a search.
    while (chunk := data[offset + 4 : offset + 8]) not in (b'eXIf', b'IEND', b''):
        offset += 12 + int.from_bytes(data[offset : offset + 4], 'big')
    return chunk == b'eXIf'


def _with_pillows_alpha(img: np.ndarray, data: bytes) -> np.ndarray:
    """Decode an image that has transparency again, with Pillow.

    OpenCV loses a grey image's transparency, and multiplies a TIFF's colours by their alpha.
    """
    with suppress(Image.UnidentifiedImageError, Image.DecompressionBombError):
        opened = Image.open(io.BytesIO(data))
        if opened.mode in ('RGBA', 'LA', 'PA') or 'transparency' in opened.info:
            return cv2.cvtColor(np.asarray(opened.convert('RGBA')), cv2.COLOR_RGBA2BGRA)
    return img


def _declared_white(data: bytes) -> int | None:
    """Return the white level that a PGM or PPM header declares, if OpenCV ignored it.

    OpenCV applies it only in 8-bit text files.
    """
    header = _NETPBM_WHITE.match(data)
    if header is None or (white := int(header[2])) in (255, 65535):
        return None
    return white if white > 255 or header[1] in b'56' else None


def _to_uint8(img: np.ndarray, white: int | None, path: str) -> np.ndarray:
    if white:
        return cv2.convertScaleAbs(img, alpha=255 / white)
    if img.dtype == np.uint8:
        return img
    colors = img[..., :3] if img.ndim == 3 else img
    low, high = colors.min(), colors.max()
    # Cameras and scanners store 10, 12 or 14 bits, or a narrow band, in 16 without saying so.
    # Multiples of 257 were widened from 8 bits.
    if img.dtype != np.uint16 or (
        (high < 2**14 or 0 < high - low < 2**12) and (colors % 257).any()
    ):
        raise InputError(
            f'The image {path} holds {img.dtype} values from {low:g} to {high:g}, so it is unclear '
            'which are black and white. Scale it to 8 bits, or to the whole range of uint16.'
        )
    return (img >> 8).astype(np.uint8)


def _add_background(img: np.ndarray) -> np.ndarray:
    """Composite BGRA over white, or over black if white would hide the whole image."""
    colors, pixels = cv2.cvtColor(img, cv2.COLOR_BGRA2BGR), img.view('<u4')
    # Alpha is a pixel's high byte. Some programs leave it at 0 when they don't use it.
    if pixels.min() >> 24 == 255 or pixels.max() >> 24 == 0:
        return colors
    alpha = cv2.cvtColor(cv2.extractChannel(img, 3), cv2.COLOR_GRAY2BGR)
    over_black = cv2.multiply(colors, alpha, scale=1 / 255)
    over_white = cv2.add(over_black, 255 - alpha)
    hidden = over_white.min() >= _NEAR_WHITE and np.ptp(over_black) > np.ptp(over_white)
    return over_black if hidden else over_white
