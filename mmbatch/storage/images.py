"""Decodes image files, in the same way for training and for labelling.

JPEGs and plain PNGs go straight to OpenCV. Other images may be transparent or deeper than 8 bits,
and are converted to what an image viewer would show.
"""

import io
import os
import re
import struct
from contextlib import suppress
from typing import BinaryIO

import cv2
import numpy as np
import torch
from PIL import Image
from PIL.JpegImagePlugin import JpegImageFile

from mmbatch.errors import DamagedFileError, InputError, check_sides
from mmbatch.patching import replaced
from mmbatch.storage.file_reading import read_image_bytes

MAX_SIDE = 16_384
_REDUCED = {
    8: cv2.IMREAD_REDUCED_COLOR_8,
    4: cv2.IMREAD_REDUCED_COLOR_4,
    2: cv2.IMREAD_REDUCED_COLOR_2,
}
_SMALL_FILE = 100_000  # Bytes. Below this, reading the header first costs more than it saves.
#: How GIF, HEIC, AVIF and JPEG XL files begin, whatever their suffix.
_UNSUPPORTED_MAGIC = re.compile(rb'GIF8|....ftyp|....JXL |\xff\x0a', re.DOTALL)
_PNG, _JPEG, _JPEG_END = b'\x89PNG', b'\xff\xd8', b'\xff\xd9'
#: The JPEG markers of the usual frame headers, of EXIF tags, and of the start of the pixels.
_FRAMES, _APP1, _SCAN = (0xC0, 0xC1, 0xC2), 0xE1, 0xDA
#: An EXIF orientation tag that swaps width and height, in either byte order.
_SIDEWAYS = re.compile(rb'\x01\x12.{6}\x00[\x05-\x08]|\x12\x01.{6}[\x05-\x08]\x00', re.DOTALL)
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
    return decode_bgr(read_image_bytes(path), os.fspath(path), min_side)


def decode_bgr(data: bytes, path: str, min_side: int | None = None) -> np.ndarray:
    """Do what ``read_bgr`` does, with the file's bytes. ``path`` is for the error messages."""
    try:
        img = _decode(data, min_side, path) if data else None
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
    raise DamagedFileError.of_image(path)


def is_damaged(data: bytes) -> bool:
    """Return whether neither OpenCV nor Pillow can decode the whole of these bytes."""
    if is_cut_short_jpeg(data):
        return True
    try:
        decode_bgr(data, '')
    except DamagedFileError:
        try:
            Image.open(_StrictStream(data)).load()  # A loader may read more than OpenCV does.
        except Exception:  # Damaged bytes fail in many ways.
            return True
    except InputError:
        pass
    return False


def is_cut_short_jpeg(data: bytes) -> bool:
    """Return whether a JPEG lacks some of its pixels. OpenCV 4 paints those grey, with no error."""
    if not data.startswith(_JPEG) or data.endswith(_JPEG_END):
        return False
    try:
        image = open_jpeg(stream := _StrictStream(data))
        if data.find(_JPEG_END, stream.tell()) >= 0:
            return False  # Some cameras append data of their own.
        image.draft(None, (1, 1))
        image.load()
    except (OSError, SyntaxError):
        return True
    # An interrupted download leaves zeros in the space that it reserved, and those decode.
    return data.endswith(bytes(16))


class _StrictStream(io.BytesIO):
    """Raises at its end. With ``LOAD_TRUNCATED_IMAGES`` set, Pillow would make up the rest."""

    def read(self, size: int | None = -1) -> bytes:
        if self.tell() >= len(self.getvalue()):
            raise OSError('The image is cut short.')
        return super().read(size)


def upright_jpeg_size(data: bytes) -> tuple[int, int] | None:
    """Return (width, height) from the header of a usual JPEG that is not rotated, or else None."""
    offset, size = len(_JPEG), None
    with suppress(struct.error):  # The header is cut short.
        while data.startswith(_JPEG):
            start, marker, length = struct.unpack_from('>BBH', data, offset)
            if start != 0xFF or not (0xC0 <= marker < 0xD0 or _SCAN <= marker < 0xFF):
                break
            if marker == _SCAN:
                return size
            # Pillow gives up on damaged tags, in which OpenCV may still find a rotation.
            if marker == _APP1 and _SIDEWAYS.search(data, offset + 4, offset + 2 + length):
                break
            if marker in _FRAMES:
                height, width = struct.unpack_from('>HH', data, offset + 5)
                size = (width, height) if width and height else None
            offset += 2 + length
    return None


def _decode(data: bytes, min_side: int | None, path: str) -> np.ndarray | None:
    flags, is_jpeg = cv2.IMREAD_COLOR, data.startswith(_JPEG)
    if not is_jpeg and not _is_plain_png(data):
        return _decode_as_shown(data, path)
    if is_jpeg and min_side and len(data) > _SMALL_FILE:
        max_factor = min(open_jpeg(io.BytesIO(data)).size) // min_side
        flags = next((flag for factor, flag in _REDUCED.items() if factor <= max_factor), flags)
    if is_cut_short_jpeg(data):
        return None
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
            is_jpeg = file.peek(2).startswith(_JPEG)
            img = open_jpeg(file) if is_jpeg else Image.open(file)
            if img.format == 'PNG':  # Pillow would decode the pixels to look for a tag after them.
                file.seek(0)
                if not _has_exif(file.read()):
                    return img.size
            # From 5 up, the orientation turns the image on its side.
            return img.size[::-1] if _orientation(img) >= 5 else img.size
    except (OSError, SyntaxError, Image.DecompressionBombError) as error:
        raise InputError(f"Can't read the image {path}: {error}.") from error


def channels_first(img: np.ndarray, planes: np.ndarray | None = None) -> torch.Tensor:
    """Return a contiguous (channels, height, width) copy of an image, in ``planes`` if given."""
    if img.ndim == 2:
        img = img[..., None]
    if planes is None:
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
