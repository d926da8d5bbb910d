"""Prints a summary or a step as tables."""

from collections.abc import Iterable, Sequence

from rich.console import Console
from rich.text import Text

from mmbatch.report.display.console import ends, plain_console, print_table
from mmbatch.report.wording import (
    Values,
    changes_of_shares,
    epochs_of,
    headline,
    number,
    percent,
    scale_of,
    step_headline,
)

_STAGES, _CLASSES, _SCALES = 6, 12, 30


def print_summary(summary: Values) -> None:
    console = plain_console()
    console.print('\n'.join(headline(summary)))
    stages = summary['stages']
    if len(stages) > 1:
        rows = [
            (
                epochs_of(stage),
                ', '.join(stage['causes']),
                f'{stage["first_step"]:,}',
                f'{stage["steps_per_epoch"]:,}',
                str(stage['balance']) * any(one['balance'] for one in stages),
            )
            for stage in stages
        ]
        heads = 'Epochs', 'Begun by', 'First step', 'Steps an epoch', 'Balance'
        print_table(console, 'Stages', heads, rows, left=2, most=3 * _STAGES)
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
    heads = '#', 'Source', 'File', 'Label', 'Instances', 'Rank', 'Index'
    print_table(console, '', heads, rows, left=4)
    _print_findings(console, description['findings'])


def _print_sources(console: Console, summary: Values) -> None:
    sources, changes = summary['sources'], changes_of_shares(summary)
    about = _about(summary, 'sources')
    heads = 'Source', 'Size', 'Asked', 'Planned', 'Passes an epoch', 'Samples', 'Passes in all'
    for stage in ends(changes, _STAGES):
        rows: list[Sequence[str]] = []
        for row in stage['sources']:
            source = sources[row['source']]
            own = [percent(row['asked']), percent(row['planned']), number(row['passes_per_epoch'])]
            if len(changes) == 1:
                own = [own[0], percent(source['share']), own[2], *_totals(source)]
            rows.append((source['name'], _size(source), *own))
        title = 'Sources' if len(changes) == 1 else f'Sources from epoch {stage["first_epoch"]:,}'
        print_table(console, title + about, heads[: len(rows[0])], rows)
    if len(changes) > 1:
        totals = [(s['name'], _size(s), percent(s['share']), *_totals(s)) for s in sources]
        heads_in_all = (*heads[:2], 'Share', *heads[-2:])
        print_table(console, f'Sources over the run{about}', heads_in_all, totals)


def _about(summary: Values, part: str) -> str:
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
    heads = 'Class', 'Size', 'In the data', 'In the run', 'At its end', 'Samples', 'Passes in all'
    print_table(console, f'Classes{_about(summary, "classes")}', heads, rows, most=_CLASSES)


def _print_scales(console: Console, summary: Values) -> None:
    rows = [
        (
            scale_of(row),
            f'{row["batch_size"]:,}',
            f'{row["batch_size"] * summary["world_size"]:,}',
            f'{row["steps"]:,}',
            percent(row['steps'] / summary['steps']),
            percent(row['pixel_share']),
        )
        for row in summary['scales']
    ]
    heads = 'Scale', 'Batch on a rank', 'Global batch', 'Steps', 'Share', 'Of all pixels'
    print_table(console, f'Scales{_about(summary, "scales")}', heads, rows, most=_SCALES)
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
