"""Summarises a config's run, as the plain values that ``mmbatch inspect --json`` prints."""

from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import asdict
from typing import Any

import numpy as np
from mmengine.config import Config

from mmbatch.datasets.sources.dataset import find_sources
from mmbatch.datasets.wrappers import class_names_of
from mmbatch.hosts.mmengine.runner import nominal_batch_size
from mmbatch.report.dry_run import DryRun, configured_seed, dry_run
from mmbatch.report.findings import find_mistakes
from mmbatch.report.sample_counts import (
    COUNTED_HEIGHTS,
    SampleCounts,
    StageCounts,
    count_scales,
    measure_padding,
)
from mmbatch.report.stages import Stage, collect_samples, collection_cost, find_stages

#: The version of the JSON's layout.
VERSION = 1
#: Up to this ``collection_cost``, a run's samples are counted one by one. Beyond it, the counts are
#: expected values.
COUNTING_BUDGET = 8_000_000

#: Plain values by their names.
Row = dict[str, Any]
Counted = Sequence[tuple[Stage, SampleCounts, StageCounts]]


def summarise(cfg: Config, world_size: int | None = None, checkpoint: str | None = None) -> Row:
    """Describe what a run will train on, as ``mmbatch inspect --json`` does.

    This builds the config's datasets and sampler. It builds no model and loads no image.

    Args:
        cfg: The training config.
        world_size: The run's number of ranks. If None, it is the checkpoint's, or else 1.
            Default: ``None``.
        checkpoint: Any checkpoint of the run, from which to take the seed and the number of ranks.
            Default: ``None``.

    Returns:
        A dict of plain values: the totals ``epochs``, ``steps`` and ``samples``, the tables
        ``sources``, ``stages``, ``classes`` and ``scales``, and likely mistakes under ``findings``.
        Epochs and steps count from 1. The manual's page on ``inspect`` lists every key.

    Example:
        >>> from pathlib import Path
        >>> from mmengine.config import Config
        >>> from mmbatch.demo.shapes import draw_shapes
        >>> from mmbatch.report.summary import summarise
        >>> draw_shapes(Path('shapes'), 'day', count=12)
        >>> dataset = dict(type='mmbatch.ImageFolder', data_root='shapes')
        >>> loader = dict(dataset=dataset, batch_size=2, sampler=dict(type='DefaultSampler'))
        >>> cfg = Config(dict(train_dataloader=loader, train_cfg=dict(by_epoch=True, max_epochs=5)))
        >>> summary = summarise(cfg, world_size=2)
        >>> summary['steps'], summary['samples']
        (15, 60)
    """
    with dry_run(cfg, world_size, checkpoint) as run:
        stages = find_stages(run)
        is_pure = all(stage.plan.is_pure for stage in stages)
        exact = is_pure and sum(map(collection_cost, stages)) <= COUNTING_BUDGET
        collected = [collect_samples(s, s.steps, all_ranks=True) if exact else None for s in stages]
        counters: dict[int, SampleCounts] = {}
        counted = []
        for stage, listed in zip(stages, collected, strict=True):
            if id(stage.plan) not in counters:
                counters[id(stage.plan)] = SampleCounts(stage.plan, stage.dataset)
            counter = counters[id(stage.plan)]
            counts = counter.count(listed.indices) if listed else counter.estimate(stage)
            counted.append((stage, counter, counts))
        sources, stage_rows = _sources_and_stages(counted)
        samples = sum(row['samples'] for row in stage_rows)
        total_steps = stages[-1].first + stages[-1].steps
        summary = {
            'version': VERSION,
            'config': cfg.filename,
            'world_size': run.world_size,
            'seed': run.seed if checkpoint else configured_seed(cfg),
            'epochs': stages[-1].last_epoch + 1,
            'steps': total_steps,
            'samples': samples,
            'exact': {
                'sources': all(counts.exact for *_, counts in counted),
                'classes': exact,
                'scales': total_steps <= COUNTED_HEIGHTS or not any(s.resizer for s in stages),
            },
            **_optimizer_settings(cfg, run),
            'sources': sources,
            'stages': stage_rows,
            'classes': _classes(counted, cfg.train_dataloader),
            'name_tables': _name_tables(stages[0].dataset),
            'scales': count_scales(stages, run.seed),
            'padding': measure_padding(stages, collected),
        }
        return {**summary, 'findings': find_mistakes(summary, stages, run, cfg)}


def _sources_and_stages(counted: Counted) -> tuple[list[Row], list[Row]]:
    """Return the rows of the sources and of the stages.

    Sources of two stages count as one if they have the same name and number of distinct samples.
    """
    sources: dict[tuple[str, int, int], Row] = {}
    stage_rows = []
    for stage, counter, counts in counted:
        asked, total = counter.requested_shares(stage.epoch), counts.sources.sum()
        occurrences: Counter[tuple[str, int]] = Counter()
        shares = []
        for position, (name, size, distinct) in enumerate(counter.sources):
            occurrences[name, distinct] += 1
            new = {'source': len(sources), 'name': name, 'size': size, 'distinct': distinct}
            source = sources.setdefault((name, distinct, occurrences[name, distinct]), new)
            samples = round(float(counts.sources[position]))
            source['samples'] = source.get('samples', 0) + samples
            shares.append(
                {
                    'source': source['source'],
                    'asked': None if asked is None else float(asked[position]),
                    'planned': float(counts.sources[position] / total),
                    'samples': samples,
                    'passes_per_epoch': samples / (distinct or 1) * stage.length / stage.steps,
                }
            )
        stage_rows.append({**_stage_row(stage, round(float(total))), 'sources': shares})
    total = sum(row['samples'] for row in stage_rows)
    names = Counter(source['name'] for source in sources.values())
    for source in sources.values():
        source['name'] += f' #{source["source"]}' * (names[source['name']] > 1)
        source['share'] = source['samples'] / total
        source['passes'] = source['samples'] / (source['distinct'] or 1)
    return list(sources.values()), stage_rows


def _stage_row(stage: Stage, samples: int) -> Row:
    shares = stage.plan.shares
    return {
        'first_epoch': stage.epoch + 1,
        'last_epoch': stage.last_epoch + 1,
        'first_step': stage.first + 1,
        'last_step': stage.first + stage.steps,
        'steps_per_epoch': stage.length,
        'samples': samples,
        'causes': list(stage.causes),
        'sampler': type(stage.plan.index_sampler).__name__,
        'balance': shares.balance.at(stage.epoch) if shares else 0,
    }


def _classes(counted: Counted, loader: Mapping[str, Any]) -> list[Row]:
    totals: dict[SampleCounts, np.ndarray] = {}
    for _, counter, counts in counted:
        totals[counter] = totals.get(counter, 0) + counts.classes
    # Labels that the sampler was given needn't be the dataset's class ids.
    named = (loader.get('sampler') or {}).get('labels') in (None, 'gt_label')
    names = class_names_of(counted[0][0].dataset) if named and any(c.labels for c in totals) else []
    rows: dict[object, Row] = {id_: _class_row(id_, name) for id_, name in enumerate(names)}
    for counter, samples in totals.items():
        columns = counter.class_sizes.astype(int).tolist(), samples.round().astype(int).tolist()
        for label, size, count in zip(counter.labels, *columns, strict=True):
            if size:
                if label not in rows:
                    rows[label] = _class_row(label, '(no label)' if label is None else str(label))
                row = rows[label]
                row.update(size=max(row['size'], size), samples=row['samples'] + count)
    _, counter, counts = counted[-1]
    shares = (counts.classes / counts.sources.sum()).tolist()
    for label, share in zip(counter.labels, shares, strict=True):
        if label in rows:
            rows[label]['last_stage_share'] = share
    return sorted(rows.values(), key=lambda row: -row['size'])


def _name_tables(dataset: object) -> list[Row]:
    sources = find_sources(dataset)
    return [] if sources is None else [asdict(table) for table in sources.catalog.tables()]


def _class_row(label: object, name: str) -> Row:
    return {'label': label, 'name': name, 'size': 0, 'samples': 0, 'last_stage_share': 0.0}


def _optimizer_settings(cfg: Config, run: DryRun) -> Row:
    wrapper = cfg.get('optim_wrapper') or {}
    if 'optimizer' not in wrapper:  # A model of several parts may have an optimizer for each.
        wrapper = next((one for one in wrapper.values() if isinstance(one, Mapping)), {})
    rate = wrapper.get('optimizer', {}).get('lr')
    accumulation = wrapper.get('accumulative_counts', 1)
    scaling = cfg.get('auto_scale_lr') or {}
    base, scaled = scaling.get('base_batch_size'), None
    nominal = nominal_batch_size(run) * run.world_size
    if rate is not None and base:
        scaled = rate * nominal / base
    return {
        'global_batch_size': nominal,
        'accumulation': accumulation,
        'effective_batch_size': nominal * accumulation,
        'learning_rate': {
            'configured': rate,
            'base_batch_size': base,
            'auto_scaled': scaled,
            'effective': scaled if scaling.get('enable') else rate,
        },
    }
