"""The output options and printing that ``inspect`` and ``check`` share."""

import argparse
import json
import sys
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import TYPE_CHECKING

from mmbatch.errors import InputError

if TYPE_CHECKING:
    from mmengine.config import Config


def add_output_arguments(parser: argparse.ArgumentParser, default: str) -> None:
    parser.add_argument(
        '--output',
        type=Path,
        metavar='PNG',
        help=f'where to save the figure (default: {default} in the work folder)',
    )
    parser.add_argument('--json', action='store_true', help='print JSON alone, in place of tables')


def check_output(args: argparse.Namespace) -> None:
    if args.output is not None and args.output.suffix.lower() != '.png':
        raise InputError(f'--output must name a .png file, but got {args.output}.')


def figure_path(args: argparse.Namespace, cfg: 'Config', name: str) -> Path:
    from mmbatch.engine.launcher import work_dir_of

    return (args.output or work_dir_of(cfg) / f'{name}.png').expanduser()


def font_note(characters: set[str]) -> str:
    """Return the note that no installed font has these characters."""
    return (
        f"The figure can't show {''.join(sorted(characters))[:10]}, as no font here has it. "
        "Install one, such as Noto Sans CJK, and delete matplotlib's font cache."
    )


def print_report(
    args: argparse.Namespace,
    report: Mapping[str, object],
    figures: Sequence[Path],
    print_tables: Callable[[Mapping[str, object]], None],
) -> None:
    if hasattr(sys.stdout, 'reconfigure'):
        sys.stdout.reconfigure(errors='backslashreplace')
    if args.json:
        is_unicode = (sys.stdout.encoding or 'utf').lower().startswith('utf')
        print(
            json.dumps({**report, 'figures': list(map(str, figures))}, ensure_ascii=not is_unicode)
        )
        return
    print_tables(report)
    for path in figures:
        print(f'\nSaved {path}')
