"""The very batch of one step of a run."""

from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from functools import partial
from typing import Any

from mmengine.config import Config
from torch import is_tensor

from mmbatch.context import current_sample
from mmbatch.datasets.pipelines import transforms_with_results_cache
from mmbatch.datasets.wrappers import leaf_datasets
from mmbatch.errors import InputError, check_int
from mmbatch.patching import replaced
from mmbatch.report.dry_run import DryRun, Span, configured_seed, dry_run
from mmbatch.report.findings import limits


@dataclass(frozen=True)
class RankBatch:
    """One rank's batch at a step.

    Attributes:
        indices: The samples' indices in ``dataset``.
        files: For each sample, the files that it read: its own, then those mixed in.
        arguments: What the data preprocessor gives the model, mostly inputs and data_samples.
        place: The epoch and the step in it, both counted from 1.
        notes: Where a real run may differ.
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
    """Each rank's batch, or that of ``rank`` alone, at a step counted from 1 over the whole run."""
    return list(each_batch_at(cfg, step, world_size, checkpoint, rank))


def each_batch_at(
    cfg: Config, step: int, world_size: int | None, checkpoint: str | None, rank: int | None
) -> Iterator[RankBatch]:
    """As ``batches_at``, with one rank's images in memory at a time."""
    check_int('--step', step)
    if checkpoint is None:
        _check_seed(cfg)
    with dry_run(cfg, world_size, checkpoint, rank or 0) as run:
        spans = run.spans()
        span = _seek(spans, step)
        plan, dataset = run.loop.dataloader.sampler, run.loop.dataloader.dataset
        epochs, within = divmod(step - 1 - span.first, plan.steps)
        notes = list(limits(run, plan))
        if cached := transforms_with_results_cache(dataset):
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
            if (
                one == ranks[0]
                and plan.is_pure
                and not cached
                and _differ(arguments, run.model_arguments(*where))
            ):
                notes.append(
                    "Loading this batch twice gave other pixels, so these are not the run's. A "
                    'transform or a batch augment draws from a generator of its own.'
                )
            for path in run.loop.batch_info.damaged:
                notes.append(f"{path} can't be decoded, so another sample takes its place.")
            read = [names for _, names in files.values()] or [[] for _ in batch]
            place = span.epoch + epochs + 1, within + 1
            yield RankBatch(one, batch, read, arguments, place, notes, dataset, run)
        # The checkpoint's plan is checked where the run saved it, which may be later.
        while run.recorded and span.first + span.steps < run.recorded.steps:
            if (later := next(spans, None)) is None:
                break
            span = later


def inputs_of(arguments: Any) -> Any:
    """The images, of a batch that is a dict as in OpenMMLab or a tuple as in plain PyTorch."""
    return arguments.get('inputs', ()) if isinstance(arguments, Mapping) else arguments[0]


def _differ(arguments: object, again: object) -> bool:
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
def _files_read(dataset: object) -> Iterator[dict[int, tuple[object, list[str]]]]:
    """Lists the files that each loaded sample reads, by the id of the sample's context."""
    files: dict[int, tuple[object, list[str]]] = {}

    def noting(get_data_info: Callable[[int], Mapping[str, object]], index: int) -> object:
        info, context = get_data_info(index), current_sample.get()
        names = files.setdefault(id(context), (context, []))[1]
        if (name := str(info.get('img_path') or '')) and name not in names:
            names.append(name)
        return info

    with ExitStack() as stack:
        if all(hasattr(holder, 'get_data_info') for holder in leaf_datasets(dataset)):
            for holder in leaf_datasets(dataset):
                noted = partial(noting, holder.get_data_info)
                stack.enter_context(replaced(holder, 'get_data_info', noted))
        yield files
