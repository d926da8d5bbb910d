"""Train a small classifier with token labels, on drawn data.

It trains a teacher, makes label maps with it, and trains a student on two sources at changing
sizes. It needs no download and no package beyond mmbatch's own requirements.
"""

import argparse
import tempfile
from contextlib import ExitStack
from pathlib import Path

from mmbatch.errors import InputError, check_int
from mmbatch.terminal import echo


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        '--work-dir', help='a new folder in which to keep the images, label maps and checkpoints'
    )
    parser.add_argument('--steps', type=int, default=500, help="each model's steps (default: 500)")


def run(args: argparse.Namespace) -> int:
    steps = check_int('--steps', args.steps)
    work_dir = Path(args.work_dir).expanduser() if args.work_dir else None
    if work_dir and work_dir.exists() and (work_dir.is_file() or any(work_dir.iterdir())):
        raise InputError(f'--work-dir {work_dir} is in use. Name a new or an empty folder.')
    import torch

    from mmbatch.demo.token_labels import run_demo

    with ExitStack() as stack:
        # On a busy machine, threads spend far longer waiting for each other than these models work.
        stack.callback(torch.set_num_threads, torch.get_num_threads())
        torch.set_num_threads(1)
        folder = work_dir or Path(stack.enter_context(tempfile.TemporaryDirectory()))
        run_demo(folder, steps)
    if work_dir:
        echo(f'The images, label maps and checkpoints are in {work_dir}.')
    return 0
