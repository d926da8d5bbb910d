"""Warns of likely mistakes in a config, and notes what ``inspect`` can't know."""

from collections.abc import Iterator, Mapping, Sequence

from mmengine.config import Config

from mmbatch.engine.launch.checks import TRAINING_DATA, check_data
from mmbatch.engine.launch.config import type_name
from mmbatch.errors import InputError
from mmbatch.hosts import has_class_name, has_role
from mmbatch.models.batch_resize import BatchSyncRandomResize
from mmbatch.report.dry_run import DryRun
from mmbatch.report.formatting import Values, format_scale, join_names, number, percent, pluralize
from mmbatch.report.stages import Stage
from mmbatch.samplers.batch_plan import BatchPlan
from mmbatch.samplers.partners import planned_methods


def find_mistakes(
    summary: Values, stages: Sequence[Stage], run: DryRun, cfg: Config
) -> list[dict[str, str]]:
    """Return the warnings and notes about a run, each as a dict with ``level`` and ``text``."""
    warnings = [
        *_source_warnings(summary),
        *_class_warnings(summary),
        *_size_warnings(summary),
        *_schedule_warnings(summary, stages, run),
        *_learning_rate_warnings(summary, cfg),
        *_missing_data_warnings(cfg),
    ]
    notes = list(dry_run_notes(run, stages[0].plan))
    if any(planned_methods(transform) for stage in stages for transform in stage.transforms):
        notes.append('Images that are mixed in have the same shares, and are not counted.')
    if summary['seed'] is None:
        notes.append('The config sets no seed, so the counts of a run may differ by a few.')
    return as_findings('warning', warnings) + as_findings('note', notes)


def as_findings(level: str, texts: Sequence[str]) -> list[dict[str, str]]:
    return [{'level': level, 'text': text} for text in dict.fromkeys(texts)]


def dry_run_notes(run: DryRun, plan: BatchPlan) -> Iterator[str]:
    """Yield a note for each way in which the real run may differ from the dry run."""
    for name, reasons in run.unfollowed.items():
        why = ', and '.join(reasons.values())
        yield f'{name} {why}. If it changes the data there, the run will differ.'
    if not plan.is_pure:
        cls = type(plan.index_sampler)
        package = cls.__module__.partition('.')[0]
        yield (
            f"{cls.__name__} is {package}'s sampler, which may keep state between epochs. Only "
            "one rank's order is read, as if the seed and the epoch alone decided it."
            + " mmbatch's is type='mmbatch.MultiSourceSampler'."
            * ('Source' in cls.__name__)
        )
    for module in run.model.modules():
        is_resizer = has_class_name(module, 'BatchSyncRandomResize')
        if is_resizer and not isinstance(module, BatchSyncRandomResize):
            yield (
                "The host's BatchSyncRandomResize draws sizes that can't be known beforehand. "
                "mmbatch's is type='mmbatch.BatchSyncRandomResize'."
            )


def _is_oversampled(passes: float, usual: float, factor: float) -> bool:
    """Return whether ``passes`` is far above ``usual``, the number of passes over the whole data.

    The limit is ``factor`` times as many. From 100 passes on, a smaller excess is enough.
    """
    return passes >= factor * max(usual, 1) or passes >= max(100, factor / 2.5 * usual)


def _source_warnings(summary: Values) -> Iterator[str]:
    sources = summary['sources']
    usual = summary['samples'] / sum(source['distinct'] for source in sources if source['samples'])
    if often := [s for s in sources if _is_oversampled(s['passes'], usual, 10)]:
        often.sort(key=lambda source: -source['passes'])
        names = join_names(f'{s["name"]} {number(s["passes"])} times' for s in often)
        yield (
            f'The run repeats {names}, and the data as a whole {number(usual)} times. A model may '
            'learn a small source by heart: lower its share.'
        )
    if never := [source['name'] for source in sources if not source['samples']]:
        yield f'The run never draws from {join_names(never)}. Check the shares and the sizes.'
    if partly := [source for source in sources if 0 < source['passes'] < 0.995]:
        names = join_names(f'{percent(source["passes"])} of {source["name"]}' for source in partly)
        yield f'The run draws only {names}. Train for longer, or change the shares.'
    for stage in summary['stages']:
        for row in stage['sources'] if not summary['exact']['sources'] else ():
            off = 0 if row['asked'] is None else abs(row['planned'] - row['asked'])
            if off > 0.01 and off * stage['samples'] > 100:
                yield (
                    f'{stage["sampler"]} gives {sources[row["source"]]["name"]} '
                    f'{percent(row["planned"])} in place of {percent(row["asked"])}. '
                    "type='mmbatch.MultiSourceSampler' keeps the ratio."
                )
                return


def _class_warnings(summary: Values) -> Iterator[str]:
    classes = summary['classes']
    if empty := [row['name'] for row in classes if not row['size']]:
        yield f'No sample has the class {join_names(empty)}. Check the labels and the filters.'
    if not any(stage['balance'] for stage in summary['stages']):
        return
    usual = summary['samples'] / sum(source['size'] for source in summary['sources'])
    passes = {row['name']: row['samples'] / row['size'] for row in classes[::-1] if row['size']}
    if often := [name for name, times in passes.items() if _is_oversampled(times, usual, 50)]:
        names = join_names(f'{name} {number(passes[name])} times' for name in often)
        yield (
            f'Balance repeats the samples of {names}, and the data as a whole {number(usual)} '
            'times. Lower balance, or keep it for the last epochs with a schedule.'
        )


def _size_warnings(summary: Values) -> Iterator[str]:
    scales = summary['scales']
    if unused := [format_scale(row) for row in scales if row['width'] and not row['steps']]:
        yield f'No step has the scale {join_names(unused)}. Fit progressive or grow to the epochs.'
    lone = [format_scale(row) for row in scales if row['batch_size'] == 1 and row['steps']]
    if lone and any(row['batch_size'] > 1 for row in scales):
        yield (
            f'At {join_names(lone)} a rank gets one image, which is too few for BatchNorm and for '
            'mixing. Raise batch_size, or put the largest scale first.'
        )
    if summary['padding'] and summary['padding']['share'] > 0.3:
        yield (
            f'{percent(summary["padding"]["share"])} of all pixels are padding. Set '
            'group_by_aspect=True or, if it is set, check max_w.'
        )


def _schedule_warnings(summary: Values, stages: Sequence[Stage], run: DryRun) -> Iterator[str]:
    epochs = summary['epochs']
    for name, schedule in stages[-1].schedules.items():
        if late := [str(epoch) for epoch in schedule.epochs if epoch >= epochs]:
            yield (
                f'The schedule of {name} has a value for epoch {join_names(late)}, but the run has '
                f'epochs 0 to {epochs - 1}. Keys count epochs, in a run by iteration too.'
            )
    for name in (type(hook).__name__ for hook in run.hooks if has_role(hook, 'switch_hooks')):
        fired = [stage.epoch for stage in stages if name in stage.causes]
        if fired == [0]:
            yield f'{name} switches before the first step. Fit its epoch to the length of the run.'
        elif not fired and name not in run.unfollowed:
            yield f'{name} never changes the data. Fit its epoch to the length of the run.'


def _learning_rate_warnings(summary: Values, cfg: Config) -> Iterator[str]:
    rate, size = summary['learning_rate'], summary['effective_batch_size']
    unscaled = rate['auto_scaled'] not in (None, rate['effective'])
    if unscaled and abs(size / rate['base_batch_size'] - 1) > 0.1:
        yield (
            f'The learning rate {rate["configured"]:.4g} is meant for batches of '
            f'{rate["base_batch_size"]:,}, but with --world-size {summary["world_size"]} they '
            f'hold {number(size)}. `mmbatch train --auto-scale-lr` would use '
            f'{rate["auto_scaled"]:.4g}.'
        )
    given = cfg.get('param_scheduler') or []
    for scheduler in [given] if isinstance(given, Mapping) else given:
        unit = 'epoch' if scheduler.get('by_epoch', True) else 'step'
        if (end := scheduler.get('end', 0)) > (length := summary[f'{unit}s']):
            name = type_name(scheduler['type'])
            yield (
                f'The run stops after {pluralize(length, unit)}, but its {name} goes on to {unit} '
                f'{end:,}. Fit param_scheduler to the length of the run.'
            )


def _missing_data_warnings(cfg: Config) -> Iterator[str]:
    try:
        check_data(cfg, *TRAINING_DATA)
    except InputError as error:
        yield str(error)
