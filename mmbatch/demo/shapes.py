"""Draws images of one shape each, in class folders."""

import math
import random
from pathlib import Path

import cv2
import numpy as np

SIDE = 64


def _outline(corners: int, dent: float = 1.0) -> np.ndarray:
    """Return a regular polygon of radius 1, with every other corner pulled in to ``dent``."""
    angles = np.arange(corners) * (2 * math.pi / corners)
    radii = np.where(np.arange(corners) % 2, dent, 1.0)
    return np.stack([radii * np.sin(angles), -radii * np.cos(angles)], 1)


#: Each class's outlines. One inside another is a hole.
SHAPES = {
    'bar': [_outline(4) @ np.array([[0.9, 0.25], [-0.9, 0.25]])],
    'disc': [_outline(24) * 0.85],
    'ring': [_outline(24), _outline(24) * 0.6],
    'square': [_outline(4)],
    'star': [_outline(10, 0.42) * 1.1],
    'triangle': [_outline(3) * 1.1],
}
#: A source's range of levels for the background, and for the shape.
SOURCES = {'day': ((170, 255), (0, 130)), 'night': ((0, 70), (130, 255))}


def draw_shapes(folder: Path, source: str, count: int, seed: int = 0) -> None:
    """Draw a small classification dataset, for trying things out without a download.

    Each image has 64×64 pixels and shows one of six shapes. It is written to
    ``folder/<class>/<number>.png``, so that ``ImageFolder`` can read the folder.

    Args:
        folder: The folder to write to. It is created if it is missing.
        source: The style: ``'day'`` for dark shapes on a light ground, or ``'night'`` for the
            reverse.
        count: The number of images. The classes take turns.
        seed: The same seed and style give the same images. Default: ``0``.

    Example:
        >>> from pathlib import Path
        >>> from mmbatch.demo.shapes import draw_shapes
        >>> draw_shapes(Path('shapes'), 'day', count=6)
        >>> sorted(path.name for path in Path('shapes').iterdir())
        ['bar', 'disc', 'ring', 'square', 'star', 'triangle']
    """
    rng = random.Random(f'{source} {seed}')
    background, foreground = SOURCES[source]
    names = list(SHAPES)

    def color(levels: tuple[int, int]) -> list[int]:
        return [rng.randint(*levels) for _ in range(3)]

    for number in range(count):
        name = names[number % len(names)]
        img = np.full((SIDE, SIDE, 3), color(background), np.uint8)
        for _ in range(3):
            ends = [(rng.randrange(SIDE), rng.randrange(SIDE)) for _ in range(2)]
            cv2.line(img, ends[0], ends[1], color(foreground), 1, cv2.LINE_AA)
        radius, angle = rng.uniform(0.2, 0.32) * SIDE, rng.uniform(-0.4, 0.4)
        center = [rng.uniform(radius, SIDE - radius) for _ in range(2)]
        cos, sin = radius * math.cos(angle), radius * math.sin(angle)
        placed = [part @ np.array([[cos, sin], [-sin, cos]]) + center for part in SHAPES[name]]
        # In sixteenths of a pixel.
        polygons = [(part * 16).astype(np.int32) for part in placed]
        cv2.fillPoly(img, polygons, color(foreground), cv2.LINE_AA, 4)
        (folder / name).mkdir(parents=True, exist_ok=True)
        cv2.imencode('.png', img)[1].tofile(folder / name / f'{number:05}.png')
