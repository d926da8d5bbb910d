"""Find damaged files and wrong labels in the training and validation data of a config or --data.

It reads every image once. The status is 1 if there is a fault, and 0 if there are only doubts.
"""

import argparse
import sys
from contextlib import redirect_stdout
from typing import TYPE_CHECKING

from mmbatch.cli import _arguments
from mmbatch.errors import InputError

if TYPE_CHECKING:
    from mmengine.config import Config


def add_arguments(parser: argparse.ArgumentParser) -> None:
    _arguments.add_config_arguments(parser, optional=True)
    parser.add_argument(
        '--checkpoint', help="also give each source's loss with these weights, and rank its samples"
    )
    parser.add_argument(
        '--workers',
        type=int,
        metavar='N',
        help='files to read at once (default: one for each core)',
    )
    _arguments.add_output_arguments(parser, 'check.png')


def run(args: argparse.Namespace) -> int:
    missing_chars: set[str] = set()
    # Configs and datasets may print, which would break the JSON on stdout.
    with redirect_stdout(sys.stderr):
        cfg = _read_config(args)
        path = _arguments.figure_path(args, cfg, 'check')
        from mmbatch.report.check.figures import draw_figures
        from mmbatch.report.check.result import check
        from mmbatch.report.display.tables import print_check

        checked = check(cfg, args.checkpoint, args.workers)
        figures = draw_figures(checked, path, missing_chars)
    result = checked.describe([_arguments.font_note(missing_chars)] if missing_chars else [])
    _arguments.print_report(args, {'config': cfg.filename, **result}, figures, print_check)
    return 1 if result['faults'] else 0


def _read_config(args: argparse.Namespace) -> 'Config':
    if args.config is not None:
        return _arguments.read_adapted_config(args)
    if args.data is None:
        raise InputError('There is nothing to check. Give a config, --data, or both.')
    if args.checkpoint or args.cfg_options:
        raise InputError('--checkpoint and --cfg-options need a config. Give one before them.')
    from mmbatch.engine.launch.data import config_without_model

    return config_without_model(args.data)
