"""Reading the weights and the config out of someone's checkpoint, without running any of it."""

import argparse
import ast
import contextlib
import os
import pickle
from collections.abc import Mapping
from types import SimpleNamespace
from typing import Any

import torch

from mmbatch import compat
from mmbatch.errors import InputError

_TENSOR_PARTS = {
    'collections.OrderedDict',
    'torch._utils._rebuild_tensor_v2',
    'torch._utils._rebuild_parameter',
}


def read_checkpoint(path: str) -> Mapping[str, Any]:
    """A ``torch.save`` or safetensors file's tensors and plain values, on the CPU."""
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


def read_config_values(text: str) -> dict[str, Any]:
    """The plain values in the text of a config, which MMEngine would run as code."""
    config = {}
    with contextlib.suppress(SyntaxError):
        for line in ast.parse(text).body:
            if isinstance(line, ast.Assign):
                with contextlib.suppress(ValueError):
                    config[ast.unparse(line.targets[0])] = _literal(line.value)
    return config


def _load(path: str) -> Any:
    if path.endswith('.safetensors'):
        from safetensors.torch import load_file

        return load_file(path)
    if torch.__version__ >= '2.6.0a0':
        compat.allow_mmengine_checkpoints()
        with torch.serialization.safe_globals([argparse.Namespace]):  # timm stores its arguments.
            return torch.load(path, map_location='cpu', weights_only=True)
    # The older safe loader can't be taught MMEngine's log, and refuses the whole file for it.
    only = SimpleNamespace(
        __name__=__name__,
        Unpickler=_TensorsOnly,
        load=lambda file, **options: _TensorsOnly(file, **options).load(),
    )
    return torch.load(path, map_location='cpu', pickle_module=only)


class _TensorsOnly(pickle.Unpickler):
    def find_class(self, module: str, name: str) -> Any:
        return super().find_class(module, name) if f'{module}.{name}' in _TENSOR_PARTS else _Skipped


class _Skipped(dict[Any, Any]):
    """Stands in for any other class or function, and does nothing."""

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        pass

    def __setstate__(self, state: Any) -> None:
        pass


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
