"""Reuses large blocks of CPU memory, within a process and between a loader's worker and its parent.

The system takes back the pages of a freed tensor, and fetching new pages can cost more than the
work that fills them. In a virtual machine whose host reclaims free pages, it can take a hundred
times longer. So a few freed blocks are kept and used again, as torch does on an accelerator.

A block is lent as an array (``_lend``), and is free again when no view of that array is left. A
private block then goes back on this process's list. A shared block is released by the training
process, which tells the worker through the block's last byte.
"""

import contextlib
import math
import os
import weakref
from collections import deque
from collections.abc import Callable, Iterable, Sequence
from functools import partial
from typing import TypeVar

import numpy as np
import torch
from torch import Tensor

Block = TypeVar('Block', np.ndarray, Tensor)
CPU = torch.device('cpu')
#: Blocks start at a multiple of this many bytes.
ALIGNMENT = 64
# The allocator reuses smaller blocks by itself.
_MIN_POOLED_BYTES = 2**20
# A long-lived tensor must not tie up a block of many times its size. Shared memory is the scarcer.
_MAX_WASTE, _MAX_SHARED_WASTE = 4, 2
#: The values of a shared block's last byte.
_IN_USE, _FREE, _RETIRED = range(3)
#: The private blocks that are free, and the shared blocks that this worker has sent.
_spare: deque[np.ndarray] = deque(maxlen=8)
_sent: deque[Tensor] = deque(maxlen=8)
_forks = 0


def empty(shape: Sequence[int], dtype: torch.dtype, device: torch.device = CPU) -> Tensor:
    """Like ``torch.empty``. The memory is reused only once torch itself would have freed it."""
    size = math.prod(shape) * dtype.itemsize
    if size < _MIN_POOLED_BYTES or device.type != 'cpu':
        return torch.empty(shape, dtype=dtype, device=device)
    return _tensor_over(torch.from_numpy(_borrow(size)).untyped_storage(), shape, dtype)


def empty_array(shape: Sequence[int], dtype: np.dtype) -> np.ndarray:
    """Like ``numpy.empty``. The memory is reused once no view of the array is left."""
    size = math.prod(shape) * dtype.itemsize
    if size < _MIN_POOLED_BYTES:
        return np.empty(shape, dtype)
    return _borrow(size).view(dtype).reshape(shape)


def empty_shared(shape: Sequence[int]) -> Tensor:
    """Return a new uint8 tensor in shared memory, without the copy that ``share_memory_`` makes."""
    return _tensor_over(torch.UntypedStorage._new_shared(math.prod(shape)), shape, torch.uint8)


def take_shared_block(size: int) -> Tensor:
    """In a worker, return a shared block with room for ``size`` bytes. Drop other free blocks."""
    states = [(block, int(block[-1])) for block in _pop_all(_sent)]
    _sent.extend(block for block, state in states if state == _IN_USE)
    free = (block for block, state in states if state == _FREE)
    if (block := _best_fit(free, size + 1, _MAX_SHARED_WASTE)) is None:
        block = empty_shared((size + 1,))
    block[-1] = _IN_USE
    # The other strategy uses named files, which would outlast a worker that exits while it has one.
    if torch.multiprocessing.get_sharing_strategy() == 'file_descriptor':
        _sent.append(block)
    return block


def open_shared_block(block: Tensor) -> np.ndarray:
    """In the training process, return a block's bytes, which the worker refills once unused."""
    return _lend(block.numpy(), partial(_release_shared, block, os.getpid(), _forks))


def _borrow(size: int) -> np.ndarray:
    """Return ``size`` aligned bytes of a private block."""
    blocks = _pop_all(_spare)
    removed = block = _best_fit(blocks, size, _MAX_WASTE)
    if block is None:
        # The new block replaces the largest that is too small, so growing sizes don't pile up.
        removed = max((spare for spare in blocks if len(spare) < size), key=len, default=None)
        # NumPy asks Linux for huge pages, whereas torch would take a page fault for every 4 KB.
        memory = np.empty(size + ALIGNMENT, np.uint8)
        block = memory[-memory.ctypes.data % ALIGNMENT :][:size]
    _spare.extend([spare for spare in blocks if spare is not removed])
    return _lend(block[:size], partial(_spare.append, block))


def _pop_all(pool: deque[Block]) -> list[Block]:
    blocks = []
    with contextlib.suppress(IndexError):
        while True:  # A pop is atomic, so no two threads get the same block.
            blocks.append(pool.popleft())
    return blocks


def _best_fit(blocks: Iterable[Block], size: int, max_waste: int) -> Block | None:
    fitting = [block for block in blocks if size <= len(block) <= max_waste * size]
    return min(fitting, key=len, default=None)


def _lend(memory: np.ndarray, release: Callable[[], None]) -> np.ndarray:
    """Return an array over ``memory``. Call ``release`` when it and all its views are gone."""
    # A view of a plain slice refers to the whole block, not to the slice. These refer to ``lent``.
    lent = np.frombuffer(memory.data, np.uint8)
    weakref.finalize(lent, release).atexit = False
    return lent


def _release_shared(block: Tensor, pid: int, forks: int) -> None:
    # After a fork, another process may still be reading the block.
    block.numpy()[-1] = _FREE if (pid, forks) == (os.getpid(), _forks) else _RETIRED


def _tensor_over(storage: torch.UntypedStorage, shape: Sequence[int], dtype: torch.dtype) -> Tensor:
    # Not a view: autograd refuses a write into a view that a custom function returned.
    return torch.empty(0, dtype=dtype, device=CPU).set_(storage, 0, shape)  # type: ignore[call-overload]


def _count_fork() -> None:
    global _forks
    _forks += 1


if hasattr(os, 'register_at_fork'):
    os.register_at_fork(before=_count_fork)
