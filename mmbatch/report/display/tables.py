"""Prints the results of ``inspect`` and ``check`` as tables.

Users' text is shown literally, without rich's markup or escape codes.
"""

import os
from collections.abc import Iterable, Iterator, Sequence
from typing import Any, TypeVar

from rich import box
from rich.console import Console
from rich.table import Table
from rich.text import Text

from mmbatch.datasets.checks.labels import KINDS
from mmbatch.datasets.sources.tables import MAX_ROWS
from mmbatch.report.formatting import (
    Values,
    format_scale,
    headline,
    number,
    percent,
    pluralize,
    share_changes,
    step_headline,
)
from mmbatch.terminal import printable, printable_line

_MAX_STAGES, _MAX_CLASSES, _MAX_SCALES = 6, 12, 30
_RUNS = {'stock': 'Stock', 'swapped': 'Swapped', 'cached': 'And cached'}
_MAX_EXAMPLES, _MAX_LOSSES = 3, 5
T = TypeVar('T')


def print_summary(summary: Values) -> None:
    console = _plain_console()
    console.print('\n'.join(headline(summary)))
    stages = summary['stages']
    if len(stages) > 1:
        rows = [
            (
                _epochs(stage),
                ', '.join(stage['causes']),
                f'{stage["first_step"]:,}',
                f'{stage["steps_per_epoch"]:,}',
                str(stage['balance']) * any(one['balance'] for one in stages),
            )
            for stage in stages
        ]
        headers = 'Epochs', 'Begun by', 'First step', 'Steps an epoch', 'Balance'
        _print_table(console, 'Stages', headers, rows, left=2, limit=3 * _MAX_STAGES)
    _print_sources(console, summary)
    print_name_tables(summary['name_tables'])
    if summary['classes']:
        _print_classes(console, summary)
    if summary['scales']:
        _print_scales(console, summary)
    _print_findings(console, summary['findings'])


def print_name_tables(tables: Iterable[Values]) -> None:
    """Print the tables of classes and of keypoints by source. Each is a ``NameTable`` as a dict."""
    console = _plain_console()
    for table in tables:
        _print_table(console, table['title'], table['header'], table['rows'], limit=MAX_ROWS)
        for note in table['notes']:
            console.print(note)


def print_step(description: Values) -> None:
    console = _plain_console()
    console.print(step_headline(description))
    rows = [
        (
            str(row['number']),
            row['source'] + (f' ({row["branch"]})' if 'branch' in row else ''),
            '\n'.join([row['file'] or '-', *(f'+ {name}' for name in row['also_read'])]),
            ', '.join(
                name if weight == 1 else f'{name} {weight:.0%}'
                for name, weight in row.get('labels', {}).items()
            ),
            '' if row.get('instances') is None else str(row['instances']),
            str(row['rank']),
            f'{row["index"]:,}',
        )
        for row in description['samples']
    ]
    headers = '#', 'Source', 'File', 'Label', 'Instances', 'Rank', 'Index'
    _print_table(console, '', headers, rows, left=4)
    _print_findings(console, description['findings'])


def _print_sources(console: Console, summary: Values) -> None:
    sources, changes = summary['sources'], share_changes(summary)
    suffix = _expected_suffix(summary, 'sources')
    headers = 'Source', 'Size', 'Asked', 'Planned', 'Passes an epoch', 'Samples', 'Passes in all'
    for stage in _first_and_last(changes, _MAX_STAGES):
        rows: list[Sequence[str]] = []
        for row in stage['sources']:
            source = sources[row['source']]
            asked, passes = percent(row['asked']), number(row['passes_per_epoch'])
            cells = [percent(row['planned']), passes]
            if len(changes) == 1:
                cells = [percent(source['share']), passes, *_totals(source)]
            rows.append((source['name'], _size(source), asked, *cells))
        title = 'Sources' if len(changes) == 1 else f'Sources from epoch {stage["first_epoch"]:,}'
        _print_table(console, title + suffix, headers[: len(rows[0])], rows)
    if len(changes) > 1:
        totals = [(s['name'], _size(s), percent(s['share']), *_totals(s)) for s in sources]
        total_headers = (*headers[:2], 'Share', *headers[-2:])
        _print_table(console, f'Sources over the run{suffix}', total_headers, totals)


def _epochs(stage: Values) -> str:
    first, last = stage['first_epoch'], stage['last_epoch']
    return f'{first:,}' if first == last else f'{first:,} to {last:,}'


def _expected_suffix(summary: Values, part: str) -> str:
    return '' if summary['exact'][part] else ' (expected values)'


def _size(source: Values) -> str:
    repeated = source['distinct'] != source['size']
    return f'{source["size"]:,}' + f' ({source["distinct"]:,} distinct)' * repeated


def _totals(source: Values) -> tuple[str, str]:
    return f'{source["samples"]:,}', number(source['passes'])


def _print_classes(console: Console, summary: Values) -> None:
    classes = [row for row in summary['classes'] if row['size']]
    total = sum(source['size'] for source in summary['sources'])
    scheduled = len({stage['balance'] for stage in summary['stages']}) > 1
    rows = [
        (
            row['name'],
            f'{row["size"]:,}',
            percent(row['size'] / total),
            percent(row['samples'] / summary['samples']),
            percent(row['last_stage_share']) if scheduled else '',
            f'{row["samples"]:,}',
            number(row['samples'] / row['size']),
        )
        for row in classes
    ]
    headers = 'Class', 'Size', 'In the data', 'In the run', 'At its end', 'Samples', 'Passes in all'
    title = 'Classes' + _expected_suffix(summary, 'classes')
    _print_table(console, title, headers, rows, limit=_MAX_CLASSES)


def _print_scales(console: Console, summary: Values) -> None:
    rows = [
        (
            format_scale(row),
            f'{row["batch_size"]:,}',
            f'{row["batch_size"] * summary["world_size"]:,}',
            f'{row["steps"]:,}',
            percent(row['steps'] / summary['steps']),
            percent(row['pixel_share']),
        )
        for row in summary['scales']
    ]
    headers = 'Scale', 'Batch on a rank', 'Global batch', 'Steps', 'Share', 'Of all pixels'
    title = 'Scales' + _expected_suffix(summary, 'scales')
    _print_table(console, title, headers, rows, limit=_MAX_SCALES)
    if padding := summary['padding']:
        console.print(
            f'Padding is {percent(padding["share"])} of all pixels, in batches '
            f'{padding["min_width"]} to {padding["max_width"]} wide.'
        )


def _print_findings(console: Console, findings: Iterable[Values]) -> None:
    for finding in findings:
        style = 'bold yellow' if finding['level'] == 'warning' else 'bold'
        text = Text.assemble('\n', (f'{finding["level"].title()}: ', style))
        console.print(text + printable(finding['text']))


def print_profile(report: Values) -> None:
    table = Table('CPU ms for a sample', box=box.SIMPLE_HEAD)
    for title in _RUNS.values():
        table.add_column(title, justify='right')
    for transform in report['steps']:
        name = transform['name'] + ' (left alone)' * (transform['is_swapped'] is False)
        table.add_row(name, *(f'{transform[run]:.2f}' for run in _RUNS))
    table.add_section()
    needed = f'Workers for {report["batch_size"]} samples in {report["step_ms"]:g} ms'
    for title, key, spec in (
        ('All', 'sample_ms', '.2f'),
        ('Samples a second, for a core', 'samples_per_second', ',.0f'),
        (needed, 'workers', ','),
    ):
        table.add_row(title, *(format(report[key][run], spec) for run in _RUNS))
    console = _plain_console()
    console.print(table)
    console.print(
        'Swapped transforms only record what they do. The pixels are decoded and computed in the '
        'transform that packs them, or in the first transform that is left alone.'
    )


def print_check(result: Values) -> None:
    console, sources = _plain_console(), result['sources']
    rows = [
        (
            source['name'],
            source['split'],
            f'{source["images"]:,}',
            f'{source["annotations"]:,}' if source['annotations'] else '',
            f'{source["faults"]:,}',
            f'{source["doubts"]:,}',
            '' if source['loss'] is None else number(source['loss']),
        )
        for source in sources
    ]
    headers = 'Source', 'Used in', 'Images', 'Annotations', 'Faults', 'Doubts', 'Mean loss'
    _print_table(console, 'Sources', headers, rows, left=2)
    print_name_tables(result['name_tables'])
    if dropped := list(_dropped_rows(sources)):
        _print_table(console, 'Dropped', ('Source', 'What', 'Why', 'As in'), dropped, left=4)
    if highest := list(_loss_rows(sources)):
        _print_table(console, 'Highest losses', ('Source', 'File', 'Loss'), highest, left=2)
    groups: dict[tuple[str, str], list[Values]] = {}
    for finding in result['findings']:
        groups.setdefault((finding['level'], finding['kind']), []).append(finding)
    for (level, kind), group in groups.items():
        style = 'bold red' if level == 'fault' else 'bold yellow'
        console.print(f'\n{level.title()}: {KINDS[kind]} ({len(group):,})', style=style)
        for finding in group[:_MAX_EXAMPLES]:
            console.print(f'  {finding["file"]}: {finding["text"]}', soft_wrap=True)
        if group[_MAX_EXAMPLES:]:
            console.print(f'  and {len(group) - _MAX_EXAMPLES:,} more, which --json lists')
    for note in result['notes']:
        console.print(f'\nNote: {note}')
    faults, doubts = pluralize(result['faults'], 'fault'), pluralize(result['doubts'], 'doubt')
    console.print(f'\n{faults}, {doubts}.')


def _dropped_rows(sources: Sequence[Values]) -> Iterator[Sequence[str]]:
    for source in sources:
        for position, row in enumerate(source['dropped']):
            name = '' if position else f'{source["name"]}, {source["split"]}'
            example = os.path.basename(next(iter(row['files']), ''))
            yield name, pluralize(row['count'], row['what']), row['reason'], example


def _loss_rows(sources: Sequence[Values]) -> Iterator[Sequence[str]]:
    for source in sources:
        for row in source['ranking'][:_MAX_LOSSES]:
            file = row['file'] or f'index {row["index"]}'
            file += '' if row['annotation'] is None else f', annotation {row["annotation"]}'
            if row['loss'] is not None:
                yield source['name'], file, number(row['loss'])
        if failed := sum(row['loss'] is None for row in source['ranking']):
            yield source['name'], f'({pluralize(failed, "sample")} rejected or failed)', '-'


def print_filled(counts: Sequence[Values], damaged: Sequence[str]) -> None:
    """Print what ``fill`` added by source and class, and the files that it couldn't decode."""
    console = _plain_console()
    rows = [
        (
            row['source'],
            row['class'],
            f'{row["boxes"]:,}',
            f'{row["images"]:,}',
            '-' if row['median_score'] is None else f'{row["median_score"]:.2f}',
            f'{row["already_labelled"]:,}',
        )
        for row in counts
    ]
    headers = 'Source', 'Class', 'Added', 'In images', 'Median score', 'Dropped, as on a label'
    _print_table(console, 'Model-labelled boxes', headers, rows, left=2)
    if damaged:
        console.print(f"\n{pluralize(len(damaged), 'file')} couldn't be decoded, and got no boxes:")
        console.print('\n'.join(damaged[:_MAX_EXAMPLES]))


class _PlainConsole(Console):
    def render_str(self, text: str, **options: Any) -> Text:
        return super().render_str(printable(text), **options)


def _plain_console() -> Console:
    console = _PlainConsole(markup=False, emoji=False, highlight=False)
    if not console.is_terminal:  # In a file or a pipe, no name is broken over lines.
        console.width = 10_000
    return console


def _first_and_last(items: Sequence[T], limit: int) -> Sequence[T]:
    """Return at most ``limit`` items: the first half and the last half."""
    return items if len(items) <= limit else [*items[: limit // 2], *items[-limit // 2 :]]


def _print_table(
    console: Console,
    title: str,
    headers: Sequence[str],
    rows: Sequence[Sequence[str]],
    left: int = 1,
    limit: int | None = None,
) -> None:
    """Print a table whose first ``left`` columns are aligned left, and the others right.

    Empty columns are left out. So are the middle rows, if there are more than ``limit``.
    """
    shown = list(_first_and_last(rows, limit or len(rows)))
    used = [column for column in range(len(headers)) if any(row[column] for row in shown)]
    if len(shown) < len(rows):
        shown.insert(len(shown) // 2, [f'({len(rows) - len(shown):,} more)', *[''] * len(headers)])
    table = Table(box=box.SIMPLE_HEAD, show_edge=False, pad_edge=False)
    for column in used:
        table.add_column(
            printable_line(headers[column]),
            justify='left' if column < left else 'right',
            overflow='fold',
        )
    for row in shown:
        table.add_row(*(Text(printable_line(row[column])) for column in used))
    console.print(Text(f'\n{printable_line(title)}' if title else '', 'bold'))
    console.print(table)
