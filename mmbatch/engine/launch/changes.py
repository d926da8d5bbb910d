"""Edits a config, and keeps a line about each edit for the log."""

import reprlib
from collections.abc import Iterator, Mapping
from typing import Any

from mmbatch.engine.launch.config import nested_dicts
from mmbatch.errors import InputError

Node = dict[str, Any]


class Changes:
    """The edits to one config. An edit that changes nothing gets no line."""

    def __init__(self) -> None:
        self.lines: list[str] = []

    def set(self, node: Any, where: str, key: str, value: object, note: str = '') -> None:
        """Set ``node[key]``. ``where`` is the dotted key of ``node``, and empty for the config."""
        if (old := node.get(key)) != value:
            node[key] = value
            self._add(where, key, f'{_brief(old)} -> {_brief(value)}', note)

    def rewrite(self, node: Any, where: str, key: str, value: object, what: str) -> None:
        """Set a value that is too long to show, such as a pipeline, and say ``what`` it does."""
        if node.get(key) != value:
            node[key] = value
            self._add(where, key, what, '')

    def remove(self, node: Node, where: str, key: str, note: str) -> None:
        if node.pop(key, None) is not None:
            self._add(where, key, 'is removed', note)

    def _add(self, where: str, key: str, what: str, note: str) -> None:
        dotted = f'{where}.{key}'.lstrip('.')
        self.lines.append(f'  {dotted:<42} {what}{f": {note}" if note else ""}')


def nodes_of(cfg: Any, *keys: str) -> Iterator[tuple[str, Node]]:
    """Yield each dict under these keys of the config, with its dotted key. It may be edited."""
    for key in keys:
        yield from list(nested_dicts(cfg.get(key), key))  # type: ignore[misc]


def refusal(what: str, reason: str) -> InputError:
    return InputError(f"--data can't adapt {what}: {reason}")


def _brief(value: object) -> str:
    """Describe a part by its type and the types of the datasets in it, and a long list briefly."""
    if isinstance(value, Mapping) and 'type' in value:
        name = str(getattr(value['type'], '__name__', value['type']))
        return f'{name}({_brief(value["dataset"])})' if 'dataset' in value else name
    if isinstance(value, (list, tuple)) and value and isinstance(value[0], Mapping):
        return ', '.join(map(_brief, value))
    if isinstance(value, Mapping):
        return '{...}'
    return repr(value) if isinstance(value, str) else reprlib.repr(value)
