"""Turns a config into a run: ``train(load_config(path))``."""

from pathlib import Path
from typing import Any

from mmengine.config import Config
from mmengine.device import get_device
from mmengine.registry import RUNNERS
from mmengine.runner import Runner

from mmbatch import compat
from mmbatch.engine.launch.checks import TRAINING_DATA, check_data, check_host
from mmbatch.engine.launch.config import load_config, use_source_names
from mmbatch.engine.launch.cpu_runner import CpuRunner
from mmbatch.engine.launch.errors import explaining_mistakes
from mmbatch.engine.launch.numbers import check_numbers
from mmbatch.engine.launch.ranks import join_ranks
from mmbatch.engine.launch.swaps import swap_parts, swaps_table
from mmbatch.errors import InputError
from mmbatch.hosts import find_host

__all__ = ['build_runner', 'evaluate', 'load_config', 'train', 'work_dir_of']


def train(cfg: Config) -> Runner:
    """Train as ``cfg`` says, and return the finished Runner."""
    from mmbatch.engine.checkpoint.hook import use_safe_checkpoint_hooks
    from mmbatch.engine.launch.run_checks import TrainChecks

    _require(cfg, 'train', 'model', 'train_dataloader', 'train_cfg', 'optim_wrapper')
    check_host(cfg)
    check_data(cfg, *TRAINING_DATA)
    with explaining_mistakes():
        runner = build_runner(cfg)
        runner.register_hook(TrainChecks())
        if isinstance(runner, Runner):
            use_safe_checkpoint_hooks(runner)  # Also for a loop that is not ours.
        runner.train()
    return runner


def evaluate(cfg: Config, allow_missing_weights: bool = False) -> dict[str, Any]:
    """Evaluate the checkpoint ``cfg.load_from`` on ``cfg.test_dataloader``. Return the metrics."""
    from mmbatch.engine.launch.run_checks import EvaluationChecks
    from mmbatch.engine.loops.loader import plan_evaluation

    _require(cfg, 'test', 'model', 'test_dataloader', 'test_cfg', 'test_evaluator')
    check_host(cfg)
    check_data(cfg, 'test_dataloader', 'test_evaluator')
    with explaining_mistakes():
        runner = build_runner(cfg, trains=False)
        runner.register_hook(EvaluationChecks(allow_missing_weights))
        plan_evaluation(runner.test_loop)
        return runner.test()


def build_runner(cfg: Config, trains: bool = True) -> Runner:
    """Build the Runner with our parts for stock ones: the loop too, if it ``trains``."""
    check_numbers(cfg)
    compat.apply()
    cfg.work_dir = str(work_dir_of(cfg))
    use_source_names(cfg)
    for key in ('train_dataloader', 'val_dataloader', 'test_dataloader'):
        if loader := cfg.get(key):
            _complete_loader(loader, cfg.get('default_scope'))
    flexible = 'FlexibleRunner' in str(cfg.get('runner_type'))
    loop = cfg.get('train_cfg')
    if trains and loop and not {'type', 'by_epoch'} & loop.keys():
        raise InputError(f'train_cfg needs by_epoch=True or False, or a type, but is {dict(loop)}.')
    swaps = [] if flexible else swap_parts(cfg, trains)
    join_ranks(cfg)
    if 'runner_type' in cfg:
        runner = RUNNERS.build(cfg)
    else:
        runner = (CpuRunner if get_device() == 'cpu' else Runner).from_cfg(cfg)
    if flexible and trains:
        runner.logger.info("FlexibleRunner keeps MMEngine's loop, so a resume is not exact.")
    if swaps:
        runner.logger.info(swaps_table(swaps))
    return runner


def work_dir_of(cfg: Config) -> Path:
    """The config's ``work_dir`` or, without one, ``work_dirs/<the config's name>``."""
    default = Path('work_dirs', Path(cfg.filename or 'run').stem)
    return Path(cfg.get('work_dir') or default).expanduser()


def _complete_loader(loader: dict[str, Any], scope: str | None) -> None:
    # torch refuses the pair, which any `--cfg-options ...num_workers=0` would make.
    if loader.get('persistent_workers') and not loader.get('num_workers'):
        loader['persistent_workers'] = False
    # A host's configs count on its tools' default. Our pipelines may give ragged samples.
    host = find_host(scope)
    dataset = str(loader.get('dataset')).replace('mmbatch.named_source', '')
    if host and host.collate_fn and 'mmbatch.' not in dataset:
        loader.setdefault('collate_fn', {'type': host.collate_fn})


def _require(cfg: Config, purpose: str, *keys: str) -> None:
    if missing := [key for key in keys if cfg.get(key) is None]:
        raise InputError(f'To {purpose}, the config {cfg.filename} must set {", ".join(missing)}.')
