"""Write a classifier as a folder that timm loads: weights, class names and preprocessing."""

import argparse
import sys
from pathlib import Path

from mmbatch.cli._arguments import add_checkpoint_arguments, read_classifier
from mmbatch.errors import InputError
from mmbatch.terminal import echo


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_checkpoint_arguments(parser)
    parser.add_argument('folder', help='a new or empty folder')


def run(args: argparse.Namespace) -> int:
    from mmbatch.engine.exporting import export

    folder = Path(args.folder).expanduser()
    try:
        if folder.exists() and (not folder.is_dir() or any(folder.iterdir())):
            raise InputError(f'{folder} exists, and is not an empty folder. Name a new one.')
        notes = export(read_classifier(args), folder)
    except OSError as error:
        raise InputError(f"Can't write to {folder}: {error.strerror or error}.") from error
    for note in notes:
        echo(f'Note: {note}', file=sys.stderr)
    source = f'local-dir:{folder}'
    echo(f'Wrote {folder}. Load it with timm.create_model({source!r}, pretrained=True).')
    return 0
