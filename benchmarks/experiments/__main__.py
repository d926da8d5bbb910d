"""Runs one experiment, and rewrites its tables and plot in docs/experiments.md."""

import argparse
import ctypes
import platform
import sys
from pathlib import Path
from tempfile import TemporaryDirectory

from mmengine.config import DictAction

from benchmarks.experiments.report import REPORTS, write_report
from benchmarks.experiments.study import Study
from benchmarks.run import machine, set_threads
from mmbatch.errors import InputError

PAGE = Path(__file__).parents[2] / 'docs' / 'experiments.md'


def keep_freed_memory() -> None:
    """Else glibc has large activations paged in anew at each step, which slows large sizes only."""
    if platform.libc_ver()[0] == 'glibc':
        trim_threshold, mmap_max = -1, -4
        ctypes.CDLL(None).mallopt(trim_threshold, 2**31 - 1)
        ctypes.CDLL(None).mallopt(mmap_max, 0)


def main(argv: list[str] | None = None) -> int:
    parser = argparse.ArgumentParser('python -m benchmarks.experiments', description=__doc__)
    add = parser.add_argument
    add('name', choices=REPORTS)
    add('data', type=Path, help="Fashion-MNIST's four .gz files, or the flowers' folder")
    add('--work-dir', type=Path, help='keep the images and runs here, and reuse finished runs')
    add('--page', type=Path, default=PAGE, help='default: docs/experiments.md')
    add('--cfg-options', nargs='+', action=DictAction, metavar='KEY=VALUE', help='as in training')
    args = parser.parse_args(argv)

    set_threads(1)
    keep_freed_memory()
    try:
        with TemporaryDirectory() as scratch:
            study = Study(args.name, args.data, args.work_dir or Path(scratch), args.cfg_options)
            runs = study.run_all()
    except InputError as error:
        print(f'error: {error}', file=sys.stderr)
        return 1
    print(write_report(args.name, runs, machine(), args.page))
    return 0


if __name__ == '__main__':
    sys.exit(main())
