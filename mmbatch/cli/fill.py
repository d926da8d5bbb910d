"""Let a trained detector label the classes that each source doesn't label."""

import argparse
import os
from pathlib import Path

from mmbatch import compat
from mmbatch.cli._arguments import (
    add_config_arguments,
    add_device_arguments,
    font_note,
    read_config,
    read_device,
)
from mmbatch.errors import InputError, check_int
from mmbatch.terminal import echo


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_config_arguments(parser)
    add = parser.add_argument
    add('checkpoint', help='a detector that was trained on these classes')
    add('--out', metavar='DIR', type=Path, required=True, help='a new or empty folder')
    add('--min-score', type=float, default=0.4, help='of the boxes to add (default: 0.4)')
    add('--batch-size', type=int, help="default: that of the config's test loader")
    add_device_arguments(parser)


def run(args: argparse.Namespace) -> int:
    if not 0 < args.min_score <= 1:
        raise InputError(f'--min-score must be above 0 and at most 1, but got {args.min_score}.')
    folder, cfg = args.out.expanduser(), read_config(args)
    _make_empty_folder(folder)
    compat.apply()
    from mmbatch.datasets.filled import write_filled
    from mmbatch.engine.filling import build_detector, find_missing_boxes
    from mmbatch.engine.launch.checks import check_host
    from mmbatch.engine.launch.errors import explain_errors
    from mmbatch.report.display.tables import print_filled
    from mmbatch.report.fill import count_boxes, draw_least_certain

    device, workers = read_device(args)
    check_host(cfg)
    with explain_errors():
        model, dataset = build_detector(cfg, os.path.expanduser(args.checkpoint))
        size = (
            cfg.test_dataloader.get('batch_size', 1) if args.batch_size is None else args.batch_size
        )
        size = check_int('--batch-size', size)
        found = list(find_missing_boxes(model.to(device), dataset, args.min_score, size, workers))
    if not found:
        raise InputError("Every source labels all of the checkpoint's classes. None needs filling.")
    data_file, classes = write_filled(dataset, found, folder), dataset.catalog.classes
    print_filled(count_boxes(found, classes), [path for one in found for path in one.damaged])
    missing_chars: set[str] = set()
    if draw_least_certain(found, classes, picture := folder / 'least-certain.png', missing_chars):
        echo(f'\nLook at {picture}. If most of its boxes are wrong, raise --min-score.')
    if missing_chars:
        echo(font_note(missing_chars))
    echo(f'To train on these labels, use --data {data_file}')
    return 0


def _make_empty_folder(folder: Path) -> None:
    try:
        folder.mkdir(parents=True, exist_ok=True)
        is_empty = not any(folder.iterdir())
    except OSError as error:
        raise InputError(f"Can't make the folder {folder}: {error.strerror}.") from error
    if not is_empty:
        raise InputError(f'{folder} is not empty, and `fill` replaces no file. Give another --out.')
    if not os.access(folder, os.W_OK):
        raise InputError(f"Can't write to {folder}. Give another --out.")
