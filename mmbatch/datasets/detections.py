"""Reads a detector's results in COCO's format, and matches them to a dataset's images."""

import json
import math
import os
from collections import defaultdict
from collections.abc import Iterable, Mapping
from pathlib import Path

import numpy as np

from mmbatch.errors import InputError
from mmbatch.storage.image_files import IMAGE_SUFFIXES
from mmbatch.storage.text import fold_name

_FORMAT = 'a list of {"image_id": ..., "bbox": [x, y, width, height], "score": ...}'


class Detections:
    """Each image's detected boxes as x1, y1, x2, y2, sorted from the highest score down.

    Args:
        path: The results file.
        images: The COCO annotation file whose ``images`` give the ids their file names, or None.
        score_thr: The lowest score to keep.
    """

    def __init__(
        self, path: str | os.PathLike[str], images: str | os.PathLike[str] | None, score_thr: float
    ) -> None:
        self.path = os.fspath(path)
        self.by_name = images is not None
        names = _read_names(images) if images is not None else {}
        # An image whose boxes all score too low is still one that the detector saw.
        found: dict[str, list[list[float]]] = defaultdict(list, {n: [] for n in names.values()})
        if not isinstance(entries := _read_json(self.path), list):
            raise InputError(
                f"{path} must hold a detector's results, {_FORMAT}, but holds no list."
            )
        for index, entry in enumerate(entries):
            image, score, (x, y, width, height) = _read_entry(entry, index, self.path, score_thr)
            if self.by_name and image not in names:
                raise InputError(
                    f'{self.path} has the image_id {image} in entry {index}, which {images} does '
                    'not list. Give the annotation file on which the detector ran.'
                )
            rows = found[names.get(image, image)]
            if score >= score_thr:
                rows.append([-score, x, y, x + width, y + height])
        self.boxes = {key: np.reshape(sorted(rows), (-1, 5))[:, 1:] for key, rows in found.items()}

    def of(self, sample: Mapping[str, object]) -> np.ndarray:
        """Return the (N, 4) boxes of a sample that has an ``img_id`` or an ``img_path``."""
        key = self._match(sample)
        return np.empty((0, 4)) if key is None else self.boxes[key]

    def _match(self, sample: Mapping[str, object]) -> str | None:
        if 'img_id' in sample and not self.by_name:
            keys = [_key(sample['img_id'])]
        else:
            folders = _key(sample.get('img_path', '')).split('/')
            keys = [_key('/'.join(folders[first:])) for first in range(len(folders))]
        return next((key for key in keys if key in self.boxes), None)

    def check_matches(self, samples: Iterable[Mapping[str, object]]) -> None:
        """Refuse results that match none of the dataset's images, or that match two with one name.

        An image without boxes is normal, so only the whole dataset shows that the names differ.
        """
        paths: dict[str, object] = {}
        path = None
        for sample in samples:
            path = sample.get('img_path')
            if (key := self._match(sample)) is not None and paths.setdefault(key, path) != path:
                raise InputError(
                    f'The image {key!r} of {self.path} could be {paths[key]} or {path}. Name the '
                    'images with their folders there.'
                )
        if not paths:
            raise InputError(
                f'None of the images in {self.path}, such as {list(self.boxes)[:3]}, is one of the '
                f"dataset's, such as {path}. An image_id must be the sample's img_id or its file "
                'name. Otherwise give detection_images, the annotation file that lists the ids.'
            )


def _key(name: object) -> str:
    """Normalise an id or a path, as tools differ in suffix, letter case, and 7, 007 or 7.0."""
    text = fold_name(str(name)).replace('\\', '/').removeprefix('./')
    stem, suffix = os.path.splitext(text)
    text = stem if suffix in IMAGE_SUFFIXES or (suffix == '.0' and stem.isdecimal()) else text
    return str(int(text)) if text.isdecimal() else text


def _read_entry(
    entry: object, index: int, path: str, score_thr: float
) -> tuple[str, float, list[float]]:
    """Return the entry's image key, score and box."""
    fields = entry if isinstance(entry, dict) else {}
    score = next((fields[name] for name in ('score', 'confidence', 'conf') if name in fields), 1)
    try:
        score, *box = numbers = [float(value) for value in (score, *fields['bbox'])]
        is_valid = len(box) == 4 and isinstance(fields['bbox'], list)
        is_valid = is_valid and type(fields['image_id']) in (int, float, str)
    except (KeyError, TypeError, ValueError, OverflowError):
        is_valid = False
    if not is_valid:
        problem = f'must hold {_FORMAT}'
    elif not all(map(math.isfinite, numbers)):
        problem = 'must hold finite numbers'
    # A little slack, as detectors overshoot the image.
    elif score >= score_thr and 0 < max(box) < 1.5:
        problem = 'must give boxes in pixels, not from 0 to 1'
    elif 0 < score_thr < 1 and score > 1.5:
        problem = f'must give scores from 0 to 1, to go with score_thr={score_thr}'
    else:
        return _key(fields['image_id']), score, box
    raise InputError(f'{path} {problem}, but entry {index} is {entry!s:.200}.')


def _read_json(path: str | os.PathLike[str]) -> object:
    try:
        return json.loads(Path(path).expanduser().read_bytes())
    except (OSError, ValueError) as error:
        reason = getattr(error, 'strerror', None) or error
        raise InputError(f"Can't read {path} as JSON: {reason}.") from error


def _read_names(path: str | os.PathLike[str]) -> dict[str, str]:
    content = _read_json(path)
    fields = content if isinstance(content, dict) else {}
    try:
        listed = [(_key(image['id']), _key(image['file_name'])) for image in fields['images']]
    except (KeyError, TypeError) as error:
        raise InputError(
            f'{path} must be a COCO annotation file, whose "images" each have "id" and "file_name".'
        ) from error
    names: dict[str, str] = {}
    for key, name in listed:
        if names.setdefault(key, name) != name:
            raise InputError(f'{path} gives the id {key} to {names[key]!r} and to {name!r}.')
    return names
