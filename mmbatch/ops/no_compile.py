"""Keeps ``torch.compile`` out of code that is random, runs NumPy or OpenCV, or reuses memory."""

import sys
from collections.abc import Callable
from functools import wraps
from typing import ParamSpec, TypeVar

import torch

Arguments = ParamSpec('Arguments')
Result = TypeVar('Result')
_is_compiling = getattr(torch.compiler, 'is_compiling', lambda: False)
# Older torch can't say whether the compiler is active. There we assume so once it is imported.
_is_dynamo_active = getattr(
    torch._C._dynamo.eval_frame, 'get_eval_frame_callback', lambda: 'torch._dynamo' in sys.modules
)


def uncompiled(function: Callable[Arguments, Result]) -> Callable[Arguments, Result]:
    """Like ``torch.compiler.disable``, but without importing the compiler, which takes seconds."""
    disabled = torch._disable_dynamo(function)

    @wraps(function)
    def call(*args: Arguments.args, **kwargs: Arguments.kwargs) -> Result:
        return (disabled if _is_compiling() or _is_dynamo_active() else function)(*args, **kwargs)

    return call


def mark_static_shape(tensor: torch.Tensor) -> torch.Tensor:
    """Mark all axes but the first as static, so that each shape is compiled separately.

    Call this function from uncompiled code.
    """
    if (compiler := sys.modules.get('torch._dynamo')) is not None:
        compiler.mark_static(tensor, list(range(1, tensor.ndim)))
    return tensor
