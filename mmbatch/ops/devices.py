"""Moving and splitting tensors in the way that suits their device."""

from collections.abc import Iterator

import torch
from torch import Tensor

_CACHE_ELEMENTS = 2**18
_ACCELERATOR_ELEMENTS = 2**25
_VECTOR_LENGTH = 16


def move(tensor: Tensor, device: torch.device) -> Tensor:
    """Copy to ``device`` without waiting for the work that is queued there."""
    if tensor.device == device:
        return tensor
    if device.type == 'cuda' and tensor.is_cpu and not tensor.is_pinned():
        # From pageable memory the driver may wait for the stream, whatever non_blocking says.
        tensor = torch.empty_like(tensor, pin_memory=True).copy_(tensor)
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
    if has_short_rows(logits):
        return function(logits.movedim(-1, 0), 0).movedim(0, -1)
    return function(logits, -1) if out is None else function(logits, -1, out=out)


def has_short_rows(values: Tensor) -> bool:
    """Whether rows don't fill a CPU's vector register, which makes its kernels ten times slower."""
    return values.is_cpu and values.shape[-1] < _VECTOR_LENGTH
