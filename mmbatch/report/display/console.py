"""Prints tables that show users' text literally, without rich's markup."""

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


def first_and_last(items: Sequence[T], limit: int) -> Sequence[T]:
    """Return at most ``limit`` items: the first half and the last half."""
    return items if len(items) <= limit else [*items[: limit // 2], *items[-limit // 2 :]]


def print_table(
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
    shown = list(first_and_last(rows, limit or len(rows)))
    used = [column for column in range(len(headers)) if any(row[column] for row in shown)]
    if len(shown) < len(rows):
        shown.insert(len(shown) // 2, [f'({len(rows) - len(shown):,} more)', *[''] * len(headers)])
    table = Table(box=box.SIMPLE_HEAD, show_edge=False, pad_edge=False)
    for column in used:
        table.add_column(
            headers[column], justify='left' if column < left else 'right', overflow='fold'
        )
    for row in shown:
        table.add_row(*(Text(row[column]) for column in used))
    console.print(Text(f'\n{title}' if title else '', 'bold'))
    console.print(table)
