"""Prints the result of a check in a few lines. The JSON has all of it."""

import os
from collections.abc import Iterator, Sequence

from mmbatch.datasets.checks.labels import KINDS
from mmbatch.report.display.console import plain_console, print_table
from mmbatch.report.formatting import Values, number, pluralize

_MAX_EXAMPLES, _MAX_LOSSES = 3, 5


def print_check(result: Values) -> None:
    console, sources = plain_console(), result['sources']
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
    print_table(console, 'Sources', headers, rows, left=2)
    if dropped := list(_dropped_rows(sources)):
        print_table(console, 'Dropped', ('Source', 'What', 'Why', 'As in'), dropped, left=4)
    if highest := list(_loss_rows(sources)):
        print_table(console, 'Highest losses', ('Source', 'File', 'Loss'), highest, left=2)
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
