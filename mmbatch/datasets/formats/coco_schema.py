"""The fields of a COCO file that are decoded. Others are skipped, which saves time and memory.

A field takes any value, so that a wrong one can be named later. One that is left out is ``...``.
"""

import codecs
import json
import math
from typing import Any

import msgspec

from mmbatch.errors import InputError


class Image(msgspec.Struct, gc=False):
    id: Any = ...
    file_name: Any = ...
    width: Any = ...
    height: Any = ...
    crowd_index: Any = msgspec.field(default=math.nan, name='crowdIndex')
    background: Any = ...


class Category(msgspec.Struct, gc=False):
    id: Any = ...
    name: Any = ...
    keypoints: Any = ...


class Annotation(msgspec.Struct, gc=False):
    id: Any = ...
    image_id: Any = ...
    category_id: Any = ...
    bbox: Any = ...
    area: Any = ...
    iscrowd: Any = ...
    ignore: Any = ...
    keypoints: Any = ...
    num_keypoints: Any = ...
    model_labelled: Any = ...
    #: Left as JSON text. Decoding polygons would take most of the time to read a file.
    segmentation: msgspec.Raw = msgspec.Raw()


class Document(msgspec.Struct):
    images: list[Image]
    categories: list[Category] = []
    annotations: list[Annotation] = []


def decode(data: bytes, path: str) -> Document:
    try:
        try:
            return msgspec.json.decode(data.removeprefix(codecs.BOM_UTF8), type=Document)
        except (msgspec.DecodeError, UnicodeError):
            return _decode_as_python(data)
    except msgspec.ValidationError as error:
        raise InputError(
            f'{path} is not a COCO file, which has lists of "images", "categories" and '
            f'"annotations": {error}.'
        ) from error
    except UnicodeError as error:
        raise InputError(f'{path} is not UTF-8 text. Save it again as UTF-8.') from error
    except (ValueError, RecursionError, OverflowError) as error:
        raise InputError(f"Can't read {path} as JSON: {error}.") from error


def _decode_as_python(data: bytes) -> Document:
    """Use Python's slower parser. It also takes NaN and Infinity, and its errors give the line."""
    content = json.loads(data)
    annotations = content.get('annotations') if isinstance(content, dict) else None
    for each in annotations if isinstance(annotations, list) else ():
        if isinstance(each, dict) and 'segmentation' in each:
            each['segmentation'] = msgspec.Raw(msgspec.json.encode(each['segmentation']))
    return msgspec.convert(content, Document)
