"""Making, moving and splitting tensors in the way that suits their device."""

import math
from collections.abc import Iterator, Sequence

import numpy as np
import torch
from torch import Tensor

_CACHE_ELEMENTS = 2**18
_ACCELERATOR_ELEMENTS = 2**25
_HUGE_PAGE_BYTES = 2**22
_VECTOR_LENGTH = 16


def empty(shape: Sequence[int], dtype: torch.dtype, device: torch.device) -> Tensor:
    """As ``torch.empty``, but several times quicker to fill when it is large and on the CPU."""
    size = math.prod(shape) * dtype.itemsize
    if device.type != 'cpu' or size < _HUGE_PAGE_BYTES:
        return torch.empty(shape, dtype=dtype, device=device)
    # NumPy asks Linux for huge pages. torch takes a page fault for every 4 KB.
    return torch.from_numpy(np.empty(size, np.uint8)).view(dtype).view(shape)


def move(tensor: Tensor, device: torch.device) -> Tensor:
    """Copy to ``device`` without waiting for the work that is queued there."""
    if tensor.device == device:
        return tensor
    return tensor.to(device, non_blocking=device.type not in ('cpu', 'mps'))


def blocks(count: int, elements_each: int, device: torch.device) -> Iterator[slice]:
    """Split ``count`` items into blocks that stay in a CPU's cache, or keep an accelerator busy."""
    on_cpu = device.type == 'cpu'
    budget = _CACHE_ELEMENTS * torch.get_num_threads() if on_cpu else _ACCELERATOR_ELEMENTS
    step = max(1, budget // max(1, elements_each))
    return (slice(start, min(start + step, count)) for start in range(0, count, step))


def at_least_float32(tensor: Tensor) -> Tensor:
    return tensor if tensor.dtype in (torch.float32, torch.float64) else tensor.float()


def softmax(logits: Tensor, log: bool = False, out: Tensor | None = None) -> Tensor:
    """Over the last axis, in float32 or better. The result may be written into ``out``."""
    function, logits = torch.log_softmax if log else torch.softmax, at_least_float32(logits)
    if not logits.is_cpu or logits.shape[-1] >= _VECTOR_LENGTH:
        return function(logits, -1) if out is None else function(logits, -1, out=out)
    # The CPU's kernel is ten times slower on rows that don't fill a vector register.
    return function(logits.flatten(0, -2).T, 0).T.contiguous().view(logits.shape)
