"""Show what a config will train on, or the very batch of one step.

It builds the datasets but no model, and loads images only for --step and --source.
"""

import argparse
import sys
from contextlib import redirect_stdout
from pathlib import Path

from mmbatch.cli._config import add_config_arguments, read_config
from mmbatch.cli._output import add_output_arguments, check_output, figure_path, missing_font, show
from mmbatch.errors import InputError


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_config_arguments(parser)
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
    add_output_arguments(parser, 'inspect.png, step_N.png or source.png')


def run(args: argparse.Namespace) -> int:
    if args.rank is not None and args.step is None:
        raise InputError("--rank chooses a part of one step's batch. Give --step as well.")
    if args.profile is not None and (args.step, args.source) != (None, None):
        raise InputError(
            '--profile times the first batches of the run. Leave --step and --source out.'
        )
    check_output(args)
    # Configs, datasets and hooks print as they like.
    with redirect_stdout(sys.stderr):
        report, figures = _report(args)
    from mmbatch.report.display.profile import print_profile
    from mmbatch.report.display.tables import print_step, print_summary

    tables = print_summary if 'stages' in report else print_step
    show(args, report, figures, tables if args.profile is None else print_profile)
    return 0


def _report(args: argparse.Namespace) -> tuple[dict[str, object], list[Path]]:
    cfg = read_config(args)
    if args.profile is not None:
        from mmbatch.report.profile import profile

        return profile(cfg, args.profile, args.world_size), []
    from mmbatch.report.display.figure import draw_summary
    from mmbatch.report.display.picture import draw_step
    from mmbatch.report.display.tiles import describe_step
    from mmbatch.report.one_source import batch_of_source
    from mmbatch.report.step import each_batch_at
    from mmbatch.report.summary import summarise

    is_whole = args.step is None and args.source is None
    name = 'inspect' if is_whole else 'source' if args.step is None else f'step_{args.step}'
    paths = [figure_path(args, cfg, name)]
    missing: set[str] = set()
    if is_whole:
        report = summarise(cfg, args.world_size, args.checkpoint)
        draw_summary(report, paths[0], missing)
    else:
        if args.step is None:
            batches = batch_of_source(cfg, args.source)
        else:
            batches = each_batch_at(cfg, args.step, args.world_size, args.checkpoint, args.rank)
        report, tiles = describe_step(args.step, batches, args.source)
        paths = draw_step(report, tiles, paths[0], missing)
    if missing:
        report['findings'].append({'level': 'note', 'text': missing_font(missing)})
    return report, paths
