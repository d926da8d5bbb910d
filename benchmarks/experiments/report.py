"""An experiment's tables and plot, and their place in the page."""

import re
from collections.abc import Callable, Iterable, Sequence
from itertools import product
from pathlib import Path
from typing import Any

import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure

from benchmarks.experiments.runs import Run

Arms = dict[str, list[Run]]
GROUPS = {'3 common classes': slice(3), '4 middle': slice(3, 7), '3 rare': slice(7, 10)}
ACCURACY, SECONDS = 'Test accuracy, %', 'Training, CPU s'
#: The points that token labels are to gain.
TOKEN_TARGET = 2


def time_to_reach(target: float, seconds: Sequence[float], accuracies: Sequence[float]) -> float:
    """When ever longer runs first reach ``target``, interpolated in log time, or else infinity.

    If the shortest run does, its time is returned.
    """
    for place, accuracy in enumerate(accuracies):
        if accuracy >= target:
            around = slice(max(place - 1, 0), place + 1)
            return float(np.exp(np.interp(target, accuracies[around], np.log(seconds[around]))))
    return np.inf


def growing(arms: Arms, axes: Axes) -> list[str]:
    """The first arm is ours. Each has whole runs of one or more lengths."""
    curves = {
        f'{runs[0]["group"]}: {arm}': list(_grouped(runs, 'images').values())
        for arm, runs in arms.items()
    }
    rows = [
        [
            name,
            f'{same[0]["images"]:,}',
            *_cells(same, 'seconds', 'accuracy'),
            f'{_cells(same, "rescored")[0]} at {same[0]["side"]}',
        ]
        for name, lengths in curves.items()
        for same in lengths
    ]
    for name, lengths in curves.items():
        seconds, accuracy = _curve(lengths, 'seconds'), _curve(lengths, 'accuracy')
        means = seconds.mean(1), accuracy.mean(1)
        axes.errorbar(*means, _sd(accuracy), _sd(seconds), 'o-', capsize=3, label=name)
    axes.set(xlabel=SECONDS, xlim=(0, None))
    times = []
    scorings = ('its last size', 'accuracy'), ('its best size', 'rescored')
    for ours, (scoring, key) in product(curves.pop(next(iter(curves))), scorings):
        goal, own_seconds = _column(ours, key).mean(), _column(ours, 'seconds').mean()
        times.append([scoring, f'{goal:.1f}'])
        for lengths in curves.values():
            means = _curve(lengths, 'seconds').mean(1), _curve(lengths, key).mean(1)
            times[-1].append(speed_up(goal, own_seconds, *means, lengths[0][0]['target']))
    heads = [f'{name} (target {lengths[0][0]["target"]}×)' for name, lengths in curves.items()]
    return [
        _table(['Sizes', 'Images', SECONDS, ACCURACY, 'Scored at its best size'], rows),
        _table(['Each run scored at', 'To reach, %', *heads], times),
    ]


def _curve(lengths: list[list[Run]], name: str) -> np.ndarray:
    """A row for each length, and a column for each seed."""
    return np.array([_column(same, name) for same in lengths])


def speed_up(
    goal: float, ours: float, seconds: Sequence[float], accuracies: Sequence[float], target: float
) -> str:
    """A baseline's time to ``goal``, as a multiple of ``ours``. A bound if no two runs span it."""
    theirs, bound = (
        time_to_reach(goal, seconds, accuracies),
        'at most ' * bool(accuracies[0] > goal),
    )
    if np.isinf(theirs):
        theirs, bound = seconds[-1], 'over '
    if theirs < target * ours:
        mark = ' **not shown**' if bound == 'over ' else ' **short**'
    else:
        mark = ' **not shown**' * (bound == 'at most ')
    return f'{bound}{theirs:.0f} s, {theirs / ours:.1f}×{mark}'


def long_tail(arms: Arms, axes: Axes) -> list[str]:
    rows = []
    for place, (arm, runs) in enumerate(arms.items()):
        by_class = _column(runs, 'by_class')
        classes = np.arange(by_class.shape[1])
        beside = classes + 0.2 * (place - (len(arms) - 1) / 2)
        axes.bar(beside, by_class.mean(0), 0.2, yerr=_sd(by_class.T), label=arm)
        groups = [_spread(by_class[:, group].mean(1)) for group in GROUPS.values()]
        rows.append([arm, *_cells(runs, 'accuracy'), *groups])
    axes.set(xlabel='Class, from the most common to the rarest', xticks=classes, ylim=(0, 100))
    return [_table(['Sampling', ACCURACY, *GROUPS], rows)]


def token_labels(arms: Arms, axes: Axes) -> list[str]:
    """The arms are the teacher, the baseline and ours."""
    rows = [[arm, *_cells(runs, 'accuracy', 'seconds')] for arm, runs in arms.items()]
    (teacher,), plain, ours = arms.values()
    gains = _column(ours, 'accuracy') - _column(plain, 'accuracy')
    each = ', '.join(f'{gain:+.1f}' for gain in gains)
    short = f', **short** of {TOKEN_TARGET}' * bool(gains.mean() < TOKEN_TARGET)
    return [
        _table(['Training', ACCURACY, SECONDS], rows),
        f'The gain is {gains.mean():.2f} points{short} (by seed: {each}). '
        f'Labelling took {teacher["labelling"]:.0f} s.',
    ]


REPORTS: dict[str, Callable[[Arms, Axes], list[str]]] = {
    'long_tail': long_tail,
    'growing': growing,
    'token_labels_canvases': token_labels,
    'token_labels_flowers': token_labels,
}


def write_report(name: str, runs: list[Run], machine: str, page: Path) -> str:
    """Rewrite the part of ``page`` between the experiment's markers, and draw any plot."""
    splits = _grouped(runs, 'split')
    figure = Figure((7, 4), layout='constrained')
    axes = figure.add_subplot(ylabel=ACCURACY, axisbelow=True)
    parts = REPORTS[name](_grouped(splits['test'], 'arm'), axes)
    if axes.has_data():
        axes.grid(axis='y', alpha=0.3)
        axes.legend(loc='lower center', bbox_to_anchor=(0.5, 1), ncols=4, frameon=False, fontsize=9)
        picture = f'images/experiment-{name.replace("_", "-")}.png'
        (page.parent / 'images').mkdir(parents=True, exist_ok=True)
        figure.savefig(page.parent / picture, dpi=110)
        parts.append(f'![Test accuracy in the {name} experiment]({picture})')
    body = '\n\n'.join([*parts, _tuning(_grouped(splits['val'], 'arm')), machine])
    rewrite(page, name, body)
    return body


def rewrite(page: Path, name: str, body: str) -> None:
    """Put ``body`` between the markers of ``name``, which are added if the page lacks them."""
    begin, end = f'<!-- {name} -->', f'<!-- end of {name} -->'
    text = page.read_text('utf-8') if page.exists() else ''
    if begin not in text:
        text += f'\n{begin}\n{end}\n'
    section = f'{begin}\n{body}\n{end}'
    page.write_text(re.sub(f'{begin}.*{end}', lambda _: section, text, flags=re.DOTALL), 'utf-8')


def _tuning(arms: Arms) -> str:
    rows = []
    for arm, runs in arms.items():
        cells = [
            ('**{:.1f}**' if 'chosen' in run else '{:.1f}').format(run['accuracy']) for run in runs
        ]
        rows.append([arm, *cells])
    if len(runs) == 1:
        scores = ', '.join(f'{score} ({arm})' for arm, score in rows)
        return f'Validation accuracy at the rate {runs[0]["rate"]:g}: {scores}.'
    return _table(['Validation accuracy at the rate', *(f'{run["rate"]:g}' for run in runs)], rows)


def _grouped(runs: Iterable[Run], key: str) -> dict[Any, list[Run]]:
    groups: dict[Any, list[Run]] = {}
    for run in runs:
        groups.setdefault(run[key], []).append(run)
    return groups


def _column(runs: list[Run], name: str) -> np.ndarray:
    return np.array([run[name] for run in runs])


def _cells(runs: list[Run], *names: str) -> list[str]:
    return [_spread(_column(runs, name)) for name in names]


def _sd(values: np.ndarray) -> np.ndarray:
    """The sample standard deviation along the last axis, or 0 for one seed."""
    return values.std(-1, ddof=min(1, values.shape[-1] - 1))


def _spread(values: np.ndarray) -> str:
    return f'{values.mean():.1f}' + f' ± {_sd(values):.1f}' * (len(values) > 1)


def _table(head: list[str], rows: list[list[str]]) -> str:
    rule = ['---', *['--:'] * (len(head) - 1)]
    return '\n'.join(f'| {" | ".join(row)} |' for row in (head, rule, *rows))
