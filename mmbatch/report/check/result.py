"""Checks a config's data: its labels, its files and, with a checkpoint, each sample's loss."""

import copy
import gc
import os
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import asdict, dataclass
from itertools import groupby
from typing import cast

import numpy as np
from mmengine.config import Config
from mmengine.registry import DATASETS, DefaultScope
from rich import progress
from rich.console import Console

from mmbatch import compat
from mmbatch.datasets.checks.annotations import check_datasets
from mmbatch.datasets.checks.coco_entries import MalformedFileError
from mmbatch.datasets.checks.labels import KINDS, TRAINING, VALIDATION, DatasetCheck, Finding
from mmbatch.datasets.formats.coco_file import gc_paused
from mmbatch.datasets.source_names import MapDataset
from mmbatch.datasets.sources.dataset import find_sources
from mmbatch.datasets.sources.tables import NameTable
from mmbatch.engine.launch.checks import check_data, check_host
from mmbatch.engine.launch.config import nested_dicts, use_source_names
from mmbatch.engine.launch.data import apply_data
from mmbatch.engine.launch.errors import explain_errors
from mmbatch.engine.launch.swaps import swap_modules
from mmbatch.errors import InputError, check_int
from mmbatch.hosts import HOSTS
from mmbatch.loading.indexed_datasets import use_index
from mmbatch.loading.workers import usable_cores
from mmbatch.report.check.files import list_files, read_files
from mmbatch.report.check.losses import (
    Losses,
    Options,
    load_model,
    measure_losses,
    plain_training_data,
)
from mmbatch.report.formatting import Values

#: The version of the JSON's layout.
VERSION = 1
_NO_REPEATS = {name: value for host in HOSTS for name, value in host.no_repeat_options.items()}
_LOADERS = {TRAINING: 'train_dataloader', VALIDATION: 'val_dataloader'}


@dataclass(frozen=True)
class CheckResult:
    """The findings in each dataset and, with a checkpoint, the losses of the training samples."""

    checks: list[DatasetCheck]
    losses: list[Losses]
    name_tables: Sequence[NameTable] = ()

    def findings(self) -> list[tuple[DatasetCheck, Finding]]:
        """Return the findings without duplicates: faults first, and then sorted by kind.

        A missing file would otherwise appear twice, from the annotations and from reading it.
        """
        pairs = [(check, f) for check in self.checks for f in dict.fromkeys(check.labels.findings)]
        kinds = list(KINDS)
        return sorted(pairs, key=lambda pair: (pair[1].level != 'fault', kinds.index(pair[1].kind)))

    def describe(self, notes: Sequence[str] = ()) -> dict[str, object]:
        """Return the plain values that ``mmbatch check --json`` prints, with ``notes`` added."""
        sources = groupby(self.checks, lambda check: (check.split, check.source))
        findings = [_finding_row(*pair) for pair in self.findings()]
        return {
            'version': VERSION,
            'faults': sum(row['level'] == 'fault' for row in findings),
            'doubts': sum(row['level'] == 'doubt' for row in findings),
            'sources': [self._source_row(list(parts)) for _, parts in sources],
            'name_tables': [asdict(table) for table in self.name_tables],
            'findings': findings,
            'notes': [*filter(None, map(_note, self.checks)), *notes],
        }

    def _source_row(self, parts: Sequence[DatasetCheck]) -> Values:
        levels = [f.level for each in parts for f in set(each.labels.findings)]
        losses = [each for each in self.losses if any(each.check is part for part in parts)]
        ranking = [row for each in losses for row in _loss_rows(each)]
        known = [row['loss'] for row in ranking if row['loss'] is not None]
        return {
            'split': parts[0].split,
            'name': parts[0].source,
            'samples': sum(len(each.dataset) for each in parts),
            'images': sum(int(each.labels.used.sum()) for each in parts),
            'annotations': sum(len(each.labels.annotations.ids) for each in parts),
            'faults': levels.count('fault'),
            'doubts': levels.count('doubt'),
            'dropped': [row for each in parts for row in _dropped_rows(each)],
            'loss': float(np.mean(known)) if known else None,
            'ranking': sorted(ranking, key=lambda row: (row['loss'] is None, -(row['loss'] or 0))),
        }


def check(cfg: Config, checkpoint: str | None = None, workers: int | None = None) -> CheckResult:
    """Check the labels and files of a config's data, as ``mmbatch check`` does.

    Args:
        cfg: A config from ``load_config``. It is not changed.
        checkpoint: The path of a checkpoint of the config's model. With one, the loss of each
            training sample is computed too, which helps to find wrong labels. Default: ``None``.
        workers: The number of threads that read the images. None uses every core, up to 32.
            Default: ``None``.

    Returns:
        The findings. Its ``describe()`` returns the values that ``mmbatch check --json`` prints.

    Example:
        >>> from pathlib import Path
        >>> from mmengine.config import Config
        >>> from mmbatch.demo.shapes import draw_shapes
        >>> from mmbatch.report.check.result import check
        >>> draw_shapes(Path('images'), 'day', count=12)
        >>> dataset = dict(type='mmbatch.ImageFolder', data_root='images')
        >>> cfg = Config(dict(train_dataloader=dict(dataset=dataset)))
        >>> check(cfg, workers=1).describe()['faults']
        0
    """
    workers = min(usable_cores(), 32) if workers is None else workers
    check_int('--workers', workers, 1, 512)
    use_source_names(cfg := copy.deepcopy(cfg))
    apply_data(cfg, checkpoint)
    configs = {split: cfg[key].get('dataset') for split, key in _LOADERS.items() if cfg.get(key)}
    nothing = f'The config {cfg.filename} has nothing to check: it must set'
    if checkpoint and not (configs.get(TRAINING) and cfg.get('model')):
        raise InputError(f'{nothing} model and train_dataloader.')
    if not any(configs.values()):
        raise InputError(f'{nothing} train_dataloader or val_dataloader.')
    compat.apply()
    use_index()
    check_host(cfg)
    check_data(cfg, *_LOADERS.values())
    with DefaultScope.overwrite_default_scope(cfg.get('default_scope')), explain_errors():
        model = None if checkpoint is None else load_model(cfg, checkpoint)
        if model is not None:
            swap_modules(model, cfg)
            configs[TRAINING] = plain_training_data(cfg)
        datasets, unbuilt = _build_datasets(configs)
        checks = [*unbuilt, *check_datasets(datasets, hooks=cfg.get('custom_hooks') or ())]
        losses = []
        files = list_files(checks)
        with _progress('Reading images', len(files)) as advance:
            read_files(files, workers, advance)
        if model is not None and TRAINING in datasets:
            dataset, trained = datasets[TRAINING], [s for s in checks if s.split == TRAINING]
            with _progress('Computing losses', len(dataset)) as advance:
                losses = measure_losses(
                    model, dataset, trained, cfg.train_dataloader, workers, advance
                )
    sources = next((s for s in map(find_sources, datasets.values()) if s is not None), None)
    return CheckResult(checks, losses, () if sources is None else sources.catalog.tables())


@contextmanager
def _progress(title: str, total: int) -> Iterator[Callable[[int], object]]:
    counts = progress.MofNCompleteColumn(), progress.TimeRemainingColumn(elapsed_when_finished=True)
    # Redirected output needs the bar's lock. A forked worker may inherit that lock already held.
    with progress.Progress(
        title,
        progress.BarColumn(),
        *counts,
        console=Console(stderr=True),
        redirect_stdout=False,
        redirect_stderr=False,
    ) as bar:
        task = bar.add_task(title, total=total)
        yield lambda count: bar.advance(task, count)


def _build_datasets(
    configs: Mapping[str, Mapping[str, object] | None],
) -> tuple[dict[str, MapDataset], list[DatasetCheck]]:
    """Return each split's dataset, and the findings in the files that a host fails to load."""
    datasets: dict[str, MapDataset] = {}
    unbuilt = []
    for split, config in configs.items():
        try:
            with explain_errors():
                datasets |= {split: _build_dataset(config)} if config else {}
        except MalformedFileError as error:
            name = os.path.basename(error.labels.origin)
            unbuilt.append(DatasetCheck(split, name, (), error.labels, is_local=True))
    return datasets, unbuilt


@gc_paused()
def _build_dataset(config: Mapping[str, object]) -> MapDataset:
    """Build the dataset with each sample once, however often its wrappers would repeat it."""
    config = copy.deepcopy(config)
    for _, node in nested_dicts(config, ''):
        cast(Options, node).pop('with_sizes', None)  # It would stop at the first damaged file.
        if 'dataset' in node or 'datasets' in node:
            cast(Options, node).update({k: v for k, v in _NO_REPEATS.items() if k in node})
    gc.freeze()  # Each dataset runs the garbage collector, which would scan all of torch.
    try:
        dataset = DATASETS.build(config)
        if hasattr(dataset, 'full_init'):
            dataset.full_init()
    finally:
        gc.unfreeze()
    return dataset


def _finding_row(check: DatasetCheck, finding: Finding) -> Values:
    index = finding.annotation
    return {
        'level': finding.level,
        'kind': finding.kind,
        'split': check.split,
        'source': check.source,
        'file': check.labels.file_of(finding),
        'annotation': None if index is None else _json_id(check.labels.annotations.ids[index]),
        'text': finding.text,
    }


def _json_id(given: object) -> int | str:
    return int(given) if isinstance(given, (int, np.integer)) else str(given)


def _dropped_rows(check: DatasetCheck) -> Iterator[Values]:
    labels = check.labels
    for reason, indices in labels.dropped.items():
        images = np.unique(labels.annotations.image[indices])
        yield {
            'what': 'annotation',
            'reason': reason,
            'count': len(indices),
            'files': [labels.files[image] for image in images[images >= 0]],
            'annotations': [_json_id(labels.annotations.ids[index]) for index in indices],
        }
    for reason, indices in labels.dropped_images.items():
        files = [labels.files[index] for index in indices]
        yield {'what': 'image', 'reason': reason, 'count': len(indices), 'files': files}


def _loss_rows(losses: Losses) -> Iterator[Values]:
    files = losses.check.labels.files
    for index, (loss, image) in enumerate(zip(losses.values.tolist(), losses.images, strict=True)):
        has_id = index in losses.annotations
        yield {
            'index': index,
            'file': files[image] if image >= 0 else None,
            'annotation': _json_id(losses.annotations[index]) if has_id else None,
            'loss': loss if np.isfinite(loss) else None,
        }


def _note(check: DatasetCheck) -> str | None:
    source = f'{check.split} source {check.source}'
    if isinstance(check.dataset, tuple):
        return f"The {source} can't be loaded, so the rest of that split was not checked."
    if len(check.dataset) and not check.labels.files:
        return f'The {source} lists no image files, so it was not checked.'
    if not check.is_local:
        return f'The images of the {source} are on a server, and were not read.'
    return None
