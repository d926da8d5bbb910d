"""Tells valid COCO segmentations from others, mostly without decoding their numbers."""

import json
import re
from collections.abc import Sequence
from functools import lru_cache
from typing import Any

import numpy as np

from mmbatch.datasets.formats.annotations import Segmentation, Texts

_DIGITS_AS_0 = bytes.maketrans(b'123456789', b'000000000')
#: A coordinate of ten million or more, which pycocotools would try to draw.
_HUGE = b',00000000', b'[00000000'
#: What is left of polygons of three or more points each, without their numbers.
_POLYGONS = re.compile(rb'\[\[,,,,,(?:,,)*\](?:,\[,,,,,(?:,,)*\])*\]')
_EMPTY = (b'', b'[]', b'null')
_COMPRESSED_COUNTS = re.compile('[0-o]+')
_CHUNK_SIZE = 4096
_NONE, _VALID, _OTHER = range(3)


def pack_segmentations(texts: list[Any], scales: np.ndarray) -> tuple[Texts, np.ndarray]:
    """Return the segmentations, in the form that mmdet takes, and a mask of the valid ones.

    ``texts`` are buffers of JSON, and ``scales`` has the (width, height) of each one's image.
    """
    classify = lru_cache(maxsize=2**16)(_classify)
    kinds = bytearray()
    for start in range(0, len(texts), _CHUNK_SIZE):
        joined = b'\0'.join(texts[start : start + _CHUNK_SIZE]).translate(_DIGITS_AS_0, b'- \t\r\n')
        for number in _HUGE:
            joined = joined.replace(number, b'?')
        kinds.extend(map(classify, joined.translate(None, b'0.').split(b'\0')))
    is_valid = np.frombuffer(kinds, np.uint8) == _VALID
    for row in np.flatnonzero(np.frombuffer(kinds, np.uint8) == _OTHER).tolist():
        try:
            given = json.loads(bytes(texts[row]).decode())
            mended = _mended(given, scales[row].tolist())
        except (ValueError, RecursionError, OverflowError):
            continue
        is_valid[row] = mended is not None
        if mended is not None and mended is not given:
            texts[row] = json.dumps(mended).encode()
    return Texts.of_bytes(texts), is_valid


def _classify(brackets: bytes) -> int:
    return _NONE if brackets in _EMPTY else _VALID if _POLYGONS.fullmatch(brackets) else _OTHER


def _mended(given: Any, scale: list[float]) -> Segmentation | None:
    """Return the segmentation in its usual form, or None if it describes no region."""
    if isinstance(given, list) and len(given) == 1 and isinstance(given[0], dict):
        given = given[0]
    if isinstance(given, dict):
        return given if _is_run_length_mask(given, scale) else None
    if not isinstance(given, list):
        return None
    parts = given if all(isinstance(part, list) for part in given) else [given]
    if not all(type(v) in (int, float) and abs(v) < 1e7 for part in parts for v in part):
        return None
    return [part for part in parts if len(part) >= 6 and len(part) % 2 == 0] or None


def _is_run_length_mask(mask: dict[str, Any], scale: list[float]) -> bool:
    counts = mask.get('counts')
    if mask.get('size') != scale[::-1]:
        return False
    if isinstance(counts, list):
        are_lengths = set(map(type, counts)) == {int} and min(counts) >= 0
        return are_lengths and sum(counts) == scale[0] * scale[1]
    return isinstance(counts, str) and _COMPRESSED_COUNTS.fullmatch(counts) is not None


def box_around(polygons: Sequence[Sequence[float]]) -> list[float]:
    xs, ys = ([v for polygon in polygons for v in polygon[axis::2]] for axis in (0, 1))
    return [min(xs), min(ys), max(xs), max(ys)]
