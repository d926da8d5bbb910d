"""Runs the benchmarks: ``python -m benchmarks.run [AREA ...] [--one-thread]``.

Each ``bench_<area>.py`` has a ``cases()`` that yields ``Case`` and ``Figure`` objects. Its
docstring, a title and then the method, heads its section of ``docs/benchmarks.md``. A run
rewrites the sections of the areas that it ran.
"""

import argparse
import importlib
import os
import platform
import re
import subprocess
import sys
import tempfile
from pathlib import Path

from benchmarks.harness import Case, Figure, time_case
from benchmarks.plot import plot_ratios

HERE = Path(__file__).parent
PAGE = HERE.parent / 'docs' / 'benchmarks.md'
INTRODUCTION = """# Benchmarks

`make bench` writes this page. Each row times mmbatch and a peer on the same work, in one process,
after comparing their results. The two alternate after a warm-up, and the median is reported. Times
are on one thread, but for the last column. A row that misses its target is marked **short**. Rows
on real photos need `MMBATCH_DATA`. Growing sizes are in
[the experiments](experiments.md#growing-sizes).

![Every timed row's ratio, against the peer's time](images/benchmarks.png)
"""
MEASURED = re.compile(r'\nMeasured on .*\n')
TIMES = """| Work | Peer | Peer, ms | mmbatch, ms | Ratio | Target | All threads |
|---|---|--:|--:|--:|--:|--:|"""
FIGURES = """| Measure | Peer | Peer's | mmbatch's | Target |
|---|---|--:|--:|--:|"""


def set_threads(count: int) -> None:
    import cv2
    import torch

    torch.set_num_threads(count)
    cv2.setNumThreads(count)


def machine() -> str:
    import numpy
    import torch

    info = Path('/proc/cpuinfo')
    model = re.search(r'model name\s*: (.*)', info.read_text()) if info.exists() else None
    card = f', {torch.cuda.get_device_name()}' if torch.cuda.is_available() else ''
    return (
        f'Measured on {model[1] if model else platform.machine()}, {os.cpu_count()} cores{card}; '
        f'Python {platform.python_version()}, torch {torch.__version__}, NumPy {numpy.__version__}.'
    )


def _ms(time: float) -> str:
    return f'{time:,.0f}' if time >= 100 else f'{time:#.3g}'


def case_row(case: Case, all_threads: bool) -> str:
    peer, ours = time_case(case)
    threaded = ''
    if all_threads and case.threaded:
        set_threads(os.cpu_count() or 1)
        threaded_peer, threaded_ours = time_case(case)
        set_threads(1)
        threaded = f'{threaded_peer / threaded_ours:,.1f}×'
    short = '' if peer / ours >= case.target else ' **short**'
    return (
        f'| {case.work} | {case.peer_name} | {_ms(peer)} | {_ms(ours)} | {peer / ours:,.1f}× '
        f'| {case.target:g}×{short} | {threaded} |'
    )


def figure_row(figure: Figure) -> str:
    target = figure.target + ('' if figure.met else ' **short**')
    return f'| {figure.work} | {figure.peer_name} | {figure.peer} | {figure.ours} | {target} |'


def table(head: str, rows: list[str]) -> str:
    """Without the columns that no row fills."""
    lines = [line.split('|')[1:-1] for line in [*head.splitlines(), *rows]]
    used = [at for at in range(len(lines[0])) if any(line[at].strip() for line in lines[2:])]
    return '\n'.join(f'|{"|".join(line[at] for at in used)}|' for line in lines)


def section(area: str, all_threads: bool) -> str:
    module = importlib.import_module(f'benchmarks.bench_{area}')
    set_threads(1)
    tables: dict[str, list[str]] = {TIMES: [], FIGURES: []}
    for item in module.cases():
        timed = isinstance(item, Case)
        row = case_row(item, all_threads) if timed else figure_row(item)
        tables[TIMES if timed else FIGURES].append(row)
        print(row, flush=True)
    title, _, method = (module.__doc__ or area).strip().partition('\n')
    parts = [f'## {title.rstrip(".")}', method.strip()]
    parts += [table(head, rows) for head, rows in tables.items() if rows]
    return '\n\n'.join([*parts, machine()]) + '\n'


def write_section(area: str, text: str) -> None:
    pieces = re.split(r'\n<!-- (\w+) -->\n', PAGE.read_text('utf-8')) if PAGE.exists() else ['']
    # A section names its machine only if that is not the introduction's.
    before, now = ''.join(MEASURED.findall(pieces[0])), f'\n{machine()}\n'
    kept = [piece if MEASURED.search(piece) else piece + before for piece in pieces[2::2]]
    sections = dict(zip(pieces[1::2], kept, strict=True)) | {area: text}
    order = sorted(sections, key=lambda name: (not name.startswith('pipelines'), name))
    body = ''.join(f'\n<!-- {name} -->\n{sections[name]}' for name in order).replace(now, '')
    PAGE.write_text(INTRODUCTION + now + body, 'utf-8')
    plot_ratios(body, PAGE.parent / 'images' / 'benchmarks.png')


def main() -> None:
    known = sorted(path.stem.removeprefix('bench_') for path in HERE.glob('bench_*.py'))
    parser = argparse.ArgumentParser(description='Time mmbatch beside its peers.')
    parser.add_argument('areas', nargs='*', help=f'any of: {", ".join(known)} (default: all)')
    parser.add_argument('--one-thread', action='store_true', help='one thread; write no page')
    args = parser.parse_args()
    if unknown := set(args.areas) - set(known):
        parser.error(f'unknown areas {sorted(unknown)}; choose from {known}')
    if len(args.areas) == 1:
        # What earlier runs have left in the user's cache folder must not change a time.
        with tempfile.TemporaryDirectory() as cache:
            os.environ['MMBATCH_CACHE_DIR'] = cache
            text = section(args.areas[0], all_threads=not args.one_thread)
        if not args.one_thread:
            write_section(args.areas[0], text)
        return
    # A process for each area, so that one's heap and imports don't change another's times.
    for area in args.areas or known:
        flags = ['--one-thread'] * args.one_thread
        subprocess.run([sys.executable, '-m', 'benchmarks.run', area, *flags], check=True)


if __name__ == '__main__':
    main()
