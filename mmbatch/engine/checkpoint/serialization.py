"""Turns attributes into what ``weights_only=True`` loads, and tells when they have changed."""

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
#: Larger values are known by their identity, and aren't stored.
MAX_BYTES, MAX_ITEMS = 2**24, 10**5
_SCALARS = (type(None), bool, int, float, str)
_COLLECTIONS = {kind.__name__: kind for kind in (list, tuple, set, frozenset, torch.Size)}
_DICTS = {kind.__name__: kind for kind in (dict, OrderedDict, Counter)}
_DEFAULTS = {kind.__name__: kind for kind in (int, float, list, set, dict)}


class NotPlainError(Exception):
    """The value holds an object that can't be stored, or is too large."""


def pack(value: object) -> object:
    """A copy made of scalars, tensors and tuples. A tuple begins with the name of its kind."""
    left = MAX_BYTES

    def packed(value: Any, depth: int = 0) -> object:
        nonlocal left
        kind = type(value)
        left -= _bytes(value) + 16
        if left < 0 or depth > 20:
            raise NotPlainError
        if kind in _SCALARS:
            return value
        if _is_dense(value):
            return 'tensor', value.detach().to('cpu', copy=True), value.device.type != 'cpu'
        if isinstance(value, (np.ndarray, np.generic)) and value.dtype.kind in 'biufc':
            raw = torch.tensor(np.frombuffer(value.tobytes(), np.uint8))
            return 'numpy', raw, value.dtype.str, value.shape, isinstance(value, np.generic)
        if isinstance(value, GENERATORS):
            return 'generator', packed(_generator_state(value), depth + 1)
        if kind in _COLLECTIONS.values() or kind is deque:
            items = [packed(item, depth + 1) for item in value]
            return kind.__name__, items, getattr(value, 'maxlen', None)
        default = getattr(value, 'default_factory', None) if kind is defaultdict else None
        if kind in _DICTS.values() or default in _DEFAULTS.values():
            items = [packed(item, depth + 1) for item in value.items()]
            return kind.__name__, items, default and default.__name__
        raise NotPlainError

    return packed(value)


def unpack(packed: Any, present: object = None) -> object:
    """Undo ``pack``. A generator's state goes into ``present``, which is then returned."""
    if not isinstance(packed, tuple):
        return packed
    kind, content, *details = packed
    if kind == 'tensor':
        return content.to(get_device() if details[0] else 'cpu', copy=True)
    if kind == 'numpy':
        array = np.frombuffer(bytearray(content.cpu().numpy()), details[0]).reshape(details[1])
        return array[()] if details[2] else array
    if kind == 'generator':
        return _with_state(present, unpack(content))
    items: list[Any] = [unpack(item) for item in content]
    if kind == 'deque':
        return deque(items, details[0])
    if kind == 'defaultdict':
        return defaultdict(_DEFAULTS[details[0]], items)
    return _DICTS[kind](dict(items)) if kind in _DICTS else _COLLECTIONS[kind](items)


def stamp(value: Any, depth: int = 0) -> str:
    """A text that changes when the value does. Other objects are known by their identity."""
    if type(value) in _SCALARS:
        return repr(value)
    if isinstance(value, GENERATORS):
        return stamp(_generator_state(value))
    is_array = isinstance(value, (np.ndarray, np.generic))
    if (is_array or _is_dense(value)) and _bytes(value) <= MAX_BYTES:
        array = value if is_array else _raw(value)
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
    """Short, and the same for the same value in another process."""
    return hashlib.sha256(ascii(re.sub(r' @\d+>', '>', str(stamped))).encode()).hexdigest()[:12]


def _is_dense(value: object) -> bool:
    """A parameter is not: the ``state_dict`` holds it."""
    if type(value) is not Tensor:
        return False
    return value.layout == torch.strided and not (value.is_meta or value.is_quantized)


def _raw(tensor: Tensor) -> np.ndarray:
    flat = torch.empty(tensor.numel(), dtype=tensor.dtype).copy_(tensor.detach().flatten())
    return flat.view(torch.uint8).numpy() if len(flat) else np.empty(0)


def _bytes(value: object) -> int:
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
