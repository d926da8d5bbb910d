"""Evaluate a checkpoint on a config's test data."""

import argparse

from mmbatch.cli._arguments import add_run_arguments, launching
from mmbatch.errors import InputError


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_run_arguments(parser)
    parser.add_argument(
        'checkpoint', nargs='?', help="the weights (default: the config's load_from or pretrained)"
    )
    parser.add_argument('--out', metavar='FILE', help='also write the metrics to this JSON file')
    parser.add_argument(
        '--allow-missing-weights',
        action='store_true',
        help='evaluate even if the checkpoint leaves some of the weights untrained',
    )


def run(args: argparse.Namespace) -> int:
    with launching(args) as cfg:
        import mmengine

        from mmbatch.engine.launcher import evaluate

        cfg.resume, cfg.load_from = False, args.checkpoint or cfg.get('load_from')
        if not cfg.load_from and cfg.get('model', {}).get('pretrained') is not True:
            raise InputError(
                'There are no weights to evaluate. Give a checkpoint after the config, or set '
                'load_from in it.'
            )
        metrics = evaluate(cfg, args.allow_missing_weights)
        if args.out is not None and mmengine.dist.is_main_process():
            mmengine.dump(metrics, args.out, file_format='json', indent=2)
    return 0
