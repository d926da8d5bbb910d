"""Reads YAML with every value as the text that was typed."""

import os
from collections.abc import Hashable
from typing import Any

import yaml

from mmbatch.errors import InputError

MAX_BYTES = 4 * 2**20
_KEPT_TAGS = ('tag:yaml.org,2002:null', 'tag:yaml.org,2002:merge')


class _TextLoader(yaml.SafeLoader):
    """Leaves ``no``, ``007`` and ``1.10`` as they are, as any of them may be a class's name."""

    yaml_implicit_resolvers = {  # noqa: RUF012
        first: [(tag, pattern) for tag, pattern in resolvers if tag in _KEPT_TAGS]
        for first, resolvers in yaml.SafeLoader.yaml_implicit_resolvers.items()
    }

    def compose_mapping_node(self, anchor: Any) -> yaml.MappingNode:
        """Refuse a repeated key. PyYAML would keep the last, and so lose a whole source."""
        node = super().compose_mapping_node(anchor)
        seen = set()
        for key, _ in node.value:
            if isinstance(key.value, Hashable):
                if key.value in seen:
                    problem = f'{key.value!r} is given twice'
                    raise yaml.MarkedYAMLError(problem=problem, problem_mark=key.start_mark)
                seen.add(key.value)
        return node


def read_yaml(path: str) -> object:
    """Return the file's content. A value is text, None, a list or a dict."""
    try:
        if os.path.getsize(path) > MAX_BYTES:
            raise InputError(f'{path} is over {MAX_BYTES >> 20} MB, the limit for a data file.')
        with open(path, 'rb') as file:
            return yaml.load(file, _TextLoader)
    except OSError as error:
        raise InputError(f"Can't read {path}: {error.strerror}.") from error
    except yaml.reader.ReaderError as error:
        raise InputError(
            f'{path} is not UTF-8 text, or holds a control character, at position '
            f'{error.position}. Save it again as UTF-8.'
        ) from error
    except yaml.MarkedYAMLError as error:
        line = f'Line {error.problem_mark.line + 1} of ' if error.problem_mark else ''
        fix = ' Indent with spaces, not with tabs.' if "'\\t'" in str(error.problem) else ''
        problem = ', '.join(filter(None, [error.context, error.problem]))
        raise InputError(f'{line}{path} is not valid YAML: {problem}.{fix}') from error
    except RecursionError as error:
        raise InputError(f'{path} is nested too deeply to be a data file.') from error
