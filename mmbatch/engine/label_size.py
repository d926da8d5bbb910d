"""Choosing the size to label at: finer maps, as long as the teacher still knows its classes."""

from collections.abc import Callable, Iterator

from mmbatch.context import Scale
from mmbatch.engine.teacher import Teacher
from mmbatch.errors import InputError
from mmbatch.label_maps.opinions import Opinions

TRIAL_IMAGES = 64
#: Opinions of less strength teach little.
WEAK = 0.3
_FACTORS = (1.25, 1.5, 2)
#: The part of its strength at its own size that a teacher must keep.
_KEPT = 0.85
#: A map with this many cells a side has one for each token of a usual ViT.
_FINE = 14


def trial_images(images: list[str]) -> list[str]:
    """Some images from all over the sorted list, so from many classes."""
    count = min(TRIAL_IMAGES, len(images))
    return [images[place * len(images) // count] for place in range(count)]


def choose_scale(teacher: Teacher, trial: Callable[[Scale], Opinions]) -> Scale:
    """The teacher's own (width, height), or the last of the larger ones at which it works."""
    chosen, strength = teacher.scale, trial(teacher.scale).strength()
    if strength >= WEAK:
        for scale in _larger_scales(teacher):
            if trial(scale).strength() < _KEPT * strength:
                break
            chosen = scale
    return chosen


def _larger_scales(teacher: Teacher) -> Iterator[Scale]:
    """Those that the teacher takes, in whole cells, until the map is fine enough."""
    rows, cols = grid = teacher.grid(teacher.scale)
    width, height = teacher.scale
    across, down = round(width / cols), round(height / rows)
    for factor in _FACTORS:
        if min(grid) >= _FINE:
            return
        scale = round(cols * factor) * across, round(rows * factor) * down
        try:
            finer = teacher.grid(scale)
        except InputError:  # A model of one size.
            return
        if finer != grid:
            yield scale
        grid = finer
