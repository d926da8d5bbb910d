"""Decodes images that may be transparent or deeper than 8 bits, to what a viewer shows."""

import io
import re
from contextlib import suppress

import cv2
import numpy as np
from PIL import Image

from mmbatch.errors import InputError

_PNG = b'\x89PNG'
_ORIENTATION = 274
_NETPBM_WHITE = re.compile(rb'P([2356])(?:(?:\s|#.*\n)+(\d+)){3}')
#: For each EXIF orientation, the arguments of ``cv2.flip``. From 5 up, a transpose comes first.
_FLIPS = {2: 1, 3: -1, 4: 0, 6: 1, 7: -1, 8: 0}
_NEAR_WHITE = 240


def is_plain_png(data: bytes) -> bool:
    """Whether the header tells of a PNG of up to 8 bits with no transparency."""
    if not data.startswith(_PNG) or len(data) < 26:
        return False
    depth, colour_type = data[24:26]
    return depth <= 8 and colour_type < 4 and not _has_colour_key(data)


def orientation(img: Image.Image) -> int:
    """The EXIF turn that is still to be made. Pillow gives a TIFF upright, as OpenCV does."""
    if img.format == 'PNG' and 'exif' not in img.info:
        img.load()  # The tag may follow the pixels.
    # Not img.getexif(), which also heeds XMP as OpenCV doesn't.
    exif = Image.Exif()
    with suppress(SyntaxError):
        exif.load(img.info.get('exif', b''))
    turn = exif.get(_ORIENTATION)
    return turn if isinstance(turn, int) and 1 <= turn <= 8 else 1


def decode_as_shown(data: bytes, path: str) -> np.ndarray | None:
    """(height, width, 3) uint8 BGR, upright. None if OpenCV can't decode the bytes."""
    img = cv2.imdecode(np.frombuffer(data, np.uint8), cv2.IMREAD_UNCHANGED)
    if img is None:
        return None
    png_or_webp = data.startswith((_PNG, b'RIFF'))
    if img.dtype == np.uint8 and (not png_or_webp or _has_colour_key(data)):
        img = _with_pillows_alpha(img, data)
    img = _eight_bits(img, _declared_white(data), path)
    if img.ndim == 2:
        img = cv2.cvtColor(img, cv2.COLOR_GRAY2BGR)
    elif img.shape[2] == 4:
        img = _over_a_ground(img)
    if png_or_webp and _has_exif(data):
        turn = orientation(Image.open(io.BytesIO(data)))
        img = cv2.transpose(img) if turn >= 5 else img
        img = cv2.flip(img, _FLIPS[turn]) if turn in _FLIPS else img
    return img


def _has_colour_key(data: bytes) -> bool:
    return data.startswith(_PNG) and data.find(b'tRNS', 0, data.find(b'IDAT')) >= 0


def _has_exif(data: bytes) -> bool:
    if not data.startswith(_PNG):
        return b'EXIF' in data
    place = 8  # From chunk to chunk, which is quicker than a search.
    while (kind := data[place + 4 : place + 8]) not in (b'eXIf', b'IEND', b''):
        place += 12 + int.from_bytes(data[place : place + 4], 'big')
    return kind == b'eXIf'


def _with_pillows_alpha(img: np.ndarray, data: bytes) -> np.ndarray:
    """OpenCV loses a grey image's transparency, and multiplies a TIFF's colours by theirs."""
    with suppress(Image.UnidentifiedImageError, Image.DecompressionBombError):
        opened = Image.open(io.BytesIO(data))
        if opened.mode in ('RGBA', 'LA', 'PA') or 'transparency' in opened.info:
            return cv2.cvtColor(np.asarray(opened.convert('RGBA')), cv2.COLOR_RGBA2BGRA)
    return img


def _declared_white(data: bytes) -> int | None:
    """A PGM or PPM file says which value is white. OpenCV heeds that only in 8-bit text."""
    header = _NETPBM_WHITE.match(data)
    if header is None or (white := int(header[2])) in (255, 65535):
        return None
    return white if white > 255 or header[1] in b'56' else None


def _eight_bits(img: np.ndarray, white: int | None, path: str) -> np.ndarray:
    if white:
        return cv2.convertScaleAbs(img, alpha=255 / white)
    if img.dtype == np.uint8:
        return img
    colours = img[..., :3] if img.ndim == 3 else img
    low, high = colours.min(), colours.max()
    # Cameras and scanners store 10, 12 or 14 bits, or a narrow band, in 16 without saying so.
    # Multiples of 257 were widened from 8 bits.
    if img.dtype != np.uint16 or (
        (high < 2**14 or 0 < high - low < 2**12) and (colours % 257).any()
    ):
        raise InputError(
            f'The image {path} holds {img.dtype} values from {low:g} to {high:g}, so it is unclear '
            'which are black and white. Scale it to 8 bits, or to the whole range of uint16.'
        )
    return (img >> 8).astype(np.uint8)


def _over_a_ground(img: np.ndarray) -> np.ndarray:
    """Lay BGRA over white or, if white would hide all of it, over black."""
    colours, pixels = cv2.cvtColor(img, cv2.COLOR_BGRA2BGR), img.view('<u4')
    # Alpha is a pixel's high byte. Some programs leave it at 0 when they don't use it.
    if pixels.min() >> 24 == 255 or pixels.max() >> 24 == 0:
        return colours
    alpha = cv2.cvtColor(cv2.extractChannel(img, 3), cv2.COLOR_GRAY2BGR)
    over_black = cv2.multiply(colours, alpha, scale=1 / 255)
    over_white = cv2.add(over_black, 255 - alpha)
    hidden = over_white.min() >= _NEAR_WHITE and np.ptp(over_black) > np.ptp(over_white)
    return over_black if hidden else over_white
