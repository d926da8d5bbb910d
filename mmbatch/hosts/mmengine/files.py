"""Workarounds for reading config files and JSON annotations."""

import json
import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from types import ModuleType, SimpleNamespace
from typing import IO, Any

from mmbatch.patching import replaced

#: The packages that read annotations with ``json.load``, and so refuse a byte order mark.
JSON_READERS = ('mmengine.fileio', 'mmpose.datasets', 'pycocotools.coco', 'xtcocotools.coco')
#: Turns their text into values. The annotation index puts a faster function here.
decode_json: Callable[[str], object] = json.loads


@contextmanager
def reading_configs(find: Callable[[str], tuple[str, str | None]]) -> Iterator[None]:
    """Let ``find`` turn a base config ``package::path`` into a file and a scope.

    MMEngine up to 0.10.7 knows only a fixed list of packages, and looks them up with
    ``pkg_resources``, which setuptools no longer has. It also reports a byte order mark as a syntax
    error. Inside this context it does neither.
    """
    from mmengine.config import Config, config

    stock = Config._get_cfg_path

    def get_cfg_path(base: str, filename: str) -> tuple[str, str | None]:
        return find(base) if '::' in base else stock(base, filename)

    def open_text(file: str, mode: str = 'r', encoding: str | None = None) -> IO[str]:
        return open(file, mode, encoding='utf-8-sig' if mode == 'r' else encoding)

    with (
        replaced(Config, '_get_cfg_path', staticmethod(get_cfg_path)),
        replaced(config, 'open', open_text),
    ):
        yield


def accept_byte_order_marks(package: ModuleType) -> None:
    """Give the package's modules a ``json.load`` that skips a byte order mark."""
    for name, module in list(sys.modules.items()):
        is_in_package = name.startswith(package.__name__)
        if is_in_package and getattr(module, '__dict__', {}).get('json') is json:
            vars(module)['json'] = SimpleNamespace(**{**vars(json), 'load': _load_json})


def _load_json(file: IO[str], **options: Any) -> object:
    text = file.read()
    text = text.removeprefix('\ufeff') if isinstance(text, str) else text
    return json.loads(text, **options) if options else decode_json(text)
