"""The token-label experiment's tables, and their place in the page."""

import statistics
from collections.abc import Mapping, Sequence

from benchmarks.experiments.tokens.study import Run

TARGET = 2


def tables(runs: Sequence[Run]) -> str:
    """``runs`` begins with the teacher's. The first arm is the baseline."""
    teacher, *students = runs
    arms: dict[str, list[Run]] = {'teacher': [teacher]}
    for run in students:
        if run['split'] == 'test':
            arms.setdefault(run['arm'], []).append(run)
    lines = ['| Training | Test accuracy, % | Each seed | CPU s |', '|---|--:|--:|--:|']
    for arm, tested in arms.items():
        each = ', '.join(f'{run["accuracy"]:.1f}' for run in tested)
        seconds = _mean(tested, 'seconds')
        lines.append(f'| {arm} | {_spread(tested)} | {each} | {seconds:.0f} |')
    _, plain, ours = (_mean(tested, 'accuracy') for tested in arms.values())
    short = ' That is **short** of the target.' * (ours - plain < TARGET)
    lines += [
        '',
        f'Token labels change the accuracy by {ours - plain:+.1f} points.{short} '
        f'Labelling took {teacher["labelling"]:.0f} s.',
        '',
        '| Tuning | Setting | Validation accuracy, % |',
        '|---|---|--:|',
    ]
    for run in students:
        if run['split'] == 'val':
            mark = '**' * (run['trial'] == arms[run['arm']][0]['trial'])
            accuracy = f'{mark}{run["accuracy"]:.1f}{mark}'
            lines.append(f'| {run["arm"]} | {_setting(run["trial"])} | {accuracy} |')
    return '\n'.join(lines)


def _mean(runs: Sequence[Run], name: str) -> float:
    return statistics.fmean(run[name] for run in runs)


def _spread(runs: Sequence[Run]) -> str:
    values = [run['accuracy'] for run in runs]
    spread = f' ± {statistics.stdev(values):.1f}' if len(values) > 1 else ''
    return f'{statistics.fmean(values):.1f}{spread}'


def _setting(trial: Mapping[str, object]) -> str:
    return ', '.join(f'`{name.rpartition(".")[2]}={value}`' for name, value in trial.items())
