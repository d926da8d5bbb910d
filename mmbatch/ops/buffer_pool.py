"""Memory for large tensors on the CPU.

The system takes a freed tensor's pages back, and fetching new ones can cost more than the work that
fills them. In a virtual machine whose host reclaims free pages, it can take a hundred times longer.
So a few freed blocks are kept, as torch does on an accelerator.
"""

import contextlib
import math
import weakref
from collections import deque
from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor

CPU = torch.device('cpu')
# The allocator keeps smaller blocks by itself.
_KEPT_BYTES = 2**20
# A tensor that is held for long must not tie up a block of many times its size.
_MOST_WASTE = 4
_ALIGNMENT = 64
_spare: deque[np.ndarray] = deque(maxlen=8)


def empty(shape: Sequence[int], dtype: torch.dtype, device: torch.device = CPU) -> Tensor:
    """As ``torch.empty``. A block is lent again only when torch itself would have freed it."""
    size = math.prod(shape) * dtype.itemsize
    if size < _KEPT_BYTES or device.type != 'cpu':
        return torch.empty(shape, dtype=dtype, device=device)
    return _over(torch.from_numpy(_borrow(size)).untyped_storage(), shape, dtype)


def empty_array(shape: Sequence[int], dtype: np.dtype) -> np.ndarray:
    """As ``numpy.empty``."""
    size = math.prod(shape) * dtype.itemsize
    if size < _KEPT_BYTES:
        return np.empty(shape, dtype)
    return _borrow(size).view(dtype).reshape(shape)


def empty_shared(shape: Sequence[int]) -> Tensor:
    """Bytes that leave a loader's worker without a copy, which ``share_memory_`` would make."""
    return _over(torch.UntypedStorage._new_shared(math.prod(shape)), shape, torch.uint8)


def _over(storage: torch.UntypedStorage, shape: Sequence[int], dtype: torch.dtype) -> Tensor:
    # Not a view: autograd refuses a write into a view that a custom function returned.
    return torch.empty(0, dtype=dtype, device=CPU).set_(storage, 0, shape)  # type: ignore[call-overload]


def _borrow(size: int) -> np.ndarray:
    """Bytes whose block becomes spare when the last array or storage over them is gone."""
    block = _block(size + _ALIGNMENT)
    # Views of a plain slice would hold the block, and let the slice die. These hold ``lent``.
    lent = np.frombuffer(block.data, np.uint8, size, -block.ctypes.data % _ALIGNMENT)
    weakref.finalize(lent, _spare.append, block).atexit = False
    return lent


def _block(size: int) -> np.ndarray:
    """The smallest spare block that fits. A new one replaces the largest that is too small."""
    blocks = []
    with contextlib.suppress(IndexError):
        while True:  # A pop is atomic, so no two threads get one block.
            blocks.append(_spare.popleft())
    fitting = [block for block in blocks if size <= len(block) <= _MOST_WASTE * size]
    smaller = [block for block in blocks if len(block) < size]
    taken = min(fitting, key=len) if fitting else max(smaller, key=len, default=None)
    _spare.extend(block for block in blocks if block is not taken)
    # NumPy asks Linux for huge pages. torch takes a page fault for every 4 KB.
    return taken if fitting and taken is not None else np.empty(size, np.uint8)
