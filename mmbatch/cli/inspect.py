"""Show what a config will train on, or the very batch of one step.

It builds the datasets but no model, and loads images only for --step.
"""

import argparse
import json
import sys
from contextlib import redirect_stdout
from pathlib import Path

from mmbatch.cli._config import add_config_arguments, read_config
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
    parser.add_argument('--rank', type=int, help="with --step, show this rank's batch alone")
    parser.add_argument(
        '--checkpoint', help='take the seed and the number of ranks from any checkpoint of the run'
    )
    parser.add_argument(
        '--output',
        type=Path,
        metavar='PNG',
        help='where to save the figure (default: inspect.png or step_N.png in the work folder)',
    )
    parser.add_argument(
        '--profile',
        type=float,
        nargs='?',
        const=100,
        metavar='MS',
        help='time the pipeline, and count the workers that a step of MS ms needs (default: 100)',
    )
    parser.add_argument('--json', action='store_true', help='print JSON alone, in place of tables')


def run(args: argparse.Namespace) -> int:
    if args.rank is not None and args.step is None:
        raise InputError("--rank chooses a part of one step's batch. Give --step as well.")
    if args.profile is not None and args.step is not None:
        raise InputError('--profile times the first batches of the run. Leave --step out.')
    if args.output is not None and args.output.suffix.lower() != '.png':
        raise InputError(f'--output must name a .png file, but got {args.output}.')
    # Configs, datasets and hooks print as they like.
    with redirect_stdout(sys.stderr):
        report, figures = _report(args)
    if hasattr(sys.stdout, 'reconfigure'):
        sys.stdout.reconfigure(errors='backslashreplace')
    if args.json:
        is_unicode = (sys.stdout.encoding or 'utf').lower().startswith('utf')
        print(json.dumps({**report, 'figures': figures}, ensure_ascii=not is_unicode))
        return 0
    if args.profile is not None:
        from mmbatch.report.display.profile import print_profile

        print_profile(report)
        return 0
    from mmbatch.report.display.tables import print_step, print_summary

    (print_summary if args.step is None else print_step)(report)
    for path in figures:
        print(f'\nSaved {path}')
    return 0


def _report(args: argparse.Namespace) -> tuple[dict[str, object], list[str]]:
    cfg = read_config(args)
    if args.profile is not None:
        from mmbatch.report.profile import profile

        return profile(cfg, args.profile, args.world_size), []
    from mmbatch.engine.launcher import work_dir_of
    from mmbatch.report.display.figure import draw_summary
    from mmbatch.report.display.picture import draw_step
    from mmbatch.report.display.tiles import describe_step
    from mmbatch.report.step import each_batch_at
    from mmbatch.report.summary import summarise

    name = 'inspect.png' if args.step is None else f'step_{args.step}.png'
    paths = [(args.output or work_dir_of(cfg) / name).expanduser()]
    missing: set[str] = set()
    if args.step is None:
        report = summarise(cfg, args.world_size, args.checkpoint)
        draw_summary(report, paths[0], missing)
    else:
        batches = each_batch_at(cfg, args.step, args.world_size, args.checkpoint, args.rank)
        report, tiles = describe_step(args.step, batches)
        paths = draw_step(report, tiles, paths[0], missing)
    if missing:
        text = (
            f"The figure can't show {''.join(sorted(missing))[:10]}, as no font here has it. "
            "Install one, such as Noto Sans CJK, and delete matplotlib's font cache."
        )
        report['findings'].append({'level': 'note', 'text': text})
    return report, [str(path) for path in paths]
