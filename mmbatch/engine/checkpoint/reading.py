"""Reads the weights and the config of an untrusted checkpoint, without running any code in it."""

import ast
import contextlib
import os
from collections.abc import Mapping
from typing import Any

from mmbatch.errors import InputError
from mmbatch.hosts.mmengine.checkpoints import load_plain_values


def read_checkpoint(path: str) -> Mapping[str, Any]:
    """Return the tensors and plain values of a ``torch.save`` or safetensors file, on the CPU."""
    if not os.path.isfile(path):
        raise InputError(f'The checkpoint {path} does not exist.')
    try:
        stored = _load(path)
    except Exception as error:  # A damaged archive fails in many ways.
        raise InputError(
            f"Can't read the checkpoint {path}: it is cut short, is no checkpoint, or holds an "
            f'object that could run code ({type(error).__name__}).'
        ) from error
    if not isinstance(stored, Mapping):
        raise InputError(f'{path} holds a {type(stored).__name__}, not a dict of weights.')
    return stored


def read_config_values(text: str) -> dict[str, object]:
    """Return the literal values in a config's text. Unlike MMEngine, this doesn't run the text."""
    config = {}
    with contextlib.suppress(SyntaxError):
        for line in ast.parse(text).body:
            if isinstance(line, ast.Assign):
                with contextlib.suppress(ValueError):
                    config[ast.unparse(line.targets[0])] = _literal(line.value)
    return config


def _load(path: str) -> object:
    if path.endswith('.safetensors'):
        from safetensors.torch import load_file

        return load_file(path)
    return load_plain_values(path)


def _literal(node: ast.expr) -> Any:
    if isinstance(node, ast.Call) and ast.unparse(node.func) == 'dict':
        named = {keyword.arg: _literal(keyword.value) for keyword in node.keywords}
        return {**(_literal(node.args[0]) if node.args else {}), **named}
    if isinstance(node, ast.Dict):
        keys = (key and _literal(key) for key in node.keys)
        return dict(zip(keys, map(_literal, node.values), strict=True))
    if isinstance(node, (ast.List, ast.Tuple)):
        return [_literal(item) for item in node.elts]
    return ast.literal_eval(node)
