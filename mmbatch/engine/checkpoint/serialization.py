"""Packs attributes into values that ``weights_only=True`` loads, and detects their changes."""

import hashlib
import random
import re
from collections import Counter, OrderedDict, defaultdict, deque
from collections.abc import Mapping
from typing import Any

import numpy as np
import torch
from mmengine.device import get_device
from torch import Tensor

GENERATORS = (random.Random, np.random.Generator, np.random.RandomState, torch.Generator)
#: Larger values are not stored, and are compared by identity.
MAX_BYTES, MAX_ITEMS = 2**24, 10**5
_SCALARS = (type(None), bool, int, float, str)
_COLLECTIONS = {cls.__name__: cls for cls in (list, tuple, set, frozenset, torch.Size)}
_DICTS = {cls.__name__: cls for cls in (dict, OrderedDict, Counter)}
_DEFAULTS = {cls.__name__: cls for cls in (int, float, list, set, dict)}


class NotPlainError(Exception):
    """The value holds an object that can't be stored, or is too large."""


def pack(value: object) -> object:
    """Return a copy made of scalars, tensors and tuples. Each tuple begins with a type's name."""
    bytes_left = MAX_BYTES

    def packed(value: Any, depth: int = 0) -> object:
        nonlocal bytes_left
        cls = type(value)
        bytes_left -= _nbytes(value) + 16
        if bytes_left < 0 or depth > 20:
            raise NotPlainError
        if cls in _SCALARS:
            return value
        if _is_dense(value):
            return 'tensor', value.detach().to('cpu', copy=True), value.device.type != 'cpu'
        if isinstance(value, (np.ndarray, np.generic)) and value.dtype.kind in 'biufc':
            raw = torch.tensor(np.frombuffer(value.tobytes(), np.uint8))
            return 'numpy', raw, value.dtype.str, value.shape, isinstance(value, np.generic)
        if isinstance(value, GENERATORS):
            return 'generator', packed(_generator_state(value), depth + 1)
        if cls in _COLLECTIONS.values() or cls is deque:
            items = [packed(item, depth + 1) for item in value]
            return cls.__name__, items, getattr(value, 'maxlen', None)
        default = getattr(value, 'default_factory', None) if cls is defaultdict else None
        if cls in _DICTS.values() or default in _DEFAULTS.values():
            items = [packed(item, depth + 1) for item in value.items()]
            return cls.__name__, items, default and default.__name__
        raise NotPlainError

    return packed(value)


def unpack(packed: Any, present: object = None) -> object:
    """Undo ``pack``. A generator's state goes into ``present``, which is then returned."""
    if not isinstance(packed, tuple):
        return packed
    tag, content, *details = packed
    if tag == 'tensor':
        return content.to(get_device() if details[0] else 'cpu', copy=True)
    if tag == 'numpy':
        array = np.frombuffer(bytearray(content.cpu().numpy()), details[0]).reshape(details[1])
        return array[()] if details[2] else array
    if tag == 'generator':
        return _with_state(present, unpack(content))
    items: list[Any] = [unpack(item) for item in content]
    if tag == 'deque':
        return deque(items, details[0])
    if tag == 'defaultdict':
        return defaultdict(_DEFAULTS[details[0]], items)
    return _DICTS[tag](dict(items)) if tag in _DICTS else _COLLECTIONS[tag](items)


def stamp(value: Any, depth: int = 0) -> str:
    """Return a text that changes when the value does. An unknown object gives its ``id``."""
    if type(value) in _SCALARS:
        return repr(value)
    if isinstance(value, GENERATORS):
        return stamp(_generator_state(value))
    is_array = isinstance(value, (np.ndarray, np.generic))
    if (is_array or _is_dense(value)) and _nbytes(value) <= MAX_BYTES:
        array = value if is_array else _raw_bytes(value)
        return f'{value.dtype}{tuple(value.shape)}{hashlib.sha256(array.tobytes()).hexdigest()}'
    size: object = ''
    if isinstance(value, (list, tuple, set, frozenset, deque, Mapping)):
        if (size := len(value)) <= MAX_ITEMS and depth < 12:
            items = value.items() if isinstance(value, Mapping) else value
            stamps = [stamp(item, depth + 1) for item in items]
            return f'[{",".join(sorted(stamps) if isinstance(value, set) else stamps)}]'
    elif _is_dense(value):
        size = value.detach().sum().item()
    return f'<{type(value).__name__} {size} @{id(value)}>'


def digest(stamped: str | None) -> str:
    """Return a short hash of a stamp. Equal values have the same hash in every process."""
    return hashlib.sha256(ascii(re.sub(r' @\d+>', '>', str(stamped))).encode()).hexdigest()[:12]


def _is_dense(value: object) -> bool:
    """Return whether it is a plain, dense tensor. Parameters are left to the ``state_dict``."""
    if type(value) is not Tensor:
        return False
    return value.layout == torch.strided and not (value.is_meta or value.is_quantized)


def _raw_bytes(tensor: Tensor) -> np.ndarray:
    flat = torch.empty(tensor.numel(), dtype=tensor.dtype).copy_(tensor.detach().flatten())
    return flat.view(torch.uint8).numpy() if len(flat) else np.empty(0)


def _nbytes(value: object) -> int:
    if isinstance(value, Tensor):
        return value.numel() * value.element_size()
    return value.nbytes if isinstance(value, np.ndarray) else 0


def _generator_state(generator: Any) -> object:
    if isinstance(generator, np.random.Generator):
        return generator.bit_generator.state
    if isinstance(generator, random.SystemRandom):
        return None
    return generator.getstate() if isinstance(generator, random.Random) else generator.get_state()


def _with_state(generator: object, state: Any) -> object:
    if isinstance(generator, np.random.Generator):
        generator.bit_generator.state = state
    elif isinstance(generator, random.Random):
        generator.setstate(state)
    elif isinstance(generator, (np.random.RandomState, torch.Generator)):
        generator.set_state(state)
    else:
        raise NotPlainError
    return generator
