"""Prints what ``inspect`` reports as tables: a summary, a step or a profile."""

from collections.abc import Iterable, Sequence

from rich import box
from rich.console import Console
from rich.table import Table
from rich.text import Text

from mmbatch.report.display.console import first_and_last, plain_console, print_table
from mmbatch.report.formatting import (
    Values,
    format_epochs,
    format_scale,
    headline,
    number,
    percent,
    share_changes,
    step_headline,
)

_MAX_STAGES, _MAX_CLASSES, _MAX_SCALES = 6, 12, 30
_RUNS = {'stock': 'Stock', 'swapped': 'Swapped', 'cached': 'And cached'}


def print_summary(summary: Values) -> None:
    console = plain_console()
    console.print('\n'.join(headline(summary)))
    stages = summary['stages']
    if len(stages) > 1:
        rows = [
            (
                format_epochs(stage),
                ', '.join(stage['causes']),
                f'{stage["first_step"]:,}',
                f'{stage["steps_per_epoch"]:,}',
                str(stage['balance']) * any(one['balance'] for one in stages),
            )
            for stage in stages
        ]
        headers = 'Epochs', 'Begun by', 'First step', 'Steps an epoch', 'Balance'
        print_table(console, 'Stages', headers, rows, left=2, limit=3 * _MAX_STAGES)
    _print_sources(console, summary)
    if summary['classes']:
        _print_classes(console, summary)
    if summary['scales']:
        _print_scales(console, summary)
    _print_findings(console, summary['findings'])


def print_step(description: Values) -> None:
    console = plain_console()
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
    print_table(console, '', headers, rows, left=4)
    _print_findings(console, description['findings'])


def _print_sources(console: Console, summary: Values) -> None:
    sources, changes = summary['sources'], share_changes(summary)
    suffix = _expected_suffix(summary, 'sources')
    headers = 'Source', 'Size', 'Asked', 'Planned', 'Passes an epoch', 'Samples', 'Passes in all'
    for stage in first_and_last(changes, _MAX_STAGES):
        rows: list[Sequence[str]] = []
        for row in stage['sources']:
            source = sources[row['source']]
            asked, passes = percent(row['asked']), number(row['passes_per_epoch'])
            cells = [percent(row['planned']), passes]
            if len(changes) == 1:
                cells = [percent(source['share']), passes, *_totals(source)]
            rows.append((source['name'], _size(source), asked, *cells))
        title = 'Sources' if len(changes) == 1 else f'Sources from epoch {stage["first_epoch"]:,}'
        print_table(console, title + suffix, headers[: len(rows[0])], rows)
    if len(changes) > 1:
        totals = [(s['name'], _size(s), percent(s['share']), *_totals(s)) for s in sources]
        total_headers = (*headers[:2], 'Share', *headers[-2:])
        print_table(console, f'Sources over the run{suffix}', total_headers, totals)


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
    print_table(console, title, headers, rows, limit=_MAX_CLASSES)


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
    print_table(console, title, headers, rows, limit=_MAX_SCALES)
    if padding := summary['padding']:
        console.print(
            f'Padding is {percent(padding["share"])} of all pixels, in batches '
            f'{padding["min_width"]} to {padding["max_width"]} wide.'
        )


def _print_findings(console: Console, findings: Iterable[Values]) -> None:
    for finding in findings:
        style = 'bold yellow' if finding['level'] == 'warning' else 'bold'
        text = Text.assemble('\n', (f'{finding["level"].title()}: ', style), finding['text'])
        console.print(text)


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
    console = plain_console()
    console.print(table)
    console.print(
        'Swapped transforms only record what they do. The pixels are decoded and computed in the '
        'transform that packs them, or in the first transform that is left alone.'
    )
