"""Explains the errors that MMEngine and the hosts raise for a user's mistake."""

import json
import re
import traceback
from collections.abc import Iterator
from contextlib import contextmanager
from difflib import get_close_matches
from types import FrameType

from mmengine.config.utils import MODULE2PACKAGE
from mmengine.registry import Registry

import mmbatch
from mmbatch.datasets.checks.annotations import stock_coco_methods
from mmbatch.datasets.checks.coco_entries import check_coco_file
from mmbatch.engine.launch.config import require_package
from mmbatch.errors import InputError


@contextmanager
def explain_errors() -> Iterator[None]:
    """Turn an error that a user's mistake caused into an ``InputError`` that gives the fix."""
    try:
        yield
    except InputError:
        raise
    except Exception as error:
        if (explained := _explain(error)) is None:
            raise
        raise explained from error


def _explain(error: Exception) -> InputError | None:
    frames = [frame for frame, _ in traceback.walk_tb(error.__traceback__)]
    mmengine_locals = {
        (frame.f_globals['__name__'].rpartition('.')[2], frame.f_code.co_name): frame.f_locals
        for frame in frames
        if frame.f_globals.get('__name__', '').startswith('mmengine.')
    }
    last_line = str(error).strip().rpartition('\n')[2]
    if importing := mmengine_locals.get(('registry', 'import_from_location')):
        return broken_import(importing['self'].scope, error)
    if loading := mmengine_locals.get(('checkpoint', 'load_checkpoint')):
        return _bad_checkpoint(loading['filename'], error)
    resuming = mmengine_locals.get(('runner', 'resume'))
    if resuming and isinstance(error, KeyError) and frames[-1].f_code.co_name == 'resume':
        return InputError(
            f"Can't resume from {resuming['filename']}: it has weights, but lacks a run's {error}. "
            'To start a new run from these weights, set load_from and leave out --resume.'
        )
    if isinstance(error, RuntimeError) and ('ema_hook', 'after_load_checkpoint') in mmengine_locals:
        return InputError(
            f"The checkpoint's moving average doesn't fit the model: {last_line.strip()} Use the "
            'code and the config that saved it.'
        )
    if isinstance(error, OSError) and ('path', 'mkdir_or_exist') in mmengine_locals:
        return InputError(
            f"Can't make the folder {error.filename}: {error.strerror}. Give another --work-dir."
        )
    if isinstance(error, FileNotFoundError):
        # An error from a loader's worker has the worker's whole traceback in its message.
        reason = last_line.removeprefix('FileNotFoundError: ')
        return InputError(f'A file is missing: {reason}\nCheck the paths in the config.')
    if frames[-1].f_code.co_name == 'build_from_cfg':
        name = frames[-1].f_locals.get('obj_type')
        if isinstance(error, KeyError) and isinstance(name, str):
            return _unknown_type(name, frames[-1].f_locals['registry'])
        if isinstance(error, TypeError) and name is not None:
            return InputError(
                f"Can't build type={name!r}: {error}. Correct its arguments in the config. If "
                'they come from a base config, add _delete_=True beside the type.'
            )
    unknown = re.search(
        r"(\w+)\.__init__\(\) got an unexpected keyword argument '(\w+)'", last_line
    )
    building = {
        **mmengine_locals.get(('runner', 'build_dataloader'), {}).get('dataloader_cfg', {}),
        **mmengine_locals.get(('build_functions', 'build_from_cfg'), {}).get('args', {}),
    }
    if unknown and unknown[2] in building:
        return InputError(f'{unknown[1]} has no option {unknown[2]!r}. Correct it in the config.')
    if ('dataset_wrapper', '__init__') in mmengine_locals and 'meta information' in last_line:
        return InputError(
            'The sources of a ConcatDataset must have the same classes and other metainfo. Give '
            'each the same classes= or metainfo=.'
        )
    return _bad_annotations(error, frames)


def _bad_annotations(error: Exception, frames: list[FrameType]) -> InputError | None:
    file, dataset = None, None
    for frame in frames:
        if frame.f_code.co_name in ('full_init', '__init__'):
            owner = frame.f_locals.get('self')
            file = frame.f_locals.get('ann_file') or getattr(owner, 'ann_file', None) or file
            dataset = owner if hasattr(owner, 'load_data_list') else dataset
    if not file:
        return None
    functions = {
        (f.f_globals.get('__name__', '').partition('.')[0], f.f_code.co_name) for f in frames
    }
    if isinstance(error, (json.JSONDecodeError, UnicodeDecodeError)):
        return InputError(f"Can't read {file}: {error}. Mend it, or save it again as UTF-8.")
    if isinstance(error, TypeError) and str(error).lower() == 'unsupported format: json':
        return InputError(f'MMEngine knows a format by its suffix. Rename {file} to end in .json.')
    is_pose = any(package == 'mmpose' for package, _ in functions)
    if is_pose or (('mmdet', 'load_data_list') in functions and all(stock_coco_methods(dataset))):
        try:
            check_coco_file(str(file), is_pose=is_pose)
        except InputError as fault:
            return fault
    if isinstance(error, KeyError) and ('mmpose', '_load_annotations') in functions:
        return InputError(f"An entry of {file} lacks {error}, which COCO's format needs.")
    if ('mmengine', '_serialize_data') in functions and 'at least one array' in str(error):
        advice = 'For pose, each needs "bbox" and "keypoints".'
        if not is_pose:
            advice = "Check that the dataset's classes are spelled as in the file."
        if (getattr(dataset, 'filter_cfg', None) or {}).get('filter_empty_gt'):
            advice += (
                ' For a source of background images, set filter_empty_gt=False in its filter_cfg.'
            )
        return InputError(
            f'{file} gives no sample, as it has no annotation that the dataset can use. {advice}'
        )
    return None


def failed_to_build(error: Exception) -> bool:
    """Return whether ``error`` was raised while a part of a config was being built."""
    frames = traceback.walk_tb(error.__traceback__)
    return any(frame.f_code.co_name == 'build_from_cfg' for frame, _ in frames)


def broken_import(package: str, error: Exception) -> InputError:
    return InputError(
        f'{package} is installed but fails to import: {type(error).__name__}: {error}\n'
        f'`mmbatch doctor {package}` prints the command that mends it.'
    )


def _bad_checkpoint(filename: str, error: Exception) -> InputError:
    if refused := re.search(r'Unsupported (?:global: GLOBAL \S+|attribute: .*)', str(error)):
        return InputError(
            f'The checkpoint {filename} holds an object that could run code when loaded '
            f'({refused[0]}). If you trust it, allow that class with '
            'torch.serialization.add_safe_globals in a module named in custom_imports.'
        )
    if isinstance(error, OSError) and (isinstance(error, FileNotFoundError) or '://' in filename):
        return InputError(
            f"Can't get the checkpoint {filename}: {error}\nGive the path of a local copy."
        )
    return InputError(
        f"Can't read the checkpoint {filename}: it is cut short, or no checkpoint "
        f'({type(error).__name__}). Use an earlier one, or copy it again.'
    )


def _unknown_type(name: str, registry: Registry) -> InputError:
    package = name.partition('.')[0]
    if package in MODULE2PACKAGE:
        require_package(package, f'type={name!r}')
    known = [*registry.module_dict, *(f'mmbatch.{public}' for public in mmbatch._MODULES)]
    near = get_close_matches(name, known, n=3)
    hint = f'Did you mean {" or ".join(map(repr, near))}? ' if near else ''
    return InputError(
        f'The config names type={name!r}, which is no known {registry.name}. {hint}'
        'A class of your own needs its module in custom_imports.'
    )
