"""Hashes a function's syntax tree. Comments, docstrings, layout and Python's version don't count.

This module uses only the standard library, so that the tests can run it under other interpreters.
"""

import ast
import hashlib
import tokenize
import warnings
from collections.abc import Iterator
from functools import cache
from types import CodeType, FunctionType

_IGNORED_FIELDS = ('ctx', 'kind', 'type_comment')
_LITERAL_TYPES = (str, int, float, bool, type(None))


def function_hash(function: FunctionType) -> str | None:
    """Return the hash of a function, or None if its module's file does not hold the running code.

    That is so for a lambda, for code made by ``exec``, and after an edit to an imported file. The
    hash includes the module's name, so a copy of a function in another module has another hash.
    """
    tree = _serialized_source(function.__code__, function.__globals__.get('__file__'))
    if tree is None:
        return None
    # Default values are not part of a code object, so the file may show other ones.
    defaults = [*(function.__defaults__ or ()), *(function.__kwdefaults__ or {}).values()]
    literals = [value for value in defaults if type(value) in _LITERAL_TYPES]
    text = f'{function.__globals__["__name__"]}{tree}{literals!a}'
    return hashlib.sha256(text.encode()).hexdigest()[:12]


def serialize(node: object) -> str:
    """Return a syntax tree as text. Unlike ``ast.dump``, it is the same on Python 3.10 to 3.13."""
    if isinstance(node, list):
        return f'[{",".join(map(serialize, node))}]'
    if isinstance(node, ast.Constant):
        return ascii(node.value)
    if not isinstance(node, ast.AST):
        return ascii(node)
    fields = {name: value for name, value in ast.iter_fields(node) if name not in _IGNORED_FIELDS}
    is_definition = isinstance(node, (ast.FunctionDef, ast.AsyncFunctionDef, ast.ClassDef))
    if is_definition and ast.get_docstring(node, clean=False) is not None:  # type: ignore[arg-type]
        fields['body'] = fields['body'][1:]
    if isinstance(node, ast.JoinedStr):  # Python 3.12.0 adds empty strings to f-strings.
        fields['values'] = [part for part in node.values if getattr(part, 'value', None) != '']
    # Newer versions add fields, which are empty for older syntax.
    parts = (f'{k}={serialize(v)}' for k, v in sorted(fields.items()) if v not in (None, []))
    return f'{type(node).__name__}({",".join(parts)})'


def nested_code(code: CodeType) -> Iterator[CodeType]:
    """Yield ``code`` and the code of all functions, classes and comprehensions inside it."""
    yield code
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield from nested_code(constant)


@cache
def _serialized_source(code: CodeType, path: str | None) -> str | None:
    lines, compiled = _compile_file(path)
    on_disk = compiled.get((code.co_name, code.co_firstlineno))
    if code.co_name == '<lambda>' or not on_disk or _bytecode(on_disk) != _bytecode(code):
        return None
    # Parsing only this function is much faster than parsing the whole file.
    start = code.co_firstlineno - 1
    indent = _indent(lines[start])
    for end in range(start + 1, len(lines) + 1):
        line = lines[end] if end < len(lines) else 'end of file'
        if _indent(line) <= indent and line.strip()[:1] not in ('', '#'):
            try:
                module = ast.parse('if 1:\n' * bool(indent) + ''.join(lines[start:end]))
            except SyntaxError:  # The line follows a decorator, or is inside brackets or a string.
                continue
            return serialize(next(n for n in ast.walk(module) if hasattr(n, 'decorator_list')))
    return None


@cache
def _compile_file(path: str | None) -> tuple[list[str], dict[tuple[str, int], CodeType]]:
    """Return the lines of a file, and its code objects by name and first line."""
    try:
        with tokenize.open(path or '') as file, warnings.catch_warnings():
            warnings.simplefilter('ignore')
            lines = file.readlines()
            module = compile(''.join(lines), file.name, 'exec', dont_inherit=True)
    except (OSError, SyntaxError, ValueError):
        return [], {}
    return lines, {(code.co_name, code.co_firstlineno): code for code in nested_code(module)}


def _bytecode(code: CodeType) -> CodeType:
    """Drop the source positions, which may differ in a ``.pyc`` file from another patch release."""
    constants = [_bytecode(c) if isinstance(c, CodeType) else c for c in code.co_consts]
    return code.replace(co_linetable=b'', co_consts=tuple(constants))


def _indent(line: str) -> int:
    return len(line) - len(line.lstrip())
