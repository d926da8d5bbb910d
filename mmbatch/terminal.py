"""Spells out control characters, so that a user's text can't command the terminal."""

import logging
import re
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from typing import TextIO

from mmbatch.patching import replaced

# Escape codes, the marks that reverse the direction of text, and bytes that were not UTF-8.
_CONTROLS = re.compile('[\x00-\x08\x0b-\x1f\x7f-\x9f\u202a-\u202e\u2066-\u2069\ud800-\udfff]')


def printable(text: str) -> str:
    """Return a message with its control characters spelled out. Line breaks and tabs stay."""
    return _CONTROLS.sub(lambda found: ascii(found[0])[1:-1], text)


def printable_line(text: str) -> str:
    """As ``printable``, for a name or a table's cell, which must also stay on its line."""
    return printable(text).replace('\n', r'\n').replace('\t', r'\t')


def printable_json(text: str) -> str:
    """Return equal JSON without the control characters that ``json.dumps`` leaves."""
    return _CONTROLS.sub(lambda found: f'\\u{ord(found[0]):04x}', text)


def echo(*texts: object, sep: str = ' ', file: TextIO | None = None) -> None:
    """``print`` for the commands, whose messages hold names from users' files."""
    print(printable(sep.join(map(str, texts))), file=file, flush=True)


@contextmanager
def printable_logs() -> Iterator[None]:
    """Apply ``printable`` to all log messages and warnings, also to those of the hosts."""
    get_message, format_warning = logging.LogRecord.getMessage, warnings.formatwarning
    with (
        replaced(logging.LogRecord, 'getMessage', lambda record: printable(get_message(record))),
        replaced(warnings, 'formatwarning', lambda *a, **kw: printable(format_warning(*a, **kw))),
    ):
        yield
