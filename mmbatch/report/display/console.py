"""Prints tables in which a user's text stays text."""

from collections.abc import Sequence
from typing import TypeVar

from rich import box
from rich.console import Console
from rich.table import Table
from rich.text import Text

T = TypeVar('T')


def plain_console() -> Console:
    console = Console(markup=False, emoji=False, highlight=False)
    if not console.is_terminal:  # In a file or a pipe, no name is broken over lines.
        console.width = 10_000
    return console


def ends(items: Sequence[T], most: int) -> Sequence[T]:
    return items if len(items) <= most else [*items[: most // 2], *items[-most // 2 :]]


def print_table(
    console: Console,
    title: str,
    heads: Sequence[str],
    rows: Sequence[Sequence[str]],
    left: int = 1,
    most: int | None = None,
) -> None:
    """Empty columns are left out, and so are the middle rows of more than ``most``."""
    shown = list(ends(rows, most or len(rows)))
    used = [column for column in range(len(heads)) if any(row[column] for row in shown)]
    if len(shown) < len(rows):
        shown.insert(len(shown) // 2, [f'({len(rows) - len(shown):,} more)', *[''] * len(heads)])
    table = Table(box=box.SIMPLE_HEAD, show_edge=False, pad_edge=False)
    for column in used:
        table.add_column(
            heads[column], justify='left' if column < left else 'right', overflow='fold'
        )
    for row in shown:
        table.add_row(*(Text(row[column]) for column in used))
    console.print(Text(f'\n{title}' if title else '', 'bold'))
    console.print(table)
