"""Reads and checks a data file, which names the sources and says how their classes match."""

import json
import os
import reprlib
from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from dataclasses import asdict, dataclass, field
from numbers import Real
from typing import Any, Literal, TypeVar

from mmbatch.datasets.formats.exports import is_yolo_data_file
from mmbatch.datasets.formats.yaml_file import read_yaml
from mmbatch.datasets.source_names import is_source_name
from mmbatch.datasets.sources.names import NameIndex, did_you_mean, name_key
from mmbatch.errors import InputError, check_number
from mmbatch.plan.classes import REPEAT_FACTOR, Balance, parse_balance
from mmbatch.storage.text import normalize_name, unquote_cell

SPLITS = ('train', 'val', 'test')
_FILE_KEYS = ('sources', 'classes', 'keypoints', 'flip_pairs', 'sigmas', 'balance')
_SOURCE_KEYS = (*SPLITS, 'path', 'images', 'share', 'rename', 'annotates', 'background')
_FLAGS = {'true': True, 'yes': True, 'on': True, '1': True}
_FLAGS |= {'false': False, 'no': False, 'off': False, '0': False}
_EXAMPLE = 'shop: {train: shop/train.json, val: shop/val.json}'
T = TypeVar('T')


@dataclass(frozen=True)
class SourceEntry:
    """What the data file says about one source. All paths are absolute.

    Attributes:
        path: An export, in which the splits are to be found.
        splits: The splits that are given one by one. None takes a split of the export away.
        images: The images' folder for each split, where one is given.
        rename: The model's name for a class or a keypoint, or None to drop it.
    """

    name: str
    path: str | None = None
    splits: dict[str, str | None] = field(default_factory=dict)
    images: dict[str, str] = field(default_factory=dict)
    share: float | None = None
    rename: dict[str, str | None] = field(default_factory=dict)
    annotates: list[str] | Literal['all'] | None = None
    background: bool = False


@dataclass(frozen=True)
class DataFile:
    """The checked content of a data file. A key that is not given is None."""

    sources: dict[str, SourceEntry]
    classes: list[str] | None = None
    keypoints: list[str] | None = None
    flip_pairs: list[list[str]] | None = None
    sigmas: float | list[float] | dict[str, float] | None = None
    balance: Balance | dict[int, Balance] | None = None

    def to_dict(self) -> dict[str, Any]:
        """Return the content as plain values, which ``read_data_file`` reads from any folder."""
        content = {key: value for key, value in asdict(self).items() if value is not None}
        for name, entry in content['sources'].items():
            splits = entry.pop('splits')
            del entry['name']
            given = {k: v for k, v in entry.items() if v not in (None, {}) and v is not False}
            content['sources'][name] = splits | given
        return content


Data = str | os.PathLike[str] | Mapping[str, Any] | DataFile


def read_data_file(data: Data) -> DataFile:
    """Read a data file, its content, or a single export. No annotation is read.

    The content is a dict or JSON text. A config needs the text, as MMEngine sorts a dict's keys
    when it saves the config, and the order of the sources decides that of the classes.
    """
    if isinstance(data, DataFile):
        return data
    if isinstance(data, Mapping):
        return _parse(data, os.getcwd())
    if isinstance(data, str) and data.startswith('{"'):
        return _parse(json.loads(data), os.getcwd())
    path = _path(data, 'The data', os.getcwd())
    if not os.path.exists(path):
        raise InputError(
            f"{path} does not exist. Give a data file, or an export's folder, COCO file or YOLO "
            'data.yaml.'
        )
    if os.path.isfile(path) and path.lower().endswith(('.yaml', '.yml')):
        if not is_yolo_data_file(path):
            content = read_yaml(path, nulls=True)
            try:
                return _parse(content, os.path.dirname(path))
            except InputError as error:
                raise InputError(f'{path}: {error}') from None
        name = os.path.basename(os.path.dirname(path))
    else:
        name = os.path.basename(path if os.path.isdir(path) else os.path.splitext(path)[0])
    name = name if is_source_name(name) else 'data'
    return DataFile({name: SourceEntry(name, path)})


def _parse(content: object, folder: str) -> DataFile:
    if not isinstance(content, Mapping):
        raise _wrong('A data file', f'a mapping such as "sources: {{{_EXAMPLE}}}"', content)
    given = _known_keys(content, _FILE_KEYS, 'The data file')
    if not (isinstance(listed := given.get('sources'), Mapping) and listed):
        raise _wrong('sources', f'one indented line for each source, such as "{_EXAMPLE}"', listed)
    sources = [_source(name, entry, folder) for name, entry in listed.items()]
    _check_distinct([source.name for source in sources], 'sources')

    def optional(key: str, parse: Callable[[Any, str], T]) -> T | None:
        return None if given.get(key) is None else parse(given[key], key)

    return DataFile(
        {source.name: source for source in sources},
        optional('classes', parse_names),
        optional('keypoints', parse_names),
        optional('flip_pairs', _pairs),
        optional('sigmas', _sigmas),
        optional('balance', _balance),
    )


def _source(key: object, entry: object, folder: str) -> SourceEntry:
    name = _name(key, "A source's name")
    if not is_source_name(name):
        raise _wrong("A source's name", "a text such as 'lab', not a number, with no slash", name)
    where = f'source {name!r}'
    if isinstance(entry, (str, os.PathLike)):
        entry = {'path': entry}
    if not isinstance(entry, Mapping):
        raise _wrong(f'The {where}', f'a mapping such as "{_EXAMPLE}"', entry)
    given = _known_keys(entry, _SOURCE_KEYS, f'The {where}')

    def optional(key: str, parse: Callable[[Any, str], T]) -> T | None:
        return None if given.get(key) is None else parse(given[key], f'{key} of {where}')

    def path(value: object, what: str) -> str:
        return _path(value, what, folder)

    def images(value: object, what: str) -> dict[str, str]:
        by_split = value if isinstance(value, Mapping) else dict.fromkeys(SPLITS, value)
        return {key: path(one, what) for key, one in _known_keys(by_split, SPLITS, what).items()}

    source = SourceEntry(
        name,
        optional('path', path),
        {split: optional(split, path) for split in SPLITS if split in given},
        optional('images', images) or {},
        optional('share', _number),
        optional('rename', _renaming) or {},
        optional('annotates', _annotates),
        bool(optional('background', _flag)),
    )
    if not (source.path or any(source.splits.values())):
        raise InputError(f'The {where} names no data. Give it a path, or train and val.')
    return source


def _known_keys(given: Mapping[Any, object], keys: Sequence[str], what: str) -> dict[str, Any]:
    """Return the mapping with its keys spelled as in ``keys``."""
    index, found = NameIndex(keys), {}
    for key, value in given.items():
        if (position := index.find(str(key))) < 0:
            hint = did_you_mean(str(key), keys)
            if ':' in str(key):
                hint = ' Put a space after the colon.'
            elif isinstance(value, Mapping) and not hint and 'sources' in keys:
                hint = ' If it is a source, indent it under "sources:".'
            raise InputError(
                f'{what} has the unknown key {key!r:.80}.{hint} The keys are {", ".join(keys)}.'
            )
        if keys[position] in found:
            raise InputError(f'{what} has the key {keys[position]!r} twice. Remove one.')
        found[keys[position]] = (value or None) if isinstance(value, str) else value
    return found


def parse_names(value: object, what: str) -> list[str]:
    """Return the names in a list, or in a mapping from 0, 1, 2 and so on, as YOLO writes it."""
    if isinstance(value, Mapping):
        by_id = {str(key): name for key, name in value.items()}
        if by_id.keys() == set(ids := list(map(str, range(len(value))))):
            value = [by_id[key] for key in ids]
    if not (isinstance(value, (list, tuple)) and value):
        raise _wrong(what, 'a list of names, such as [cat, dog]', value)
    names = [_name(name, f'Each name in {what}') for name in value]
    _check_distinct(names, what)
    return names


def _check_distinct(names: Sequence[str], what: str) -> None:
    if repeated := [name for name, count in Counter(names).items() if count > 1]:
        raise InputError(f'{what} has {repeated[0]!r} more than once. Give each name once.')


def _name(value: object, what: str) -> str:
    is_scalar = isinstance(value, (str, int)) and not isinstance(value, bool)
    if not (name := normalize_name(str(value)) if is_scalar else ''):
        raise _wrong(what, 'a text, in quotes if it is "null" or has a colon or a comma', value)
    # A word processor turns quotes into characters that YAML takes as part of the name.
    return (name[0] in '“„‘' and unquote_cell(name)) or name


def _renaming(value: object, what: str) -> dict[str, str | None]:
    if not isinstance(value, Mapping):
        raise _wrong(what, 'a mapping such as {Doggo: dog, shadow: null}', value)
    names = [_name(name, f'Each name in {what}') for name in value]
    _check_distinct(names, what)
    if blank := [name for name, new in zip(names, value.values(), strict=True) if new == '']:
        raise InputError(f'{what} gives {blank[0]!r} no new name. To drop it, write null.')
    targets = (new if new is None else _name(new, f'Each name in {what}') for new in value.values())
    return dict(zip(names, targets, strict=True))


def _annotates(value: object, what: str) -> list[str] | Literal['all']:
    if isinstance(value, str):
        return 'all' if name_key(value) == 'all' else [_name(value, what)]
    return [] if value in ([], ()) else parse_names(value, what)


def _pairs(value: object, what: str) -> list[list[str]]:
    pairs = list(value.items()) if isinstance(value, Mapping) else value
    if not isinstance(pairs, (list, tuple)) or not all(
        isinstance(pair, (list, tuple)) and len(pair) == 2 for pair in pairs
    ):
        raise _wrong(what, 'a list of pairs of names, such as [[port, starboard]], or []', value)
    return [[_name(name, f'Each name in {what}') for name in pair] for pair in pairs]


def _sigmas(value: object, what: str) -> float | list[float] | dict[str, float]:
    def sigma(value: object) -> float:
        if not 0 < (number := _number(value, 'A sigma')) < 1:
            raise _wrong('A sigma', 'above 0 and below 1, such as 0.05', number)
        return number

    if isinstance(value, Mapping):
        return {_name(name, f'Each name in {what}'): sigma(one) for name, one in value.items()}
    return list(map(sigma, value)) if isinstance(value, (list, tuple)) else sigma(value)


def _balance(value: object, what: str) -> Balance | dict[int, Balance]:
    def balance(value: object) -> Balance:
        if isinstance(value, str) and name_key(value) == name_key(REPEAT_FACTOR):
            return REPEAT_FACTOR
        return parse_balance(_as_float(value))

    if not isinstance(value, Mapping):
        return balance(value)
    if not all(str(epoch).isdecimal() for epoch in value):
        raise _wrong(what, 'one value, or a value for each epoch, such as {0: 0, 90: 1}', value)
    return {int(epoch): balance(one) for epoch, one in value.items()}


def _as_float(value: object) -> object:
    """Return the number that a text spells. Any other value is returned for its check to refuse."""
    try:
        return float(value) if isinstance(value, str) else value
    except ValueError:
        return value


def _number(value: object, what: str) -> float:
    if not isinstance(number := _as_float(value), Real):
        raise _wrong(what, 'a number such as 3 or 0.5', value)
    return check_number(what, number)


def _flag(value: object, what: str) -> bool:
    if not isinstance(value, (str, int)) or (flag := _FLAGS.get(name_key(str(value)))) is None:
        raise _wrong(what, 'true or false', value)
    return flag


def _path(value: object, what: str, folder: str) -> str:
    if not isinstance(value, (str, os.PathLike)) or not (typed := os.fspath(value).strip()):
        raise _wrong(what, 'one path. For several, add a source for each', value)
    path = os.path.abspath(os.path.join(folder, os.path.expanduser(typed)))
    if '\\' in typed and not os.path.exists(path):  # It was typed on Windows.
        return _path(typed.replace('\\', '/'), what, folder)
    return path


def _wrong(what: str, expected: str, value: object) -> InputError:
    got = 'empty' if value is None else reprlib.repr(value)
    return InputError(f'{what} is {got}, but must be {expected}.')
