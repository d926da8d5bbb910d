"""Helpers for searching the nested dicts of a config."""

from collections.abc import Iterator, Mapping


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
