"""Checks a config's data: its labels, its files and, with a checkpoint, each sample's loss."""

import copy
from collections.abc import Callable, Iterator
from contextlib import contextmanager

from mmengine.config import Config
from mmengine.registry import DefaultScope
from rich import progress
from rich.console import Console

from mmbatch import compat
from mmbatch.datasets.checks.annotations import TRAINING, VALIDATION, check_datasets
from mmbatch.engine.launch.checks import check_data, check_host
from mmbatch.engine.launch.config import use_source_names
from mmbatch.engine.launch.errors import explain_errors
from mmbatch.engine.launch.swaps import swap_modules
from mmbatch.errors import InputError, check_int
from mmbatch.loading.workers import usable_cores
from mmbatch.report.check.datasets import build_dataset, plain_training_data
from mmbatch.report.check.description import CheckResult
from mmbatch.report.check.files import count_files, read_files
from mmbatch.report.check.losses import load_model, measure_losses

_LOADERS = {TRAINING: 'train_dataloader', VALIDATION: 'val_dataloader'}


def check(cfg: Config, checkpoint: str | None = None, workers: int | None = None) -> CheckResult:
    """Check the labels and files of a config's data, as ``mmbatch check`` does.

    Args:
        cfg: A config from ``load_config``. It is not changed.
        checkpoint: The path of a checkpoint of the config's model. With one, the loss of each
            training sample is computed too, which helps to find wrong labels. Default: ``None``.
        workers: The number of processes that read the images. None uses every core, up to 32.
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
    workers = (
        min(usable_cores(), 32) if workers is None else check_int('--workers', workers, 1, 512)
    )
    use_source_names(cfg := copy.deepcopy(cfg))
    configs = {split: cfg[key].get('dataset') for split, key in _LOADERS.items() if cfg.get(key)}
    if not any(configs.values()) or (
        checkpoint and not (configs.get(TRAINING) and cfg.get('model'))
    ):
        needed = (
            'model and train_dataloader' if checkpoint else 'train_dataloader or val_dataloader'
        )
        raise InputError(f'The config {cfg.filename} has nothing to check: it must set {needed}.')
    compat.apply()
    check_host(cfg)
    check_data(cfg, *_LOADERS.values())
    with DefaultScope.overwrite_default_scope(cfg.get('default_scope')), explain_errors():
        model = None if checkpoint is None else load_model(cfg, checkpoint)
        if model is not None:
            swap_modules(model, cfg)
            configs[TRAINING] = plain_training_data(cfg)
        datasets = {split: build_dataset(config) for split, config in configs.items() if config}
        checks, losses = check_datasets(datasets), []
        with _progress('Reading images', count_files(checks)) as advance:
            read_files(checks, workers, advance)
        if model is not None:
            dataset, trained = datasets[TRAINING], [s for s in checks if s.split == TRAINING]
            with _progress('Computing losses', len(dataset)) as advance:
                losses = measure_losses(
                    model, dataset, trained, cfg.train_dataloader, workers, advance
                )
    return CheckResult(checks, losses)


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
