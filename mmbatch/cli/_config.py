"""The arguments that are shared by the commands that read a config."""

import argparse
import os
from collections.abc import Iterator
from contextlib import contextmanager
from typing import TYPE_CHECKING

from mmbatch.errors import InputError
from mmbatch.hosts.private_names import require_private_names
from mmbatch.hosts.torch import let_gloo_settle

if TYPE_CHECKING:
    from mmengine.config import Config


def add_config_arguments(parser: argparse.ArgumentParser) -> None:
    """Add CONFIG and its options, which ``read_config`` reads."""
    parser.add_argument('config', help="a config file, or an installed one as 'package::path'")
    parser.add_argument(
        '--cfg-options',
        nargs='+',
        action='extend',
        default=[],
        metavar='KEY=VALUE',
        help="values that replace the config's, such as train_dataloader.sampler.source_ratio=3,1",
    )
    parser.add_argument(
        '--no-swap',
        action='store_true',
        help="keep the config's stock transforms, collate function and preprocessor",
    )


def add_run_arguments(parser: argparse.ArgumentParser) -> None:
    """Add the arguments of a command that builds a Runner, which ``launching`` reads."""
    add_config_arguments(parser)
    parser.add_argument(
        '--work-dir',
        help="the folder for logs and checkpoints (default: the config's, else work_dirs/<config>)",
    )
    parser.add_argument(
        '--launcher',
        choices=['none', 'pytorch', 'slurm', 'mpi'],
        default='pytorch' if 'TORCHELASTIC_RUN_ID' in os.environ else 'none',
        help='what started the processes (default: pytorch under torchrun, else none)',
    )
    parser.add_argument('--local-rank', '--local_rank', type=int, help='set by torch.distributed')


def read_config(args: argparse.Namespace) -> 'Config':
    """Load the config that the command line names, and apply its ``--cfg-options``."""
    from mmbatch.engine.launch.config import load_config
    from mmbatch.engine.launch.numbers import check_numbers

    cfg = load_config(args.config, dict(map(_parse_option, args.cfg_options)))
    if args.no_swap and cfg.get('train_cfg'):
        cfg.train_cfg.swap = False
    check_numbers(cfg)
    return cfg


@contextmanager
def launching(args: argparse.Namespace) -> Iterator['Config']:
    """Yield the config for a Runner. If the run succeeds, close its process group afterwards."""
    cfg = read_config(args)
    # Imported late, so that a mistake in the config is reported without waiting for torch.
    from torch import distributed

    cfg.launcher = args.launcher
    if args.work_dir is not None:
        cfg.work_dir = args.work_dir
    if args.local_rank is not None:
        os.environ.setdefault('LOCAL_RANK', str(args.local_rank))
    try:
        yield cfg
    finally:
        let_gloo_settle()
    if args.launcher != 'none' and distributed.is_initialized():
        distributed.destroy_process_group()


def _parse_option(option: str) -> tuple[str, object]:
    from mmengine.config import DictAction

    require_private_names('reading configs')
    key, equals, text = option.partition('=')
    if not key or not equals:
        raise InputError(
            f'--cfg-options takes KEY=VALUE with no space around =, but got {option!r}.'
        )
    if ',' not in text and not text.startswith(('[', '(')):
        # MMEngine's parser would drop the spaces from a path.
        return key, DictAction._parse_int_float_bool(text.strip('\'"'))
    try:
        return key, DictAction._parse_iterable(text)
    except AssertionError:
        raise InputError(f'The brackets in --cfg-options {option!r} do not match.') from None
