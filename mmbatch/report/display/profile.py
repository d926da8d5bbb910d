"""Prints what ``inspect --profile`` measured."""

from rich import box
from rich.table import Table

from mmbatch.report.display.console import plain_console
from mmbatch.report.wording import Values

_RUNS = {'stock': 'Stock', 'swapped': 'Swapped', 'cached': 'And cached'}


def print_profile(report: Values) -> None:
    table = Table('CPU ms for a sample', box=box.SIMPLE_HEAD)
    for title in _RUNS.values():
        table.add_column(title, justify='right')
    for step in report['steps']:
        name = step['name'] + ' (left alone)' * (step['is_swapped'] is False)
        table.add_row(name, *(f'{step[run]:.2f}' for run in _RUNS))
    table.add_section()
    needed = f'Workers for {report["batch_size"]} samples in {report["step_ms"]:g} ms'
    for title, key, form in (
        ('All', 'sample_ms', '.2f'),
        ('Samples a second, for a core', 'samples_per_second', ',.0f'),
        (needed, 'workers', ','),
    ):
        table.add_row(title, *(format(report[key][run], form) for run in _RUNS))
    console = plain_console()
    console.print(table)
    console.print(
        'Swapped steps only note what they do. The pixels are decoded and made in the step that '
        'packs them, or in the first that is left alone.'
    )
