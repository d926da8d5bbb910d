"""The names and colours of a dataset's classes, and the sides of its keypoints."""

import colorsys
import re
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import cache
from typing import cast

from matplotlib import colormaps

from mmbatch.datasets.checks.sides import side_and_part
from mmbatch.datasets.mask_classes import IGNORED, class_table
from mmbatch.datasets.wrappers import leaf_datasets, metainfo_of
from mmbatch.report.sample_counts import class_names

Colour = tuple[float, float, float]

SIDE_COLOURS = {'left': '#ff7a00', 'right': '#00b4ff', None: '#ffffff'}
_FIRST = [colormaps['tab10'](place)[:3] for place in (1, 2, 0, 3, 4, 8, 9, 6, 5)]
_GOLDEN = 0.618034


@dataclass(frozen=True)
class Legend:
    """How to show a dataset's targets.

    Attributes:
        sides: 'left', 'right' or None for each keypoint.
        palette: A segmenter's own colours for its classes, as RGB bytes.
        ignored: The value of a pixel that the loss ignores, beside 255.
    """

    names: Sequence[str]
    skeleton: Sequence[tuple[int, int]]
    sides: Sequence[str | None]
    palette: Sequence[Sequence[int]] = ()
    ignored: int = IGNORED

    def colour_of(self, label: int) -> Colour:
        if not 0 <= label < len(self.palette):
            return colour_of(label)
        red, green, blue = self.palette[label]
        return red / 255, green / 255, blue / 255

    def name_of(self, label: object) -> str:
        if isinstance(label, int):
            return (
                _in_words(self.names[label]) if 0 <= label < len(self.names) else f'class {label}'
            )
        return str(label)


def legend_of(dataset: object, keypoint_names: Sequence[str] | None = None) -> Legend:
    """``keypoint_names`` are those of a file, which may have another skeleton than the model."""
    metainfo = metainfo_of(dataset)
    own = list(cast(dict[int, str], metainfo.get('keypoint_id2name', {})).values())
    names = own if keypoint_names is None else keypoint_names
    links = cast(list[tuple[int, int]], metainfo.get('skeleton_links', []))
    sides = [side_and_part(name)[0] for name in names]
    legend = Legend(class_names(dataset), links if len(own) == len(names) else [], sides)
    if class_table(first := leaf_datasets(dataset)[0]) is None:
        return legend
    palette = cast(list[list[int]], metainfo_of(first).get('palette') or [])
    return replace(legend, palette=palette, ignored=getattr(first, 'ignore_index', IGNORED))


def colour_of(label: int) -> Colour:
    """The same in every image, and far from those of the neighbouring classes."""
    if 0 <= label < len(_FIRST):
        return _FIRST[label]
    return colorsys.hsv_to_rgb(label * _GOLDEN % 1, (0.9, 0.6)[label % 2], (1, 0.8, 0.6)[label % 3])


def ink_on(colour: Colour) -> str:
    return 'black' if 0.3 * colour[0] + 0.59 * colour[1] + 0.11 * colour[2] > 0.5 else 'white'


@cache
def _in_words(name: str) -> str:
    """ImageNet's folders are named by WordNet ids, which timm can look up."""
    if re.fullmatch(r'n\d{8}', name):
        with suppress(ImportError, KeyError):
            from timm.data import ImageNetInfo

            return ImageNetInfo().label_name_to_description(name).partition(',')[0]
    return name
