"""The optimiser's and the schedulers' settings, as plain values that can be compared by name."""

from collections.abc import Mapping, Sequence
from numbers import Integral, Real

from mmengine.optim import OptimWrapper, OptimWrapperDict, _ParamScheduler
from torch.optim import Optimizer

#: Plain values by their dotted names.
Settings = dict[str, object]


def flatten_settings(config: object, name: str = '') -> Settings:
    """Return the values in a config, or in an optimiser or scheduler that is already built."""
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
        # Compare a class by its name alone, without its scope or module.
        if name.rpartition('.')[2] in ('type', 'constructor'):
            value = str(value).rpartition('.')[2]
        return {} if value is None else {name: value}
    found: Settings = {}
    for key, value in config.items():
        if not str(key).startswith('_'):
            found |= flatten_settings(value, f'{name}.{key}' if name else str(key))
    return found


def schedulers_of(schedulers: object, wrapper: str) -> list[object]:
    """Return the named optimiser's schedulers, from any form that the Runner takes or stores."""
    if isinstance(schedulers, Mapping) and 'type' not in schedulers:
        schedulers = schedulers.get(wrapper)
    if isinstance(schedulers, Sequence):
        return list(schedulers)
    return [] if schedulers is None else [schedulers]


def changed_names(stored: Mapping[str, object], present: Mapping[str, object]) -> list[str]:
    return [name for name in {**stored, **present} if stored.get(name) != present.get(name)]


def format_changes(stored: Settings, present: Settings, names: Sequence[str]) -> str:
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
        return flatten_settings(value)
    if isinstance(value, Sequence):
        return [_plain(item) for item in value]
    return getattr(value, '__name__', type(value).__name__)
