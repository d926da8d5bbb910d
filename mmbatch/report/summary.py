"""What a config's run will do, as the plain values that ``mmbatch inspect --json`` prints."""

from collections import Counter
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
from mmengine.config import Config

from mmbatch.hosts.mmengine.runner import nominal_batch_size
from mmbatch.report.dry_run import DryRun, configured_seed, dry_run
from mmbatch.report.findings import find_mistakes
from mmbatch.report.sample_counts import SampleCounts, Tally, class_names
from mmbatch.report.sizes import COUNTED_HEIGHTS, count_scales, measure_padding
from mmbatch.report.stages import Stage, find_stages
from mmbatch.report.walking import walk, walking_cost

#: The version of the result's layout.
VERSION = 1
#: A run that costs less than this is walked batch by batch.
WALK_BUDGET = 8_000_000

#: Plain values by their names.
Row = dict[str, Any]
Counted = Sequence[tuple[Stage, SampleCounts, Tally]]


def summarise(cfg: Config, world_size: int | None = None, checkpoint: str | None = None) -> Row:
    """Describe the run of ``cfg`` on ``world_size`` ranks. Epochs and steps count from 1."""
    with dry_run(cfg, world_size, checkpoint) as run:
        stages = find_stages(run)
        known = all(stage.plan.is_pure for stage in stages)
        walked = known and sum(map(walking_cost, stages)) <= WALK_BUDGET
        walks = [walk(s, s.steps, range(s.plan.world_size)) if walked else None for s in stages]
        censuses: dict[int, SampleCounts] = {}
        counted = []
        for stage, steps in zip(stages, walks, strict=True):
            if id(stage.plan) not in censuses:
                censuses[id(stage.plan)] = SampleCounts(stage.plan, stage.dataset)
            census = censuses[id(stage.plan)]
            tally = census.count(steps.indices) if steps else census.compute(stage)
            counted.append((stage, census, tally))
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
                'sources': all(tally.exact for *_, tally in counted),
                'classes': walked,
                'scales': total_steps <= COUNTED_HEIGHTS or not any(s.resizer for s in stages),
            },
            **_optimiser(cfg, run),
            'sources': sources,
            'stages': stage_rows,
            'classes': _classes(counted, cfg.train_dataloader),
            'scales': count_scales(stages, run.seed),
            'padding': measure_padding(stages, walks),
        }
        return {**summary, 'findings': find_mistakes(summary, stages, run, cfg)}


def _sources_and_stages(counted: Counted) -> tuple[list[Row], list[Row]]:
    """Sources of two stages count as one if they have the same name and distinct samples."""
    sources: dict[tuple[str, int, int], Row] = {}
    stage_rows = []
    for stage, census, tally in counted:
        asked, total = census.asked(stage.epoch), tally.sources.sum()
        namesakes: Counter[tuple[str, int]] = Counter()
        shares = []
        for position, (name, size, distinct) in enumerate(census.sources):
            namesakes[name, distinct] += 1
            new = {'source': len(sources), 'name': name, 'size': size, 'distinct': distinct}
            source = sources.setdefault((name, distinct, namesakes[name, distinct]), new)
            samples = round(float(tally.sources[position]))
            source['samples'] = source.get('samples', 0) + samples
            shares.append(
                {
                    'source': source['source'],
                    'asked': None if asked is None else float(asked[position]),
                    'planned': float(tally.sources[position] / total),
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
        'sampler': type(stage.plan.picker).__name__,
        'balance': shares.balance.at(stage.epoch) if shares else 0,
    }


def _classes(counted: Counted, loader: Mapping[str, Any]) -> list[Row]:
    totals: dict[SampleCounts, np.ndarray] = {}
    for _, census, tally in counted:
        totals[census] = totals.get(census, 0) + tally.classes
    # Labels that the sampler was given needn't be the dataset's class ids.
    named = (loader.get('sampler') or {}).get('labels') in (None, 'gt_label')
    names = class_names(counted[0][0].dataset) if named and any(c.labels for c in totals) else []
    rows: dict[object, Row] = {id_: _class_row(id_, name) for id_, name in enumerate(names)}
    for census, samples in totals.items():
        columns = census.class_sizes.astype(int).tolist(), samples.round().astype(int).tolist()
        for label, size, count in zip(census.labels, *columns, strict=True):
            if size:
                if label not in rows:
                    rows[label] = _class_row(label, '(no label)' if label is None else str(label))
                row = rows[label]
                row.update(size=max(row['size'], size), samples=row['samples'] + count)
    _, census, tally = counted[-1]
    shares = (tally.classes / tally.sources.sum()).tolist()
    for label, share in zip(census.labels, shares, strict=True):
        if label in rows:
            rows[label]['last_stage_share'] = share
    return sorted(rows.values(), key=lambda row: -row['size'])


def _class_row(label: object, name: str) -> Row:
    return {'label': label, 'name': name, 'size': 0, 'samples': 0, 'last_stage_share': 0.0}


def _optimiser(cfg: Config, run: DryRun) -> Row:
    wrapper = cfg.get('optim_wrapper') or {}
    if 'optimizer' not in wrapper:  # A model of several parts may have an optimiser for each.
        wrapper = next((one for one in wrapper.values() if isinstance(one, Mapping)), {})
    rate, counts = wrapper.get('optimizer', {}).get('lr'), wrapper.get('accumulative_counts', 1)
    scaling = cfg.get('auto_scale_lr') or {}
    base, scaled = scaling.get('base_batch_size'), None
    nominal = nominal_batch_size(run) * run.world_size
    if rate is not None and base:
        scaled = rate * nominal / base
    return {
        'global_batch_size': nominal,
        'accumulation': counts,
        'effective_batch_size': nominal * counts,
        'learning_rate': {
            'configured': rate,
            'base_batch_size': base,
            'auto_scaled': scaled,
            'effective': scaled if scaling.get('enable') else rate,
        },
    }
