"""Reads a config, whose base configs may be in any installed package, and searches its dicts."""

import sys
import traceback
from collections.abc import Iterator, Mapping
from difflib import get_close_matches
from importlib.util import find_spec
from os import PathLike
from pathlib import Path
from typing import Any, cast

from mmengine.config import Config
from mmengine.utils import import_modules_from_strings

from mmbatch import compat
from mmbatch.engine.launch.data_key import record_data
from mmbatch.errors import InputError
from mmbatch.hosts.mmengine.files import reading_configs
from mmbatch.hosts.private_names import require_private_names

_BUILT_PARTS = (
    'model', 'train_cfg', 'optim_wrapper', 'randomness',
    'train_dataloader', 'val_dataloader', 'test_dataloader',
)  # fmt: skip
_NAMED_SOURCE = 'mmbatch.named_source'
_OPTIONS = 'mmbatch_cfg_options'
#: Keys that the Runner reads at the top of a config, even if one of those parts has them too.
_TOP_LEVEL = {'train_cfg', 'test_cfg', 'data_preprocessor', 'load_from', 'compile', 'sync_bn'}


def load_config(
    path: str | PathLike[str],
    cfg_options: Mapping[str, object] | None = None,
    data: str | PathLike[str] | Mapping[str, Any] | None = None,
) -> Config:
    """Read a config, merge ``cfg_options`` into it and import its ``custom_imports``.

    ``mmbatch.compat.apply`` is called first, as those imports may need the workarounds.

    Args:
        path: A file, or ``package::path`` for one of an installed package's configs, such as
            ``mmbatch::pose/rtmo-s_mixed.py``. A config's ``_base_`` may use that form too.
        cfg_options: Values that replace the config's, by dotted key. Default: ``None``.
        data: What ``--data`` takes: a data file, its content as a dict, or a dataset's export.
            It is recorded in the config, which ``train``, ``evaluate`` and ``build_runner`` then
            adapt to it. Default: ``None``.

    Returns:
        The config, with its base configs merged in.

    Example:
        >>> from mmbatch.engine.launcher import load_config
        >>> cfg = load_config('mmbatch::token_labels/student.py', {'train_cfg.max_epochs': 10})
        >>> cfg.train_cfg.max_epochs
        10
    """
    name = str(path)
    file = Path(_find_in_package(name)[0] if '::' in name else name).expanduser()
    if not file.is_file():
        raise InputError(
            f'There is no config file at {file.absolute()}. Give the path of one, or name one of '
            f"mmbatch's: {', '.join(f'mmbatch::{name}' for name in _configs_of('mmbatch'))}."
        )
    compat.apply()
    require_private_names('reading configs')
    try:
        with reading_configs(_find_in_package):
            cfg = Config.fromfile(file, import_custom_modules=False)
    except InputError:
        raise
    except Exception as error:
        reason = f'{type(error).__name__}: {error}'
        raise InputError(
            f"Can't read the config {file}{_error_location(error)}: {reason}"
        ) from error
    # Each dump, and so each checkpoint, would otherwise spend a second or more in yapf.
    object.__setattr__(cfg, '_format_python_code', False)
    # Each `_delete_` goes first, so that it erases the base's values and not the other options.
    for key, value in sorted((cfg_options or {}).items(), key=lambda o: '_delete_' not in o[0]):
        try:
            cfg.merge_from_dict({key: value})
        except (AttributeError, KeyError, TypeError) as error:
            raise InputError(f"Can't set {key}={value!r} in the config: {error}") from error
    _refuse_unused_options(cfg, cfg_options or {})
    vars(cfg)[_OPTIONS] = dict(cfg_options or {})  # This is no key, so it is not saved.
    _import_custom_modules(cfg.get('custom_imports'))
    use_source_names(cfg)
    if data is not None:
        record_data(cfg, data)
    return cfg


def option_keys(cfg: Config) -> set[str]:
    """Return the dotted keys that ``load_config`` was given in ``cfg_options``."""
    nodes = nested_dicts(vars(cfg).get(_OPTIONS), '')
    return {f'{where}.{key}'.lstrip('.') for where, node in nodes for key in node}


def work_dir_of(cfg: Config) -> Path:
    """Return the config's ``work_dir`` or, without one, ``work_dirs/<the config's name>``."""
    default = Path('work_dirs', Path(cfg.filename or 'run').stem)
    return Path(cfg.get('work_dir') or default).expanduser()


def use_source_names(cfg: Config) -> None:
    """Wrap each dataset that has a ``source_name`` in ``named_source``, as hosts refuse it."""
    for key in ('train_dataloader', 'val_dataloader', 'test_dataloader', 'custom_hooks'):
        for _, node in list(nested_dicts(cfg.get(key), key)):
            if 'source_name' in node and node.get('type', _NAMED_SOURCE) != _NAMED_SOURCE:
                cast(dict[str, object], node).update(dataset_type=node['type'], type=_NAMED_SOURCE)


def require_package(package: str, needed_by: str) -> Path:
    """Return the folder of an installed package, without importing it. Raise if it is missing."""
    spec = find_spec(package) if package.isidentifier() else None
    if spec is None or spec.origin is None:
        raise InputError(
            f'{needed_by} needs the package {package}, which is not installed. '
            f'`mmbatch doctor {package}` prints the commands that install it.'
        )
    return Path(spec.origin).parent


def _refuse_unused_options(cfg: Config, options: Mapping[str, object]) -> None:
    """Refuse an option such as ``max_epochs=5``, whose variable the config has already used."""
    for key, value in options.items():
        if '.' in key or key in _TOP_LEVEL or isinstance(value, Mapping):
            continue
        places = {
            f'{where}.{key}': node[key]
            for part in _BUILT_PARTS
            for where, node in nested_dicts(cfg.get(part), part)
            if key in node
        }
        if places and value not in places.values():
            raise InputError(
                f'Setting {key}={value!r} would change nothing, as the run reads it from '
                f'{", ".join(list(places)[:4])}{", ..." * (len(places) > 4)}. Set those, or the '
                'variable in the config file that defines it.'
            )


def _config_folder(package: str, needed_by: str) -> Path:
    home = require_package(package, needed_by)
    installed, checkout = home / '.mim' / 'configs', home.parent / 'configs'
    return installed if installed.is_dir() else checkout


def _configs_of(package: str) -> list[str]:
    folder = _config_folder(package, package)
    names = (file.relative_to(folder).as_posix() for file in folder.rglob('*.py'))
    return sorted(name for name in names if not name.startswith('_'))


def _find_in_package(name: str) -> tuple[str, str | None]:
    package, _, relative = name.partition('::')
    file = _config_folder(package, f'The config {name}') / relative
    if not file.is_file():
        near = get_close_matches(relative, _configs_of(package), n=3, cutoff=0.3)
        hint = f' The nearest are: {", ".join(near)}.' if near else ''
        raise InputError(f'{package} has no config {relative!r}.{hint}')
    # mmbatch's recipes use their host's scope. The scope 'mmbatch' would hide the host's names.
    return str(file), None if package == 'mmbatch' else package


def _import_custom_modules(custom_imports: Mapping[str, object] | None) -> None:
    if not custom_imports:
        return
    # Let a project's modules be found in the current folder, as `python -m` does.
    if (here := str(Path.cwd())) not in sys.path:
        sys.path.insert(0, here)
    try:
        import_modules_from_strings(**custom_imports)
    except ImportError as error:
        raise InputError(
            f"Can't import custom_imports {custom_imports.get('imports')!r}: "
            f'{error.__context__ or error}. Install what is missing, or add its folder to '
            'PYTHONPATH.'
        ) from error


def _error_location(error: Exception) -> str:
    """Return the file and line of the config that raised ``error``, or an empty string."""
    frames = traceback.extract_tb(error.__traceback__)
    lines = [frame for frame in frames if frame.name == '<module>']
    return f' ({lines[0].filename}, line {lines[0].lineno})' if lines else ''


def nested_dicts(value: object, where: str) -> Iterator[tuple[str, Mapping[str, object]]]:
    """Yield each dict in ``value``, with its dotted key. ``where`` is the key of ``value``."""
    if isinstance(value, Mapping):
        yield where, value
        for key, item in value.items():
            yield from nested_dicts(item, f'{where}.{key}')
    elif isinstance(value, (list, tuple)):
        for position, item in enumerate(value):
            yield from nested_dicts(item, f'{where}.{position}')


def type_name(type_: object) -> str:
    """Return the name in a config's ``type``, a class or a string, without its scope or module."""
    return str(getattr(type_, '__name__', type_)).rpartition('.')[2]
