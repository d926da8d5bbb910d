"""Formats numbers and headlines, so that tables, figures and findings all agree."""

from collections.abc import Iterable, Mapping
from itertools import groupby
from typing import Any

#: A summary, the description of a step, or a row of either, as `inspect --json` prints them.
Values = Mapping[str, Any]


def number(value: float) -> str:
    """Format with three significant digits or, from 100 on, as a whole number."""
    return f'{value:,.0f}' if value >= 99.95 else f'{value:.3g}'


def percent(share: float | None) -> str:
    if share is None:
        return '-'
    return f'{share:.1%}' if share >= 0.001 or not share else f'{100 * share:.2g}%'


def pluralize(count: float, noun: str) -> str:
    return f'{number(count)} {noun}{"" if count == 1 else "s"}'


def join_names(items: Iterable[str], most: int = 3) -> str:
    names = list(items)
    return ', '.join(names[:most]) + (f' and {len(names) - most:,} more' if names[most:] else '')


def format_scale(row: Values) -> str:
    return f'{row["height"]} high' if row['width'] is None else f'{row["width"]}×{row["height"]}'


def headline(summary: Values) -> list[str]:
    """Return two sentences: the run's length, and its batch size and learning rate."""
    ranks, size = summary['world_size'], summary['global_batch_size']
    batch = f'Batch size {number(summary["effective_batch_size"])}'
    if len({row['batch_size'] for row in summary['scales']}) > 1:
        batch += ' on average'
    batch += f': {pluralize(ranks, "rank")} of {number(size / ranks)}'
    if summary['accumulation'] > 1:
        batch += f', accumulated over {summary["accumulation"]} steps'
    rate = summary['learning_rate']
    if rate['effective'] is not None:
        batch += f'. Learning rate {rate["effective"]:.4g}'
        if rate['effective'] != rate['configured']:
            batch += f', scaled from {rate["configured"]:.4g} at {rate["base_batch_size"]:,}'
    length = [pluralize(summary[f'{noun}s'], noun) for noun in ('epoch', 'step', 'sample')]
    return [f'{", ".join(length)}.', f'{batch}.']


def step_headline(description: Values) -> str:
    samples, world_size = description['samples'], description['world_size']
    count = pluralize(len(samples), 'sample')
    if description['step'] is None:
        return f'{count} of {description["source"]}, as the model gets them'
    ranks = {row['rank'] for row in samples}
    on_all_ranks = len(ranks) == world_size
    where = pluralize(world_size, 'rank') if on_all_ranks else f'rank {min(ranks)} of {world_size}'
    sizes = join_names(dict.fromkeys(format_scale(row) for row in samples if 'width' in row))
    return (
        f'Step {description["step"]:,} (epoch {description["epoch"]:,}, step '
        f'{description["step_in_epoch"]:,}): {count}{sizes and " of " + sizes} on {where}'
    )


def share_changes(summary: Values) -> list[Values]:
    """Return the first stage, and those that change the sources, their shares or the epoch size."""

    def mix_of(stage: Values) -> object:
        return stage['steps_per_epoch'], [
            (row['source'], round(row['planned'], 1) if row['asked'] is None else row['asked'])
            for row in stage['sources']
        ]

    return [next(same) for _, same in groupby(summary['stages'], mix_of)]


def shorten(text: str, limit: int) -> str:
    """Cut ``text`` to ``limit`` characters. The middle is cut, as names differ at their ends."""
    return text if len(text) <= limit else f'{text[: limit // 3]}…{text[limit // 3 + 1 - limit :]}'
