"""Show what a config will train on, or the exact batch of one step.

It builds the datasets but no model, and loads images only for --step and --source.
"""

import argparse
import sys
from contextlib import redirect_stdout
from pathlib import Path

from mmbatch.cli import _arguments
from mmbatch.errors import InputError


def add_arguments(parser: argparse.ArgumentParser) -> None:
    _arguments.add_config_arguments(parser)
    parser.add_argument(
        '--world-size',
        type=int,
        metavar='W',
        help="the run's number of ranks (default: the checkpoint's, else 1)",
    )
    parser.add_argument(
        '--step',
        type=int,
        metavar='N',
        help='show the batch of this step, counted from 1 over the whole run as in iter_N.pth',
    )
    parser.add_argument(
        '--source',
        metavar='NAME',
        help='show samples of the source with this name or number: with --step, those of that step',
    )
    parser.add_argument('--rank', type=int, help="with --step, show this rank's batch alone")
    parser.add_argument(
        '--checkpoint', help='take the seed and the number of ranks from any checkpoint of the run'
    )
    parser.add_argument(
        '--profile',
        type=float,
        nargs='?',
        const=100,
        metavar='MS',
        help='time the pipeline, and count the workers that a step of MS ms needs (default: 100)',
    )
    _arguments.add_output_arguments(parser, 'inspect.png, step_N.png or source.png')


def run(args: argparse.Namespace) -> int:
    if args.rank is not None and args.step is None:
        raise InputError("--rank chooses a part of one step's batch. Give --step as well.")
    if args.profile is not None and (args.step, args.source) != (None, None):
        raise InputError(
            '--profile times the first batches of the run. Leave --step and --source out.'
        )
    # Configs, datasets and hooks may print, which would break the JSON on stdout.
    with redirect_stdout(sys.stderr):
        report, figures = _report(args)
    from mmbatch.report.display.tables import print_profile, print_step, print_summary

    tables = print_summary if 'stages' in report else print_step
    _arguments.print_report(
        args, report, figures, tables if args.profile is None else print_profile
    )
    return 0


def _report(args: argparse.Namespace) -> tuple[dict[str, object], list[Path]]:
    cfg = _arguments.read_adapted_config(args)
    if args.profile is not None:
        from mmbatch.report.profile import profile

        return profile(cfg, args.profile, args.world_size), []
    from mmbatch.report.display.figure import draw_summary
    from mmbatch.report.display.image_grid import draw_step
    from mmbatch.report.display.panels import describe_step
    from mmbatch.report.step import batch_of_source, iter_batches_at
    from mmbatch.report.summary import summarise

    is_summary = args.step is None and args.source is None
    name = 'inspect' if is_summary else 'source' if args.step is None else f'step_{args.step}'
    paths = [_arguments.figure_path(args, cfg, name)]
    missing_chars: set[str] = set()
    if is_summary:
        report = summarise(cfg, args.world_size, args.checkpoint)
        draw_summary(report, paths[0], missing_chars)
    else:
        if args.step is None:
            batches = batch_of_source(cfg, args.source)
        else:
            batches = iter_batches_at(cfg, args.step, args.world_size, args.checkpoint, args.rank)
        report, panels = describe_step(args.step, batches, args.source)
        paths = draw_step(report, panels, paths[0], missing_chars)
    if missing_chars:
        report['findings'].append({'level': 'note', 'text': _arguments.font_note(missing_chars)})
    return report, paths
