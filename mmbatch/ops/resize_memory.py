"""Memory for batches on the CPU, used again once the last tensor that held it is gone.

The system takes a freed batch's pages back, and fetching new ones can cost more than the resize
that fills them, above all in a virtual machine.
"""

import math
import weakref
from collections import deque

import numpy as np
import torch
from torch import Tensor

# The allocator keeps smaller blocks by itself.
_KEPT_BYTES = 2**24
# Two, as a loop holds its last batch while it makes the next.
_spare: deque[np.ndarray] = deque(maxlen=2)


def empty_batch(shape: tuple[int, ...], dtype: torch.dtype) -> Tensor:
    """As ``torch.empty`` on the CPU."""
    size = math.prod(shape) * dtype.itemsize
    if size < _KEPT_BYTES:
        return torch.empty(shape, dtype=dtype, device='cpu')
    try:
        block = _spare.pop()
    except IndexError:
        block = None
    if block is None or len(block) < size:
        block = np.empty(size, np.uint8)
    # Only the tensor's storage refers to this view, so it dies with the last view of the tensor.
    lent = block[:size]
    weakref.finalize(lent, _spare.append, block)
    return torch.from_numpy(lent).view(dtype).view(shape)
