"""ScaleSchedule Fashion-MNIST's idx files into an experiment's image folders."""

import gzip
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import cv2
import numpy as np

from mmbatch.errors import InputError

CLASSES = 10
SIDE = 28
SCRAP = 10


def read_idx(folder: Path, name: str, shape: tuple[int, ...]) -> np.ndarray:
    """The items of one gzipped idx file, each of ``shape``."""
    path = folder / f'{name}-idx{len(shape) + 1}-ubyte.gz'
    try:
        values = np.frombuffer(gzip.decompress(path.read_bytes()), np.uint8)
        return values[8 + 4 * len(shape) :].reshape(-1, *shape)
    except (OSError, EOFError, ValueError) as error:
        raise InputError(
            f"Can't read {path}: {error}. Give the folder of Fashion-MNIST's four .gz files."
        ) from error


def choose(labels: np.ndarray, counts: list[int], skip: int = 0) -> np.ndarray:
    """The places of ``counts[c]`` images of each class c, after its first ``skip``."""
    chosen = [np.flatnonzero(labels == c)[skip : skip + count] for c, count in enumerate(counts)]
    if (found := list(map(len, chosen))) != counts:
        raise InputError(f'The classes need {counts} images, but the files have only {found}.')
    return np.concatenate(chosen)


def scatter(images: np.ndarray, side: int, scraps: int) -> np.ndarray:
    """Put each image somewhere on a black square, among scraps cut from any of ``images``."""
    draws = np.random.default_rng(len(images))
    canvases = np.zeros((len(images), side, side), np.uint8)
    for canvas, image in zip(canvases, images, strict=True):
        corners = draws.integers(0, SIDE - SCRAP + 1, (scraps, 2))
        cuts = [images[draws.integers(len(images)), y:, x:][:SCRAP, :SCRAP] for y, x in corners]
        for piece in (*cuts, image):
            y, x = draws.integers(0, side - len(piece) + 1, 2)
            under = canvas[y : y + len(piece), x : x + len(piece)]
            np.copyto(under, piece, where=piece > 0)
    return canvases


def write_splits(idx: Path, root: Path, data: Mapping[str, Any]) -> None:
    """Write ``root/{train,val,test}/<class>/``, with the numbers of images that ``data`` gives.

    The validation images come from the training file, and are never trained on.
    """
    tail = data.get('imbalance', 1) ** -np.linspace(0, 1, CLASSES)
    for split, file, counts, skip in (
        ('val', 'train', [data['val']] * CLASSES, 0),
        ('train', 'train', [round(data['train'] * part) for part in tail], data['val']),
        ('test', 't10k', [data['test']] * CLASSES, 0),
    ):
        labels = read_idx(idx, f'{file}-labels', ())
        places = choose(labels, counts, skip)
        images = read_idx(idx, f'{file}-images', (SIDE, SIDE))[places]
        if 'canvas' in data:
            images = scatter(images, data['canvas'], data['scraps'])
        for label in range(CLASSES):
            (root / split / str(label)).mkdir(parents=True, exist_ok=True)
        for place, image in zip(places, images, strict=True):
            # Uncompressed, so that decoding takes little of a run's time.
            path = root / split / str(labels[place]) / f'{place}.pgm'
            path.write_bytes(cv2.imencode('.pgm', image)[1].tobytes())
