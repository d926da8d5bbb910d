"""Serves the records of the hosts' datasets from the index, so that one process parses each file.

MMEngine's datasets read their annotations in ``full_init``, and keep the records as pickles in one
array. Here the host's own ``full_init`` runs once, and all that it leaves on the dataset is stored.
That is safe only for code which reads nothing but known files and options. Of the hosts' readers,
only such code is on the tested list.
"""

import json
import marshal
import pickle
import sys
from collections.abc import Callable, Iterator
from contextlib import suppress
from functools import partial, wraps
from pkgutil import resolve_name
from types import FunctionType, ModuleType
from typing import Any

import numpy as np
from mmengine.fileio.handlers import file_handlers
from mmengine.logging import print_log

from mmbatch.hosts import find_host
from mmbatch.hosts.annotation_readers import (
    BASE_DATASETS,
    FILE_OPTIONS,
    PARSERS,
    PARSING_METHODS,
    SKIPPED_METHODS,
)
from mmbatch.hosts.mmengine import files as json_readers
from mmbatch.patching import when_imported
from mmbatch.storage.array_file import MappedArray
from mmbatch.storage.index import hash_of, is_enabled, load_or_build
from mmbatch.tracing.proxy import unproxied
from mmbatch.tracing.tested import forget_if_patched, reachable_functions, why_untested

#: The methods by which labels and other values are derived from the records.
RECORD_METHODS = ('get_data_info', 'get_cat_ids', 'get_gt_labels', 'get_labels', '__len__')

_RECORDS = ('data_bytes', 'data_address')
_PLAIN_TYPES = (str, int, float, list, tuple, dict, set)
_wrappers: set[object] = set()


def use_index() -> None:
    """Let the hosts' datasets take their records from the index, from now on in this process."""
    for module, class_name in BASE_DATASETS.items():
        when_imported(module, partial(_wrap_full_init, class_name))
    json_readers.decode_json = decode_json


def decode_json(text: str) -> object:
    """Return ``json.loads(text)``, in a third of the time. Decoding is half of a host's parse."""
    import msgspec

    if is_enabled():
        # Python also accepts NaN and the like, and its errors give the line and the column.
        with suppress(msgspec.DecodeError, ValueError):
            return msgspec.json.decode(text)
    return json.loads(text)


def _wrap_full_init(class_name: str, module: ModuleType) -> None:
    cls = getattr(module, class_name, None)
    if cls is None or (stock := vars(cls).get('full_init')) is None or stock in _wrappers:
        return

    @wraps(stock)
    def full_init(self: Any, *args: Any, **kwargs: Any) -> Any:
        if args or kwargs or not _load_from_index(self, stock):
            return stock(self, *args, **kwargs)
        return None

    _wrappers.add(full_init)
    cls.full_init = full_init


def _load_from_index(dataset: Any, stock: Callable[[Any], None]) -> bool:
    """Initialise the dataset from the index. Return False if the index can't serve it."""
    if not (is_enabled() and _reads_a_file(dataset)):
        return False
    forget_if_patched()
    cls: type = type(dataset)
    if reason := why_untested(dataset, *PARSING_METHODS, skip=SKIPPED_METHODS) or _why_patched(cls):
        print_log(f'{cls.__name__} is built without the annotation index: {reason}', 'current')
        return False
    functions, names = reachable_functions(cls, PARSING_METHODS, SKIPPED_METHODS)
    options = _options(dataset, names)
    files = {name: path for name, path in options.items() if name.endswith('_file') and path}
    if not files.keys() <= FILE_OPTIONS or any(map(_has_own_handler, files.values())):
        return False
    # Some readers have the option backend_args, but don't use it for their annotations.
    uses_backend = 'backend_args' in dataset.load_data_list.__code__.co_names
    is_parsing = False

    def parse() -> dict[str, np.ndarray | bytes]:
        nonlocal is_parsing
        is_parsing = True
        return _parse(dataset, stock, options)

    try:
        key = 'dataset', functions, _parser_code(cls), options
        backend_args = options.get('backend_args') if uses_backend else None
        entry = load_or_build(key, parse, list(files.values()), backend_args)
    except Exception:
        if is_parsing:
            raise
        return False  # An option can't be pickled, or a file can't be read, as the host will say.
    vars(dataset).update(pickle.loads(entry.arrays['attributes'].data))
    vars(dataset).update({name: entry.arrays[name] for name in _RECORDS})
    if entry.key and isinstance(dataset.data_bytes, MappedArray):
        # The key goes with the array, and so is lost if the records are replaced by a subset.
        key_of = partial(_key_if_tested, entry.key, dataset.data_address)
        vars(dataset.data_bytes)['index_key_of'] = key_of
    return True


def _reads_a_file(dataset: Any) -> bool:
    """Return whether a host's dataset is about to read an annotation file into one array."""
    is_ours = any(base.__module__.startswith('mmbatch.') for base in type(dataset).__mro__)
    return bool(
        not (is_ours or getattr(dataset, '_fully_initialized', True))
        and getattr(dataset, 'ann_file', None)
        and getattr(dataset, 'serialize_data', False)
    )


def _has_own_handler(path: object) -> bool:
    """Return whether ``mmengine.load`` would read the file with a handler of the user's."""
    handler = file_handlers.get(str(path).rpartition('.')[2])
    return handler is not None and not type(handler).__module__.startswith('mmengine.')


def _options(dataset: object, names: set[str]) -> dict[str, Any]:
    """Return the values that the parsing code can read: constants, and the dataset's attributes."""
    found: dict[str, Any] = {}
    for base in reversed(type(dataset).__mro__):
        if find_host(base.__module__):
            constants = vars(sys.modules[base.__module__]).items()
            found |= {name: value for name, value in constants if isinstance(value, _PLAIN_TYPES)}
        found |= vars(base)
    found |= vars(dataset)
    return {
        name: value
        for name in sorted((names & found.keys()) - {*_RECORDS})
        if not callable(value := found[name]) and not hasattr(value, '__get__')
    }


def _parser_methods(cls: type) -> Iterator[tuple[type, FunctionType]]:
    """Yield the methods of the library class, such as pycocotools', that parses the file."""
    packages = {base.__module__.partition('.')[0] for base in cls.__mro__}
    for package in sorted(packages & PARSERS.keys()):
        parser = resolve_name(PARSERS[package])
        yield from ((parser, f) for f in vars(parser).values() if isinstance(f, FunctionType))


def _why_patched(cls: type) -> str | None:
    for parser, method in _parser_methods(cls):
        if method.__globals__.get('__name__') != parser.__module__:
            return f'{parser.__module__}.{parser.__name__} was patched.'
    return None


def _parser_code(cls: type) -> list[bytes]:
    return [marshal.dumps(method.__code__, 2) for _, method in _parser_methods(cls)]


def _parse(
    dataset: Any, stock: Callable[[Any], None], options: dict[str, Any]
) -> dict[str, np.ndarray | bytes]:
    """Run the host's ``full_init``, and take from the dataset all that it has set or changed."""
    attributes = vars(dataset)
    before = {name: hash_of(options[name]) if name in options else None for name in attributes}
    stock(dataset)
    records = {name: attributes.pop(name) for name in _RECORDS}
    changed = [
        name
        for name, value in attributes.items()
        if name not in before or (name in options and hash_of(value) != before[name])
    ]
    # Even a few of the parser's objects would keep most of its memory from being given back.
    return {**records, 'attributes': pickle.dumps({n: attributes.pop(n) for n in changed}, 4)}


def _key_if_tested(key: str, addresses: np.ndarray, dataset: Any) -> str | None:
    """Return a hash of the records, and of the code that reads labels from them."""
    forget_if_patched()
    dataset = unproxied(dataset)
    is_whole = dataset.serialize_data and dataset.data_address is addresses
    if not is_whole or why_untested(dataset, *RECORD_METHODS):
        return None
    # Classes that parse alike share an entry, but may take different labels from a record.
    cls: type = type(dataset)
    return hash_of((key, reachable_functions(cls, RECORD_METHODS, '')[0]))
