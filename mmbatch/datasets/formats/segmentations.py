"""Tells valid COCO segmentations from others, mostly without decoding their numbers."""

import json
import re
from collections.abc import Sequence
from functools import lru_cache
from typing import Any

import numpy as np

from mmbatch.datasets.formats.annotations import Segmentation, Texts

_NUMBERS_AND_SPACES = b'0123456789.- \t\r\n'
#: What is left of polygons of three or more points each, without their numbers.
_POLYGONS = re.compile(rb'\[\[,,,,,(?:,,)*\](?:,\[,,,,,(?:,,)*\])*\]')
_EMPTY = (b'', b'[]', b'null')
_COMPRESSED_COUNTS = re.compile('[0-o]+')
_CHUNK_SIZE = 512
_NONE, _VALID, _OTHER = range(3)


def pack_segmentations(
    texts: list[Any], order: np.ndarray, scales: np.ndarray
) -> tuple[Texts, np.ndarray]:
    """Return the segmentations, in the form that mmdet takes, and a mask of the valid ones.

    Args:
        texts: Buffers of JSON.
        order: The index in ``texts`` of each row of the result.
        scales: The (width, height) of each row's image.
    """
    classify = lru_cache(maxsize=2**16)(_classify)
    found = bytearray()
    for start in range(0, len(texts), _CHUNK_SIZE):
        joined = _without_huge_numbers(bytearray(b'\0').join(texts[start : start + _CHUNK_SIZE]))
        found.extend(map(classify, bytes(joined.translate(None, _NUMBERS_AND_SPACES)).split(b'\0')))
    kinds = np.frombuffer(found, np.uint8)[order]
    is_valid = kinds == _VALID
    for row in np.flatnonzero(kinds == _OTHER).tolist():
        try:
            given = json.loads(bytes(texts[order[row]]).decode())
            mended = _mended(given, scales[row].tolist())
        except (TypeError, ValueError, RecursionError, OverflowError):
            continue
        is_valid[row] = mended is not None
        if mended is not None:
            texts[order[row]] = json.dumps(mended, separators=(',', ':')).encode()
    return Texts.of_bytes(texts, order), is_valid


def _without_huge_numbers(text: bytearray) -> bytearray:
    """Put a ? into each number of ten million or more, which pycocotools would try to draw."""
    codes = np.frombuffer(text, np.uint8)
    starts_a_run = codes - ord('0') < 10
    for length in (1, 2, 4):
        starts_a_run = starts_a_run[:-length] & starts_a_run[length:]
    at = np.flatnonzero(starts_a_run)
    before = codes[at - 1]
    codes[at[(before - ord('0') >= 10) & (before != ord('.'))]] = ord('?')
    return text


def _classify(brackets: bytes) -> int:
    return _NONE if brackets in _EMPTY else _VALID if _POLYGONS.fullmatch(brackets) else _OTHER


def _mended(given: Any, scale: list[float]) -> Segmentation | None:
    """Return the segmentation in its usual form, or None if it describes no region."""
    if isinstance(given, list) and len(given) == 1 and isinstance(given[0], dict):
        given = given[0]
    if isinstance(given, dict):
        return _run_length_mask(given, scale)
    if not isinstance(given, list):
        return None
    parts = given if all(isinstance(part, list) for part in given) else [given]
    parts = [list(map(float, part)) for part in parts]
    if not all(abs(value) < 1e7 for part in parts for value in part):
        return None
    return [part for part in parts if len(part) >= 6 and len(part) % 2 == 0] or None


def _run_length_mask(mask: dict[str, Any], scale: list[float]) -> dict[str, Any] | None:
    counts, size = mask.get('counts'), [int(side) for side in scale[::-1]]
    if isinstance(counts, list):
        counts = list(map(int, counts))
        is_valid = min(counts) >= 0 and sum(counts) == size[0] * size[1]
    else:
        is_valid = isinstance(counts, str) and _COMPRESSED_COUNTS.fullmatch(counts) is not None
    return {'size': size, 'counts': counts} if is_valid and mask.get('size') == size else None


def box_around(polygons: Sequence[Sequence[float]]) -> list[float]:
    xs, ys = ([v for polygon in polygons for v in polygon[axis::2]] for axis in (0, 1))
    return [min(xs), min(ys), max(xs), max(ys)]
