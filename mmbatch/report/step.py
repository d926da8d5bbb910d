"""Loads the exact batch of one step of a run, or a batch of one source."""

import copy
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Mapping, Sized
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from functools import partial
from typing import Any

from mmengine.config import Config
from torch import is_tensor

from mmbatch.context import current_sample
from mmbatch.datasets.source_names import find_source
from mmbatch.datasets.wrappers import leaf_datasets, sources_of
from mmbatch.errors import InputError, check_int
from mmbatch.patching import replaced
from mmbatch.report.dry_run import DryRun, Span, configured_seed, dry_run
from mmbatch.report.findings import dry_run_notes
from mmbatch.samplers.multi_source import MultiSourceSampler
from mmbatch.tracing.results_cache import PlannedResultsCache

_SOURCE_BATCH_SIZE = 16
_FILES = 'mmbatch_files'


@dataclass(frozen=True)
class RankBatch:
    """One rank's batch at a step.

    Attributes:
        indices: The samples' indices in ``dataset``.
        files: For each sample, the files that it read: its own, then those mixed in.
        arguments: What the data preprocessor gives the model, mostly inputs and data_samples.
        place: The epoch and the step in it, both counted from 1.
        notes: The ways in which a real run may differ.
    """

    rank: int
    indices: list[int]
    files: list[list[str]]
    arguments: Any
    place: tuple[int, int]
    notes: list[str]
    dataset: object
    run: DryRun


def batches_at(
    cfg: Config,
    step: int,
    world_size: int | None = None,
    checkpoint: str | None = None,
    rank: int | None = None,
) -> list[RankBatch]:
    """Load the exact batches that a run gives its model at one step, without training up to it.

    Args:
        cfg: The training config. It must set ``randomness.seed``, unless ``checkpoint`` is given.
        step: The step, counted from 1 over the whole run, as in ``iter_N.pth``.
        world_size: The run's number of ranks. If None, it is the checkpoint's, or else 1.
            Default: ``None``.
        checkpoint: Any checkpoint of the run, from which to take the seed and the number of ranks.
            Default: ``None``.
        rank: Load only this rank's batch. If None, load that of every rank. Default: ``None``.

    Returns:
        One ``RankBatch`` for each rank. Its ``arguments`` are the data preprocessor's output, which
        you can pass to the model. Its ``indices`` and ``files`` identify the samples.

    Example:
        >>> from pathlib import Path
        >>> from mmengine.config import Config
        >>> from mmbatch.demo.shapes import draw_shapes
        >>> from mmbatch.report.step import batches_at
        >>> draw_shapes(Path('shapes'), 'day', count=12)
        >>> pipeline = [dict(type='mmbatch.LoadImage'), dict(type='mmbatch.PackClsInputs')]
        >>> dataset = dict(type='mmbatch.ImageFolder', data_root='shapes', pipeline=pipeline)
        >>> loader = dict(dataset=dataset, batch_size=3, sampler=dict(type='DefaultSampler'))
        >>> cfg = Config(dict(train_dataloader=loader, train_cfg=dict(by_epoch=True, max_epochs=5)))
        >>> cfg.randomness = dict(seed=0)
        >>> [(batch.rank, len(batch.indices)) for batch in batches_at(cfg, step=7, world_size=2)]
        [(0, 3), (1, 3)]
    """
    return list(iter_batches_at(cfg, step, world_size, checkpoint, rank))


def iter_batches_at(
    cfg: Config, step: int, world_size: int | None, checkpoint: str | None, rank: int | None
) -> Iterator[RankBatch]:
    """Yield what ``batches_at`` returns, with only one rank's images in memory at a time."""
    check_int('--step', step)
    if checkpoint is None:
        _check_seed(cfg)
    with dry_run(cfg, world_size, checkpoint, rank or 0) as run:
        spans = run.spans()
        span = _seek(spans, step)
        plan, dataset = run.loop.dataloader.sampler, run.loop.dataloader.dataset
        epochs, within = divmod(step - 1 - span.first, plan.steps)
        notes = list(dry_run_notes(run, plan))
        if cached := run.loop.dataloader.planned_dataset.unreplayable_transforms():
            notes.append(
                f'{" and ".join(cached)} mix in earlier samples, which are not loaded here. The '
                "samples are the run's, but the pixels are not."
            )
        ranks = range(run.world_size) if rank is None and plan.is_pure else [rank or 0]
        for one in ranks:
            where = span.epoch + epochs, within, step - 1, one
            with _files_read(dataset) as files:
                arguments = run.model_arguments(*where)
            batch = run.loop.batch_info.indices
            should_repeat = one == ranks[0] and plan.is_pure and not cached
            if should_repeat and _inputs_differ(arguments, run.model_arguments(*where)):
                notes.append(
                    "Loading this batch twice gave other pixels, so these are not the run's. A "
                    'transform or a batch augment draws from a generator of its own.'
                )
            for path in run.loop.batch_info.damaged:
                notes.append(f"{path} can't be decoded, so another sample takes its place.")
            read = [files[position] for position in range(len(batch))]
            place = span.epoch + epochs + 1, within + 1
            yield RankBatch(one, batch, read, arguments, place, notes, dataset, run)
        # The checkpoint's plan is checked where the run saved it, which may be later.
        while run.recorded and span.first + span.steps < run.recorded.steps:
            if (later := next(spans, None)) is None:
                break
            span = later


def inputs_of(arguments: Any) -> Any:
    """Return a batch's images. The batch is a dict, as in OpenMMLab, or a tuple, as in PyTorch."""
    return arguments.get('inputs', ()) if isinstance(arguments, Mapping) else arguments[0]


def _inputs_differ(arguments: object, again: object) -> bool:
    pairs = zip(inputs_of(arguments), inputs_of(again), strict=True)
    return any(is_tensor(a) and not a.nan_to_num().equal(b.nan_to_num()) for a, b in pairs)


def _seek(spans: Iterator[Span], step: int) -> Span:
    for span in spans:
        if step <= (last := span.first + span.steps):
            return span
    raise InputError(
        f'--step is {step:,}, but the run has {last:,} steps. If it has several ranks, check '
        '--world-size.'
    )


def _check_seed(cfg: Config) -> None:
    sampler: Mapping[str, Any] = (cfg.get('train_dataloader') or {}).get('sampler') or {}
    if configured_seed(cfg) is None:
        raise InputError(
            'The config sets no seed, so each run has other batches. Give one of the checkpoints '
            'of your run with --checkpoint, or the seed at the top of its log with --cfg-options '
            'randomness.seed=SEED. Before a run, any seed shows what its batches will be like.'
        )
    foreign = 'mmbatch' not in str(sampler.get('type')) and sampler.get('seed') is None
    if foreign and cfg.randomness.get('diff_rank_seed'):
        raise InputError(
            f'Under diff_rank_seed, {sampler.get("type")} draws a seed of its own, which only the '
            "run's checkpoints hold. Give one with --checkpoint."
        )


@contextmanager
def _files_read(dataset: object) -> Iterator[dict[int, list[str]]]:
    """Yield a dict that collects the files that each sample reads, by its place in the batch."""
    files: dict[int, list[str]] = defaultdict(list)

    def present_files() -> list[str]:
        # Outside a sample, the loader reads records to learn which files come next.
        return [] if (context := current_sample.get()) is None else files[context.place]

    def note(names: Iterable[str]) -> None:
        noted = present_files()
        noted += [name for name in names if name and name not in noted]

    def recording(get_data_info: Callable[[int], Mapping[str, object]], index: int) -> object:
        info = get_data_info(index)
        note([str(info.get('img_path') or '')])
        return info

    # CachedMosaic and CachedMixUp also mix in the batch's earlier samples, with all their files.
    append, get_entry = PlannedResultsCache.append, PlannedResultsCache.__getitem__

    def append_with_files(cache: PlannedResultsCache, entry: dict[str, Any]) -> None:
        entry[_FILES] = tuple(present_files())
        append(cache, entry)

    def get_with_files(cache: PlannedResultsCache, index: int) -> dict[str, Any]:
        note((entry := get_entry(cache, index)).get(_FILES, ()))
        return entry

    with ExitStack() as stack:
        stack.enter_context(replaced(PlannedResultsCache, 'append', append_with_files))
        stack.enter_context(replaced(PlannedResultsCache, '__getitem__', get_with_files))
        if all(hasattr(leaf, 'get_data_info') for leaf in leaf_datasets(dataset)):
            for leaf in leaf_datasets(dataset):
                recorder = partial(recording, leaf.get_data_info)
                stack.enter_context(replaced(leaf, 'get_data_info', recorder))
        yield files


def batch_of_source(cfg: Config, source: str) -> Iterator[RankBatch]:
    """Yield the first batch of a run that draws from ``source`` alone, also for mixing."""

    def build_sampler(dataset: Sized, seed: int | None) -> MultiSourceSampler:
        wanted, sources = find_source(dataset, source), sources_of(dataset)
        ratio = [int(number == wanted) for number in range(len(sources))]
        return MultiSourceSampler(dataset, _SOURCE_BATCH_SIZE, ratio, seed=seed)

    cfg = copy.deepcopy(cfg)
    if loader := cfg.get('train_dataloader'):
        loader.sampler, loader.batch_size = {'type': build_sampler}, _SOURCE_BATCH_SIZE
        batches = loader.get('batch_sampler') or {}
        if 'MultiScaleSampler' not in str(batches.get('type')):
            loader.batch_sampler = None
    cfg.randomness = {'seed': configured_seed(cfg) or 0}
    return iter_batches_at(cfg, 1, 1, None, 0)
