"""Moves tensors to a device, and splits work into blocks that suit the device."""

from collections.abc import Iterator, Sequence

import numpy as np
import torch
from torch import Tensor

from mmbatch.ops.buffer_pool import CPU, empty

#: The devices that copy from pinned memory asynchronously.
_PINNING = ('cuda', 'npu')
_NUMPY_DTYPES = (
    torch.uint8, torch.int8, torch.int16, torch.int32, torch.int64,
    torch.bool, torch.float16, torch.float32, torch.float64,
)  # fmt: skip
_CACHE_ELEMENTS = 2**18
_ACCELERATOR_ELEMENTS = 2**25
_VECTOR_LENGTH = 16


def move(tensor: Tensor, device: torch.device, non_blocking: bool = True) -> Tensor:
    """Copy a tensor to ``device``. On CUDA and an NPU, don't wait for the work queued there.

    The caller may write to ``tensor`` as soon as this function returns, unless it is pinned and
    ``non_blocking`` is set.
    """
    if tensor.device == device:
        return tensor
    if device.type not in _PINNING or not (non_blocking or is_pageable(tensor, device)):
        return tensor.to(device)
    if tensor.is_cpu:
        if device.type == 'npu':
            tensor = tensor.contiguous()  # Else torch_npu copies it to pageable memory.
        # A copy from pageable memory may make CUDA wait for the stream. torch_npu may instead read
        # the memory later, when a loader's worker has filled it with another batch.
        if not tensor.is_pinned():
            tensor = torch.empty_like(tensor, pin_memory=True).copy_(tensor)
    return tensor.to(device, non_blocking=True)


def move_joined(tensors: Sequence[Tensor], device: torch.device) -> list[Tensor]:
    """Copy tensors of one dtype to ``device`` in one transfer. Each must pass ``fits_numpy``."""
    sizes = [tensor.numel() for tensor in tensors]
    joined = empty_to_move([sum(sizes)], tensors[0].dtype, device)
    np.concatenate([tensor.numpy() for tensor in tensors], axis=None, out=joined.numpy())
    parts = move(joined, device).split(sizes)
    # Views share a version counter, so a head that edits one in place would break the backward
    # pass of all the others. ``data`` gives each view its own counter.
    return [part.view(tensor.shape).data for part, tensor in zip(parts, tensors, strict=True)]


def fits_numpy(tensor: Tensor) -> bool:
    """Whether NumPy can copy ``tensor``, which is the way to copy many tensors on the host.

    torch wakes all its threads for each copy, and waits for those that a busy machine holds up.
    """
    return tensor.is_cpu and tensor.dtype in _NUMPY_DTYPES and not tensor.requires_grad


def empty_to_move(shape: Sequence[int], dtype: torch.dtype, device: torch.device) -> Tensor:
    """Return an empty host tensor that ``move`` can send to ``device`` without a staging copy."""
    if device.type in _PINNING:
        return torch.empty(shape, dtype=dtype, device=CPU, pin_memory=True)
    return empty(shape, dtype)


def is_pageable(tensor: Tensor, device: torch.device) -> bool:
    """Whether ``tensor`` is on the host, and not pinned for ``device``."""
    return tensor.is_cpu and not (device.type in _PINNING and tensor.is_pinned())


def blocks(count: int, elements_each: int, device: torch.device) -> Iterator[slice]:
    """Split ``count`` items into blocks that stay in a CPU's cache, or keep an accelerator busy."""
    on_cpu = device.type == 'cpu'
    budget = _CACHE_ELEMENTS * torch.get_num_threads() if on_cpu else _ACCELERATOR_ELEMENTS
    step = max(1, budget // max(1, elements_each))
    return (slice(start, min(start + step, count)) for start in range(0, count, step))


def at_least_float32(tensor: Tensor) -> Tensor:
    return tensor if tensor.dtype in (torch.float32, torch.float64) else tensor.float()


def softmax(logits: Tensor, log: bool = False, out: Tensor | None = None) -> Tensor:
    """Compute a softmax over the last axis in float32 or float64, into ``out`` if possible."""
    function, logits = torch.log_softmax if log else torch.softmax, at_least_float32(logits)
    if has_short_rows(logits):
        return function(logits.movedim(-1, 0), 0).movedim(0, -1)
    return function(logits, -1) if out is None else function(logits, -1, out=out)


def has_short_rows(values: Tensor) -> bool:
    """Whether the rows don't fill a CPU's vector register, which is ten times slower."""
    return values.is_cpu and values.shape[-1] < _VECTOR_LENGTH
