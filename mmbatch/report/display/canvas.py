"""A matplotlib figure that shows users' text literally, in any script that has a font."""

import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from matplotlib import font_manager, style
from matplotlib.figure import Figure
from matplotlib.text import Text

from mmbatch.errors import InputError

INK, GRAY, BLUE, ORANGE = '#222222', '#b9bec5', '#2a6fbb', '#d9480f'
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
def canvas(path: Path, size: tuple[float, float], missing_chars: set[str]) -> Iterator[Figure]:
    """Yield a figure of ``size`` inches, and save it at ``path`` when the block ends.

    Characters that no installed font has are added to ``missing_chars``.
    """
    with style.context(['default', _STYLE]), warnings.catch_warnings():
        warnings.filterwarnings('ignore', 'Glyph .* missing|Matplotlib currently does not support')
        figure = Figure(size, dpi=110)
        yield figure
        texts = figure.findobj(Text)
        for text in texts:
            # A file name that isn't UTF-8 has characters that can't be drawn.
            text.set_text(text.get_text().encode(errors='backslashreplace').decode())
        wanted = {char for text in texts for char in text.get_text() if not char.isascii()}
        if len(families := _families(wanted, missing_chars)) > 1:
            for text in texts:
                text.set_fontfamily(families)
        try:
            path.parent.mkdir(parents=True, exist_ok=True)
            figure.savefig(path, format='png')
        except OSError as error:
            raise InputError(f"Can't write {path}: {error}. Give another with --output.") from error


def _families(wanted: set[str], missing_chars: set[str]) -> list[str]:
    """Return the font families that together have the ``wanted`` characters."""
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
    missing_chars |= wanted
    return list(dict.fromkeys([_FONT, *families]))
