"""Writes detection data whose three sources each label only some of the classes.

A writer fills a folder with ``images/``, and returns the class names, the classes that each source
labels, and the fully labelled images of each source and of the splits 'val' and 'test'.
"""

import json
from collections.abc import Collection, Mapping, Sequence
from pathlib import Path
from typing import NamedTuple

import cv2
import numpy as np

from benchmarks.experiments.data import SIDE, read_idx
from mmbatch.datasets.formats.coco import read_coco

#: Each class of the scenes, with its label in Fashion-MNIST.
ITEMS = {'T-shirt': 0, 'trouser': 1, 'coat': 4, 'sandal': 5, 'bag': 8, 'ankle boot': 9}
#: Each source's background colour, as BGR, and the classes that it labels.
SCENE_SOURCES = {
    'red': ((30, 30, 110), (0, 1, 2)),
    'green': ((30, 90, 30), (3, 4)),
    'blue': ((110, 40, 30), (0, 5)),
}
SCENE_SIDE, CHESS_SIDE = 96, 256


class Image(NamedTuple):
    """An image's file and size, and its objects as (class, [x, y, width, height])."""

    file_name: str
    width: int
    height: int
    objects: list[tuple[int, list[float]]]


class Written(NamedTuple):
    classes: list[str]
    labelled: dict[str, Sequence[int]]
    images: dict[str, list[Image]]


def write_scenes(idx: Path, root: Path, count: int = 600, lacking: bool = False) -> Written:
    """Draw scenes of two to four items. If ``lacking``, a source shows only classes that it labels.

    'val' and 'test' have ``count`` scenes too, a third like each source. No item is in two splits.
    """
    train, test = _items(idx, 'train'), _items(idx, 't10k')
    pools = {'val': [one[::6] for one in train], 'test': test}
    train = [np.delete(one, np.s_[::6], 0) for one in train]
    draws, images = np.random.default_rng(0), {}
    for name in (*SCENE_SOURCES, 'val', 'test'):
        like = [SCENE_SOURCES[name]] if name in SCENE_SOURCES else list(SCENE_SOURCES.values())
        images[name] = []
        for number in range(count):
            color, labelled = like[number % len(like)]
            shown = labelled if lacking else range(len(ITEMS))
            pixels, objects = _draw_scene(draws, pools.get(name, train), color, shown)
            images[name].append(_save(root, f'{name}-{number}', pixels, objects))
    return Written(list(ITEMS), {name: one[1] for name, one in SCENE_SOURCES.items()}, images)


def write_chess(export: Path, root: Path) -> Written:
    """Deal the export's training photos out to three sources, and keep every seventh for 'val'.

    Each source labels two kinds of piece, in both colours. The export's validation is 'test'.
    """
    kinds = {'first': 'pawn king', 'second': 'rook queen', 'third': 'knight bishop'}
    pieces = ' '.join(kinds.values()).split()
    classes = [f'{color}-{piece}' for piece in pieces for color in ('black', 'white')]
    train, test = (_chess_photos(export, split, root, classes) for split in ('train', 'valid'))
    kept = [image for number, image in enumerate(train) if number % 7]
    images = {name: kept[number::3] for number, name in enumerate(kinds)}
    labelled = {name: range(4 * number, 4 * number + 4) for number, name in enumerate(kinds)}
    return Written(classes, dict(labelled), {**images, 'val': train[::7], 'test': test})


def write_data_files(root: Path, written: Written) -> None:
    """Write ``{naive,masked,full}-{val,test}.yaml``, and the COCO files that they name."""
    every = range(len(written.classes))
    for name, images in written.images.items():
        _write_coco(root / f'{name}-full.json', images, written.classes, every)
        if name in written.labelled:
            _write_coco(root / f'{name}.json', images, written.classes, written.labelled[name])
    for arm in ('naive', 'masked', 'full'):
        shared = {'images': 'images'} | ({} if arm == 'masked' else {'annotates': 'all'})
        ending = '-full.json' if arm == 'full' else '.json'
        sources = {name: {'train': name + ending, **shared} for name in written.labelled}
        for split in ('val', 'test'):
            scored = {'val': f'{split}-full.json', 'images': 'images', 'annotates': 'all'}
            content = {'classes': written.classes, 'sources': {**sources, 'held-out': scored}}
            (root / f'{arm}-{split}.yaml').write_text(json.dumps(content, indent=2))


def _items(idx: Path, file: str) -> list[np.ndarray]:
    images = read_idx(idx, f'{file}-images', (SIDE, SIDE))
    labels = read_idx(idx, f'{file}-labels', ())
    return [images[labels == label] for label in ITEMS.values()]


def _draw_scene(
    draws: np.random.Generator, items: list[np.ndarray], color: Sequence[int], shown: Sequence[int]
) -> tuple[np.ndarray, list[tuple[int, list[float]]]]:
    """Cut the scene into four uneven parts, and put each item somewhere in its own part."""
    pixels, objects = np.full((SCENE_SIDE, SCENE_SIDE, 3), color, np.uint8), []
    cuts = draws.integers(40, SCENE_SIDE - 40 + 1, 2)
    for quarter in draws.permutation(4)[: draws.integers(2, 5)]:
        label, size = int(draws.choice(shown)), int(draws.integers(24, 41))
        item = cv2.resize(items[label][draws.integers(len(items[label]))], (size, size))
        x, y = (
            int(draws.integers(cut * is_second, (SCENE_SIDE if is_second else cut) - size + 1))
            for cut, is_second in zip(cuts, divmod(quarter, 2), strict=True)
        )
        under = pixels[y : y + size, x : x + size]
        np.maximum(under, item[..., None], out=under)
        left, top, width, height = cv2.boundingRect((item > 30).astype(np.uint8))
        objects.append((label, [x + left, y + top, width, height]))
    return pixels, objects


def _chess_photos(export: Path, split: str, root: Path, classes: list[str]) -> list[Image]:
    labels, images = read_coco(str(export / split / '_annotations.coco.json')), []
    boxes = labels.xywh
    for number, path in enumerate(labels.paths()):
        factor = CHESS_SIDE / labels.scales[number].max()
        pixels = cv2.resize(cv2.imread(path), None, None, factor, factor, cv2.INTER_AREA)
        named = [(labels.class_names[labels.classes[row]], row) for row in labels.rows(number)]
        # One piece has the stray class 'bishop'.
        objects = [
            (classes.index(n), (boxes[r] * factor).tolist()) for n, r in named if n in classes
        ]
        images.append(_save(root, f'{split}-{number}', pixels, objects))
    return images


def _save(
    root: Path, name: str, pixels: np.ndarray, objects: list[tuple[int, list[float]]]
) -> Image:
    (root / 'images').mkdir(parents=True, exist_ok=True)
    # Uncompressed, so that decoding takes little of a run's time.
    (root / 'images' / f'{name}.bmp').write_bytes(cv2.imencode('.bmp', pixels)[1].tobytes())
    return Image(f'{name}.bmp', pixels.shape[1], pixels.shape[0], objects)


def _write_coco(
    path: Path, images: list[Image], classes: list[str], labelled: Collection[int]
) -> None:
    objects = [
        {'image_id': number, 'category_id': label, 'bbox': box}
        for number, image in enumerate(images)
        for label, box in image.objects
        if label in labelled
    ]
    content: Mapping[str, object] = {
        'images': [
            {'id': number, 'file_name': one.file_name, 'width': one.width, 'height': one.height}
            for number, one in enumerate(images)
        ],
        'annotations': [{'id': number, **one} for number, one in enumerate(objects, 1)],
        'categories': [{'id': label, 'name': classes[label]} for label in labelled],
    }
    path.write_text(json.dumps(content))
