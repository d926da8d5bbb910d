"""Checks a config's data, and gives the plain values that ``mmbatch check --json`` prints."""

import copy
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass

import numpy as np
from mmengine.config import Config
from mmengine.registry import DefaultScope
from rich import progress
from rich.console import Console

from mmbatch import compat
from mmbatch.engine.launch.checks import check_data, check_host
from mmbatch.engine.launch.config import use_source_names
from mmbatch.engine.launch.errors import explaining_mistakes
from mmbatch.engine.launch.swaps import swap_parts
from mmbatch.errors import InputError, check_int
from mmbatch.hosts.checks.labels import KINDS, Finding
from mmbatch.hosts.checks.survey import TRAINING, VALIDATION, Survey, survey
from mmbatch.report.check.datasets import build_dataset, plain_training_data
from mmbatch.report.check.files import count_files, read_files, usable_cores
from mmbatch.report.check.losses import Losses, load_model, measure_losses
from mmbatch.report.wording import Values

#: The version of the result's layout.
VERSION = 1
_LOADERS = {TRAINING: 'train_dataloader', VALIDATION: 'val_dataloader'}


@dataclass(frozen=True)
class Checked:
    surveys: list[Survey]
    losses: list[Losses]

    def findings(self) -> list[tuple[Survey, Finding]]:
        """Faults first, and then by kind. Reading a file finds again that it is missing."""
        every = [
            (one, found) for one in self.surveys for found in dict.fromkeys(one.labels.findings)
        ]
        order = {kind: place for place, kind in enumerate(KINDS)}
        return sorted(every, key=lambda pair: (pair[1].level != 'fault', order[pair[1].kind]))

    def describe(self, notes: Sequence[str] = ()) -> dict[str, object]:
        sources: dict[tuple[str, str], list[Survey]] = {}
        for one in self.surveys:
            sources.setdefault((one.split, one.source), []).append(one)
        findings = [_finding_row(*pair) for pair in self.findings()]
        return {
            'version': VERSION,
            'faults': sum(row['level'] == 'fault' for row in findings),
            'doubts': sum(row['level'] == 'doubt' for row in findings),
            'sources': [self._source_row(parts) for parts in sources.values()],
            'findings': findings,
            'notes': [*filter(None, map(_note, self.surveys)), *notes],
        }

    def _source_row(self, parts: Sequence[Survey]) -> Values:
        levels = [f.level for one in parts for f in set(one.labels.findings)]
        own = [one for one in self.losses if any(one.survey is part for part in parts)]
        ranking = [row for one in own for row in _loss_rows(one)]
        known = [row['loss'] for row in ranking if row['loss'] is not None]
        return {
            'split': parts[0].split,
            'name': parts[0].source,
            'samples': sum(len(one.dataset) for one in parts),
            'images': sum(int(one.labels.used.sum()) for one in parts),
            'annotations': sum(len(one.labels.ids) for one in parts),
            'faults': levels.count('fault'),
            'doubts': levels.count('doubt'),
            'dropped': [row for one in parts for row in _dropped_rows(one)],
            'loss': float(np.mean(known)) if known else None,
            'ranking': sorted(ranking, key=lambda row: (row['loss'] is None, -(row['loss'] or 0))),
        }


def check(cfg: Config, checkpoint: str | None = None, workers: int | None = None) -> Checked:
    """Read the training and validation data. With ``checkpoint``, compute the losses too."""
    workers = (
        min(usable_cores(), 32) if workers is None else check_int('--workers', workers, 1, 512)
    )
    given = {split: cfg[key].get('dataset') for split, key in _LOADERS.items() if cfg.get(key)}
    if not any(given.values()) or (checkpoint and not (given.get(TRAINING) and cfg.get('model'))):
        needed = (
            'model and train_dataloader' if checkpoint else 'train_dataloader or val_dataloader'
        )
        raise InputError(f'The config {cfg.filename} has nothing to check: it must set {needed}.')
    compat.apply()
    check_host(cfg)
    check_data(cfg, *_LOADERS.values())
    use_source_names(cfg := copy.deepcopy(cfg))
    swap_parts(cfg, trains=False)
    with DefaultScope.overwrite_default_scope(cfg.get('default_scope')), explaining_mistakes():
        model = None if checkpoint is None else load_model(cfg, checkpoint)
        if model is not None:
            given[TRAINING] = plain_training_data(cfg)
        datasets = {split: build_dataset(config) for split, config in given.items() if config}
        surveys, losses = survey(datasets), []
        with _progress('Reading images', count_files(surveys)) as advance:
            read_files(surveys, workers, advance)
        if model is not None:
            dataset, trained = datasets[TRAINING], [s for s in surveys if s.split == TRAINING]
            with _progress('Computing losses', len(dataset)) as advance:
                losses = measure_losses(
                    model, dataset, trained, cfg.train_dataloader, workers, advance
                )
    return Checked(surveys, losses)


@contextmanager
def _progress(title: str, total: int) -> Iterator[Callable[[int], object]]:
    counts = progress.MofNCompleteColumn(), progress.TimeRemainingColumn(elapsed_when_finished=True)
    # Output that went through the bar would need its lock, which a forked worker may find taken.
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


def _finding_row(one: Survey, finding: Finding) -> Values:
    return {
        'level': finding.level,
        'kind': finding.kind,
        'split': one.split,
        'source': one.source,
        'file': one.labels.file_of(finding),
        'annotation': None
        if finding.annotation is None
        else _id(one.labels.ids[finding.annotation]),
        'text': finding.text,
    }


def _id(given: object) -> int | str:
    return int(given) if isinstance(given, (int, np.integer)) else str(given)


def _dropped_rows(one: Survey) -> Iterator[Values]:
    labels = one.labels
    for reason, places in labels.dropped.items():
        images = np.unique(labels.image[places])
        yield {
            'what': 'annotation',
            'reason': reason,
            'count': len(places),
            'files': [labels.files[image] for image in images[images >= 0]],
            'annotations': [_id(labels.ids[place]) for place in places],
        }
    for reason, places in labels.dropped_images.items():
        files = [labels.files[place] for place in places]
        yield {'what': 'image', 'reason': reason, 'count': len(places), 'files': files}


def _loss_rows(losses: Losses) -> Iterator[Values]:
    files = losses.survey.labels.files
    for index, (loss, image) in enumerate(zip(losses.values.tolist(), losses.images, strict=True)):
        yield {
            'index': index,
            'file': files[image] if image >= 0 else None,
            'annotation': _id(losses.annotations[index]) if index in losses.annotations else None,
            'loss': loss if np.isfinite(loss) else None,
        }


def _note(one: Survey) -> str | None:
    if len(one.dataset) and not one.labels.files:
        return f'The {one.split} source {one.source} lists no image files, so it was not checked.'
    if not one.is_local:
        return (
            f'The images of the {one.split} source {one.source} are on a server, and were not read.'
        )
    return None
