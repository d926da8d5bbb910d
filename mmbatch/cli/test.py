"""Evaluate a checkpoint on a config's test data."""

import argparse

from mmbatch.cli._config import add_run_arguments, launching


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_run_arguments(parser)
    parser.add_argument('checkpoint', help='the checkpoint to evaluate')
    parser.add_argument('--out', metavar='FILE', help='also write the metrics to this JSON file')


def run(args: argparse.Namespace) -> int:
    with launching(args) as cfg:
        import mmengine

        from mmbatch.engine.launcher import evaluate

        cfg.resume, cfg.load_from = False, args.checkpoint
        metrics = evaluate(cfg)
        if args.out is not None and mmengine.dist.is_main_process():
            mmengine.dump(metrics, args.out, file_format='json', indent=2)
    return 0
