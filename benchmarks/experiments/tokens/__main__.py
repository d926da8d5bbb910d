"""Runs token labels against plain labels, and rewrites the tables in docs/experiments.md."""

import argparse
import sys
from pathlib import Path
from tempfile import TemporaryDirectory

from mmengine.config import DictAction

from benchmarks.experiments.report import rewrite
from benchmarks.experiments.tokens.report import tables
from benchmarks.experiments.tokens.study import TokenStudy
from benchmarks.run import machine, set_threads
from mmbatch.errors import InputError

PAGE = Path(__file__).parents[3] / 'docs' / 'experiments.md'


def main(argv: list[str] | None = None) -> int:
    parser = argparse.ArgumentParser('python -m benchmarks.experiments.tokens', description=__doc__)
    add = parser.add_argument
    add('name', choices=('canvases', 'flowers'))
    add('source', type=Path, help="Fashion-MNIST's folder, or one of train, val and test photos")
    add('--work-dir', type=Path, help='keep the images and runs here, and reuse finished runs')
    add('--page', type=Path, default=PAGE, help='default: docs/experiments.md')
    add('--cfg-options', nargs='+', action=DictAction, metavar='KEY=VALUE', help='as in training')
    args = parser.parse_args(argv)
    set_threads(1)
    try:
        with TemporaryDirectory() as scratch:
            folder = args.work_dir or Path(scratch)
            runs = TokenStudy(args.name, args.source, folder, args.cfg_options).run_all()
    except InputError as error:
        print(f'error: {error}', file=sys.stderr)
        return 1
    print(body := f'{tables(runs)}\n\n{machine()}')
    rewrite(args.page, f'token_labels_{args.name}', body)
    return 0


if __name__ == '__main__':
    sys.exit(main())
