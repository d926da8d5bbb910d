"""Drawn images of one shape each, in class folders."""

import math
import random
from pathlib import Path

import cv2
import numpy as np

SIDE = 64


def _outline(corners: int, dent: float = 1.0) -> np.ndarray:
    """A regular polygon of radius 1, with every other corner pulled in to ``dent``."""
    turns = np.arange(corners) * (2 * math.pi / corners)
    radii = np.where(np.arange(corners) % 2, dent, 1.0)
    return np.stack([radii * np.sin(turns), -radii * np.cos(turns)], 1)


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
    """Write ``count`` images in the style of ``source`` as ``folder/<class>/<number>.png``."""
    draws = random.Random(f'{source} {seed}')
    ground, ink = SOURCES[source]
    names = list(SHAPES)

    def colour(levels: tuple[int, int]) -> list[int]:
        return [draws.randint(*levels) for _ in range(3)]

    for number in range(count):
        name = names[number % len(names)]
        img = np.full((SIDE, SIDE, 3), colour(ground), np.uint8)
        for _ in range(3):
            ends = [(draws.randrange(SIDE), draws.randrange(SIDE)) for _ in range(2)]
            cv2.line(img, ends[0], ends[1], colour(ink), 1, cv2.LINE_AA)
        radius, turn = draws.uniform(0.2, 0.32) * SIDE, draws.uniform(-0.4, 0.4)
        centre = [draws.uniform(radius, SIDE - radius) for _ in range(2)]
        cos, sin = radius * math.cos(turn), radius * math.sin(turn)
        placed = [part @ np.array([[cos, sin], [-sin, cos]]) + centre for part in SHAPES[name]]
        # In sixteenths of a pixel.
        cv2.fillPoly(img, [(p * 16).astype(np.int32) for p in placed], colour(ink), cv2.LINE_AA, 4)
        (folder / name).mkdir(parents=True, exist_ok=True)
        cv2.imencode('.png', img)[1].tofile(folder / name / f'{number:05}.png')
