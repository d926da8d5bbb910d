"""Give the classes and scores of unlabelled images, as CSV."""

import argparse
import csv
import os
import re
import sys
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import TextIO

from mmbatch.cli._arguments import (
    add_checkpoint_arguments,
    add_device_arguments,
    read_classifier,
    read_device,
)
from mmbatch.errors import InputError, check_int
from mmbatch.terminal import echo, printable_line

_MONTH = (
    'jan(uary)?|feb(ruary)?|mar(ch)?|apr(il)?|may|june?|july?|aug(ust)?|sep(t|tember)?|oct(ober)?'
    '|nov(ember)?|dec(ember)?'
)
#: Cells that a spreadsheet would not show as they are written.
_NOT_TEXT = re.compile(
    r"\s*[-=+@'#].*|[\t\r\n].*"  # Formulas, errors, and a leading apostrophe.
    r'|\s*(true|false)\s*'
    rf'|(?=.*\d)([-+\d\s.,:/%$€£()e]|[ap]m|{_MONTH})+',  # Numbers and dates.
    re.IGNORECASE | re.DOTALL,
)
_PLAIN_INTEGER = re.compile(r'0|[1-9]\d{0,10}')


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_checkpoint_arguments(parser)
    add = parser.add_argument
    add('images', nargs='+', help='image files, or folders with images at any depth')
    add('--out', metavar='FILE', help='a new file for the table (default: standard output)')
    add('--top-k', type=int, default=1, help='the classes to give for each image (default: 1)')
    add('--batch-size', type=int, default=32, help='default: 32')
    add_device_arguments(parser)


def run(args: argparse.Namespace) -> int:
    from mmbatch.engine.classifier import list_images, predict

    top_k = check_int('--top-k', args.top_k)
    batch_size = check_int('--batch-size', args.batch_size)
    device, workers = read_device(args)
    paths = list_images([os.path.expanduser(path) for path in args.images])
    unreadable: list[str] = []
    with _output(args.out) as file:
        classifier = read_classifier(args)
        classifier.model.to(device)
        shown = printable_line if file.isatty() else str  # A file keeps the exact names.
        names = [shown(as_text(name)) for name in classifier.classes]
        top_k = min(top_k, len(names))
        table = csv.writer(file, quoting=csv.QUOTE_NONNUMERIC, lineterminator='\n')
        others = (f'{head}_{k}' for k in range(2, top_k + 1) for head in ('class', 'score'))
        table.writerow(['file', 'class', 'score', *others])
        for path, scores in predict(classifier, paths, batch_size, workers, unreadable.append):
            row: list[str | float] = [shown(as_text(path))]
            for label in scores.argsort(descending=True, stable=True)[:top_k].tolist():
                row += [names[label], round(float(scores[label]), 6)]
            table.writerow(row)
    if unreadable:
        echo(f'{len(unreadable):,} of {len(paths):,} images have no row:', file=sys.stderr)
        echo(*unreadable, sep='\n', file=sys.stderr)
    return 1 if unreadable else 0


@contextmanager
def _output(path: str | None) -> Iterator[TextIO]:
    """Open a new file for the table, or use standard output. Delete the file if the run fails."""
    try:
        if path is None:
            yield sys.stdout
            return
        path = os.path.expanduser(path)
        with ExitStack() as on_failure:
            # Without the byte-order mark, Excel doesn't read UTF-8.
            with open(path, 'x', encoding='utf-8-sig', newline='') as file:
                on_failure.callback(os.remove, path)
                yield file
            on_failure.pop_all()
    except OSError as error:
        raise InputError(f"Can't write to {path or 'the output'}: {error.strerror}.") from error


def as_text(name: str) -> str:
    """Prefix ``name`` with an apostrophe if a spreadsheet would run it or convert it."""
    # A file's name may hold bytes that are not UTF-8.
    name = name.encode('utf-8', 'backslashreplace').decode('utf-8')
    return f"'{name}" if _NOT_TEXT.fullmatch(name) and not _PLAIN_INTEGER.fullmatch(name) else name
