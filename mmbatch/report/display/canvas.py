"""A matplotlib figure on which users' text stays text, in any script that has a font."""

import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from matplotlib import font_manager, style
from matplotlib.figure import Figure
from matplotlib.text import Text

from mmbatch.errors import InputError

INK, GREY, BLUE, ORANGE = '#222222', '#b9bec5', '#2a6fbb', '#d9480f'
_FONT = 'DejaVu Sans'
_STYLE = {
    'text.parse_math': False,
    'font.size': 9,
    'text.color': INK,
    'axes.spines.top': False,
    'axes.spines.right': False,
    'axes.titlelocation': 'left',
    'axes.titleweight': 'bold',
    'axes.titlesize': 10,
    'axes.axisbelow': True,
    'legend.frameon': False,
}


@contextmanager
def canvas(path: Path, size: tuple[float, float], missing: set[str]) -> Iterator[Figure]:
    """Saves a figure of ``size`` inches. Characters that no font has are added to ``missing``."""
    with style.context(['default', _STYLE]), warnings.catch_warnings():
        warnings.filterwarnings('ignore', 'Glyph .* missing|Matplotlib currently does not support')
        figure = Figure(size, dpi=110)
        yield figure
        texts = figure.findobj(Text)
        for text in texts:
            text.set_text(printable(text.get_text()))
        wanted = {char for text in texts for char in text.get_text() if not char.isascii()}
        if len(families := _families(wanted, missing)) > 1:
            for text in texts:
                text.set_fontfamily(families)
        try:
            path.parent.mkdir(parents=True, exist_ok=True)
            figure.savefig(path, format='png')
        except OSError as error:
            raise InputError(f"Can't write {path}: {error}. Give another with --output.") from error


def printable(text: str) -> str:
    """A file name that isn't UTF-8 has characters that nothing can draw."""
    return text.encode(errors='backslashreplace').decode()


def shortened(text: str, most: int) -> str:
    """Names differ at either end, so the middle goes."""
    return text if len(text) <= most else f'{text[: most // 3]}…{text[most // 3 + 1 - most :]}'


def _families(wanted: set[str], missing: set[str]) -> list[str]:
    families: list[str] = []
    fonts = sorted(font_manager.fontManager.ttflist, key=lambda f: (f.name != _FONT, f.name))
    for font in fonts:
        if not wanted:
            break
        is_plain = font.style == 'normal' and font.weight == 400 and font.size == 'scalable'
        # "Last Resort" draws a placeholder for every character.
        if is_plain and 'Last Resort' not in font.name and Path(font.fname).is_file():
            face = font_manager.get_font(font.fname)
            if found := {char for char in wanted if face.get_char_index(ord(char))}:
                families.append(font.name)
                wanted = wanted - found
    missing |= wanted
    return list(dict.fromkeys([_FONT, *families]))
