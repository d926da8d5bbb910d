"""The optimiser's and the schedulers' settings, as plain values that can be compared by name."""

from collections.abc import Mapping, Sequence
from numbers import Integral, Real

from mmengine.optim import OptimWrapper, OptimWrapperDict, _ParamScheduler
from torch.optim import Optimizer

#: Plain values by their dotted names.
Settings = dict[str, object]


def describe(config: object, name: str = '') -> Settings:
    """The values in a config, or in an optimiser or scheduler that was given ready built."""
    if isinstance(config, OptimWrapperDict):
        config = dict(config.items())
    elif isinstance(config, OptimWrapper):
        config = {'type': type(config), 'optimizer': config.optimizer}
    elif isinstance(config, Optimizer):
        config = {'type': type(config), **config.defaults}
    elif isinstance(config, _ParamScheduler):
        config = {'type': type(config), **vars(config), 'optimizer': None}
    if not isinstance(config, Mapping):
        value = _plain(config)
        # A class goes by its name, whatever scope or module stands before that.
        if name.rpartition('.')[2] in ('type', 'constructor'):
            value = str(value).rpartition('.')[2]
        return {} if value is None else {name: value}
    found: Settings = {}
    for key, value in config.items():
        if not str(key).startswith('_'):
            found |= describe(value, f'{name}.{key}' if name else str(key))
    return found


def schedulers_of(schedulers: object, wrapper: str) -> list[object]:
    """Those for the optimiser of that name, out of any form that the Runner takes or stores."""
    if isinstance(schedulers, Mapping) and 'type' not in schedulers:
        schedulers = schedulers.get(wrapper)
    if isinstance(schedulers, Sequence):
        return list(schedulers)
    return [] if schedulers is None else [schedulers]


def changed(stored: Settings, present: Settings) -> list[str]:
    return [name for name in {**stored, **present} if stored.get(name) != present.get(name)]


def lines(stored: Settings, present: Settings, names: Sequence[str]) -> str:
    return ''.join(
        f'\n  {name}: was {stored.get(name)!r:.200}, is now {present.get(name)!r:.200}'
        for name in names
    )


def _plain(value: object) -> object:
    if value is None or isinstance(value, (bool, str)):
        return value
    if isinstance(value, Real):
        return int(value) if isinstance(value, Integral) else float(value)
    if isinstance(value, Mapping):
        return describe(value)
    if isinstance(value, Sequence):
        return [_plain(item) for item in value]
    return getattr(value, '__name__', type(value).__name__)
