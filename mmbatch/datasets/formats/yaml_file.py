"""Reads YAML with every value as the text that was typed."""

from typing import Any, ClassVar

import yaml

from mmbatch.datasets.formats.files import MB, read_bytes
from mmbatch.errors import InputError

MAX_YAML_BYTES = 4 * MB


class _TextLoader(yaml.SafeLoader):
    """Leaves ``no``, ``007`` and ``1.10`` as they are, as any of them may be a class's name."""

    yaml_constructors: ClassVar[dict[Any, Any]] = {}  # type: ignore[misc]

    def compose_mapping_node(self, anchor: Any) -> yaml.MappingNode:
        """Refuse a key with two values. PyYAML would silently keep the last."""
        node = super().compose_mapping_node(anchor)
        seen: dict[str, object] = {}
        for key, value in (pair for pair in node.value if isinstance(pair[0].value, str)):
            first = seen.setdefault(key.value, value.value)
            if first is not value.value and (not isinstance(first, str) or first != value.value):
                problem = f'{key.value!r} is set twice'
                raise yaml.MarkedYAMLError(problem=problem, problem_mark=key.start_mark)
        return node


class _TextOrNullLoader(_TextLoader):
    pass


# A value that was left out is '', as it may have been forgotten.
_TextOrNullLoader.add_constructor('tag:yaml.org,2002:null', lambda _, n: None if n.value else '')


def read_yaml(path: str, *, nulls: bool = False) -> object:
    """Return the file's texts, lists and dicts. With ``nulls``, YAML's ``null`` is None."""
    content = read_bytes(path, MAX_YAML_BYTES)
    try:
        return yaml.load(content, _TextOrNullLoader if nulls else _TextLoader)
    except yaml.reader.ReaderError as error:
        raise InputError(
            f'{path} is not UTF-8 text, or holds a control character, at position '
            f'{error.position}. Save it again as UTF-8.'
        ) from error
    except yaml.MarkedYAMLError as error:
        line = f'Line {error.problem_mark.line + 1} of ' if error.problem_mark else ''
        fix = ' Indent with spaces, not with tabs.' if "'\\t'" in str(error.problem) else ''
        if '\xa0'.encode() in content:
            fix = ' It has non-breaking spaces, as text from a web page may. Type plain ones.'
        problem = ', '.join(filter(None, [error.context, error.problem]))
        raise InputError(f'{line}{path} is not valid YAML: {problem}.{fix}') from error
    except (RecursionError, ValueError, OverflowError) as error:
        raise InputError(f"Can't read {path} as YAML: {error}") from error
