"""Train a model from a config."""

import argparse
from typing import TYPE_CHECKING

from mmbatch.cli._arguments import add_run_arguments, launching
from mmbatch.errors import InputError

if TYPE_CHECKING:
    from mmengine.config import Config


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_run_arguments(parser)
    parser.add_argument(
        '--resume',
        nargs='?',
        const='auto',
        metavar='CHECKPOINT',
        help='resume from this checkpoint (default: the last one in the work folder)',
    )
    parser.add_argument('--amp', action='store_true', help='train in mixed precision')
    parser.add_argument(
        '--auto-scale-lr',
        action='store_true',
        help='scale the learning rate by the global batch size over auto_scale_lr.base_batch_size',
    )
    parser.add_argument('--no-validate', action='store_true', help='skip validation')
    parser.add_argument(
        '--no-persistent-workers',
        action='store_true',
        help='set persistent_workers=False in every loader',
    )


def run(args: argparse.Namespace) -> int:
    with launching(args) as cfg:
        from mmbatch.engine.launch.config import option_keys
        from mmbatch.engine.launch.script_options import scripts_of
        from mmbatch.engine.launcher import train

        if args.no_validate:
            cfg.val_cfg = cfg.val_dataloader = cfg.val_evaluator = None
        if args.amp:
            _use_mixed_precision(cfg)
        if args.auto_scale_lr:
            _scale_learning_rate(cfg)
        names_file = scripts_of(cfg).resumes_load_from and 'load_from' in option_keys(cfg)
        if args.resume == 'auto' and names_file and cfg.load_from:
            args.resume = cfg.load_from
        if args.resume is not None:
            _resume(cfg, args.resume)
        train(cfg)
    return 0


def _use_mixed_precision(cfg: 'Config') -> None:
    from mmengine.device import get_device

    from mmbatch.engine.launch.config import type_name

    if get_device() in ('cpu', 'mps'):
        raise InputError(
            f'--amp needs a GPU or NPU, but the device is {get_device()}. Leave it out.'
        )
    wrapper = cfg.optim_wrapper.get('type', 'OptimWrapper')
    if type_name(wrapper) not in ('OptimWrapper', 'AmpOptimWrapper'):
        raise InputError(
            f"--amp can't replace the config's optim_wrapper, {wrapper}. Leave it out, and set "
            "mixed precision in that wrapper's own arguments."
        )
    cfg.optim_wrapper.type = 'AmpOptimWrapper'
    cfg.optim_wrapper.setdefault('loss_scale', 'dynamic')


def _scale_learning_rate(cfg: 'Config') -> None:
    if 'base_batch_size' not in (cfg.get('auto_scale_lr') or {}):
        raise InputError(
            '--auto-scale-lr needs the global batch size that the learning rate was chosen for. '
            'Add auto_scale_lr = dict(base_batch_size=...) to the config.'
        )
    cfg.auto_scale_lr.enable = True


def _resume(cfg: 'Config', checkpoint: str) -> None:
    from mmbatch.engine.checkpoint.manager import POINTER
    from mmbatch.engine.launcher import work_dir_of
    from mmbatch.storage.folder_lock import wait_for_stopping_holder

    wait_for_stopping_holder(work_dir_of(cfg))  # It may be saving the run's first checkpoint.
    if checkpoint != 'auto':
        cfg.resume, cfg.load_from = True, checkpoint
    # A job that always says --resume must still start from the config's load_from the first time.
    elif not cfg.get('load_from') or (work_dir_of(cfg) / POINTER).exists():
        cfg.resume, cfg.load_from = True, None
