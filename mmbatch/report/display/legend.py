"""The names and colours of a dataset's classes, and the sides of its keypoints."""

import colorsys
import re
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import cache
from typing import cast

from matplotlib import colormaps

from mmbatch.datasets.checks.geometry import side_and_part
from mmbatch.datasets.masks import IGNORED, MaskClasses
from mmbatch.datasets.wrappers import class_names_of, leaf_datasets, metainfo_of

Color = tuple[float, float, float]

SIDE_COLORS = {'left': '#ff7a00', 'right': '#00b4ff', None: '#ffffff'}
_FIRST_COLORS = [colormaps['tab10'](index)[:3] for index in (1, 2, 0, 3, 4, 8, 9, 6, 5)]
_GOLDEN_RATIO = 0.618034


@dataclass(frozen=True)
class Legend:
    """How to show a dataset's targets.

    Attributes:
        sides: 'left', 'right' or None for each keypoint.
        keypoint_names: The name of each keypoint.
        palette: A segmenter's own colours for its classes, as RGB bytes.
        ignored: The pixel value that the loss ignores, in addition to 255.
    """

    names: Sequence[str]
    skeleton: Sequence[tuple[int, int]]
    sides: Sequence[str | None]
    keypoint_names: Sequence[str] = ()
    palette: Sequence[Sequence[int]] = ()
    ignored: int = IGNORED

    def color_of(self, label: int) -> Color:
        if not 0 <= label < len(self.palette):
            return color_of(label)
        red, green, blue = self.palette[label]
        return red / 255, green / 255, blue / 255

    def name_of(self, label: object) -> str:
        if not isinstance(label, int):
            return str(label)
        is_known = 0 <= label < len(self.names)
        return _readable_name(self.names[label]) if is_known else f'class {label}'


def legend_of(dataset: object, keypoint_names: Sequence[str] | None = None) -> Legend:
    """Return the dataset's legend.

    Give ``keypoint_names`` for a file's keypoints, whose skeleton may differ from the model's.
    """
    metainfo = metainfo_of(dataset)
    model_names = list(cast(dict[int, str], metainfo.get('keypoint_id2name', {})).values())
    names = model_names if keypoint_names is None else keypoint_names
    links = cast(list[tuple[int, int]], metainfo.get('skeleton_links', []))
    sides = [side_and_part(name)[0] for name in names]
    links = links if len(model_names) == len(names) else []
    legend = Legend(class_names_of(dataset), links, sides, names)
    if MaskClasses.of(first := leaf_datasets(dataset)[0]) is None:
        return legend
    palette = cast(list[list[int]], metainfo_of(first).get('palette') or [])
    return replace(legend, palette=palette, ignored=getattr(first, 'ignore_index', IGNORED))


def color_of(label: int) -> Color:
    """Return a class's colour: the same in every image, and unlike its neighbours' colours."""
    if 0 <= label < len(_FIRST_COLORS):
        return _FIRST_COLORS[label]
    hue = label * _GOLDEN_RATIO % 1
    return colorsys.hsv_to_rgb(hue, (0.9, 0.6)[label % 2], (1, 0.8, 0.6)[label % 3])


def text_color(color: Color) -> str:
    """Return the text colour that is readable on this background."""
    return 'black' if 0.3 * color[0] + 0.59 * color[1] + 0.11 * color[2] > 0.5 else 'white'


@cache
def _readable_name(name: str) -> str:
    """Turn a WordNet id, as ImageNet's folders are named, into words if timm is installed."""
    if re.fullmatch(r'n\d{8}', name):
        with suppress(ImportError, KeyError):
            from timm.data import ImageNetInfo

            return ImageNetInfo().label_name_to_description(name).partition(',')[0]
    return name
