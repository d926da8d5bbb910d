"""Reads YOLO's labels: a text file for each image, with a box or a polygon on each line."""

import json
import math
import os
import re

import numpy as np

from mmbatch.datasets.formats.annotations import Annotations, Texts
from mmbatch.datasets.formats.files import MAX_LABEL_BYTES, check_file
from mmbatch.datasets.formats.images import read_scales
from mmbatch.datasets.formats.segmentations import box_around
from mmbatch.datasets.formats.yolo_layout import find_files, read_class_names
from mmbatch.errors import InputError
from mmbatch.storage.text import read_lines

#: An object may reach past its image's edge. A larger value than this is no fraction.
_MAX_FRACTION = 1.5


def read_yolo(path: str, images: str | None = None, split: str = 'train') -> Annotations:
    """Read the ``split`` of a data.yaml, or else a split's folder or its list of images."""
    found = find_files(path := os.path.abspath(path), images, split)
    names, has_keypoints = read_class_names(found.class_file)
    indices: dict[float, int] = {id_: index for index, id_ in enumerate(names)}
    folder = os.path.commonpath({os.path.dirname(file) for file in found.labels})
    listed = [file[len(folder) :].lstrip(os.sep) for file in found.labels]
    scales, notes = read_scales(folder, listed)
    notes += [('no_image', file, 'has no image, and is left out') for file in found.strays]
    kept = [
        each
        for each in zip(listed, found.labels.values(), scales.tolist(), strict=True)
        if each[2][0]
    ]
    image, lines, classes, boxes, areas, polygons = [], [], [], [], [], []
    for index, (_, label_file, scale) in enumerate(kept):
        if label_file:
            check_file(label_file, MAX_LABEL_BYTES)
        for number, line in read_lines(label_file) if label_file else ():
            if not (line := line.partition('#')[0].strip().strip(',;')):
                continue
            id_, *fractions = _numbers(line, has_keypoints, f'Line {number} of {label_file}')
            if id_ not in indices:
                raise InputError(
                    f'Line {number} of {label_file} has the class {id_:g}, but {found.class_file} '
                    f'names the classes {min(names)} to {max(names)}. Correct one of the two.'
                )
            box, area, polygon = _shape([v * scale[i % 2] for i, v in enumerate(fractions)])
            image.append(index)
            lines.append(number)
            classes.append(indices[id_])
            boxes += box
            areas.append(area)
            polygons.append(polygon)
    return Annotations.of(
        'yolo',
        path,
        folder,
        [file for file, _, _ in kept],
        image,
        class_names=list(names.values()),
        class_ids=list(names),
        notes=notes,
        label_files=Texts.of(label_file for _, label_file, _ in kept),
        scales=scales[scales[:, 0] > 0],
        ids=np.array(lines, np.int64),
        classes=np.array(classes, np.int64),
        boxes=np.array(boxes, float).reshape(-1, 4),
        areas=np.array(areas, float),
        segmentations=Texts.of(polygons),
        has_mask=np.array(list(map(bool, polygons)), bool),
    )


def _numbers(line: str, has_keypoints: bool, where: str) -> list[float]:
    """Return a line's class, and then its box or its polygon."""
    words = line.split()
    if ',' in line or ';' in line:
        # Between values that something else separates, a comma is a decimal mark.
        words = re.split(r'\s*;\s*|,?\s+', line)
        words = [word.replace(',', '.') for word in words] if len(words) > 1 else line.split(',')
    try:
        numbers = list(map(float, words[:5] if has_keypoints else words))
    except ValueError:
        numbers = []
    if len(numbers) < 5 or len(numbers) % 2 == 0:
        raise InputError(
            f"{where} must be a class id and then a box, as 'x y width height', or a polygon, as "
            f"'x y x y x y ...', but is {line!r:.200}."
        )
    if any(_MAX_FRACTION < abs(value) < math.inf for value in numbers[1:]):
        raise InputError(
            f"{where} must give fractions of the image's width and height, from 0 to 1, but is "
            f'{line!r:.200}.'
        )
    return numbers


def _shape(values: list[float]) -> tuple[list[float], float, str]:
    """Return the corners, the area and the polygon's JSON of a box or a polygon in pixels."""
    if not math.isfinite(sum(values)):
        return [math.nan] * 4, math.nan, ''
    if len(values) == 4:
        x, y, width, height = values
        return [x - width / 2, y - height / 2, x + width / 2, y + height / 2], math.nan, ''
    xs, ys = values[::2], values[1::2]
    area = abs(sum(xs[i - 1] * ys[i] - xs[i] * ys[i - 1] for i in range(len(xs)))) / 2
    return box_around([values]), area or math.nan, json.dumps([[round(v, 3) for v in values]])
