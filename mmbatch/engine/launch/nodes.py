"""Looks through the dicts of a config."""

from collections.abc import Iterator, Mapping


def nested_dicts(value: object, where: str) -> Iterator[tuple[str, Mapping[str, object]]]:
    """Each dict in ``value``, with its dotted key. That of ``value`` itself is ``where``."""
    if isinstance(value, Mapping):
        yield where, value
        for key, item in value.items():
            yield from nested_dicts(item, f'{where}.{key}')
    elif isinstance(value, (list, tuple)):
        for position, item in enumerate(value):
            yield from nested_dicts(item, f'{where}.{position}')


def type_name(kind: object) -> str:
    """A config's ``type``, a class or a text, without any scope or module before it."""
    return str(getattr(kind, '__name__', kind)).rpartition('.')[2]
