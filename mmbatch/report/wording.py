"""What the tables, the figures and the findings all say in the same way."""

from collections.abc import Iterable, Mapping
from itertools import groupby
from typing import Any

#: A summary, the description of a step, or a row of either, as `inspect --json` prints them.
Values = Mapping[str, Any]


def number(value: float) -> str:
    """Three significant digits, or all of the whole ones."""
    return f'{value:,.0f}' if value >= 99.95 else f'{value:.3g}'


def percent(share: float | None) -> str:
    if share is None:
        return '-'
    return f'{share:.1%}' if share >= 0.001 or not share else f'{100 * share:.2g}%'


def counted(count: float, noun: str) -> str:
    return f'{number(count)} {noun}{"" if count == 1 else "s"}'


def listed(items: Iterable[str], most: int = 3) -> str:
    every = list(items)
    return ', '.join(every[:most]) + (f' and {len(every) - most:,} more' if every[most:] else '')


def epochs_of(stage: Values) -> str:
    first, last = stage['first_epoch'], stage['last_epoch']
    return f'{first:,}' if first == last else f'{first:,} to {last:,}'


def scale_of(row: Values) -> str:
    return f'{row["height"]} high' if row['width'] is None else f'{row["width"]}×{row["height"]}'


def headline(summary: Values) -> list[str]:
    """The run's length, its batch size and its learning rate."""
    ranks, size = summary['world_size'], summary['global_batch_size']
    batch = f'Batch size {number(summary["effective_batch_size"])}'
    if len({row['batch_size'] for row in summary['scales']}) > 1:
        batch += ' on average'
    batch += f': {counted(ranks, "rank")} of {number(size / ranks)}'
    if summary['accumulation'] > 1:
        batch += f', accumulated over {summary["accumulation"]} steps'
    rate = summary['learning_rate']
    if rate['effective'] is not None:
        batch += f'. Learning rate {rate["effective"]:.4g}'
        if rate['effective'] != rate['configured']:
            batch += f', scaled from {rate["configured"]:.4g} at {rate["base_batch_size"]:,}'
    length = [counted(summary[f'{noun}s'], noun) for noun in ('epoch', 'step', 'sample')]
    return [f'{", ".join(length)}.', f'{batch}.']


def step_headline(description: Values) -> str:
    samples = description['samples']
    ranks = {row['rank'] for row in samples}
    where = f'rank {min(ranks)} of' if len(ranks) < description['world_size'] else ''
    sizes = dict.fromkeys(scale_of(row) for row in samples if 'width' in row)
    if description['step'] is None:
        return (
            f'{counted(len(samples), "sample")} of {description["source"]}, as the model gets them'
        )
    return (
        f'Step {description["step"]:,} (epoch {description["epoch"]:,}, step '
        f'{description["step_in_epoch"]:,}): {counted(len(samples), "sample")}'
        f'{" of " * bool(sizes)}{listed(sizes)} on '
        + (f'{where} {description["world_size"]}' if where else counted(len(ranks), 'rank'))
    )


def changes_of_shares(summary: Values) -> list[Values]:
    """The first stage, and those that change the sources, their shares or an epoch's length."""

    def mix_of(stage: Values) -> object:
        return stage['steps_per_epoch'], [
            (row['source'], round(row['planned'], 1) if row['asked'] is None else row['asked'])
            for row in stage['sources']
        ]

    return [next(same) for _, same in groupby(summary['stages'], mix_of)]
