"""Evaluate a checkpoint on a config's test data."""

import argparse
import os
from typing import TYPE_CHECKING

from mmbatch.cli._arguments import add_run_arguments, launching
from mmbatch.errors import InputError

if TYPE_CHECKING:
    from mmengine.config import Config

#: The formats of a file of metrics, by its suffix. Any other file gets JSON.
_FORMATS = {'.pkl': 'pickle', '.pickle': 'pickle', '.yaml': 'yaml', '.yml': 'yaml'}


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_run_arguments(parser)
    add = parser.add_argument
    add('checkpoint', nargs='?', help="the weights (default: the config's load_from or pretrained)")
    add(
        '--out',
        metavar='PATH',
        type=os.path.expanduser,
        help="a .json file for the metrics, or what the host's script takes, such as a .pkl file "
        'for the predictions',
    )
    add('--out-item', choices=['metrics', 'pred'], help='what --out gets, whatever its suffix')
    add('--dump', metavar='PKL', type=os.path.expanduser, help='a file for the predictions')
    add('--tta', action='store_true', help='use test-time augmentation')
    add('--amp', action='store_true', help='test in mixed precision')
    add('--badcase', action='store_true', help="draw the worst predictions with mmpose's hook")
    add(
        '--allow-missing-weights',
        action='store_true',
        help='evaluate even if the checkpoint leaves some of the weights untrained',
    )


def run(args: argparse.Namespace) -> int:
    with launching(args) as cfg:
        import mmengine

        from mmbatch.engine.launcher import evaluate

        cfg.resume, cfg.load_from = False, args.checkpoint or cfg.get('load_from')
        if not cfg.load_from and cfg.get('model', {}).get('pretrained') is not True:
            raise InputError(
                'There are no weights to evaluate. Give a checkpoint after the config, or set '
                'load_from in it.'
            )
        if args.amp and cfg.get('test_cfg') is not None:
            cfg.test_cfg.fp16 = True
        item = _out_item(args, cfg)
        if item == 'folder':
            _write_masks(cfg, args.out)
        elif item is not None:
            _check_file('--out', args.out, is_predictions=item == 'pred')
        if args.dump is not None:
            _check_file('--dump', args.dump, is_predictions=True)
        dump = args.out if item == 'pred' else args.dump
        metrics = evaluate(cfg, args.allow_missing_weights, tta=args.tta, dump=dump)
        if item == 'metrics' and mmengine.dist.is_main_process():
            file_format = _format_of(args.out)
            options = {'indent': 2} if file_format == 'json' else {}
            mmengine.dump(metrics, args.out, file_format=file_format, **options)
    return 0


def _format_of(path: str) -> str:
    return _FORMATS.get(os.path.splitext(path)[1].lower(), 'json')


def _out_item(args: argparse.Namespace, cfg: 'Config') -> str | None:
    """Return what ``--out`` gets: 'metrics', 'pred', or 'folder' for mmseg's masks."""
    from mmbatch.engine.launch.script_options import scripts_of

    if args.out is None:
        if args.out_item is not None:
            raise InputError('--out-item needs --out, which names the file.')
        return None
    item = args.out_item or scripts_of(cfg).out_item
    is_json, is_pickle = args.out.lower().endswith('.json'), _format_of(args.out) == 'pickle'
    if args.out_item is None and (is_json or (item == 'pred' and not is_pickle)):
        return 'metrics'
    if item == 'pred' and args.dump is not None:
        raise InputError('--out and --dump would both get the predictions. Leave one out.')
    return item


def _check_file(option: str, path: str, is_predictions: bool) -> None:
    """Refuse now what would otherwise fail after the whole evaluation."""
    if is_predictions and not path.endswith(('.pkl', '.pickle')):
        raise InputError(f'For the predictions, {option} must name a .pkl file, but got {path!r}.')
    if os.path.isdir(path) or not os.path.basename(path):
        raise InputError(f'{option} must name a file, but {path!r} is a folder.')


def _write_masks(cfg: 'Config', folder: str) -> None:
    if os.path.isfile(folder):
        raise InputError(f'--out must name a folder for the masks, but {folder!r} is a file.')
    metrics = cfg.get('test_evaluator') or []
    for metric in [metrics] if isinstance(metrics, dict) else metrics[:1]:
        metric.update(output_dir=folder, keep_results=True)
