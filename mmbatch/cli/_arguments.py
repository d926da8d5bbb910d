"""The arguments that several commands share, and the functions that read them.

torch and MMEngine are imported inside the functions, so that ``--help`` is quick and ``mmbatch
doctor`` runs without them.
"""

import argparse
import json
import os
import sys
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager, redirect_stdout
from pathlib import Path
from typing import TYPE_CHECKING

from mmbatch import compat
from mmbatch.errors import InputError, check_int
from mmbatch.hosts.private_names import require_private_names
from mmbatch.hosts.torch import let_gloo_settle
from mmbatch.terminal import echo, printable_json

if TYPE_CHECKING:
    from mmengine.config import Config

    from mmbatch.engine.classifier import Classifier


def add_config_arguments(parser: argparse.ArgumentParser, optional: bool = False) -> None:
    """Add CONFIG, which may be ``optional``, and its options. ``read_config`` reads them."""
    parser.add_argument(
        'config',
        nargs='?' if optional else None,
        help="a config file, or an installed one as 'package::path'",
    )
    parser.add_argument(
        '--data',
        metavar='PATH',
        help="use these datasets in place of the config's: a data file, or an export's folder, "
        'COCO file or YOLO data.yaml',
    )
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
    add = parser.add_argument
    add('--no-pin-memory', action='store_true', help='set pin_memory=False in every loader')
    add('--show', action='store_true', help='show the predictions in a window')
    add('--show-dir', metavar='DIR', help='draw the predictions, and save the pictures')
    add('--interval', type=int, help="the interval of the host's hook that draws them")
    add('--wait-time', type=float, metavar='SECONDS', help='how long --show shows each picture')


def read_config(args: argparse.Namespace) -> 'Config':
    """Load the config that the command line names, with its ``--cfg-options`` and ``--data``."""
    from mmbatch.engine.launch.checks import check_numbers
    from mmbatch.engine.launch.config import load_config

    cfg = load_config(args.config, dict(map(_parse_option, args.cfg_options)), args.data)
    if args.no_swap and cfg.get('train_cfg'):
        cfg.train_cfg.swap = False
    check_numbers(cfg)
    return cfg


def read_adapted_config(args: argparse.Namespace) -> 'Config':
    """Load the config for a command that has no log, and print how it is adapted to its data."""
    from mmbatch.engine.launch.checks import check_host
    from mmbatch.engine.launch.data_key import KEY

    cfg = read_config(args)
    if KEY in cfg:
        from mmbatch.engine.launch.data import apply_data

        check_host(cfg)
        for note in apply_data(cfg, args.checkpoint).notes:
            echo(note, file=sys.stderr)
    return cfg


@contextmanager
def launching(args: argparse.Namespace) -> Iterator['Config']:
    """Yield the config for a Runner. If the run succeeds, close its process group afterwards."""
    cfg = read_config(args)
    # Imported late, so that a mistake in the config is reported without waiting for torch.
    from torch import distributed

    from mmbatch.engine.launch.script_options import draw_predictions, loaders_of

    badcase = getattr(args, 'badcase', False)
    draw_predictions(cfg, args.show, args.show_dir, args.interval, args.wait_time, badcase)
    for loader in loaders_of(cfg):
        for option in ('pin_memory', 'persistent_workers'):
            if getattr(args, f'no_{option}', False):
                loader[option] = False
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


def add_checkpoint_arguments(parser: argparse.ArgumentParser) -> None:
    """Add CHECKPOINT and ``--config``, which ``read_classifier`` reads."""
    parser.add_argument('checkpoint', help='a TokenLabelClassifier from `mmbatch train`')
    parser.add_argument('--config', help='a config to use in place of the one in the checkpoint')


def read_classifier(args: argparse.Namespace) -> 'Classifier':
    from mmbatch.engine.classifier import Classifier
    from mmbatch.engine.launch.config import load_config
    from mmbatch.engine.launch.errors import explain_errors

    compat.apply()
    # Standard output is for the command's result, and MMEngine logs there.
    with redirect_stdout(sys.stderr), explain_errors():
        config = load_config(args.config) if args.config else None
        classifier = Classifier.read(os.path.expanduser(args.checkpoint), config)
    for note in classifier.notes:
        echo(f'Note: {note}', file=sys.stderr)
    return classifier


def add_device_arguments(parser: argparse.ArgumentParser) -> None:
    """Add ``--device`` and ``--workers``, which ``read_device`` reads."""
    add = parser.add_argument
    add('--device', help='such as cpu, cuda:1 or npu (default: an accelerator if there is one)')
    add('--workers', type=int, help='decoding processes (default: 0 on the CPU, else up to 8)')


def read_device(args: argparse.Namespace) -> tuple[str, int]:
    """Check ``--device`` and ``--workers``, and return them with their defaults filled in."""
    from mmengine.device import get_device

    from mmbatch.loading.workers import usable_cores

    device = args.device or get_device()
    if reason := why_unusable(device):
        raise InputError(f"--device {device} can't be used here: {reason}. Try --device cpu.")
    default = 0 if device == 'cpu' else min(8, usable_cores())
    return device, default if args.workers is None else check_int('--workers', args.workers, 0)


def why_unusable(device: str) -> str | None:
    """Return the reason why torch can't compute on a device, or None if it can."""
    import torch

    try:
        torch.zeros(1, device=device).item()
    except Exception as error:  # Each back end fails in its own way.
        return (str(error).strip() or repr(error)).splitlines()[0][:200]
    return None


def add_output_arguments(parser: argparse.ArgumentParser, default: str) -> None:
    parser.add_argument(
        '--output',
        type=Path,
        metavar='PNG',
        help=f'where to save the figure (default: {default} in the work folder)',
    )
    parser.add_argument('--json', action='store_true', help='print JSON alone, in place of tables')


def figure_path(args: argparse.Namespace, cfg: 'Config', name: str) -> Path:
    """Return where to save the figure: at ``--output``, or as ``name`` in the work folder."""
    if args.output is not None and args.output.suffix.lower() != '.png':
        raise InputError(f'--output must name a .png file, but got {args.output}.')
    from mmbatch.engine.launcher import work_dir_of

    return (args.output or work_dir_of(cfg) / f'{name}.png').expanduser()


def font_note(characters: set[str]) -> str:
    """Return the note that no installed font has these characters."""
    return (
        f"The figure can't show {''.join(sorted(characters))[:10]}, as no font here has it. "
        "Install one, such as Noto Sans CJK, and delete matplotlib's font cache."
    )


def print_report(
    args: argparse.Namespace,
    report: Mapping[str, object],
    figures: Sequence[Path],
    print_tables: Callable[[Mapping[str, object]], None],
) -> None:
    if hasattr(sys.stdout, 'reconfigure'):
        sys.stdout.reconfigure(errors='backslashreplace')
    if args.json:
        is_unicode = (sys.stdout.encoding or 'utf').lower().startswith('utf')
        values = {**report, 'figures': list(map(str, figures))}
        print(printable_json(json.dumps(values, ensure_ascii=not is_unicode)))
        return
    print_tables(report)
    for path in figures:
        echo(f'\nSaved {path}')
